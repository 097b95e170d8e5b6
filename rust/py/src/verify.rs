//! The binding of the verifier, which replays a schedule chunk by chunk.

use numpy::PyReadonlyArray2;
use pyo3::prelude::*;
use railsim_core::verify::{ChunkSend, Effect, Goal, Holding, Region, verify};

use crate::columns::ScheduleError;

type Table<'py> = PyReadonlyArray2<'py, u32>;

/// The effects, in the order of their values in Python.
const EFFECTS: [Effect; 3] = [Effect::Copy, Effect::Add, Effect::Move];

/// Raises a `ScheduleError` unless the sends take the ranks from the holdings `before` to those
/// `after`.
///
/// `read_holdings` and `read_sends` name the columns of the tables. With `forbids_repeats`, a
/// copy that changes nothing is an error too.
#[pyfunction]
fn replay(
    py: Python<'_>,
    before: Table,
    after: Table,
    sends: Table,
    forbids_repeats: bool,
) -> PyResult<()> {
    let goal = Goal { before: read_holdings(&before), after: read_holdings(&after) };
    let sends = read_sends(&sends);
    py.detach(|| verify(&goal, &sends, forbids_repeats))
        .map_err(|flaw| ScheduleError::new_err(format!("The schedule is wrong: {flaw}.")))
}

fn read_holdings(table: &Table) -> Vec<Holding> {
    let holding = |[first_row, end_row, first_column, end_column, rank]: [u32; 5]| Holding {
        rank,
        region: Region { rows: first_row..end_row, columns: first_column..end_column },
    };
    read_rows(table, holding)
}

fn read_sends(table: &Table) -> Vec<ChunkSend> {
    let send = |row: [u32; 8]| {
        let [first_row, end_row, first_column, end_column, step, src, dst, effect] = row;
        let region = Region { rows: first_row..end_row, columns: first_column..end_column };
        ChunkSend { step, src, dst, region, effect: EFFECTS[effect as usize] }
    };
    read_rows(table, send)
}

fn read_rows<T, const COLUMNS: usize>(table: &Table, read: impl Fn([u32; COLUMNS]) -> T) -> Vec<T> {
    let table = table.as_array();
    table.outer_iter().map(|row| read(std::array::from_fn(|column| row[column]))).collect()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(replay, module)?)
}
