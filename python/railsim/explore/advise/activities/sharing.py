"""Many jobs that share the cluster. A unit of their work is a second of a GPU of the reference."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from railsim._base.checks import one_of, whole_number
from railsim._base.columns import Floats, floats
from railsim._base.errors import InputError
from railsim.explore.advise.activities.activity import Activity, Lead, Timing
from railsim.fabric import Cluster
from railsim.hardware import Domain
from railsim.hardware.catalogue import MAX_GPUS
from railsim.reliability.long_runs import expected_goodput
from railsim.serving import notes as serving_notes
from railsim.tenancy.calls import played
from railsim.tenancy.jobs import Jobs, JobsLike, check_jobs
from railsim.tenancy.placement import PLACEMENTS
from railsim.tenancy.reference import Reference, non_blocking
from railsim.tenancy.result import Tenancy
from railsim.tenancy.sites import Sites
from railsim.training.accuracy import left_out_errors
from railsim.workloads import Settings

_MOST_DRAWS = 100


@dataclass(frozen=True, eq=False)
class Sharing(Activity):
    """Its layout is a `Reference` of the cluster's servers, which keeps each job's plan."""

    kind: ClassVar[str] = "jobs"
    jobs: Jobs
    placement: str
    draws: int
    reference: Reference
    """The jobs' durations hold on it, whichever design they run on."""

    @staticmethod
    def checked(given: JobsLike, placement: str, draws: int, servers: Domain) -> "Sharing":
        jobs = check_jobs(given, MAX_GPUS)
        if not jobs.work.any():
            raise InputError("The jobs take no time. Give some a duration.")
        return Sharing(
            jobs,
            one_of("placement", placement, PLACEMENTS),
            whole_number("draws", draws, most=_MOST_DRAWS),
            Reference(non_blocking(servers, _most_gpus(jobs))),
        )

    def survey(self, cluster: Cluster, settings: Settings) -> list[Lead]:
        if (most := _most_gpus(self.jobs)) > cluster.n_gpus:
            raise InputError(f"A job needs {most:,} GPUs, of {cluster.n_gpus:,}. Ask for more.")
        return [Lead(Reference.of(cluster.domain, cluster), 0.0)]

    def timed(self, cluster: Cluster, settings: Settings, layout: Reference) -> Timing:
        runs = self._played(cluster, settings, layout)
        if not all(run.efficiency for run in runs):
            raise InputError(f"No job runs. {runs[0].jobs['notes'].drop_nulls()[0]}")
        sizes, place = np.unique(self.jobs.table["gpus"], return_inverse=True)
        kept = floats([expected_goodput(cluster, int(gpus)) for gpus in sizes])
        efficiency = floats([run.efficiency for run in runs])
        return Timing(
            seconds=1 / (cluster.n_gpus * efficiency),
            layout=layout,
            label=None,
            goodput=float(np.average(kept[place], weights=self.jobs.work)),
            notes=runs[0].notes,
            never_placed=max(run.jobs["start"].null_count() for run in runs),
            figures={
                "efficiency": float(efficiency.mean()),
                "wait": float(np.nanmean([run.jobs["wait"].to_numpy() for run in runs])),
                "stranded": float(np.mean([run.stranded for run in runs])),
            },
        )

    def errors(self) -> Floats:
        of_kind = {"moe": left_out_errors("moe"), "serving": serving_notes.left_out_errors("tpot")}
        kinds = {one.kind for one in self.jobs.programs}
        return np.hstack([of_kind.get(kind, left_out_errors("megatron")) for kind in kinds])

    def __str__(self) -> str:
        return (
            f"{len(self.jobs.programs):,} jobs of up to {_most_gpus(self.jobs):,} GPUs, placed "
            f"{self.placement}, in {self.draws} draw{'s' * (self.draws > 1)}"
        )

    def _played(self, cluster: Cluster, settings: Settings, alike: Reference) -> list[Tenancy]:
        runs, sites = [], None
        for draw in range(self.draws):
            seed = (settings.seed + draw) % 2**64
            # Only hashing makes a lone job's time depend on the seed.
            if sites is None or settings.is_hashed_on(cluster):
                sites = Sites(cluster, replace(settings, seed=seed), self.reference, alike)
            jobs = _reordered(self.jobs, seed) if draw else self.jobs
            runs.append(played(cluster, jobs, sites, self.placement, seed))
        return runs


def _most_gpus(jobs: Jobs) -> int:
    return max(one.gpus for one in jobs.programs)


def _reordered(jobs: Jobs, seed: int) -> Jobs:
    """The same jobs and the same moments of arrival, paired at random."""
    shuffled = jobs.only(np.random.default_rng(seed).permutation(len(jobs.programs)))
    return replace(shuffled, table=shuffled.table.with_columns(arrival=jobs.arrival))
