"""The interface through which the advisor times training, serving or jobs on a cluster.

Each part of a workload runs in some configuration. For training that is a plan, for serving it is a
deployment, and for jobs it is the reference that holds each job's plan.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from railsim._base.columns import Floats
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.workloads import Settings

CLOSE_ENOUGH = 1.005
"""A configuration that runs within this factor of the best known time is not worth replacing."""


@dataclass(frozen=True, eq=False)
class PartTiming:
    """How fast a part of the workload runs when it has a whole cluster to itself."""

    seconds: Floats
    """The time for one unit of work if nothing fails, with an entry for each draw."""
    config: Any
    label: str | None
    """The configuration in a few words, for the table's `plan` column."""
    goodput: float
    notes: tuple[str, ...]
    idle_gpus: int = 0
    never_placed: int = 0
    """The number of jobs that the cluster can never place."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Further columns of the table, which are averaged over all the parts that have them."""
    choices: dict[str, Any] = field(default_factory=dict)
    """Further columns of the table, which are taken from the first part that has them."""


class ShortlistedConfig(NamedTuple):
    """A configuration that is worth trying on every network for the same servers."""

    config: Any
    best_seconds: float
    """The shortest time for a unit of work that it is known to reach on any network."""


class WorkloadPart(ABC):
    """A model to train, a model to serve, or a table of jobs."""

    kind: ClassVar[str]
    """The part's key in `advise`'s `shares`."""

    @abstractmethod
    def shortlist(self, cluster: Cluster, settings: Settings) -> list[ShortlistedConfig]:
        """Finds the best configurations for the cluster's servers, the fastest first."""

    @abstractmethod
    def time_with(self, cluster: Cluster, settings: Settings, config: Any) -> PartTiming:
        """Times one configuration, or raises an `InputError` that says why it cannot run."""

    @abstractmethod
    def validation_errors(self) -> Floats:
        """Returns the model's relative errors on published runs that were left out of its fit."""

    def config_for_network(self, cluster: Cluster, usual_config: Any) -> Any:
        """Returns a configuration that may suit this network better than the usual one, or None."""
        return None

    def normalized_for(self, gpus: int) -> "WorkloadPart":
        """Drops options that have no effect on so many GPUs, so that equal parts share times."""
        return self

    def fastest_timing(
        self, cluster: Cluster, settings: Settings, shortlist: Sequence[ShortlistedConfig]
    ) -> PartTiming:
        """Times each shortlisted configuration that could still be the fastest, and picks the best.

        If the network slows all of them down, a configuration for this very network is tried too.
        """
        timings: list[PartTiming] = []
        refusals: list[InputError] = []

        def try_config(config: Any) -> None:
            try:
                timings.append(self.time_with(cluster, settings, config))
            except InputError as refusal:
                refusals.append(refusal)

        def all_are_slower_than(seconds: float) -> bool:
            return all(timing.seconds.mean() > CLOSE_ENOUGH * seconds for timing in timings)

        for entry in shortlist:
            if all_are_slower_than(entry.best_seconds):
                try_config(entry.config)
        favourite = shortlist[0]
        if all_are_slower_than(favourite.best_seconds):
            tailored = self.config_for_network(cluster, favourite.config)
            if tailored is not None and all(tailored != entry.config for entry in shortlist):
                try_config(tailored)
        if not timings:
            raise refusals[0]
        return min(timings, key=lambda timing: timing.seconds.mean())
