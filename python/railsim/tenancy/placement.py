"""Which of the free GPUs a job is offered."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import get_args

import numpy as np

from railsim._base.choices import JobPlacement
from railsim._base.columns import Bools, Ints, bools, ints
from railsim._base.divisors import divisors
from railsim.fabric import Cluster

PLACEMENTS: tuple[JobPlacement, ...] = get_args(JobPlacement)


class FreeGpus:
    """The GPUs that no job holds. An offer has a job's GPU for each rank, domain by domain."""

    def __init__(self, cluster: Cluster, placement: str = "packed", seed: int = 0) -> None:
        self._cluster, self._placement = cluster, placement
        self._size, self._random = cluster.domain.size, np.random.default_rng(seed)
        self._is_free: Bools = cluster.fabric.gpu_speed > 0
        self._by_domain = self._is_free.reshape(-1, self._size)
        self._counts = self._by_domain.sum(axis=1)
        self.count = int(self._counts.sum())
        # By domain: the GPUs in narrow slices of jobs that span domains, and those slices' width.
        self._in_narrow_slices, self._narrow_width = np.zeros((2, len(self._counts)), np.int64)
        self.is_shared = False
        """Whether any job runs."""

    def take(self, gpus: Ints) -> None:
        self._mark(gpus, is_free=False)
        self._count_slices(gpus, 1)

    def release(self, gpus: Ints) -> None:
        self._mark(gpus, is_free=True)
        self._count_slices(gpus, -1)

    @contextmanager
    def without(self, gpus: Ints) -> Iterator[None]:
        self._mark(hidden := gpus[self._is_free[gpus]], is_free=False)
        try:
            yield
        finally:
            self._mark(hidden, is_free=True)

    def offers(self, gpus: int, width: int) -> Iterator[Ints]:
        """The placement's first choice, and then others for a job that has no route there.

        Only "packed" looks for slices of `width` GPUs a domain. If the others did so whenever a
        route is missing, a network with fewer routes would get the better placements.
        """
        if gpus > self.count:
            return
        if self._placement != "packed":
            yield self._host_by_host(gpus)
            yield from self._on_common_rails(gpus, width)
            # A job that fits an empty cluster must not wait for ever.
            if self.is_shared:
                return
        if width < gpus:
            yield from self._in_slices(gpus, width)
        elif (together := self._in_one_domain(gpus)) is not None:
            yield together

    def widths(self, gpus: int) -> list[int]:
        """How many GPUs of each domain a packed job could take, the best first.

        Equal slices of whole hosts come first, since a ring is as slow as its narrowest slice.
        """
        equal = [width for width in divisors(gpus)[::-1] if width <= self._size]
        host = min(self._cluster.domain.host_size, self._size)
        wide = [w for w in equal if w == gpus or (2 * w > self._size and w % host == 0)]
        return list(dict.fromkeys(wide + [self._size] * (self._size < gpus) + equal))

    def _mark(self, gpus: Ints, *, is_free: bool) -> None:
        self._is_free[gpus] = is_free
        np.add.at(self._counts, gpus // self._size, 1 if is_free else -1)
        self.count += len(gpus) if is_free else -len(gpus)

    def _count_slices(self, gpus: Ints, sign: int) -> None:
        if gpus[0] // self._size == gpus[-1] // self._size:
            return
        domains, held = np.unique_counts(gpus // self._size)
        if 2 * (width := held.max()) <= self._size:
            self._narrow_width[domains[self._in_narrow_slices[domains] == 0]] = width
            self._in_narrow_slices[domains] += sign * held

    def _unlike(self, width: int) -> Ints:
        """By domain: 0 if it is cut into slices of this width, 1 if not cut, and 2 if otherwise.

        A few narrow slices in each domain would leave none whole, so an operator pools them.
        """
        return np.where(self._in_narrow_slices > 0, 2 * (self._narrow_width != width), 1)

    def _host_by_host(self, gpus: int) -> Ints:
        """The emptiest hosts in turn, and for the last few GPUs the first host that has room."""
        free, host_of = np.flatnonzero(self._is_free), self._cluster.fabric.host_of
        room = np.bincount(host_of[free])
        turn = (
            self._random.random(len(room)) if self._placement == "random" else np.arange(len(room))
        )
        whole = np.lexsort((turn, -room))
        whole = whole[np.cumsum(room[whole]) <= gpus] if gpus >= room.max() else whole[:0]
        taken, rest = free[np.isin(host_of[free], whole)], gpus - room[whole].sum()
        if rest:
            room[whole] = 0
            last = np.where(room >= rest, turn, np.inf).argmin()
            taken = np.append(taken, free[host_of[free] == last][:rest])
        # The fullest domains come first, so that neighbouring ranks share one where they can.
        domain = taken // self._size
        return taken[np.lexsort((taken, -np.bincount(domain)[domain]))]

    def _on_common_rails(self, gpus: int, width: int) -> Iterator[Ints]:
        """Domains in turn, for as long as they have a host's worth of free rails in common."""
        least = min(self._cluster.domain.host_size, width)
        domains = np.flatnonzero(self._counts >= least)
        common, chosen = np.ones(self._size, np.bool_), []
        for domain in self._random.permutation(domains) if self._placement == "random" else domains:
            if (count := np.count_nonzero(shared := common & self._by_domain[domain])) >= least:
                common = shared
                chosen.append(domain)
                if min(int(count), width) * len(chosen) >= gpus:
                    rails = np.flatnonzero(common)[: -(-gpus // len(chosen))]
                    yield (ints(chosen)[:, None] * self._size + rails).ravel()[:gpus]
                    return

    def _in_slices(self, gpus: int, width: int) -> Iterator[Ints]:
        """Slices on the same rails of each domain, and then on any."""
        (needed, rest), size = divmod(gpus, width), self._size
        if len(roomy := np.flatnonzero(self._counts >= width)) < needed:
            return
        windows = self._by_domain[roomy, : size // width * width].reshape(len(roomy), -1, width)
        is_open, unlike = bools(windows.all(axis=2)), self._unlike(width)
        if (aligned := is_open.sum(axis=0) >= needed).any():
            in_pool = np.minimum(is_open[unlike[roomy] == 0].sum(axis=0), needed)
            first = int(np.where(aligned, in_pool, -1).argmax())
            domains = self._nearest(roomy[is_open[:, first]], needed, unlike)
            slices = ints(domains[:, None] * size + first * width + np.arange(width)).ravel()
            if (last := self._in_one_domain(rest, domains)) is not None:
                yield np.append(slices, last)
        if width < size and not rest:
            domains = self._nearest(roomy, needed, unlike)
            free = self._by_domain[domains]
            rows, rails = np.nonzero(free & (free.cumsum(axis=1) <= width))
            yield domains[rows] * size + rails

    def _in_one_domain(self, gpus: int, but: Ints | None = None) -> Ints | None:
        """In the fullest domain that has room, so that the empty ones stay whole. Pools go last."""
        room = np.where(self._counts >= gpus, self._counts, np.inf)
        room += self._size * (self._in_narrow_slices > 0)
        if but is not None:
            room[but] = np.inf
        if gpus and room[domain := room.argmin()] < np.inf:
            return ints(domain * self._size + np.flatnonzero(self._by_domain[domain])[:gpus])
        return None if gpus else ints([])

    def _nearest(self, domains: Ints, needed: int, unlike: Ints) -> Ints:
        """So many of the least unlike domains, under the lowest and the fullest switches."""
        domains = domains[unlike[domains] <= np.sort(unlike[domains])[needed - 1]]
        keys: list[Ints] = [domains]
        for group in (groups[domains] for groups in self._groups_by_tier):
            counts = np.bincount(group)
            if counts.max() >= needed:
                keys.append(
                    ints(group != np.where(counts >= needed, counts, len(group) + 1).argmin())
                )
                break
            keys += [group, -counts[group]]
        return np.sort(domains[np.lexsort([*keys, unlike[domains]])[:needed]])

    @cached_property
    def _groups_by_tier(self) -> list[Ints]:
        """For each tier, a number for each domain: equal where that tier's switches join two."""
        fabric = self._cluster.fabric
        joins = (fabric.link_tier <= tier for tier in range(1, fabric.tier.max() + 1))
        return [
            fabric.router.components(links)[: fabric.n_gpus : self._size] // self._size
            for links in joins
        ]
