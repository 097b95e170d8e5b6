"""Chooses which free GPUs to offer to a job.

A job that spans domains takes a slice of each, and the slice's width is its number of GPUs. A slice
is narrow if it is at most half of a domain.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import get_args

import numpy as np

from railsim._base.choices import JobPlacement
from railsim._base.columns import Bools, Ints, bools, ints
from railsim._base.divisors import ceil_div, divisors
from railsim.fabric import Cluster

PLACEMENTS: tuple[JobPlacement, ...] = get_args(JobPlacement)

# How well a domain suits a new slice, by the narrow slices that it already holds. Lower is better.
_HAS_SAME_WIDTH = 0
_HAS_NO_NARROW_SLICES = 1
_HAS_OTHER_WIDTH = 2


class FreeGpus:
    """Tracks the GPUs that no job holds, and offers sets of them to jobs.

    An offer lists the GPU of each of the job's ranks, one domain after another.
    """

    def __init__(self, cluster: Cluster, placement: JobPlacement = "packed", seed: int = 0) -> None:
        self._cluster = cluster
        self._placement = placement
        self._domain_size = cluster.domain.size
        self._random = np.random.default_rng(seed)
        self._is_free: Bools = cluster.fabric.gpu_speed > 0
        # This is a view of `_is_free`, with a row for each domain and a column for each rail.
        self._is_free_by_domain = self._is_free.reshape(-1, self._domain_size)
        self._free_in_domain = self._is_free_by_domain.sum(axis=1)
        # For each domain: how many of its GPUs are in narrow slices, and the first slice's width.
        self._gpus_in_narrow_slices = np.zeros(len(self._free_in_domain), np.int64)
        self._narrow_width = np.zeros(len(self._free_in_domain), np.int64)
        self.count = int(self._free_in_domain.sum())
        self.has_running_jobs = False

    def take(self, gpus: Ints) -> None:
        self._mark(gpus, is_free=False)
        self._count_narrow_slices(gpus, sign=1)

    def release(self, gpus: Ints) -> None:
        self._mark(gpus, is_free=True)
        self._count_narrow_slices(gpus, sign=-1)

    @contextmanager
    def without(self, gpus: Ints) -> Iterator[None]:
        """Keeps these GPUs out of all offers for the duration of a `with` block."""
        hidden = gpus[self._is_free[gpus]]
        self._mark(hidden, is_free=False)
        try:
            yield
        finally:
            self._mark(hidden, is_free=True)

    def offers(self, n_gpus: int, width: int) -> Iterator[Ints]:
        """Yields the placement's first choice, and then fallbacks for a job with no routes there.

        Only "packed" looks for slices of `width` GPUs in each domain. If the other placements did
        so whenever a route is missing, a network with fewer routes would get better placements.
        """
        if n_gpus > self.count:
            return
        if self._placement != "packed":
            yield self._host_by_host(n_gpus)
            yield from self._on_common_rails(n_gpus, width)
            # On an empty cluster the packed offers follow, so that no job that fits waits forever.
            if self.has_running_jobs:
                return
        if width < n_gpus:
            yield from self._in_slices(n_gpus, width)
        elif (gpus := self._in_one_domain(n_gpus)) is not None:
            yield gpus

    def widths(self, n_gpus: int) -> list[int]:
        """Lists how many GPUs of each domain a packed job could take, with the best width first.

        Wide, equal slices of whole hosts come first, because a ring is as slow as its narrowest
        slice. Next come whole domains with a remainder, and then all other equal slices.
        """
        domain_size = self._domain_size
        host_size = min(self._cluster.domain.host_size, domain_size)
        equal_widths = [width for width in divisors(n_gpus)[::-1] if width <= domain_size]
        widths = [
            width
            for width in equal_widths
            if width == n_gpus or (2 * width > domain_size and width % host_size == 0)
        ]
        if n_gpus > domain_size:
            widths.append(domain_size)
        return list(dict.fromkeys(widths + equal_widths))

    def _mark(self, gpus: Ints, *, is_free: bool) -> None:
        sign = 1 if is_free else -1
        self._is_free[gpus] = is_free
        np.add.at(self._free_in_domain, gpus // self._domain_size, sign)
        self.count += sign * len(gpus)

    def _count_narrow_slices(self, gpus: Ints, sign: int) -> None:
        """Adds a job's narrow slices to the domains' counts, or removes them if `sign` is −1."""
        if gpus[0] // self._domain_size == gpus[-1] // self._domain_size:
            return
        domains, slice_widths = np.unique_counts(gpus // self._domain_size)
        width = slice_widths.max()
        if 2 * width <= self._domain_size:
            self._narrow_width[domains[self._gpus_in_narrow_slices[domains] == 0]] = width
            self._gpus_in_narrow_slices[domains] += sign * slice_widths

    def _mismatch(self, width: int) -> Ints:
        """Ranks each domain by how badly it suits a slice of this width.

        A few narrow slices in every domain would leave no domain whole. So, as an operator would,
        we gather the slices of each width in the same domains.
        """
        if_sliced = np.where(self._narrow_width == width, _HAS_SAME_WIDTH, _HAS_OTHER_WIDTH)
        return np.where(self._gpus_in_narrow_slices > 0, if_sliced, _HAS_NO_NARROW_SLICES)

    def _host_by_host(self, n_gpus: int) -> Ints:
        """Takes the emptiest hosts in turn, and any remainder from the first host with room."""
        free = np.flatnonzero(self._is_free)
        host_of_free = self._cluster.fabric.host_of[free]
        room = np.bincount(host_of_free)
        if self._placement == "random":
            tie_break = self._random.random(len(room))
        else:
            tie_break = np.arange(len(room), dtype=np.float64)
        emptiest_first = np.lexsort((tie_break, -room))
        if n_gpus >= room.max():
            whole_hosts = emptiest_first[np.cumsum(room[emptiest_first]) <= n_gpus]
        else:
            whole_hosts = ints([])
        taken = free[np.isin(host_of_free, whole_hosts)]
        remainder = n_gpus - room[whole_hosts].sum()
        if remainder:
            room[whole_hosts] = 0
            last_host = np.where(room >= remainder, tie_break, np.inf).argmin()
            taken = np.append(taken, free[host_of_free == last_host][:remainder])
        # The domains that give the most GPUs come first, so that neighbouring ranks share a domain.
        domain = taken // self._domain_size
        return taken[np.lexsort((taken, -np.bincount(domain)[domain]))]

    def _on_common_rails(self, n_gpus: int, width: int) -> Iterator[Ints]:
        """Yields at most one offer, whose domains all use the same rails.

        Domains are added in turn, as long as they leave a host's worth of free rails in common.
        """
        min_rails = min(self._cluster.domain.host_size, width)
        domains = np.flatnonzero(self._free_in_domain >= min_rails)
        if self._placement == "random":
            domains = self._random.permutation(domains)
        is_common_rail = np.ones(self._domain_size, np.bool_)
        chosen = []
        for domain in domains:
            still_common = is_common_rail & self._is_free_by_domain[domain]
            n_rails = int(np.count_nonzero(still_common))
            if n_rails < min_rails:
                continue
            is_common_rail = still_common
            chosen.append(domain)
            if min(n_rails, width) * len(chosen) >= n_gpus:
                rails = np.flatnonzero(is_common_rail)[: ceil_div(n_gpus, len(chosen))]
                yield (ints(chosen)[:, None] * self._domain_size + rails).ravel()[:n_gpus]
                return

    def _in_slices(self, n_gpus: int, width: int) -> Iterator[Ints]:
        """Yields slices on the same rails of every domain, and then slices on any free rails."""
        domain_size = self._domain_size
        n_slices, remainder = divmod(n_gpus, width)
        roomy = np.flatnonzero(self._free_in_domain >= width)
        if len(roomy) < n_slices:
            return
        mismatch = self._mismatch(width)
        # A window is `width` adjacent rails that start at a multiple of `width`.
        in_windows = self._is_free_by_domain[roomy, : domain_size // width * width]
        is_window_free = bools(in_windows.reshape(len(roomy), -1, width).all(axis=2))
        is_free_in_enough_domains = is_window_free.sum(axis=0) >= n_slices
        if is_free_in_enough_domains.any():
            # The best window is free in the most domains that already hold slices of this width.
            matching = is_window_free[mismatch[roomy] == _HAS_SAME_WIDTH].sum(axis=0)
            score = np.where(is_free_in_enough_domains, np.minimum(matching, n_slices), -1)
            window = int(score.argmax())
            domains = self._closest_domains(roomy[is_window_free[:, window]], n_slices, mismatch)
            rails = window * width + np.arange(width)
            slices = ints(domains[:, None] * domain_size + rails).ravel()
            remainder_gpus = self._in_one_domain(remainder, excluded=domains)
            if remainder_gpus is not None:
                yield np.append(slices, remainder_gpus)
        if width < domain_size and not remainder:
            domains = self._closest_domains(roomy, n_slices, mismatch)
            is_free = self._is_free_by_domain[domains]
            rows, first_free_rails = np.nonzero(is_free & (is_free.cumsum(axis=1) <= width))
            yield domains[rows] * domain_size + first_free_rails

    def _in_one_domain(self, n_gpus: int, excluded: Ints | None = None) -> Ints | None:
        """Returns GPUs of the fullest domain that has room, or None if no domain has room.

        That leaves the empty domains whole. Domains that hold narrow slices are the last choice.
        """
        if not n_gpus:
            return ints([])
        cost = np.where(self._free_in_domain >= n_gpus, self._free_in_domain, np.inf)
        cost[self._gpus_in_narrow_slices > 0] += self._domain_size
        if excluded is not None:
            cost[excluded] = np.inf
        domain = cost.argmin()
        if cost[domain] == np.inf:
            return None
        rails = np.flatnonzero(self._is_free_by_domain[domain])[:n_gpus]
        return ints(domain * self._domain_size + rails)

    def _closest_domains(self, domains: Ints, needed: int, mismatch: Ints) -> Ints:
        """Picks `needed` of the domains: the best matches first, and then the closest together.

        Going up the tiers, it looks for the first group of domains under common switches that is
        large enough, and takes the smallest such group. Within that group it prefers the largest
        groups of the tiers below.
        """
        worst_mismatch = np.sort(mismatch[domains])[needed - 1]
        domains = domains[mismatch[domains] <= worst_mismatch]
        # `np.lexsort` sorts by its last key first.
        sort_keys: list[Ints] = [domains]
        for group_of_domain in self._groups_by_tier:
            group = group_of_domain[domains]
            group_sizes = np.bincount(group)
            if group_sizes.max() >= needed:
                tightest = np.where(group_sizes >= needed, group_sizes, len(group) + 1).argmin()
                is_outside_tightest = group != tightest
                sort_keys.append(ints(is_outside_tightest))
                break
            sort_keys += [group, -group_sizes[group]]
        sort_keys.append(mismatch[domains])
        return np.sort(domains[np.lexsort(sort_keys)[:needed]])

    @cached_property
    def _groups_by_tier(self) -> list[Ints]:
        """For each tier, labels the domains so that those joined up to that tier share a label."""
        fabric = self._cluster.fabric
        first_gpus = slice(0, fabric.n_gpus, self._domain_size)
        return [
            fabric.router.components(fabric.link_tier <= tier)[first_gpus] // self._domain_size
            for tier in range(1, fabric.tier.max() + 1)
        ]
