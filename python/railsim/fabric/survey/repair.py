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
    """Returns the cluster with these findings repaired. Faults that the user added remain.

    Use the result only for timing, because its `inventory` still describes the fabric as wired.
    """
    if cluster.inventory is None or not findings:
        return cluster
    faults = [*cluster.inventory.faults(repaired=findings), *cluster.added_faults]
    fabric = damaged(rewired(cluster.fabric.as_built, findings), faults, cluster.fabric.recover)
    return replace(cluster, fabric=fabric, faults=tuple(faults))


def rewired(fabric: Fabric, findings: Collection[Finding]) -> Fabric:
    """Moves and adds cables in an undamaged fabric. Existing links and nodes keep their rows."""
    if not any(finding.new_leaf or finding.new_trunks for finding in findings):
        return fabric
    switches = np.flatnonzero(fabric.switch_of >= 0)
    node = dict(zip(fabric.node_names.gather(switches), switches.tolist(), strict=True))
    for finding in findings:
        if finding.new_leaf and finding.new_leaf not in node:
            node[finding.new_leaf] = fabric.n_nodes
            fabric = _with_a_leaf(fabric, finding.new_leaf)
    src = fabric.src.copy()
    dst = fabric.dst.copy()
    for finding in findings:
        if finding.new_leaf:
            rows = ints(finding.links)
            dst[rows] = src[rows + 1] = node[finding.new_leaf]
    trunks = [trunk for finding in findings for trunk in finding.new_trunks]
    ends = ints([(node[trunk.switch], node[trunk.peer]) for trunk in trunks]).reshape(-1, 2)
    nominal = np.append(fabric.nominal, np.repeat([trunk.bandwidth for trunk in trunks], 2))
    # In a Clos, a link's kind is the tier that it climbs to. Elsewhere, kind 2 is "switch-switch".
    trunk_kinds = fabric.tier[ends].max(axis=1) if fabric.is_clos else np.full(len(ends), 2)
    return replace(
        fabric,
        src=np.append(src, ends),
        dst=np.append(dst, ends[:, ::-1]),
        nominal=nominal,
        bandwidth=nominal,
        latency=np.append(fabric.latency, np.full(ends.size, fabric.latency[0])),
        zone=np.append(fabric.zone, np.full(ends.size, Zone.NETWORK)),
        kind=np.append(fabric.kind, np.repeat(trunk_kinds, 2)),
    )


def _with_a_leaf(fabric: Fabric, name: str) -> Fabric:
    """Adds a switch with no links, which has the tier and the radix of the first NIC's leaf."""
    return replace(
        fabric,
        tier=np.append(fabric.tier, fabric.tier[fabric.dst[0]]),
        switch_of=np.append(fabric.switch_of, len(fabric.radix)),
        radix=np.append(fabric.radix, fabric.radix[fabric.switch_of[fabric.dst[0]]]),
        given_names=(*fabric.node_names, name),
    )
