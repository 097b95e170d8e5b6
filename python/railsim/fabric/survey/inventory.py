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
    survey: Survey
    findings: tuple[Finding, ...]
    gpus: Mapping[str, range]
    """Of each host."""
    slot_owners: tuple[int, ...]
    """For each slot, the place in its host of the GPU that it serves."""
    absent_gpus: tuple[int, ...]
    """Those that fill up the racks that have fewer hosts than the largest."""

    def faults(self, repaired: Iterable[Finding] = ()) -> list[Fault]:
        """The faults that stand for the findings and absent hosts. A cluster's own start so."""
        skipped = set(repaired)
        by_speed: dict[float, list[int]] = defaultdict(list)
        for finding in self.findings:
            if finding.speed < 1 and finding not in skipped:
                by_speed[finding.speed].extend(finding.links)
        faults = [Fault("links", tuple(sorted({*rows})), speed) for speed, rows in by_speed.items()]
        return faults + ([Fault("gpus", self.absent_gpus, 0.0)] if self.absent_gpus else [])

    def hosts_of(self, finding: Finding) -> set[str]:
        """The hosts whose own cables a finding is about."""
        if finding.peer is not None:
            return set()
        return {self.survey.hosts[row // 2 // self.survey.slots].name for row in finding.links}

    def hosts_table(self) -> pl.DataFrame:
        rows = [(*host, list(self.gpus[host.name])) for host in self.survey.hosts]
        return pl.DataFrame(rows, schema=HOSTS, orient="row")

    def nics_table(self) -> pl.DataFrame:
        place = {host.name: number for number, host in enumerate(self.survey.hosts)}
        rails = {owner: rail for rail, owner in enumerate(sorted(set(self.slot_owners)))}
        rows = [
            (
                *(one.host, one.nic or None, rails[owner], self.gpus[one.host][owner]),
                *(one.switch, one.port or None, one.rate or None),
                2 * (place[one.host] * self.survey.slots + one.slot),
            )
            for one in self.survey.nics
            for owner in [self.slot_owners[one.slot]]
        ]
        return pl.DataFrame(rows, schema=NICS, orient="row").sort("link")
