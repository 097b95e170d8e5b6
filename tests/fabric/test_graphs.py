"""Clusters from tables of links, and the flat networks."""

import sys

import numpy as np
import polars as pl
import pytest
import railsim as rs
from railsim.papers.synthesis_graphs import random_graph

GB = 1e9
PAIR = rs.domain("dgx-h100", size=2)


def cables(*rows):
    return pl.DataFrame(
        [(*row, "400Gb/s") for row in rows], ["src", "dst", "bandwidth"], orient="row"
    )


STAR = cables(*((f"gpu{gpu}", "leaf") for gpu in range(4)))


def test_a_table_gives_domains_overheads_and_prices():
    cluster = rs.from_links(STAR, domain=PAIR, both_ways=True)
    built = rs.fat_tree(PAIR, gpus=4, radix=4)
    assert rs.collective(cluster, "all_reduce", "1MB").time == pytest.approx(
        rs.collective(built, "all_reduce", "1MB").time
    )
    assert rs.cost(cluster).dollars == rs.cost(built).dollars > 0


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (STAR, {"both_ways": False}, "Row 0: the link from gpu0 to leaf has none back"),
        (STAR[[0, 1, 3]], {}, "gpu2 has no link"),
        (cables(*((f"gpu{g}", f"leaf{g // 2}") for g in range(4))), {}, "from gpu0 to gpu2"),
        (STAR.drop("dst"), {}, "no column 'dst'"),
        (STAR.clear(), {}, "has no link"),
        (STAR.with_columns(bandwidth=pl.lit("fast")), {}, "Row 0"),
        (STAR, {"radix": 2}, "too few ports .* Use 4"),
    ],
)
def test_a_wrong_table_says_what_would_work(table, options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.from_links(table, domain=PAIR, **{"both_ways": True} | options)


def test_a_header_may_hold_a_unit_and_a_column_that_is_passed_over_is_named():
    table = STAR.with_columns(pl.lit(2).alias("Delay (us)"), colour=pl.lit("red"))
    cluster = rs.from_links(table, domain=PAIR, both_ways=True)
    assert cluster.links.filter(kind="nic")["latency"].unique().to_list() == [2e-6]
    assert any("'colour'" in note for note in cluster.notes)


def test_radixes_may_be_any_list_of_counts():
    leaves = ((f"gpu{gpu}", f"leaf{gpu // 2}") for gpu in range(4))
    tree = cables(*leaves, ("leaf0", "spine"), ("leaf1", "spine"))
    as_array, as_list = (
        rs.from_links(tree, domain=PAIR, both_ways=True, radix=radix)
        for radix in (np.array([8, 16]), [8, 16])
    )
    assert rs.cost(as_array).dollars == rs.cost(as_list).dollars
    with pytest.raises(rs.InputError, match="radix"):
        rs.from_links(STAR, domain=PAIR, both_ways=True, radix=0)


def test_a_torus_is_billed_for_its_cables():
    assert rs.cost(rs.torus((4, 4, 4), bandwidth="400Gb/s")).n_transceivers == 2 * 3 * 64


@pytest.mark.parametrize("op", ["all_reduce", "all_gather", "reduce_scatter", "broadcast"])
@pytest.mark.parametrize("shape", [16, (2, 8), (4, 8), (4, 4, 4)])
def test_auto_fills_the_links_of_a_torus(shape, op):
    result = rs.collective(rs.torus(shape, bandwidth="50GB/s").ideal(), op, GB)
    assert result.algorithm == "spanning_trees"
    assert result.lower_bound <= result.time * (1 + 1e-9) <= 1.1 * result.lower_bound


def test_an_all_reduce_on_4096_gpus_of_a_torus_is_near_its_bound():
    result = rs.collective(rs.torus((16, 16, 16), bandwidth="50GB/s").ideal(), "all_reduce", GB)
    assert result.lower_bound == pytest.approx(2 * 4095 / 4096 * GB / (6 * 50 * GB))
    assert result.time < 1.15 * result.lower_bound


@pytest.mark.parametrize("op", ["all_gather", "reduce_scatter"])
def test_shards_that_share_trees_still_arrive(op, monkeypatch):
    module = sys.modules["railsim.collectives.algorithms.packing"]
    monkeypatch.setattr(module, "_MIN_TREES", 5)
    monkeypatch.setattr(module, "_MAX_TREES", 5)
    result = rs.collective(rs.torus((3, 4), bandwidth=GB), op, GB, algorithm="spanning_trees")
    assert not result.schedule.forbids_repeats
    result.schedule.verify()


@pytest.mark.parametrize(
    "cluster", [rs.torus((4, 8), bandwidth="50GB/s"), rs.dragonfly(4, 2, 4, global_links=2)]
)
def test_auto_keeps_up_with_synthesis(cluster):
    found = rs.synthesize(cluster, "all_reduce", GB, method="greedy", chunks=8)
    assert rs.collective(cluster, "all_reduce", GB).time < 1.15 * found.time


def test_groups_that_are_cabled_differently_get_their_own_trees():
    torus = rs.torus((4, 8), bandwidth="50GB/s").ideal()
    row, square = [0, 1, 2, 3, 4, 5, 6, 7], [16, 17, 18, 19, 24, 25, 26, 27]
    workload = rs.Workload()
    workload.collective("all_reduce", GB, ranks=[row, square])
    assert len(rs.simulate(torus, workload).schedules) == 2


@pytest.mark.parametrize(
    "cluster",
    [
        rs.torus((2, 4), bandwidth="25GB/s", domain="dgx-h100"),
        rs.torus((4, 4, 4), bandwidth="50GB/s"),
        rs.dragonfly(4, 2, 8),
        rs.zcube(8),
        rs.rail_optimized("dgx-h100", gpus=64, rails=4, leaves_per_nic=2, radix=16),
    ],
    ids=lambda cluster: cluster.name,
)
def test_any_network_draws_fails_and_trains(cluster):
    assert cluster.chart().to_dict()["layer"]
    plan = rs.Plan(tp=2, pp=2, dp=16, global_batch=64, zero=1)
    healthy = rs.train_step(cluster, "llama3-8b", plan).time
    assert healthy <= rs.train_step(cluster.fail(links=[0]), "llama3-8b", plan).time * (1 + 1e-9)
    assert rs.blast_radius(cluster, "llama3-8b", plan).height
    assert 0 < rs.compare([cluster], "llama3-8b", global_batch=64)["goodput"][0] < 1


@pytest.mark.parametrize("seed", range(4))
def test_an_all_reduce_on_an_uneven_graph_of_one_way_links_is_near_its_bound(seed):
    result = rs.synthesize(random_graph(8, 10, seed), "all_reduce", GB, time_limit=1)
    assert result.time < 1.05 * result.lower_bound
