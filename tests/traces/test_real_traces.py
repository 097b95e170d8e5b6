"""The traces beside the checkout, against the answers in their sources.csv."""

import csv
import re
import runpy
import shutil
import tarfile
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import railsim as rs

PROFILED = ["resnet_ddp_2gpu_rank0", "a100_8gpu_rank3", "128gpu_sampled_rank0"]
PROFILED += ["128gpu_sampled_rank1", "dlrm_8gpu_kineto"]
KINDS = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
KINDS |= {
    "reducescatter": "reduce_scatter",
    "broadcast": "broadcast",
    "allgatherbase": "all_gather",
}


@pytest.fixture(scope="module")
def real(shared):
    folder = shared / "data" / "traces"
    rows = [*csv.DictReader((folder / "sources.csv").read_text().splitlines())]

    @cache
    def real(name):
        [row] = [row for row in rows if name in row["file"]]
        return folder / row["file"], row["known_answers"]

    return real


read = cache(rs.read_trace)


def cluster_for(trace):
    return rs.rail_optimized("dgx-a100", gpus=-(-trace.n_gpus // 8) * 8)


def totals(trace):
    ops = trace.columns()
    table = pl.DataFrame({"kind": ops.kinds, "size": ops.amount}).filter(~ops.computes)
    return {
        kind: (n, size)
        for kind, n, size in table.group_by("kind").agg(pl.len(), pl.sum("size")).rows()
    }


def listed(pattern, answers):
    counts, sizes = Counter(), Counter()
    for name, count, size in re.findall(pattern, answers):
        kind = KINDS[name.lower().replace("_", "")]
        counts[kind] += int(count)
        sizes[kind] += int(size)
    return {kind: (counts[kind], sizes[kind]) for kind in counts}


@pytest.mark.parametrize("name", PROFILED)
def test_a_profiler_traces_collectives_are_those_listed(real, tmp_path, name):
    path, answers = real(name)
    expected = listed(r"(?<![\w:])(allreduce|broadcast) (\d+) (\d+)", answers)
    expected = expected or listed(r"nccl:(\w+) (\d+) (\d+)", answers)
    if "all_gather" in expected:
        # The list has the shard. The host's call gathers it into a buffer 64 times as large.
        count, shards = expected["all_gather"]
        expected["all_gather"] = (count, 64 * shards)
    if tarfile.is_tarfile(path):
        # The list is of rank 0, and the ranks' all-to-alls differ.
        with tarfile.open(path) as archive:
            first = min((one for one in archive if "worker0" in one.name), key=lambda m: m.name)
            (path := tmp_path / "worker0.json").write_bytes(archive.extractfile(first).read())
    assert totals(read(path)) == expected


@pytest.mark.parametrize("name", PROFILED)
def test_with_the_recorded_times_put_back_each_rank_takes_its_recorded_step(real, name):
    path, answers = real(name)
    trace, steps = read(path), np.array(re.search(r"\[(.*?)\]", answers)[1].split(","), float) / 1e6
    run = rs.simulate(cluster_for(trace), trace.as_recorded())
    assert run.time / trace.steps == pytest.approx(trace.step_time, rel=0.03)
    if "by rank" not in answers:
        assert run.time / trace.steps == pytest.approx(steps.mean(), rel=0.03)
        return
    calls, call = trace.columns().calls, trace.columns().call
    for rank, step in enumerate(steps):
        own = np.array([one.groups.tolist() == [[rank]] for one in calls])[call]
        assert run.finish[own].max() - run.start[own].min() == pytest.approx(step, rel=0.03)


@pytest.mark.parametrize("name", ["a100_8gpu_rank3", "128gpu_sampled_rank0"])
def test_slower_links_make_a_real_step_longer(real, name):
    trace = read(real(name)[0], dp=128)
    slow = rs.rail_optimized(rs.domain("dgx-a100", nic_bandwidth="5Gb/s"), gpus=128)
    fast, slower = (rs.simulate(cluster, trace) for cluster in (cluster_for(trace), slow))
    # However much of it is hidden, a step lasts as long as any kind of its communication.
    longest = trace.communication(slower)["time"].max() * trace.steps
    assert slower.time >= longest > fast.time


@pytest.mark.parametrize("name", ["moe_9216gpu", "gpt175b_tp8"])
def test_a_simai_workloads_collectives_and_compute_are_those_listed(real, name):
    path, answers = real(name)
    ops = read(path).columns()
    assert totals(read(path)) == listed(r"(?:wg|ig|fwd) ([A-Z]+)\w* (\d+) (\d+)", answers)
    is_work = ops.computes & (np.array(ops.tags)[ops.tag] != "gap")
    nanoseconds = int(re.search(r"compute (\d+) ns", answers)[1])
    assert ops.amount[is_work].sum() == pytest.approx(nanoseconds * 1e-9)


def test_two_ranks_that_kept_different_samples_of_their_events_do_not_pair_up(real, tmp_path):
    for rank in range(2):
        shutil.copy(real(f"128gpu_sampled_rank{rank}")[0], tmp_path)
    with pytest.raises(rs.InputError, match=r"do not pair up: number 4 .*rank1\.json\.gz"):
        rs.read_trace(tmp_path)


def test_the_stored_replays_are_what_the_traces_give_today(shared):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "replays.py"))
    today = script["table_of"](shared / "data" / "traces")
    stored, figures = rs.published("replayed_traces"), pl.exclude(pl.String)
    assert stored["trace"].to_list() == today["trace"].to_list()
    expected = pytest.approx(today.select(figures).to_numpy(), rel=0.01, abs=1e-6)
    assert stored.select(figures).to_numpy() == expected


def test_a_converted_chakra_traces_collectives_are_those_listed(real):
    path, answers = real("feeder_tests_trace")
    found = re.findall(r"(\d+) (all-reduce|broadcast) (\d+) B", answers)
    assert totals(read(path)) == {k.replace("-", "_"): (int(n), int(b)) for n, k, b in found}


def test_astra_sims_ring_has_its_sends_and_takes_their_time(real):
    trace, cluster = read(real("astra_ring")[0]), rs.rail_only("dgx-h100", gpus=8).ideal()
    assert totals(trace) == {"send": (8 * 14, 8 * 14 * 131_072)}
    ops = trace.columns()
    by_hand = 14 * 131_072 / cluster.domain.hb_bandwidth + ops.amount[ops.computes].sum() / 8
    assert rs.simulate(cluster, trace).time == pytest.approx(by_hand)


def test_each_of_astra_sims_microbenchmarks_is_its_collective(real, tmp_path):
    with tarfile.open(real("astra_microbenchmarks")[0]) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            *_, kind, size, name = member.name.split("/")
            (folder := tmp_path / kind / size).mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(archive.extractfile(member).read())
    folders = [*tmp_path.glob("*/*npus*")]
    assert len(folders) == 12
    for folder in folders:
        kind, ranks = folder.parent.name, int(folder.name.partition("npus")[0])
        trace = rs.read_trace(folder)
        assert trace.n_gpus == ranks
        assert totals(trace) == {kind: (1, 2**20 * (ranks if kind == "all_gather" else 1))}
