//! The engine's input, and the checks on it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::routes::{Routes, row_of};
use super::{Crowd, Lossless, Spraying};
use crate::ragged::Ragged;
use crate::traffic::LinkUse;

/// All numbers stay within this factor of 1, so that no product of them overflows.
pub(super) const RANGE: f64 = 1e50;

/// Links, and transfers over them. Every column except `capacity` and `coefficient` is by transfer.
#[derive(Clone, Debug, Default)]
pub struct Transfers {
    /// By link, in bytes per second.
    pub capacity: Vec<f64>,
    /// In bytes. A transfer with no bytes or no links is a pure delay.
    pub size: Vec<f64>,
    /// The seconds from sending the last byte to its arrival. The latency occupies no link.
    pub latency: Vec<f64>,
    /// The least time from the beginning to sending the last byte. This column may be left empty.
    pub least_time: Vec<f64>,
    /// The earliest time at which the transfer may begin.
    pub start: Vec<f64>,
    /// The links of each transfer. If there are several `copies`, only the first copy has rows
    /// here.
    pub links: Ragged<u32>,
    /// Parallel to the values of `links`: at rate r a transfer uses `coefficient` × r of the link.
    pub coefficient: Vec<f64>,
    /// The transfers that must have been sent before each transfer begins.
    pub after_sent: Ragged<u32>,
    /// The transfers that must have arrived before each transfer begins.
    pub after_arrived: Ragged<u32>,
    /// How many times the transfers repeat, with the same links and sizes. Both 0 and 1 mean once.
    pub copies: usize,
    /// The task of each transfer. A tolerance applies only to the last finish in each task. If this
    /// column is left empty, each transfer is a separate task.
    pub task: Vec<u32>,
    /// The transfers that stand for many flows.
    pub crowds: FxHashMap<u32, Arc<Crowd>>,
    /// Without this and `lossless`, the flows are purely fluid.
    pub spraying: Option<Spraying>,
    pub lossless: Option<Lossless>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum EngineError {
    #[error("{column} has {found} rows, not {wanted}. Make the lengths match.")]
    Length { column: &'static str, found: usize, wanted: usize },
    #[error("Link {link} has the bandwidth {value}. Use a number from 1e-50 to 1e50.")]
    Capacity { link: usize, value: f64 },
    #[error("Flow {flow} has the {column} {value}. Use a finite number from 0 to 1e50.")]
    OutOfRange { flow: usize, column: &'static str, value: f64 },
    #[error("Flow {flow} names link {link}, but there are {links} links. Number them from 0.")]
    NoSuchLink { flow: usize, link: u32, links: usize },
    #[error(
        "Flow {flow} crosses link {link}, whose bandwidth is 0, so it would never finish. \
         Route it around that link."
    )]
    DeadLink { flow: usize, link: u32 },
    #[error("Flow {flow} waits for flow {other}, which does not exist. Number flows from 0.")]
    NoSuchFlow { flow: usize, other: u32 },
    #[error("Flow {flow} waits for itself through a cycle of dependencies. Remove one of them.")]
    Cycle { flow: usize },
    #[error("The run was stopped.")]
    Stopped,
}

impl Transfers {
    /// Adds a transfer over `(link, coefficient)` pairs that starts at once and has no latency.
    pub fn push(&mut self, size: f64, hops: &[LinkUse]) {
        self.size.push(size);
        self.latency.push(0.0);
        self.start.push(0.0);
        self.links.push(hops.iter().map(|&(link, _)| link));
        self.coefficient.extend(hops.iter().map(|&(_, coefficient)| coefficient));
        self.after_sent.push([]);
        self.after_arrived.push([]);
    }

    /// Returns the `(link, coefficient)` pairs of a transfer.
    pub fn hops(&self, transfer: usize) -> impl Iterator<Item = LinkUse> + Clone {
        let row = row_of(transfer, self.links.len());
        let coefficients = &self.coefficient[self.links.span(row)];
        self.links[row].iter().copied().zip(coefficients.iter().copied())
    }

    /// Adds to `by_link` the load that this many bytes of a transfer put on each link.
    pub(super) fn carry(&self, transfer: usize, bytes: f64, by_link: &mut [f64]) {
        self.hops(transfer).for_each(|(link, share)| by_link[link as usize] += share * bytes);
    }

    pub(super) fn task_of(&self, transfer: u32) -> u32 {
        self.task.get(transfer as usize).copied().unwrap_or(transfer)
    }

    pub(super) fn count_tasks(&self) -> usize {
        self.task.iter().max().map_or(self.size.len(), |&last| last as usize + 1)
    }

    pub(super) fn crowd(&self, transfer: u32) -> Option<&Crowd> {
        self.crowds.get(&transfer).map(Arc::as_ref)
    }

    /// Returns the transfers that a transfer waits for, whether until they are sent or until they
    /// arrive.
    pub(super) fn awaited(&self, transfer: usize) -> impl Iterator<Item = u32> {
        self.after_sent[transfer].iter().chain(&self.after_arrived[transfer]).copied()
    }

    /// Checks the input, and prepares its routes for exact sharing.
    pub(super) fn checked_routes(&self) -> Result<Routes, EngineError> {
        self.check_lengths()?;
        let is_capacity = |value: f64| value == 0.0 || value >= 1.0 / RANGE;
        if let Some(link) = self.capacity.iter().position(|&value| !is_capacity(value)) {
            return Err(EngineError::Capacity { link, value: self.capacity[link] });
        }
        (0..self.size.len()).try_for_each(|flow| self.check_transfer(flow))?;
        Ok(Routes::of(self))
    }

    fn check_lengths(&self) -> Result<(), EngineError> {
        let count = self.size.len();
        let columns = [
            ("latency", self.latency.len(), count),
            ("start", self.start.len(), count),
            ("task", if self.task.is_empty() { count } else { self.task.len() }, count),
            ("links", self.links.len() * self.copies.max(1), count),
            ("after_sent", self.after_sent.len(), count),
            ("after_arrived", self.after_arrived.len(), count),
            ("coefficient", self.coefficient.len(), self.links.values().len()),
        ];
        match columns.into_iter().find(|(_, found, wanted)| found != wanted) {
            Some((column, found, wanted)) => Err(EngineError::Length { column, found, wanted }),
            None => Ok(()),
        }
    }

    fn check_transfer(&self, flow: usize) -> Result<(), EngineError> {
        let check_range = |column, value| {
            if (0.0..=RANGE).contains(&value) {
                Ok(())
            } else {
                Err(EngineError::OutOfRange { flow, column, value })
            }
        };
        check_range("size", self.size[flow])?;
        check_range("latency", self.latency[flow])?;
        check_range("start", self.start[flow])?;
        // Later copies have the same links as the first, which have been checked.
        for (link, coefficient) in self.hops(flow).take_while(|_| flow < self.links.len()) {
            check_range("coefficient", coefficient)?;
            let Some(&capacity) = self.capacity.get(link as usize) else {
                return Err(EngineError::NoSuchLink { flow, link, links: self.capacity.len() });
            };
            if capacity == 0.0 && self.can_slow(flow, link, coefficient) {
                return Err(EngineError::DeadLink { flow, link });
            }
        }
        match self.awaited(flow).find(|&other| other as usize >= self.size.len()) {
            Some(other) => Err(EngineError::NoSuchFlow { flow, other }),
            None => Ok(()),
        }
    }

    /// Returns whether a hop takes any time at all.
    pub(super) fn can_slow(&self, transfer: usize, link: u32, coefficient: f64) -> bool {
        self.size[transfer] > 0.0
            && coefficient >= 1.0 / RANGE
            && self.capacity[link as usize] <= RANGE
    }
}
