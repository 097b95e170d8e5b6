"""A fault that strikes while a collective runs."""

from dataclasses import dataclass

import numpy as np

from railsim._base.checks import instance
from railsim._base.display import Summarized
from railsim._base.errors import InputError
from railsim._base.units import format_time, parse_time
from railsim.fabric import Cluster, check_cluster
from railsim.workloads import Result, Simulator, collective


@dataclass(frozen=True, repr=False)
class Struck(Summarized):
    """A collective that a fault struck while it ran."""

    time: float
    """From the collective's first start to its end."""
    healthy_time: float
    restarted: bool
    """Whether it lost a rank, and so began again on those that survive."""
    notes: tuple[str, ...] = ()

    def _title(self) -> str:
        return f"A collective that {'restarted after' if self.restarted else 'rode out'} a fault"

    def _facts(self) -> dict[str, str]:
        return {"time": format_time(self.time), "without it": format_time(self.healthy_time)}


def strike(
    result: Result, damaged: Cluster, *, at: float | str, detection: float | str = 0.0
) -> Struck:
    """How long a collective takes if its cluster turns into `damaged` at a moment of its run.

    All traffic stalls for `detection`, and then what is left goes by the surviving routes.
    """
    request = instance("result", result, Result, "rs.collective").request
    before, after = request.cluster.fabric, check_cluster(damaged, "damaged").fabric
    if not np.array_equal(before.src, after.src) or not np.array_equal(before.dst, after.dst):
        raise InputError("damaged is another cluster. Make it from this one with fail or degrade.")
    moment, stall = parse_time("at", at), parse_time("detection", detection)
    if moment >= result.time:
        return Struck(result.time, result.time, restarted=False, notes=result.notes)
    if (after.gpu_speed[request.gpus] > 0).all():
        rest = Simulator(damaged, result.run.settings).time_to_finish(result.run, moment)
        return Struck(moment + stall + rest, result.time, restarted=False, notes=result.notes)
    again = _restarted(result, damaged)
    return Struck(moment + stall + again.time, result.time, restarted=True, notes=again.notes)


def _restarted(result: Result, damaged: Cluster) -> Result:
    request, settings = result.request, result.run.settings
    alive = damaged.fabric.gpu_speed[request.gpus] > 0
    if request.shares is not None or (
        request.op in ("broadcast", "reduce") and not alive[request.root]
    ):
        raise InputError(
            f"The fault takes GPU {request.gpus[~alive][0]}, without which this {request.op} means "
            "nothing. Run a new one on the GPUs that survive."
        )
    ranks, root = request.gpus[alive], max(int(alive[: request.root + 1].sum()) - 1, 0)
    return collective(damaged, request.op, request.size, ranks=ranks, root=root, **vars(settings))
