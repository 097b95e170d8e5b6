"""Times a collective that a fault strikes while it runs."""

from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

import numpy as np

from railsim._base.checks import instance_of, one_of
from railsim._base.choices import OperationName
from railsim._base.columns import Bools, sum_by_bin
from railsim._base.display import Summarized
from railsim._base.errors import InputError, NoRouteError
from railsim._base.notes import ProblemNote, merge_notes
from railsim._base.progress import Progress
from railsim._base.units import format_time, parse_time
from railsim.fabric import Cluster, Zone, check_cluster
from railsim.workloads import Result, Run, Simulator, collective

_NEEDS_FAILOVER = ProblemNote(
    "A NIC lost one of its ports. The collective goes on only if NCCL's failover between ports is "
    "switched on, and by default it is off."
)


@dataclass(frozen=True, repr=False)
class Struck(Summarized):
    """The outcome of a collective that a fault struck while it ran, as `rs.strike` gives it.

    Attributes:
        time: The seconds from the collective's first start to its end, with any stall and restart.
        healthy_time: The seconds that the collective takes without the fault.
        restarted: Whether the fault failed the call, so that it began again on the surviving ranks.
        notes: What the time rests on, the most important first.

    Example:
        >>> cluster = rs.rail_only("dgx-h100", gpus=16)
        >>> healthy = rs.collective(cluster, "all_reduce", "1GiB")
        >>> struck = rs.strike(healthy, cluster.fail(gpus=[3]), at="2ms")
        >>> struck.restarted, struck.time > struck.healthy_time
        (True, True)
    """

    time: float
    healthy_time: float
    restarted: bool
    notes: tuple[str, ...] = ()

    def _title(self) -> str:
        return f"With the fault, the collective takes {format_time(self.time)}"

    def _facts(self) -> dict[str, str]:
        return {
            "without the fault": format_time(self.healthy_time),
            "restarted": "yes" if self.restarted else "no",
        }


@Progress("Simulating")
def strike(
    result: Result, damaged: Cluster, *, at: float | str, detection: float | str = 0.0
) -> Struck:
    """Times a collective whose cluster suffers a fault in the middle of the run.

    All traffic stalls until the fault is detected. Each stage of the collective then goes on over
    the surviving routes, from where its least advanced flow was.

    The collective fails and starts again on the surviving ranks if it loses a rank, or if its
    schedule has no route left. Under `relay="nccl"` it also starts again if a NIC that it uses
    loses all of its ports. A NIC that keeps a second port goes on, and `notes` then says that this
    needs NCCL's failover, which is off by default.

    Args:
        result: The collective without the fault, as `rs.collective` gives it.
        damaged: The same cluster with the fault, from `Cluster.fail` or `Cluster.degrade`.
        at: How long after the collective's start the fault strikes, in seconds or as text such as
            "2ms". A fault that comes after the collective's end changes nothing.
        detection: How long all traffic stalls before the fault is detected.

    Returns:
        A `Struck`, with the whole `time` in seconds, the `healthy_time`, and whether the collective
        was `restarted`.

    Raises:
        InputError: If `damaged` is a different cluster, if the fault cuts ranks off, or if it takes
            a rank that the collective cannot do without, such as the root of a broadcast.

    Example:
        One NIC of eight drops to half speed when the collective is half done.

        >>> cluster = rs.rail_only("dgx-h100", gpus=16).ideal()
        >>> healthy = rs.collective(cluster, "all_to_all", "1GB")
        >>> damaged = cluster.degrade(nics={3: 0.5})
        >>> struck = rs.strike(healthy, damaged, at="5ms", detection="1ms")
        >>> round(healthy.time * 1e3, 1), round(struck.time * 1e3, 1), struck.restarted
        (10.0, 11.3, False)
    """
    request = instance_of("result", result, Result, "rs.collective").request
    before = request.cluster.fabric
    after = check_cluster(damaged, "damaged").fabric
    if not np.array_equal(before.src, after.src) or not np.array_equal(before.dst, after.dst):
        raise InputError(
            "damaged is another cluster than the collective ran on. Make it from that cluster with "
            "fail or degrade."
        )
    fault_time = parse_time("at", at)
    resume_time = fault_time + parse_time("detection", detection)
    if fault_time >= result.time:
        return Struck(result.time, result.time, restarted=False, notes=result.notes)

    lost_a_used_port, has_a_live_port = _port_states(result, damaged)
    is_plain_nccl = damaged.relay == "nccl"
    loses_a_nic = is_plain_nccl and (lost_a_used_port & ~has_a_live_port).any()
    loses_a_rank = not (after.gpu_speed[request.gpus] > 0).all()
    if not (loses_a_rank or loses_a_nic):
        # If the schedule has no route left, the collective restarts after all.
        with suppress(NoRouteError):
            simulator = Simulator(damaged, result.run.settings)
            time = float(resume_time + simulator.time_to_finish(result.run, fault_time))
            notes = result.notes
            if is_plain_nccl and lost_a_used_port.any():
                notes = merge_notes(notes, [_NEEDS_FAILOVER])
            return Struck(time, result.time, restarted=False, notes=notes)
    rerun = _restart(result, damaged)
    return Struck(resume_time + rerun.time, result.time, restarted=True, notes=rerun.notes)


def _port_states(result: Result, damaged: Cluster) -> tuple[Bools, Bools]:
    """Says for each NIC whether a port that the call used is dead, and whether any is alive."""
    fabric = damaged.fabric
    link_bytes = result.run.playback.link_bytes
    is_port = (fabric.src < fabric.n_gpus) & (fabric.zone == Zone.NETWORK)
    is_used = link_bytes + link_bytes[fabric.reverse] > 0
    is_alive = fabric.bandwidth > 0
    used_ports_lost = sum_by_bin(fabric.src, is_port & is_used & ~is_alive, fabric.n_nodes)
    live_ports = sum_by_bin(fabric.src, is_port & is_alive, fabric.n_nodes)
    return used_ports_lost > 0, live_ports > 0


def _restart(result: Result, damaged: Cluster) -> Result | Run:
    """Plays the collective from its start, on the ranks that survive."""
    request = result.request
    settings = result.run.settings
    is_alive = damaged.fabric.gpu_speed[request.gpus] > 0
    if is_alive.all():
        return Simulator(damaged, settings).play(*result.run.workloads)
    has_traffic_matrix = request.shares is not None
    loses_root = request.op in ("broadcast", "reduce") and not is_alive[request.root]
    if has_traffic_matrix or loses_root:
        raise InputError(
            f"The fault takes GPU {request.gpus[~is_alive][0]}, and this {request.op} cannot "
            "restart without it. Run a new collective on the GPUs that survive."
        )
    new_root = max(int(is_alive[: request.root + 1].sum()) - 1, 0)
    op = one_of("op", request.op, get_args(OperationName))
    survivors = request.gpus[is_alive]
    return collective(damaged, op, request.size, ranks=survivors, root=new_root, **vars(settings))
