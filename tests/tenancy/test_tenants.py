"""Queues, contention and results of a shared cluster."""

from typing import get_args

import numpy as np
import polars as pl
import pytest
import railsim as rs
from railsim._base.choices import DeepEpVersion, JobKind
from railsim.tenancy.kinds import DISPATCH_OF_DEEPEP, MODELS_OF_KIND

LONE = rs.domain("dgx-h100", size=1)


def job(gpus, duration=100, arrival=0, **more):
    return {"arrival": arrival, "gpus": gpus, "duration": duration, **more}


def exchange(ranks, size="1GB", compute=None):
    workload = rs.Workload()
    before = None if compute is None else workload.compute(range(ranks), compute)
    workload.collective("all_to_all", size, ranks=range(ranks), after=before)
    return workload


def test_every_kind_has_models_and_every_version_of_deepep_a_dispatch():
    assert tuple(MODELS_OF_KIND) == get_args(JobKind)
    assert tuple(DISPATCH_OF_DEEPEP) == get_args(DeepEpVersion)


def test_two_jobs_that_each_fill_the_cluster_run_one_after_the_other():
    tenancy = rs.tenants(rs.rail_optimized("dgx-h100", gpus=32), [job(32), job(32, 50)])
    assert tenancy.jobs.select("start", "finish", "wait").rows() == [(0, 100, 0), (100, 150, 100)]
    assert (tenancy.time, tenancy.utilization, tenancy.efficiency) == (150, 1, 1)


@pytest.fixture
def thin():
    """Three leaves, each with six GPUs and two uplinks."""
    return rs.fat_tree(LONE, gpus=18, radix=8, oversubscription=3).ideal()


def test_two_all_to_alls_that_share_a_thin_spine_slow_each_other_by_arithmetic(thin):
    """Each job has three GPUs on the middle leaf and six on another: 18 flows up from each.

    A NIC carries 8 flows and each of two uplinks 9, or 18 once both jobs send.
    """
    jobs = [job(9, workload=exchange(9)), job(9, 1000, workload=exchange(9))]
    short, long = rs.tenants(thin, jobs, placement="first_fit", reference=LONE).jobs.to_dicts()
    assert short["slowdown"] == pytest.approx(18 / 8)
    assert long["finish"] == pytest.approx(short["finish"] + 900 * 9 / 8)


def test_jobs_that_also_compute_slow_each_other_less(thin):
    jobs = [job(9, workload=exchange(9, compute="18ms"))] * 2
    alone, together = (
        rs.tenants(thin, some, placement="first_fit", reference=LONE).jobs["slowdown"].min()
        for some in (jobs[:1], jobs)
    )
    sending = 8 / 9 / 50
    assert alone == pytest.approx((0.018 + sending * 9 / 8) / (0.018 + sending))
    assert 1.05 * alone < together < 0.95 * (0.018 + sending * 18 / 8) / (0.018 + sending)


def test_timing_now_and_then_is_within_two_percent_of_timing_at_every_event():
    cluster = rs.fat_tree("dgx-h100", gpus=1024, radix=32, oversubscription=3)
    ratios = []
    # One job that ends a little later can move all that follow, so one draw says little.
    for seed in range(3):
        jobs = rs.job_mix(gpus=1024, days=0.2, load=0.6, smallest=16, largest=32, seed=seed)
        usual, every = (rs.tenants(cluster, jobs, retime=share) for share in (0.05, 0))
        assert usual._history.timings < every._history.timings
        slowdowns = usual.jobs["slowdown"].mean() / every.jobs["slowdown"].mean()
        ratios.append([usual.efficiency / every.efficiency, slowdowns])
    assert np.mean(ratios, axis=0) == pytest.approx([1, 1], rel=0.02)
    assert np.ravel(ratios) == pytest.approx(np.ones(6), rel=0.03)


def test_work_per_dollar_falls_with_the_speed_of_the_nics_and_names_its_gpu():
    jobs = rs.job_mix(gpus=256, days=0.1, smallest=16, largest=64)
    fast, slow, slower = (
        rs.tenants(rs.rail_optimized(rs.domain("dgx-h100", nic_bandwidth=nics), gpus=256), jobs)
        for nics in ("400Gb/s", "100Gb/s", "25Gb/s")
    )
    assert slower.work_per_dollar < slow.work_per_dollar < 0.8 * fast.work_per_dollar
    assert slow.work_unit == "H100 hours" and "H100 hours" in repr(slow)


def test_on_faster_gpus_than_the_references_even_a_job_of_one_gpu_ends_sooner():
    tenancy = rs.tenants(rs.fat_tree("dgx-b200", gpus=16), [job(1), job(8)], reference="dgx-h100")
    assert tenancy.jobs["slowdown"].max() < 0.7 and tenancy.work_unit == "H100 hours"
    assert tenancy.timeline["slowed"].min() >= -1e-9


@pytest.mark.parametrize(
    "healthy", [rs.torus((4, 4), bandwidth="50GB/s"), rs.fat_tree("mi300x", gpus=8)]
)
def test_a_lone_tenant_drains_a_slow_link_as_simulate_does(healthy):
    link = healthy.links.filter(src="gpu0", dst="gpu1")["link"][0]
    damaged, workload = healthy.degrade(links={link: 0.01}), exchange(healthy.n_gpus)
    slowdown = rs.tenants(damaged, [job(None, workload=workload)], reference=healthy).jobs[
        "slowdown"
    ][0]
    expected = rs.simulate(damaged, workload).time / rs.simulate(healthy, workload).time
    assert 1 < slowdown == pytest.approx(expected) and slowdown < 1.5


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (rs.fat_tree("dgx-h100", gpus=8), "has only 8 GPUs"),
        ("dgx-h10", "dgx-h100"),
        (3, "reference must be a Cluster, not 3"),
    ],
)
def test_a_reference_that_cannot_serve_is_named(reference, message):
    with pytest.raises(rs.InputError, match=message):
        rs.tenants(rs.fat_tree("dgx-h100", gpus=16), [job(16)], reference=reference)


def test_rail_only_pays_in_waiting_where_the_free_gpus_share_no_rail():
    """Two jobs leave the low rails of one rack free, and the high rails of the other."""
    racks = rs.domain("dgx-h100", size=16)
    jobs = [job(8, 1), job(8), job(8), job(16, arrival=2)]
    spined, apart = (
        rs.tenants(build(racks, gpus=32), jobs, placement="first_fit", reference=racks)
        for build in (rs.rail_optimized, rs.rail_only)
    )
    assert spined.jobs["wait"][3] == 0 and spined.stranded == 0
    assert apart.jobs["start"][3] == 100 and apart.stranded == pytest.approx(16 * 98 / 200)


def test_a_short_job_passes_a_waiting_one_but_never_delays_it():
    jobs = [job(8), job(16, arrival=1), job(8, 500, arrival=2), job(8, 50, arrival=3)]
    tenancy = rs.tenants(rs.fat_tree("dgx-h100", gpus=16), jobs)
    assert tenancy.jobs["start"].to_list() == [0, 100, 200, 3]


def test_a_packed_job_goes_under_one_leaf_if_it_can():
    cluster = rs.fat_tree("dgx-h100", gpus=64, radix=32)
    assert rs.tenants(cluster, [job(8), job(16)]).jobs["ranks"][1].to_list() == [*range(16, 32)]


def test_a_job_that_can_never_be_placed_is_reported_and_holds_up_no_other():
    cluster = rs.rail_only("dgx-h100", gpus=16, relay="none").fail(gpus=[0])
    tenancy = rs.tenants(cluster, [job(12, kind="moe"), job(16), job(8)])
    assert tenancy.jobs["start"].to_list() == [None, None, 0]
    assert "no route" in tenancy.jobs["notes"][0] and "15 GPUs survive" in tenancy.jobs["notes"][1]
    assert tenancy.summary["never_placed"].sum() == 2 and tenancy.efficiency == pytest.approx(
        8 / 36
    )


def test_a_slow_gpu_slows_the_job_that_gets_it():
    cluster = rs.fat_tree("dgx-h100", gpus=8).degrade(gpus={0: 0.5, 1: 0.5})
    slowdowns = rs.tenants(cluster, [job(1), job(2), job(2)]).jobs["slowdown"]
    assert slowdowns[0] == 2 and 1.5 < slowdowns[1] <= 2 and slowdowns[2] == 1


def test_the_timeline_adds_up_to_the_cluster_and_the_work():
    tenancy = rs.tenants(rs.fat_tree("dgx-h100", gpus=64), rs.job_mix(gpus=64, days=0.1))
    uses = tenancy.timeline.drop("time")
    assert uses.sum_horizontal().to_numpy() == pytest.approx(64)
    assert uses["working"].mean() / 64 == pytest.approx(tenancy.utilization, rel=1e-3)
    assert tenancy.summary["share"].sum() == pytest.approx(1)
    assert tenancy.chart().to_dict()["mark"]["type"] == "area" and "efficiency" in repr(tenancy)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (job(17), "Row 1 of jobs: gpus=17 is more than the cluster's 16"),
        (job(8, -1), "Row 1 of jobs: duration=-1"),
        (job(8, float("nan")), "Row 1 of jobs: duration=nan"),
        (job(8, arrival=None), "Row 1 of jobs: arrival=None"),
        (job(0), "Row 1 of jobs: gpus=0"),
        (job(8, kind="dens"), "Row 1 of jobs: kind='dens' is unknown. Did you mean 'dense'"),
        (job(8, workload=exchange(4)), "Row 1 .* uses 4"),
        (job(8, plan=rs.Plan(dp=8, global_batch=8)), "Row 1 .* a plan and no model"),
    ],
)
def test_a_wrong_row_is_named(row, message):
    with pytest.raises(rs.InputError, match=message):
        rs.tenants(rs.fat_tree("dgx-h100", gpus=16), [job(8), row])


def test_a_table_past_the_limit_is_refused():
    jobs = pl.select(arrival=pl.zeros(2_000_001), gpus=1, duration=1)
    with pytest.raises(rs.InputError, match="Row 2000000 of jobs is past the limit"):
        rs.tenants(rs.fat_tree("dgx-h100", gpus=16), jobs)


def test_a_mix_has_the_published_statistics_and_the_load_asked_for():
    jobs = rs.job_mix(gpus=16_384, days=100, load=0.9)
    work = jobs["gpus"] * jobs["duration"]
    assert work.sum() == pytest.approx(0.9 * 16_384 * 100 * 86_400)
    assert (jobs["gpus"].median(), jobs["gpus"].max()) == (1, 1024)
    drawn = jobs["gpus"].mean(), jobs["duration"].median(), jobs["duration"].mean(), work.mean()
    assert drawn == pytest.approx((26.8, 124, 1260, 5.33e9 / 19_907), rel=0.1)
    assert jobs["arrival"].is_sorted() and (jobs["arrival"] + jobs["duration"]).max() <= 8.640001e6


def test_a_mix_repeats_by_its_seed_and_keeps_its_jobs_under_other_kinds():
    usual, moe = rs.job_mix(gpus=512, days=1), rs.job_mix(gpus=512, days=1, kinds={"moe": 1})
    assert usual.equals(rs.job_mix(gpus=512, days=1))
    assert not usual.equals(rs.job_mix(gpus=512, days=1, seed=1))
    assert usual.drop("kind").equals(moe.drop("kind")) and set(moe["kind"]) == {"moe"}
    with pytest.raises(rs.InputError, match="limit of 2,000,000 jobs"):
        rs.job_mix(gpus=100_000, days=3650)


@pytest.mark.parametrize("placement", ["packed", "first_fit", "random"])
def test_jobs_that_fill_no_whole_servers_share_one(placement):
    tenancy = rs.tenants(rs.fat_tree("dgx-h100", gpus=24), [job(12), job(12)], placement=placement)
    assert tenancy.jobs["start"].to_list() == [0, 0]


@pytest.mark.parametrize("placement", ["packed", "first_fit", "random"])
def test_a_job_that_cannot_relay_is_kept_off_a_gpu_with_a_dead_nic(placement):
    cluster = rs.fat_tree("dgx-h100", gpus=40, relay="none").fail(nics=[3])
    [row] = rs.tenants(cluster, [job(32, kind="moe")], placement=placement).jobs.to_dicts()
    assert 3 not in row["ranks"] and row["slowdown"] == pytest.approx(1, rel=1e-3)


def test_a_job_takes_no_detour_through_a_strangers_gpu():
    mesh = rs.fat_tree("mi300x", gpus=8)
    broken = mesh.fail(links=mesh.links.filter(src="gpu0", dst="gpu1")["link"])
    by_nics, by_a_third = (
        rs.tenants(broken, [job(n, workload=exchange(n))]).jobs["slowdown"][0] for n in (2, 3)
    )
    assert by_nics < 1.5 and by_a_third == pytest.approx(2, rel=0.01)


def test_serving_keeps_to_its_rails_unless_it_has_the_old_kernels():
    only = rs.rail_only("dgx-h100", gpus=512)
    job = [{"arrival": 0, "gpus": 32, "duration": 9, "kind": "serving"}]
    [today], [old] = (rs.tenants(only, job, deepep=one).jobs.to_dicts() for one in ("v2", "v1"))
    assert today["ranks"] == [*range(32)] and today["slowdown"] == pytest.approx(1, abs=1e-3)
    assert len({gpu % 8 for gpu in old["ranks"]}) == 1
    with pytest.raises(rs.InputError, match="v2"):
        rs.tenants(only, job, deepep="v3")


def test_packed_jobs_of_one_rail_share_their_servers_and_leave_the_others_whole():
    narrow = {"arrival": 0, "gpus": 32, "duration": 9, "kind": "serving"}
    small, wide = ({"arrival": 0, "gpus": gpus, "duration": 9} for gpus in (2, 128))
    jobs = [narrow, small, narrow, narrow, wide]
    placed = rs.tenants(rs.rail_only("dgx-h100", gpus=512), jobs, deepep="v1").jobs
    first, beside, second, third, _ = ({gpu // 8 for gpu in ranks} for ranks in placed["ranks"])
    assert first == second == third and not first & beside and placed["wait"].max() == 0


def test_a_serving_job_is_slowed_as_a_step_of_serve_is():
    clusters = [
        rs.rail_optimized(rs.domain("dgx-h200", nic_bandwidth=speed), gpus=64)
        for speed in ("400Gb/s", "100Gb/s")
    ]
    job = [{"arrival": 0, "gpus": 64, "duration": 9, "kind": "serving"}]
    requests = rs.request_mix(count=128 * 32, input_tokens=4383, output_tokens=1211, spread=0)
    decode = rs.Deployment(tp=32, attention_dp=True)
    usual, slow = (
        rs.serve(one, "deepseek-v3", decode, requests, prefix_hits=1) for one in clusters
    )
    assert slow.tpot > 1.2 * usual.tpot
    slowdown = rs.tenants(clusters[1], job).jobs["slowdown"].item()
    assert slowdown == pytest.approx(slow.tpot / usual.tpot, rel=0.05)
