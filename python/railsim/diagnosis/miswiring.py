"""Turns the findings of an operator's fabric into causes of a slow run."""

from collections.abc import Hashable, Iterable

from railsim.diagnosis.causes import Cause
from railsim.diagnosis.placement import HostMap, PlacedRun
from railsim.fabric.survey.findings import Finding
from railsim.fabric.survey.repair import repaired
from railsim.formats.clusters.host_lists import abbreviated_names, natural_order

_CHECKS = {
    "wrong rail": "Move the cable to a leaf of the NIC's rail.",
    "slow link": "Reseat or replace the cable, and check the ports' speeds in iblinkinfo.",
    "narrow link": "Clean or replace the cable, and check whether the port is split.",
    "missing NIC": "Check that every port is Active in ibstat.",
    "missing leaf": "Check the leaf's power and its uplinks.",
    "missing uplink": "Look for ports that are Down in iblinkinfo.",
}
_SWITCHES_SHOWN = 8


class WiringCauses:
    """Makes the cause for each finding only once, so that predictions can cache its rates."""

    def __init__(self, host_map: HostMap) -> None:
        self.host_map = host_map
        self._causes: dict[tuple[Finding, ...], Cause] = {}

    def causes_for(self, run: PlacedRun) -> list[Cause]:
        """Returns a cause for each finding on the run's route, and one for them all together."""
        findings = self.host_map.findings_among(run.host_names)
        groups: list[tuple[Finding, ...]] = [(finding,) for finding in findings]
        if len(findings) > 1:
            groups.append(tuple(findings))
        for group in groups:
            if group not in self._causes:
                self._causes[group] = self._cause_from(group)
        return [self._causes[group] for group in groups]

    def prediction_key(self, run: PlacedRun) -> Hashable:
        """Returns a key that is equal for runs that meet the same findings in the same way."""
        findings = self.host_map.findings_among(run.host_names)
        hosts_affected = tuple(
            tuple(host in self.host_map.inventory.hosts_of(finding) for host in run.host_names)
            for finding in findings
        )
        return self.host_map.position_key(run), tuple(findings), hosts_affected

    def describe_route(self, run: PlacedRun) -> str:
        """Names the switches that the run's traffic passes, or returns "" if it passes none."""
        route = self.host_map.route_among(run.host_names)
        if not route.leaves:
            return ""
        sentence = f"The run's traffic passes {_switch_names(route.leaves)}"
        if above := route.turning_points - route.leaves:
            sentence += f", and higher up {_switch_names(above)}"
        return f"{sentence}."

    def _cause_from(self, findings: tuple[Finding, ...]) -> Cause:
        """Simulates a single finding as the only fault, and several on the fabric as wired."""
        cluster = self.host_map.as_wired
        if len(findings) == 1:
            name = findings[0].detail
            others = [other for other in self.host_map.inventory.findings if other not in findings]
            cluster = repaired(cluster, others)
        else:
            places = list(dict.fromkeys(str(finding.switch or finding.nic) for finding in findings))
            name = f"{len(findings)} findings act together, at {abbreviated_names(places)}"
        check = " ".join(dict.fromkeys(_CHECKS[finding.kind] for finding in findings))
        # The software may or may not steer traffic around the fault, so the cause has both forms.
        return Cause(name, check, (cluster, cluster.fail(recover=False)), routing=None)


def _switch_names(switches: Iterable[str]) -> str:
    return abbreviated_names(sorted(switches, key=natural_order), _SWITCHES_SHOWN)
