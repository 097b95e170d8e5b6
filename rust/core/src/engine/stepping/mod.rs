//! Plays crowded traffic in steps of time, in each of which many flows end.
//!
//! Within a step, each link lets each of its flows send up to the same number of bytes, and a flow
//! that has fewer left takes only those. On one link that is exact for a step of any length. The
//! error comes from flows whose bottleneck changes within a step, so it shrinks with the steps.
//!
//! One figure, the *coarseness*, scales all that is allowed: the share of a task's flows that end
//! in a step, and how far the levels may be from fair.

mod levels;
mod moving;
mod party;
mod solving;

use super::sharing::Pause;
use super::transfers::{EngineError, RANGE, Transfers};
use crate::threads;
use levels::Levels;
use moving::{Moving, allow_for_rising_rates};
use party::{Owner, Party, flocks_of_crowd, flocks_of_flows};

/// A flow that joins a large task may wait for this share of a usual step.
const JOINING_DELAY: f64 = 0.125;
const WORK_WORTH_THREADS: usize = 100_000;

pub struct Stepper<'a> {
    transfers: &'a Transfers,
    coarseness: f64,
    levels: Levels,
    parties: Vec<Party>,
    /// The flows of crowds that have ended.
    pub ended_in_crowds: usize,
}

/// A flock in a pass.
struct Member<'m> {
    owner: Owner,
    moving: &'m mut Moving,
    is_watched: bool,
}

impl<'a> Stepper<'a> {
    pub fn new(transfers: &'a Transfers, coarseness: f64) -> Self {
        let levels = Levels::new(transfers.capacity.iter().map(|one| one.min(RANGE)).collect());
        Self { transfers, coarseness, levels, parties: Vec::new(), ended_in_crowds: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.parties.is_empty()
    }

    /// Adds transfers with their bytes left. `began` says when one did.
    pub fn begin(&mut self, flows: &mut [(u32, f64)], began: &[f64]) {
        let transfers = self.transfers;
        let sort =
            |&(flow, _): &(u32, f64)| (transfers.task_of(flow), transfers.crowd(flow).is_some());
        flows.sort_by_key(sort);
        for alike in flows.chunk_by(|one, other| sort(one) == sort(other)) {
            let (task, are_crowds) = sort(&alike[0]);
            let flocks = if are_crowds {
                let crowds =
                    alike.iter().filter_map(|&(one, _)| Some((one, transfers.crowd(one)?)));
                crowds.flat_map(|(one, crowd)| flocks_of_crowd(transfers, one, crowd)).collect()
            } else {
                flocks_of_flows(transfers, alike)
            };
            for (link, coefficient) in flocks.iter().flat_map(|(_, moving)| moving.coefficients()) {
                self.levels.admit(link, coefficient);
            }
            let known = self.parties.iter().position(|party| party.task == task);
            if known.is_none() {
                let began = began[alike[0].0 as usize];
                self.parties.push(Party { task, began, flocks: Vec::new(), peak: 0 });
            }
            let place = known.unwrap_or(self.parties.len() - 1);
            let party = &mut self.parties[place];
            party.flocks.extend(flocks);
            party.peak = party.peak.max(party.len());
        }
    }

    /// Gives up the transfers under way, with their bytes left, once no task has many flows. Flows
    /// that still keep `joining` one that has thinned out may be quicker to play exactly too.
    pub fn hand_back(&mut self, joining: bool) -> Option<Vec<(u32, f64)>> {
        let is_plain = |party: &Party| party.flocks.iter().all(|flock| flock.0 == Owner::Itself);
        let has_thinned = |party: &Party| self.parties.len() == 1 && party.len() < party.peak / 2;
        let is_quiet = |party: &Party| party.is_watched() || (joining && has_thinned(party));
        if !self.parties.iter().all(|party| is_quiet(party) && is_plain(party)) {
            return None;
        }
        let flows = self.bytes_left().map(|(flow, left)| (flow as u32, left)).collect();
        self.parties.clear();
        self.levels.forget();
        Some(flows)
    }

    /// Plays one step from `now`, and gives the moment at which it ends. That is `end` at the
    /// latest, and no later than the `next` beginning, unless that transfer can wait a little.
    ///
    /// Adds to `ended` the transfers that were sent, and when.
    pub fn step(
        &mut self,
        [now, end]: [f64; 2],
        next: Option<(u32, f64)>,
        ended: &mut Vec<(u32, f64)>,
        pause: Pause,
    ) -> Result<f64, EngineError> {
        let usual = self.bearable(now).usual;
        let end = next.map_or(end, |(transfer, moment)| {
            let task = self.transfers.task_of(transfer);
            let joins = self.parties.iter().any(|party| party.task == task && !party.is_watched());
            let delay = if joins { JOINING_DELAY * self.coarseness * usual } else { 0.0 };
            end.min(moment.max(now + delay))
        });
        let length = self.solve(now, usual.min(end - now), pause)?;
        self.levels.end_step(length);
        self.advance(now, length, ended);
        if self.is_idle() {
            self.levels.forget();
        }
        Ok(if length < end - now { now + length } else { end })
    }

    /// The transfers under way. A crowd has as much of its size left as its slowest flow has.
    pub fn bytes_left(&self) -> impl Iterator<Item = (usize, f64)> {
        let flocks = self.parties.iter().flat_map(|party| &party.flocks);
        flocks.flat_map(move |&(owner, ref moving)| {
            let flows =
                (0..moving.len()).map(|flow| (moving.numbers[flow], moving.bytes_left(flow)));
            flows.map(move |(number, left)| match owner {
                Owner::Itself => (number as usize, left),
                Owner::Crowd { transfer, flock } => {
                    let crowd = &self.transfers.crowds[&transfer];
                    let size = crowd.flocks[flock].size[number as usize];
                    (transfer as usize, left * crowd.mean_size / f64::from(size))
                }
            })
        })
    }

    /// The bytes that the flows under way have yet to put on links. A link may repeat.
    pub fn loads_left(&self) -> impl Iterator<Item = (u32, f64)> {
        self.parties
            .iter()
            .flat_map(|party| &party.flocks)
            .flat_map(|(_, one)| one.sum_on_links(|flow| one.bytes_left(flow)))
    }

    /// For the flows of crowds that are under way: their transfer, a link, their summed coefficients
    /// on it, and the bytes that they put on it from beginning to end. A link may repeat.
    pub fn crowd_flows(&self, mut visit: impl FnMut(usize, u32, f64, f64)) {
        for (owner, moving) in self.parties.iter().flat_map(|party| &party.flocks) {
            let &Owner::Crowd { transfer, flock } = owner else { continue };
            let (crowd, transfer) = (&self.transfers.crowds[&transfer], transfer as usize);
            let (sizes, unit) =
                (&crowd.flocks[flock].size, self.transfers.size[transfer] / crowd.mean_size);
            let whole = |flow: usize| f64::from(sizes[moving.numbers[flow] as usize]) * unit;
            for ((link, flows), (_, bytes)) in
                moving.sum_on_links(|_| 1.0).zip(moving.sum_on_links(whole))
            {
                visit(transfer, link, flows, bytes);
            }
        }
    }

    fn advance(&mut self, now: f64, length: f64, ended: &mut Vec<(u32, f64)>) {
        let by_flock = on_each(&mut self.parties, |Member { owner, moving, is_watched }| {
            let (mut sent, before, mut last) = (Vec::new(), moving.len(), 0.0);
            if owner == Owner::Itself {
                moving.advance(|flow, ends, share| sent.extend(ends.then(|| (flow, share.into()))));
            } else {
                // This counts only once all its flows have ended.
                moving.advance(|_, _, share| last = if share > last { share } else { last });
            }
            if !is_watched {
                allow_for_rising_rates(&mut sent, moving.len());
            }
            sent.iter_mut().for_each(|(_, share)| *share = now + length * *share);
            (owner, sent, before - moving.len(), now + length * f64::from(last))
        });
        let mut crowds: Vec<(u32, f64)> = Vec::new();
        for (owner, sent, count, last) in by_flock {
            ended.extend(sent);
            if let Owner::Crowd { transfer, .. } = owner {
                self.ended_in_crowds += count;
                match crowds.last_mut().filter(|crowd| crowd.0 == transfer) {
                    Some(crowd) => crowd.1 = crowd.1.max(last),
                    None => crowds.push((transfer, last)),
                }
            }
        }
        self.parties.iter_mut().for_each(|party| party.flocks.retain(|(_, one)| one.len() > 0));
        self.parties.retain(|party| !party.flocks.is_empty());
        for (owner, _) in self.parties.iter().flat_map(|party| &party.flocks) {
            if let &Owner::Crowd { transfer, .. } = owner {
                crowds.retain(|crowd| crowd.0 != transfer);
            }
        }
        ended.extend(crowds);
    }
}

fn members(parties: &mut [Party]) -> impl Iterator<Item = Member<'_>> {
    parties.iter_mut().flat_map(|party| {
        let is_watched = party.is_watched();
        party.flocks.iter_mut().map(move |(owner, moving)| Member {
            owner: *owner,
            moving,
            is_watched,
        })
    })
}

/// Does a pass over each flock, on all cores if that pays.
fn on_each<R: Send>(parties: &mut [Party], pass: impl Fn(Member) -> R + Sync) -> Vec<R> {
    let members: Vec<Member> = members(parties).collect();
    if members.iter().map(|member| member.moving.work()).sum::<usize>() < WORK_WORTH_THREADS {
        return members.into_iter().map(pass).collect();
    }
    threads::map(members, pass)
}
