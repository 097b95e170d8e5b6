//! Crowds: millions of flows, stored in a few bytes each.
//!
//! A *leg* is a part of a route that many flows share, such as the paths from one leaf to another.
//! A flow is then only a size and the numbers of a few legs. A [`FlowTable`] holds flows that have
//! equally many legs, and a [`Crowd`] is all the tables that one transfer stands for.
//!
//! # Example
//!
//! Two GPUs on one leaf each send to two GPUs on another leaf. The four routes are made of five
//! legs: one up from each sender, one down to each receiver, and one between the leaves, which is
//! sprayed over two spines. Each flow takes 4 bytes for its size and 2 bytes for each of its three
//! legs, or 10 bytes in all, however many spines there are.
//!
//! ```
//! use railsim_core::engine::crowd::FlowTableBuilder;
//!
//! let mut builder = FlowTableBuilder::default();
//! let up = [0, 1].map(|link| builder.add_leg([(link, 1.0)]));
//! let down = [2, 3].map(|link| builder.add_leg([(link, 1.0)]));
//! let trunk = builder.add_leg([(4, 0.5), (5, 0.5), (6, 0.5), (7, 0.5)]);
//! for (sender, receiver, size) in [(0, 0, 1.0), (0, 1, 2.0), (1, 0, 3.0), (1, 1, 4.0)] {
//!     builder.add_flow((), size, &[up[sender], trunk, down[receiver]]);
//! }
//! let table = builder.into_tables().remove(0);
//! assert_eq!(table.legs.len(), 5);
//! assert_eq!(size_of_val(&table.size[..]) + size_of_val(&table.routes[..]), 4 * 10);
//!
//! // Each link of a spine carries half of 1 + 2 + 3 + 4.
//! let mut loads = table.on_links(table.totals.iter().map(|total| total.size));
//! assert_eq!(loads.find(|&(link, _)| link == 4), Some((4, 5.0)));
//! ```

use std::hash::Hash;

use rustc_hash::FxHashMap;

use crate::float_key::FloatKey;
use crate::ragged::Ragged;
use crate::traffic::LinkUse;

/// A table numbers its legs in 16 bits. This number marks a leg that the table does not have.
const UNSEEN: u16 = u16::MAX;
/// The smallest size, relative to the largest. Such a flow is as good as sent, but must not round
/// to zero.
pub(super) const MIN_SIZE: f32 = 1e-30;
/// A route with more links than this is stored as one leg, which it shares with no other route.
const MAX_SINGLE_LINKS: usize = 128;

/// Many flows that each go at their own rate. One transfer stands for them, and has their summed
/// load.
#[derive(Debug, Default)]
pub struct Crowd {
    /// Their legs name each link by its rank among the transfer's links, in ascending order.
    pub tables: Vec<FlowTable>,
    pub mean_size: f64,
    /// By rank of link: the bytes that all flows put on it, divided by `mean_size`. The engine
    /// scales the flows so that this and `mean_size` become the transfer's coefficient and size.
    pub coefficient: Vec<f64>,
}

impl Crowd {
    pub fn count_flows(&self) -> usize {
        self.tables.iter().map(|table| table.size.len()).sum()
    }
}

/// Flows that have equally many legs, in dense columns.
#[derive(Clone, Debug, Default)]
pub struct FlowTable {
    /// The links of each leg, with their coefficients.
    pub legs: Ragged<LinkUse>,
    /// By leg: how many flows take it, and their summed size.
    pub totals: Vec<LegTotal>,
    /// How many legs each flow has.
    pub width: usize,
    /// The legs of each flow, one flow after another.
    pub routes: Vec<u16>,
    /// The size of each flow, in a unit that keeps the largest near 1. Seven digits are plenty for
    /// playing in steps.
    pub size: Vec<f32>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LegTotal {
    pub flows: f64,
    pub size: f64,
}

impl FlowTable {
    /// Turns a value for each leg into values on links, scaled by the coefficients. A link may
    /// appear more than once.
    pub fn on_links(&self, by_leg: impl Iterator<Item = f64>) -> impl Iterator<Item = (u32, f64)> {
        let legs = self.legs.rows().zip(by_leg);
        legs.flat_map(|(uses, sum)| uses.iter().map(move |&(link, share)| (link, share * sum)))
    }
}

/// Sorts flows into tables. Flows with different keys `S` never share a table.
#[derive(Default)]
pub struct FlowTableBuilder<S> {
    legs: Ragged<LinkUse>,
    /// The legs that consist of one link, by that link and its coefficient.
    single_links: FxHashMap<(u32, FloatKey), u32>,
    tables: Vec<FlowTable>,
    /// For each key and number of legs, the table that takes new flows.
    open: Vec<OpenTable>,
    /// The index in `open` for each key and number of legs.
    open_index: FxHashMap<(S, usize), usize>,
    /// The entry of `open_index` that the last flow used. The next flow mostly uses it too.
    last: Option<((S, usize), usize)>,
}

#[derive(Default)]
struct OpenTable {
    /// The table's index in `tables`, once it exists.
    table: Option<usize>,
    /// By leg: its number in that table, or `UNSEEN`.
    numbers: Vec<u16>,
}

impl<S: Copy + Eq + Hash> FlowTableBuilder<S> {
    /// Adds a leg, and returns its number.
    pub fn add_leg(&mut self, uses: impl IntoIterator<Item = (u32, f64)>) -> u32 {
        self.legs.push(uses);
        self.legs.len() as u32 - 1
    }

    /// Appends legs to `route` for a flow that shares only single links with other flows.
    pub fn add_links(&mut self, uses: &[LinkUse], route: &mut Vec<u32>) {
        if uses.len() > MAX_SINGLE_LINKS {
            return route.push(self.add_leg(uses.iter().copied()));
        }
        route.extend(uses.iter().map(|&(link, coefficient)| {
            *self.single_links.entry((link, FloatKey::new(coefficient))).or_insert_with(|| {
                self.legs.push([(link, coefficient)]);
                self.legs.len() as u32 - 1
            })
        }));
    }

    /// Adds a flow over the legs of `route`, and returns the index of the table that it joins.
    #[inline(always)]
    pub fn add_flow(&mut self, group_key: S, size: f64, route: &[u32]) -> usize {
        let key = (group_key, route.len());
        let index = match self.last {
            Some((last_key, index)) if last_key == key => index,
            _ => {
                let index = *self.open_index.entry(key).or_insert(self.open.len());
                self.open.resize_with(self.open.len().max(index + 1), OpenTable::default);
                self.last = Some((key, index));
                index
            }
        };
        let open = &mut self.open[index];
        let has_room =
            |&table: &usize| self.tables[table].legs.len() + route.len() <= UNSEEN.into();
        let number = open.table.filter(has_room).unwrap_or_else(|| {
            self.tables.push(FlowTable { width: route.len(), ..FlowTable::default() });
            open.numbers.clear();
            *open.table.insert(self.tables.len() - 1)
        });
        let table = &mut self.tables[number];
        if open.numbers.len() < self.legs.len() {
            open.numbers.resize(self.legs.len(), UNSEEN);
        }
        for &leg in route {
            let local_number = &mut open.numbers[leg as usize];
            if *local_number == UNSEEN {
                *local_number = table.legs.len() as u16;
                table.legs.push(self.legs[leg as usize].iter().copied());
                table.totals.push(LegTotal::default());
            }
            let total = &mut table.totals[usize::from(*local_number)];
            total.flows += 1.0;
            total.size += size;
            table.routes.push(*local_number);
        }
        table.size.push((size as f32).max(MIN_SIZE));
        number
    }

    /// Returns the total number of links in all legs.
    pub fn count_uses(&self) -> usize {
        self.legs.values().len()
    }

    pub fn into_tables(self) -> Vec<FlowTable> {
        self.tables
    }
}
