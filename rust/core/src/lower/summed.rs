//! An exchange as one transfer, whose load on each link is summed without listing its flows.
//!
//! That is what a paced exchange is. It is also exact for equal flows that meet no other traffic:
//! under max-min sharing no flow ever gets less than its share of the busiest link, so the last
//! ends when that link has carried its load.

use super::lister::Lister;
use crate::loads::{self, Loads};
use crate::routing::Routing;
use crate::traffic::{Exchange, Flow, LowerError, Pattern};

/// The largest groups. Spraying takes a search for each leaf, and hashing a path for each pair.
pub const MAX_SPRAYED_RANKS: usize = 262_144;
pub const MAX_HASHED_RANKS: usize = 65_536;

/// Traffic that passes through the hosts is never summed.
pub fn is_possible(pattern: &Pattern, routing: Routing) -> bool {
    let is_hashed = matches!(routing, Routing::Ecmp { .. });
    let most = if is_hashed { MAX_HASHED_RANKS } else { MAX_SPRAYED_RANKS };
    let fits = |exchange: &Exchange| exchange.flows > 0 && exchange.flows < most * most;
    pattern.through_host == 0
        && !pattern.always_through_host
        && pattern.exchange().is_some_and(fits)
}

/// Adds the transfer to the lister's flows.
pub fn add(
    number: u32,
    exchange: &Exchange,
    routing: Routing,
    lister: &mut Lister,
) -> Result<(), LowerError> {
    let Lister { walker, tally, keep_going, routed, .. } = lister;
    let Loads { mut uses, latency } = loads::sum(exchange, walker, routing, tally, keep_going)?;
    // Beside other traffic, flows that a planned split ties together go at the first one's rate.
    let first = exchange.first_share().filter(|_| !exchange.paced).unwrap_or(1.0);
    uses.iter_mut().for_each(|(_, flows)| *flows /= first);
    if !uses.is_empty() {
        let size = exchange.size * first;
        routed.push(Flow { pattern: number, size, latency, members: 1.0 }, uses);
    }
    Ok(())
}
