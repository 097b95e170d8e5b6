//! Lowers an exchange to one transfer, whose load on each link is summed without listing its flows.
//!
//! An exchange in lockstep is such a transfer by definition. Summing is also exact for equal flows
//! that meet no other traffic. Under max-min sharing no flow ever gets less than its share of the
//! busiest link, so the last flow ends when that link has carried its load.

use super::lister::FlowLister;
use crate::loads::{self, SummedLoads};
use crate::routing::Routing;
use crate::traffic::{Exchange, Flow, LowerError, Pattern};

/// The largest groups that are summed. Spraying takes a search for each leaf, whereas hashing takes
/// a path for each pair.
pub const MAX_SPRAYED_RANKS: usize = 262_144;
pub const MAX_HASHED_RANKS: usize = 65_536;

/// Returns whether a pattern can be summed. Traffic that passes through the hosts never is.
pub fn is_possible(pattern: &Pattern, routing: Routing) -> bool {
    let is_hashed = matches!(routing, Routing::Ecmp { .. });
    let max_ranks = if is_hashed { MAX_HASHED_RANKS } else { MAX_SPRAYED_RANKS };
    let fits = |exchange: &Exchange| exchange.flows > 0 && exchange.flows < max_ranks * max_ranks;
    pattern.host_link_kinds == 0
        && !pattern.always_through_host
        && pattern.exchange().is_some_and(fits)
}

/// Adds the exchange's transfer to the lister's flows.
pub fn add(
    number: u32,
    exchange: &Exchange,
    routing: Routing,
    lister: &mut FlowLister,
) -> Result<(), LowerError> {
    let FlowLister { walker, tally, keep_going, routed, .. } = lister;
    let SummedLoads { mut uses, latency } =
        loads::sum(exchange, walker, routing, tally, keep_going)?;
    // If it is a planned split that ties the flows together, they compete with other traffic at the
    // rate of the first flow.
    let first_share = exchange.first_share().filter(|_| !exchange.lockstep).unwrap_or(1.0);
    uses.iter_mut().for_each(|(_, flows)| *flows /= first_share);
    if !uses.is_empty() {
        let size = exchange.size * first_share;
        routed.push(Flow { pattern: number, size, latency, members: 1.0 }, uses);
    }
    Ok(())
}
