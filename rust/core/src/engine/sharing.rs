//! Keeps rates max-min fair as flows come and go.
//!
//! Each flow is a *member* of the group of one link, its bottleneck, and a *guest* on its other
//! links. Rates are max-min fair when, on every link,
//!
//! ```text
//! Σ members coefficient × rate + Σ guests coefficient × their rates ≤ capacity,
//! ```
//!
//! with equality if the link has members, and no guest is faster than the members. A link on which
//! this may no longer hold is *dirty*, and `repair` puts it right.

use super::group_loads::MergeScratch;
use super::heap::{Heap, HeapEntry};
use super::level::Guest;
use super::link::{CompensatedSum, Crossing, LinkState};
use super::monitors::LinkMonitors;
use super::routes::Routes;
use super::transfers::EngineError;

const NOWHERE: u32 = u32::MAX;
const FLOWS_BETWEEN_CHECKS: usize = 1 << 14;

/// Called now and then during an event of very many flows. It may stop the run.
pub type InterruptCheck<'a> = &'a mut dyn FnMut() -> Result<(), EngineError>;

/// A flow that is handed to exact sharing or to the stepper, with the bytes that it has left.
#[derive(Clone, Copy)]
pub struct BeginningFlow {
    pub flow: u32,
    pub bytes: f64,
}

/// A flow that has sent its last byte, with the time at which it did.
#[derive(Clone, Copy)]
pub struct EndedFlow {
    pub flow: u32,
    pub time: f64,
}

pub struct Sharing<'a> {
    pub(super) routes: &'a Routes,
    pub(super) now: f64,
    pub(super) links: Vec<LinkState>,
    /// By link: the flows that cross it. Flows that are done stay listed until they are a fifth of
    /// the list.
    pub(super) crossings: Vec<Vec<Crossing>>,
    pub(super) monitors: LinkMonitors,
    /// By flow: its bottleneck, or one past the last link once it is done.
    pub(super) bottleneck: Vec<u32>,
    /// By flow: its position in its group's heap.
    member_positions: Vec<u32>,
    /// Groups, keyed by when their next member is done.
    due: Heap,
    /// By link: the position of its group in `due`, or `NOWHERE`.
    due_positions: Vec<u32>,
    /// By link: the summed coefficients of the flows that are just beginning.
    beginning: Vec<f64>,
    /// The number of repairs so far.
    pub(super) repairs: usize,
    /// The number of repairs when rates were last fair.
    pub(super) fair_at: usize,
    pub(super) scratch: MergeScratch,
    /// The guests that the current repair looks at.
    pub(super) guests: Vec<Guest>,
    /// Roughly the number of hops visited so far.
    pub work: usize,
}

impl<'a> Sharing<'a> {
    pub fn new(routes: &'a Routes) -> Self {
        let links = routes.capacity.len();
        let flows = routes.transfers;
        let link = |(&capacity, &is_ill_conditioned)| LinkState {
            capacity,
            is_ill_conditioned,
            ..LinkState::default()
        };
        let mut sharing = Self {
            routes,
            now: 0.0,
            links: routes.capacity.iter().zip(&routes.ill_conditioned).map(link).collect(),
            crossings: vec![Vec::new(); links],
            monitors: LinkMonitors::new(links),
            bottleneck: vec![0; flows],
            member_positions: vec![0; flows],
            due: Heap::default(),
            due_positions: vec![NOWHERE; links],
            beginning: vec![0.0; links],
            repairs: 0,
            fair_at: 0,
            scratch: MergeScratch::new(links),
            guests: Vec::new(),
            work: 0,
        };
        (0..links).for_each(|link| sharing.arm(link, 0.0));
        sharing
    }

    /// Returns when the next flow will be done. Rates must be fair.
    pub fn next_event(&self) -> f64 {
        self.due.least().map_or(f64::INFINITY, |group| group.key)
    }

    /// Returns the flows under way, each with the bytes that it has left at a moment before the
    /// next event.
    pub fn bytes_left(&self, at: f64) -> impl Iterator<Item = (usize, f64)> {
        let links = self.due.entries().iter().map(|group| group.item as usize);
        links.flat_map(move |link| self.links[link].group.bytes_left(self.monitors.rates[link], at))
    }

    /// Moves on to `now`, and takes out every flow that is done by `horizon`. Those flows all end
    /// at `now`.
    pub fn finish(
        &mut self,
        now: f64,
        horizon: f64,
        done: &mut Vec<EndedFlow>,
        check_interrupt: InterruptCheck,
    ) -> Result<(), EngineError> {
        self.now = now;
        while let Some(group) = self.due.least().filter(|group| group.key <= horizon) {
            let link = group.item as usize;
            let rate = self.monitors.rates[link];
            // The first member is done whatever rounding says, so that time always moves on.
            let mut next = self.links[link].group.members.least();
            while let Some(HeapEntry { item: flow, .. }) = next {
                self.take_out(flow, rate);
                done.push(EndedFlow { flow, time: now });
                if done.len().is_multiple_of(FLOWS_BETWEEN_CHECKS) {
                    check_interrupt()?;
                }
                next = self.links[link].group.first_done(rate).filter(|flow| flow.key <= horizon);
            }
            self.reschedule(link);
        }
        Ok(())
    }

    /// Puts each flow in the group of its likeliest bottleneck.
    pub fn begin(
        &mut self,
        now: f64,
        flows: &[BeginningFlow],
        check_interrupt: InterruptCheck,
    ) -> Result<(), EngineError> {
        self.now = now;
        in_batches(flows, check_interrupt, |flow, _| self.cross_links(flow))?;
        in_batches(flows, check_interrupt, |flow, _| self.guess_bottleneck(flow))?;
        in_batches(flows, check_interrupt, |flow, bytes| self.move_in(flow, bytes))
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

    /// Returns the bandwidth that guests take of a link.
    pub(super) fn guest_load(&self, link: usize) -> f64 {
        self.links[link].expected_guest_load + self.monitors.by_link[link].excess
    }

    pub(super) fn join(&mut self, flow: u32, link: u32, bytes_left: f64) {
        let hops = self.routes.hops(flow as usize);
        let group = &mut self.links[link as usize].group;
        group.advance(self.monitors.rates[link as usize], self.now);
        group.join(flow, hops, bytes_left, &mut self.member_positions);
        self.bottleneck[flow as usize] = link;
        self.work += hops.len();
    }

    /// Takes a flow out of its group, and returns the bytes it has left.
    pub(super) fn leave(&mut self, flow: u32) -> f64 {
        let bottleneck = self.bottleneck[flow as usize];
        self.monitors.mark_dirty(bottleneck);
        let group = &mut self.links[bottleneck as usize].group;
        group.advance(self.monitors.rates[bottleneck as usize], self.now);
        group.leave(flow, self.routes.hops(flow as usize), &mut self.member_positions)
    }

    fn cross_links(&mut self, flow: u32) {
        for hop in self.routes.hops(flow as usize) {
            let link = hop.link as usize;
            let coefficient = hop.coefficient;
            self.crossings[link].push(Crossing { flow, coefficient });
            self.links[link].flows += 1;
            self.links[link].total_load += coefficient;
            self.beginning[link] += coefficient;
        }
    }

    fn guess_bottleneck(&mut self, flow: u32) {
        let links = self.routes.hops(flow as usize).iter().map(|hop| hop.link as usize);
        let (level, link) = links
            .map(|link| (self.guess_level(link), link))
            .min_by_key(|(level, _)| level.to_bits())
            .expect("a pure delay never begins here");
        self.bottleneck[flow as usize] = link as u32;
        if self.monitors.rates[link] == 0.0 {
            self.monitors.rates[link] = level;
        }
    }

    /// Estimates the level that a link will have once the flows now beginning are under way.
    fn guess_level(&self, link: usize) -> f64 {
        let LinkState { capacity, member_load, total_load, .. } = self.links[link];
        let spare = capacity - self.guest_load(link);
        let beginning = self.beginning[link];
        (spare / (member_load.value().max(0.0) + beginning))
            .max(capacity / total_load.max(beginning))
    }

    fn move_in(&mut self, flow: u32, size: f64) {
        let bottleneck = self.bottleneck[flow as usize];
        let rate = self.monitors.rates[bottleneck as usize];
        self.join(flow, bottleneck, size);
        for hop in self.routes.hops(flow as usize) {
            self.beginning[hop.link as usize] = 0.0;
            if hop.link == bottleneck {
                self.links[bottleneck as usize].member_load.add(hop.coefficient);
            } else {
                self.monitors.record(hop.link, hop.coefficient * rate, rate);
            }
        }
        self.monitors.mark_dirty(bottleneck);
    }

    fn take_out(&mut self, flow: u32, rate: f64) {
        self.leave(flow);
        let gone = self.links.len() as u32;
        let bottleneck = std::mem::replace(&mut self.bottleneck[flow as usize], gone);
        for hop in self.routes.hops(flow as usize) {
            let link = &mut self.links[hop.link as usize];
            let crossings = &mut self.crossings[hop.link as usize];
            link.flows -= 1;
            link.total_load -= hop.coefficient;
            if link.flows == 0 {
                crossings.clear();
                link.total_load = 0.0;
                link.member_load = CompensatedSum::default();
                link.error_bound = 0.0;
                let monitor = &mut self.monitors.by_link[hop.link as usize];
                monitor.excess = -link.expected_guest_load;
                monitor.fastest = 0.0;
                continue;
            }
            if crossings.len() > link.flows as usize * 5 / 4 + 3 {
                crossings.retain(|crossing| self.bottleneck[crossing.flow as usize] != gone);
            }
            if hop.link == bottleneck {
                link.member_load.add(-hop.coefficient);
            } else {
                self.monitors.record(hop.link, -hop.coefficient * rate, 0.0);
            }
        }
    }

    /// Updates a link's entry in `due`.
    fn reschedule(&mut self, link: usize) {
        let first = self.links[link].group.first_done(self.monitors.rates[link]);
        let item = link as u32;
        let positions = &mut self.due_positions;
        match (first, positions[link] != NOWHERE) {
            (Some(HeapEntry { key, .. }), true) => {
                self.due.update(HeapEntry { key, item }, positions)
            }
            (Some(HeapEntry { key, .. }), false) => {
                self.due.push(HeapEntry { key, item }, positions)
            }
            (None, true) => {
                self.due.remove(item, positions);
                positions[link] = NOWHERE;
            }
            (None, false) => {}
        }
    }
}

fn in_batches(
    flows: &[BeginningFlow],
    check_interrupt: InterruptCheck,
    mut step: impl FnMut(u32, f64),
) -> Result<(), EngineError> {
    for batch in flows.chunks(FLOWS_BETWEEN_CHECKS) {
        batch.iter().for_each(|&BeginningFlow { flow, bytes }| step(flow, bytes));
        if batch.len() == FLOWS_BETWEEN_CHECKS {
            check_interrupt()?;
        }
    }
    Ok(())
}
