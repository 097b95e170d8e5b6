//! Finds a link's *level*: the max-min fair rate of the flows that the link limits.

/// A flow that crosses a link and has its bottleneck elsewhere.
#[derive(Clone, Copy, Debug)]
pub struct Guest {
    pub flow: u32,
    pub rate: f64,
    pub coefficient: f64,
}

/// Returns the x for which `member_load` × x + Σ coefficient × min(rate, x) = `capacity`, or
/// infinity if the link cannot be filled.
///
/// A guest whose rate is within the relative distance `tie` of x counts as limited to x, because
/// that choice is stable under rounding. The left side is concave, so Newton's steps climb to x
/// from zero and end there exactly.
///
/// For example, take a link of capacity 10 with one member, and guests at rates 1 and 8. An even
/// split gives 10 / 3. The slow guest cannot use that much, so the next step gives (10 − 1) / 2 =
/// 4.5. The fast guest can use that, so 4.5 is the level.
pub fn fair_level(capacity: f64, member_load: f64, tie: f64, mut guests: &mut [Guest]) -> f64 {
    let mut spare = capacity;
    let mut level = 0.0_f64;
    loop {
        let load = member_load + guests.iter().map(|guest| guest.coefficient).sum::<f64>();
        if load == 0.0 {
            return f64::INFINITY;
        }
        level = level.max(spare / load);
        // Move the guests that this level limits to the front. Whether one is limited cannot be
        // predicted, so nothing branches on it.
        let mut limited = 0;
        for index in 0..guests.len() {
            let is_limited = guests[index].rate >= level * (1.0 - tie);
            guests.swap(limited, index);
            limited += usize::from(is_limited);
        }
        if limited == guests.len() {
            return level;
        }
        spare -= guests[limited..].iter().map(|guest| guest.coefficient * guest.rate).sum::<f64>();
        guests = &mut guests[..limited];
    }
}

#[cfg(test)]
mod tests {
    use super::{Guest, fair_level};

    #[test]
    fn a_slow_guest_leaves_the_rest_of_its_share_to_the_others() {
        let mut guests = [1.0, 8.0].map(|rate| Guest { flow: 0, rate, coefficient: 1.0 });
        assert_eq!(fair_level(10.0, 1.0, 0.0, &mut guests), 4.5);
    }
}
