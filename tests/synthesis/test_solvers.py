from itertools import product

import numpy as np
import pytest
import railsim as rs
from railsim.collectives.request import Request
from railsim.fabric.topologies.graphs import Edge
from railsim.papers.synthesis_graphs import graph, topology, torus
from railsim.synthesis.demand import cut_into_chunks
from railsim.synthesis.greedy import Attempt, GreedyParams, run_planner
from railsim.synthesis.search import ScheduleSearch
from railsim.synthesis.teccl import highs, milp
from railsim.synthesis.teccl.modelling import ModelBuilder


def fewest_seconds(links, gpus):
    """Tries every all-gather of one-byte shards. A link is (src, dst, seconds a byte, latency)."""
    states = {(frozenset((gpu, gpu, 0) for gpu in range(gpus)), (0,) * len(links))}
    for now in range(40):
        if any(sum(at <= now for *_, at in held) == gpus**2 for held, _ in states):
            return now
        states = {after for state in states for after in moves(links, now, *state)}
    raise AssertionError("no schedule")


def moves(links, now, held, free):
    promised = {(gpu, shard) for gpu, shard, _ in held}
    options = [
        [None]
        + [
            s
            for gpu, s, at in held
            if gpu == src and max(at, idle) <= now and (dst, s) not in promised
        ]
        for (src, dst, _, _), idle in zip(links, free, strict=True)
    ]
    for choice in product(*options):
        sends = [(link, s) for link, s in zip(links, choice, strict=True) if s is not None]
        if len({(link[1], shard) for link, shard in sends}) == len(sends):
            arrivals = {(dst, s, now + takes + latency) for (_, dst, takes, latency), s in sends}
            busy = zip(links, choice, free, strict=True)
            yield (
                frozenset((gpu, s, max(at, now)) for gpu, s, at in held | arrivals),
                tuple(max(idle, now) if s is None else now + link[2] for link, s, idle in busy),
            )


def tiny(seed):
    random, gpus = np.random.default_rng(seed), 3 + (seed % 4 == 3)
    pairs = [(gpu, (gpu + 1) % gpus) for gpu in range(gpus)]
    pairs += [random.permutation(gpus)[:2].tolist() for _ in range(5 - gpus)]
    links = [(*pair, int(random.integers(1, 3)), int(random.integers(2))) for pair in pairs]
    links[0] = (*links[0][:2], 1, links[0][3])
    edges = [Edge(f"gpu{a}", f"gpu{b}", 1 / takes, latency) for a, b, takes, latency in links]
    return graph("tiny", edges), fewest_seconds(links, gpus)


@pytest.mark.parametrize("seed", range(11))
def test_the_milp_equals_exhaustive_search(seed):
    cluster, best = tiny(seed)
    result = rs.synthesize(cluster, "all_gather", cluster.n_gpus, method="milp", chunks=1)
    assert result.time == pytest.approx(best)


def test_the_milp_finds_the_optimum_from_a_poor_start():
    ring = torus(5, bandwidth=1, latency=0)
    request = Request.checked(ring, "all_gather", 5, None, 0)
    network, chunks = ScheduleSearch(request, 10, 1, 0).networks[0], cut_into_chunks(request, 1)
    clockwise = np.flatnonzero((network.dst - network.src) % 5 == 1)
    half = network._replace(**{n: getattr(network, n)[clockwise] for n in ("src", "dst", "link")})
    poor = run_planner(Attempt(half, chunks, GreedyParams(), 10))
    poor.arcs.values[:] = clockwise[poor.arcs.values]
    grid, hop = milp.grid_for_plan(network, chunks, poor, 10)
    routes, is_proven = milp.solve(grid, poor, hop, 30)
    assert (poor.time, is_proven) == (pytest.approx(4), True)
    assert run_planner(Attempt(network, chunks, GreedyParams(), 10, routes)).time == pytest.approx(
        2
    )


def test_the_lp_reaches_the_cut_between_two_chassis():
    result = rs.synthesize(topology("ndv2x2"), "all_to_all", "1GB", method="lp", time_limit=60)
    assert result.method == "lp"
    assert result.time == pytest.approx(0.320, rel=1e-3)


def test_astar_gathers_on_a_ring_in_the_fewest_steps():
    result = rs.synthesize(torus(9, latency=0), "all_gather", "9GB", method="astar", chunks=1)
    assert (result.method, result.time) == ("astar", pytest.approx(4 / 25))


@pytest.mark.parametrize("method", ["milp", "astar", "lp"])
def test_a_model_too_large_is_refused_and_names_a_method_that_fits(method):
    with pytest.raises(rs.InputError, match=r"variables.*method='greedy'"):
        rs.synthesize(torus(16, 16), "all_to_all", "1GB", method=method)


def test_a_solver_that_runs_out_of_time_hands_over_to_greedy_and_says_so(monkeypatch):
    monkeypatch.setattr(highs, "solve", lambda *_: None)
    result = rs.synthesize(torus(4), "all_gather", "1GB", method="astar", chunks=1)
    assert (result.method, result.notes[0][:21]) == ("greedy", "astar ran out of time")


def test_a_large_model_is_solved_in_a_process_of_its_own(monkeypatch):
    monkeypatch.setattr(highs, "_MAX_NONZEROS_IN_PROCESS", 0)
    model = ModelBuilder()
    picked = model.add_variables([3.0, 2.0, 2.0], upper=1, integer=True)
    model.add_terms(model.add_rows([4.0]), picked, [3, 2, 2])
    assert highs.solve(model.problem(), 60).x.round().tolist() == [0, 1, 1]
    assert highs.solve(model.problem(), 1e-3) is None
