"""Nonminimal routing, against a linear program that shares none of its code."""

from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
import railsim as rs
from crowding_gaps import shortcuts
from hypothesis import assume, given, target
from hypothesis import strategies as st
from railsim.fabric.topologies.graphs import graph_cluster
from scipy import sparse
from scipy.optimize import linprog
from strategies import calls, clusters, flat_clusters, run

LONE_GPU = rs.domain("dgx-h100", size=1)


def random_graph(switches, uplinks, gpus, seed):
    """Its links, both ways: so many rings through the switches, each in a random order."""
    rng = np.random.default_rng(seed)
    cables = [(f"gpu{gpu}", f"s{gpu // gpus}") for gpu in range(switches * gpus)]
    for order in (rng.permutation(switches) for _ in range(uplinks // 2)):
        cables += [(f"s{a}", f"s{b}") for a, b in zip(order, np.roll(order, 1), strict=True)]
    rows = [(*ends, 50e9, 0.0) for cable in cables for ends in (cable, cable[::-1])]
    return pl.DataFrame(rows, schema=["src", "dst", "bandwidth", "latency"], orient="row")


@st.composite
def graphs(draw):
    count = st.integers(3, 5)
    match draw(st.sampled_from(["links", "file", "dragonfly", "torus", "zcube"])):
        case "dragonfly":
            cluster = rs.dragonfly(draw(count), 2, draw(count), global_links=2, domain=LONE_GPU)
        case "torus":
            cluster = rs.torus((draw(count), draw(count)), bandwidth=(50e9, 25e9))
        case "zcube":
            cluster = rs.zcube(draw(count), domain=LONE_GPU)
        case kind:
            links = random_graph(2 * draw(count), 4, 3, draw(st.integers(0, 1000)))
            is_file = kind == "file"
            cluster = (
                graph_cluster("", links, LONE_GPU)
                if is_file
                else rs.from_links(links, domain=LONE_GPU)
            )
    return cluster.ideal()


@st.composite
def matrices(draw, gpus):
    rng, matrix = np.random.default_rng(draw(st.integers(0, 1000))), np.zeros((gpus, gpus))
    senders = np.arange(draw(st.just(gpus) | st.integers(1, gpus)))
    match draw(st.sampled_from(["permutation", "shift", "skewed"])):
        case "permutation":
            matrix[senders, rng.permutation(gpus)[senders]] = 1e9
        case "shift":
            matrix[senders, (senders + rng.integers(1, gpus)) % gpus] = 1e9
        case _:
            matrix[senders] = 1e8 * rng.lognormal(size=(len(senders), gpus))
    np.fill_diagonal(matrix, 0)
    assume(matrix.any())
    return matrix


def best_split(cluster, matrix):
    """The least time of the fullest link. There is a variable for each receiver and each link."""
    fabric = cluster.fabric
    live = np.flatnonzero(fabric.is_network & (fabric.bandwidth > 0))
    src, dst, each = fabric.src[live], fabric.dst[live], np.arange(len(live))
    receivers, shape = np.flatnonzero(matrix.sum(axis=0)), (fabric.n_nodes, len(live))
    leaves, enters = (sparse.coo_array((np.ones(len(live)), (e, each)), shape) for e in (src, dst))
    supply = np.zeros((len(receivers), fabric.n_nodes))
    supply[:, : len(matrix)] = matrix[:, receivers].T / 50e9
    supply[np.arange(len(receivers)), receivers] = -supply.sum(axis=1)
    is_barred = (dst < fabric.n_gpus) & (dst != receivers[:, None]) & fabric.tier.any()
    balance = sparse.block_diag([leaves - enters] * len(receivers))
    loads = [sparse.eye_array(len(live))] * len(receivers)
    return linprog(
        np.append(np.zeros(is_barred.size), 1),
        A_ub=sparse.hstack([*loads, -fabric.bandwidth[live, None] / 50e9]),
        b_ub=np.zeros(len(live)),
        A_eq=sparse.hstack([balance, np.zeros((supply.size, 1))]),
        b_eq=supply.ravel(),
        bounds=[*((0, 0 if barred else None) for barred in is_barred.ravel()), (0, None)],
    ).fun


@given(data=st.data())
def test_nonminimal_routing_is_within_15_percent_of_the_best_split(data):
    cluster = data.draw(graphs())
    assume(not cluster.is_clos)
    matrix = data.draw(matrices(cluster.n_gpus))
    result = rs.all_to_all_v(cluster, matrix, algorithm="direct", routing="nonminimal")
    ratio = result.time / best_split(cluster, matrix)
    target(ratio)
    assert 1 - 1e-6 <= ratio <= 1.15


@given(data=st.data(), is_summed=st.booleans())
def test_detours_deliver_every_byte_and_take_no_dead_link(data, is_summed):
    cluster = data.draw(graphs())
    trunks = cluster.links.filter(
        ~pl.col("src").str.contains("gpu|domain") & pl.col("dst").str.contains("^s|^row")
    )
    cluster = cluster.fail(links=trunks["link"].head(1))
    matrix, fabric = data.draw(matrices(cluster.n_gpus)), cluster.fabric
    matrix = np.where(matrix > 0, 1e9, 0) if is_summed else matrix
    with shortcuts() if is_summed else nullcontext():
        carried = rs.all_to_all_v(cluster, matrix, algorithm="direct", routing="nonminimal").links[
            "bytes"
        ]
    sent, received = (np.bincount(e, carried, fabric.n_nodes) for e in (fabric.src, fabric.dst))
    owed = np.pad(matrix.sum(axis=1) - matrix.sum(axis=0), (0, fabric.n_nodes - len(matrix)))
    np.testing.assert_allclose(sent - received, owed, atol=1e-6 * matrix.sum())
    assert not carried.filter(fabric.bandwidth == 0).sum()


@given(call=calls(flat_clusters(faults=True)))
def test_detours_never_slow_a_call(call):
    assert run(call, routing="nonminimal").time <= run(call, routing="spray").time


@given(call=calls(clusters(faults=True)))
def test_on_a_clos_nonminimal_routing_is_spraying(call):
    assert run(call, routing="nonminimal").time == run(call, routing="spray").time


@pytest.mark.parametrize("as_file", [False, True])
def test_eight_sends_to_a_neighbouring_switch_use_the_idle_uplinks(as_file):
    links = random_graph(64, 16, 8, seed=0)
    cluster = graph_cluster("", links, LONE_GPU) if as_file else rs.from_links(links).ideal()
    trunks = links.filter(pl.col("src") == "s0", pl.col("dst").str.starts_with("s"))["dst"]
    neighbour = int(trunks.filter(trunks.is_unique())[0][1:])
    sends = [rs.Workload() for _ in range(8)]
    for gpu, workload in enumerate(sends):
        workload.send(gpu, 8 * neighbour + gpu, "1GB")
    assert rs.simulate(cluster, sends).time == pytest.approx(0.160)
    assert rs.simulate(cluster, sends, routing="nonminimal").time == pytest.approx(0.020, rel=0.01)


def test_traffic_too_large_for_detours_says_so():
    result = rs.collective(rs.zcube(48), "all_to_all", "1GiB", routing="nonminimal")
    assert any("too large to plan detours" in note for note in result.notes)
