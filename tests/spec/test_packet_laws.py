"""Laws of technologies: their packets, their pauses and their hashing."""

from unittest import mock

import numpy as np
import polars as pl
import pytest
import railsim as rs
from crowding_gaps import shortcuts
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from railsim._base.errors import NoRouteError
from railsim.engine import packets
from strategies import assert_same, calls, clusters, flat_clusters, run

technologies = st.sampled_from(["roce", "infiniband", "ultra_ethernet"])
seeds = st.integers(0, 2**32)


@st.composite
def with_any_technology(draw, clusters):
    pairs = draw(st.sampled_from([None, 1, 3]))
    return draw(clusters).with_technology(draw(technologies), queue_pairs=pairs)


ANY = with_any_technology(clusters(faults=True) | flat_clusters(faults=True))


def random_flows(seed, count, hosts, last_start=0.0):
    """Skewed flows over two tiers, with eight hosts a leaf and four spines."""
    rng = np.random.default_rng(seed)
    (src, dst), spine = rng.integers(hosts, size=(2, count)), rng.integers(4, size=count)
    path = [src, hosts + src // 8 * 4 + spine, 2 * hosts + dst // 8 * 4 + spine, 3 * hosts + dst]
    flows = {"size": rng.lognormal(15, 1, count), "start": rng.random(count) * last_start}
    links = pl.DataFrame({"bandwidth": [50e9] * 4 * hosts})
    return links, pl.DataFrame(flows | {"path": np.column_stack(path)})


@given(seed=seeds, count=st.integers(1, 60), last_start=st.sampled_from([0, 1e-3]))
def test_a_pause_never_lets_a_flow_end_sooner_nor_outlasts_all_traffic(seed, count, last_start):
    links, flows = random_flows(seed, count, 32, last_start)
    on_the_wire = flows.with_columns(pl.col("size") + 64 * (pl.col("size") / 4000).ceil())
    fluid = rs.simulate_flows(links, on_the_wire)["finish"]
    paused = rs.simulate_flows(links, flows, technology="roce")["finish"]
    assert (paused >= fluid).all()
    assert paused.max() <= last_start + (on_the_wire["size"].sum() + 3 * 4064) / 50e9 * (1 + 1e-9)


@settings(max_examples=10)
@given(seed=seeds, load=st.sampled_from([0.3, 0.6, 0.9]))
def test_reviewing_pauses_only_now_and_then_is_near_reviewing_at_every_start(seed, load):
    links, flows = random_flows(seed, 1500, 64, last_start=1500 * 5.4e6 / (32 * 50e9 * load))

    def mean_time(free_visits):
        with mock.patch.object(packets, "FREE_VISITS", free_visits):
            finish = rs.simulate_flows(links, flows, technology="roce")["finish"]
        return (finish - flows["start"]).mean()

    assert 0.9 <= mean_time(0) / mean_time(10**12) <= 1


@given(call=calls(ANY), routing=st.sampled_from([None, "ecmp", "nonminimal"]))
def test_under_any_technology_folding_changes_nothing_and_the_bound_holds(call, routing):
    folded = run(call, routing=routing)
    assert_same(folded, run(call, routing=routing, fold=False))
    assert folded.time >= folded.lower_bound * (1 - 1e-9)


@given(cluster=clusters(), seed=seeds)
def test_folding_changes_no_pause(cluster, seed):
    rng, workloads = np.random.default_rng(seed), []
    for op in ("all_to_all", "all_reduce", "send_recv"):
        ranks = rng.permutation(cluster.n_gpus)[: rng.integers(2, cluster.n_gpus + 1)]
        workloads.append(rs.Workload())
        workloads[-1].collective(op, 10 ** rng.uniform(7, 9), ranks=ranks)
    roce = cluster.with_technology("roce")
    try:
        folded, each = (rs.simulate(roce, workloads, fold=fold).finish for fold in (True, False))
    except NoRouteError:
        assume(False)
    np.testing.assert_allclose(folded, each, rtol=1e-6)


@given(call=calls(with_any_technology(clusters(faults=True)), ops=["all_to_all"]), seed=seeds)
def test_summing_hashes_each_queue_pair_as_listing_does(call, seed):
    listed = run(call, routing="ecmp", seed=seed, tolerance=0)
    assume(listed.run.playback.lowered.cluster is call["cluster"])
    with shortcuts():
        at_once = run(call, routing="ecmp", seed=seed)
    assume(at_once.run.playback.lowered.cluster is call["cluster"])
    np.testing.assert_allclose(at_once.links["bytes"], listed.links["bytes"], rtol=1e-9)


def test_one_queue_pair_drawn_in_has_the_mean_and_the_spread_of_hashing_them_all():
    def uplink_bytes(queue_pairs):
        cluster = rs.fat_tree("dgx-h100", gpus=1024, queue_pairs=queue_pairs).ideal()
        links = rs.collective(
            cluster, "all_to_all", "1GiB", algorithm="direct", routing="ecmp"
        ).links
        return links.filter(kind="spine")["bytes"]

    # A million pairs are hashed in full with 19 queue pairs, and drawn in with 20.
    hashed, drawn_in = uplink_bytes(19), uplink_bytes(20)
    assert drawn_in.mean() == pytest.approx(hashed.mean(), rel=1e-9)
    assert drawn_in.std() == pytest.approx(hashed.std() * (19 / 20) ** 0.5, rel=0.06)
    assert drawn_in.max() == pytest.approx(hashed.max(), rel=0.005)


@settings(max_examples=12)
@given(
    build=st.sampled_from([rs.fat_tree, rs.rail_optimized, rs.rail_only]),
    thinning=st.sampled_from([1, 3]),
    shape=st.sampled_from([(8, 4, 1), (2, 4, 3), (4, 2, 2), (1, 2, 3)]),
    seed=seeds,
)
def test_a_step_is_about_as_fast_without_its_own_pauses(build, thinning, shape, seed):
    cluster = build("dgx-h100", gpus=256, radix=16, oversubscription=thinning, technology="roce")
    tp, pp, zero = shape
    plan = rs.Plan(tp=tp, pp=pp, dp=256 // (tp * pp), global_batch=512, zero=zero)
    without = rs.train_step(cluster, "llama3-8b", plan, seed=seed)
    with mock.patch("railsim.workloads.assembly.follows_pauses", lambda _: True):
        paused = rs.train_step(cluster, "llama3-8b", plan, seed=seed)
    runs = (step._simulation.played.run for step in (without, paused))
    assert [run.playback.transfers.lossless is not None for run in runs] == [False, True]
    assert 0.92 <= without.time / paused.time <= 1.01
