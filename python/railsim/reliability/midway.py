"""A fault that strikes while a collective runs."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from railsim._base.checks import instance_of
from railsim._base.columns import Bools, sum_by_bin
from railsim._base.display import Summarized
from railsim._base.errors import InputError, NoRouteError
from railsim._base.progress import Progress
from railsim._base.units import format_time, parse_time
from railsim.fabric import Cluster, Zone, check_cluster
from railsim.workloads import Result, Run, Simulator, collective

_FAILOVER = (
    "A NIC lost one of its ports. The call goes on only if NCCL's failover between ports is "
    "switched on, and by default it is off."
)


@dataclass(frozen=True, repr=False)
class Struck(Summarized):
    """A collective that a fault struck while it ran."""

    time: float
    """From the collective's first start to its end."""
    healthy_time: float
    restarted: bool
    """Whether the fault failed the call, so that it began again on the ranks that survive."""
    notes: tuple[str, ...] = ()

    def _title(self) -> str:
        return f"A collective that {'restarted after' if self.restarted else 'rode out'} a fault"

    def _facts(self) -> dict[str, str]:
        return {"time": format_time(self.time), "without it": format_time(self.healthy_time)}


@Progress("Simulating")
def strike(
    result: Result, damaged: Cluster, *, at: float | str, detection: float | str = 0.0
) -> Struck:
    """How long a collective takes if its cluster turns into `damaged` at a moment of its run.

    All traffic stalls for `detection`, and then what is left goes by the surviving routes. The call
    fails and starts again if it loses a rank, or under `relay="nccl"` all the ports of a NIC.
    """
    request = instance_of("result", result, Result, "rs.collective").request
    before, after = request.cluster.fabric, check_cluster(damaged, "damaged").fabric
    if not np.array_equal(before.src, after.src) or not np.array_equal(before.dst, after.dst):
        raise InputError("damaged is another cluster. Make it from this one with fail or degrade.")
    moment, stall = parse_time("at", at), parse_time("detection", detection)
    if moment >= result.time:
        return Struck(result.time, result.time, restarted=False, notes=result.notes)
    lost_a_port, has_a_port = _ports(result, damaged)
    is_nccl = damaged.relay == "nccl"
    lost_a_nic = is_nccl and (lost_a_port & ~has_a_port).any()
    if (after.gpu_speed[request.gpus] > 0).all() and not lost_a_nic:
        # The call also fails if its schedule has no route left.
        with suppress(NoRouteError):
            rest = Simulator(damaged, result.run.settings).time_to_finish(result.run, moment)
            notes = result.notes + (_FAILOVER,) * bool(is_nccl and lost_a_port.any())
            return Struck(moment + stall + rest, result.time, restarted=False, notes=notes)
    again = _restarted(result, damaged)
    return Struck(moment + stall + again.time, result.time, restarted=True, notes=again.notes)


def _ports(result: Result, damaged: Cluster) -> tuple[Bools, Bools]:
    """For each GPU's NIC: whether a port that the call used is dead, and whether any is alive."""
    fabric, carried = damaged.fabric, result.run.playback.link_bytes
    is_port = (fabric.src < fabric.n_gpus) & (fabric.zone == Zone.NETWORK)
    is_used, is_alive = carried + carried[fabric.reverse] > 0, fabric.bandwidth > 0
    lost, left = (
        sum_by_bin(fabric.src, is_port & some, fabric.n_nodes)
        for some in (is_used & ~is_alive, is_alive)
    )
    return lost > 0, left > 0


def _restarted(result: Result, damaged: Cluster) -> Result | Run:
    request, settings = result.request, result.run.settings
    alive = damaged.fabric.gpu_speed[request.gpus] > 0
    if alive.all():
        return Simulator(damaged, settings).play(*result.run.workloads)
    if request.shares is not None or (
        request.op in ("broadcast", "reduce") and not alive[request.root]
    ):
        raise InputError(
            f"The fault takes GPU {request.gpus[~alive][0]}, without which this {request.op} means "
            "nothing. Run a new one on the GPUs that survive."
        )
    ranks, root = request.gpus[alive], max(int(alive[: request.root + 1].sum()) - 1, 0)
    return collective(damaged, request.op, request.size, ranks=ranks, root=root, **vars(settings))
