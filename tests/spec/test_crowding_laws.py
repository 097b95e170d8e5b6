"""Crowded traffic that is played in steps of time agrees, op by op, with playing it exactly."""

import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import railsim as rs
from crowding_gaps import SORTS, shortcuts, worst_gap
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from railsim._base.errors import NoRouteError
from railsim.engine import router_options
from strategies import broken_meshes, calls, clusters


def skewed(ranks, size=256e6, seed=0):
    matrix = np.random.default_rng(seed).lognormal(size=(ranks, ranks))
    return matrix * size / matrix[0].sum()


def beside_a_send(ranks, matrix):
    workload = rs.Workload()
    workload.collective("all_to_all", matrix, ranks=range(ranks))
    workload.send(0, ranks - 8, "2MB")
    return workload


@pytest.mark.parametrize("sort", SORTS)
@settings(max_examples=40)
@given(data=st.data())
def test_every_op_ends_within_three_percent(sort, data):
    assert abs(worst_gap(data.draw(SORTS[sort]))) <= 0.03


@settings(max_examples=40)
@given(case=st.one_of(*SORTS.values()), tolerance=st.sampled_from([0.003, 0.01, 0.1]))
def test_every_op_ends_within_a_tolerance_that_is_given(case, tolerance):
    assert abs(worst_gap(case, tolerance)) <= tolerance


@settings(max_examples=150)
@given(
    call=calls(clusters(max_gpus=64, faults=True) | broken_meshes(), ops=["all_to_all"]),
    routing=st.sampled_from(["spray", "ecmp"]),
    seed=st.integers(0, 99),
    density=st.sampled_from([1.0, 0.3]),
)
def test_a_crowd_takes_the_routes_of_its_flows(call, routing, seed, density):
    ranks, random = call["ranks"], np.random.default_rng(seed)
    shape = (len(ranks),) * 2
    matrix = 1e6 * random.lognormal(size=shape) * (random.random(shape) < density)
    # Which links recovery drains can turn on a small error.
    speed = call["cluster"].fabric.bandwidth / call["cluster"].fabric.nominal
    assume(not call["cluster"].fabric.recover or np.isin(speed, [0, 1]).all())
    options = {"ranks": ranks, "algorithm": "direct", "routing": routing}
    try:
        exact = rs.all_to_all_v(call["cluster"], matrix, **options, tolerance=0)
    except NoRouteError:
        with shortcuts(min_crowd=1), pytest.raises(NoRouteError):
            rs.all_to_all_v(call["cluster"], matrix, **options)
        assume(False)
    with shortcuts(min_crowd=1):
        quick = rs.all_to_all_v(call["cluster"], matrix, **options)
    expected = pytest.approx(exact.links["bytes"].to_numpy(), rel=1e-9, abs=1e-3)
    assert quick.links["bytes"].to_numpy() == expected
    assert quick.time == pytest.approx(exact.time, rel=0.03)


@pytest.mark.parametrize("other", ["send", "all_reduce", "all_to_all"])
def test_an_op_beside_a_skewed_exchange_is_right_by_default(other):
    cluster, own, others = (
        rs.fat_tree("dgx-h100", gpus=256, oversubscription=3),
        *(rs.Workload(name) for name in ("own", "others")),
    )
    own.collective("all_to_all", skewed(192), ranks=[gpu for gpu in range(256) if gpu % 32 < 24])
    rest = [gpu for gpu in range(256) if gpu % 32 >= 24]
    if other == "send":
        others.send(rest[0], rest[-8], "8MB")
    else:
        size = skewed(64, 32e6, seed=1) if other == "all_to_all" else "16MB"
        others.collective(other, size, ranks=rest)
    quick, exact = (rs.simulate(cluster, [own, others], tolerance=one) for one in (None, 0))
    assert any("within about 3%" in note for note in quick.notes)
    assert quick.finish == pytest.approx(exact.finish, rel=0.03)
    assert exact.finish[1] > 1.5 * rs.simulate(cluster, others).time


@pytest.mark.parametrize("technology", ["infiniband", "roce"])
@pytest.mark.parametrize("is_even", [False, True])
def test_no_answer_jumps_where_the_method_changes(technology, is_even):
    cluster = rs.fat_tree("dgx-h100", gpus=96, radix=16, technology=technology).fail(nics=[5])
    workload = beside_a_send(96, "256MB" if is_even else skewed(96))
    within_budget = rs.simulate(cluster, workload, tolerance=0)
    with mock.patch.object(router_options, "EXACT_WORK", 100_000):
        over_budget = rs.simulate(cluster, workload)
    assert over_budget.playback.timeline.last_change is not None
    assert over_budget.finish == pytest.approx(within_budget.finish, rel=0.03)


def test_equal_flows_stay_summed_only_while_they_meet_no_other_traffic():
    cluster, runs = rs.fat_tree("dgx-h100", gpus=64, radix=16).fail(nics=[5]), []
    for is_after in (True, False):
        workload = rs.Workload()
        exchange = workload.collective("all_to_all", "256MB", ranks=range(64))
        workload.send(0, 56, "2MB", after=exchange if is_after else None)
        with shortcuts():
            runs.append(rs.simulate(cluster, workload))
    assert [any("summed" in note for note in run.notes) for run in runs] == [True, False]


def test_a_crowd_shows_how_full_its_links_are_over_time():
    cluster = rs.fat_tree("dgx-h100", gpus=64, radix=16, oversubscription=3)
    workload = beside_a_send(64, skewed(64))
    with shortcuts():
        quick = rs.simulate(cluster, workload).link_use(intervals=10)
    exact = rs.simulate(cluster, workload, tolerance=0).link_use(intervals=10)
    assert quick["mean"].to_numpy() == pytest.approx(exact["mean"].to_numpy(), abs=0.02)


def test_a_crowd_goes_on_from_its_slowest_flow():
    cluster, workload = rs.fat_tree("dgx-h100", gpus=64, radix=16), beside_a_send(64, skewed(64))
    exact = rs.simulate(cluster, workload, tolerance=0)
    with shortcuts():
        left = rs.simulate(cluster, workload).playback.tasks_left(exact.time / 2).size
    assert left == pytest.approx(exact.playback.tasks_left(exact.time / 2).size, rel=0.03)


def test_an_exchange_too_large_to_play_beside_others_is_refused_with_a_cure():
    cluster, workload = rs.fat_tree("dgx-h100", gpus=16_384).fail(share=0.01), rs.Workload()
    for _ in range(2):
        workload.collective("all_to_all", "1GB", ranks=np.flatnonzero(cluster.fabric.gpu_speed))
    with pytest.raises(rs.InputError, match="lockstep=True"):
        rs.simulate(cluster, workload)


ON_THREADS = """
import json, numpy as np, railsim as rs
cluster, workload = rs.rail_optimized("dgx-h100", gpus=1024).fail(nics=[3]), rs.Workload()
matrix = 1e6 * np.random.default_rng(0).lognormal(size=(512, 512))
workload.collective("all_to_all", matrix, ranks=range(512))
workload.collective("all_reduce", "16MB", ranks=range(0, 1024, 2))
times = rs.simulate(cluster, workload).finish.tolist()
times.append(rs.collective(cluster, "all_to_all", "1GB", routing="ecmp").time)
print(json.dumps(times))
"""


def test_results_are_the_same_to_the_last_bit_on_any_number_of_threads():
    def times_on(threads):
        env = os.environ | {"RAYON_NUM_THREADS": str(threads)}
        return json.loads(subprocess.check_output([sys.executable, "-c", ON_THREADS], env=env))

    assert times_on(1) == times_on(2) == times_on(5)
