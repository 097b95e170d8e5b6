//! Bindings that only convert: whole numpy columns in, whole numpy columns out.

mod columns;
mod engine;
mod resources;
mod router;
mod serving;
mod signals;
mod synthesis;
mod verify;

use pyo3::prelude::*;

// Large fabrics spend a quarter of their time in page faults under the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How many threads parallel work may use.
#[pyfunction]
fn count_threads() -> usize {
    railsim_core::threads::count()
}

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(count_threads, module)?)?;
    engine::register(module)?;
    synthesis::register(module)?;
    resources::register(module)?;
    router::register(module)?;
    serving::register(module)?;
    verify::register(module)?;
    Ok(())
}
