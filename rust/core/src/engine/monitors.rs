//! Monitors the bandwidth that guests take on each link, and queues the links that need a repair.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::group_loads::GroupLoad;

/// In one sweep, this many links may be repaired although the sweep has passed their level. Any
/// more wait for the next sweep.
const MAX_STEPS_BACK: usize = 32;

/// The part of a link's state that every change of a guest's rate touches. It fills half a cache
/// line.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(32))]
pub struct Monitor {
    /// How much more bandwidth the guests take than the link expects.
    pub excess: f64,
    /// No guest is faster than this.
    pub fastest: f64,
    /// The monitor marks its link dirty when `excess` is further from zero than this.
    leeway: f64,
    /// It also marks the link dirty when a guest goes faster than this.
    speed_limit: f64,
}

impl Monitor {
    /// Records that guests, whose rate is now `rate`, take `more` bandwidth. Returns whether that
    /// is out of bounds.
    #[inline]
    fn record(&mut self, more: f64, rate: f64) -> bool {
        self.excess += more;
        self.fastest = if rate > self.fastest { rate } else { self.fastest };
        (self.excess.abs() > self.leeway) | (rate > self.speed_limit)
    }

    pub fn arm(&mut self, leeway: f64, speed_limit: f64) {
        self.leeway = leeway;
        self.speed_limit = speed_limit;
    }

    /// Removes the bounds from a dirty link's monitor, so that the link is queued only once.
    fn disarm(&mut self) {
        self.arm(f64::INFINITY, f64::INFINITY);
    }
}

pub struct LinkMonitors {
    pub by_link: Vec<Monitor>,
    /// By link: the rate of its group, or zero if the group is empty. One more zero at the end is
    /// the rate of flows that are done.
    pub rates: Vec<f64>,
    dirty: DirtyQueue,
}

impl LinkMonitors {
    pub fn new(links: usize) -> Self {
        Self {
            by_link: vec![Monitor::default(); links],
            rates: vec![0.0; links + 1],
            dirty: DirtyQueue::default(),
        }
    }

    /// Records that guests of `link`, whose rate is now `rate`, take `more` of its bandwidth.
    #[inline]
    pub fn record(&mut self, link: u32, more: f64, rate: f64) {
        self.record_all([(link, more)].into_iter(), rate);
    }

    /// Like `record`, for several pairs of a link and its change in bandwidth.
    #[inline]
    pub fn record_all(&mut self, changes: impl Iterator<Item = (u32, f64)>, rate: f64) {
        let monitors = &mut self.by_link[..];
        for (link, more) in changes {
            let monitor = &mut monitors[link as usize];
            if monitor.record(more, rate) {
                monitor.disarm();
                let group_rate = self.rates[link as usize];
                self.dirty.push(link, if group_rate > 0.0 { group_rate } else { rate });
            }
        }
    }

    /// Like `record_all`, for a large group whose rate changes by `change`. A loop without branches
    /// updates the monitors, and only the few links that turn dirty are visited again.
    pub fn record_loads(&mut self, loads: &[GroupLoad], change: f64, rate: f64) {
        for batch in loads.chunks(64) {
            let mut alarms = alarms(&mut self.by_link, batch, change, rate);
            while alarms != 0 {
                let bit = alarms.trailing_zeros() as usize;
                self.record(batch[batch.len() - 1 - bit].link, 0.0, rate);
                alarms &= alarms - 1;
            }
        }
    }

    /// Queues a link, unless it is queued already.
    pub fn mark_dirty(&mut self, link: u32) {
        let monitor = &mut self.by_link[link as usize];
        if monitor.leeway < f64::INFINITY {
            monitor.disarm();
            self.dirty.push(link, self.rates[link as usize]);
        }
    }

    pub fn next_dirty(&mut self) -> Option<usize> {
        self.dirty.pop()
    }
}

/// Records up to 64 loads. Returns a bit for each load that is out of bounds, with the last load in
/// the lowest bit.
#[inline(never)]
fn alarms(monitors: &mut [Monitor], loads: &[GroupLoad], change: f64, rate: f64) -> u64 {
    let mut turns_dirty =
        |load: &GroupLoad| monitors[load.link as usize].record(load.sum * change, rate);
    loads.iter().fold(0, |bits, load| (bits << 1) | u64::from(turns_dirty(load)))
}

/// A dirty link and its likely level, packed into one word so that the queue compares single
/// integers. It sorts by level first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct DirtyLink(u64);

impl DirtyLink {
    fn new(link: u32, level: f64) -> Self {
        // Positive floats sort as their bits do. The order need not be exact, so the upper half of
        // the bits is enough.
        let upper_half = level.to_bits() & !u64::from(u32::MAX);
        Self(upper_half | u64::from(link))
    }

    fn link(self) -> usize {
        self.0 as u32 as usize
    }
}

/// The queue of dirty links, which hands them out in sweeps from the lowest level to the highest.
///
/// A repair may dirty a link that the sweep has already passed. Going back to it at once suits a
/// small disturbance, which then reaches each faster link only once. In a large disturbance that
/// would repair the faster links again and again, so such links wait for the next sweep.
#[derive(Default)]
struct DirtyQueue {
    /// The links of this sweep.
    ahead: BinaryHeap<Reverse<DirtyLink>>,
    /// The links that wait for the next sweep.
    behind: Vec<Reverse<DirtyLink>>,
    /// The highest entry that this sweep has handed out.
    reached: DirtyLink,
    /// How many links have been queued below `reached` in this sweep.
    steps_back: usize,
}

impl DirtyQueue {
    fn push(&mut self, link: u32, level: f64) {
        let entry = DirtyLink::new(link, level);
        let is_passed = entry < self.reached;
        if is_passed {
            self.steps_back += 1;
        }
        if is_passed && self.steps_back > MAX_STEPS_BACK {
            self.behind.push(Reverse(entry));
        } else {
            self.ahead.push(Reverse(entry));
        }
    }

    fn pop(&mut self) -> Option<usize> {
        if self.ahead.is_empty() && !self.behind.is_empty() {
            self.ahead.extend(self.behind.drain(..));
            self.start_sweep();
        }
        let Some(Reverse(entry)) = self.ahead.pop() else {
            self.start_sweep();
            return None;
        };
        self.reached = self.reached.max(entry);
        Some(entry.link())
    }

    fn start_sweep(&mut self) {
        self.reached = DirtyLink::default();
        self.steps_back = 0;
    }
}
