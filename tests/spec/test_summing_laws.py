"""An exchange that is summed link by link agrees with one that is played flow by flow."""

import numpy as np
import pytest
import railsim as rs
from crowding_gaps import shortcuts
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from railsim._base.errors import NoRouteError
from strategies import broken_meshes, calls, clusters, run

exchanges = calls(clusters(max_gpus=64, faults=True) | broken_meshes(), ops=["all_to_all"])
routings = st.sampled_from(["spray", "ecmp"])


def both_ways(call):
    try:
        exact = rs.collective(**call, tolerance=0)
    except NoRouteError:
        with shortcuts(), pytest.raises(NoRouteError):
            rs.collective(**call)
        assume(False)
    except rs.InputError:
        assume(False)
    with shortcuts():
        return exact, run(call)


def splits_alike(call):
    """NICs with several ports are taken to spray as the others on their leaves do."""
    design = call["cluster"].design
    return call["routing"] == "ecmp" or design.planes * design.leaves_per_nic == 1


def without_drains(call):
    """Which links recovery drains can turn on a rounding error."""
    speed = call["cluster"].fabric.bandwidth / call["cluster"].fabric.nominal
    return not call["cluster"].fabric.recover or np.isin(speed, [0, 1]).all()


@settings(max_examples=300)
@given(call=exchanges, routing=routings)
def test_summing_puts_the_same_bytes_on_every_link(call, routing):
    call |= {"routing": routing}
    exact, summed = both_ways(call)
    assume(without_drains(call))
    carried = [one.links for one in (exact, summed)]
    if not splits_alike(call):
        carried = [
            links.select("kind", "bytes").group_by("kind").sum().sort("kind") for links in carried
        ]
    expected = pytest.approx(carried[0]["bytes"].to_numpy(), rel=1e-9, abs=1e-9 * call["size"])
    assert carried[1]["bytes"].to_numpy() == expected


@settings(max_examples=200)
@given(call=exchanges, routing=routings)
def test_equal_flows_end_exactly_when_the_busiest_link_has_carried_its_load(call, routing):
    call |= {"routing": routing, "cluster": call["cluster"].ideal(), "algorithm": "direct"}
    assume(splits_alike(call))
    exact, summed = both_ways(call)
    assert summed.time == pytest.approx(exact.time, rel=1e-9)
    assert any("summed" in note for note in summed.notes)
    assert not any("estimate" in note for note in exact.notes)


@given(call=exchanges, seed=st.integers(0, 99), density=st.sampled_from([1.0, 0.3]))
def test_a_matrix_in_lockstep_is_summed_onto_the_same_links(call, seed, density):
    cluster, ranks, random = call["cluster"], call["ranks"], np.random.default_rng(seed)
    assume(splits_alike(call | {"routing": "spray"}) and without_drains(call))
    shape = (len(ranks),) * 2
    matrix = 1e6 * random.lognormal(size=shape) * (random.random(shape) < density)
    workload = rs.Workload()
    workload.collective("all_to_all", matrix, ranks=ranks, algorithm="direct", lockstep=True)
    try:
        exact = rs.simulate(cluster, workload, tolerance=0)
    except NoRouteError:
        assume(False)
    with shortcuts():
        summed = rs.simulate(cluster, workload)
    expected = pytest.approx(exact.links["bytes"].to_numpy(), rel=1e-9, abs=1e-3)
    assert summed.links["bytes"].to_numpy() == expected


@pytest.mark.parametrize("routing", ["spray", "ecmp"])
def test_the_exchanges_of_a_step_move_in_step_so_summing_them_is_exact(routing):
    cluster = rs.rail_optimized("dgx-h100", gpus=128, radix=8).fail(nics=[3, 70], links=[300])
    step = [cluster, rs.model("mixtral-8x7b", experts=64), rs.Plan(dp=128, ep=64, global_batch=128)]
    with shortcuts():
        summed = rs.train_step(*step, routing=routing, skew=0.5)
    exact = rs.train_step(*step, routing=routing, skew=0.5, tolerance=0)
    assert summed.time == pytest.approx(exact.time, rel=1e-9)
    assert not any("summed" in note for note in summed.notes)


def test_a_crowd_crosses_the_border_of_a_mixed_cluster():
    parts = [rs.rail_only("dgx-h100", gpus=32), rs.fat_tree("mi300x", gpus=24, radix=8)]
    call = {"cluster": rs.mixed(parts).fail(nics=[1, 40]), "op": "all_to_all", "size": 1e9}
    exact = rs.collective(**call, tolerance=0)
    with shortcuts():
        summed = rs.collective(**call)
    # The traffic within each part and that between them meet, so their sums do not hold.
    assert any("steps of time" in note for note in summed.notes)
    assert summed.links["bytes"].to_list() == pytest.approx(exact.links["bytes"].to_list())
    assert summed.time == pytest.approx(exact.time, rel=0.01)
