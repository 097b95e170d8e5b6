"""The cluster that users hold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from railsim._base.checks import instance_of, true_or_false
from railsim._base.choices import TechnologyName
from railsim._base.columns import Ints
from railsim._base.display import Summarized
from railsim._base.files import FilePath
from railsim._base.units import format_bandwidth
from railsim.fabric.border import Border
from railsim.fabric.faults import Fault, damaged, drawn, failures, slowdowns
from railsim.fabric.graph import Fabric, tier_name
from railsim.fabric.partition import Partition
from railsim.fabric.survey.findings import findings_table
from railsim.fabric.survey.inventory import HOSTS, NICS, Inventory
from railsim.fabric.topologies.design import Design
from railsim.hardware import Domain
from railsim.hardware.technology import check_queue_pairs, technology_of

if TYPE_CHECKING:
    from altair import TopLevelMixin

_NOT_A_CLOS = "NCCL's overheads were measured on Clos networks, and are assumed for this one."


@dataclass(frozen=True, eq=False, repr=False)
class Cluster(Summarized):
    """GPUs and the network between them. Make one with a builder or with `read_cluster`."""

    name: str
    fabric: Fabric
    partitions: tuple[Partition, ...]
    border: Border | None = None
    """What joins the partitions, if there are several."""
    is_ideal: bool = False
    as_written: bool = False
    """Whether its links' figures hold as they stand, with no library's overheads."""
    faults: tuple[Fault, ...] = ()
    standby: tuple[int, ...] = ()
    """Idle GPUs that a job holds beside a spare, and that forward for it."""
    inventory: Inventory | None = None
    """The hosts, cables and findings of the operator's file that it was read from."""

    @property
    def n_gpus(self) -> int:
        """Failed ones included."""
        return self.fabric.n_gpus

    @property
    def domain(self) -> Domain:
        """Its kind of domain; in a mixed cluster, that of the first partition."""
        return self.partitions[0].domain

    @property
    def design(self) -> Design | None:
        """How it was built, unless it is a graph or mixed."""
        return None if self.border else self.partitions[0].design

    @property
    def relay(self) -> str:
        return self.fabric.relay

    @property
    def technology(self) -> TechnologyName | None:
        """None for a file's links, which are pure fluid unless one was given."""
        return self.fabric.technology.name if self.fabric.technology else None

    @property
    def queue_pairs(self) -> int | None:
        """None if they are left to the software: NCCL has 2 between two NICs, and DeepEP 24."""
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
        """Whether a collective library adds anything to the links' own figures."""
        return not (self.is_ideal or self.as_written)

    @property
    def notes(self) -> tuple[str, ...]:
        """What its times rest on that no measurement backs, and what was odd in its description."""
        return self.notes_on(np.arange(self.n_gpus))

    def notes_on(self, gpus: Ints) -> tuple[str, ...]:
        """Those of its `notes` that concern these GPUs."""
        notes: list[str] = []
        for one in (self.partitions[number] for number in self.partitions_of(gpus)):
            notes += [one.domain.library.caveat] if self.has_overheads else []
            notes += [_NOT_A_CLOS] if self.has_overheads and not self.is_clos else []
            notes += one.notes
        return tuple(dict.fromkeys(filter(None, notes)))

    def with_note(self, note: str) -> "Cluster":
        noted = (replace(one, notes=(*one.notes, note)) for one in self.partitions)
        return replace(self, partitions=tuple(noted))

    def partitions_of(self, gpus: Ints) -> list[int]:
        """The numbers of the partitions that hold any of these GPUs."""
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
        fabric, count = self.fabric, len(self.fabric.radix)
        nodes = np.unique(np.append(-1, fabric.switch_of), return_index=True)[1][1:] - 1
        bins = [fabric.switch_of[ends] + 1 for ends in (fabric.src, fabric.dst)]
        ports = np.maximum(*(np.bincount(ends, minlength=count + 1)[1:] for ends in bins))
        if not (self.as_written or self.border):
            ports = fabric.ports_used
        alive = sum(np.bincount(ends, fabric.bandwidth, count + 1)[1:] for ends in bins)
        return pl.DataFrame(
            {
                "switch": np.arange(count),
                "name": fabric.node_names.gather(nodes),
                "tier": fabric.tier[nodes],
                "radix": fabric.radix,
                "ports_used": ports,
                "failed": np.equal(alive, 0),
            }
        )

    @cached_property
    def hosts(self) -> pl.DataFrame:
        """One row for each host that an operator's file names: `host`, `domain` and `gpus`.

        It is empty for a cluster from any other source.
        """
        return self.inventory.hosts_table() if self.inventory else HOSTS.to_frame()

    @cached_property
    def nics(self) -> pl.DataFrame:
        """One row for each linked port of those hosts' compute NICs.

        The columns are `host`, `nic`, `rail`, `gpu`, the `switch` and `port` that it is cabled to,
        its `rate`, such as `4xNDR`, and its `link` in `links`.
        """
        return self.inventory.nics_table() if self.inventory else NICS.to_frame()

    @cached_property
    def findings(self) -> pl.DataFrame:
        """One row for each thing that looks miswired in an operator's file.

        The columns are `kind`, `host`, `nic`, `switch`, `port`, `peer`, `link` and `detail`.
        `check_wiring` adds what each costs in time.
        """
        return findings_table(self.inventory.findings if self.inventory else ())

    @property
    def added_faults(self) -> tuple[Fault, ...]:
        """Its faults, less those that stand for what an operator's file shows."""
        return self.faults[len(self.inventory.faults()) :] if self.inventory else self.faults

    def ideal(self) -> "Cluster":
        """The papers' setting: data-sheet bandwidths, with no latency, packets, overheads or PXN.

        Any GPU of a domain forwards for another, unless the cluster was built with a `relay`.
        """
        latency, pxn = np.zeros_like(self.fabric.latency), np.zeros_like(self.fabric.pxn)
        relay = self.fabric.chosen_relay or "domain"
        fabric = replace(self.fabric, latency=latency, pxn=pxn, chosen_relay=relay, is_fluid=True)
        return replace(self, fabric=fabric, is_ideal=True)

    def with_technology(
        self, technology: TechnologyName | None = None, *, queue_pairs: int | None = None
    ) -> "Cluster":
        """The same links under another technology, or with other queue pairs. None changes nothing.

        Example:
            >>> rs.fat_tree("dgx-h100", gpus=64).with_technology("roce", queue_pairs=4).technology
            'roce'
        """
        if technology is None and queue_pairs is None:
            return self
        row = self.fabric.technology if technology is None else technology_of(technology)
        count = check_queue_pairs(queue_pairs) or self.queue_pairs
        fabric = replace(
            self.fabric, technology=row, queue_pairs=count, times_last_switch=self.as_written
        )
        partitions = tuple(
            replace(one, design=replace(one.design, technology=row.name, queue_pairs=count))
            if one.design and row
            else one
            for one in self.partitions
        )
        return replace(self, fabric=fabric, partitions=partitions)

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
        """This cluster without some parts.

        NICs go by their GPU's number, switches and links by their rows in `switches` and `links`.
        A link fails in both directions. A failed NIC or rail leaves its GPUs alive. Without
        `recover`, a dead NIC's traffic all goes to the next one and nothing is rebalanced.

        That `share` of the NICs, of the cables between switches and of the switches above the
        leaves fails too, drawn by `seed`. One seed takes the same NICs from any network.
        """
        parts = {"gpus": gpus, "nics": nics, "switches": switches, "links": links}
        parts |= {"domains": domains, "rails": rails}
        return self._with(failures(self.fabric, parts) + drawn(self.fabric, share, seed), recover)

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
        """This cluster with some parts at a share of their speed. A slow GPU computes slowly."""
        parts = {"gpus": gpus, "nics": nics, "switches": switches, "links": links}
        parts |= {"domains": domains, "rails": rails}
        return self._with(slowdowns(self.fabric, parts), recover)

    def to_toml(self, path: FilePath) -> Path:
        """Saves what `read_cluster` needs to make this cluster again."""
        from railsim.formats.clusters.cluster_toml import write_cluster

        return write_cluster(self, path)

    def chart(self) -> "TopLevelMixin":
        """A picture of the topology."""
        from railsim.charts.topology import topology

        return topology(self)

    def _with(self, faults: list[Fault], recover: bool) -> "Cluster":
        adapts = true_or_false("recover", recover) and self.fabric.recover
        fabric = damaged(self.fabric, faults, adapts)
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
            tiers = np.bincount(fabric.tier[fabric.switch_of >= 0])
            counts = (f"{n:,} {tier_name(tier)}" for tier, n in enumerate(tiers) if n)
            facts["tiers"] = ", ".join(counts) if self.is_clos else "flat"
        if design := self.design:
            level, ratio, _ = design.thinnest
            facts["tiers"] = f"{len(design.clos.tiers)} of radix {design.radix}"
            facts["tiers"] += f", {ratio:.3g}:1 above each {tier_name(level + 1)}" * (ratio > 1)
        for number, one in enumerate(self.partitions):
            if self.border and one.design:
                facts[f"part {number}"] = (
                    f"{one.design.n_domains:,} × {one.domain.name}, {one.design.network}, "
                    f"{format_bandwidth(one.border_capacity)} to the border"
                )
        if self.technology:
            pairs = f", {self.queue_pairs} queue pairs" if self.queue_pairs else ""
            facts["technology"] = self.technology + pairs
        if self.added_faults:
            facts["faults"] = "; ".join(map(str, self.added_faults))
        return facts


def check_cluster(cluster: object, name: str = "cluster") -> Cluster:
    return instance_of(name, cluster, Cluster, "rs.rail_only, rs.fat_tree or rs.read_cluster")
