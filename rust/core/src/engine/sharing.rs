//! Keeps rates max-min fair as flows come and go.
//!
//! Each flow is a *member* of the group of one link, its bottleneck, and a *guest* on its other
//! links. Rates are max-min fair when, on every link,
//!
//! ```text
//! Σ members coefficient × rate + Σ guests coefficient × their rates ≤ capacity,
//! ```
//!
//! with equality if the link has members, and no guest is faster than the members. A link on
//! which this may have ceased to hold is *dirty*, and `repair` puts it right.

use super::footprint::Scratch;
use super::heap::{Entry, Heap};
use super::level::Guest;
use super::link::{CompensatedSum, Crossing, Link};
use super::monitors::LinkMonitors;
use super::routes::Routes;
use super::transfers::EngineError;

const NOWHERE: u32 = u32::MAX;
const FLOWS_BETWEEN_PAUSES: usize = 1 << 14;

/// Called now and then during an event of very many flows. It may stop the run.
pub type Pause<'a> = &'a mut dyn FnMut() -> Result<(), EngineError>;

pub struct Sharing<'a> {
    pub(super) routes: &'a Routes,
    pub(super) now: f64,
    pub(super) links: Vec<Link>,
    /// By link. Flows that are done stay listed until they are a fifth of the list.
    pub(super) crossings: Vec<Vec<Crossing>>,
    pub(super) monitors: LinkMonitors,
    /// By flow: its bottleneck, or one past the last link once it is done.
    pub(super) home: Vec<u32>,
    /// By flow: its place in its group's heap.
    member_places: Vec<u32>,
    /// Groups, keyed by when their next member is done.
    due: Heap,
    due_places: Vec<u32>,
    /// By link: the summed coefficients of the flows that are just beginning.
    beginning: Vec<f64>,
    /// Repairs so far, and how many there had been when rates were last fair.
    pub(super) repairs: usize,
    pub(super) fair_at: usize,
    pub(super) scratch: Scratch,
    pub(super) guests: Vec<Guest>,
    /// Roughly the hops visited so far.
    pub work: usize,
}

impl<'a> Sharing<'a> {
    pub fn new(routes: &'a Routes) -> Self {
        let (links, flows) = (routes.capacity.len(), routes.transfers);
        let link = |(&capacity, &is_delicate)| Link { capacity, is_delicate, ..Link::default() };
        let mut sharing = Self {
            routes,
            now: 0.0,
            links: routes.capacity.iter().zip(&routes.delicate).map(link).collect(),
            crossings: vec![Vec::new(); links],
            monitors: LinkMonitors::new(links),
            home: vec![0; flows],
            member_places: vec![0; flows],
            due: Heap::default(),
            due_places: vec![NOWHERE; links],
            beginning: vec![0.0; links],
            repairs: 0,
            fair_at: 0,
            scratch: Scratch::new(links),
            guests: Vec::new(),
            work: 0,
        };
        (0..links).for_each(|link| sharing.arm(link, 0.0));
        sharing
    }

    /// When the next flow will be done. Rates must be fair.
    pub fn next_event(&self) -> f64 {
        self.due.least().map_or(f64::INFINITY, |group| group.key)
    }

    /// The flows under way, with the bytes they have left at a moment before the next event.
    pub fn bytes_left(&self, at: f64) -> impl Iterator<Item = (usize, f64)> {
        let links = self.due.entries().iter().map(|group| group.item as usize);
        links.flat_map(move |link| self.links[link].group.bytes_left(self.monitors.rates[link], at))
    }

    /// Moves on to `now`, and takes out every flow that is done by `horizon`. It ends `now`.
    pub fn finish(
        &mut self,
        now: f64,
        horizon: f64,
        done: &mut Vec<(u32, f64)>,
        pause: Pause,
    ) -> Result<(), EngineError> {
        self.now = now;
        while let Some(group) = self.due.least().filter(|group| group.key <= horizon) {
            let link = group.item as usize;
            let rate = self.monitors.rates[link];
            // The first is done whatever rounding says, so that time always moves on.
            let mut next = self.links[link].group.members.least();
            while let Some(Entry { item: flow, .. }) = next {
                self.take_out(flow, rate);
                done.push((flow, now));
                if done.len().is_multiple_of(FLOWS_BETWEEN_PAUSES) {
                    pause()?;
                }
                next = self.links[link].group.first_done(rate).filter(|flow| flow.key <= horizon);
            }
            self.reschedule(link);
        }
        Ok(())
    }

    /// Puts each flow, given with its bytes, in the group of its likeliest bottleneck.
    pub fn begin(
        &mut self,
        now: f64,
        flows: &[(u32, f64)],
        pause: Pause,
    ) -> Result<(), EngineError> {
        self.now = now;
        in_batches(flows, pause, |flow, _| self.cross_links(flow))?;
        in_batches(flows, pause, |flow, _| self.guess_home(flow))?;
        in_batches(flows, pause, |flow, bytes| self.move_in(flow, bytes))
    }

    /// Repairs links until rates are fair, or `work` reaches `limit`. Returns whether they are.
    pub fn settle(&mut self, limit: usize) -> bool {
        while self.work < limit {
            let Some(link) = self.monitors.next_dirty() else {
                self.fair_at = self.repairs;
                return true;
            };
            self.repair(link);
            self.reschedule(link);
        }
        false
    }

    /// The bandwidth that guests take of a link.
    pub(super) fn taken(&self, link: usize) -> f64 {
        self.links[link].expected + self.monitors.by_link[link].excess
    }

    pub(super) fn join(&mut self, flow: u32, link: u32, bytes_left: f64) {
        let hops = self.routes.hops(flow as usize);
        let group = &mut self.links[link as usize].group;
        group.advance(self.monitors.rates[link as usize], self.now);
        group.join(flow, hops, bytes_left, &mut self.member_places);
        self.home[flow as usize] = link;
        self.work += hops.len();
    }

    /// Takes a flow out of its group, and returns the bytes it has left.
    pub(super) fn leave(&mut self, flow: u32) -> f64 {
        let home = self.home[flow as usize];
        self.monitors.mark_dirty(home);
        let group = &mut self.links[home as usize].group;
        group.advance(self.monitors.rates[home as usize], self.now);
        group.leave(flow, self.routes.hops(flow as usize), &mut self.member_places)
    }

    fn cross_links(&mut self, flow: u32) {
        for hop in self.routes.hops(flow as usize) {
            let (link, coefficient) = (hop.link as usize, hop.coefficient);
            self.crossings[link].push(Crossing { flow, coefficient });
            self.links[link].flows += 1;
            self.links[link].total += coefficient;
            self.beginning[link] += coefficient;
        }
    }

    fn guess_home(&mut self, flow: u32) {
        let links = self.routes.hops(flow as usize).iter().map(|hop| hop.link as usize);
        let (level, link) = links
            .map(|link| (self.guess_level(link), link))
            .min_by_key(|(level, _)| level.to_bits())
            .expect("a pure delay never begins here");
        self.home[flow as usize] = link as u32;
        if self.monitors.rates[link] == 0.0 {
            self.monitors.rates[link] = level;
        }
    }

    /// About the level that a link will have once the flows now beginning are under way.
    fn guess_level(&self, link: usize) -> f64 {
        let Link { capacity, own, total, .. } = self.links[link];
        let (spare, beginning) = (capacity - self.taken(link), self.beginning[link]);
        (spare / (own.value().max(0.0) + beginning)).max(capacity / total.max(beginning))
    }

    fn move_in(&mut self, flow: u32, size: f64) {
        let home = self.home[flow as usize];
        let rate = self.monitors.rates[home as usize];
        self.join(flow, home, size);
        for hop in self.routes.hops(flow as usize) {
            self.beginning[hop.link as usize] = 0.0;
            if hop.link == home {
                self.links[home as usize].own.add(hop.coefficient);
            } else {
                self.monitors.record(hop.link, hop.coefficient * rate, rate);
            }
        }
        self.monitors.mark_dirty(home);
    }

    fn take_out(&mut self, flow: u32, rate: f64) {
        self.leave(flow);
        let gone = self.links.len() as u32;
        let home = std::mem::replace(&mut self.home[flow as usize], gone);
        for hop in self.routes.hops(flow as usize) {
            let link = &mut self.links[hop.link as usize];
            let crossings = &mut self.crossings[hop.link as usize];
            link.flows -= 1;
            link.total -= hop.coefficient;
            if link.flows == 0 {
                crossings.clear();
                (link.total, link.own, link.error_bound) = (0.0, CompensatedSum::default(), 0.0);
                let monitor = &mut self.monitors.by_link[hop.link as usize];
                (monitor.excess, monitor.fastest) = (-link.expected, 0.0);
                continue;
            }
            if crossings.len() > link.flows as usize * 5 / 4 + 3 {
                crossings.retain(|crossing| self.home[crossing.flow as usize] != gone);
            }
            if hop.link == home {
                link.own.add(-hop.coefficient);
            } else {
                self.monitors.record(hop.link, -hop.coefficient * rate, 0.0);
            }
        }
    }

    fn reschedule(&mut self, link: usize) {
        let first = self.links[link].group.first_done(self.monitors.rates[link]);
        let (item, places) = (link as u32, &mut self.due_places);
        match (first, places[link] != NOWHERE) {
            (Some(Entry { key, .. }), true) => self.due.update(Entry { key, item }, places),
            (Some(Entry { key, .. }), false) => self.due.push(Entry { key, item }, places),
            (None, true) => {
                self.due.remove(item, places);
                places[link] = NOWHERE;
            }
            (None, false) => {}
        }
    }
}

fn in_batches(
    flows: &[(u32, f64)],
    pause: Pause,
    mut step: impl FnMut(u32, f64),
) -> Result<(), EngineError> {
    for batch in flows.chunks(FLOWS_BETWEEN_PAUSES) {
        batch.iter().for_each(|&(flow, bytes)| step(flow, bytes));
        if batch.len() == FLOWS_BETWEEN_PAUSES {
            pause()?;
        }
    }
    Ok(())
}
