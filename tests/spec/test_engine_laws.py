"""What the flow engine promises, on any workload."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from engine_reference import exact_sent_times, random_transfers, workload_of
from hypothesis import given
from hypothesis import strategies as st
from railsim._base.columns import Ragged, sum_by_bin
from railsim.engine.transfers import bytes_left, link_bytes_until, play_transfers


def transfers(most=20, decades=(0,), waits=(0.0, 0.3)):
    return st.builds(
        random_transfers,
        seed=st.integers(0, 2**32),
        links=st.integers(1, 6),
        count=st.sampled_from([1 + most // 10, most // 2, most]),
        decades=st.sampled_from(decades),
        waits=st.sampled_from(waits),
    )


def workloads(**options):
    return transfers(**options).map(lambda drawn: workload_of(*drawn))


def steady_rates(workload):
    """The transfers' rates in each stretch between two events."""
    times = play_transfers(workload)
    events = np.unique([times.began, times.sent])
    for first, last in itertools.pairwise(events):
        if last - first > 1e-4 * last:
            early, late = 0.75 * first + 0.25 * last, 0.25 * first + 0.75 * last
            rates = (bytes_left(workload, early) - bytes_left(workload, late)) / (late - early)
            yield np.where((times.began < early) & (late < times.sent), rates, np.nan)


def use_of_links(workload, amounts):
    per_hop = np.nan_to_num(amounts)[workload.links.row_of_value] * workload.coefficient
    return sum_by_bin(workload.links.values, per_hop, len(workload.capacity))


@given(transfers(decades=(0, 0, 3, 9)))
def test_times_are_those_of_exact_arithmetic(drawn):
    exact = exact_sent_times(*drawn)
    assert play_transfers(workload_of(*drawn)).sent == pytest.approx(exact, rel=1e-9, abs=0)


@given(workloads(most=60))
def test_no_link_is_ever_over_capacity(workload):
    for rates in steady_rates(workload):
        assert np.all(use_of_links(workload, rates) <= workload.capacity * (1 + 1e-8))


@given(workloads(most=60))
def test_every_flow_has_a_full_link_on_which_none_is_faster(workload):
    links = workload.links
    for rates in steady_rates(workload):
        is_full = use_of_links(workload, rates) >= workload.capacity * (1 - 1e-8)
        fastest = np.zeros(len(workload.capacity))
        np.maximum.at(fastest, links.values, np.nan_to_num(rates)[links.row_of_value])
        for flow in np.flatnonzero(~np.isnan(rates)):
            assert np.any(is_full[links[flow]] & (fastest[links[flow]] <= rates[flow] * (1 + 1e-8)))


def in_steps(workload, tolerance):
    """Plays the transfers as one task, which even a few of them make a crowd of."""
    with mock.patch("railsim.engine.transfers.MIN_CROWD", 10):
        return play_transfers(
            replace(workload, task=np.zeros(len(workload.size), int)), tolerance=tolerance
        )


@given(workloads(most=60), st.floats(0, 1))
def test_bytes_are_conserved(workload, share):
    end = play_transfers(workload).sent.max()
    midway, at_end = link_bytes_until(workload, [share * end, end])
    sent = workload.size - bytes_left(workload, share * end)
    assert midway == pytest.approx(use_of_links(workload, sent), rel=1e-9, abs=1e-12)
    assert at_end == pytest.approx(use_of_links(workload, workload.size), rel=1e-9, abs=0)


@given(workloads(most=60))
def test_a_transfer_begins_as_soon_as_it_may(workload):
    times = play_transfers(workload)
    for transfer, began in enumerate(times.began):
        assert began == max(
            [
                workload.start[transfer],
                *times.sent[workload.after_sent[transfer]],
                *times.arrived[workload.after_arrived[transfer]],
            ]
        )
    assert np.all(times.began <= times.sent)
    assert np.array_equal(times.arrived, times.sent + workload.latency)


@given(workloads(most=60), st.floats(1e-9, 1e15), st.floats(1e-9, 1e12))
def test_time_scales_with_size_and_inversely_with_bandwidth(workload, larger, faster):
    longer = larger / faster
    scaled = replace(
        workload,
        size=workload.size * larger,
        capacity=workload.capacity * faster,
        start=workload.start * longer,
        latency=workload.latency * longer,
    )
    assert play_transfers(scaled).arrived == pytest.approx(
        play_transfers(workload).arrived * longer, rel=1e-9, abs=0
    )


@given(workloads(most=200, waits=(0,)), st.randoms(use_true_random=True))
def test_the_order_of_flows_does_not_matter(workload, random):
    order = np.array(random.sample(range(len(workload.size)), len(workload.size)))
    shuffled = replace(
        workload,
        size=workload.size[order],
        start=workload.start[order],
        links=workload.links.take(order),
        coefficient=workload.coefficient[workload.links.positions_of(order).values],
    )
    assert play_transfers(shuffled).sent == pytest.approx(
        play_transfers(workload).sent[order], rel=1e-9, abs=0
    )


@given(workloads(most=400, decades=(0, 1)), st.sampled_from([0.001, 0.01, 0.1]))
def test_the_last_finish_is_within_the_tolerance(workload, tolerance):
    rough = in_steps(workload, tolerance).arrived.max()
    assert rough == pytest.approx(play_transfers(workload).arrived.max(), rel=tolerance, abs=0)


@given(st.integers(0, 2**32), st.sampled_from([0.001, 0.01, 0.1]))
def test_errors_do_not_compound_along_contending_chains(seed, tolerance):
    rng, chains, count = np.random.default_rng(seed), 150, 150 * 30
    workload = replace(
        workload_of(np.ones(16), []),
        size=rng.lognormal(0, 1, count),
        latency=np.zeros(count),
        start=np.zeros(count),
        links=Ragged.from_matrix(rng.integers(0, 16, (count, 3))),
        coefficient=np.ones(3 * count),
        after_sent=Ragged.from_lengths(np.arange(count - chains), np.arange(count) >= chains),
        after_arrived=Ragged.empty(count),
    )
    rough = play_transfers(workload, tolerance=tolerance).sent.max()
    assert rough == pytest.approx(play_transfers(workload).sent.max(), rel=tolerance, abs=0)
