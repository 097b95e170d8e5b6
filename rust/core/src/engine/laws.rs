//! Tests the engine against progressive filling from scratch. The runs are large enough to reach
//! the engine's shortcuts: big groups, many changes of bottleneck, and monitors that are seldom
//! recomputed.

use std::ops::ControlFlow;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::accuracy::finishes;
use super::{Accuracy, EngineError, Transfers, run, unwatched};

/// Returns the max-min fair rates of the `rising` flows, by progressive filling.
fn fair_rates(transfers: &Transfers, mut rising: Vec<usize>) -> Vec<f64> {
    let mut rates = vec![0.0; transfers.size.len()];
    let mut spare = transfers.capacity.clone();
    while !rising.is_empty() {
        let mut load = vec![0.0; spare.len()];
        let hops = rising.iter().flat_map(|&flow| transfers.hops(flow));
        hops.for_each(|(link, share)| load[link as usize] += share);
        let (level, full) = (0..spare.len())
            .filter(|&link| load[link] > 0.0)
            .map(|link| (spare[link] / load[link], link as u32))
            .min_by(|(a, _), (b, _)| a.total_cmp(b))
            .unwrap();
        for flow in rising.extract_if(.., |flow| transfers.links[*flow].contains(&full)) {
            rates[flow] = level;
            transfers.hops(flow).for_each(|(link, share)| spare[link as usize] -= share * level);
        }
    }
    rates
}

/// Returns when each flow is sent, recomputing all rates at every event.
fn sent_from_scratch(transfers: &Transfers) -> Vec<f64> {
    let mut left = transfers.size.clone();
    let mut sent = vec![0.0; left.len()];
    let mut open: Vec<usize> = (0..left.len()).collect();
    let mut now = 0.0;
    while !open.is_empty() {
        let has_begun = |flow: usize| transfers.start[flow] <= now;
        let rates =
            fair_rates(transfers, open.iter().copied().filter(|&flow| has_begun(flow)).collect());
        let due = |flow: usize, left: f64| {
            if has_begun(flow) { now + left / rates[flow] } else { transfers.start[flow] }
        };
        let next = open.iter().map(|&flow| due(flow, left[flow])).fold(f64::INFINITY, f64::min);
        open.retain(|&flow| {
            let is_done = has_begun(flow) && due(flow, left[flow]) <= next;
            left[flow] = (left[flow] - rates[flow] * (next - now)).max(0.0);
            sent[flow] = next;
            !is_done
        });
        now = next;
    }
    sent
}

fn workloads() -> impl Strategy<Value = Transfers> {
    let round_or_any = || prop_oneof![Just(1.0), Just(2.0), 0.1..10.0];
    prop::collection::vec(round_or_any(), 1..24).prop_flat_map(move |capacity| {
        let route = prop::collection::vec((0..capacity.len() as u32, round_or_any()), 1..5);
        let flow = (round_or_any(), prop_oneof![3 => Just(0.0), 1 => 0.0..200.0], route);
        prop::collection::vec(flow, 1..300).prop_map(move |flows| {
            let mut transfers = Transfers { capacity: capacity.clone(), ..Transfers::default() };
            flows.iter().for_each(|(size, _, route)| transfers.push(*size, route));
            transfers.start = flows.iter().map(|&(_, start, _)| start).collect();
            transfers
        })
    })
}

/// Returns the relative error in each task's finish, when even tasks with few flows are played in
/// steps.
fn gaps(transfers: &Transfers, tolerance: f64) -> Vec<f64> {
    let [quick, exact] = [Accuracy { tolerance, min_crowd: 12 }, Accuracy::EXACT]
        .map(|accuracy| finishes(transfers, &run(transfers, accuracy, &mut unwatched).unwrap()));
    quick.iter().zip(exact).map(|(quick, exact)| (quick / exact - 1.0).abs()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn local_repair_agrees_with_filling_from_scratch(transfers in workloads()) {
        let sent = run(&transfers, Accuracy::EXACT, &mut unwatched).unwrap().sent;
        for (actual, expected) in sent.iter().zip(sent_from_scratch(&transfers)) {
            prop_assert!((actual / expected - 1.0).abs() < 1e-9, "{actual} is not {expected}");
        }
    }

    #[test]
    fn each_task_ends_within_the_tolerance(
        mut transfers in workloads(),
        tolerance in 0.001..0.2,
        last_task in 0..6_u32,
    ) {
        transfers.task = (0..transfers.size.len() as u32).map(|flow| flow.min(last_task)).collect();
        for gap in gaps(&transfers, tolerance) {
            prop_assert!(gap <= tolerance, "a task is {gap} off");
        }
    }

    #[test]
    fn steps_handle_sizes_and_bandwidths_that_lie_far_apart(
        mut transfers in workloads(),
        powers in prop::collection::vec(-40..40, 324),
        spread in prop_oneof![Just(1), Just(4), Just(10)],
    ) {
        let figures = transfers.capacity.iter_mut().chain(&mut transfers.size);
        figures.zip(powers).for_each(|(figure, power)| *figure *= 10_f64.powi(power / spread));
        transfers.task = vec![0; transfers.size.len()];
        let gap = gaps(&transfers, 0.01)[0];
        prop_assert!(gap <= 0.01, "the last finish is {gap} off");
    }
}

#[test]
fn a_watcher_can_stop_a_run_midway() {
    let mut transfers = Transfers { capacity: vec![1.0], ..Transfers::default() };
    (1..=100_000).for_each(|size| transfers.push(f64::from(size), &[(0, 1.0)]));
    let mut done_at_the_stop = 0;
    let outcome = run(&transfers, Accuracy::EXACT, &mut |done| {
        done_at_the_stop = done;
        if done > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    assert_eq!(outcome, Err(EngineError::Stopped));
    assert!(done_at_the_stop < 50_000);
}
