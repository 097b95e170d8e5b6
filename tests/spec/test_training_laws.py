from dataclasses import replace
from unittest import mock

import numpy as np
import polars as pl
import pytest
import railsim as rs
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from railsim._base.divisors import divisors
from railsim._base.errors import NoRouteError
from railsim.formats.traces.rank import NodeWaits
from railsim.llm.refusals import refusals
from railsim.traces.order import topological_order
from strategies import clusters, flat_clusters, routings

ORDERS = st.permutations(["tp", "cp", "dp", "pp"])


@st.composite
def jobs(draw):
    """A cluster, a model and a plan: domains that degrees do not divide, uneven stages and all."""
    tp, cp, dp, pp = (draw(st.sampled_from(n)) for n in ([1, 2, 4], [1, 2], [1, 2, 3], [1, 2, 3]))
    experts = 12 * draw(st.booleans())
    v, microbatch = draw(st.integers(1, 2)), draw(st.integers(1, 2))
    model = rs.Model(
        layers=draw(st.integers(max(pp * v, 2), 9)),
        hidden=draw(st.sampled_from([256, 8192])),
        heads=8,
        seq_len=draw(st.sampled_from([128, 2048, 2**18])),
        vocab=1000,
        gated=draw(st.booleans()),
        experts=experts,
        top_k=2 * bool(experts),
    )
    spreads = [n for n in (1, 2, 3, 4, 6, 12) if tp * cp * dp % n == 0 and (experts or n == 1)]
    plan = rs.Plan(
        tp=tp,
        cp=cp,
        dp=dp,
        pp=pp,
        ep=draw(st.sampled_from(spreads)),
        global_batch=dp * microbatch * draw(st.integers(1, 7)),
        microbatch=microbatch,
        interleave=v,
        recompute=draw(st.sampled_from(["none", "selective", "full"])),
        sequence_parallel=draw(st.booleans()),
        zero=draw(st.integers(0, 3)),
        overlap=draw(st.sets(st.sampled_from(["tp", "cp", "ep", "pp", "dp"]))),
        precision=draw(st.sampled_from(["bf16", "fp8"])),
        placement=draw(ORDERS),
        cuda_graphs=draw(st.sampled_from(["none", "partial", "full"])),
        fused_experts=draw(st.booleans()),
        fp8_dispatch=draw(st.booleans()),
    )
    base = draw(st.sampled_from(["dgx-a100", "dgx-h100", "mi300x"]))
    unit = rs.domain(base, size=draw(st.sampled_from([1, 4, 6, 8])))
    build = draw(st.sampled_from([rs.rail_only, rs.rail_optimized, rs.fat_tree]))
    cluster = build(unit, gpus=-(-plan.n_gpus // unit.size) * unit.size, radix=8)
    return cluster.ideal() if draw(st.booleans()) else cluster, model, plan


@given(job=jobs(), method=st.sampled_from(["analytic", "simulate"]))
def test_utilization_never_exceeds_one_and_no_part_is_negative(job, method):
    step = rs.train_step(*job, method=method)
    assert 0 < step.mfu <= step.hfu <= 1
    assert step.time_breakdown["time"].min() >= 0
    assert step.memory_breakdown["bytes"].sum() == pytest.approx(step.memory)
    assert len(np.unique(step.gpus)) == step.plan.n_gpus


@given(job=jobs())
def test_the_parts_of_a_step_sum_to_the_time_of_its_workload(job):
    """The parts are measured along one stage, and the whole by another run of the engine."""
    step = rs.train_step(*job)
    run = rs.simulate(job[0], step.workload)
    assert step.time == pytest.approx(run.time, rel=1e-9)
    assert step.time_breakdown["time"].sum() == pytest.approx(run.time, rel=1e-9)
    updates = run.ops.filter(tag="optimizer")
    optimizer = step.time_breakdown.filter(part="optimizer")["time"].item()
    assert optimizer == pytest.approx(run.time - updates["start"].min(), abs=1e-12 * run.time)


@given(job=jobs())
def test_a_steps_traffic_verifies_and_respects_its_bound(job):
    run = rs.simulate(job[0], rs.train_step(*job, method="analytic").workload)
    assert all(schedule.verify() is None for schedule in run.schedules)
    assert 0 < run.lower_bound <= run.time * (1 + 1e-9)


@given(job=jobs())
def test_a_step_with_no_pipeline_and_no_overlap_is_its_ops_one_after_another(job):
    """Under full CUDA graphs there is no wait for the host, beside which tokens would move."""
    cluster, model, plan = job
    plan = replace(plan, pp=1, interleave=1, overlap=(), cuda_graphs="full")
    step = rs.train_step(cluster, model, plan)
    ops = rs.simulate(cluster, step.workload).ops
    took = ops.group_by(part=pl.col("tag").replace(["forward", "backward"], "compute")).agg(
        time=(pl.col("finish") - pl.col("start")).sum()
    )
    parts = step.time_breakdown.filter(pl.col("part").is_in(took["part"].to_list()))
    assert dict(parts.select("part", "time").rows()) == pytest.approx(dict(took.rows()))
    assert took["time"].sum() == pytest.approx(step.time)


@given(job=jobs(), kind=st.sampled_from(["tp", "cp", "ep", "pp", "dp"]))
def test_allowing_overlap_costs_at_most_two_percent(job, kind):
    """Overlapping ep also takes time on the host, and only full CUDA graphs make that free."""
    cluster, model, plan = job
    plan = replace(plan, cuda_graphs="full") if kind == "ep" else plan
    without, allowed = (
        rs.train_step(cluster, model, replace(plan, overlap=overlap)).time
        for overlap in ({*plan.overlap} - {kind}, {*plan.overlap, kind})
    )
    assert allowed <= 1.02 * without


@given(job=jobs(), method=st.sampled_from(["analytic", "simulate"]))
def test_each_wider_scope_of_cuda_graphs_is_no_slower(job, method):
    cluster, model, plan = job
    none, partial, full = (
        rs.train_step(cluster, model, replace(plan, cuda_graphs=scope), method=method).time
        for scope in ("none", "partial", "full")
    )
    assert full <= 1.001 * partial and partial <= 1.001 * none


@given(job=jobs(), dispatch=st.sampled_from(["all_to_all", "deepep", "hybridep"]))
def test_megatrons_flags_for_a_plan_read_back_as_the_same_step(job, dispatch):
    cluster, model, plan = job
    # These are what no flag says.
    plan = replace(plan, dispatch=dispatch if plan.ep > 1 else "all_to_all", placement=None)
    plan = replace(
        plan, fp8_dispatch=False, sequence_parallel=plan.sequence_parallel or plan.tp == 1
    )
    plan = replace(plan, overlap={*plan.overlap, *["dp"] * (plan.zero > 1)}, gradients="fp32")
    assume(not refusals(plan, model) and model.expert_ffn % plan.tp == 0)
    shape = (
        f"--num-layers {model.layers} --hidden-size {model.hidden} --num-attention-heads 8 "
        f"--seq-length {model.seq_len} --vocab-size 1000 --num-experts {model.experts}"
    )
    read = rs.read_job(f"{shape} {rs.megatron_flags(model, plan)}", gpus=plan.n_gpus).plan
    written, again = (rs.train_step(cluster, model, one, method="analytic") for one in (plan, read))
    assert (again.time, again.memory) == pytest.approx((written.time, written.memory), rel=1e-9)


@given(job=jobs())
def test_traffic_sums_to_the_closed_form_volumes(job):
    cluster, model, plan = job
    traffic = rs.train_step(*job, method="analytic").traffic
    sent = dict(traffic.group_by("kind").sum().select("kind", "bytes").iter_rows())
    tp, cp, dp, pp = plan.degrees
    passes = 3 if plan.recompute == "full" else 2
    activations = 2 * plan.global_batch * model.seq_len * model.hidden
    expert_tp = tp // np.gcd(tp, plan.ep)
    routed = model.moe_layers * model.experts * model.expert_parameters
    final_norm = model.hidden * (1 + model.bias)
    second_copy = model.vocab * model.hidden * (model.tied_embeddings and pp > 1)
    shared = model.parameters - routed - final_norm + second_copy
    # An ideal cluster has the paper's traffic: gradients of two bytes, and nothing gathered twice.
    m, summed = plan.microbatches, 2 if cluster.is_ideal else 4
    weight_bytes = [2 * summed, 2 + summed, 2 + summed * m, (4 + summed) * m][plan.zero]
    regathers = plan.sequence_parallel and not cluster.is_ideal
    tp_calls = (2 * passes + regathers) * (1 if model.experts else 2)
    gathered = 2 * passes * (model.top_k if plan.ep > 1 else 1) * bool(model.experts)
    dispatch = (1 + 4 / 128) / 2 if plan.fp8_dispatch else 1
    expected = {
        "tp": model.layers * activations * (tp_calls * (tp - 1) + gathered * (expert_tp - 1)),
        "cp": 3 * model.layers * 2 * activations * (cp - 1),
        "ep": passes
        * (1 + dispatch)
        * model.moe_layers
        * model.top_k
        * activations
        * (1 - 1 / plan.ep),
        "pp": 2 * (pp * plan.interleave - 1) * activations * (pp > 1),
        "dp": weight_bytes
        * (shared * (cp * dp - 1) + routed * (tp * cp * dp / (plan.ep * expert_tp) - 1)),
    }
    assert sent == pytest.approx({kind: size for kind, size in expected.items() if size})
    assert (traffic["src"] != traffic["dst"]).all()


@given(pp=st.integers(1, 8), v=st.integers(1, 4), rounds=st.integers(1, 4), spare=st.integers(0, 7))
def test_with_equal_stages_and_free_communication_the_bubble_is_p_less_one_over_v_m(
    pp, v, rounds, spare
):
    m = rounds * pp + spare
    free = rs.rail_only(rs.domain("dgx-h100", hb_bandwidth=1e23), gpus=8).ideal()
    model = rs.Model(layers=pp * v, hidden=16_384, heads=8, seq_len=2048, vocab=1)
    step = rs.train_step(free, model, rs.Plan(pp=pp, interleave=v, global_batch=m))
    parts = dict(step.time_breakdown.select("part", "time").iter_rows())
    assert parts["bubble"] / parts["compute"] == pytest.approx((pp - 1) / (v * m), abs=1e-4)


def written_by_hand(ops):
    """The same ops, through the public methods of a workload."""
    workload, numbers = rs.Workload(), {}
    for op in topological_order(NodeWaits(ops.after.row_of_value, ops.after.values), len(ops)):
        call, amount = ops.calls[ops.call[op]], ops.amount[op]
        kind, shares = call.operation.op, call.operation.shares
        after = [numbers[earlier] for earlier in ops.after[op]]
        if kind == "compute":
            numbers[op] = workload.compute(call.groups[0], amount, after=after)
        elif kind == "send":
            numbers[op] = workload.send(
                *call.groups.T, amount, algorithm=call.algorithm, after=after
            )
        else:
            size = amount if shares is None else amount * shares
            options = {"algorithm": call.algorithm, "lockstep": call.lockstep, "after": after}
            numbers[op] = workload.collective(kind, size, ranks=call.groups, **options)
    return workload


@settings(max_examples=30)
@given(job=jobs(), dispatch=st.sampled_from(["all_to_all", "deepep"]))
def test_a_user_can_write_every_op_of_a_step(job, dispatch):
    cluster, model, plan = job
    step = rs.train_step(cluster, model, replace(plan, dispatch=dispatch))
    again = rs.simulate(cluster, written_by_hand(step.workload.columns()))
    assert again.time == pytest.approx(step.time, rel=1e-9)


@st.composite
def steps_on_any_clos(draw):
    """`train_step`'s arguments, on thin, damaged, hashed and oddly wired networks too."""
    cluster = draw(clusters(max_gpus=64) | clusters(max_gpus=64, faults=True))
    # On an ideal cluster the closed form is the paper's, which has one algorithm for all gathers.
    assume(not cluster.is_ideal and cluster.fabric.gpu_speed.all())
    tp = draw(st.sampled_from([n for n in (1, 2, 4, 8) if cluster.domain.size % n == 0]))
    pp = draw(st.sampled_from([n for n in (1, 2, 3, 4) if cluster.n_gpus // tp % n == 0]))
    dp, experts = cluster.n_gpus // (tp * pp), 48 * draw(st.booleans())
    hidden = draw(st.sampled_from([2048, 8192]))
    model = rs.Model(
        layers=12,
        hidden=hidden,
        heads=16,
        seq_len=2048,
        vocab=1000,
        experts=experts,
        top_k=min(experts, 2),
    )
    plan = rs.Plan(
        tp=tp,
        pp=pp,
        dp=dp,
        ep=draw(st.sampled_from(divisors(np.gcd(dp * tp, experts or 1)))),
        global_batch=dp * pp * draw(st.integers(1, 3)),
        zero=draw(st.integers(0, 3)),
        overlap=draw(st.sampled_from([(), ("dp",), ("dp", "tp", "pp")])),
    )
    scattered = st.permutations(range(cluster.n_gpus))
    options = {"routing": draw(routings), "gpus": draw(st.none() | st.none() | scattered)}
    return {"cluster": cluster, "model": model, "plan": plan} | options


def closed_form_over_engine(step):
    try:
        played = rs.train_step(**step)
    except NoRouteError:
        assume(False)
    return rs.train_step(**step, method="analytic").time / played.time


@given(step=steps_on_any_clos())
def test_where_no_two_calls_run_at_once_the_closed_form_is_the_engines_time(step):
    plan = step["plan"]
    changes = {"pp": 1, "dp": plan.dp * plan.pp, "zero": min(plan.zero, 1), "overlap": ()}
    ratio = closed_form_over_engine(step | {"plan": replace(plan, **changes)})
    assert ratio == pytest.approx(1, rel=0.01)


@given(step=steps_on_any_clos())
def test_on_any_clos_the_closed_form_is_near_the_engine(step):
    assert 0.5 <= closed_form_over_engine(step) <= 1.6


@settings(max_examples=15)
@given(cluster=flat_clusters())
def test_the_closed_form_gives_no_answer_on_a_graph(cluster):
    plan = rs.Plan(dp=cluster.n_gpus, global_batch=cluster.n_gpus)
    with pytest.raises(rs.InputError, match="Use method='simulate'"):
        rs.train_step(cluster, "llama3-8b", plan, method="analytic")
    with pytest.raises(rs.InputError, match="Use method='simulate'"):
        rs.best_plans(cluster, "llama3-8b", global_batch=64, method="analytic")


@settings(max_examples=20)
@given(job=jobs(), microbatches=st.integers(24, 40))
def test_a_step_extended_from_two_shorter_ones_is_near_the_whole_step(job, microbatches):
    cluster, model, plan = job
    plan = replace(plan, global_batch=plan.dp * plan.microbatch * microbatches)
    whole = rs.train_step(cluster, model, plan)
    with mock.patch("railsim.training.playback.LONG_STEP", 1):
        extended = rs.train_step(cluster, model, plan)
    assert extended.timeline.height < whole.timeline.height
    assert extended.time == pytest.approx(whole.time, rel=0.05)
