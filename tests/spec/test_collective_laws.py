"""What holds for every algorithm on every cluster."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import railsim as rs
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from railsim.engine import lowering, router_options
from railsim.engine.playback import play_tasks
from railsim.engine.settings import Settings
from railsim.schedules.protocol import Protocol
from railsim.schedules.sends import areas
from railsim.schedules.tasks import Tasks
from railsim.schedules.traffic import Flows, Hops, Steps
from railsim.schedules.verifier import verify_sends
from strategies import assert_same, broken_meshes, calls, clusters, routings, run

damaged = clusters(faults=True) | broken_meshes()
thorough = settings(max_examples=200)


@thorough
@given(call=calls(damaged), routing=routings)
def test_folding_never_changes_the_time_or_the_bytes(call, routing):
    assert_same(run(call, routing=routing), run(call, routing=routing, fold=False))


@thorough
@given(call=calls(damaged, ops=["all_to_all"]))
def test_counting_an_exchange_from_the_structure_equals_listing_it(call):
    with mock.patch.object(router_options, "MAX_LISTED", 0):
        counted = run(call)
    assert_same(counted, run(call, fold=False))


@thorough
@given(call=calls(damaged), routing=routings)
def test_no_time_is_below_its_bound(call, routing):
    result = run(call, routing=routing)
    assert 0 < result.lower_bound <= result.time * (1 + 1e-9)


@given(call=calls(damaged), routing=routings)
def test_no_link_carries_more_than_it_can(call, routing):
    result = run(call, routing=routing)
    links = result.links
    assert (links["bytes"] <= links["bandwidth"] * result.time * (1 + 1e-9)).all()
    assert result.link_use(intervals=5, per_link=True)["utilization"].max() <= 1 + 1e-6


@given(call=calls(damaged), routing=routings)
def test_a_switch_sends_what_it_receives(call, routing):
    assume(call["algorithm"] != "in_switch")
    fabric, carried = call["cluster"].fabric, run(call, routing=routing).links["bytes"]
    sent, received = (
        np.bincount(ends, carried, fabric.n_nodes)[fabric.n_gpus :]
        for ends in (fabric.src, fabric.dst)
    )
    np.testing.assert_allclose(sent, received, rtol=1e-9)


@given(call=calls(), factor=st.sampled_from([3, 1e-3, 1e6]))
def test_ideal_time_scales_with_the_size(call, factor):
    call["cluster"] = call["cluster"].ideal()
    scaled = run(call, size=call["size"] * factor)
    assert scaled.time == pytest.approx(run(call).time * factor, rel=1e-9)


@given(call=calls(), factor=st.sampled_from([3, 0.1]))
def test_ideal_time_scales_inversely_with_all_the_bandwidths(call, factor):
    cluster = call["cluster"] = call["cluster"].ideal()
    bandwidth = cluster.fabric.bandwidth * factor
    faster = replace(
        cluster, fabric=replace(cluster.fabric, nominal=bandwidth, bandwidth=bandwidth)
    )
    assert run(call, cluster=faster).time == pytest.approx(run(call).time / factor, rel=1e-9)


@thorough
@given(call=calls(damaged))
def test_chunked_and_fluid_forms_load_each_link_equally(call):
    # A sum in the network names no one switch, so its sends cannot be routed one by one.
    assume(call["algorithm"] != "in_switch" or not call["cluster"].design.sharp)
    result = run(call)
    sends = result.schedule.to_sends()
    _, src, dst, _ = sends.in_lockstep(Steps()).hops
    count, ranks = len(sends), np.array(call["ranks"])
    one_by_one = Flows(areas(sends.region), Hops(np.arange(count), src, dst, np.ones(count)))
    played = result.run.assembled.patterns[0]
    manner = {
        name: getattr(played, name) for name in ("job", "forwards_anywhere", "is_ring_or_tree")
    }
    patterns = [replace(one_by_one.onto(ranks), **manner)]
    drained = result.run.playback.lowered.cluster
    lowered = lowering.lower(drained, patterns, Settings())
    chunked = play_tasks(lowered, Tasks.of([0], call["size"]), [Protocol()])
    np.testing.assert_allclose(chunked.link_bytes, result.links["bytes"], rtol=1e-9)


@thorough
@given(call=calls(damaged))
def test_every_algorithm_verifies(call):
    assert run(call).schedule.verify() is None


@thorough
@given(
    call=calls(clusters(max_gpus=24)), which=st.integers(0, 10**6), copies=st.sampled_from([0, 2])
)
def test_a_schedule_with_one_transfer_removed_or_doubled_does_not_verify(call, which, copies):
    schedule = run(call).schedule
    sends = schedule.to_sends()
    times = np.ones(len(sends), int)
    times[which % len(sends)] = copies
    with pytest.raises(rs.ScheduleError):
        verify_sends(schedule.goal(), sends[np.repeat(np.arange(len(sends)), times)])


@given(call=calls(clusters(relays=["domain"]), ops=["all_to_all"]))
def test_an_even_matrix_is_an_all_to_all(call):
    ranks = call["ranks"]
    matrix = np.full((len(ranks), len(ranks)), call["size"] / len(ranks))
    uneven = rs.all_to_all_v(call["cluster"], matrix, ranks=ranks, algorithm=call["algorithm"])
    assert_same(uneven, run(call))


@given(call=calls(clusters(relays=["domain"]), ops=["all_to_all"]), seed=st.integers(0, 9))
def test_any_matrix_verifies_and_respects_its_bound(call, seed):
    random, shape = np.random.default_rng(seed), (len(call["ranks"]),) * 2
    matrix = random.lognormal(14, 1, shape) * (random.random(shape) < 0.6)
    result = rs.all_to_all_v(
        call["cluster"], matrix, ranks=call["ranks"], algorithm=call["algorithm"]
    )
    result.schedule.verify()
    assert result.lower_bound <= result.time * (1 + 1e-9)


@given(call=calls(damaged))
def test_the_same_seed_hashes_the_same_paths(call):
    first, second = (run(call, routing="ecmp", seed=7) for _ in range(2))
    assert first.time == second.time
    assert first.links.equals(second.links)
