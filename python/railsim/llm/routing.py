"""How an MoE layer's router spreads tokens over experts, whichever GPUs hold the experts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from railsim._base.columns import Floats, Ints, floats, sum_by_bin


class ExpertGroupLimit(NamedTuple):
    """A model's rule that a token picks all its experts from a few of the groups of experts."""

    groups_per_token: int
    groups: int


@dataclass(frozen=True)
class ExpertRouting:
    """Where tokens go. All layers and all expert-parallel groups are assumed to route alike."""

    popularity: tuple[float, ...] | None = None
    """Each expert's tokens divided by the mean, or None if all experts get equally many."""
    domains_per_token: int | None = None
    """The most domains in which a token's experts may lie."""
    group_limit: ExpertGroupLimit | None = None
    """The limit that the model itself has. It is None if `domains_per_token` replaces it."""

    def imbalance(self, ep: Ints) -> Floats:
        """For each ep, returns the tokens that the busiest GPU receives, divided by the mean."""
        if self.popularity is None:
            return np.ones(len(ep))
        degrees, degree_of_plan = np.unique(ep, return_inverse=True)
        return floats([self.load_by_gpu(degree).max() for degree in degrees])[degree_of_plan]

    def load_by_gpu(self, ep: int) -> Floats:
        """Returns the tokens that each of `ep` GPUs receives, divided by the mean."""
        popularity = floats(self.popularity or [1.0] * ep)
        experts = len(popularity)
        gpu_of_expert = np.arange(experts) * ep // experts
        return sum_by_bin(gpu_of_expert, popularity, ep) * ep / experts

    def crosses_once(self, algorithm: str) -> bool:
        """Whether a token is sent only once to each domain, and once to each GPU in the domain."""
        return algorithm == "deepep" or (algorithm == "direct" and bool(self.domains_per_token))

    def chance_to_reach(self, share: Any, top_k: int, domains: Any) -> Floats:
        """Returns the chance that a token picks any expert on a set of GPUs within one domain.

        `share` is the share of all picks that go to those GPUs. Under a limit, a token chooses the
        domains of its best experts. So it has one expert in each chosen domain, and draws the rest
        from among those domains. A limit never raises the chance.

        Example:
            A token picks eight experts over eight domains. It reaches a given domain two times in
            three, but only half the time if it is limited to four domains.

            >>> round(float(ExpertRouting().chance_to_reach(1 / 8, top_k=8, domains=8)), 2)
            0.66
            >>> float(ExpertRouting(domains_per_token=4).chance_to_reach(1 / 8, top_k=8, domains=8))
            0.5
        """
        share = np.minimum(share, 1.0)
        limit = self.domains_per_token or np.inf
        domain_chosen = np.minimum(limit / domains, self._chance_of_chosen_group(domains))
        domain_chosen = np.clip(domain_chosen, share, 1.0)
        best_misses = 1 - np.minimum(share * domains, 1.0)
        other_picks = np.maximum(top_k - domain_chosen * domains, 0)
        others_miss = (1 - share / domain_chosen) ** other_picks
        with_limit = domain_chosen * (1 - best_misses * others_miss)
        without_limit = 1 - (1 - share) ** top_k
        return floats(np.minimum(with_limit, without_limit))

    def _chance_of_chosen_group(self, domains: Any) -> Any:
        """Returns the chance that a domain holds part of a group of experts that a token chose."""
        if self.group_limit is None:
            return 1.0
        groups = self.group_limit.groups
        groups_in_domain = np.ceil(groups / np.asarray(domains))
        # The token draws groups without replacement. This is the chance that each draw misses.
        draw = np.arange(self.group_limit.groups_per_token)
        misses = np.maximum(groups - groups_in_domain[..., None] - draw, 0) / (groups - draw)
        return 1 - misses.prod(axis=-1)
