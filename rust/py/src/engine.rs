//! The flow engine. Runs leave the GIL to other threads, and listen for Ctrl-C.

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

/// Flows that one transfer stands for. They are too many to cross into Python.
#[pyclass(frozen, module = "railsim._core")]
pub struct Crowd(pub Arc<engine::Crowd>);

#[pymethods]
impl Crowd {
    #[getter]
    fn flows(&self) -> usize {
        self.0.count_flows()
    }
}

/// A `railsim.engine.transfers.Accuracy`.
fn read_accuracy(accuracy: &Bound<'_, PyAny>) -> PyResult<Accuracy> {
    Ok(Accuracy {
        tolerance: accuracy.getattr("tolerance")?.extract()?,
        least_crowd: accuracy.getattr("least_crowd")?.extract()?,
    })
}

fn read_transfers(transfers: &Bound<'_, PyAny>) -> PyResult<Transfers> {
    let crowds: HashMap<u32, Py<Crowd>> = transfers.getattr("crowds")?.extract()?;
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
    let (first, end) = (indices(&lossless, "first_stream")?, indices(&lossless, "end_stream")?);
    Ok(Lossless {
        buffer: lossless.getattr("buffer")?.extract()?,
        free_visits: lossless.getattr("free_visits")?.extract()?,
        capacity: column(&lossless, "capacity")?,
        paths: ragged(&streams, "paths")?,
        weight: column(&streams, "weight")?,
        part: column(&streams, "part")?,
        streams: first.into_iter().zip(end).map(|(a, b)| a as usize..b as usize).collect(),
        efficiency: column(&lossless, "efficiency")?,
        in_flight: column(&lossless, "in_flight")?,
    })
}

/// Calls `play` without the GIL, and `report` with the number of transfers done as it goes.
fn watched<T: Send>(
    transfers: &Bound<'_, PyAny>,
    report: &Py<PyAny>,
    play: impl FnOnce(&Transfers, Watcher) -> Result<T, EngineError> + Send,
) -> PyResult<T> {
    let (py, transfers) = (transfers.py(), read_transfers(transfers)?);
    py.detach(|| {
        let (mut reported, mut raised) = (Instant::now(), None);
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

#[pyfunction]
fn engine_run<'py>(
    transfers: &Bound<'py, PyAny>,
    accuracy: &Bound<'py, PyAny>,
    report: Py<PyAny>,
) -> PyResult<(Floats<'py>, Floats<'py>, Floats<'py>, Option<f64>)> {
    let accuracy = read_accuracy(accuracy)?;
    let times = watched(transfers, &report, |transfers, watcher| {
        engine::run(transfers, accuracy, watcher)
    })?;
    let py = transfers.py();
    let [began, sent, arrived] =
        [times.began, times.sent, times.arrived].map(|one| one.into_pyarray(py));
    Ok((began, sent, arrived, times.doubt))
}

#[pyfunction]
fn engine_bytes_left<'py>(
    transfers: &Bound<'py, PyAny>,
    at: f64,
    accuracy: &Bound<'py, PyAny>,
    report: Py<PyAny>,
) -> PyResult<Floats<'py>> {
    let accuracy = read_accuracy(accuracy)?;
    let left = watched(transfers, &report, |transfers, watcher| {
        engine::bytes_left(transfers, at, accuracy, watcher)
    })?;
    Ok(left.into_pyarray(transfers.py()))
}

#[pyfunction]
fn engine_link_bytes_until<'py>(
    transfers: &Bound<'py, PyAny>,
    times: Vec<f64>,
    accuracy: &Bound<'py, PyAny>,
    report: Py<PyAny>,
) -> PyResult<Floats<'py>> {
    let accuracy = read_accuracy(accuracy)?;
    let rows = watched(transfers, &report, |transfers, watcher| {
        engine::link_bytes_until(transfers, &times, accuracy, watcher)
    })?;
    Ok(rows.into_pyarray(transfers.py()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Crowd>()?;
    module.add_function(wrap_pyfunction!(engine_run, module)?)?;
    module.add_function(wrap_pyfunction!(engine_bytes_left, module)?)?;
    module.add_function(wrap_pyfunction!(engine_link_bytes_until, module)?)
}
