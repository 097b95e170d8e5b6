//! Routes patterns flow by flow.

use super::resources::Resources;
use crate::fabric::LinkId;
use crate::ragged::Ragged;
use crate::routing::RouteWalker;
use crate::traffic::{
    Budget, Exchange, Flow, Hop, KeepGoing, LinkUse, LowerError, MAX_USES, RoutedFlows, Stream,
    Streams, Tally,
};

/// Collects the routed flows of all patterns.
pub struct FlowLister<'a, 'r, 'k> {
    pub walker: RouteWalker<'a>,
    /// The uses of the current flow, summed by resource.
    pub tally: Tally,
    pub routed: RoutedFlows,
    pub streams: Streams,
    /// Whether to list the streams of the current pattern.
    pub lists_streams: bool,
    pub keep_going: KeepGoing<'k>,
    resources: &'r Resources<'a>,
    /// The hops routed so far, which sets how often `keep_going` is polled.
    hops: usize,
}

impl<'a, 'r, 'k> FlowLister<'a, 'r, 'k> {
    pub fn new(resources: &'r Resources<'a>, keep_going: KeepGoing<'k>) -> Self {
        let walker = RouteWalker::new(resources.router, resources.routing);
        let tally = Tally::new(resources.count());
        Self {
            walker,
            tally,
            routed: RoutedFlows::default(),
            streams: Streams::default(),
            lists_streams: false,
            keep_going,
            resources,
            hops: 0,
        }
    }

    /// Routes listed flows. `numbers` gives the pattern number of each flow.
    pub fn list_flows(
        &mut self,
        numbers: impl Iterator<Item = u32>,
        size: &[f64],
        hops: &Ragged<Hop>,
        pins: &Ragged<(LinkId, f64)>,
    ) -> Result<(), LowerError> {
        for ((flow, &size), number) in size.iter().enumerate().zip(numbers) {
            self.walker.start_flow();
            for hop in &hops[flow] {
                self.hop(hop.src, hop.dst, hop.weight)?;
            }
            self.finish_flow(number, size, &pins[flow])?;
        }
        Ok(())
    }

    /// Routes each flow of an exchange. In lockstep, they all become the hops of one flow.
    pub fn list_exchange(
        &mut self,
        number: u32,
        exchange: &Exchange,
        budget: &mut Budget,
    ) -> Result<(), LowerError> {
        let router = self.resources.router;
        self.walker.start_flow();
        exchange.for_each_flow(router, |src, dst, size| {
            if exchange.lockstep {
                return budget.spend_on_route(self.hop(src, dst, size / exchange.size)?);
            }
            budget.spend_on_route(self.hop(src, dst, 1.0)?)?;
            self.finish_flow(number, size, &[])?;
            self.walker.start_flow();
            Ok(())
        })?;
        if exchange.lockstep { self.finish_flow(number, exchange.size, &[]) } else { Ok(()) }
    }

    /// Adds a hop to the current flow, and returns how many uses the hop has.
    fn hop(&mut self, src: u32, dst: u32, weight: f64) -> Result<usize, LowerError> {
        self.hops += 1;
        if self.hops.is_multiple_of(1024) && !(self.keep_going)() {
            return Err(LowerError::Interrupted);
        }
        self.walker.hop(src, dst, weight).ok_or(LowerError::NoRoute { src, dst })?;
        let count = self.walker.route.uses.len();
        if self.lists_streams {
            self.list_streams(weight)?;
        }
        self.tally.add(self.walker.route.uses.drain(..));
        Ok(count)
    }

    /// Lists the streams of the hop that was just routed. A hashed route has its paths one after
    /// another, each in order from its sender.
    fn list_streams(&mut self, hop_weight: f64) -> Result<(), LowerError> {
        let router = self.resources.router;
        let queue_pairs = f64::from(self.walker.segments.pattern_routing.queue_pairs);
        let link = |&(id, _): &LinkUse| &router.fabric.links[id as usize];
        let is_network = |used: &LinkUse| router.is_network(link(used).zone);
        let is_continued_by =
            |a: &_, b: &_| link(a).dst == link(b).src && is_network(a) && is_network(b);
        for path in
            self.walker.route.uses.chunk_by(is_continued_by).filter(|path| is_network(&path[0]))
        {
            let (_, path_weight) = path[0];
            // Where there is only one path, the route lists it once for all the queue pairs.
            let copies = (path_weight / hop_weight * queue_pairs).round().max(1.0);
            let flow = self.routed.flows.len() as u32;
            let weight = path_weight / copies;
            for _ in 0..copies as usize {
                self.streams.all.push(Stream { flow, weight, part: weight / hop_weight });
                self.streams.paths.push(path.iter().map(|&(link, _)| link));
            }
        }
        if self.streams.paths.values().len() > MAX_USES {
            Err(LowerError::TooManyUses)
        } else {
            Ok(())
        }
    }

    /// Adds the pinned links to the current flow, and stores the flow.
    fn finish_flow(&mut self, number: u32, size: f64, pins: &[LinkUse]) -> Result<(), LowerError> {
        let mut flow = Flow::along(&self.walker.route, number, size);
        let links = &self.resources.router.fabric.links;
        for &(id, weight) in pins {
            let link = &links[id as usize];
            if link.bandwidth == 0.0 {
                return Err(LowerError::NoRoute { src: link.src, dst: link.dst });
            }
            self.tally.add([(self.resources.of_pin(id), weight)]);
        }
        // All of a flow's pinned links together count as one hop.
        if let Some(&(first, _)) = pins.first() {
            let seconds = pins.iter().map(|&(id, _)| links[id as usize].latency).sum();
            flow.latency.add_hop(links[first as usize].zone, seconds);
        }
        self.routed.push(flow, self.tally.drain());
        if self.routed.uses.values().len() > MAX_USES {
            return Err(LowerError::TooManyUses);
        }
        Ok(())
    }
}
