"""The public functions that time one collective, which they play as a workload of one op."""

from collections.abc import Iterable
from dataclasses import replace

import polars as pl
from numpy.typing import ArrayLike

from railsim._base.checks import instance_of
from railsim._base.choices import AlgorithmName, HetcclMechanism, OperationName, RoutingName
from railsim.collectives.backends import check_mechanisms
from railsim.collectives.request import Request
from railsim.engine.settings import Settings
from railsim.fabric import Cluster
from railsim.schedules import Schedule
from railsim.workloads.result import Result
from railsim.workloads.simulator import Simulator


def collective(
    cluster: Cluster,
    op: OperationName,
    size: float | str,
    *,
    ranks: Iterable[int] | None = None,
    root: int = 0,
    algorithm: AlgorithmName | Schedule = "auto",
    routing: RoutingName | None = None,
    seed: int = 0,
    fold: bool = True,
    tolerance: float | None = None,
    without: Iterable[HetcclMechanism] = (),
) -> Result:
    """Simulates one collective operation that has the cluster to itself.

    Args:
        cluster: The cluster to run on.
        op: The operation. With n ranks, each operation gives `size` the meaning that it has in
            nccl-tests:

            - "all_reduce": every rank has `size` bytes, and ends with the sum over all ranks.
            - "all_gather": every rank has a shard of `size` / n bytes, and ends with all the
              shards, which make `size` bytes.
            - "reduce_scatter": every rank has `size` bytes, and ends with one shard of the sum,
              which is `size` / n bytes.
            - "all_to_all": every rank has `size` bytes, of which `size` / n are for each rank.
            - "broadcast": the root has `size` bytes, and every rank ends with a copy.
            - "reduce": every rank has `size` bytes, and the root ends with their sum.
            - "send_recv": every rank sends `size` bytes to the next rank, and the last rank sends
              to the first.
        size: The size in bytes, or a string with a unit such as "1GiB".
        ranks: The GPU of each rank, in rank order. By default all surviving GPUs take part. Rings
            visit domains in this order, as NCCL's rings do.
        root: The rank at which a broadcast starts or a reduce ends. It is an index into `ranks`,
            and not a GPU number.
        algorithm: A `Schedule` to play, or the name of an algorithm.

            - "auto" times the algorithms and protocols that NCCL has, and takes the fastest. If
              none has a route, it takes what a framework could build from NCCL's calls, and a
              note says so. On an ideal cluster it also tries algorithms that NCCL lacks.

            These perform every operation except all_to_all and send_recv:

            - "ring" passes data from rank to rank. There is one ring for each NIC of a domain, or
              enough rings to use every link of a mesh.
            - "hierarchical" runs one stage along the rails and one inside the domains, in turn.
            - "spanning_trees" shares the data among many trees that are grown on the network's
              own graph. "auto" tries it on a torus or any other network that is not a Clos.

            These perform only some operations:

            - "tree" sends along a double binary tree on each rail, which keeps latency low on many
              ranks. It performs all_reduce, broadcast and reduce.
            - "in_switch" has the domain's switch reduce and multicast (NVLS), and on a cluster
              with SHARP the network's switches too. It performs all_reduce, all_gather and
              reduce_scatter.
            - "pat" is NCCL's parallel aggregated trees. It performs all_gather and reduce_scatter,
              with one rank in each domain.
            - "direct" sends between all pairs at once. It performs every operation except
              broadcast and reduce.
            - "two_phase" is Rail-only's all_to_all: inside each domain onto the receiver's rail,
              then a barrier, and then along the rails.
            - "deepep", "deepep_combine" and "deepep_latency" send an all_to_all directly, with the
              overheads of DeepEP's throughput dispatch, its throughput combine, and its
              low-latency kernels. "auto" never takes them.

            These perform any operation across the parts of a cluster from `mixed`, where "auto"
            takes the fastest of the first three:

            - "hetccl" sends from GPU to GPU across the border, and leaves the work inside each
              part to that vendor's library.
            - "openmpi" takes the same stages, but crosses the border through host memory and
              reduces on the CPU.
            - "gloo" is like "openmpi", but sends over TCP and copies whole tensors to the host.
            - "torch_gloo" is Gloo as `torch.distributed` runs it: all traffic passes through the
              hosts, even within one server.
        routing: How traffic is spread over the paths between two NICs. By default the cluster's
            technology decides.

            - "spray" spreads each flow over all shortest paths.
            - "ecmp" hashes each queue pair onto one shortest path, so flows can collide.
            - "nonminimal" also takes longer paths where that is faster, on a network that is not
              a Clos.
        seed: The seed of the hash under "ecmp".
        fold: Whether to play flows that behave alike as one. False plays every flow separately,
            which gives the same answer more slowly.
        tolerance: The relative error allowed in the time, in return for speed, from 0 to 0.5. By
            default the time is exact unless that would take more than about a second. It is then
            within 3%, and a note says so. With 0 it is always exact.
        without: The mechanisms of HetCCL to switch off on a mixed cluster, to see what each gains.

            - "device_to_device" sends straight from GPU to GPU. Without it, data passes over PCIe
              and through host memory at both ends.
            - "border_communicator" lands data on a neighbouring GPU, from where the vendor's
              library adds it. Without it, a CPU adds the data.
            - "spreading" shares the traffic among all border NICs by their speed. Without it, each
              domain uses one NIC.
            - "pipelining" overlaps the stages by cutting the data into up to 64 chunks. Without
              it, the stages run one after another.

    Returns:
        The result, with its `time` in seconds, its `algbw` and `busbw` in bytes per second, and
        the `algorithm` that ran.

    Raises:
        InputError: If an argument is wrong, the algorithm cannot run on these ranks, some ranks
            have no route to each other, or the run is too large to play.

    Example:
        >>> cluster = rs.rail_only("dgx-h100", gpus=32)
        >>> result = rs.collective(cluster, "all_reduce", "1GiB")
        >>> result.algorithm, round(result.time * 1e3, 1)  # milliseconds
        ('in_switch', 6.4)
        >>> ring = rs.collective(cluster, "all_reduce", "1GiB", algorithm="ring")
        >>> round(ring.busbw / 1e9)  # GB/s
        325
    """
    request = Request.checked(cluster, op, size, ranks, root)
    settings = Settings.checked(routing, seed, fold, tolerance)
    operation = request.operation._replace(without=check_mechanisms(without))
    return Simulator(cluster, settings).play_alone(replace(request, operation=operation), algorithm)


def all_to_all_v(
    cluster: Cluster,
    matrix: ArrayLike | pl.DataFrame,
    *,
    ranks: Iterable[int] | None = None,
    algorithm: AlgorithmName = "auto",
    routing: RoutingName | None = None,
    seed: int = 0,
    fold: bool = True,
    tolerance: float | None = None,
) -> Result:
    """Simulates an all-to-all in which each pair of ranks exchanges a different number of bytes.

    Args:
        cluster: The cluster to run on.
        matrix: A square table for up to 8,192 ranks, in which rank `src` sends `matrix[src][dst]`
            bytes to rank `dst`. The diagonal counts toward the result's size, but is not sent.
        ranks: The GPU of each rank, in rank order. By default all surviving GPUs take part.
        algorithm: "auto" takes the fastest algorithm that the software has. "direct" sends between
            all pairs at once, and "two_phase" sends inside the domains and then along the rails.
            "deepep", "deepep_combine" and "deepep_latency" use DeepEP's kernels. "hetccl",
            "openmpi", "gloo" and "torch_gloo" cross the parts of a mixed cluster. `collective`
            explains each. Its other algorithms ("ring", "tree", "hierarchical", "in_switch", "pat"
            and "spanning_trees") have no all-to-all.
        routing: "spray" spreads each flow over all shortest paths, "ecmp" hashes each queue pair
            onto one of them, and "nonminimal" also takes longer paths on a network that is not a
            Clos. By default the cluster's technology decides.
        seed: The seed of the hash under "ecmp".
        fold: Whether to play flows that behave alike as one. False plays every flow separately,
            which gives the same answer more slowly.
        tolerance: The relative error allowed in each finish time, in return for speed. By default
            times are exact unless that would take more than about a second, and are then within
            3%. With 0 they are always exact.

    Returns:
        The result. Its `size` is the largest sum of a row of the matrix, in bytes.

    Example:
        GPU 0 sends 1 GB to GPU 8, which sends 2 GB back through its NIC of 50 GB/s.

        >>> cluster = rs.rail_only("dgx-h100", gpus=16).ideal()
        >>> result = rs.all_to_all_v(cluster, [[0, 1e9], [2e9, 0]], ranks=[0, 8])
        >>> result.size, round(result.time, 3)
        (2000000000.0, 0.04)
    """
    settings = Settings.checked(routing, seed, fold, tolerance)
    request = Request.of_matrix(cluster, matrix, ranks)
    return Simulator(cluster, settings).play_alone(request, algorithm)


def play(
    cluster: Cluster,
    schedule: Schedule,
    size: float | str,
    *,
    ranks: Iterable[int] | None = None,
    routing: RoutingName | None = None,
    seed: int = 0,
    fold: bool = True,
    tolerance: float | None = None,
) -> Result:
    """Times a given schedule on a cluster.

    A synthesized schedule keeps its paths on the fabric that it was made for. On any other fabric,
    its sends are routed like other traffic.

    Args:
        cluster: The cluster to run on.
        schedule: A result's `schedule`, or a schedule from `Schedule.from_sends` or `read_msccl`.
        size: The size in bytes, or a string with a unit such as "1GiB". `collective` says what it
            means for each operation.
        ranks: The GPU of each of the schedule's ranks. By default all surviving GPUs take part.
        routing: "spray" spreads each flow over all shortest paths, "ecmp" hashes each queue pair
            onto one of them, and "nonminimal" also takes longer paths on a network that is not a
            Clos. By default the cluster's technology decides.
        seed: The seed of the hash under "ecmp".
        fold: Whether to play flows that behave alike as one. False plays every flow separately,
            which gives the same answer more slowly.
        tolerance: The relative error allowed in each finish time, in return for speed. By default
            times are exact unless that would take more than about a second, and are then within
            3%. With 0 they are always exact.

    Returns:
        The result, as from `collective`.

    Raises:
        InputError: If the number of ranks is not the schedule's, or some ranks have no route.

    Example:
        A ring that was made for H100 servers, played on A100 servers:

        >>> h100, a100 = (rs.rail_only(name, gpus=16) for name in ("dgx-h100", "dgx-a100"))
        >>> ring = rs.collective(h100, "all_gather", "1GiB", algorithm="ring")
        >>> round(rs.play(a100, ring.schedule, "1GiB").time / ring.time, 1)
        1.9
    """
    made_by = "rs.Schedule.from_sends or rs.read_msccl, or take a result's .schedule"
    instance_of("schedule", schedule, Schedule, made_by)
    settings = Settings.checked(routing, seed, fold, tolerance)
    request = Request.checked(cluster, schedule.op, size, ranks, root=0)
    return Simulator(cluster, settings).play_alone(request, schedule)
