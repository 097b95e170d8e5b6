//! The threads that all parallel work shares: one for each core, or `RAYON_NUM_THREADS`.
//!
//! Callers cut their work by its size alone, and add up its results in order. So no result depends
//! on how many threads there are.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::traffic::KeepGoing;

const TIME_BETWEEN_QUESTIONS: Duration = Duration::from_millis(20);

pub fn count() -> usize {
    pool().current_num_threads()
}

/// A forked process inherits no threads, so each process makes a pool of its own.
fn pool() -> &'static ThreadPool {
    static POOL: Mutex<Option<(u32, &ThreadPool)>> = Mutex::new(None);
    let mut known = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    known.take_if(|(process, _)| *process != std::process::id());
    let new = || {
        let pool = ThreadPoolBuilder::new().build().expect("a process can start threads");
        (std::process::id(), &*Box::leak(Box::new(pool)))
    };
    known.get_or_insert_with(new).1
}

/// Does short work on each item, and gives the results in order.
pub fn map<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    if items.len() < 2 || count() == 1 {
        return items.into_iter().map(work).collect();
    }
    pool().install(|| items.into_par_iter().with_max_len(1).map(&work).collect())
}

/// As `map`, for long work. Only the calling thread asks `keep_going`, and it tells the others.
pub fn map_while<T: Send, R: Send>(
    items: Vec<T>,
    keep_going: KeepGoing,
    work: impl Fn(T, KeepGoing) -> R + Sync,
) -> Vec<R> {
    if items.len() < 2 || count() == 1 {
        return items.into_iter().map(|item| work(item, keep_going)).collect();
    }
    let (has_stopped, mut results) = (AtomicBool::new(false), Vec::new());
    let (is_working, done) = channel::<()>();
    pool().in_place_scope(|scope| {
        scope.spawn(|_| {
            results = map(items, |item| work(item, &mut || !has_stopped.load(Ordering::Relaxed)));
            drop(is_working);
        });
        while done.recv_timeout(TIME_BETWEEN_QUESTIONS) == Err(RecvTimeoutError::Timeout) {
            has_stopped.fetch_or(!keep_going(), Ordering::Relaxed);
        }
    });
    results
}
