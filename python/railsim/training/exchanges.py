"""One dispatch or combine of an MoE layer, by itself."""

from collections.abc import Iterable
from typing import get_args

from railsim._base.checks import one_of, whole_number
from railsim._base.choices import ExchangeMode, ExchangeOperation, ExchangePrecision, RoutingName
from railsim._base.columns import Ints
from railsim._base.errors import InputError, NoRouteError
from railsim.collectives.deepep import MEASURED, MODES, algorithm_of, deepep_of
from railsim.collectives.rank_grid import RankGrid
from railsim.collectives.request import Request, check_ranks
from railsim.fabric import Cluster, check_cluster
from railsim.fabric.reach import must_change_rails
from railsim.llm.model import Model, as_model
from railsim.llm.volumes import DISPATCH, FP8_WITH_SCALES
from railsim.training.experts import dispatch_of, routing_of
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
    """Times DeepEP's "dispatch" of each rank's `tokens` to their experts, or the "combine" back.

    The result's size is a rank's tokens times `top_k`, in bytes.

    Args:
        ranks: the GPUs that share the experts; by default all that survive.
        mode: "throughput", for training and prefill, crosses to each domain once and forwards
            inside it. "latency", for decoding, sends a copy straight to each expert.
        precision: of a dispatch, "fp8" or "bf16". A combine is in BF16.
        skew, domains_per_token, routing, seed, tolerance: as in `train_step`.
    """
    gpus, model = check_ranks(check_cluster(cluster), ranks), as_model(model)
    op, mode = (
        one_of("op", op, get_args(ExchangeOperation)),
        one_of("mode", mode, get_args(ExchangeMode)),
    )
    is_narrow = (
        one_of("precision", precision, get_args(ExchangePrecision)) == "fp8" and op == DISPATCH
    )
    if not 0 < len(gpus) <= model.experts:
        raise InputError(
            f"{model.name} has {model.experts} experts for {len(gpus):,} ranks. Use a model with "
            "experts, and name at most one GPU for each in ranks."
        )
    settings = Settings.checked(routing, seed, tolerance=tolerance)
    tokens_go = routing_of(model, skew=skew, limit=domains_per_token, seed=settings.seed)
    dispatch = dispatch_of(tokens_go, len(gpus), MODES[mode])
    grid = RankGrid.of(cluster, gpus)
    operation = dispatch.operations(grid, model.top_k)[op]
    numbers = whole_number("tokens", tokens, most=2**40) * model.top_k * model.hidden
    request = Request(cluster, operation, numbers * (FP8_WITH_SCALES if is_narrow else 2.0), gpus)
    if request.spans_partitions:
        raise InputError("DeepEP runs within one vendor's GPUs. Name ranks of one part.")
    # Its kernels wait for the slowest rank.
    call = request.call(algorithm_of(op, dispatch.algorithm))._replace(lockstep=True)
    remarks = (*_forwarding(cluster, gpus, mode), *_accuracy(cluster, mode))
    run = Simulator(cluster, settings).play(Ops.lone(call, request.size))
    return Result(request, run, remarks=remarks)


def _forwarding(cluster: Cluster, gpus: Ints, mode: ExchangeMode) -> tuple[str, ...]:
    """Refuses or notes an exchange that must change rails where they do not meet."""
    if mode != "latency" or not must_change_rails(cluster, gpus):
        return ()
    if cluster.relay == "nccl":
        raise NoRouteError(
            f"DeepEP's latency kernels send across rails, and there is no route for that on "
            f"{cluster.name}. Use mode='throughput', which keeps to the rails as DeepEP V2 does "
            "when decoding, or a network whose rails meet, or assume relay='domain'."
        )
    return ("This assumes that the latency kernels forward between rails, which DeepEP's do not.",)


def _accuracy(cluster: Cluster, mode: ExchangeMode) -> tuple[str, ...]:
    if not cluster.has_overheads:
        return ()
    if cluster.domain.name not in MEASURED:
        name = cluster.domain.name
        return (f"No measurement backs DeepEP's {mode} mode on {name}: it borrows the H100's.",)
    error = deepep_of(MODES[mode]).left_out_error
    return (f"Exchanges like this that the fit never saw were off by a median of {error:.0%}.",)
