from unittest import mock

import polars as pl
import pytest
import railsim as rs
from railsim.reliability.spares import replacement_slowdown

ONLY = rs.rail_only("dgx-h100", gpus=1024).ideal()
SMALL = rs.rail_only("dgx-h100", gpus=72)
MODEL = rs.Model(layers=8, hidden=4096, heads=32, seq_len=2048, vocab=32_000)
PLAN = rs.Plan(tp=8, pp=2, dp=4, global_batch=64)


def slowdown(healthy, damaged, op="all_to_all", algorithm="direct"):
    times = [rs.collective(one, op, "8GiB", algorithm=algorithm).time for one in (healthy, damaged)]
    return times[1] / times[0]


@pytest.mark.parametrize("build", [rs.rail_only, rs.rail_optimized, rs.fat_tree])
@pytest.mark.parametrize("way", [("all_to_all", "direct"), ("all_reduce", "ring")])
def test_the_other_nics_share_what_one_cannot_carry(build, way):
    healthy = build("dgx-h100", gpus=1024).ideal()
    for damaged, expected in [
        (healthy.fail(nics=[3]), 8 / 7),
        (healthy.fail(rails=[3]), 8 / 7),
        (healthy.degrade(nics={3: 0.5}), 8 / 7.5),
        (healthy.fail(nics=[3], recover=False), 2),
        (healthy.degrade(nics={3: 0.5}, recover=False), 2),
    ]:
        assert slowdown(healthy, damaged, *way) == pytest.approx(expected, rel=1e-3), damaged


def test_a_ring_rebalances_around_a_failed_gpu():
    assert slowdown(ONLY, ONLY.fail(gpus=[3]), "all_reduce", "ring") == pytest.approx(
        8 / 7, rel=1e-3
    )


def test_the_other_spines_share_what_one_cannot_carry():
    tree = rs.fat_tree("dgx-h100", gpus=2048).ideal()
    lost = slowdown(tree, tree.fail(switches=["spine64"]))
    assert lost == pytest.approx((2048 - 32) / 31 / ((2048 - 8) / 32))


def test_two_planes_survive_a_leaf_at_half_a_nic():
    planes = rs.rail_only("dgx-h100", gpus=256, planes=2, relay="none").ideal()
    assert slowdown(planes, planes.fail(switches=[0]), "all_gather", "ring") == pytest.approx(2)


def test_a_gpu_that_loses_its_domain_is_reached_through_another():
    cluster = rs.rail_only("dgx-h100", gpus=24).ideal()
    [link] = cluster.links.filter(src="gpu0", kind="domain")["link"]
    result = rs.collective(cluster.fail(links=[link]), "send_recv", 50e9, ranks=[0, 1])
    assert result.time == pytest.approx(1)


def test_ranks_that_are_cut_off_are_named_with_the_fault():
    tree = rs.fat_tree("dgx-h100", gpus=128).fail(switches=[0])
    with pytest.raises(rs.InputError, match=r"no route from GPU \d+ to GPU \d+.*switches 0 failed"):
        rs.collective(tree, "all_reduce", "1GiB")
    with pytest.raises(rs.InputError, match=r"GPU 5, which is lost \(gpus 5 failed\)"):
        rs.collective(ONLY.fail(gpus=[5]), "all_reduce", "1GiB", ranks=range(8))


@pytest.mark.parametrize(
    ("method", "parts", "message"),
    [
        ("fail", {"nics": [72]}, "out of range"),
        ("fail", {"rails": [8]}, "from 0 to 7"),
        ("fail", {"switches": ["spine9"]}, "unknown"),
        ("fail", {"gpus": 3}, "not a list"),
        ("fail", {"domains": range(9)}, "no GPU is left"),
        ("degrade", {"nics": {3: 1.5}}, "up to 1"),
        ("degrade", {"nics": [3]}, "gives no speeds"),
    ],
)
def test_an_unknown_part_or_a_fault_that_leaves_nothing_is_refused(method, parts, message):
    with pytest.raises(rs.InputError, match=message):
        getattr(SMALL, method)(**parts)


def test_failed_parts_were_still_paid_for():
    assert rs.cost(ONLY.fail(switches=[0], domains=[1])).dollars == rs.cost(ONLY).dollars


def test_a_slow_gpu_slows_the_step_and_not_a_collective():
    slow = SMALL.degrade(gpus={0: 0.5})
    assert rs.train_step(slow, MODEL, PLAN).time > 1.3 * rs.train_step(SMALL, MODEL, PLAN).time
    assert slowdown(SMALL, slow) == 1


@pytest.mark.parametrize("share", [0, 0.25, 0.9])
@pytest.mark.parametrize("algorithm", ["direct", "two_phase"])
def test_a_fault_midway_slows_only_what_is_left(share, algorithm):
    healthy, damaged = (
        rs.collective(one, "all_to_all", "8GiB", algorithm=algorithm)
        for one in (ONLY, ONLY.fail(nics=[0]))
    )
    struck = rs.strike(healthy, ONLY.fail(nics=[0]), at=share * healthy.time, detection="1s")
    left = (1 - share) * healthy.time
    expected = damaged.time if share == 0 else healthy.time + left / 7
    assert struck.time - 1 == pytest.approx(expected, rel=1e-3)


def test_a_collective_that_loses_a_rank_starts_again():
    healthy, damaged = rs.collective(ONLY, "all_reduce", "1GiB"), ONLY.fail(gpus=[0])
    struck = rs.strike(healthy, damaged, at="1ms")
    assert struck.restarted
    assert struck.time == pytest.approx(1e-3 + rs.collective(damaged, "all_reduce", "1GiB").time)
    assert rs.strike(healthy, damaged, at="1h").time == healthy.time
    with pytest.raises(rs.InputError, match="another cluster"):
        rs.strike(healthy, SMALL, at=0)


@pytest.mark.parametrize(
    ("policy", "spares"), [("spare_domain", range(64, 72)), ("same_rail", [67]), ("any_gpu", [64])]
)
def test_each_policy_takes_its_own_spare(policy, spares):
    step = rs.replace_failed(SMALL.fail(gpus=[3]), MODEL, PLAN, policy=policy)
    assert sorted(step.gpus[step.gpus >= 64]) == list(spares)
    with pytest.raises(rs.InputError, match="GPU 3 has failed"):
        rs.replace_failed(SMALL.fail(gpus=[3], domains=[8]), MODEL, PLAN, policy=policy)


def test_a_lone_spare_costs_more_than_a_dropped_replica_and_a_spare_domain_nothing():
    step = rs.train_step(SMALL, MODEL, PLAN)
    policies = ("drop_replica", "any_gpu", "same_rail")
    cost = {policy: replacement_slowdown(SMALL, step, policy) for policy in policies}
    assert cost["drop_replica"] == pytest.approx(4 / 3, rel=0.02)
    assert min(cost["any_gpu"], cost["same_rail"]) > cost["drop_replica"]
    moved = rs.replace_failed(SMALL.fail(gpus=[3]), MODEL, PLAN)
    assert moved.time == pytest.approx(rs.train_step(SMALL, MODEL, PLAN).time)


def test_a_leaf_strands_gpus_on_a_fat_tree_and_none_on_rails():
    clusters = [build("dgx-h100", gpus=1024).ideal() for build in (rs.rail_only, rs.fat_tree)]
    radii = pl.concat(rs.blast_radius(cluster, MODEL, PLAN) for cluster in clusters)
    leaves = radii.filter(part="leaf switch")
    assert leaves.select("count", "gpus_lost").rows() == [(32, 0), (32, 32)]
    assert leaves["all_to_all"][0] == pytest.approx(8 / 7, rel=0.01)
    assert leaves["step"][0] > 1


def test_more_random_faults_slow_a_collective_more():
    cluster = rs.rail_only("dgx-h100", gpus=64, radix=4).ideal()
    cables = cluster.links.filter(pl.col("kind") != "domain", pl.col("src") < pl.col("dst"))["link"]
    order = cables.shuffle(seed=0).to_list()
    few, many = (cluster.fail(links=order[: len(order) // share]) for share in (50, 10))
    times = [rs.collective(one, "all_to_all", "1GiB").time for one in (cluster, few, many)]
    assert times[0] < times[1] < times[2]


@pytest.mark.parametrize("relay", ["nccl", "none"])
def test_rings_need_no_rail_that_is_whole_in_every_domain(relay):
    healthy = rs.rail_only("dgx-h100", gpus=128, relay=relay).ideal()
    damaged = healthy.fail(gpus=[17 * rail for rail in range(8)])
    assert slowdown(healthy, damaged, "all_reduce", "ring") == pytest.approx(8 / 7, rel=1e-3)
    rs.collective(damaged, "all_reduce", "1GiB").schedule.verify()


@pytest.mark.parametrize("build", [rs.rail_only, rs.rail_optimized, rs.fat_tree])
@pytest.mark.parametrize("recover", [True, False])
def test_one_fault_leaves_few_kinds_of_flow_in_large_domains(build, recover):
    healthy = build("dgx-gh200", gpus=1024).ideal()
    [inside] = healthy.links.filter(src="gpu5", kind="domain")["link"]
    for fault in ({"nics": [5]}, {"gpus": [5]}, {"links": [inside]}):
        damaged = healthy.fail(**fault, recover=recover)
        result = rs.collective(damaged, "all_to_all", "1GiB", algorithm="direct")
        assert len(result.run.playback.lowered.size) < 1000


def test_a_fallback_rail_is_not_folded_with_a_rank():
    domain = rs.domain("mi300x", size=3)
    cluster = rs.rail_optimized(domain, gpus=12, radix=10, oversubscription=3).ideal()
    damaged = cluster.fail(domains=[2], recover=False)
    with mock.patch("railsim.engine.router_options.MAX_LISTED", 0):
        result = rs.collective(damaged, "all_to_all", 6e9, ranks=[1, 3, 4, 5, 9, 10])
    assert result.time == pytest.approx(5e9 / 50e9)


def test_a_nic_that_dies_midway_fails_the_call_and_one_port_of_two_does_not():
    cluster = rs.rail_only("dgx-h100", gpus=64, planes=2)
    result = rs.collective(cluster, "all_to_all", "1GiB")
    no_nic, one_port = cluster.fail(nics=[3]), cluster.fail(links=[0])
    failed, rode_out = (rs.strike(result, one, at="5ms") for one in (no_nic, one_port))
    assert failed.restarted and not rode_out.restarted and "failover" in rode_out.notes[0]
    assert failed.time == pytest.approx(5e-3 + rs.collective(no_nic, "all_to_all", "1GiB").time)
    elsewhere = rs.collective(cluster, "all_to_all", "1GiB", ranks=range(8, 64))
    assert rs.strike(elsewhere, no_nic, at="5ms").time == pytest.approx(elsewhere.time, rel=1e-3)


def test_messages_that_were_posted_before_a_fault_are_not_posted_again():
    cluster = rs.fat_tree("dgx-h100", gpus=1024)
    result = rs.collective(cluster, "all_to_all", "64KiB")
    struck = rs.strike(result, cluster.degrade(nics={3: 0.9}), at=result.time / 2)
    assert result.bottleneck == "messages" and struck.time == pytest.approx(result.time, rel=0.01)


def test_optical_switches_put_a_spare_of_the_rack_on_the_lost_gpus_rail():
    racks, plan = rs.rail_only("gb200-nvl72", gpus=144), rs.Plan(tp=8, dp=16, global_batch=128)
    healthy = rs.train_step(racks, MODEL, plan)
    optical, unswitched = (
        rs.replace_failed(racks.fail(gpus=[3]), MODEL, plan, policy=policy)
        for policy in ("optical", "any_gpu")
    )
    assert optical.time == pytest.approx(healthy.time, rel=1e-3) and unswitched.time > optical.time
    (note,) = (note for note in optical.notes if "GPU 64 on the rail of GPU 3" in note)
    assert f"${2 * 144 * 520:,}" in note  # Two ports for each NIC's cable.
    with pytest.raises(rs.InputError, match="no idle GPU in its domain"):
        rs.replace_failed(racks.fail(gpus=range(9)), MODEL, plan, policy="optical")
    waiting = {
        policy: rs.goodput(racks, MODEL, plan, policy=policy, spares=0, trials=20)["waiting"].mean()
        for policy in ("optical", "spare_domain")
    }
    assert waiting["optical"] < waiting["spare_domain"] / 2
