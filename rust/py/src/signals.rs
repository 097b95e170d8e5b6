//! Lets Ctrl-C stop long work that runs without the interpreter's lock.

use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// Asking takes the lock, which other threads want too.
const INTERVAL: Duration = Duration::from_millis(50);

/// Runs signal handlers, or in a helper thread, asks whether its caller still waits.
fn check_in(py: Python) -> PyResult<()> {
    py.check_signals()?;
    py.import("railsim._base.progress")?.call_method0("stop_if_abandoned").map(drop)
}

pub struct Signals {
    asked: Instant,
    /// What a handler raised, such as `KeyboardInterrupt`.
    pub raised: PyResult<()>,
}

impl Signals {
    pub fn new() -> Self {
        Self { asked: Instant::now(), raised: Ok(()) }
    }

    pub fn keep_going(&mut self) -> bool {
        if self.raised.is_ok() && self.asked.elapsed() > INTERVAL {
            (self.raised, self.asked) = (Python::attach(check_in), Instant::now());
        }
        self.raised.is_ok()
    }
}
