//! Max-min fair sharing of links among a DAG of transfers and delays.
//!
//! `player` follows the dependencies, and tells `sharing` when transfers begin. `sharing` keeps the
//! rates fair, and says when each transfer has been sent. Where very many flows of one task are
//! under way and a tolerance is given, `stepping` takes the place of `sharing`. `spraying` and
//! `pauses` add the waits that packets cause, for transfers that ask for them. The engine knows
//! nothing about GPUs.
//!
//! Here two transfers share a link of 10 bytes per second. Each gets 5 until the first ends after 2
//! seconds, and the second then sends its last 20 bytes at the full rate:
//!
//! ```
//! use railsim_core::engine::{Accuracy, Transfers, run, unwatched};
//!
//! let mut transfers = Transfers { capacity: vec![10.0], ..Transfers::default() };
//! transfers.push(10.0, &[(0, 1.0)]);
//! transfers.push(30.0, &[(0, 1.0)]);
//! assert_eq!(run(&transfers, Accuracy::EXACT, &mut unwatched).unwrap().sent, [2.0, 4.0]);
//! ```

mod accuracy;
pub mod crowd;
mod crowding;
mod group;
mod group_loads;
mod heap;
mod level;
mod link;
mod monitors;
mod pauses;
mod player;
mod repair;
mod routes;
mod sharing;
mod spraying;
mod stepping;
mod transfers;

#[cfg(test)]
mod laws;

use std::ops::ControlFlow;

pub use accuracy::Accuracy;
use accuracy::{PlayedRun, StepSettings};
pub use crowd::Crowd;
pub use pauses::Lossless;
use player::Player;
pub use spraying::Spraying;
pub use transfers::{EngineError, Transfers};

/// By transfer: when it began, when it sent its last byte, and when that byte arrived.
#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    pub began: Vec<f64>,
    pub sent: Vec<f64>,
    pub arrived: Vec<f64>,
    /// If any of the run was played in steps: the largest relative change in a task's finish when
    /// the steps were last halved.
    pub error_estimate: Option<f64>,
}

/// A callback that is told how many transfers are done, every few milliseconds of a long run. It
/// may stop the run.
pub type Watcher<'a> = &'a mut dyn FnMut(usize) -> ControlFlow<()>;

/// A watcher that lets every run finish.
pub fn unwatched(_done: usize) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

/// Plays the transfers until the last has arrived.
pub fn run(
    transfers: &Transfers,
    accuracy: Accuracy,
    watcher: Watcher,
) -> Result<Timeline, EngineError> {
    let routes = transfers.checked_routes()?;
    accuracy.refine(transfers, |stepping| {
        let mut player = Player::new(transfers, &routes, stepping)?;
        player.play_until(f64::MAX, watcher)?;
        Ok(PlayedRun { stepped_from: player.stepped_from, timeline: player.into_timeline() })
    })
}

/// Returns the bytes that each transfer has yet to send at a moment. For a crowd, that is the same
/// share of its size as its slowest flow has left.
pub fn bytes_left(
    transfers: &Transfers,
    at: f64,
    accuracy: Accuracy,
    watcher: Watcher,
) -> Result<Vec<f64>, EngineError> {
    let routes = transfers.checked_routes()?;
    let mut player = Player::new(transfers, &routes, accuracy.unchecked(transfers))?;
    player.play_until(at, watcher)?;
    let mut left = transfers.size.clone();
    let begun = player.done_by(at).chain(player.under_way(at).map(|(transfer, _)| transfer));
    begun.for_each(|transfer| left[transfer] = 0.0);
    player.under_way(at).for_each(|(transfer, bytes)| left[transfer] = left[transfer].max(bytes));
    Ok(left)
}

/// Returns the bytes that each link has carried by each of the ascending `times`, with one row
/// after another.
pub fn link_bytes_until(
    transfers: &Transfers,
    times: &[f64],
    accuracy: Accuracy,
    watcher: Watcher,
) -> Result<Vec<f64>, EngineError> {
    let routes = transfers.checked_routes()?;
    let mut player = Player::new(transfers, &routes, accuracy.unchecked(transfers))?;
    let mut rows = Vec::with_capacity(times.len() * transfers.capacity.len());
    let mut of_finished = vec![0.0; transfers.capacity.len()];
    let mut counted = 0;
    for &time in times {
        player.play_until(time, watcher)?;
        player.report(watcher)?;
        for transfer in player.finished()[counted..].iter().map(|&transfer| transfer as usize) {
            transfers.carry(transfer, transfers.size[transfer], &mut of_finished);
        }
        counted = player.finished().len();
        let row = rows.len();
        rows.extend_from_slice(&of_finished);
        player.add_carried(time, &mut rows[row..]);
    }
    Ok(rows)
}
