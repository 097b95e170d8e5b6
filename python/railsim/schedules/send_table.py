"""A user's own algorithm, from a table of who sends which chunk to whom in each step."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from railsim._base.checks import table_with_columns
from railsim._base.columns import Ints, Ragged, ints
from railsim._base.errors import InputError
from railsim.schedules.goals import PAIRWISE
from railsim.schedules.send_graph import SendGraph
from railsim.schedules.sends import Effect, Sends, regions

MAX_SENDS = 5_000_000
MAX_CHUNKS = 2**20
_SHARDED = ("all_gather", "reduce_scatter", "all_to_all")
# In these, every rank starts with different data in the same chunk.


@dataclass(frozen=True, eq=False, kw_only=True)
class SteppedSends(SendGraph):
    """A node for each pair of ranks in each step, then one for each wait between steps."""

    sends: Sends

    def to_sends(self) -> Sends:
        return self.sends


def stepped_sends(op: str, given: object, ranks: int, chunks: int) -> SteppedSends:
    """Checks the table's form. Whether its sends do the operation is for the verifier to say."""
    if op in _SHARDED and chunks % ranks:
        raise InputError(
            f"chunks={chunks} does not give each of the {ranks} ranks of an {op} whole chunks. "
            f"Use a multiple of {ranks}."
        )
    table = table_with_columns("sends", given, "step", "src", "dst", "chunk")
    if not 0 < table.height <= MAX_SENDS:
        raise InputError(f"sends has {table.height:,} rows. Use from 1 to {MAX_SENDS:,}.")
    step = np.unique(_column(table, "step", 2**62), return_inverse=True)[1]
    src, dst = _column(table, "src", ranks), _column(table, "dst", ranks)
    if (loops := np.flatnonzero(src == dst)).size:
        raise InputError(
            f"Row {loops[0]} of sends has rank {src[loops[0]]} send to itself. Drop it."
        )
    chunk, origin = _column(table, "chunk", chunks), np.zeros_like(src)
    if op in PAIRWISE:
        origin = _column(table, "origin", ranks) if "origin" in table.columns else src
    adds = _column(table, "reduce", 2) if "reduce" in table.columns else np.zeros_like(src)
    region = regions(origin, origin + 1, chunk / chunks, (chunk + 1) / chunks)
    sends = Sends(step, src, dst, np.where(adds, Effect.ADD, Effect.COPY), region)
    return _in_steps(sends[np.argsort(step, kind="stable")], chunks)


def _in_steps(sends: Sends, chunks: int) -> SteppedSends:
    """A rank passes a barrier after each step in which it receives, and sends after its last."""
    columns = np.column_stack([sends.step, sends.src, sends.dst])
    messages, count = np.unique(columns, axis=0, return_counts=True)
    step, src, dst = messages.T
    barriers, arrives_at = np.unique(dst * sends.n_steps + step, return_inverse=True)
    rank = barriers // sends.n_steps
    passed = np.searchsorted(barriers, src * sends.n_steps + step) - 1
    waits = np.flatnonzero((passed >= 0) & (rank[passed] == src))
    follows = np.flatnonzero(np.diff(rank) == 0)
    first = len(messages)
    later = np.hstack([waits, first + arrives_at, first + follows + 1])
    earlier = np.hstack([first + passed[waits], np.arange(first), first + follows])
    nodes = first + len(barriers)
    return SteppedSends(
        src=np.append(src, rank),
        dst=np.append(dst, rank),
        share=np.append(count / chunks, np.zeros(len(barriers))),
        after_sent=Ragged.empty(nodes),
        after_arrived=Ragged.grouped(later, earlier, nodes),
        sends=sends,
    )


def _column(table: pl.DataFrame, name: str, count: int) -> Ints:
    """A column of whole numbers from 0 to `count` − 1."""
    column = table[name]
    advice = "Use True or False." if name == "reduce" else "Use whole numbers from 0"
    advice += "" if name == "reduce" else " up." if name == "step" else f" to {count - 1}."
    if not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
        raise InputError(f"The {name} column of sends holds {column.dtype}. {advice}")
    values = column.cast(pl.Float64).to_numpy()
    if (
        bad := np.flatnonzero(~((values >= 0) & (values < count) & (values == values.round())))
    ).size:
        raise InputError(f"Row {bad[0]} of sends has {name}={column[int(bad[0])]}. {advice}")
    return ints(values)
