"""What holds for every transport on every mix of two to four clusters."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import railsim as rs
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from railsim.collectives.backends import BACKENDS, BORDER_BACKENDS, MECHANISMS
from railsim.engine import lowering, router_options
from railsim.engine.playback import play_tasks
from railsim.engine.settings import Settings
from railsim.fabric import Zone
from railsim.schedules.goals import OPERATIONS
from railsim.schedules.protocol import Protocol
from railsim.schedules.sends import Effect, areas
from railsim.schedules.tasks import Tasks
from railsim.schedules.traffic import Flows, Hops
from railsim.schedules.verifier import verify_sends
from strategies import BUILDERS, assert_same, calls, damage, domains, routings, run


@st.composite
def part_lists(draw):
    relay, parts = draw(st.sampled_from(["domain", "domain", "job", "nccl", "none"])), []
    for domain in draw(st.lists(domains(), min_size=2, max_size=4)):
        build = draw(st.sampled_from(BUILDERS))
        gpus, radix = draw(st.integers(1, 5)) * domain.size, draw(st.sampled_from([4, 6, 64]))
        planes = draw(st.sampled_from([1, 1, 2]))
        parts.append(build(domain, gpus=gpus, radix=radix, planes=planes, relay=relay))
    return parts


@st.composite
def mixes(draw, faults=False):
    parts = draw(part_lists())
    cluster = rs.mixed(
        parts,
        border_bandwidth=[draw(st.sampled_from([None, "100GB/s", "10GB/s"])) for _ in parts],
        border_nics=[draw(st.none() | st.integers(1, part.domain.nics)) for part in parts],
    )
    cluster = cluster.ideal() if draw(st.booleans()) else cluster
    return draw(damage(cluster)) if faults else cluster


@st.composite
def crossings(draw, faults=True, ops=OPERATIONS, backends=BORDER_BACKENDS):
    call = draw(calls(mixes(faults), ops))
    assume(np.ptp(parts_of(call)))
    without = draw(st.just([]) | st.lists(st.sampled_from(MECHANISMS)))
    return call | {"algorithm": draw(st.sampled_from([*backends])), "without": without}


def parts_of(call):
    return call["cluster"].fabric.partition_of[call["ranks"]]


quick = settings(max_examples=30)


@given(call=crossings())
def test_every_schedule_verifies_and_no_reduction_spans_vendors(call):
    schedule = run(call).schedule
    assert schedule.verify() is None
    sends, part = schedule.to_sends(), np.tile(parts_of(call), 2)
    adds = sends[sends.effect == Effect.ADD]
    assert (part[adds.src] == part[adds.dst]).all()
    assert (len(adds) > 0) == ("reduce" in call["op"])


@quick
@given(call=crossings(faults=False, backends=["torch_gloo"]))
def test_gloo_over_all_ranks_verifies_and_passes_tcp_at_both_ends_of_every_hop(call):
    result = run(call)
    assert result.schedule.verify() is None
    assert result.links.filter(kind="tcp")["bytes"].sum() == pytest.approx(2 * result.bytes_sent)


@quick
@given(call=crossings(faults=False), which=st.integers(0, 10**6))
def test_a_schedule_with_one_transfer_removed_does_not_verify(call, which):
    schedule = run(call).schedule
    sends = schedule.to_sends()
    with pytest.raises(rs.ScheduleError):
        verify_sends(schedule.goal(), sends[np.arange(len(sends)) != which % len(sends)])


@quick
@given(call=crossings(ops=["all_reduce"]))
def test_an_all_reduce_sends_twice_its_size_for_each_part_but_one(call):
    sent = run(call).border_bytes["sent"].sum()
    assert sent == pytest.approx(2 * call["size"] * (len(set(parts_of(call))) - 1))


@given(call=crossings(backends=BACKENDS), routing=routings)
def test_folding_never_changes_the_time_and_no_time_is_below_its_bound(call, routing):
    folded = run(call, routing=routing)
    assert_same(folded, run(call, routing=routing, fold=False))
    assert 0 < folded.lower_bound <= folded.time * (1 + 1e-9)
    assert folded.links["utilization"].max() <= 1 + 1e-9


@given(call=crossings(ops=["all_to_all"], backends=BACKENDS))
def test_counting_an_exchange_from_the_structure_equals_listing_it(call):
    with mock.patch.object(router_options, "MAX_LISTED", 0):
        counted = run(call)
    assert_same(counted, run(call, fold=False))


@quick
@given(call=crossings())
def test_chunked_and_fluid_forms_load_each_link_of_the_network_equally(call):
    result = run(call)
    schedule, sends = result.schedule, result.schedule.to_sends()
    src, dst = sends.src % schedule.n_ranks, sends.dst % schedule.n_ranks
    moves, count = src != dst, int((src != dst).sum())
    hops = Hops(np.arange(count), src[moves], dst[moves], np.ones(count))
    one_by_one = Flows(areas(sends.region)[moves], hops).onto(np.array(call["ranks"]))
    cluster = result.run.playback.lowered.cluster  # Recovery may have drained slow links.
    one_by_one = replace(
        one_by_one,
        job=np.array(call["ranks"]),
        forwards_anywhere=schedule.by_framework,
        one_border_nic="spreading" in call["without"],
    )
    lowered = lowering.lower(cluster, [one_by_one], Settings())
    chunked = play_tasks(lowered, Tasks.of([0], call["size"]), [Protocol()]).link_bytes
    wired = cluster.fabric.zone != Zone.HOST
    np.testing.assert_allclose(chunked[wired], result.links["bytes"].filter(wired), rtol=1e-9)


@quick
@given(parts=part_lists(), op=st.sampled_from(OPERATIONS), data=st.data())
def test_a_part_runs_as_it_would_alone(parts, op, data):
    place = data.draw(st.integers(0, len(parts) - 1))
    assume(parts[place].n_gpus > 2)
    alone = parts[place] = data.draw(damage(parts[place]))
    ranks = np.flatnonzero(alone.fabric.gpu_speed) + sum(part.n_gpus for part in parts[:place])
    expected = run({"cluster": alone, "op": op, "size": 1e8})
    within = rs.collective(rs.mixed(parts, border_nics=1), op, 1e8, ranks=ranks)
    assert within.time == pytest.approx(expected.time, rel=1e-9)
    assert within.border_bytes["sent"].sum() == 0


@quick
@given(
    cluster=mixes(),
    degrees=st.tuples(st.sampled_from([1, 2]), st.integers(1, 4), st.integers(1, 6)),
    zero=st.sampled_from([0, 1, 3]),
    placement=st.sampled_from([None, "tp pp dp"]),
    method=st.sampled_from(["simulate", "analytic"]),
)
def test_a_steps_own_plan_gives_the_step_again(cluster, degrees, zero, placement, method):
    tp, pp, dp = degrees
    assume(tp * pp * dp <= cluster.n_gpus and cluster.relay == "domain")
    plan = rs.Plan(tp=tp, pp=pp, dp=dp, global_batch=60, zero=zero, placement=placement)
    step = rs.train_step(cluster, "llama3-8b", plan, method=method)
    assert 0 < step.mfu <= 1
    assert rs.train_step(cluster, "llama3-8b", step.plan, method=method).time == step.time
