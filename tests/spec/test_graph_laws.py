"""A network is the same whether it was built or given as links, and any graph plays soundly."""

import numpy as np
import polars as pl
import pytest
import railsim as rs
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from railsim.papers.synthesis_graphs import random_graph
from railsim.schedules.goals import OPERATIONS
from strategies import BUILDERS, calls, clusters, damage, flat_clusters, run

TREE_OPS = ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"]


def from_its_links(built):
    design = built.design
    return rs.from_links(
        built.links.filter(pl.col("kind") != "domain"),
        domain=design.domain,
        **{key: getattr(design, key) for key in ("radix", "relay", "sharp", "pxn", "rails")},
    )


@given(built=clusters(relays=("domain",)), op=st.sampled_from(OPERATIONS))
def test_a_built_cluster_and_its_links_agree_in_ideal_time(built, op):
    # Where small rails share a switch, its name does not say that they are kept apart.
    assume(built.switches.height == (built.fabric.switch_of >= 0).sum())
    times = [rs.collective(one.ideal(), op, "1GB").time for one in (built, from_its_links(built))]
    assert times[1] == pytest.approx(times[0], rel=1e-9)


@given(built=clusters(), prices=st.sampled_from(["paper", "shop"]))
def test_a_built_cluster_and_its_links_agree_in_cost(built, prices):
    ours, theirs = (rs.cost(one, prices=prices) for one in (built, from_its_links(built)))
    assert (theirs.n_switches, theirs.n_transceivers) == (ours.n_switches, ours.n_transceivers)
    assert (theirs.dollars, theirs.watts) == pytest.approx((ours.dollars, ours.watts))


@given(call=calls(flat_clusters(faults=True)))
def test_on_a_flat_network_every_schedule_is_right_and_none_beats_the_bound(call):
    result = run(call)
    result.schedule.verify()
    assert result.time >= result.lower_bound * (1 - 1e-9)


@given(call=calls(flat_clusters(faults=True)))
def test_on_a_flat_network_folding_never_changes_the_time(call):
    assert run(call).time == pytest.approx(run(call, fold=False).time, rel=1e-9)


@given(call=calls(flat_clusters(), TREE_OPS))
def test_on_a_flat_network_auto_is_as_fast_as_spanning_trees(call):
    assume(len({*call["cluster"].fabric.domain_of[call["ranks"]]}) > 1)
    trees = run(call, algorithm="spanning_trees")
    assert run(call, algorithm="auto").time <= trees.time * (1 + 1e-9)


@given(cluster=flat_clusters(faults=True))
def test_a_flat_network_is_saved_whole(cluster, tmp_path_factory):
    again = rs.read_cluster(cluster.to_toml(tmp_path_factory.mktemp("saved") / "cluster.toml"))
    assert again.links.equals(cluster.links) and again.domain == cluster.domain


SPEEDS = st.sampled_from([12.5e9, 50e9, 55e9, 100e9])


@st.composite
def networks_by_speed(draw):
    """A function from the speeds of its sorts of link to a network, which may be a Clos."""
    size, base = draw(st.sampled_from([1, 2, 4, 8])), draw(st.sampled_from(["dgx-h100", "mi300x"]))
    shape = draw(st.sampled_from(["torus", "dragonfly", "zcube", "clos"]))
    first, second = draw(st.integers(2, 4)), draw(st.integers(2, 4))
    clos, is_ideal = draw(st.sampled_from(BUILDERS)), draw(st.sampled_from([False, False, True]))

    def build(inside, nic, other):
        domain = rs.domain(base, size=size, hb_bandwidth=9 * inside, nic_bandwidth=nic)
        if shape == "torus":
            cluster = rs.torus((first, second), bandwidth=(nic, other), domain=domain)
        elif shape == "dragonfly":
            options = {"global_links": 2, "global_bandwidth": other, "domain": domain}
            cluster = rs.dragonfly(first, 2, max(size // 2, 2), **options)
        elif shape == "zcube":
            cluster = rs.zcube(4, domain=domain)
        else:
            cluster = clos(domain, gpus=first * second * size, radix=8, oversubscription=first - 1)
        return cluster.ideal() if is_ideal else cluster

    return build


any_size = st.sampled_from([1000, 2**20, 2**23, 2**26, 2**30])
graphs = st.one_of(
    flat_clusters(),
    st.builds(lambda build, *speeds: build(*speeds), networks_by_speed(), SPEEDS, SPEEDS, SPEEDS),
    st.builds(random_graph, st.just(12), st.integers(4, 20), seed=st.integers(0, 99)),
)


@settings(max_examples=150)
@given(call=calls(graphs), size=any_size, data=st.data())
def test_on_any_graph_a_fault_gains_at_most_one_percent(call, size, data):
    call |= {"algorithm": "auto", "size": size}
    damaged = data.draw(damage(call["cluster"], parts=["links"], fewest=1))
    assert run(call, cluster=damaged).time >= 0.99 * run(call).time


@settings(max_examples=150)
@given(
    build=networks_by_speed(),
    speeds=st.tuples(SPEEDS, SPEEDS, SPEEDS),
    factors=st.tuples(*[st.sampled_from([1, 1.1, 2, 4])] * 3),
    size=any_size,
    data=st.data(),
)
def test_on_any_graph_more_bandwidth_loses_at_most_one_percent(build, speeds, factors, size, data):
    call = data.draw(calls(st.just(build(*speeds)))) | {"algorithm": "auto", "size": size}
    faster = build(*np.multiply(speeds, factors))
    assert run(call, cluster=faster).time <= 1.01 * run(call).time
