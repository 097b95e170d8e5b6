"""The checked arguments of `advise`, apart from the designs to try."""

from dataclasses import dataclass

from railsim._base.choices import RelayRule
from railsim.explore.advise.candidates import CandidateDesign
from railsim.explore.advise.workload.mix import WorkloadMix
from railsim.fabric import Cluster
from railsim.pricing import Prices
from railsim.pricing.ownership import Ownership
from railsim.workloads import Settings


@dataclass(frozen=True)
class NetworkOptions:
    """The options with which every design is built and routed."""

    relay: RelayRule | None
    queue_pairs: int | None
    settings: Settings

    def cluster_of(self, design: CandidateDesign) -> Cluster:
        return design.cluster(self.relay, self.queue_pairs)


@dataclass(frozen=True, eq=False)
class ScenarioInputs:
    """The inputs that a scenario may change: the workload, the faults and the prices."""

    mix: WorkloadMix
    faults: float
    """The share of the network's parts that are dead at any time."""
    prices: Prices
    ownership: Ownership


@dataclass(frozen=True)
class SizeLimits:
    """How large a design may be. A budget or a power cap that the user did not give is infinite."""

    gpus: int | None
    budget: float
    power_cap: float
