"""Where an MoE layer's tokens go, as far as that does not depend on the GPUs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from railsim._base.columns import Floats, Ints, floats, sum_by_bin


@dataclass(frozen=True)
class Routing:
    """Every group and layer is taken to be alike."""

    popularity: tuple[float, ...] | None = None
    """Each expert's tokens over the mean, if they differ."""
    domains_per_token: int | None = None
    groups: tuple[int, int] | None = None
    """The model's own limit, where no other is given: a token's experts lie in so many groups,
    of so many."""

    def busiest(self, ep: Ints) -> Floats:
        """For each ep, the most tokens that a GPU receives, over the mean."""
        if self.popularity is None:
            return np.ones(len(ep))
        degrees, which = np.unique(ep, return_inverse=True)
        return floats([self.by_gpu(n).max() for n in degrees])[which]

    def by_gpu(self, ep: int) -> Floats:
        """The tokens that each of so many GPUs receives, over the mean."""
        experts = floats(self.popularity or [1.0] * ep)
        return (
            sum_by_bin(np.arange(len(experts)) * ep // len(experts), experts, ep)
            * ep
            / len(experts)
        )

    def crosses_once(self, algorithm: str) -> bool:
        """Whether a token goes once to each domain that it needs, and once to each GPU there."""
        return algorithm == "deepep" or (algorithm == "direct" and bool(self.domains_per_token))

    def reached(self, share: Any, top_k: int, domains: Any) -> NDArray[np.float64]:
        """The chance that a token has an expert on some GPUs of one domain, which get `share`.

        Under a limit a token picks the domains of its best experts. So each of those has one, and
        the token draws the rest from them. A limit never makes it reach more.
        """
        share = np.minimum(share, 1.0)
        limit = self.domains_per_token or np.inf
        picked = np.clip(np.minimum(limit / domains, self._in_chosen_group(domains)), share, 1.0)
        misses_best = 1 - np.minimum(share * domains, 1.0)
        misses_rest = (1 - share / picked) ** np.maximum(top_k - picked * domains, 0)
        return floats(
            np.minimum(picked * (1 - misses_best * misses_rest), 1 - (1 - share) ** top_k)
        )

    def _in_chosen_group(self, domains: Any) -> Any:
        """The chance that a domain holds part of a group which a token chose."""
        if self.groups is None:
            return 1.0
        chosen, groups = self.groups
        held = np.ceil(groups / np.asarray(domains))
        # Each of the token's choices in turn falls outside the groups that the domain holds.
        turn = np.arange(chosen)
        missed = np.maximum(groups - held[..., None] - turn, 0) / (groups - turn)
        return 1 - missed.prod(axis=-1)
