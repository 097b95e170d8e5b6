"""Describes an operation as chunks, each with an origin and the ranks that want it.

A shard is a piece of the data with one origin and one set of ranks that want it, and it is cut into
chunks. A reduction is described as the spread that mirrors it. For example, a reduce-scatter has
the chunks of an all-gather.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats, ints
from railsim.collectives.request import Request
from railsim.schedules.goals import equal_shards, matrix_regions
from railsim.schedules.sends import areas, regions


class PhaseKind(Enum):
    REDUCE = auto()
    """Each chunk is summed on its way from the ranks to its origin."""
    SPREAD = auto()
    """Each chunk is copied from its origin to the ranks that want it."""


@dataclass(frozen=True, eq=False)
class Chunks:
    """The chunks of an operation. All fields except `per_shard` are by chunk."""

    per_shard: int
    """The number of chunks in the largest shard."""
    origin: Ints
    wanted: Ragged
    """The ranks that want the chunk."""
    region: Floats
    """The part of the operation's data that the chunk is, as in `schedules.sends.regions`."""
    size: Floats
    """In bytes."""
    turn: Floats
    """Where the chunk starts within its shard, from 0 to 1."""

    def __len__(self) -> int:
        return len(self.origin)


class _OperationShards(NamedTuple):
    origin: Ints
    wanted: Ragged
    region: Floats


def phases_of(op: str) -> tuple[PhaseKind, ...]:
    if op == "all_reduce":
        return PhaseKind.REDUCE, PhaseKind.SPREAD
    if op in ("reduce", "reduce_scatter"):
        return (PhaseKind.REDUCE,)
    return (PhaseKind.SPREAD,)


def count_deliveries(request: Request) -> int:
    """Counts the pairs of a shard and a rank that wants it. No phase can have fewer sends."""
    ranks = len(request.gpus)
    if request.shares is not None:
        return int(np.count_nonzero(request.shares))
    if request.op in ("broadcast", "reduce"):
        return ranks - 1
    if request.op == "send_recv":
        return ranks
    return ranks * (ranks - 1)


def largest_shard_bytes(request: Request) -> float:
    if request.shares is not None:
        return request.size * float(request.shares.max())
    if request.op in ("broadcast", "reduce", "send_recv"):
        return request.size
    return request.size / len(request.gpus)


def cut_into_chunks(request: Request, per_shard: int) -> Chunks:
    """Cuts the operation's data into chunks.

    The largest shard gets `per_shard` chunks. The smaller shards of a matrix get fewer.
    """
    shards = _shards_of(request)
    area = areas(shards.region)
    chunks_by_shard = ints(np.ceil(per_shard * area / area.max() * (1 - 1e-9))).clip(1)
    shard = np.repeat(np.arange(len(chunks_by_shard)), chunks_by_shard)
    index_in_shard = Ragged.from_lengths(shard, chunks_by_shard).place_in_row
    count = chunks_by_shard[shard]
    start = floats(index_in_shard / count)
    u0, u1, v0, v1 = shards.region[shard].T
    region = regions(u0, u1, v0 + (v1 - v0) * start, v0 + (v1 - v0) * (index_in_shard + 1) / count)
    # A collective of zero bytes is planned as if it had one byte.
    size = np.maximum(area[shard] / count * max(request.size, 1.0), 1e-30)
    return Chunks(per_shard, shards.origin[shard], shards.wanted.take(shard), region, size, start)


def _shards_of(request: Request) -> _OperationShards:
    n_ranks = len(request.gpus)
    ranks = np.arange(n_ranks)
    if request.shares is not None:
        src, dst = np.nonzero(request.shares)
        region = matrix_regions(request.shares)[src * n_ranks + dst]
        return _OperationShards(src, Ragged.from_matrix(dst[:, None]), region)
    if request.op == "send_recv":
        next_rank = Ragged.from_matrix((ranks[:, None] + 1) % n_ranks)
        return _OperationShards(ranks, next_rank, regions(ranks, ranks + 1))
    if request.op in ("broadcast", "reduce"):
        other_ranks = Ragged.from_rows([np.delete(ranks, request.root)])
        return _OperationShards(ints([request.root]), other_ranks, regions())
    src, dst = np.nonzero(ranks[:, None] != ranks)
    if request.op == "all_to_all":
        region = regions(src, src + 1, dst / n_ranks, (dst + 1) / n_ranks)
        return _OperationShards(src, Ragged.from_matrix(dst[:, None]), region)
    return _OperationShards(
        ranks, Ragged.from_matrix(dst.reshape(n_ranks, -1)), equal_shards(n_ranks)
    )
