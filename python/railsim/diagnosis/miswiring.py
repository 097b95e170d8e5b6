"""The findings of an operator's fabric as causes of a slow run."""

from collections.abc import Hashable

from railsim.diagnosis.causes import Cause
from railsim.diagnosis.placement import HostMap, PlacedRun
from railsim.fabric.survey.findings import Finding
from railsim.fabric.survey.repair import repaired
from railsim.formats.clusters.host_lists import natural_order, some_names

_CHECKS = {
    "wrong rail": "Move the cable.",
    "slow link": "Reseat or replace the cable, and check the ports' speeds in iblinkinfo.",
    "narrow link": "Clean or replace the cable, and check whether the port is split.",
    "missing NIC": "Every port should be Active in ibstat.",
    "missing leaf": "Check the leaf's power and its uplinks.",
    "missing uplink": "Look for ports that are Down in iblinkinfo.",
}
_SWITCHES_SHOWN = 8


class WiringCauses:
    """Makes each finding's cause once, so that a prediction can keep its rates."""

    def __init__(self, hosts: HostMap) -> None:
        self.hosts = hosts
        self._causes: dict[tuple[Finding, ...], Cause] = {}

    def of(self, run: PlacedRun) -> list[Cause]:
        """One for each finding on the run's route, and one for all of them together."""
        findings = self.hosts.findings_on(run.team)
        sets: list[tuple[Finding, ...]] = [(one,) for one in findings]
        if len(findings) > 1:
            sets.append(tuple(findings))
        for own in sets:
            if own not in self._causes:
                self._causes[own] = self._cause(own)
        return [self._causes[own] for own in sets]

    def _cause(self, findings: tuple[Finding, ...]) -> Cause:
        """NCCL may or may not steer around a fault, so a cause has both forms."""
        wired, name = self.hosts.wired, findings[0].detail
        if len(findings) == 1:
            wired = repaired(
                wired, [one for one in self.hosts.inventory.findings if one not in findings]
            )
        else:
            places = list(dict.fromkeys(str(one.switch or one.nic) for one in findings))
            name = f"{len(findings)} findings act together, at {some_names(places)}"
        check = " ".join(dict.fromkeys(_CHECKS[one.kind] for one in findings))
        return Cause(name, check, (wired, wired.fail(recover=False)), routing=None)

    def key(self, run: PlacedRun) -> Hashable:
        """Runs with one key meet the same findings in the same way."""
        findings, inventory = self.hosts.findings_on(run.team), self.hosts.inventory
        involved = [tuple(host in inventory.hosts_of(one) for host in run.team) for one in findings]
        return self.hosts.shape(run), tuple(findings), tuple(involved)

    def route_in_words(self, run: PlacedRun) -> str:
        route = self.hosts.route(run.team)
        leaves, above = (
            some_names(sorted(names, key=natural_order), _SWITCHES_SHOWN)
            for names in (route.leaves, route.tops - route.leaves)
        )
        if not leaves:
            return ""
        return f"Its traffic passes {leaves}" + (f", and above those {above}." if above else ".")
