//! Reads the numpy columns of a Python object by attribute name.

use numpy::{Element, PyReadonlyArray1};
use pyo3::prelude::*;
use railsim_core::ragged::Ragged;

pyo3::import_exception!(railsim._base.errors, InputError);
pyo3::import_exception!(railsim._base.errors, ScheduleError);

/// Reads a column without copying it.
pub fn borrowed<'py, T: Element>(
    owner: &Bound<'py, PyAny>,
    name: &str,
) -> PyResult<PyReadonlyArray1<'py, T>> {
    owner.getattr(name)?.extract()
}

/// Copies a column.
pub fn column<T: Element + Copy>(owner: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<T>> {
    Ok(borrowed(owner, name)?.as_array().to_vec())
}

/// Copies a column of `railsim._base.columns.Ints` as 32-bit indices.
pub fn indices(owner: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<u32>> {
    let array: PyReadonlyArray1<i64> = owner.getattr(name)?.extract()?;
    let view = array.as_array();
    if let Some(bad) = view.iter().find(|&&index| u32::try_from(index).is_err()) {
        return Err(InputError::new_err(format!(
            "{name} must hold indices from 0 to {}, not {bad}.",
            u32::MAX
        )));
    }
    Ok(view.iter().map(|&index| index as u32).collect())
}

/// Reads an attribute that may be `None`.
pub fn optional<'py>(owner: &Bound<'py, PyAny>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
    Ok(Some(owner.getattr(name)?).filter(|value| !value.is_none()))
}

/// Copies a `railsim._base.columns.Ragged`.
pub fn ragged(owner: &Bound<'_, PyAny>, name: &str) -> PyResult<Ragged<u32>> {
    let rows = owner.getattr(name)?;
    Ragged::new(indices(&rows, "values")?, indices(&rows, "offsets")?).ok_or_else(|| {
        InputError::new_err(format!(
            "The offsets of {name} must ascend from 0 to the number of its values."
        ))
    })
}
