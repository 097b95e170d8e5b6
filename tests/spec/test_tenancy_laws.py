"""Whatever the jobs, the network and the placement, a shared cluster keeps its books."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import railsim as rs
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from railsim.schedules.goals import OPERATIONS
from railsim.tenancy.kinds import JOB_KINDS
from railsim.tenancy.placement import PLACEMENTS
from railsim.workloads import Simulator
from railsim.workloads.loops import LoopPlayer
from railsim.workloads.sharing import SharedLinks
from railsim.workloads.shortening import shortened
from strategies import broken_meshes, clusters, flat_clusters, routings

some = settings(max_examples=30)
networks = clusters(faults=True) | clusters() | flat_clusters()
# The errors that docs/accuracy.md states for the shortcuts of a shared cluster.
SHORT_ON_THE_SAME, SHORT_ELSEWHERE, LATER_JOB, TOGETHER = 0.06, 0.3, 0.08, 0.25
placements = st.sampled_from(PLACEMENTS)


def job_tables(cluster, most=8):
    job = {
        "arrival": st.sampled_from([0, 0, 10, 25.5]),
        "gpus": st.integers(1, cluster.n_gpus),
        "duration": st.sampled_from([0, 10, 100.0]),
        "kind": st.sampled_from(JOB_KINDS),
    }
    return st.lists(st.fixed_dictionaries(job), min_size=1, max_size=most)


@some
@given(cluster=networks, placement=placements, data=st.data())
def test_no_gpu_runs_two_jobs_and_no_job_starts_early_or_is_lost(cluster, placement, data):
    tenancy = rs.tenants(cluster, data.draw(job_tables(cluster)), placement=placement)
    assert (tenancy.jobs["start"].is_null() == tenancy.jobs["notes"].is_not_null()).all()
    ran = tenancy.jobs.drop_nulls("start")
    assert (ran["start"] >= ran["arrival"]).all() and (ran["slowdown"] > 0).all()
    assert (ran["ranks"].list.n_unique() == ran["gpus"]).all()
    spells = ran.explode("ranks").sort("ranks", "start", "finish")
    assert cluster.fabric.gpu_speed[spells["ranks"].to_numpy().astype(int)].all()
    assert spells.select((pl.col("start") >= pl.col("finish").shift().over("ranks")).all()).item()
    # No cluster does more work than its quickest job would do on all its GPUs.
    quickest = ran["slowdown"].min() or 1
    assert 0 <= tenancy.utilization <= tenancy.efficiency + 1e-9 <= max(1 / quickest, 1) + 2e-9


@some
@given(cluster=networks, placement=placements, seed=st.integers(0, 9), data=st.data())
def test_the_same_seed_gives_the_same_table(cluster, placement, seed, data):
    jobs = data.draw(job_tables(cluster, most=4))
    first, again = (rs.tenants(cluster, jobs, placement=placement, seed=seed) for _ in range(2))
    assert first.jobs.equals(again.jobs)


@some
@given(
    domain=st.sampled_from(["dgx-h100", "mi300x", "gb200-nvl72"]),
    kind=st.sampled_from(JOB_KINDS),
    gpus=st.integers(1, 144),
)
def test_a_lone_packed_job_on_the_reference_is_not_slowed(domain, kind, gpus):
    jobs = [{"arrival": 5, "gpus": gpus, "duration": 9, "kind": kind}]
    [job] = rs.tenants(rs.rail_optimized(domain, gpus=144), jobs).jobs.to_dicts()
    assert (job["start"], job["slowdown"]) == (5, 1)


@some
@given(
    cluster=clusters(faults=True) | clusters() | broken_meshes(),
    placement=placements,
    data=st.data(),
)
def test_no_job_relays_through_a_gpu_that_is_not_its_own(cluster, placement, data):
    play, fabric = LoopPlayer.play, cluster.fabric

    def watched(self, loop, gpus):
        run = play(self, loop, gpus)
        senders = fabric.src[run.links["bytes"].to_numpy() > 0]
        assert np.isin(senders[senders < fabric.n_gpus], [gpus, fabric.gateway[gpus]]).all()
        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LoopPlayer, "play", watched)
        rs.tenants(cluster, data.draw(job_tables(cluster)), placement=placement)


def with_own_relays(cluster):
    """In a shared cluster, `relay="domain"` lends a job no GPU of another's."""
    relay = cluster.relay.replace("domain", "job")
    return replace(cluster, fabric=replace(cluster.fabric, chosen_relay=relay))


def lone_tenant(cluster, job, **options):
    """Its GPUs, its slowdown, and where it lands on the reference."""
    job = job | {"arrival": 0, "duration": 1}
    tenancy = rs.tenants(cluster, [job], **options)
    [row], [usual] = tenancy.jobs.to_dicts(), rs.tenants(tenancy.reference, [job]).jobs.to_dicts()
    assume(row["start"] is not None)
    return (
        row["slowdown"],
        (with_own_relays(cluster), row["ranks"]),
        (tenancy.reference, usual["ranks"]),
    )


@given(
    cluster=networks | flat_clusters(faults=True) | broken_meshes(),
    op=st.sampled_from(OPERATIONS),
    size=st.sampled_from([1e3, 1e8]),
    placement=placements,
    routing=routings,
    data=st.data(),
)
def test_a_lone_tenant_is_slowed_exactly_as_simulate_says(
    cluster, op, size, placement, routing, data
):
    def workload(gpus):
        made = rs.Workload()
        made.collective(op, size, ranks=gpus, after=made.compute(gpus, "100us"))
        return made

    job = {"workload": workload(range(data.draw(st.integers(2, cluster.n_gpus))))}
    slowdown, (shared, gpus), (reference, usual) = lone_tenant(
        cluster, job, placement=placement, routing=routing
    )
    time = rs.simulate(shared, workload(gpus), routing=routing).time
    assert slowdown == pytest.approx(time / rs.simulate(reference, workload(usual)).time, rel=1e-9)


@st.composite
def steps(draw, most_gpus=64):
    """A model and a plan whose traffic weighs much, with any overlap."""
    tp, pp, dp = (draw(st.sampled_from(n)) for n in ([1, 2, 4], [1, 1, 2, 4], [2, 4, 8, 16]))
    assume(tp * pp * dp <= most_gpus)
    experts = draw(st.sampled_from([0, 16]))
    sizes = {"layers": 16, "hidden": 4096, "heads": 16, "seq_len": 2048, "vocab": 32_000}
    plan = rs.Plan(
        tp=tp,
        pp=pp,
        dp=dp,
        ep=draw(st.sampled_from([2, dp])) if experts else 1,
        global_batch=dp * pp * draw(st.sampled_from([1, 2, 4])),
        zero=draw(st.integers(0, 3)),
        overlap=draw(st.sampled_from([("dp",), (), ("dp", "tp", "pp"), ("dp", "ep")])),
    )
    return rs.Model(**sizes, experts=experts, top_k=min(experts, 2)), plan


@some
@given(cluster=networks, placement=placements, data=st.data())
def test_a_lone_training_job_is_slowed_exactly_as_its_step_is(cluster, placement, data):
    model, plan = data.draw(steps(cluster.n_gpus))
    slowdown, *places = lone_tenant(cluster, {"model": model, "plan": plan}, placement=placement)
    try:
        own, usual = (rs.train_step(on, model, plan, gpus=gpus).time for on, gpus in places)
    except rs.InputError:
        # train_step refuses a plan whose degrees do not pack into the cluster's domains.
        assume(False)
    assert slowdown == pytest.approx(own / usual, rel=1e-9)


@settings(max_examples=15)
@given(kind=st.sampled_from(JOB_KINDS), gpus=st.sampled_from([4, 16, 32]), data=st.data())
def test_against_one_reference_slower_links_never_do_more_work(kind, gpus, data):
    field, usual = data.draw(st.sampled_from([("nic_bandwidth", 50e9), ("hb_bandwidth", 450e9)]))
    jobs = [{"arrival": 0, "gpus": gpus, "duration": 9, "kind": kind}] * 2
    double, same, quarter = (
        rs.tenants(
            rs.rail_optimized(rs.domain("dgx-h100", **{field: usual * factor}), gpus=64), jobs
        ).efficiency
        for factor in (2, 1, 0.25)
    )
    assert double * (1 + 1e-6) >= same == pytest.approx(1) and quarter <= same


def thin_tree(nics=50e9, oversubscription=3):
    domain = rs.domain("dgx-h100", nic_bandwidth=nics)
    return rs.fat_tree(domain, gpus=128, radix=16, oversubscription=oversubscription, relay="job")


def on_random_servers(count, seed):
    servers = np.random.default_rng(seed).permutation(16)
    return (8 * servers[:, None] + np.arange(8)).ravel()[:count]


@some
@given(step=steps(), nics=st.sampled_from([100e9, 50e9, 25e9]), seed=st.integers(0, 99))
def test_a_shortened_step_is_slowed_about_as_the_whole_step_is(step, nics, seed):
    model, plan = step
    usual = rs.rail_optimized("dgx-h100", gpus=128)
    whole = rs.train_step(usual, model, plan, gpus=range(plan.n_gpus)).workload.columns()
    run = Simulator(usual).play(whole)
    short = shortened(run, run.time)
    assert Simulator(usual).play(short).time == pytest.approx(run.time, rel=SHORT_ON_THE_SAME)
    other, gpus = Simulator(thin_tree(nics)), on_random_servers(plan.n_gpus, seed)
    ratio = other.play(short.on(gpus)).time / other.play(whole.on(gpus)).time
    assert ratio == pytest.approx(1, rel=SHORT_ELSEWHERE)


@some
@given(step=steps(most_gpus=32), seed=st.integers(0, 99))
def test_a_later_job_is_slowed_about_as_if_it_had_been_tuned_and_played_whole(step, seed):
    """The jobs run one after another, each on other servers."""
    (model, plan), cluster = step, thin_tree()
    jobs = [{"arrival": 1000 * n, "duration": 1, "model": model, "plan": plan} for n in range(4)]
    tenancy = rs.tenants(cluster, jobs, placement="random", seed=seed)
    times = [
        rs.train_step(cluster, model, plan, gpus=gpus).time
        for gpus in tenancy.jobs["ranks"].to_list()
    ]
    expected = tenancy.jobs["slowdown"][0] * np.divide(times, times[0])
    assert tenancy.jobs["slowdown"].to_list() == pytest.approx(expected, rel=LATER_JOB)


@some
@given(
    ops=st.lists(st.sampled_from(["all_to_all", "all_reduce"]), min_size=2, max_size=4),
    compute=st.sampled_from([0.01, 0.05, 0.2]),
    seed=st.integers(0, 99),
)
def test_loops_slow_each_other_about_as_when_simulate_repeats_them(ops, compute, seed):
    cluster, gpus = thin_tree(), on_random_servers(128, seed).reshape(4, 32)

    def repeated(job, rounds):
        """Compute varies from round to round, so that no two jobs keep in step."""
        made, last, random = rs.Workload(str(job)), None, np.random.default_rng(job)
        for _ in range(rounds):
            varied = compute * (random.uniform(0.5, 1.5) if rounds > 1 else 1)
            last = made.compute(gpus[job], varied, after=last)
            last = made.collective(ops[job], "1GB", ranks=gpus[job], lockstep=True, after=last)
        return made

    links, jobs = SharedLinks(cluster), range(len(ops))
    alone = [rs.simulate(cluster, repeated(job, 1)) for job in jobs]
    for job in jobs:
        links.add(job, alone[job])
    estimate = np.mean([links.slowdowns().get(job, 1) for job in jobs])
    together = rs.simulate(cluster, [repeated(job, 150) for job in jobs]).ops.filter(kind="compute")
    until = together.group_by("workload").agg(pl.max("start"))["start"].min()
    rounds = together.filter(pl.col("start") <= until)["workload"].value_counts().sort("workload")
    exact = np.mean(until / (rounds["count"].to_numpy() - 0.5) / [run.time for run in alone])
    assert estimate == pytest.approx(exact, rel=TOGETHER)
