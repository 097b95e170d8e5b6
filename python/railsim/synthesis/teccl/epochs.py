"""TE-CCL's model of time as whole epochs, in which chunks are sent, held and copied.

The variable sent[c, h, t] says that chunk c starts over hop h in epoch t. The variable
held[c, g, t] says that GPU g has chunk c when epoch t begins. A GPU sends only what it holds, and
may send it several times. No link carries more than its bandwidth. A hop runs from GPU to GPU
through switches, so switches neither store nor copy.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, Ragged, floats, ints
from railsim.fabric.network import Network
from railsim.synthesis.demand import Chunks
from railsim.synthesis.greedy import SolverRoutes
from railsim.synthesis.teccl.modelling import ModelBuilder

NEVER = 2**40
"""The epoch of something that does not happen, and the distance to an unreachable GPU."""
# A hop that takes this many epochs is useless, so it does not matter how much slower it really is.
_MAX_HOP_EPOCHS = 10_000


class SendStarts(NamedTuple):
    """For each send: its chunk, its hop, and the epoch in which it starts."""

    chunk: Ints
    hop: Ints
    epoch: Ints


class EpochLinkUses(NamedTuple):
    """One row for each epoch that a send spends on each of its links."""

    send: Ints
    link: Ints
    epoch: Ints
    share: Floats
    """The share of the link's bandwidth that the send takes."""


@dataclass(frozen=True, eq=False)
class EpochGrid:
    """The hops of a network, with their times in whole epochs."""

    network: Network
    chunks: Chunks
    epoch: float
    """The seconds in one epoch."""
    arcs: Ragged
    """The arcs of each hop. The fields below are by hop too."""
    src: Ints
    dst: Ints
    busy: Ints
    """The epochs for which a chunk occupies the hop."""
    delay: Ints
    """The epochs until the chunk has arrived."""

    @staticmethod
    def of(network: Network, chunks: Chunks, arcs: Ragged, shortest_epoch: float) -> "EpochGrid":
        """Makes the grid. An epoch is the time of the largest chunk on the fastest hop.

        If that is less than `shortest_epoch`, the epoch is its smallest multiple that is not.
        """
        links = network.link[arcs.values]
        hop_starts = arcs.offsets[:-1]
        send_seconds = chunks.size.max() / np.minimum.reduceat(network.bandwidth[links], hop_starts)
        fastest = send_seconds.min()
        epoch = float(fastest * max(np.ceil(shortest_epoch / fastest - 1e-9), 1))
        busy = ints(np.ceil(send_seconds / epoch * (1 - 1e-9)).clip(1, _MAX_HOP_EPOCHS))
        latency = np.add.reduceat(network.latency[links], hop_starts)
        return EpochGrid(
            network=network,
            chunks=chunks,
            epoch=epoch,
            arcs=arcs,
            src=network.src[arcs.values[hop_starts]],
            dst=network.dst[arcs.values[arcs.offsets[1:] - 1]],
            busy=busy,
            delay=busy + ints(np.round(latency / epoch).clip(0, _MAX_HOP_EPOCHS)),
        )

    @cached_property
    def distance(self) -> Ints:
        """The fewest epochs from each GPU to each other GPU, by Floyd and Warshall's algorithm."""
        n_gpus = self.network.n_gpus
        distance = np.full((n_gpus, n_gpus), NEVER)
        np.minimum.at(distance, (self.src, self.dst), self.delay)
        np.fill_diagonal(distance, 0)
        for via in range(n_gpus):
            distance = np.minimum(distance, distance[:, [via]] + distance[via])
        return distance

    def initial_ready_epochs(self) -> Ints:
        """Returns, by chunk and GPU, the epoch from which the GPU has the chunk if nothing is sent.

        That is 0 at the chunk's origin, and `NEVER` elsewhere.
        """
        ready = np.full((len(self.chunks), self.network.n_gpus), NEVER)
        ready[np.arange(len(ready)), self.chunks.origin] = 0
        return ready

    def link_uses(self, starts: SendStarts) -> EpochLinkUses:
        """Lists which links these sends occupy in which epochs."""
        arcs = self.arcs.take(starts.hop)
        busy = self.busy[starts.hop][arcs.row_of_value]
        # Each arc of each send is repeated once for each epoch in which it is busy.
        repeated = Ragged.from_lengths(np.repeat(np.arange(len(busy)), busy), busy)
        send = arcs.row_of_value[repeated.values]
        link = self.network.link[arcs.values[repeated.values]]
        rate = self.chunks.size[starts.chunk[send]] / (busy[repeated.values] * self.epoch)
        share = np.minimum(rate / self.network.bandwidth[link], 1.0)
        return EpochLinkUses(send, link, starts.epoch[send] + repeated.place_in_row, share)

    def routes(self, starts: SendStarts) -> SolverRoutes:
        """Converts sends in epochs to sends in seconds, in the order in which they start."""
        order = np.argsort(starts.epoch, kind="stable")
        arcs = self.arcs.take(starts.hop[order])
        return SolverRoutes(starts.chunk[order], arcs, floats(starts.epoch[order] * self.epoch))


class EpochWindow(NamedTuple):
    """The variables of some consecutive epochs."""

    starts: SendStarts
    """The sends that the solver may choose."""
    sent: Ints
    """The variable of each of those sends."""
    held: Ints
    """The variables by chunk, GPU and epoch. The extra last epoch includes chunks in flight."""

    def chosen_starts(self, x: Floats) -> SendStarts:
        """Returns the sends that a solution `x` has chosen."""
        is_chosen = x[self.sent] > 0.5
        return SendStarts(*(column[is_chosen] for column in self.starts))


def possible_starts(grid: EpochGrid, ready: Ints, epochs: int) -> Bools:
    """Returns, by chunk, hop and epoch, whether that send could start.

    It could if the chunk can have reached the sender by then, and the receiver is not already
    getting it. `ready` is the epoch from which each GPU has each chunk.
    """
    earliest = (ready[:, :, None] + grid.distance).min(axis=1)
    sender_can_have = earliest[:, grid.src, None] <= np.arange(epochs)
    receiver_lacks = ready[:, grid.dst, None] == NEVER
    return np.asarray(sender_can_have & receiver_lacks, bool)


def add_epoch_window(
    model: ModelBuilder,
    grid: EpochGrid,
    ready: Ints,
    free_share: Floats,
    possible: Bools,
    reward: float,
) -> EpochWindow:
    """Adds the variables and constraints of some consecutive epochs to a model.

    Args:
        model: The model to add to.
        grid: The hops and their times.
        ready: By chunk and GPU, the epoch from which earlier sends give the GPU that chunk.
        free_share: By link and epoch, the share of the link that earlier sends leave free.
        possible: By chunk, hop and epoch, whether that send may start.
        reward: The gain for each epoch in which a GPU holds a chunk that it wants. A send costs a
            tenth of that.
    """
    starts = SendStarts(*np.nonzero(possible))
    epochs = possible.shape[2]
    wanted = grid.chunks.wanted
    gain = np.zeros((*ready.shape, epochs + 1))
    gain[wanted.row_of_value, wanted.values] = reward
    sent = model.add_variables(np.full(len(starts.hop), -reward / 10), upper=1, integer=True)
    held = model.add_variables(gain, upper=1)

    # held[t] − held[t − 1] − (the sends that arrive at t) = 1 if an earlier send arrives at t.
    earlier_arrival = np.where(ready == NEVER, -1, ready.clip(0, epochs))
    balance = model.add_rows(earlier_arrival[:, :, None] == np.arange(epochs + 1), equal=True)
    model.add_terms(balance, held)
    model.add_terms(balance[:, :, 1:], held[:, :, :-1], -1.0)
    arrival = np.minimum(starts.epoch + grid.delay[starts.hop], epochs)
    model.add_terms(balance[starts.chunk, grid.dst[starts.hop], arrival], sent, -1.0)
    model.require_at_most(sent, held[starts.chunk, grid.src[starts.hop], starts.epoch])

    # A send that is on a link after the window was also on it in the window's last epoch, so the
    # later epochs need no rows.
    uses = grid.link_uses(starts)
    within = uses.epoch < epochs
    capacity = model.add_rows(free_share[:, :epochs].clip(0) + 1e-7)
    rows = capacity[uses.link[within], uses.epoch[within]]
    model.add_terms(rows, sent[uses.send[within]], uses.share[within])
    return EpochWindow(starts, sent, held)
