"""What the buyer asks for."""

from dataclasses import dataclass

from railsim._base.choices import RelayRule
from railsim.explore.advise.activities.mix import Mix
from railsim.explore.advise.proposals import Proposal
from railsim.fabric import Cluster
from railsim.pricing import Prices
from railsim.pricing.ownership import Ownership
from railsim.workloads import Settings


@dataclass(frozen=True)
class Conditions:
    """How every design is built and routed."""

    relay: RelayRule | None
    queue_pairs: int | None
    settings: Settings

    def cluster_of(self, proposal: Proposal) -> Cluster:
        return proposal.cluster(self.relay, self.queue_pairs)


@dataclass(frozen=True, eq=False)
class Brief:
    """All that a scenario may change."""

    mix: Mix
    faults: float
    """The share of the network's parts that are dead at any time."""
    prices: Prices
    ownership: Ownership


@dataclass(frozen=True)
class Limits:
    """A limit that was not given is infinite."""

    gpus: int | None
    budget: float
    power_cap: float
