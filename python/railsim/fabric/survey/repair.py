"""The cluster that an operator would have after repairing some findings."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from railsim._base.columns import ints
from railsim.fabric.cluster import Cluster
from railsim.fabric.faults import damaged
from railsim.fabric.graph import Fabric, Zone
from railsim.fabric.survey.findings import Finding


def repaired(cluster: Cluster, findings: Collection[Finding]) -> Cluster:
    """The cluster with these findings put right. Faults that the user added stay.

    It is for timing only: its `inventory` still describes the fabric as wired.
    """
    if cluster.inventory is None or not findings:
        return cluster
    faults = [*cluster.inventory.faults(repaired=findings), *cluster.added_faults]
    fabric = damaged(rewired(cluster.fabric.as_built, findings), faults, cluster.fabric.recover)
    return replace(cluster, fabric=fabric, faults=tuple(faults))


def rewired(fabric: Fabric, findings: Collection[Finding]) -> Fabric:
    """An undamaged fabric with cables moved and added. All links and nodes keep their numbers."""
    if not any(one.home or one.new_trunks for one in findings):
        return fabric
    switches = np.flatnonzero(fabric.switch_of >= 0)
    node = dict(zip(fabric.node_names.gather(switches), switches.tolist(), strict=True))
    for leaf in (one.home for one in findings if one.home and one.home not in node):
        node[leaf], fabric = fabric.n_nodes, _with_a_leaf(fabric, leaf)
    src, dst = fabric.src.copy(), fabric.dst.copy()
    for finding in findings:
        if finding.home:
            rows = ints(finding.links)
            dst[rows] = src[rows + 1] = node[finding.home]
    trunks = [trunk for one in findings for trunk in one.new_trunks]
    ends = ints([(node[one.switch], node[one.peer]) for one in trunks]).reshape(-1, 2)
    nominal = np.append(fabric.nominal, np.repeat([one.bandwidth for one in trunks], 2))
    between_switches = fabric.tier[ends].max(axis=1) if fabric.is_clos else np.full(len(ends), 2)
    return replace(
        fabric,
        src=np.append(src, ends),
        dst=np.append(dst, ends[:, ::-1]),
        nominal=nominal,
        bandwidth=nominal,
        latency=np.append(fabric.latency, np.full(ends.size, fabric.latency[0])),
        zone=np.append(fabric.zone, np.full(ends.size, Zone.NETWORK)),
        kind=np.append(fabric.kind, np.repeat(between_switches, 2)),
    )


def _with_a_leaf(fabric: Fabric, name: str) -> Fabric:
    return replace(
        fabric,
        tier=np.append(fabric.tier, fabric.tier[fabric.dst[0]]),
        switch_of=np.append(fabric.switch_of, len(fabric.radix)),
        radix=np.append(fabric.radix, fabric.radix[fabric.switch_of[fabric.dst[0]]]),
        given_names=(*fabric.node_names, name),
    )
