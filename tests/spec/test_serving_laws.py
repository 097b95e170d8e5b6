from collections import deque
from dataclasses import replace
from math import ceil

import numpy as np
import polars as pl
import pytest
import railsim as rs
from hypothesis import assume, given
from hypothesis import strategies as st
from railsim._base.errors import NoRouteError
from railsim.llm.inference import Inference
from railsim.llm.routing import ExpertRouting
from railsim.serving.steps import Batch
from railsim.serving.traffic import layer_calls
from railsim.workloads import Simulator
from railsim.workloads.ops import Ops

ATTENTIONS = [
    {},
    {"kv_heads": 2},
    {"window": 100, "full_every": 2},
    {"attention_chunk": 64},
    {"kv_rank": 128, "rope_dim": 16},
    {"kv_rank": 128, "rope_dim": 16, "window": 64, "indexer_heads": 4, "indexer_dim": 32},
    {"window": 16, "full_every": 4, "state_size": 4096},
]
LONGEST = 900


@st.composite
def models(draw):
    experts = draw(st.sampled_from([{}, {"experts": 12, "top_k": 2, "expert_ffn": 512}]))
    sizes = {"layers": 4, "hidden": draw(st.sampled_from([512, 8192])), "heads": 8, "vocab": 1000}
    return rs.Model(**sizes, **experts, **draw(st.sampled_from(ATTENTIONS)), seq_len=64, gated=True)


@st.composite
def pools(draw, model, widths=(1, 2, 4, 8)):
    tp, attention_dp = draw(st.sampled_from(widths)), draw(st.booleans())
    dispatches = [None, "all_gather", "all_to_all", "deepep", "deepep_v1"]
    ep = draw(st.sampled_from([1, tp])) if model.experts else 1
    return rs.Deployment(
        tp=tp,
        ep=ep,
        attention_dp=attention_dp,
        replicas=draw(st.integers(1, 2)),
        dispatch=draw(st.sampled_from(dispatches)) if ep == tp > 1 else None,
        step_tokens=draw(st.sampled_from([128, 1000, None])),
        max_batch=draw(st.sampled_from([1, 5, None])),
        precision=draw(st.sampled_from(["bf16", "fp8", "fp4"])),
        software=draw(st.sampled_from(["sglang", "vllm", "trtllm"])),
    )


def with_cache_for(tokens, model, deployment):
    """Servers whose smallest cache holds about so many tokens."""
    gpu, needed = rs.domain("dgx-h100").gpu, []
    for pool in deployment.pools(model):
        one = Inference.of(model, pool, gpu, ExpertRouting())
        spare = (one.cache_room - one.footprint.cache(tokens) - 4096) / one.engine.cache_share
        needed.append(gpu.memory - spare / one.engine.memory_share)
    return rs.domain("dgx-h100", size=4, memory=float(max(needed)))


@st.composite
def setups(draw, apart=(False, True), widths=(1, 2, 4, 8)):
    """A cluster, a model and a deployment, with caches from barely enough to ample."""
    model = draw(models())
    deployment = draw(pools(model, widths))
    if draw(st.sampled_from(apart)):
        deployment = replace(deployment, prefill=draw(pools(model, widths)))
    servers = with_cache_for(draw(st.sampled_from([1, 3, 1000])) * LONGEST, model, deployment)
    return rs.rail_optimized(servers, gpus=32), model, deployment


@st.composite
def tables(draw, most=80):
    count, random = draw(st.integers(1, most)), np.random.default_rng(draw(st.integers(0, 99)))
    longest_answer = draw(st.sampled_from([2, 30, 500]))
    return pl.DataFrame(
        {
            "arrival": random.random(count) * draw(st.sampled_from([0, 0.1, 10])),
            "input_tokens": random.integers(1, 400, count),
            "output_tokens": random.integers(1, longest_answer, count, endpoint=True),
        }
    )


RATES = st.fixed_dictionaries(
    {"speculation": st.sampled_from([0, 0, 1.5]), "prefix_hits": st.sampled_from([0, 0, 0.5, 1])}
)


@given(setup=setups(), table=tables(), clients=st.none() | st.integers(1, 100), rates=RATES)
def test_every_request_finishes_once(setup, table, clients, rates):
    served = rs.serve(*setup, table.with_row_index(), concurrency=clients, **rates)
    done = served.requests
    assert done.select("index", "input_tokens", "output_tokens").equals(
        table.with_row_index().drop("arrival")
    )
    later = done["tpot"].fill_null(0) * (done["output_tokens"] - 1)
    assert done["finish"].to_numpy() == pytest.approx(done["arrival"] + done["ttft"] + later)
    assert done["ttft"].min() > 0 and (done["tpot"] > 0).all()
    assert done["tpot"].is_null().equals(done["output_tokens"] == 1)


@given(setup=setups(), table=tables(), rates=RATES)
def test_the_cache_never_overfills(setup, table, rates):
    served = rs.serve(*setup, table, **rates)
    assert (served.pools["peak_cache"] <= served.pools["cache"]).all()
    cache = served._pools[0].inference.footprint.cache
    longest = (table["input_tokens"] + table["output_tokens"] - 1).max()
    assert served.pools["peak_cache"][0] >= cache(longest)


@given(setup=setups(), table=tables(), clients=st.integers(1, 20))
def test_littles_law_holds(setup, table, clients):
    """Each client has one request in the system, until its last has finished."""
    served = rs.serve(*setup, table, concurrency=clients)
    done = served.requests
    mean_in_system = done["finish"].top_k(clients).sum() / served.time
    rate = served.tokens_per_second / done["output_tokens"].mean()
    stay = (done["ttft"] + done["tpot"].fill_null(0) * (done["output_tokens"] - 1)).mean()
    assert mean_in_system == pytest.approx(rate * stay)


@given(setup=setups(widths=(1, 2, 8)), prompt=st.integers(1, 400), answer=st.integers(1, 500))
def test_one_lone_request_takes_its_prefill_plus_its_decoding_steps(setup, prompt, answer):
    assume(not any(pool.workers > 1 for pool in setup[2].pools(setup[1])))
    lone = rs.request_mix(count=1, input_tokens=prompt, output_tokens=answer, spread=0)
    served = rs.serve(*setup, lone)
    decode, prefill = served._pools[0], served._pools[-1]
    engine, budget = decode.inference.engine, prefill.policy.step_tokens
    ttft = engine.intake + prompt * engine.intake_token
    for first in range(0, prompt, budget):
        chunk = min(budget, prompt - first)
        attention = prefill.inference.prompt_attention(0, prompt) * chunk / prompt
        ttft += prefill.step_seconds(Batch(chunk, first + chunk == prompt, attention, True))[0]
    if prefill is not decode:
        size = ceil(decode.inference.footprint.cache(prompt))
        ttft += prefill.costs.send_latency[0] + size * prefill.costs.send_per_byte[0]
    # Each step here has its own context, and not the mean that `serve` charges.
    contexts = prompt + np.arange(answer - 1)
    reads = decode.inference.step_attention(contexts, contexts + 1, 1)
    decoding = sum(decode.step_seconds(Batch(1, 1, read, False))[0] for read in reads)
    assert served.ttft == pytest.approx(ttft, rel=1e-9)
    assert served.time == pytest.approx(ttft + decoding, rel=1e-5)


def step_by_step(pool, table):
    """The finishes on one worker, with every step played and every sum formed anew."""
    arrival, prompts, answers = (column.to_numpy() for column in table)
    policy, asks, engine = pool.policy, pool.demands(prompts, answers), pool.inference.engine
    received = arrival + engine.intake + prompts * engine.intake_token
    coming, waiting, running = deque(np.argsort(received, kind="stable")), deque(), []
    done, finish, prompt, left, now, seen_until = 0 * answers, {}, None, 0, 0.0, -1.0

    def held(requests):
        return sum(asks.prompt_bytes[r] + done[r] * asks.step_bytes[r] for r in requests)

    def growth():
        return sum(asks.step_bytes[r] for r in running)

    while len(finish) < len(answers):
        if not (running or waiting or prompt is not None or received[coming[0]] <= seen_until):
            now = seen_until = max(now, received[coming[0]])
        while coming and received[coming[0]] <= seen_until:
            waiting.append(coming.popleft())
        partial, preempted = [prompt] * (prompt is not None), False
        while held(running + partial) + growth() > policy.cache_bytes:
            waiting.appendleft((partial or running).pop())
            prompt, preempted = None, True
        room = 0 if preempted else policy.step_tokens - len(running) * policy.mixes_prompts
        tokens, attention, completed = 0, 0.0, []
        while tokens < room and (prompt is not None or waiting):
            if prompt is None:
                admitted = [*running, *completed, waiting[0]]
                to_come = sum((answers[r] - 1 - done[r]) * asks.step_bytes[r] for r in admitted)
                needed = held(admitted) + max(growth(), int(to_come * policy.reserved_share))
                if len(admitted) > policy.max_batch or needed > policy.cache_bytes:
                    break
                prompt = waiting.popleft()
                left = prompts[prompt] + done[prompt]
            chunk = min(left, room - tokens)
            tokens, left = tokens + chunk, left - chunk
            attention += asks.prompt_attention[prompt] * chunk / prompts[prompt]
            if not left:
                completed, prompt = [*completed, prompt], None
        decoding = running if policy.mixes_prompts or not tokens else []
        attention += asks.step_attention[decoding].sum()
        batch = Batch(tokens + len(decoding), len(completed + decoding), attention, bool(tokens))
        # A step is formed while the one before runs, so it has only what came before that began.
        seen_until, now = now, now + pool.step_seconds(batch)[0]
        done[decoding] += 1
        finish |= {r: now for r in running + completed if done[r] == answers[r] - 1}
        running = [r for r in running + completed if r not in finish]
    return [finish[r] for r in range(len(answers))]


@given(setup=setups(apart=[False]), table=tables(most=12))
def test_playing_like_steps_at_once_equals_playing_each(setup, table):
    cluster, model, deployment = setup
    assume(deployment.workers == 1)
    table = table.sort("arrival").with_columns(pl.col("arrival") - pl.min("arrival"))
    served = rs.serve(cluster, model, replace(deployment, replicas=1), table)
    expected = step_by_step(served._pools[0], table)
    assert served.requests["finish"].to_list() == pytest.approx(expected, rel=1e-9)


NETWORKS = st.sampled_from([rs.rail_only, rs.rail_optimized, rs.fat_tree])
ONE = rs.request_mix(count=1, input_tokens=10, output_tokens=2)


@given(
    data=st.data(),
    model=models(),
    build=NETWORKS,
    link=st.sampled_from(["nic_bandwidth", "hb_bandwidth"]),
    factor=st.sampled_from([1.1, 2, 10]),
    oversubscription=st.sampled_from([1, 3]),
    skew=st.sampled_from([0, 1]),
)
def test_a_faster_network_never_slows_a_step(
    data, model, build, link, factor, oversubscription, skew
):
    deployment = data.draw(pools(model, widths=(2, 4, 8)))
    slow = rs.domain("dgx-h100", size=data.draw(st.sampled_from([1, 2, 4])))
    steps = []
    for servers in (slow, rs.domain(slow, **{link: getattr(slow, link) * factor})):
        cluster = build(servers, gpus=16, radix=8, oversubscription=oversubscription)
        try:
            [pool] = rs.serve(cluster, model, deployment, ONE, skew=skew)._pools
        except NoRouteError:
            assume(False)
        batches = [Batch(n, 1, 0, has_prompt) for n in (1, 7, 128) for has_prompt in (False, True)]
        steps.append(np.array([pool.step_seconds(batch) for batch in batches]))
    # NCCL picks a protocol as if it were alone. On a faster network it may pick one that fills more
    # of a link, and then loses where replicas overfill that link together.
    may_lose = oversubscription > 1 and deployment.replicas > 1
    assert (steps[1] <= steps[0] * (1.15 if may_lose else 1 + 1e-9)).all()


@given(data=st.data(), model=models(), build=NETWORKS, share=st.floats(0, 1))
def test_traffic_between_the_timed_sizes_is_near_the_engines(data, model, build, share):
    deployment = replace(data.draw(pools(model, widths=(2, 4, 8))), replicas=1)
    cluster = build(rs.domain("dgx-h100", size=data.draw(st.sampled_from([2, 8]))), gpus=8)
    try:
        served = rs.serve(cluster, model, deployment, ONE)
    except NoRouteError:
        assume(False)
    [pool], [[gpus]], simulator = served._pools, served._gpus, Simulator(cluster)
    counts, [seconds] = pool.traffic.decoding
    tokens, played = counts[-1] ** share, 0.0
    for call in layer_calls(pool.inference, cluster, gpus, has_prompts=False):
        made = (call.on(gpus[None], algorithm) for algorithm in call.algorithms)
        runs = (simulator.play(Ops.single(one, call.size * tokens)) for one in made)
        played += call.layers * min(run.time for run in runs)
    assert np.interp(tokens, counts, seconds) == pytest.approx(played, rel=0.08)
