"""Reads runs of the packet simulator htsim, and plays the same flows in railsim.

The network has two tiers, with links of 400 Gb/s and 1 µs. A hashed run names each flow's spine, so
it is played by `simulate_flows`. A sprayed run is played as sends on a graph of the same links.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from railsim._base.choices import TechnologyName
from railsim._base.columns import Floats, floats
from railsim.fabric import Cluster
from railsim.fabric.topologies.graphs import graph_cluster
from railsim.hardware.technology import Technology
from railsim.workloads import Workload, simulate
from railsim.workloads.flows import simulate_flows

_LINK_BANDWIDTH = 50e9
_LINK_LATENCY = 1e-6
_SLOW_LINK_SHARE = 0.25
# Some tables of cases lack these columns.
_DEFAULT_SHAPE = {"hosts": 128, "hosts_a_leaf": 16, "slow_spines": 0, "slow_leaves": 0}
TECHNOLOGY_OF_TRANSPORT: dict[str, TechnologyName] = {
    "nscc-spray": "ultra_ethernet",
    "nscc-oblivious": "ultra_ethernet",
    "nscc-ecmp": "ultra_ethernet",
    "deep-ecmp": "roce",
    "pfc-ecmp": "roce",
    "deep-ar": "infiniband",
}
"""The technology that each of htsim's transports stands for."""


@dataclass(frozen=True, eq=False)
class PacketRun:
    """One run of htsim. Links from the first `slow_leaves` to the first `slow_spines` are slow."""

    name: str
    pattern: str
    transport: str
    hosts: int
    hosts_a_leaf: int
    oversubscription: int
    slow_spines: int
    slow_leaves: int
    flows: pl.DataFrame
    """Has the columns `src`, `dst`, `size`, `job` and `finish_us`, and `spine` if it is hashed."""

    @property
    def is_sprayed(self) -> bool:
        return not self.transport.endswith("ecmp")

    @cached_property
    def links(self) -> pl.DataFrame:
        cables = [
            (f"gpu{host}", f"leaf{host // self.hosts_a_leaf}", _LINK_BANDWIDTH)
            for host in range(self.hosts)
        ]
        for leaf in range(self.hosts // self.hosts_a_leaf):
            for spine in range(self.hosts_a_leaf // self.oversubscription):
                is_slow = leaf < self.slow_leaves and spine < self.slow_spines
                bandwidth = _LINK_BANDWIDTH * _SLOW_LINK_SHARE if is_slow else _LINK_BANDWIDTH
                cables.append((f"leaf{leaf}", f"spine{spine}", bandwidth))
        upward = pl.DataFrame(cables, schema=["src", "dst", "bandwidth"], orient="row")
        downward = upward.with_columns(src="dst", dst="src")
        return pl.concat([upward, downward]).with_columns(latency=_LINK_LATENCY)

    def predicted_finishes(self, technology: Technology | None) -> Floats:
        """Returns the seconds until each flow is acknowledged, which is when htsim counts it done.

        With no technology, the flows are a pure fluid.
        """
        if self.is_sprayed:
            arrived = self._sprayed_arrivals(technology)
        else:
            arrived = self._hashed_arrivals(technology)
        src_leaf = self.flows["src"] // self.hosts_a_leaf
        dst_leaf = self.flows["dst"] // self.hosts_a_leaf
        links_back = np.where(src_leaf == dst_leaf, 2, 4)
        return arrived + _LINK_LATENCY * links_back

    def _sprayed_arrivals(self, technology: Technology | None) -> Floats:
        cluster = self._fluid_cluster
        if technology:
            cluster = cluster.with_technology(technology.name)
            # During a fit, the technology's constants differ from those stored under its name.
            cluster = replace(cluster, fabric=replace(cluster.fabric, technology=technology))
        return floats(simulate(cluster, self._sends).ops["finish"])

    @cached_property
    def _fluid_cluster(self) -> Cluster:
        return graph_cluster(self.name, self.links, "dgx-h100")

    @cached_property
    def _sends(self) -> Workload:
        sends = Workload()
        for src, dst, size in self.flows.select("src", "dst", "size").rows():
            sends.send(src, dst, size)
        return sends

    def _hashed_arrivals(self, technology: Technology | None) -> Floats:
        link_of = {ends: link for link, ends in enumerate(self.links.select("src", "dst").rows())}
        paths = []
        for src, dst, spine in self.flows.select("src", "dst", "spine").rows():
            src_leaf = f"leaf{src // self.hosts_a_leaf}"
            dst_leaf = f"leaf{dst // self.hosts_a_leaf}"
            switches = [src_leaf] if src_leaf == dst_leaf else [src_leaf, f"spine{spine}", dst_leaf]
            nodes = [f"gpu{src}", *switches, f"gpu{dst}"]
            paths.append([link_of[ends] for ends in pairwise(nodes)])
        flows = self.flows.with_columns(path=pl.Series(paths))
        name = technology.name if technology else None
        return floats(simulate_flows(self.links, flows, technology=name)["finish"])


def read_packet_runs(folder: Path) -> list[PacketRun]:
    """Reads the runs under a folder, except those whose transport, such as DCQCN, railsim lacks."""
    runs = []
    for path in sorted(folder.rglob("cases.csv")):
        flows = pl.read_parquet(path.with_name("flows.parquet"))
        if "job" not in flows.columns:
            flows = flows.with_columns(job=pl.lit(0, pl.Int64))
        cases = pl.read_csv(path).filter(pl.col("transport").is_in(list(TECHNOLOGY_OF_TRANSPORT)))
        for case in cases.to_dicts():
            shape = {name: case.get(name, default) for name, default in _DEFAULT_SHAPE.items()}
            runs.append(
                PacketRun(
                    name=case["case"],
                    pattern=case["pattern"],
                    transport=case["transport"],
                    oversubscription=case["oversubscription"],
                    flows=flows.filter(case=case["case"]),
                    **shape,
                )
            )
    return runs
