"""An operation as chunks, each with an origin and the ranks that want it.

A reduction is planned as the spread that mirrors it.
"""

from dataclasses import dataclass

import numpy as np

from railsim._base.columns import Floats, Ints, Ragged, floats, ints
from railsim.collectives.request import Request
from railsim.schedules.goals import bands, matrix_regions
from railsim.schedules.sends import areas, regions


@dataclass(frozen=True, eq=False)
class Chunks:
    per_shard: int
    origin: Ints
    wanted: Ragged
    region: Floats
    size: Floats
    turn: Floats
    """How far through its shard each lies, from 0 to 1."""

    def __len__(self) -> int:
        return len(self.origin)


def directions(op: str) -> tuple[bool, ...]:
    """Whether each phase of an operation sums, or spreads."""
    return (True, False) if op == "all_reduce" else (op in ("reduce", "reduce_scatter"),)


def count_deliveries(request: Request) -> int:
    """The fewest sends that a phase can have, with one chunk a shard."""
    ranks = len(request.gpus)
    if request.shares is not None:
        return int(np.count_nonzero(request.shares))
    return {"broadcast": ranks - 1, "reduce": ranks - 1, "send_recv": ranks}.get(
        request.op, ranks * (ranks - 1)
    )


def shard_size(request: Request) -> float:
    if request.shares is not None:
        return request.size * float(request.shares.max())
    is_whole = request.op in ("broadcast", "reduce", "send_recv")
    return request.size / (1 if is_whole else len(request.gpus))


def cut(request: Request, per_shard: int) -> Chunks:
    """Cuts the operation's data into chunks.

    The largest shard gets `per_shard` chunks, and a smaller one of a matrix fewer.
    """
    origin, wanted, region = _shards(request)
    area = areas(region)
    counts = ints(np.ceil(per_shard * area / area.max() * (1 - 1e-9))).clip(1)
    pieces = Ragged.from_lengths(np.repeat(np.arange(len(counts)), counts), counts)
    shard, count = pieces.values, counts[pieces.values]
    u0, u1, v0, v1 = region[shard].T
    turn = floats(pieces.place_in_row / count)
    cuts = regions(
        u0, u1, v0 + (v1 - v0) * turn, v0 + (v1 - v0) * (pieces.place_in_row + 1) / count
    )
    # A collective of no bytes is planned as one of a single byte.
    size = np.maximum(area[shard] / count * max(request.size, 1.0), 1e-30)
    return Chunks(per_shard, origin[shard], wanted.take(shard), cuts, size, turn)


def _shards(request: Request) -> tuple[Ints, Ragged, Floats]:
    count = len(request.gpus)
    ranks = np.arange(count)
    if request.shares is not None:
        src, dst = np.nonzero(request.shares)
        region = matrix_regions(request.shares)[src * count + dst]
        return src, Ragged.from_matrix(dst[:, None]), region
    if request.op == "send_recv":
        return ranks, Ragged.from_matrix((ranks[:, None] + 1) % count), regions(ranks, ranks + 1)
    if request.op in ("broadcast", "reduce"):
        return ints([request.root]), Ragged.from_rows([np.delete(ranks, request.root)]), regions()
    src, dst = np.nonzero(ranks[:, None] != ranks)
    if request.op == "all_to_all":
        region = regions(src, src + 1, dst / count, (dst + 1) / count)
        return src, Ragged.from_matrix(dst[:, None]), region
    return ranks, Ragged.from_matrix(dst.reshape(count, -1)), bands(count)
