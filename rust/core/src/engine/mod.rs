//! Max-min fair sharing of links among a DAG of transfers and delays.
//!
//! `player` follows the dependencies and tells `sharing` when transfers begin; `sharing` keeps
//! the rates fair and says when each has been sent. Where very many flows of one task are under
//! way and a tolerance is given, `stepping` takes its place. `spraying` and `pauses` add the waits
//! that packets cause, for transfers that ask for them. The engine knows nothing of GPUs.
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
mod footprint;
mod group;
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
use accuracy::Stepping;
pub use crowd::Crowd;
pub use pauses::Lossless;
use player::Player;
pub use spraying::Spraying;
pub use transfers::{EngineError, Transfers};

/// When each transfer began, sent its last byte, and had it arrive.
#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    pub began: Vec<f64>,
    pub sent: Vec<f64>,
    pub arrived: Vec<f64>,
    /// If any of it was played in steps: how far, relatively, a task's finish moved at most when
    /// their length was last halved.
    pub doubt: Option<f64>,
}

/// Hears, every few milliseconds of a long run, how many transfers are done. It may stop the run.
pub type Watcher<'a> = &'a mut dyn FnMut(usize) -> ControlFlow<()>;

/// The watcher that lets every run finish.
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
        Ok((player.stepped_from, player.into_timeline()))
    })
}

/// The bytes that each transfer has yet to send at a moment. A crowd has as much of its size left
/// as its slowest flow has.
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

/// For each of the ascending `times`, a row of the bytes that each link has carried by then.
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
