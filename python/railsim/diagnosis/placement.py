"""Places a log's run on the hosts that it names, in a cluster read from an operator's file."""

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
from railsim.formats.nccl_tests.statements import LogStatements
from railsim.hardware import Domain


@dataclass(frozen=True, eq=False)
class PlacedRun(MeasuredRun):
    """A run whose GPUs on the operator's cluster are known.

    On a cluster that railsim builds to simulate a cause, it is placed like any other run.
    """

    host_names: tuple[str, ...]
    """The run's hosts, as the operator's file spells them."""
    gpus: Ints
    n_domains: int

    def count_domains(self, domain: Domain) -> int:
        return max(self.n_domains, super().count_domains(domain))

    def gpus_on(self, cluster: Cluster) -> Ints:
        return self.gpus if cluster.inventory else super().gpus_on(cluster)


class SwitchRoute(NamedTuple):
    """The switches that the traffic among some hosts passes, if it keeps to its rails."""

    leaves: frozenset[str]
    via_uplinks_of: frozenset[str]
    """The switches whose uplinks the traffic takes."""
    turning_points: frozenset[str]
    """The switches at which the traffic stops climbing and turns down again."""


class HostMap:
    """Finds the hosts of a log in an operator's cluster, and the routes between those hosts."""

    def __init__(self, cluster: Cluster, inventory: Inventory) -> None:
        self.as_wired = cluster
        self.inventory = inventory
        self._host_by_key = {host_key(host): host for host in inventory.gpus}
        self._domain_of_host = dict(inventory.survey.hosts)
        self._leaves_of_host: dict[str, dict[int, str]] = defaultdict(dict)
        for cable in inventory.survey.nics:
            self._leaves_of_host[cable.host][cable.slot] = cable.switch
        self._graph = SwitchGraph.of(inventory.survey.nics, inventory.survey.trunks)
        self._routes: dict[frozenset[str], SwitchRoute] = {}

    @cached_property
    def fully_repaired(self) -> Cluster:
        """The cluster with every finding repaired.

        Runs are compared with this cluster. Otherwise a miswired fabric would pass as healthy.
        """
        return repaired(self.as_wired, self.inventory.findings)

    def find_host(self, logged_name: str) -> str | None:
        """Returns the name that the operator's file has for a host of a log."""
        if logged_name in self.inventory.gpus:
            return logged_name
        return self._host_by_key.get(host_key(logged_name))

    def find_hosts(self, logged_names: Iterable[str]) -> tuple[str, ...]:
        """Returns the file's names for hosts of a log, or nothing if the file lacks any of them."""
        hosts = [self.find_host(name) for name in logged_names]
        return tuple(filter(None, hosts)) if all(hosts) else ()

    def place(self, run: MeasuredRun, statements: LogStatements) -> MeasuredRun:
        """Puts a run on the first GPUs of each of its hosts.

        The run is returned unchanged unless the log gives a known host for every rank.
        """
        by_rank = sorted(statements.members().items())
        ranks_on_host = Counter(self.find_hosts(device.host for _, device in by_rank))
        host_size = self.as_wired.domain.host_size
        if ranks_on_host.total() != run.ranks or max(ranks_on_host.values()) > host_size:
            return run
        gpus_of = self.inventory.gpus
        gpus = ints([gpu for host, count in ranks_on_host.items() for gpu in gpus_of[host][:count]])
        n_domains = len(set(self.as_wired.fabric.domain_of[gpus].tolist()))
        return PlacedRun(
            **vars(run), host_names=tuple(ranks_on_host), gpus=gpus, n_domains=n_domains
        )

    def position_key(self, run: PlacedRun) -> Hashable:
        """Returns a key that is equal for runs that take the same time on the repaired fabric."""
        if self.as_wired.added_faults:
            return run.gpus.tobytes()
        leaves = tuple(tuple(self._leaves_of_host[host].items()) for host in run.host_names)
        if run.n_domains > 1:
            gpu_positions = self.as_wired.fabric.rail_of[run.gpus]
        else:
            gpu_positions = run.gpus - run.gpus[0]
        domains = [self._domain_of_host[host] for host in run.host_names]
        first_host_in_same_domain = tuple(map(domains.index, domains))
        return leaves, gpu_positions.tobytes(), first_host_in_same_domain

    def route_among(self, hosts: tuple[str, ...]) -> SwitchRoute:
        """Returns the switches on all the hosts' rails. Hosts in one domain use no switches."""
        leaves_by_slot = defaultdict(set)
        if len({self._domain_of_host[host] for host in hosts}) > 1:
            for host in hosts:
                for slot, leaf in self._leaves_of_host[host].items():
                    leaves_by_slot[slot].add(leaf)
        routes = [self._route_between(frozenset(leaves)) for leaves in leaves_by_slot.values()]
        return SwitchRoute(
            leaves=frozenset().union(*(route.leaves for route in routes)),
            via_uplinks_of=frozenset().union(*(route.via_uplinks_of for route in routes)),
            turning_points=frozenset().union(*(route.turning_points for route in routes)),
        )

    def findings_among(self, hosts: tuple[str, ...]) -> list[Finding]:
        """Lists the findings that lie on the route of the traffic among these hosts."""
        route = self.route_among(hosts)
        if not route.leaves:
            return []
        return [
            finding for finding in self.inventory.findings if self._is_on(finding, hosts, route)
        ]

    def _is_on(self, finding: Finding, hosts: tuple[str, ...], route: SwitchRoute) -> bool:
        is_between_switches = finding.peer is not None
        if not is_between_switches:
            return not self.inventory.hosts_of(finding).isdisjoint(hosts)
        joins_two_leaves = {finding.switch, finding.peer} <= route.leaves
        return finding.switch in route.via_uplinks_of or joins_two_leaves

    def _route_between(self, leaves: frozenset[str]) -> SwitchRoute:
        """Climbs from each leaf, one tier at a time, until all of them reach a common switch."""
        if leaves not in self._routes:
            reached_from_each_leaf = [{leaf} for leaf in leaves]
            climbed: set[str] = set()
            while all(reached_from_each_leaf) and not set.intersection(*reached_from_each_leaf):
                climbed.update(*reached_from_each_leaf)
                reached_from_each_leaf = [
                    {parent for switch in switches for parent in self._graph.parents(switch)}
                    for switches in reached_from_each_leaf
                ]
            common = frozenset(set.intersection(*reached_from_each_leaf))
            self._routes[leaves] = SwitchRoute(leaves, frozenset(climbed), common)
        return self._routes[leaves]
