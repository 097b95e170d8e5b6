"""Reads a user's own algorithm from a table of who sends which chunk to whom in each step."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from railsim._base.checks import table_with_columns
from railsim._base.columns import Ints, Ragged, ints
from railsim._base.errors import InputError
from railsim.schedules.goals import PAIRWISE_OPERATIONS
from railsim.schedules.send_graph import SendGraph
from railsim.schedules.sends import Effect, Sends, regions

MAX_SENDS = 5_000_000
MAX_CHUNKS = 2**20
# These operations cut the size into one shard for each rank.
_SHARDED = ("all_gather", "reduce_scatter", "all_to_all")


@dataclass(frozen=True, eq=False, kw_only=True)
class SteppedSends(SendGraph):
    """A send graph made from a table of steps.

    It has a node for each pair of ranks in each step, followed by a node for each barrier.
    """

    sends: Sends

    def to_sends(self) -> Sends:
        return self.sends


def stepped_sends(op: str, sends: object, ranks: int, chunks: int) -> SteppedSends:
    """Checks the table's form and makes a stage of it. The verifier checks what the sends do."""
    if op in _SHARDED and chunks % ranks:
        raise InputError(
            f"chunks={chunks} cannot be shared equally among the {ranks} ranks of this {op}. "
            f"Use a multiple of {ranks}."
        )
    table = table_with_columns("sends", sends, "step", "src", "dst", "chunk")
    if not 0 < table.height <= MAX_SENDS:
        raise InputError(f"sends has {table.height:,} rows. Use from 1 to {MAX_SENDS:,}.")
    _, step = np.unique(_index_column(table, "step", 2**62), return_inverse=True)
    src = _index_column(table, "src", ranks)
    dst = _index_column(table, "dst", ranks)
    if (self_sends := np.flatnonzero(src == dst)).size:
        row = self_sends[0]
        raise InputError(f"In row {row} of sends, rank {src[row]} sends to itself. Drop that row.")
    chunk = _index_column(table, "chunk", chunks)
    origin = np.zeros_like(src)
    if op in PAIRWISE_OPERATIONS:
        # Every rank starts with different data in the same chunk.
        origin = _index_column(table, "origin", ranks) if "origin" in table.columns else src
    adds = _index_column(table, "reduce", 2) if "reduce" in table.columns else np.zeros_like(src)
    region = regions(origin, origin + 1, chunk / chunks, (chunk + 1) / chunks)
    checked = Sends(step, src, dst, np.where(adds, Effect.ADD, Effect.COPY), region)
    return _with_barriers(checked[np.argsort(step, kind="stable")], chunks)


def _with_barriers(sends: Sends, chunks: int) -> SteppedSends:
    """Orders the sends by giving a rank a barrier after each step in which it receives.

    The chunks that one rank sends to another in one step make one message. A message waits for
    its sender's latest barrier of an earlier step. A barrier waits for the messages that its rank
    receives in that step, and for the rank's previous barrier.
    """
    columns = np.column_stack([sends.step, sends.src, sends.dst])
    messages, chunks_in_message = np.unique(columns, axis=0, return_counts=True)
    step, src, dst = messages.T
    # Barriers are sorted by rank, and then by step.
    barriers, receivers_barrier = np.unique(dst * sends.n_steps + step, return_inverse=True)
    barrier_rank = barriers // sends.n_steps
    senders_barrier = np.searchsorted(barriers, src * sends.n_steps + step) - 1
    waiting = np.flatnonzero((senders_barrier >= 0) & (barrier_rank[senders_barrier] == src))
    has_next = np.flatnonzero(np.diff(barrier_rank) == 0)
    n_messages = len(messages)
    n_nodes = n_messages + len(barriers)
    barrier_node = np.arange(n_messages, n_nodes)
    later = np.hstack([waiting, barrier_node[receivers_barrier], barrier_node[has_next + 1]])
    earlier = np.hstack(
        [barrier_node[senders_barrier[waiting]], np.arange(n_messages), barrier_node[has_next]]
    )
    return SteppedSends(
        src=np.append(src, barrier_rank),
        dst=np.append(dst, barrier_rank),
        share=np.append(chunks_in_message / chunks, np.zeros(len(barriers))),
        after_sent=Ragged.empty(n_nodes),
        after_arrived=Ragged.grouped(later, earlier, n_nodes),
        sends=sends,
    )


def _index_column(table: pl.DataFrame, name: str, count: int) -> Ints:
    """Checks that a column holds whole numbers from 0 to `count` − 1, and returns them."""
    column = table[name]
    if name == "reduce":
        advice = "Use True or False."
    elif name == "step":
        advice = "Use whole numbers from 0 up."
    else:
        advice = f"Use whole numbers from 0 to {count - 1}."
    if not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
        raise InputError(f"The {name} column of sends holds {column.dtype}. {advice}")
    values = column.cast(pl.Float64).to_numpy()
    is_valid = (values >= 0) & (values < count) & (values == values.round())
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise InputError(f"Row {row} of sends has {name}={column[row]}. {advice}")
    return ints(values)
