//! Lets Ctrl-C stop long work that runs without the GIL.

use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// How often to check for signals. A check takes the GIL, which other threads want too.
const INTERVAL: Duration = Duration::from_millis(50);

/// Runs Python's signal handlers. In a background thread, it also checks that the caller is still
/// waiting.
fn check_in(py: Python) -> PyResult<()> {
    py.check_signals()?;
    py.import("railsim._base.progress")?.call_method0("stop_if_abandoned").map(drop)
}

pub struct Signals {
    last_checked: Instant,
    /// What a handler raised, such as `KeyboardInterrupt`.
    pub raised: PyResult<()>,
}

impl Signals {
    pub fn new() -> Self {
        Self { last_checked: Instant::now(), raised: Ok(()) }
    }

    /// Returns `false` once a handler has raised an exception.
    pub fn keep_going(&mut self) -> bool {
        if self.raised.is_ok() && self.last_checked.elapsed() > INTERVAL {
            self.raised = Python::attach(check_in);
            self.last_checked = Instant::now();
        }
        self.raised.is_ok()
    }
}
