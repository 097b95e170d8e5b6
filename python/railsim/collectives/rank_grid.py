"""Describes where a collective's ranks sit, which is all that an algorithm knows of a cluster."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from railsim._base.columns import Bools, Floats, Ints, Ragged, floats, ints, sum_by_bin
from railsim._base.errors import InputError
from railsim.collectives.hop_table import HopTables
from railsim.fabric import Cluster
from railsim.fabric.reach import reaches_every_rail
from railsim.schedules.sends import regions


class DoesNotApplyError(InputError):
    """An algorithm cannot run on these ranks, though another algorithm may."""


@dataclass(frozen=True, eq=False)
class RankGrid:
    """The ranks of a collective by domain and by rail, and what their hardware can do."""

    by_domain: Ragged
    """The ranks of each domain, in order of rail. Domains come in order of their first ranks."""
    rail: Ints
    """The rail of each rank."""
    meshed: bool
    """Whether the GPUs of a domain are cabled pair by pair, with no switch."""
    switch_reduces: bool
    """Whether a domain's switch can reduce, as under NVLS."""
    network_reduces: bool
    """Whether the network's switches can reduce, as under SHARP."""
    forwards: bool
    """Whether the relay rule lets a rank forward for another rank of its domain."""
    needs_common_rails: bool
    """Whether hops between domains must stay on one rail, as other rails may be unreachable."""
    spans_domains: bool
    hop_tables: HopTables
    """Routes hops between the ranks, for an algorithm that adapts to the graph."""
    partitions: tuple["PartitionRanks", ...] = ()
    """The ranks of each partition. It is empty if all ranks are in one partition."""

    @staticmethod
    def of(cluster: Cluster, gpus: Ints, job: Ints | None = None) -> "RankGrid":
        """Makes the grid with rank r on `gpus[r]`. `job` lists all GPUs of a job that has more."""
        grid = RankGrid._of_subset(cluster, gpus, np.arange(len(gpus)), job)
        numbers = cluster.partitions_of(gpus)
        if len(numbers) == 1:
            return grid
        partitions = tuple(PartitionRanks.of(cluster, gpus, number, job) for number in numbers)
        return replace(grid, partitions=partitions)

    @staticmethod
    def _of_subset(cluster: Cluster, gpus: Ints, ranks: Ints, job: Ints | None) -> "RankGrid":
        fabric = cluster.fabric
        subset = gpus[ranks]
        # NCCL's rings visit servers in the order of their ranks, wherever the servers stand.
        _, first_rank, domain = np.unique(
            fabric.domain_of[subset], return_index=True, return_inverse=True
        )
        # A plain graph has no rails, so its ranks stay in their order.
        within_domain = ranks if cluster.is_plain_graph else subset
        order = np.lexsort((within_domain, first_rank[domain]))
        partition = cluster.partitions[fabric.partition_of[subset[0]]]
        keeps_rails = not reaches_every_rail(cluster, subset, gpus if job is None else job)
        return RankGrid(
            by_domain=Ragged.from_lengths(
                ranks[order], np.bincount(domain)[np.argsort(first_rank)]
            ),
            rail=fabric.rail_of[gpus],
            meshed=partition.domain.meshed,
            switch_reduces=partition.domain.switch_reduces,
            network_reduces=partition.sharp,
            forwards=cluster.relay != "none",
            needs_common_rails=keeps_rails,
            spans_domains=len(first_rank) > 1,
            hop_tables=HopTables(cluster, subset, keeps_rails=keeps_rails),
        )

    @property
    def n_ranks(self) -> int:
        return len(self.by_domain.values)

    @property
    def has_equal_domains(self) -> bool:
        """Whether every domain has the same number of ranks."""
        return bool((self.by_domain.lengths == self.by_domain.lengths[0]).all())

    def domain_of(self, rank: int) -> int:
        """Returns the row of `by_domain` that holds a rank."""
        return int(self.by_domain.row_of_value[self.by_domain.values == rank][0])

    def with_domains(self, domains: Ints) -> "RankGrid":
        """Keeps only these rows of `by_domain`."""
        return replace(self, by_domain=self.by_domain.take(domains))

    def with_a_domain_per_rank(self) -> "RankGrid":
        """Treats each rank as if it were alone in a domain."""
        return replace(self, by_domain=Ragged.from_matrix(self.by_domain.values[:, None]))

    @cached_property
    def slices(self) -> Floats:
        """For each of `by_domain.values`, its region when a domain shares out the u axis evenly."""
        return self.slices_of(0, 1)

    def slices_of(self, v0: ArrayLike, v1: ArrayLike) -> Floats:
        """Returns `slices`, limited to a segment of the v axis for each rank."""
        place = self.by_domain.place_in_row
        n_in_domain = self.by_domain.lengths[self.by_domain.row_of_value]
        return regions(place / n_in_domain, (place + 1) / n_in_domain, v0, v1)

    @cached_property
    def channel_edges(self) -> Floats:
        """Where the u axis is cut into channels, so that a channel has one owner in each domain.

        With equal domains there is one channel for each rail. With 8 ranks in one domain and 7 in
        another, there are 14 narrower channels, and every NIC still carries an even share.
        """
        lengths = np.unique(self.by_domain.lengths)
        return np.unique(np.concatenate([np.arange(length + 1) / length for length in lengths]))

    @cached_property
    def channel_places(self) -> Ints:
        """The place of a channel's owner among the ranks of its domain, by [channel, domain]."""
        middles = (self.channel_edges[:-1] + self.channel_edges[1:]) / 2
        return ints(middles[:, None] * self.by_domain.lengths)

    @property
    def channel_owners(self) -> Ints:
        """The rank that owns a channel in a domain, by [channel, domain]."""
        return ints(self.by_domain.values[self.by_domain.offsets[:-1] + self.channel_places])

    @cached_property
    def entry_rails(self) -> Ints:
        """The rail on which a ring enters a domain, by [ring, domain].

        It is always a rail on which the previous domain has a rank too. The matrix has no rows if
        rings may change rails, if all domains have the same rails, or if two neighbours share none.
        """
        has_rank = np.zeros((len(self.by_domain), self.rail.max() + 1), bool)
        has_rank[self.by_domain.row_of_value, self.rail[self.by_domain.values]] = True
        is_shared = has_rank & np.roll(has_rank, 1, axis=0)
        have_same_rails = (has_rank == has_rank[0]).all()
        if not self.needs_common_rails or have_same_rails or not is_shared.any(axis=1).all():
            return np.empty((0, len(has_rank)), np.int64)
        return _choose_entry_rails(is_shared)


@dataclass(frozen=True, eq=False)
class PartitionRanks:
    """The ranks in one partition. They keep the numbers that they have in the whole collective."""

    partition: int
    grid: RankGrid
    widths: Floats
    """Each domain's share of the data that these ranks send over the border."""
    capacity: float
    """The bytes per second that these ranks can send over the border."""

    @staticmethod
    def of(cluster: Cluster, gpus: Ints, partition: int, job: Ints | None) -> "PartitionRanks":
        """Shares the border traffic among the domains by the speed of their border NICs."""
        fabric = cluster.fabric
        ranks = np.flatnonzero(fabric.partition_of[gpus] == partition)
        grid = RankGrid._of_subset(cluster, gpus, ranks, job)
        nics, first_user = np.unique(
            fabric.border_gateway[gpus[grid.by_domain.values]], return_index=True
        )
        domain_of_nic = grid.by_domain.row_of_value[first_user]
        speeds = sum_by_bin(domain_of_nic, fabric.border_nic_speed[nics], len(grid.by_domain))
        widths = speeds if speeds.any() else floats(grid.by_domain.lengths)
        outgoing_link, _ = fabric.border_links[partition]
        capacity = min(speeds.sum(), fabric.believed_bandwidth[outgoing_link])
        return PartitionRanks(partition, grid, widths / widths.sum(), capacity)

    def weighted_by_ranks(self) -> "PartitionRanks":
        """Makes each domain's width proportional to its number of ranks."""
        return replace(self, widths=self.grid.by_domain.lengths / self.grid.n_ranks)


def _choose_entry_rails(is_shared: Bools) -> Ints:
    """Chooses the rail on which each ring enters each domain.

    `is_shared[domain, rail]` says whether the domain and the one before it both have that rail. No
    two rings share a NIC, and where possible a ring enters and leaves a domain on different rails.
    """
    n_domains = len(is_shared)
    ring = np.arange(is_shared.sum(axis=1).min())
    entries = np.full((n_domains, len(ring)), -1)
    for domain, rails in enumerate(map(np.flatnonzero, is_shared)):
        rotations = rails[(np.arange(len(rails))[:, None] + ring) % len(rails)]
        clashes = (rotations == entries[domain - 1]) | (
            rotations == entries[(domain + 1) % n_domains]
        )
        entries[domain] = rotations[clashes.sum(axis=1).argmin()]
    return entries.T
