//! Routes patterns flow by flow.

use super::resources::Resources;
use crate::fabric::LinkId;
use crate::ragged::Ragged;
use crate::routing::Walker;
use crate::traffic::{
    Budget, Exchange, Flow, Hop, KeepGoing, LowerError, MAX_USES, Routed, Stream, Streams, Tally,
};

pub struct Lister<'a, 'r, 'k> {
    pub walker: Walker<'a>,
    pub tally: Tally,
    pub routed: Routed,
    pub streams: Streams,
    /// Whether to list the streams of the pattern at hand.
    pub lists_streams: bool,
    pub keep_going: KeepGoing<'k>,
    resources: &'r Resources<'a>,
    hops: usize,
}

impl<'a, 'r, 'k> Lister<'a, 'r, 'k> {
    pub fn new(resources: &'r Resources<'a>, keep_going: KeepGoing<'k>) -> Self {
        let walker = Walker::new(resources.router, resources.routing);
        let tally = Tally::new(resources.count());
        Self {
            walker,
            tally,
            routed: Routed::default(),
            streams: Streams::default(),
            lists_streams: false,
            keep_going,
            resources,
            hops: 0,
        }
    }

    /// `numbers` gives the pattern number of each flow.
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

    pub fn list_exchange(
        &mut self,
        number: u32,
        exchange: &Exchange,
        budget: &mut Budget,
    ) -> Result<(), LowerError> {
        let router = self.resources.router;
        self.walker.start_flow();
        exchange.for_each_flow(router, |src, dst, size| {
            if exchange.paced {
                return budget.spend_on_route(self.hop(src, dst, size / exchange.size)?);
            }
            budget.spend_on_route(self.hop(src, dst, 1.0)?)?;
            self.finish_flow(number, size, &[])?;
            self.walker.start_flow();
            Ok(())
        })?;
        if exchange.paced { self.finish_flow(number, exchange.size, &[]) } else { Ok(()) }
    }

    /// Gives how many uses the hop has.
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

    /// A hashed route lists its paths one after another, each from its sender on.
    fn list_streams(&mut self, of_the_hop: f64) -> Result<(), LowerError> {
        let router = self.resources.router;
        let queue_pairs = f64::from(self.walker.segments.steering.queue_pairs);
        let link = |used: &(u32, f64)| &router.fabric.links[used.0 as usize];
        let is_network = |used: &(u32, f64)| router.is_network(link(used).zone);
        let leads_on = |a: &_, b: &_| link(a).dst == link(b).src && is_network(a) && is_network(b);
        for path in self.walker.route.uses.chunk_by(leads_on).filter(|path| is_network(&path[0])) {
            // Where there is only one path, the route lists it once for all the queue pairs.
            let copies = (path[0].1 / of_the_hop * queue_pairs).round().max(1.0);
            let (flow, weight) = (self.routed.flows.len() as u32, path[0].1 / copies);
            for _ in 0..copies as usize {
                self.streams.all.push(Stream { flow, weight, part: weight / of_the_hop });
                self.streams.paths.push(path.iter().map(|used| used.0));
            }
        }
        match self.streams.paths.values().len() > MAX_USES {
            true => Err(LowerError::TooManyUses),
            false => Ok(()),
        }
    }

    fn finish_flow(
        &mut self,
        number: u32,
        size: f64,
        pins: &[(u32, f64)],
    ) -> Result<(), LowerError> {
        let mut flow = Flow::along(&self.walker.route, number, size);
        let links = &self.resources.router.fabric.links;
        for &(id, weight) in pins {
            let link = &links[id as usize];
            if link.bandwidth == 0.0 {
                return Err(LowerError::NoRoute { src: link.src, dst: link.dst });
            }
            self.tally.add([(self.resources.of_pin(id), weight)]);
        }
        // A flow's pinned links make one hop.
        if let Some(&(first, _)) = pins.first() {
            let seconds = pins.iter().map(|pin| links[pin.0 as usize].latency).sum();
            flow.latency.add_hop(links[first as usize].zone, seconds);
        }
        self.routed.push(flow, self.tally.drain());
        if self.routed.uses.values().len() > MAX_USES {
            return Err(LowerError::TooManyUses);
        }
        Ok(())
    }
}
