"""`Cluster`, the object that every simulation takes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from railsim._base.checks import instance_of, true_or_false
from railsim._base.choices import RelayRule, TechnologyName
from railsim._base.columns import Ints
from railsim._base.display import Summarized
from railsim._base.files import FilePath
from railsim._base.notes import EvidenceNote, merge_notes
from railsim._base.units import format_bandwidth
from railsim.fabric.border import Border
from railsim.fabric.faults import (
    Fault,
    checked_failures,
    checked_slowdowns,
    damaged,
    random_failures,
)
from railsim.fabric.graph import Fabric, tier_name
from railsim.fabric.partition import Partition
from railsim.fabric.survey.findings import findings_table
from railsim.fabric.survey.inventory import HOSTS, NICS, Inventory
from railsim.fabric.topologies.design import Design
from railsim.hardware import Domain
from railsim.hardware.technology import check_queue_pairs, technology_of

if TYPE_CHECKING:
    from altair import TopLevelMixin

_NOT_A_CLOS = EvidenceNote(
    "NCCL's overheads were measured on Clos networks. This network is not a Clos, and railsim "
    "assumes that the same overheads hold on it."
)


@dataclass(frozen=True, eq=False, repr=False)
class Cluster(Summarized):
    """GPUs and the network between them.

    Make a cluster with `rs.rail_only`, `rs.rail_optimized`, `rs.fat_tree`, `rs.from_links`,
    `rs.torus`, `rs.dragonfly`, `rs.zcube`, `rs.mixed` or `rs.read_cluster`. A cluster never
    changes: `ideal`, `fail`, `degrade` and `with_technology` each return a new one.

    Attributes:
        name: The name that results and charts show.
        n_gpus: The number of GPUs, including any that have failed.
        domain: The kind of high-bandwidth domain. In a mixed cluster it is the first part's.
        relay: The rule for which GPUs may forward traffic between rails, as in `rs.rail_only`.
        technology: "infiniband", "roce" or "ultra_ethernet". It is None for links that were read
            from a file without a technology, where traffic is a pure fluid.
        queue_pairs: The number of queue pairs between two NIC ports, or None if that is left to the
            software. NCCL opens 2, and DeepEP 24.
        is_ideal: Whether the cluster came from `ideal`.
        links: A table with a row for each direction of each cable. The columns are `link` (the
            row's number), `src`, `dst`, `kind`, `bandwidth` (bytes per second, 0 if failed) and
            `latency` (seconds). The `kind` is "domain", "nic", or the tier that the link climbs to:
            "spine", "core", "tier4" and so on. In a graph that is not a Clos it may be "gpu-gpu",
            "gpu-switch" or "switch-switch".
        switches: A table with a row for each switch of the network, without the switches inside
            domains. The columns are `switch` (the row's number), `name`, `tier` (1 for leaves),
            `radix`, `ports_used` and `failed`.
        hosts: A table of the GPU hosts in an `ibnetdiscover` dump or a `topology.conf`, with the
            columns `host`, `domain` and `gpus`. It is empty for any other cluster.
        nics: A table with a row for each linked port of those hosts' compute NICs. The columns are
            `host`, `nic`, `rail`, `gpu`, the `switch` and `port` that it is cabled to, its `rate`
            (such as "4xNDR") and its row in `links`, called `link`.
        findings: A table of everything that looks miswired in such a dump. The columns are `kind`,
            `host`, `nic`, `switch`, `port`, `peer`, `link` and `detail`. `rs.check_wiring` adds the
            time that each finding costs.
        notes: Sentences on anything odd in the cluster's description, and on the parts of its model
            that no measurement backs.

    Example:
        >>> cluster = rs.rail_optimized("dgx-h100", gpus=512)
        >>> cluster.n_gpus, len(cluster.switches)
        (512, 24)
        >>> cluster.links.select("src", "dst", "kind", "bandwidth").row(0)
        ('gpu0', 'leaf0', 'nic', 50000000000.0)
    """

    name: str
    fabric: Fabric
    partitions: tuple[Partition, ...]
    border: Border | None = None
    """The network that joins the partitions, if there are several."""
    is_ideal: bool = False
    as_written: bool = False
    """Whether the links' figures are used as a file gave them, with no library's overheads."""
    faults: tuple[Fault, ...] = ()
    standby: tuple[int, ...] = ()
    """Idle GPUs that a job holds beside a spare GPU, and that forward the spare's traffic."""
    inventory: Inventory | None = None
    """The hosts, cables and findings of the operator's file that the cluster was read from."""

    _internal = (
        "added_faults",
        "as_written",
        "border",
        "design",
        "fabric",
        "faults",
        "has_overheads",
        "inventory",
        "is_clos",
        "is_plain_graph",
        "notes_on",
        "partitions",
        "partitions_of",
        "standby",
        "with_note",
    )

    @property
    def n_gpus(self) -> int:
        """The number of GPUs, including any that have failed."""
        return self.fabric.n_gpus

    @property
    def domain(self) -> Domain:
        """The kind of high-bandwidth domain. In a mixed cluster it is the first part's."""
        return self.partitions[0].domain

    @property
    def design(self) -> Design | None:
        """The arguments of the Clos builder that made it. None for a graph or a mixed cluster."""
        return None if self.border else self.partitions[0].design

    @property
    def relay(self) -> RelayRule:
        """The rule for which GPUs may forward traffic between rails."""
        return self.fabric.relay

    @property
    def technology(self) -> TechnologyName | None:
        """The network's technology, or None for a file's links that were given none."""
        return self.fabric.technology.name if self.fabric.technology else None

    @property
    def queue_pairs(self) -> int | None:
        """The queue pairs between two NIC ports, or None if the software chooses how many."""
        return self.fabric.queue_pairs

    @property
    def is_plain_graph(self) -> bool:
        """Whether it is one graph in which any node forwards, with no domains or rails."""
        return not (self.partitions[0].design or self.partitions[0].graph)

    @property
    def is_clos(self) -> bool:
        """Whether all routes between its domains go up tiers of switches, and then down."""
        return self.partitions[0].design is not None or self.fabric.is_clos

    @property
    def has_overheads(self) -> bool:
        """Whether a collective library's overheads are added to the links' figures."""
        return not (self.is_ideal or self.as_written)

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences on anything odd in the description, and on what no measurement backs."""
        return self.notes_on(np.arange(self.n_gpus))

    def notes_on(self, gpus: Ints) -> tuple[str, ...]:
        """Returns the notes of the partitions that hold these GPUs."""
        notes: list[str] = []
        for number in self.partitions_of(gpus):
            partition = self.partitions[number]
            if self.has_overheads and (caveat := partition.domain.library.caveat):
                notes.append(EvidenceNote(caveat))
            if self.has_overheads and not self.is_clos:
                notes.append(_NOT_A_CLOS)
            notes += filter(None, partition.notes)
        return merge_notes(notes)

    def with_note(self, note: str) -> "Cluster":
        """Returns the cluster with one more note, which every result on it will show."""
        noted = (
            replace(partition, notes=(*partition.notes, note)) for partition in self.partitions
        )
        return replace(self, partitions=tuple(noted))

    def partitions_of(self, gpus: Ints) -> list[int]:
        """Returns the numbers of the partitions that hold any of these GPUs."""
        return np.flatnonzero(np.bincount(self.fabric.partition_of[gpus].ravel())).tolist()

    @cached_property
    def links(self) -> pl.DataFrame:
        """One row for each direction of each cable. A failed link has no bandwidth."""
        fabric = self.fabric
        return pl.DataFrame(
            {
                "link": np.arange(len(fabric.src)),
                "src": fabric.node_names.gather(fabric.src),
                "dst": fabric.node_names.gather(fabric.dst),
                "kind": pl.Series(fabric.kind_names).gather(fabric.kind),
                "bandwidth": fabric.bandwidth,
                "latency": fabric.latency,
            }
        )

    @cached_property
    def switches(self) -> pl.DataFrame:
        """One row for each switch of the network. The switches inside domains are not listed."""
        fabric = self.fabric
        count = len(fabric.radix)
        # A switch that isolated rails share is several nodes, and the first of them names it.
        switch_nodes = np.flatnonzero(fabric.switch_of >= 0)
        _, first_of_switch = np.unique(fabric.switch_of[switch_nodes], return_index=True)
        nodes = switch_nodes[first_of_switch]
        # Bin 0 collects the ends of links that are not at a switch.
        bins = [fabric.switch_of[ends] + 1 for ends in (fabric.src, fabric.dst)]
        if self.as_written or self.border:
            ports = np.maximum(*(np.bincount(ends, minlength=count + 1)[1:] for ends in bins))
        else:
            ports = fabric.ports_used
        live_bandwidth = sum(np.bincount(ends, fabric.bandwidth, count + 1)[1:] for ends in bins)
        return pl.DataFrame(
            {
                "switch": np.arange(count),
                "name": fabric.node_names.gather(nodes),
                "tier": fabric.tier[nodes],
                "radix": fabric.radix,
                "ports_used": ports,
                "failed": np.equal(live_bandwidth, 0),
            }
        )

    @cached_property
    def hosts(self) -> pl.DataFrame:
        """One row for each GPU host in an operator's file. It is empty for other clusters."""
        return self.inventory.hosts_table() if self.inventory else HOSTS.to_frame()

    @cached_property
    def nics(self) -> pl.DataFrame:
        """One row for each linked port of a compute NIC in an operator's file."""
        return self.inventory.nics_table() if self.inventory else NICS.to_frame()

    @cached_property
    def findings(self) -> pl.DataFrame:
        """One row for each thing that looks miswired in an operator's file."""
        return findings_table(self.inventory.findings if self.inventory else ())

    @property
    def added_faults(self) -> tuple[Fault, ...]:
        """The faults that the user added, without the faults that an operator's file shows."""
        return self.faults[len(self.inventory.faults()) :] if self.inventory else self.faults

    def ideal(self) -> "Cluster":
        """Returns the cluster as papers model it: data-sheet bandwidths and nothing else.

        An ideal cluster has no latency, no packets, no overheads of the collective library and no
        PXN. Any GPU of a domain may forward for another, as in the Rail-only paper, unless the
        cluster was built with a `relay`.

        Returns:
            A new cluster, with the same links and faults.

        Example:
            >>> cluster = rs.rail_only("dgx-h100", gpus=8).ideal()
            >>> round(rs.collective(cluster, "all_gather", "1GB").busbw / 1e9)
            450
        """
        fabric = replace(
            self.fabric,
            latency=np.zeros_like(self.fabric.latency),
            pxn=np.zeros_like(self.fabric.pxn),
            chosen_relay=self.fabric.chosen_relay or "domain",
            is_fluid=True,
        )
        return replace(self, fabric=fabric, is_ideal=True)

    def with_technology(
        self, technology: TechnologyName | None = None, *, queue_pairs: int | None = None
    ) -> "Cluster":
        """Returns a cluster with the same links, but another technology or other queue pairs.

        Args:
            technology: "infiniband" sprays packets by each switch's queues. "roce" hashes each
                queue pair onto one path, and pauses congested links. "ultra_ethernet" sprays by
                feedback to the senders. None keeps the cluster's technology.
            queue_pairs: The number of queue pairs between two NIC ports, up to 256. None keeps the
                cluster's setting.

        Returns:
            A new cluster, or this one if both arguments are None.

        Example:
            >>> cluster = rs.fat_tree("dgx-h100", gpus=64).with_technology("roce", queue_pairs=4)
            >>> cluster.technology, cluster.queue_pairs
            ('roce', 4)
        """
        if technology is None and queue_pairs is None:
            return self
        chosen = self.fabric.technology if technology is None else technology_of(technology)
        count = check_queue_pairs(queue_pairs) or self.queue_pairs
        fabric = replace(
            self.fabric, technology=chosen, queue_pairs=count, times_last_switch=self.as_written
        )
        partitions = []
        for partition in self.partitions:
            if partition.design and chosen:
                design = replace(partition.design, technology=chosen.name, queue_pairs=count)
                partition = replace(partition, design=design)
            partitions.append(partition)
        return replace(self, fabric=fabric, partitions=tuple(partitions))

    def fail(
        self,
        *,
        gpus: Iterable[int] = (),
        nics: Iterable[int] = (),
        switches: Iterable[int | str] = (),
        links: Iterable[int] = (),
        domains: Iterable[int] = (),
        rails: Iterable[int] = (),
        share: float = 0.0,
        seed: int = 0,
        recover: bool = True,
    ) -> "Cluster":
        """Returns the cluster with some of its parts failed.

        A collective on the new cluster runs over the GPUs that survive. Failed parts still count in
        `n_gpus` and in the cost.

        Args:
            gpus: The numbers of GPUs that are lost, with all their links.
            nics: The numbers of the GPUs whose NICs fail. The GPUs stay alive.
            switches: Switches, by their row or their name in `switches`.
            links: Links, by their row in `links`. Both directions of the cable fail.
            domains: The numbers of domains whose GPUs are all lost.
            rails: The numbers of rails whose NICs all fail. The GPUs stay alive.
            share: A share from 0 to 1 of parts that also fail at random. It applies to each of the
                NICs, the cables between switches, and the switches above the leaves.
            seed: The seed of that random choice. The same seed picks the same NICs in any network.
            recover: Whether software rebalances traffic around the faults. With False, all the
                traffic of a dead NIC goes to the next NIC, and nothing is rebalanced. False also
                holds for the cluster's earlier and later faults.

        Returns:
            A new cluster, which has these faults as well as any earlier ones.

        Raises:
            InputError: If a part does not exist, or if no GPU would be left.

        Example:
            >>> cluster = rs.rail_only("dgx-h100", gpus=16).fail(nics=[3])
            >>> cluster.links.filter(bandwidth=0).select("src", "dst").rows()
            [('gpu3', 'leaf0'), ('leaf0', 'gpu3')]
        """
        parts = {"gpus": gpus, "nics": nics, "switches": switches, "links": links}
        parts |= {"domains": domains, "rails": rails}
        faults = checked_failures(self.fabric, parts) + random_failures(self.fabric, share, seed)
        return self._with_faults(faults, recover)

    def degrade(
        self,
        *,
        gpus: Mapping[int, float] | None = None,
        nics: Mapping[int, float] | None = None,
        switches: Mapping[int, float] | None = None,
        links: Mapping[int, float] | None = None,
        domains: Mapping[int, float] | None = None,
        rails: Mapping[int, float] | None = None,
        recover: bool = True,
    ) -> "Cluster":
        """Returns the cluster with some of its parts slowed down.

        Each kind of part takes a dict from a part's number to the share of its speed that is left,
        above 0 and up to 1. For example, `{3: 0.5}` halves the speed of part 3.

        Args:
            gpus: GPUs that compute slowly. Their links keep their speed.
            nics: Slow NICs, by the number of their GPU.
            switches: Switches whose links are all slow, by their row or name in `switches`.
            links: Slow links, by their row in `links`. Both directions of the cable are slowed.
            domains: Domains whose GPUs all compute slowly.
            rails: Rails whose NICs are all slow.
            recover: Whether software rebalances traffic around the faults, as in `fail`.

        Returns:
            A new cluster, which has these faults as well as any earlier ones.

        Example:
            >>> cluster = rs.rail_only("dgx-h100", gpus=16).degrade(nics={0: 0.5})
            >>> cluster.links.filter(src="gpu0", kind="nic")["bandwidth"].item() / 1e9
            25.0
        """
        parts = {"gpus": gpus, "nics": nics, "switches": switches, "links": links}
        parts |= {"domains": domains, "rails": rails}
        return self._with_faults(checked_slowdowns(self.fabric, parts), recover)

    def to_toml(self, path: FilePath) -> Path:
        """Saves the cluster, with its faults and any calibration, for `rs.read_cluster`.

        Args:
            path: The TOML file to write. An existing file is replaced.

        Returns:
            The path of the file.

        Example:
            >>> path = rs.fat_tree("dgx-h100", gpus=64, name="hall 2").to_toml("hall.toml")
            >>> rs.read_cluster(path).name
            'hall 2'
        """
        from railsim.formats.clusters.cluster_toml import write_cluster

        return write_cluster(self, path)

    def chart(self) -> "TopLevelMixin":
        """Draws the cluster's topology.

        Returns:
            An Altair chart, which a notebook shows.

        Example:
            >>> rs.rail_optimized("dgx-h100", gpus=16).chart().save("topology.json")
        """
        from railsim.charts.topology import topology

        return topology(self)

    def _with_faults(self, faults: list[Fault], recover: bool) -> "Cluster":
        recovers = true_or_false("recover", recover) and self.fabric.recover
        fabric = damaged(self.fabric, faults, recovers)
        return replace(self, fabric=fabric, faults=(*self.faults, *faults))

    def _title(self) -> str:
        return f"{self.name}: {self.n_gpus:,} GPUs{', ideal' if self.is_ideal else ''}"

    def _facts(self) -> dict[str, str]:
        fabric = self.fabric
        facts = {"switches": f"{len(fabric.radix):,}", "links": f"{len(fabric.src):,}"}
        if not self.border and (self.design or self.partitions[0].graph):
            count = self.n_gpus // self.domain.size
            facts["domains"] = f"{count:,} × {self.domain.name} of {self.domain.size}"
        if self.inventory:
            hosts = self.inventory.survey.hosts
            facts["hosts"] = f"{len(hosts):,}, from {hosts[0].name} to {hosts[-1].name}"
            per_tier = enumerate(np.bincount(fabric.tier[fabric.switch_of >= 0]))
            counts = (f"{switches:,} {tier_name(tier)}" for tier, switches in per_tier if switches)
            facts["tiers"] = ", ".join(counts) if self.is_clos else "flat"
        if design := self.design:
            facts["tiers"] = f"{len(design.clos.tiers)} of radix {design.radix}"
            thinnest = design.thinnest_tier
            if thinnest.oversubscription > 1:
                switch = tier_name(thinnest.level + 1)
                facts["tiers"] += f", {thinnest.oversubscription:.3g}:1 above each {switch}"
        for number, partition in enumerate(self.partitions):
            if self.border and partition.design:
                facts[f"part {number}"] = (
                    f"{partition.design.n_domains:,} × {partition.domain.name}, "
                    f"{partition.design.network}, "
                    f"{format_bandwidth(partition.border_capacity)} to the border"
                )
        if self.technology:
            pairs = f", {self.queue_pairs} queue pairs" if self.queue_pairs else ""
            facts["technology"] = self.technology + pairs
        if self.added_faults:
            facts["faults"] = "; ".join(map(str, self.added_faults))
        return facts


def check_cluster(cluster: object, name: str = "cluster") -> Cluster:
    return instance_of(name, cluster, Cluster, "rs.rail_only, rs.fat_tree or rs.read_cluster")
