"""Times many jobs that share a cluster, for the advisor.

A unit of this work is what one GPU of the reference servers does in a second.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, get_args

import numpy as np

from railsim._base.checks import one_of, whole_number
from railsim._base.choices import JobPlacement
from railsim._base.columns import Floats, floats
from railsim._base.errors import InputError
from railsim.explore.advise.workload.part import PartTiming, ShortlistedConfig, WorkloadPart
from railsim.fabric import Cluster
from railsim.hardware import Domain
from railsim.hardware.catalogue import MAX_GPUS
from railsim.reliability.long_runs import expected_goodput
from railsim.serving import notes as serving_notes
from railsim.tenancy.calls import run_jobs
from railsim.tenancy.jobs import CheckedJobs, JobsLike, check_jobs
from railsim.tenancy.reference import Reference, non_blocking_cluster
from railsim.tenancy.result import Tenancy
from railsim.tenancy.sites import SiteFinder
from railsim.training.accuracy import left_out_errors
from railsim.workloads import Settings

_MAX_DRAWS = 100


@dataclass(frozen=True, eq=False)
class JobsPart(WorkloadPart):
    """A table of jobs that share the cluster.

    Its configuration is a `Reference` of the cluster's own servers, which holds each job's plan.
    """

    kind: ClassVar[str] = "jobs"
    jobs: CheckedJobs
    placement: JobPlacement
    draws: int
    reference: Reference
    """The cluster on which the jobs take their stated durations. It is the same for all designs."""

    @staticmethod
    def checked(
        jobs: JobsLike, placement: JobPlacement, draws: int, reference_servers: Domain
    ) -> "JobsPart":
        checked_jobs = check_jobs(jobs, MAX_GPUS)
        if not checked_jobs.work.any():
            raise InputError("The jobs take no time. Give at least one of them a duration.")
        return JobsPart(
            checked_jobs,
            one_of("placement", placement, get_args(JobPlacement)),
            whole_number("draws", draws, most=_MAX_DRAWS),
            Reference(non_blocking_cluster(reference_servers, _largest_job(checked_jobs))),
        )

    def shortlist(self, cluster: Cluster, settings: Settings) -> list[ShortlistedConfig]:
        if (needed := _largest_job(self.jobs)) > cluster.n_gpus:
            raise InputError(
                f"A job needs {needed:,} GPUs, but the cluster has only {cluster.n_gpus:,}. Ask "
                "for more GPUs."
            )
        return [ShortlistedConfig(Reference.of(cluster.domain, cluster), best_seconds=0.0)]

    def time_with(self, cluster: Cluster, settings: Settings, config: Reference) -> PartTiming:
        runs = self._play_draws(cluster, settings, config)
        if not all(run.efficiency for run in runs):
            raise InputError(f"No job runs. {runs[0].jobs['notes'].drop_nulls()[0]}")
        sizes, size_of_job = np.unique(self.jobs.table["gpus"], return_inverse=True)
        goodput_by_size = floats([expected_goodput(cluster, int(gpus)) for gpus in sizes])
        efficiency = floats([run.efficiency for run in runs])
        return PartTiming(
            seconds=1 / (cluster.n_gpus * efficiency),
            config=config,
            label=None,
            goodput=float(np.average(goodput_by_size[size_of_job], weights=self.jobs.work)),
            notes=runs[0].notes,
            never_placed=max(run.jobs["start"].null_count() for run in runs),
            metrics={
                "efficiency": float(efficiency.mean()),
                "wait": float(np.nanmean([run.jobs["wait"].to_numpy() for run in runs])),
                "stranded": float(np.mean([run.stranded for run in runs])),
            },
        )

    def validation_errors(self) -> Floats:
        by_kind = {
            "moe": left_out_errors("moe"),
            "serving": serving_notes.left_out_serving_errors("tpot"),
        }
        kinds = {program.kind for program in self.jobs.programs}
        return np.hstack([by_kind.get(kind, left_out_errors("megatron")) for kind in kinds])

    def __str__(self) -> str:
        return (
            f"{len(self.jobs.programs):,} jobs of up to {_largest_job(self.jobs):,} GPUs, with "
            f"{self.placement} placement, in {self.draws} {'draw' if self.draws == 1 else 'draws'}"
        )

    def _play_draws(self, cluster: Cluster, settings: Settings, config: Reference) -> list[Tenancy]:
        """Plays all the jobs once for each draw. Later draws have other arrivals and seeds."""
        runs = []
        sites = None
        for draw in range(self.draws):
            seed = (settings.seed + draw) % 2**64
            # The time of a job that runs alone depends on the seed only if routes are hashed.
            # Otherwise the draws share those times.
            if sites is None or settings.is_hashed_on(cluster):
                sites = SiteFinder(cluster, replace(settings, seed=seed), self.reference, config)
            jobs = _shuffle_arrivals(self.jobs, seed) if draw else self.jobs
            runs.append(run_jobs(cluster, jobs, sites, self.placement, seed))
        return runs


def _largest_job(jobs: CheckedJobs) -> int:
    return max(program.gpus for program in jobs.programs)


def _shuffle_arrivals(jobs: CheckedJobs, seed: int) -> CheckedJobs:
    """Pairs the same jobs with the same times of arrival in a random order."""
    shuffled = jobs.take(np.random.default_rng(seed).permutation(len(jobs.programs)))
    return replace(shuffled, table=shuffled.table.with_columns(arrival=jobs.arrival))
