//! The threads that all parallel work shares: one for each core, or `RAYON_NUM_THREADS`.
//!
//! Callers divide their work by its size alone, and add up the results in order. So no result
//! depends on the number of threads.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::traffic::KeepGoing;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub fn count() -> usize {
    pool().current_num_threads()
}

/// Returns this process's pool. A forked process inherits no threads, so it creates a new pool.
fn pool() -> &'static ThreadPool {
    struct ProcessPool {
        process: u32,
        pool: &'static ThreadPool,
    }
    static POOL: Mutex<Option<ProcessPool>> = Mutex::new(None);
    let mut current = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    current.take_if(|current| current.process != std::process::id());
    let create = || {
        let pool = ThreadPoolBuilder::new().build().expect("a process can start threads");
        ProcessPool { process: std::process::id(), pool: Box::leak(Box::new(pool)) }
    };
    current.get_or_insert_with(create).pool
}

/// Does a short piece of work on each item in parallel, and returns the results in order.
pub fn map<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    if items.len() < 2 || count() == 1 {
        return items.into_iter().map(work).collect();
    }
    pool().install(|| items.into_par_iter().with_max_len(1).map(&work).collect())
}

/// Like `map`, for work that is long enough to need interrupting. Only the calling thread polls
/// `keep_going`, and it passes the answer on to the workers.
pub fn map_while<T: Send, R: Send>(
    items: Vec<T>,
    keep_going: KeepGoing,
    work: impl Fn(T, KeepGoing) -> R + Sync,
) -> Vec<R> {
    if items.len() < 2 || count() == 1 {
        return items.into_iter().map(|item| work(item, keep_going)).collect();
    }
    let has_stopped = AtomicBool::new(false);
    let mut results = Vec::new();
    // Nothing is ever sent. The channel closes when the work is done, which ends the wait below.
    let (is_working, done) = channel::<()>();
    pool().in_place_scope(|scope| {
        scope.spawn(|_| {
            results = map(items, |item| work(item, &mut || !has_stopped.load(Ordering::Relaxed)));
            drop(is_working);
        });
        while done.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            if !keep_going() {
                has_stopped.store(true, Ordering::Relaxed);
            }
        }
    });
    results
}
