"""Puts a log's run on the hosts that it names, in a cluster read from an operator's file."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from railsim._base.columns import Ints, ints
from railsim.calibration.measurements import MeasuredRun
from railsim.fabric import Cluster
from railsim.fabric.survey.findings import Finding
from railsim.fabric.survey.inventory import Inventory
from railsim.fabric.survey.repair import repaired
from railsim.fabric.survey.switch_graph import SwitchGraph
from railsim.formats.clusters.servers import host_key
from railsim.formats.nccl_tests.statements import Statements
from railsim.hardware import Domain


@dataclass(frozen=True, eq=False)
class PlacedRun(MeasuredRun):
    """A run whose GPUs are known on the operator's cluster. On any other, it is placed as usual."""

    team: tuple[str, ...]
    """Its hosts, as the operator's file spells them."""
    gpus: Ints
    domains: int

    def count_domains(self, domain: Domain) -> int:
        return max(self.domains, super().count_domains(domain))

    def gpus_on(self, cluster: Cluster) -> Ints:
        return self.gpus if cluster.inventory else super().gpus_on(cluster)


class Route(NamedTuple):
    """The switches that the traffic among some hosts passes, along their rails."""

    leaves: frozenset[str]
    climbing: frozenset[str]
    """The switches whose uplinks it takes."""
    tops: frozenset[str]
    """The switches where it turns down again."""


class HostMap:
    """An operator's cluster, with what `explain` asks of it for each run."""

    def __init__(self, wired: Cluster, inventory: Inventory) -> None:
        self.wired, self.inventory = wired, inventory
        self._names = {host_key(host): host for host in inventory.gpus}
        self._domains = dict(inventory.survey.hosts)
        self._leaves: dict[str, dict[int, str]] = defaultdict(dict)
        for cable in inventory.survey.nics:
            self._leaves[cable.host][cable.slot] = cable.switch
        self._graph = SwitchGraph.of(inventory.survey.nics, inventory.survey.trunks)
        self._routes: dict[frozenset[str], Route] = {}

    @cached_property
    def mended(self) -> Cluster:
        """Runs are held to the fabric as it should be, or a miswired one would pass as healthy."""
        return repaired(self.wired, self.inventory.findings)

    def host(self, logged: str) -> str | None:
        """The file's name for a host of a log."""
        return logged if logged in self.inventory.gpus else self._names.get(host_key(logged))

    def team(self, logged: Iterable[str]) -> tuple[str, ...]:
        """The file's names for some hosts, or none unless it has them all."""
        found = [self.host(name) for name in logged]
        return tuple(filter(None, found)) if all(found) else ()

    def placed(self, run: MeasuredRun, stated: Statements) -> MeasuredRun:
        """The run on the first GPUs of its hosts, if the log lists every rank's host."""
        members = sorted(stated.members().items())
        counts = Counter(self.team(device.host for _, device in members))
        if counts.total() != run.ranks or max(counts.values()) > self.wired.domain.host_size:
            return run
        gpus = ints(
            [gpu for host, count in counts.items() for gpu in self.inventory.gpus[host][:count]]
        )
        domains = len(set(self.wired.fabric.domain_of[gpus].tolist()))
        return PlacedRun(**vars(run), team=tuple(counts), gpus=gpus, domains=domains)

    def shape(self, run: PlacedRun) -> Hashable:
        """Runs of one shape take the same time on the mended fabric, so they share a prediction."""
        if self.wired.added_faults:
            return run.gpus.tobytes()
        fabric, first = self.wired.fabric, run.gpus[0]
        leaves = tuple(tuple(self._leaves[host].items()) for host in run.team)
        places = fabric.rail_of[run.gpus] if run.domains > 1 else run.gpus - first
        racks = [self._domains[host] for host in run.team]
        return leaves, places.tobytes(), tuple(map(racks.index, racks))

    def route(self, team: tuple[str, ...]) -> Route:
        """Hosts of one domain send nothing over the network."""
        rails = defaultdict(set)
        if len({self._domains[host] for host in team}) > 1:
            for host in team:
                for slot, leaf in self._leaves[host].items():
                    rails[slot].add(leaf)
        routes = [self._route_between(frozenset(leaves)) for leaves in rails.values()]
        return Route(*(frozenset().union(*(one[part] for one in routes)) for part in range(3)))

    def findings_on(self, team: tuple[str, ...]) -> list[Finding]:
        """Those that the traffic among these hosts meets."""
        route = self.route(team)
        return [
            one for one in self.inventory.findings if route.leaves and self._meets(one, team, route)
        ]

    def _meets(self, finding: Finding, team: tuple[str, ...], route: Route) -> bool:
        if finding.peer is None:
            return not self.inventory.hosts_of(finding).isdisjoint(team)
        return finding.switch in route.climbing or {finding.switch, finding.peer} <= route.leaves

    def _route_between(self, leaves: frozenset[str]) -> Route:
        """Climbs from each leaf, a tier at a time, until all have reached a common switch."""
        if leaves not in self._routes:
            reached, climbing = [{leaf} for leaf in leaves], set[str]()
            while all(reached) and not set.intersection(*reached):
                climbing.update(*reached)
                reached = [
                    {up for one in own for up in self._graph.parents(one)} for own in reached
                ]
            tops = frozenset(set.intersection(*reached))
            self._routes[leaves] = Route(leaves, frozenset(climbing), tops)
        return self._routes[leaves]
