//! Millions of flows, in a few bytes each.
//!
//! A *leg* is a part of a route that many flows share, such as the way from one leaf to another. A
//! flow is then only a size and a few numbers of legs. A *flock* is a table of flows with equally
//! many legs, and a *crowd* is all the flocks that one transfer stands for.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use crate::ragged::Ragged;

/// A flock numbers its own legs in 16 bits, and this number is kept for none.
const UNSEEN: u16 = u16::MAX;
/// A flow so much smaller than the largest is as good as sent, and must not round to nothing.
pub(super) const LEAST_SIZE: f32 = 1e-30;
/// A route with more links than this is one leg, which it shares with no other.
const MOST_SINGLE_LINKS: usize = 128;

/// Flows that each go at their own rate, behind one transfer that has their summed load.
#[derive(Debug, Default)]
pub struct Crowd {
    /// Their legs name a link by its rank among the transfer's links.
    pub flocks: Vec<Flock>,
    pub mean_size: f64,
    /// By that rank: the bytes of all flows on the link, over `mean_size`. The engine scales the
    /// flows so that this and `mean_size` become the transfer's coefficient and size.
    pub coefficient: Vec<f64>,
}

impl Crowd {
    pub fn count_flows(&self) -> usize {
        self.flocks.iter().map(|flock| flock.size.len()).sum()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Flock {
    /// The links of each leg, with their coefficients.
    pub legs: Ragged<(u32, f64)>,
    /// By leg: how many flows take it, and their summed size.
    pub totals: Vec<Total>,
    /// How many legs each flow has.
    pub width: usize,
    /// The legs of each flow, one flow after another.
    pub routes: Vec<u16>,
    /// In a unit that keeps the largest near 1. Seven digits are plenty for playing in steps.
    pub size: Vec<f32>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Total {
    pub flows: f64,
    pub size: f64,
}

impl Flock {
    /// What a figure for each leg comes to on links. A link may repeat.
    pub fn on_links(&self, by_leg: impl Iterator<Item = f64>) -> impl Iterator<Item = (u32, f64)> {
        let legs = self.legs.rows().zip(by_leg);
        legs.flat_map(|(uses, sum)| uses.iter().map(move |&(link, share)| (link, share * sum)))
    }
}

/// Sorts flows into flocks. Flows of different sorts `S` never share one.
#[derive(Default)]
pub struct Gathering<S> {
    legs: Ragged<(u32, f64)>,
    /// The legs that are one link, by that and the bits of its coefficient.
    single_links: FxHashMap<(u32, u64), u32>,
    flocks: Vec<Flock>,
    /// For each sort and width, the flock that takes new flows.
    open: Vec<Open>,
    places: FxHashMap<(S, usize), usize>,
    /// The last flow's sort and width, and their place in `open`.
    last: Option<((S, usize), usize)>,
}

#[derive(Default)]
struct Open {
    flock: Option<usize>,
    /// By leg: its number in that flock.
    numbers: Vec<u16>,
}

impl<S: Copy + Eq + Hash> Gathering<S> {
    pub fn add_leg(&mut self, uses: impl IntoIterator<Item = (u32, f64)>) -> u32 {
        self.legs.push(uses);
        self.legs.len() as u32 - 1
    }

    /// Adds legs to a route of which only single links are shared.
    pub fn add_links(&mut self, uses: &[(u32, f64)], route: &mut Vec<u32>) {
        if uses.len() > MOST_SINGLE_LINKS {
            return route.push(self.add_leg(uses.iter().copied()));
        }
        route.extend(uses.iter().map(|&(link, coefficient)| {
            *self.single_links.entry((link, coefficient.to_bits())).or_insert_with(|| {
                self.legs.push([(link, coefficient)]);
                self.legs.len() as u32 - 1
            })
        }));
    }

    /// Gives the number of the flock that the flow joins.
    #[inline(always)]
    pub fn add_flow(&mut self, sort: S, size: f64, route: &[u32]) -> usize {
        let key = (sort, route.len());
        let place =
            self.last.filter(|last| last.0 == key).map(|last| last.1).unwrap_or_else(|| {
                let place = *self.places.entry(key).or_insert(self.open.len());
                self.open.resize_with(self.open.len().max(place + 1), Open::default);
                self.last.insert((key, place)).1
            });
        let open = &mut self.open[place];
        let has_room = |&at: &usize| self.flocks[at].legs.len() + route.len() <= UNSEEN.into();
        let number = open.flock.filter(has_room).unwrap_or_else(|| {
            self.flocks.push(Flock { width: route.len(), ..Flock::default() });
            open.numbers.clear();
            *open.flock.insert(self.flocks.len() - 1)
        });
        let flock = &mut self.flocks[number];
        if open.numbers.len() < self.legs.len() {
            open.numbers.resize(self.legs.len(), UNSEEN);
        }
        for &leg in route {
            let own = &mut open.numbers[leg as usize];
            if *own == UNSEEN {
                *own = flock.legs.len() as u16;
                flock.legs.push(self.legs[leg as usize].iter().copied());
                flock.totals.push(Total::default());
            }
            let total = &mut flock.totals[usize::from(*own)];
            (total.flows, total.size) = (total.flows + 1.0, total.size + size);
            flock.routes.push(*own);
        }
        flock.size.push((size as f32).max(LEAST_SIZE));
        number
    }

    /// How many links the legs name in all.
    pub fn count_uses(&self) -> usize {
        self.legs.values().len()
    }

    pub fn into_flocks(self) -> Vec<Flock> {
        self.flocks
    }
}
