"""Cases in which only the network may make a difference."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import railsim as rs
from answers import part

H = "dgx-h100"


@pytest.mark.parametrize("method", ["simulate", "analytic"])
def test_a_step_pays_what_its_collectives_cost(method):
    model, plan = rs.model("llama3-8b"), rs.Plan(dp=512, global_batch=512, overlap=())
    paid = []
    for options in ({"sharp": True}, {}):
        for domain in (H, rs.domain(H, switch_reduces=False)):
            cluster = rs.rail_optimized(domain, gpus=512, **options)
            paid.append(part(rs.train_step(cluster, model, plan, method=method), "dp"))
            alone = rs.collective(cluster, "all_reduce", 4 * model.parameters).time
            assert paid[-1] == pytest.approx(alone, rel=1e-3)
    assert paid[0] < paid[1] < paid[3]


@pytest.mark.parametrize("method", ["simulate", "analytic"])
def test_with_pxn_a_thin_spine_costs_nothing_where_each_rail_fits_a_leaf(method):
    def time(build, **options):
        cluster = build(H, gpus=128, oversubscription=3, **options)
        return rs.train_step(cluster, model, plan, method=method).time

    model, plan = rs.model("deepseek-v3", layers=8), rs.Plan(dp=128, ep=64, global_batch=512)
    assert time(rs.rail_optimized) == pytest.approx(time(rs.rail_only), rel=1e-4)
    assert time(rs.rail_optimized, pxn=False) > 1.25 * time(rs.rail_only)


def test_pxn_is_off_on_an_ideal_cluster_and_borrows_no_gpu(tmp_path):
    def climbing(cluster, **options):
        links = rs.collective(cluster, "all_to_all", "1GiB", algorithm="direct", **options).links
        return links.filter(kind="spine")["bytes"].sum()

    cluster, off = (rs.rail_optimized(H, gpus=256, pxn=pxn) for pxn in (True, False))
    assert climbing(cluster) == 0 < climbing(cluster.ideal()) == pytest.approx(climbing(off))
    assert climbing(cluster, ranks=[0, 9]) > 0
    assert climbing(rs.read_cluster(off.to_toml(tmp_path / "off.toml"))) == climbing(off)


def test_overlapping_the_pipelines_sends_does_not_starve_them():
    cluster = rs.rail_only("h800", gpus=2048)
    plan = rs.Plan(pp=16, dp=128, ep=64, global_batch=15_360, precision="fp8")
    without, allowed = (
        rs.train_step(cluster, "deepseek-v3", replace(plan, overlap=overlap)).time
        for overlap in ("dp ep", "dp ep pp")
    )
    assert allowed <= 1.02 * without


def test_a_detour_is_no_faster_than_the_route_that_it_replaces():
    cluster = rs.rail_only(H, gpus=64, relay="domain")
    healthy, struck = (
        rs.collective(c, "send_recv", "1GiB") for c in (cluster, cluster.fail(rails=[0]))
    )
    assert struck.time == pytest.approx(healthy.time, rel=1e-3) and struck.time >= healthy.time
    assert rs.strike(healthy, cluster.fail(rails=[0]), at="1ms").time >= healthy.time


def test_recovery_gives_up_on_a_link_that_is_too_slow():
    mesh = rs.rail_only("mi300x", gpus=8)
    link = mesh.links.filter(kind="domain")["link"][0]
    slow, stubborn, dead = (
        rs.collective(cluster, "all_to_all", "1GiB")
        for cluster in (
            mesh.degrade(links={link: 0.01}),
            mesh.degrade(links={link: 0.01}, recover=False),
            mesh.fail(links=[link]),
        )
    )
    assert slow.time == dead.time < stubborn.time / 50
    assert "slow links out of use" in slow.notes[0]
    assert slow.links["bandwidth"][link] > 0 == slow.links["bytes"][link]


@pytest.mark.parametrize("algorithm", ["ring", "hierarchical"])
def test_rings_visit_servers_in_the_order_of_their_ranks(algorithm):
    servers = np.random.default_rng(0).permutation(128)
    cluster = rs.fat_tree(H, gpus=1024, oversubscription=3)
    in_order, shuffled = (
        rs.collective(cluster, "all_gather", "8GiB", ranks=ranks, algorithm=algorithm)
        for ranks in (None, (8 * servers[:, None] + np.arange(8)).ravel())
    )
    assert shuffled.time > 1.5 * in_order.time and shuffled.bottleneck == "spine"
    src, dst, _ = shuffled.schedule.traffic[0].pattern.pairs()
    assert {*((dst // 8 - src // 8) % 128)} <= {0, 1}


def test_a_relay_through_others_gpus_is_noted_or_forbidden():
    ranks = [0, 1, 2, 3, 76, 77, 78, 79]
    racks, strict = (
        rs.rail_only("gb200-nvl72", gpus=144, relay=rule) for rule in ("domain", "job")
    )
    result = rs.collective(racks, "all_reduce", "1GiB", ranks=ranks)
    assert "relays through 8 GPUs" in result.notes[0] and result.notes[0] in repr(result)
    assert len(rs.collective(racks, "all_reduce", "1GiB").notes) == len(result.notes) - 1
    with pytest.raises(rs.InputError, match="relay='job'"):
        rs.collective(strict, "all_reduce", "1GiB", ranks=ranks)


def test_two_steps_slow_each_other_only_on_a_thin_spine():
    def slowdown(oversubscription):
        cluster = rs.fat_tree(H, gpus=128, radix=32, oversubscription=oversubscription)
        # Each job has every other server, so that they share every leaf.
        halves = np.arange(128).reshape(8, 2, 8).swapaxes(0, 1)
        steps = [rs.train_step(cluster, "moe-52b", plan, gpus=gpus) for gpus in halves]
        ends = rs.simulate(cluster, [step.workload for step in steps]).ops
        return ends.group_by("workload").agg(pl.col("finish").max())["finish"].min() / steps[0].time

    plan = rs.Plan(dp=64, ep=64, global_batch=256, microbatch=4)
    assert slowdown(1) == pytest.approx(1) and slowdown(3) > 1.05


def test_every_result_has_notes():
    cluster, plan = rs.rail_only("h800", gpus=16), rs.Plan(dp=16, global_batch=16)
    result, step = rs.collective(cluster, "all_reduce", 1e6), rs.train_step(cluster, "gpt-1t", plan)
    found = [cluster, result, step, rs.simulate(cluster, step.workload)]
    found += [rs.strike(result, cluster.fail(nics=[0]), at=0)]
    found += [rs.synthesize(cluster, "broadcast", 1e6, method="greedy", chunks=1)]
    assert all("No measurement backs h800" in one.notes[1 if one is step else 0] for one in found)
    assert "does not fit" in step.notes[0]
    assert rs.cost(cluster).notes == ()
    assert "assumed" in rs.cost(rs.rail_only("dgx-a100", gpus=16)).notes[0]
    table = rs.compare([cluster, rs.rail_only(H, gpus=16), rs.rail_only(H, gpus=16, relay="none")])
    backed, none, cut = table["notes"]
    assert "h800" in backed and none is None and "no route" in cut


def broken_mesh(build, relay):
    mesh = build("mi300x", gpus=8, relay=relay)
    return mesh.fail(links=mesh.links.filter(src="gpu0", dst="gpu1")["link"])


@pytest.mark.parametrize(
    ("relay", "ranks", "senders"),
    [("domain", [0, 1], range(8)), ("job", [0, 1, 5], [0, 1, 5]), ("nccl", [0, 1, 5], [0, 1, 5])],
)
def test_a_detour_in_a_mesh_passes_the_gpus_that_the_rule_allows(relay, ranks, senders):
    result = rs.collective(broken_mesh(rs.rail_only, relay), "all_reduce", "1GB", ranks=ranks)
    assert {*result.links.filter(result.links["bytes"] > 0)["src"]} == {f"gpu{n}" for n in senders}


@pytest.mark.parametrize("relay", ["job", "nccl", "none"])
def test_two_gpus_with_no_link_and_no_relay_use_the_network_if_it_joins_them(relay):
    call = {"op": "all_reduce", "size": "1GB", "ranks": [0, 1]}
    links = rs.collective(broken_mesh(rs.fat_tree, relay), **call).links
    assert {*links.filter(links["bytes"] > 0)["kind"]} == {"nic"}
    with pytest.raises(rs.InputError, match=f"no route from GPU . to GPU .*relay='{relay}'"):
        rs.collective(broken_mesh(rs.rail_only, relay), **call)
