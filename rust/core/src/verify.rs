//! Verifies a schedule by replaying it chunk by chunk. The replay counts each rank's contribution
//! to each chunk, so it also notices a contribution that is added twice.

use std::ops::Range;

use rustc_hash::FxHashMap;
use thiserror::Error;

use crate::colour::mix;

/// A rectangle of the data, which is a grid of chunks.
#[derive(Clone, Debug)]
pub struct Region {
    pub rows: Range<u32>,
    pub columns: Range<u32>,
}

/// The row and the column of a chunk.
pub type Chunk = (u32, u32);

/// What a send does with the data that it carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The data replaces what the receiver holds.
    Copy,
    /// The data is added to what the receiver holds.
    Add,
    /// A copy after which the sender no longer holds the chunk.
    Move,
}

#[derive(Clone, Debug)]
pub struct ChunkSend {
    /// A send reads what its sender held before its step.
    pub step: u32,
    pub src: u32,
    pub dst: u32,
    pub region: Region,
    pub effect: Effect,
}

/// A region of the data on one rank.
pub struct Holding {
    pub rank: u32,
    pub region: Region,
}

/// What a collective must achieve.
pub struct Goal {
    /// What each rank contributes at the start.
    pub before: Vec<Holding>,
    /// Where each rank must hold the sum of all contributions at the end.
    pub after: Vec<Holding>,
}

#[derive(Debug, Error, PartialEq)]
pub enum ScheduleFlaw {
    #[error("step {step}: rank {src} sends chunk {chunk:?} to rank {dst} before it holds it")]
    TooEarly { step: u32, src: u32, dst: u32, chunk: Chunk },
    #[error("step {step}: rank {dst} gets chunk {chunk:?} twice, the second time from rank {src}")]
    Repeated { step: u32, src: u32, dst: u32, chunk: Chunk },
    #[error("rank {rank} ends with {held} of the {needed} contributions to chunk {chunk:?}")]
    Missing { rank: u32, chunk: Chunk, held: u64, needed: u64 },
    #[error("rank {rank} ends with a contribution to chunk {chunk:?} added twice")]
    Doubled { rank: u32, chunk: Chunk },
}

/// A multiset of contributing ranks, kept as their count and the sum of their hashes.
#[derive(Clone, Copy, Default, PartialEq)]
struct Contributors {
    count: u64,
    hash: u64,
}

impl Contributors {
    fn add(&mut self, other: Contributors) {
        self.count = self.count.saturating_add(other.count);
        self.hash = self.hash.wrapping_add(other.hash);
    }
}

impl Region {
    fn chunks(&self) -> impl Iterator<Item = Chunk> {
        self.rows.clone().flat_map(|row| self.columns.clone().map(move |column| (row, column)))
    }
}

/// Checks that the sends reach the goal. They must be in order of their steps.
///
/// With `forbids_repeats`, a copy that changes nothing is also a flaw.
pub fn verify(goal: &Goal, sends: &[ChunkSend], forbids_repeats: bool) -> Result<(), ScheduleFlaw> {
    let mut held = FxHashMap::<(u32, Chunk), Contributors>::default();
    let mut complete = FxHashMap::<Chunk, Contributors>::default();
    for Holding { rank, region } in &goal.before {
        let contribution = Contributors { count: 1, hash: mix(0, (*rank).into()) };
        for chunk in region.chunks() {
            held.insert((*rank, chunk), contribution);
            complete.entry(chunk).or_default().add(contribution);
        }
    }
    for step_sends in sends.chunk_by(|a, b| a.step == b.step) {
        play_step(step_sends, &mut held, forbids_repeats)?;
    }
    for &Holding { rank, ref region } in &goal.after {
        for chunk in region.chunks() {
            let actual = held.get(&(rank, chunk)).copied().unwrap_or_default();
            let expected =
                complete.get(&chunk).copied().unwrap_or(Contributors { count: 1, hash: 0 });
            if actual.count < expected.count {
                return Err(ScheduleFlaw::Missing {
                    rank,
                    chunk,
                    held: actual.count,
                    needed: expected.count,
                });
            }
            if actual != expected {
                return Err(ScheduleFlaw::Doubled { rank, chunk });
            }
        }
    }
    Ok(())
}

fn play_step(
    sends: &[ChunkSend],
    held: &mut FxHashMap<(u32, Chunk), Contributors>,
    forbids_repeats: bool,
) -> Result<(), ScheduleFlaw> {
    let mut in_flight = Vec::new();
    for send @ &ChunkSend { step, src, dst, .. } in sends {
        for chunk in send.region.chunks() {
            let data =
                held.get(&(src, chunk)).ok_or(ScheduleFlaw::TooEarly { step, src, dst, chunk })?;
            in_flight.push((send, chunk, *data));
        }
    }
    for &(send, chunk, _) in in_flight.iter().filter(|(send, ..)| send.effect == Effect::Move) {
        held.remove(&(send.src, chunk));
    }
    for (&ChunkSend { step, src, dst, effect, .. }, chunk, data) in in_flight {
        let buffer = held.entry((dst, chunk)).or_default();
        match effect {
            Effect::Add => buffer.add(data),
            _ if forbids_repeats && *buffer == data => {
                return Err(ScheduleFlaw::Repeated { step, src, dst, chunk });
            }
            _ => *buffer = data,
        }
    }
    Ok(())
}
