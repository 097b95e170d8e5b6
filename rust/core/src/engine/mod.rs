//! Max-min fair sharing of links among a DAG of transfers and delays.
//!
//! `player` follows the dependencies and tells `sharing` when transfers begin; `sharing` keeps
//! the rates fair and says when each has been sent. `spraying` and `pauses` add the waits
//! that packets cause, for transfers that ask for them. The engine knows nothing of GPUs.
//!
//! ```
//! use railsim_core::engine::{Transfers, run, unwatched};
//!
//! let mut transfers = Transfers { capacity: vec![10.0], ..Transfers::default() };
//! transfers.push(10.0, &[(0, 1.0)]);
//! transfers.push(30.0, &[(0, 1.0)]);
//! assert_eq!(run(&transfers, 0.0, &mut unwatched).unwrap().sent, [2.0, 4.0]);
//! ```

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
mod transfers;

#[cfg(test)]
mod laws;

use std::ops::ControlFlow;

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
}

/// Hears, every few milliseconds of a long run, how many transfers are done. It may stop the run.
pub type Watcher<'a> = &'a mut dyn FnMut(usize) -> ControlFlow<()>;

/// The watcher that lets every run finish.
pub fn unwatched(_done: usize) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

/// Plays the transfers until the last has arrived. A `tolerance` of zero is exact.
pub fn run(
    transfers: &Transfers,
    tolerance: f64,
    watcher: Watcher,
) -> Result<Timeline, EngineError> {
    let routes = transfers.checked_routes()?;
    let mut player = Player::new(transfers, &routes, tolerance)?;
    player.play_until(f64::MAX, watcher)?;
    Ok(player.into_timeline())
}

/// The bytes that each transfer has yet to send at a moment.
pub fn bytes_left(
    transfers: &Transfers,
    at: f64,
    tolerance: f64,
    watcher: Watcher,
) -> Result<Vec<f64>, EngineError> {
    let routes = transfers.checked_routes()?;
    let mut player = Player::new(transfers, &routes, tolerance)?;
    player.play_until(at, watcher)?;
    let mut left = transfers.size.clone();
    player.done_by(at).for_each(|transfer| left[transfer] = 0.0);
    player.under_way(at).for_each(|(transfer, bytes)| left[transfer] = bytes);
    Ok(left)
}

/// For each of the ascending `times`, a row of the bytes that each link has carried by then.
pub fn link_bytes_until(
    transfers: &Transfers,
    times: &[f64],
    tolerance: f64,
    watcher: Watcher,
) -> Result<Vec<f64>, EngineError> {
    let routes = transfers.checked_routes()?;
    let mut player = Player::new(transfers, &routes, tolerance)?;
    let carry = |row: &mut [f64], transfer: usize, bytes: f64| {
        transfers.hops(transfer).for_each(|(link, share)| row[link as usize] += share * bytes);
    };
    let mut rows = Vec::with_capacity(times.len() * transfers.capacity.len());
    let mut of_finished = vec![0.0; transfers.capacity.len()];
    let mut counted = 0;
    for &time in times {
        player.play_until(time, watcher)?;
        player.report(watcher)?;
        for &transfer in &player.finished()[counted..] {
            carry(&mut of_finished, transfer as usize, transfers.size[transfer as usize]);
        }
        counted = player.finished().len();
        let row = rows.len();
        rows.extend_from_slice(&of_finished);
        for (transfer, left) in player.under_way(time) {
            carry(&mut rows[row..], transfer, transfers.size[transfer] - left);
        }
    }
    Ok(rows)
}
