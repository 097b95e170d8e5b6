"""By default only NCCL relays. Where that leaves no route, a framework does, and pays for it."""

import pytest
import railsim as rs

RACKS, SERVERS = rs.rail_only("gb200-nvl72", gpus=1152), rs.rail_only("dgx-h100", gpus=1024)


def needs_a_framework(result):
    return any("framework" in note for note in result.notes)


def sent_in_a_job(cluster, src, dst, gpus):
    workload = rs.Workload()
    workload.compute(range(gpus), 0)
    workload.send(src, dst, "1GiB")
    return rs.simulate(cluster, workload)


@pytest.mark.parametrize(
    "build",
    [
        lambda **rule: rs.rail_only("dgx-h100", gpus=16, **rule),
        lambda **rule: rs.torus(4, bandwidth="50GB/s", domain="dgx-h100", **rule),
        lambda **rule: rs.mixed([rs.fat_tree(d, gpus=8, **rule) for d in ("dgx-h100", "mi300x")]),
    ],
)
@pytest.mark.parametrize(
    ("rule", "built", "ideal"),
    [({}, "nccl", "domain"), ({"relay": "nccl"}, "nccl", "nccl"), ({"relay": "job"}, "job", "job")],
)
def test_an_ideal_cluster_takes_the_papers_rule_unless_one_was_chosen(
    build, rule, built, ideal, tmp_path
):
    cluster = build(**rule)
    stored, stored_ideal = (
        rs.read_cluster(one.to_toml(tmp_path / "saved.toml")) for one in (cluster, cluster.ideal())
    )
    assert cluster.relay == stored.relay == built
    assert cluster.ideal().relay == stored.ideal().relay == stored_ideal.relay == ideal


def test_an_all_to_all_on_racks_without_a_spine_takes_two_phases_and_says_what_they_need():
    result = rs.collective(RACKS, "all_to_all", "8GiB")
    spined = rs.collective(rs.rail_optimized("gb200-nvl72", gpus=1152), "all_to_all", "8GiB")
    assert (result.algorithm, spined.algorithm) == ("two_phase", "direct")
    assert 1.05 < result.time / spined.time < 1.08
    assert needs_a_framework(result) and not needs_a_framework(spined)
    assert rs.collective(RACKS, "all_to_all", "8GiB", algorithm="two_phase").time == result.time


def test_a_rack_that_lacks_a_gpu_still_pays_for_both_phases():
    whole, short = (rs.collective(c, "all_to_all", "8GiB") for c in (RACKS, RACKS.fail(gpus=[3])))
    assert short.time == pytest.approx(whole.time, rel=0.02) and needs_a_framework(short)


def test_a_step_with_experts_across_racks_takes_two_phases_in_both_methods():
    plan = rs.Plan(dp=256, ep=256, global_batch=512, zero=1, cuda_graphs="partial")
    spined = rs.rail_optimized("gb200-nvl72", gpus=1152)

    def exchanging(cluster, method):
        step = rs.train_step(cluster, "deepseek-v3", plan, method=method)
        return step.time_breakdown.filter(part="ep")["time"].item()

    played, closed = (
        exchanging(RACKS, m) / exchanging(spined, m) for m in ("simulate", "analytic")
    )
    assert played == pytest.approx(closed, rel=0.01) and 1.05 < played < 1.15


@pytest.mark.parametrize(
    ("call", "cure"),
    [
        ({"algorithm": "direct"}, "leave the algorithm on 'auto'"),
        ({"ranks": [0, 1, 74, 75]}, "GPUs on the same rails"),
    ],
)
def test_with_no_route_at_all_the_error_says_what_would_work(call, cure):
    with pytest.raises(rs.InputError, match=f"no route.*{cure}"):
        rs.collective(RACKS, "all_to_all", "1GiB", **call)


def test_a_send_takes_pxn_through_a_rank_of_its_job():
    across, along = (sent_in_a_job(SERVERS, 0, dst, gpus=16) for dst in (9, 8))
    assert across.time == pytest.approx(along.time, rel=1e-3) and not across.notes
    assert across.links.filter(src="gpu1", kind="nic")["bytes"].item() == 2**30
    with pytest.raises(rs.InputError, match="no route"):
        sent_in_a_job(SERVERS, 0, 9, gpus=1)


def test_a_send_past_its_host_is_forwarded_in_a_call_of_its_own():
    far, near, inside = (sent_in_a_job(RACKS, 0, dst, gpus=144) for dst in (81, 73, 9))
    assert far.time == pytest.approx(near.time + inside.time, rel=1e-3)
    assert needs_a_framework(far) and not needs_a_framework(near)


@pytest.mark.parametrize(("domain", "gpus"), [("dgx-h100", 1024), ("gb200-nvl72", 1152)])
def test_a_dead_nic_costs_more_without_a_spine(domain, gpus):
    only, spined = (
        rs.collective(build(domain, gpus=gpus).fail(nics=[3]), "all_to_all", "1GiB")
        for build in (rs.rail_only, rs.rail_optimized)
    )
    assert only.time > 1.05 * spined.time
    assert needs_a_framework(only) and not needs_a_framework(spined)


def test_a_ring_needs_no_framework_to_enter_a_host_on_another_rail():
    assert not needs_a_framework(rs.collective(SERVERS.fail(nics=[3]), "all_gather", "1GiB"))


@pytest.mark.parametrize("ports", [{"planes": 2}, {"leaves_per_nic": 2}])
def test_a_nic_that_lost_one_port_of_two_is_no_worse_than_a_dead_one(ports):
    cluster = rs.rail_only("dgx-h100", gpus=1024, **ports)
    port = cluster.links.filter(src="gpu3", kind="nic")["link"][0]
    halved, kept, dead = (
        rs.collective(cluster.fail(**faults), "all_to_all", "1GiB").time
        for faults in ({"links": [port]}, {"links": [port], "recover": False}, {"nics": [3]})
    )
    assert halved == pytest.approx(dead) and kept > 1.5 * dead


def test_spanning_trees_among_ranks_with_no_hop_between_them_are_refused():
    with pytest.raises(rs.InputError, match="No spanning tree"):
        rs.collective(SERVERS, "broadcast", "1GiB", ranks=[0, 9], algorithm="spanning_trees")


def test_a_comparison_lets_a_spine_take_two_phases_too_where_messages_set_the_time():
    only, full = (build("dgx-gh200", gpus=4096) for build in (rs.rail_only, rs.rail_optimized))
    table, direct = rs.compare([only, full], size="1MiB"), rs.collective(full, "all_to_all", "1MiB")
    assert direct.bottleneck == "messages" and direct.time > 10 * table["all_to_all"][1]
    assert table["all_to_all"][0] == pytest.approx(table["all_to_all"][1], rel=0.05)
    assert "two_phase" in table["notes"][1]
