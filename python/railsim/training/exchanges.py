"""`expert_exchange`: one dispatch or combine of an MoE layer, with no other traffic."""

from collections.abc import Iterable
from typing import get_args

from railsim._base.checks import one_of, whole_number
from railsim._base.choices import ExchangeMode, ExchangeOperation, ExchangePrecision, RoutingName
from railsim._base.columns import Ints
from railsim._base.errors import InputError, NoRouteError
from railsim._base.notes import EvidenceNote, ProblemNote
from railsim.collectives.deepep import (
    ALGORITHM_OF_MODE,
    MEASURED_DOMAINS,
    deepep_algorithm,
    deepep_of,
)
from railsim.collectives.rank_grid import RankGrid
from railsim.collectives.request import Request, check_ranks
from railsim.fabric import Cluster, check_cluster
from railsim.fabric.reach import must_change_rails
from railsim.llm.model import Model, as_model
from railsim.llm.volumes import DISPATCH, FP8_WITH_SCALES
from railsim.training.experts import expert_dispatch, expert_routing
from railsim.workloads import Result, Settings, Simulator
from railsim.workloads.ops import Ops


def expert_exchange(
    cluster: Cluster,
    model: Model | str,
    op: ExchangeOperation = DISPATCH,
    *,
    tokens: int,
    ranks: Iterable[int] | None = None,
    mode: ExchangeMode = "throughput",
    precision: ExchangePrecision = "fp8",
    skew: float = 0.0,
    domains_per_token: int | None = None,
    routing: RoutingName | None = None,
    seed: int = 0,
    tolerance: float | None = None,
) -> Result:
    """Times one exchange of an MoE layer's tokens by DeepEP.

    Args:
        cluster: The cluster to run on.
        model: A `Model` with experts, or a name that `rs.model` knows.
        op: "dispatch" sends tokens to their experts, and "combine" brings the outputs back.
        tokens: The number of tokens on each rank.
        ranks: The GPUs that divide the experts among them. There may be no more GPUs than experts.
            The default is all GPUs that have not failed.
        mode: Which of DeepEP's kernels run. "throughput" is for training and prefill. It sends a
            token to each domain once, and forwards it inside the domain. "latency" is for
            decoding. It sends a copy straight to each expert, and so needs a path between rails.
        precision: The format of dispatched tokens, "fp8" or "bf16". A combine is always in BF16.
        skew: How unevenly tokens pick experts. The experts' popularity is log-normal, and this is
            the standard deviation of its logarithm. The default of 0 is even.
        domains_per_token: The most domains in which a token's experts may lie. By default only the
            model's `groups_per_token` limits them.
        routing: How traffic is spread over the paths between two NICs. "spray" uses all shortest
            paths, "ecmp" hashes each queue pair onto one of them, and "nonminimal" also
            uses longer paths on a network that is not a Clos. By default the cluster's technology
            decides.
        seed: The seed for the experts' popularity and for hashing.
        tolerance: The relative error that is accepted in return for a faster simulation of very
            many flows, as in `collective`.

    Returns:
        The same kind of result as `collective` gives, with `time` in seconds. Its `size` is the
        bytes of one rank's tokens times the model's `top_k`.

    Raises:
        InputError: The "latency" kernels must cross between rails that do not meet. On a cluster
            that was built with `relay="domain"`, they are timed as if they forwarded at no extra
            cost, and `notes` says so.

    Example:
        >>> cluster = rs.rail_only("dgx-h100", gpus=32)
        >>> dispatch = rs.expert_exchange(cluster, "deepseek-v3", "dispatch", tokens=4096)
        >>> f"{dispatch.time * 1e3:.1f} ms"
        '1.7 ms'
    """
    gpus = check_ranks(check_cluster(cluster), ranks)
    model = as_model(model)
    op = one_of("op", op, get_args(ExchangeOperation))
    mode = one_of("mode", mode, get_args(ExchangeMode))
    precision = one_of("precision", precision, get_args(ExchangePrecision))
    if not 0 < len(gpus) <= model.experts:
        raise InputError(
            f"{model.name} has {model.experts} experts for {len(gpus):,} ranks. Use a model with "
            "experts, and name no more GPUs in ranks than it has experts."
        )
    settings = Settings.checked(routing, seed, tolerance=tolerance)
    token_routing = expert_routing(model, skew=skew, limit=domains_per_token, seed=settings.seed)
    dispatch = expert_dispatch(token_routing, len(gpus), ALGORITHM_OF_MODE[mode])
    operation = dispatch.operations(RankGrid.of(cluster, gpus), model.top_k)[op]
    elements = whole_number("tokens", tokens, most=2**40) * model.top_k * model.hidden
    element_bytes = FP8_WITH_SCALES if op == DISPATCH and precision == "fp8" else 2.0
    request = Request(cluster, operation, elements * element_bytes, gpus)
    if request.spans_partitions:
        raise InputError(
            "DeepEP runs within one vendor's GPUs. Name ranks in one part of the mixed cluster."
        )
    # DeepEP's kernels wait for the slowest rank.
    call = request.call(deepep_algorithm(op, dispatch.algorithm))._replace(lockstep=True)
    notes = (*_check_crossing_rails(cluster, gpus, mode), *_accuracy_notes(cluster, mode))
    run = Simulator(cluster, settings).play(Ops.single(call, request.size))
    return Result(request, run, remarks=notes)


def _check_crossing_rails(cluster: Cluster, gpus: Ints, mode: ExchangeMode) -> tuple[str, ...]:
    """Refuses an exchange between rails that do not meet, or returns a note if GPUs may relay."""
    if mode != "latency" or not must_change_rails(cluster, gpus):
        return ()
    if cluster.relay == "nccl":
        raise NoRouteError(
            f"DeepEP's latency kernels send across rails, and there is no route for that on "
            f"{cluster.name}. Use mode='throughput', which keeps to the rails as DeepEP V2 does "
            "when decoding, or a network whose rails meet, or assume relay='domain'."
        )
    note = "This assumes that DeepEP's latency kernels forward between rails, which they cannot do."
    return (ProblemNote(note),)


def _accuracy_notes(cluster: Cluster, mode: ExchangeMode) -> tuple[str, ...]:
    if not cluster.has_overheads:
        return ()
    if cluster.domain.name in MEASURED_DOMAINS:
        error = deepep_of(ALGORITHM_OF_MODE[mode]).left_out_error
        note = (
            f"Against published runs that were left out of railsim's fit, DeepEP's {mode} mode had "
            f"a median error of {error:.0%}."
        )
    else:
        note = (
            f"No measurement backs DeepEP's {mode} mode on {cluster.domain.name}, so railsim uses "
            "the constants that were fitted on the H100."
        )
    return (EvidenceNote(note),)
