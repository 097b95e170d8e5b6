"""TE-CCL's model of time: whole epochs, in which chunks are sent, held and copied.

sent[c, h, t] says that chunk c starts over hop h in epoch t, and held[c, g, t] that GPU g has it as
that epoch begins. A GPU sends only what it holds, and may send it often. No link carries more than
its bandwidth. A hop runs through switches, which therefore neither store nor copy.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, Ragged, floats, ints
from railsim.fabric.network import Network
from railsim.synthesis.demand import Chunks
from railsim.synthesis.greedy import Routes
from railsim.synthesis.teccl.modelling import Builder

NEVER = 2**40


class Starts(NamedTuple):
    chunk: Ints
    hop: Ints
    epoch: Ints


@dataclass(frozen=True, eq=False)
class Grid:
    """Hops, timed in epochs."""

    network: Network
    chunks: Chunks
    arcs: Ragged
    epoch: float
    src: Ints
    dst: Ints
    busy: Ints
    """The epochs for which a chunk is on the hop."""
    delay: Ints
    """The epochs until it has arrived."""

    @staticmethod
    def of(network: Network, chunks: Chunks, arcs: Ragged, shortest_epoch: float) -> "Grid":
        """An epoch is a chunk's time on the fastest hop, or the least multiple that is allowed."""
        links, first = network.link[arcs.values], arcs.offsets[:-1]
        sending = chunks.size.max() / np.minimum.reduceat(network.bandwidth[links], first)
        epoch = float(sending.min() * max(np.ceil(shortest_epoch / sending.min() - 1e-9), 1))
        # A hop this slow is of no use, however much slower it may be.
        busy = ints(np.ceil(sending / epoch * (1 - 1e-9)).clip(1, 10_000))
        latency = np.add.reduceat(network.latency[links], first)
        delay = busy + ints(np.round(latency / epoch).clip(0, 10_000))
        src, dst = network.src[arcs.values[first]], network.dst[arcs.values[arcs.offsets[1:] - 1]]
        return Grid(network, chunks, arcs, epoch, src, dst, busy, delay)

    @cached_property
    def distance(self) -> Ints:
        """The fewest epochs from each GPU to each."""
        distance = np.full((self.network.n_gpus,) * 2, NEVER)
        np.minimum.at(distance, (self.src, self.dst), self.delay)
        np.fill_diagonal(distance, 0)
        for via in range(len(distance)):
            distance = np.minimum(distance, distance[:, [via]] + distance[via])
        return distance

    def at_the_start(self) -> Ints:
        """The epoch from which each GPU holds each chunk, by chunk."""
        ready = np.full((len(self.chunks), self.network.n_gpus), NEVER)
        ready[np.arange(len(ready)), self.chunks.origin] = 0
        return ready

    def uses(self, starts: Starts) -> tuple[Ints, Ints, Ints, Floats]:
        """For each epoch of each link of each send: the send, link, epoch and share of the link."""
        arcs = self.arcs.take(starts.hop)
        busy = self.busy[starts.hop][arcs.row_of_value]
        turns = Ragged.from_lengths(np.repeat(np.arange(len(busy)), busy), busy)
        send, link = arcs.row_of_value[turns.values], self.network.link[arcs.values[turns.values]]
        rate = self.chunks.size[starts.chunk[send]] / (busy[turns.values] * self.epoch)
        share = np.minimum(rate / self.network.bandwidth[link], 1.0)
        return send, link, starts.epoch[send] + turns.place_in_row, share

    def routes(self, starts: Starts) -> Routes:
        order = np.argsort(starts.epoch, kind="stable")
        arcs = self.arcs.take(starts.hop[order])
        return Routes(starts.chunk[order], arcs, floats(starts.epoch[order] * self.epoch))


class Window(NamedTuple):
    """The variables of some epochs in a row. The last of `held` counts all under way."""

    starts: Starts
    sent: Ints
    held: Ints

    def chosen(self, x: Floats) -> Starts:
        return Starts(*(column[x[self.sent] > 0.5] for column in self.starts))


def possible_starts(grid: Grid, ready: Ints, epochs: int) -> Bools:
    """Which sends could start.

    By chunk, hop and epoch: whether the sender can have the chunk, and the receiver has not.
    """
    earliest = (ready[:, :, None] + grid.distance).min(axis=1)
    can_hold = earliest[:, grid.src, None] <= np.arange(epochs)
    return np.asarray(can_hold & (ready[:, grid.dst, None] == NEVER), bool)


def add_window(
    model: Builder, grid: Grid, ready: Ints, spare: Floats, possible: Bools, reward: float
) -> Window:
    """Adds the variables and constraints of some epochs to a model.

    `spare` is the share of each link that is free in each epoch; `reward` is for each epoch that a
    wanted chunk is held, and a send costs a tenth of that.
    """
    starts, epochs = Starts(*np.nonzero(possible)), possible.shape[2]
    wanted = grid.chunks.wanted
    gain = np.zeros((*ready.shape, epochs + 1))
    gain[wanted.row_of_value, wanted.values] = reward
    sent = model.variables(np.full(len(starts.hop), -reward / 10), most=1, whole=True)
    held = model.variables(gain, most=1)

    due = np.where(ready == NEVER, -1, ready.clip(0, epochs))
    holding = model.rows(due[:, :, None] == np.arange(epochs + 1), equal=True)
    model.add(holding, held)
    model.add(holding[:, :, 1:], held[:, :, :-1], -1.0)
    arrival = np.minimum(starts.epoch + grid.delay[starts.hop], epochs)
    model.add(holding[starts.chunk, grid.dst[starts.hop], arrival], sent, -1.0)
    model.at_most(sent, held[starts.chunk, grid.src[starts.hop], starts.epoch])

    # What is on a link after the window was there in its last epoch too.
    send, link, epoch, share = grid.uses(starts)
    within = epoch < epochs
    capacity = model.rows(spare[:, :epochs].clip(0) + 1e-7)
    model.add(capacity[link[within], epoch[within]], sent[send[within]], share[within])
    return Window(starts, sent, held)
