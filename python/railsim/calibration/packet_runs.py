"""Runs of the packet simulator htsim, and the same flows played by railsim.

The network has two tiers, with links of 400 Gb/s and 1 µs. A hashed run names each flow's spine,
so it is played by `simulate_flows`. A sprayed run is played as sends on a graph of the same links.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from railsim._base.choices import TechnologyName
from railsim._base.columns import Floats, floats
from railsim.fabric.topologies.graphs import graph_cluster
from railsim.hardware.technology import Technology
from railsim.workloads import Workload, simulate
from railsim.workloads.flows import simulate_flows

_BANDWIDTH, _LATENCY, _SLOW_SHARE = 50e9, 1e-6, 0.25
# What the first set of runs leaves unsaid.
_USUAL = {"hosts": 128, "hosts_a_leaf": 16, "slow_spines": 0, "slow_leaves": 0}
STANDS_FOR: dict[str, TechnologyName] = {
    "nscc-spray": "ultra_ethernet",
    "nscc-oblivious": "ultra_ethernet",
    "nscc-ecmp": "ultra_ethernet",
    "deep-ecmp": "roce",
    "pfc-ecmp": "roce",
    "deep-ar": "infiniband",
}


@dataclass(frozen=True, eq=False)
class PacketRun:
    name: str
    pattern: str
    transport: str
    hosts: int
    hosts_a_leaf: int
    oversubscription: int
    slow_spines: int
    slow_leaves: int
    flows: pl.DataFrame
    """Each has a `src`, a `dst`, a `size`, a `job`, a `finish_us`, and a `spine` if hashed."""

    @property
    def is_sprayed(self) -> bool:
        return not self.transport.endswith("ecmp")

    @cached_property
    def links(self) -> pl.DataFrame:
        cables = [
            (f"gpu{host}", f"leaf{host // self.hosts_a_leaf}", _BANDWIDTH)
            for host in range(self.hosts)
        ]
        for leaf in range(self.hosts // self.hosts_a_leaf):
            for spine in range(self.hosts_a_leaf // self.oversubscription):
                is_slow = leaf < self.slow_leaves and spine < self.slow_spines
                speed = _BANDWIDTH * (_SLOW_SHARE if is_slow else 1)
                cables.append((f"leaf{leaf}", f"spine{spine}", speed))
        up = pl.DataFrame(cables, schema=["src", "dst", "bandwidth"], orient="row")
        return pl.concat([up, up.with_columns(src="dst", dst="src")]).with_columns(latency=_LATENCY)

    def finishes(self, technology: Technology | None) -> Floats:
        """The seconds until each flow is acknowledged, which is when htsim counts it as done."""
        arrived = self._sprayed(technology) if self.is_sprayed else self._hashed(technology)
        here, there = (self.flows[end] // self.hosts_a_leaf for end in ("src", "dst"))
        return arrived + _LATENCY * np.where(here == there, 2, 4)

    def _sprayed(self, technology: Technology | None) -> Floats:
        graph = graph_cluster(self.name, self.links, "dgx-h100")
        if technology:
            graph = graph.with_technology(technology.name)
            graph = replace(graph, fabric=replace(graph.fabric, technology=technology))
        return floats(simulate(graph, self._sends).ops["finish"])

    @cached_property
    def _sends(self) -> Workload:
        sends = Workload()
        for src, dst, size in self.flows.select("src", "dst", "size").rows():
            sends.send(src, dst, size)
        return sends

    def _hashed(self, technology: Technology | None) -> Floats:
        row_of = {ends: row for row, ends in enumerate(self.links.select("src", "dst").rows())}
        paths = []
        for src, dst, spine in self.flows.select("src", "dst", "spine").rows():
            here, there = (f"leaf{host // self.hosts_a_leaf}" for host in (src, dst))
            switches = [here] if here == there else [here, f"spine{spine}", there]
            nodes = [f"gpu{src}", *switches, f"gpu{dst}"]
            paths.append([row_of[ends] for ends in pairwise(nodes)])
        flows = self.flows.with_columns(path=pl.Series(paths))
        name = technology.name if technology else None
        return floats(simulate_flows(self.links, flows, technology=name)["finish"])


def read_packet_runs(folder: Path) -> list[PacketRun]:
    """Those under a folder whose transport stands for a technology. DCQCN's stand for none."""
    runs = []
    for cases in sorted(folder.rglob("cases.csv")):
        flows = pl.read_parquet(cases.with_name("flows.parquet"))
        flows = flows if "job" in flows.columns else flows.with_columns(job=pl.lit(0, pl.Int64))
        for case in pl.read_csv(cases).filter(pl.col("transport").is_in([*STANDS_FOR])).to_dicts():
            shape = {name: case.get(name, usual) for name, usual in _USUAL.items()}
            labels = {name: case[name] for name in ("pattern", "transport", "oversubscription")}
            own = flows.filter(case=case["case"])
            runs.append(PacketRun(name=case["case"], flows=own, **labels, **shape))
    return runs
