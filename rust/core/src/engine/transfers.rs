//! What the engine plays, and what it refuses.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::routes::{Routes, row_of};
use super::{Crowd, Lossless, Spraying};
use crate::ragged::Ragged;

/// Figures stay within this factor of one, so that no product of them overflows.
pub(super) const RANGE: f64 = 1e50;

/// Links, and transfers over them. Every column but `capacity` and `coefficient` is by transfer.
#[derive(Clone, Debug, Default)]
pub struct Transfers {
    pub capacity: Vec<f64>,
    /// A transfer with no bytes or no links is a pure delay.
    pub size: Vec<f64>,
    /// From the last byte sent to the last byte arrived. It occupies no link.
    pub latency: Vec<f64>,
    /// The least time from the beginning to the last byte sent. It may be left empty.
    pub least_time: Vec<f64>,
    /// The earliest moment to begin.
    pub start: Vec<f64>,
    /// A row for each transfer, or if there are `copies` of the same transfers, for those of one.
    pub links: Ragged<u32>,
    /// Parallel to the values of `links`: at rate r a transfer uses `coefficient` × r of the link.
    pub coefficient: Vec<f64>,
    pub after_sent: Ragged<u32>,
    pub after_arrived: Ragged<u32>,
    /// How many times the transfers repeat, with the same links and sizes. 0 stands for 1.
    pub copies: usize,
    /// Of the transfers of one task, only the last finish is held to a tolerance. If this is left
    /// empty, each is a task of its own.
    pub task: Vec<u32>,
    /// The transfers that stand for many flows.
    pub crowds: FxHashMap<u32, Arc<Crowd>>,
    /// Without these two, the flows are pure fluid.
    pub spraying: Option<Spraying>,
    pub lossless: Option<Lossless>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum EngineError {
    #[error("{column} has {found} rows, not {wanted}. Give it one for each.")]
    Length { column: &'static str, found: usize, wanted: usize },
    #[error("Link {link} has the bandwidth {value}. Use a number from 1e-50 to 1e50.")]
    Capacity { link: usize, value: f64 },
    #[error("Flow {flow} has the {column} {value}. Use a finite number from 0 to 1e50.")]
    Figure { flow: usize, column: &'static str, value: f64 },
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
    pub fn push(&mut self, size: f64, hops: &[(u32, f64)]) {
        self.size.push(size);
        self.latency.push(0.0);
        self.start.push(0.0);
        self.links.push(hops.iter().map(|hop| hop.0));
        self.coefficient.extend(hops.iter().map(|hop| hop.1));
        self.after_sent.push([]);
        self.after_arrived.push([]);
    }

    /// The `(link, coefficient)` pairs of a transfer.
    pub fn hops(&self, transfer: usize) -> impl Iterator<Item = (u32, f64)> + Clone {
        let row = row_of(transfer, self.links.len());
        let coefficients = &self.coefficient[self.links.span(row)];
        self.links[row].iter().copied().zip(coefficients.iter().copied())
    }

    /// Adds to a figure for each link what so many bytes of a transfer put on it.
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

    /// The transfers that one waits for, in either way.
    pub(super) fn awaited(&self, transfer: usize) -> impl Iterator<Item = u32> {
        self.after_sent[transfer].iter().chain(&self.after_arrived[transfer]).copied()
    }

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
        let figure = |column, value| match (0.0..=RANGE).contains(&value) {
            true => Ok(()),
            false => Err(EngineError::Figure { flow, column, value }),
        };
        figure("size", self.size[flow])?;
        figure("latency", self.latency[flow])?;
        figure("start", self.start[flow])?;
        for (link, coefficient) in self.hops(flow).take_while(|_| flow < self.links.len()) {
            figure("coefficient", coefficient)?;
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

    /// Whether a hop takes any time at all.
    pub(super) fn can_slow(&self, transfer: usize, link: u32, coefficient: f64) -> bool {
        self.size[transfer] > 0.0
            && coefficient >= 1.0 / RANGE
            && self.capacity[link as usize] <= RANGE
    }
}
