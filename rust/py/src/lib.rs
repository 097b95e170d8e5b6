//! The Python extension `railsim._core`. The bindings only convert: whole numpy columns go in, and
//! whole numpy columns come out.

mod columns;
mod engine;
mod resources;
mod router;
mod serving;
mod signals;
mod synthesis;
mod verify;

use pyo3::prelude::*;

// Under the system's allocator, large fabrics spend a quarter of their time in page faults.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Returns how many threads parallel work may use.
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
