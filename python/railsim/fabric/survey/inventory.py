"""What a cluster keeps of the operator's file that it was read from."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import polars as pl

from railsim.fabric.faults import Fault
from railsim.fabric.survey.findings import Finding
from railsim.fabric.survey.records import Survey

HOSTS = pl.Schema({"host": pl.String(), "domain": pl.String(), "gpus": pl.List(pl.Int64())})
NICS = pl.Schema(
    {"host": pl.String(), "nic": pl.String(), "rail": pl.Int64(), "gpu": pl.Int64()}
    | {"switch": pl.String(), "port": pl.Int64(), "rate": pl.String(), "link": pl.Int64()}
)


@dataclass(frozen=True, eq=False)
class Inventory:
    """A survey with its findings, and the GPU numbers that its hosts have in the cluster."""

    survey: Survey
    findings: tuple[Finding, ...]
    gpus: Mapping[str, range]
    """The GPU numbers of each host, by the host's name."""
    slot_owners: tuple[int, ...]
    """For each slot, the index within the host of the GPU that the slot serves."""
    absent_gpus: tuple[int, ...]
    """The GPU numbers that pad each smaller rack to the size of the largest rack."""

    def faults(self, repaired: Iterable[Finding] = ()) -> list[Fault]:
        """Returns the faults that model the absent hosts, and the findings not in `repaired`.

        `Cluster.faults` starts with these, and the faults that the user adds follow them.
        """
        skipped = set(repaired)
        by_speed: dict[float, list[int]] = defaultdict(list)
        for finding in self.findings:
            if finding.speed < 1 and finding not in skipped:
                by_speed[finding.speed].extend(finding.links)
        faults = [Fault("links", tuple(sorted({*rows})), speed) for speed, rows in by_speed.items()]
        if self.absent_gpus:
            faults.append(Fault("gpus", self.absent_gpus, 0.0))
        return faults

    def hosts_of(self, finding: Finding) -> set[str]:
        """Returns the hosts whose NIC cables a finding is about."""
        if finding.peer is not None:
            return set()
        # Each cable has two rows, and the first cables are those of every slot of every host.
        return {self.survey.hosts[row // 2 // self.survey.slots].name for row in finding.links}

    def hosts_table(self) -> pl.DataFrame:
        rows = [(*host, list(self.gpus[host.name])) for host in self.survey.hosts]
        return pl.DataFrame(rows, schema=HOSTS, orient="row")

    def nics_table(self) -> pl.DataFrame:
        host_number = {host.name: number for number, host in enumerate(self.survey.hosts)}
        rails = {owner: rail for rail, owner in enumerate(sorted(set(self.slot_owners)))}
        rows = []
        for cable in self.survey.nics:
            owner = self.slot_owners[cable.slot]
            rows.append(
                {
                    "host": cable.host,
                    "nic": cable.nic or None,
                    "rail": rails[owner],
                    "gpu": self.gpus[cable.host][owner],
                    "switch": cable.switch,
                    "port": cable.port or None,
                    "rate": cable.rate or None,
                    "link": 2 * (host_number[cable.host] * self.survey.slots + cable.slot),
                }
            )
        return pl.DataFrame(rows, schema=NICS).sort("link")
