"""What an algorithm knows of where its ranks sit."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from railsim._base.columns import Bools, Floats, Ints, Ragged, floats, ints, sum_by_bin
from railsim._base.errors import InputError
from railsim.collectives.hop_table import HopTables
from railsim.fabric import Cluster
from railsim.fabric.reach import reaches_every_rail
from railsim.schedules.sends import regions


class DoesNotApplyError(InputError):
    """An algorithm cannot run on these ranks, though another may."""


@dataclass(frozen=True, eq=False)
class RankGrid:
    """The ranks of a collective by domain and by rail, and what their hardware can do."""

    by_domain: Ragged
    """The ranks of each domain, by rail. Domains come in the order of their first ranks."""
    rail: Ints
    """Of each rank."""
    meshed: bool
    switch_reduces: bool
    network_reduces: bool
    forwards: bool
    """Whether the relay rule lets any rank forward for another of its domain."""
    needs_common_rails: bool
    """Whether a rank cannot count on reaching another rail."""
    spans_domains: bool
    hop_tables: HopTables
    """Routes hops between the ranks, for an algorithm that suits itself to the graph."""
    partitions: tuple["PartitionRanks", ...] = ()
    """The ranks of each partition, if there are several."""

    @staticmethod
    def of(cluster: Cluster, gpus: Ints, job: Ints | None = None) -> "RankGrid":
        """The grid of these ranks. `job` has all the GPUs of their job, if it has more."""
        grid = RankGrid._of_some(cluster, gpus, np.arange(len(gpus)), job)
        numbers = cluster.partitions_of(gpus)
        if len(numbers) == 1:
            return grid
        partitions = tuple(PartitionRanks.of(cluster, gpus, number, job) for number in numbers)
        return replace(grid, partitions=partitions)

    @staticmethod
    def _of_some(cluster: Cluster, gpus: Ints, ranks: Ints, job: Ints | None) -> "RankGrid":
        fabric, own = cluster.fabric, gpus[ranks]
        # NCCL's rings visit servers in the order of their ranks, wherever those stand.
        _, first, domain = np.unique(fabric.domain_of[own], return_index=True, return_inverse=True)
        # A plain graph has no rails, so there each rank keeps its place.
        order = np.lexsort((ranks if cluster.is_plain_graph else own, first[domain]))
        partition = cluster.partitions[fabric.partition_of[own[0]]]
        keeps_rails = not reaches_every_rail(cluster, own, gpus if job is None else job)
        return RankGrid(
            by_domain=Ragged.from_lengths(ranks[order], np.bincount(domain)[np.argsort(first)]),
            rail=fabric.rail_of[gpus],
            meshed=partition.domain.meshed,
            switch_reduces=partition.domain.switch_reduces,
            network_reduces=partition.sharp,
            forwards=cluster.relay != "none",
            needs_common_rails=keeps_rails,
            spans_domains=len(first) > 1,
            hop_tables=HopTables(cluster, own, keeps_rails=keeps_rails),
        )

    @property
    def n_ranks(self) -> int:
        return len(self.by_domain.values)

    @property
    def is_grid(self) -> bool:
        return bool((self.by_domain.lengths == self.by_domain.lengths[0]).all())

    def domain_of(self, rank: int) -> int:
        return int(self.by_domain.row_of_value[self.by_domain.values == rank][0])

    def only(self, domains: Ints) -> "RankGrid":
        return replace(self, by_domain=self.by_domain.take(domains))

    def apart(self) -> "RankGrid":
        """The same ranks, as if each had a domain of its own."""
        return replace(self, by_domain=Ragged.from_matrix(self.by_domain.values[:, None]))

    @cached_property
    def slices(self) -> Floats:
        """Each rank's even share of the data's first axis within its domain, domain by domain."""
        place, length = (
            self.by_domain.place_in_row,
            self.by_domain.lengths[self.by_domain.row_of_value],
        )
        return regions(place / length, (place + 1) / length)

    @cached_property
    def channel_edges(self) -> Floats:
        """Where the data's first axis is cut into channels, each with one owner in each domain.

        With domains of one size there is a channel a rail. With 8 ranks here and 7 there, there
        are 14 narrower ones, and every NIC still carries an even share.
        """
        lengths = np.unique(self.by_domain.lengths)
        return np.unique(np.concatenate([np.arange(length + 1) / length for length in lengths]))

    @cached_property
    def channel_places(self) -> Ints:
        """The place of each channel's owner in each domain."""
        middles = (self.channel_edges[:-1] + self.channel_edges[1:]) / 2
        return ints(middles[:, None] * self.by_domain.lengths)

    @property
    def channel_owners(self) -> Ints:
        """The rank that owns each channel in each domain."""
        return ints(self.by_domain.values[self.by_domain.offsets[:-1] + self.channel_places])

    @cached_property
    def entry_rails(self) -> Ints:
        """For each ring, the rail on which it enters each domain: one that the last has too.

        There are no rows where rings may change rails, or all domains have the same ones.
        """
        has = np.zeros((len(self.by_domain), self.rail.max() + 1), bool)
        has[self.by_domain.row_of_value, self.rail[self.by_domain.values]] = True
        shared = has & np.roll(has, 1, axis=0)
        if not self.needs_common_rails or (has == has[0]).all() or not shared.any(axis=1).all():
            return np.empty((0, len(has)), np.int64)
        return _entry_rails(shared)


@dataclass(frozen=True, eq=False)
class PartitionRanks:
    """The ranks in one partition. They keep the numbers that they have in the whole collective."""

    partition: int
    grid: RankGrid
    widths: Floats
    """Of each domain: its share of what these ranks send over the border."""
    capacity: float
    """The bytes a second that they can send over it."""

    @staticmethod
    def of(cluster: Cluster, gpus: Ints, partition: int, job: Ints | None) -> "PartitionRanks":
        fabric = cluster.fabric
        ranks = np.flatnonzero(fabric.partition_of[gpus] == partition)
        grid = RankGrid._of_some(cluster, gpus, ranks, job)
        nics, first = np.unique(
            fabric.border_gateway[gpus[grid.by_domain.values]], return_index=True
        )
        speeds = sum_by_bin(
            grid.by_domain.row_of_value[first], fabric.border_nic_speed[nics], len(grid.by_domain)
        )
        widths = speeds if speeds.any() else floats(grid.by_domain.lengths)
        limit = fabric.believed_bandwidth[fabric.border_links[partition, 0]]
        return PartitionRanks(partition, grid, widths / widths.sum(), min(speeds.sum(), limit))

    def by_ranks(self) -> "PartitionRanks":
        """The same ranks, with each domain's width in proportion to how many it has."""
        return replace(self, widths=self.grid.by_domain.lengths / self.grid.n_ranks)


def _entry_rails(shared: Bools) -> Ints:
    """The rail on which each ring enters each domain, from the rails `shared` with the last.

    No two rings share a NIC, and where it can, a ring leaves a domain by another rail.
    """
    ring = np.arange(shared.sum(axis=1).min())
    entries = np.full((len(shared), len(ring)), -1)
    for domain, rails in enumerate(map(np.flatnonzero, shared)):
        turns = rails[(np.arange(len(rails))[:, None] + ring) % len(rails)]
        clashes = (turns == entries[domain - 1]) | (turns == entries[(domain + 1) % len(shared)])
        entries[domain] = turns[clashes.sum(axis=1).argmin()]
    return entries.T
