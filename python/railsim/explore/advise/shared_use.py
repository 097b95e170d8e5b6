"""A mix of jobs as the load that designs are judged by."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from railsim._base.columns import floats
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.hardware import Domain
from railsim.hardware.catalogue import MAX_GPUS
from railsim.reliability.long_runs import expected_goodput
from railsim.serving.notes import left_out_errors
from railsim.tenancy.calls import played
from railsim.tenancy.jobs import Jobs, JobsLike, check_jobs
from railsim.tenancy.reference import Reference, non_blocking
from railsim.training.accuracy import left_out_error
from railsim.workloads import Settings

MAX_PLAYED = 400
_NEGLIGIBLE_WORK = 0.03


@dataclass(frozen=True, eq=False)
class SharedUse:
    jobs: Jobs
    n_given: int
    placement: str
    reference: Reference
    """The jobs' durations hold on it, whichever design they run on."""

    @staticmethod
    def of(given: JobsLike, placement: str, servers: Domain) -> "SharedUse":
        """Of a long table it keeps the first jobs to arrive, less those that do the least work."""
        jobs = check_jobs(given, MAX_GPUS)
        if not jobs.work.any():
            raise InputError("The jobs take no time. Give some a duration.")
        rows = np.argsort(jobs.work, kind="stable")
        negligible = np.searchsorted(np.cumsum(jobs.work[rows]), _NEGLIGIBLE_WORK * jobs.work.sum())
        rows = np.sort(rows[min(int(negligible), max(len(rows) - MAX_PLAYED, 0)) :])
        rows = rows[np.argsort(jobs.arrival[rows], kind="stable")[:MAX_PLAYED]]
        reference = Reference(non_blocking(servers, max(one.gpus for one in jobs.programs)))
        return SharedUse(jobs.only(rows), len(jobs.programs), placement, reference)

    @property
    def error(self) -> float:
        """The median error on runs that the fit never saw, for the hardest of the jobs' kinds."""
        errors = {
            "moe": left_out_error("moe"),
            "serving": left_out_errors()["tpot"],
        }
        return max(errors.get(one.kind, left_out_error("megatron")) for one in self.jobs.programs)

    def on(self, cluster: Cluster, settings: Settings) -> dict[str, Any]:
        """The design's figures. `pace` is its seconds of work a second, when kept busy."""
        if (most := self._most_gpus) > cluster.n_gpus:
            raise InputError(f"A job needs {most:,} GPUs, of {cluster.n_gpus:,}. Ask for more.")
        work = self.jobs.work
        tenancy = played(cluster, self.jobs, self.reference, settings, self.placement)
        if not tenancy.efficiency:
            raise InputError(f"No job runs. {tenancy.jobs['notes'].drop_nulls()[0]}")
        sizes, place = np.unique(self.jobs.table["gpus"], return_inverse=True)
        kept = floats([expected_goodput(cluster, int(gpus)) for gpus in sizes])
        goodput = float(np.average(kept[place], weights=work))
        return {
            "pace": cluster.n_gpus * tenancy.efficiency * goodput,
            "goodput": goodput,
            "efficiency": tenancy.efficiency,
            "wait": tenancy.jobs["wait"].mean(),
            "stranded": tenancy.stranded,
            "notes": tenancy.notes,
            "never_placed": tenancy.jobs["start"].null_count(),
        }

    @cached_property
    def _most_gpus(self) -> int:
        return max(one.gpus for one in self.jobs.programs)
