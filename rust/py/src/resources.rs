//! Embeds the top-level `data/` and `notebooks/` folders in the extension.

use include_dir::{Dir, DirEntry, include_dir};
use pyo3::prelude::*;

static DATA: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../data");
static NOTEBOOKS: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../notebooks");

/// Returns the name and the content of every file directly in `data` or in `notebooks`.
#[pyfunction]
fn embedded_files(folder: &str) -> Vec<(String, &'static [u8])> {
    let entries = if folder == "data" { DATA.entries() } else { NOTEBOOKS.entries() };
    let files = entries.iter().filter_map(DirEntry::as_file);
    files.map(|file| (file.path().display().to_string(), file.contents())).collect()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(embedded_files, module)?)
}
