//! Bindings of the flow engine. A run releases the GIL to other threads, and listens for Ctrl-C.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;
use railsim_core::engine::{self, Accuracy, EngineError, Lossless, Spraying, Transfers, Watcher};

use crate::columns::{InputError, column, indices, optional, ragged};

const TIME_BETWEEN_REPORTS: Duration = Duration::from_millis(100);

type Floats<'py> = Bound<'py, PyArray1<f64>>;

/// The many flows that one transfer stands for. They stay in Rust, because they are too many to
/// convert.
#[pyclass(frozen, name = "Crowd", module = "railsim._core")]
pub struct PyCrowd(pub Arc<engine::Crowd>);

#[pymethods]
impl PyCrowd {
    /// The number of flows.
    #[getter]
    fn flows(&self) -> usize {
        self.0.count_flows()
    }
}

/// Reads a `railsim.engine.transfers.Accuracy`.
fn read_accuracy(accuracy: &Bound<'_, PyAny>) -> PyResult<Accuracy> {
    Ok(Accuracy {
        tolerance: accuracy.getattr("tolerance")?.extract()?,
        min_crowd: accuracy.getattr("min_crowd")?.extract()?,
    })
}

/// Reads a `railsim.engine.transfers.Transfers`.
fn read_transfers(transfers: &Bound<'_, PyAny>) -> PyResult<Transfers> {
    let crowds: HashMap<u32, Py<PyCrowd>> = transfers.getattr("crowds")?.extract()?;
    Ok(Transfers {
        capacity: column(transfers, "capacity")?,
        size: column(transfers, "size")?,
        latency: column(transfers, "latency")?,
        least_time: column(transfers, "least_time")?,
        start: column(transfers, "start")?,
        links: ragged(transfers, "links")?,
        coefficient: column(transfers, "coefficient")?,
        after_sent: ragged(transfers, "after_sent")?,
        after_arrived: ragged(transfers, "after_arrived")?,
        copies: transfers.getattr("copies")?.extract()?,
        task: indices(transfers, "task")?,
        crowds: crowds.iter().map(|(&transfer, crowd)| (transfer, crowd.get().0.clone())).collect(),
        spraying: optional(transfers, "spraying")?.map(read_spraying).transpose()?,
        lossless: optional(transfers, "lossless")?.map(read_lossless).transpose()?,
    })
}

fn read_spraying(spraying: Bound<'_, PyAny>) -> PyResult<Spraying> {
    Ok(Spraying { scatter: column(&spraying, "scatter")?, duty: column(&spraying, "duty")? })
}

fn read_lossless(lossless: Bound<'_, PyAny>) -> PyResult<Lossless> {
    let streams = lossless.getattr("streams")?;
    let first = indices(&lossless, "first_stream")?;
    let end = indices(&lossless, "end_stream")?;
    Ok(Lossless {
        buffer: lossless.getattr("buffer")?.extract()?,
        free_visits: lossless.getattr("free_visits")?.extract()?,
        capacity: column(&lossless, "capacity")?,
        paths: ragged(&streams, "paths")?,
        weight: column(&streams, "weight")?,
        part: column(&streams, "part")?,
        streams: first
            .into_iter()
            .zip(end)
            .map(|(first, end)| first as usize..end as usize)
            .collect(),
        efficiency: column(&lossless, "efficiency")?,
        in_flight: column(&lossless, "in_flight")?,
    })
}

/// Calls `play` without the GIL. Meanwhile it calls `report` now and then with the number of
/// transfers that are done.
fn play_without_gil<T: Send>(
    transfers: &Bound<'_, PyAny>,
    report: &Py<PyAny>,
    play: impl FnOnce(&Transfers, Watcher) -> Result<T, EngineError> + Send,
) -> PyResult<T> {
    let py = transfers.py();
    let transfers = read_transfers(transfers)?;
    py.detach(|| {
        let mut reported = Instant::now();
        let mut raised = None;
        let outcome = play(&transfers, &mut |done| {
            if reported.elapsed() >= TIME_BETWEEN_REPORTS {
                let call = |py: Python| py.check_signals().and_then(|()| report.call1(py, (done,)));
                raised = Python::attach(|py| call(py).err());
                reported = Instant::now();
            }
            if raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        outcome.map_err(|error| raised.unwrap_or_else(|| InputError::new_err(error.to_string())))
    })
}

/// Plays the transfers. Returns when each began, was sent and arrived, and the estimated error if
/// the run took steps of time.
#[pyfunction]
fn engine_run<'py>(
    transfers: &Bound<'py, PyAny>,
    accuracy: &Bound<'py, PyAny>,
    report: Py<PyAny>,
) -> PyResult<(Floats<'py>, Floats<'py>, Floats<'py>, Option<f64>)> {
    let accuracy = read_accuracy(accuracy)?;
    let times = play_without_gil(transfers, &report, |transfers, watcher| {
        engine::run(transfers, accuracy, watcher)
    })?;
    let py = transfers.py();
    let [began, sent, arrived] =
        [times.began, times.sent, times.arrived].map(|column| column.into_pyarray(py));
    Ok((began, sent, arrived, times.error_estimate))
}

/// Returns the bytes that each transfer has yet to send at the time `at`.
#[pyfunction]
fn engine_bytes_left<'py>(
    transfers: &Bound<'py, PyAny>,
    at: f64,
    accuracy: &Bound<'py, PyAny>,
    report: Py<PyAny>,
) -> PyResult<Floats<'py>> {
    let accuracy = read_accuracy(accuracy)?;
    let left = play_without_gil(transfers, &report, |transfers, watcher| {
        engine::bytes_left(transfers, at, accuracy, watcher)
    })?;
    Ok(left.into_pyarray(transfers.py()))
}

/// Returns the bytes that each link has carried by each of the ascending `times`, with one row
/// after another.
#[pyfunction]
fn engine_link_bytes_until<'py>(
    transfers: &Bound<'py, PyAny>,
    times: Vec<f64>,
    accuracy: &Bound<'py, PyAny>,
    report: Py<PyAny>,
) -> PyResult<Floats<'py>> {
    let accuracy = read_accuracy(accuracy)?;
    let rows = play_without_gil(transfers, &report, |transfers, watcher| {
        engine::link_bytes_until(transfers, &times, accuracy, watcher)
    })?;
    Ok(rows.into_pyarray(transfers.py()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyCrowd>()?;
    module.add_function(wrap_pyfunction!(engine_run, module)?)?;
    module.add_function(wrap_pyfunction!(engine_bytes_left, module)?)?;
    module.add_function(wrap_pyfunction!(engine_link_bytes_until, module)?)
}
