"""Routes patterns on a cluster and folds them into kinds of flows over classes of links."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from railsim._base.columns import Bools, Floats, Ints, Ragged, bools, floats, ints, sum_by_bin
from railsim._base.errors import NoRouteError, TooLargeError
from railsim._base.extension import core
from railsim.engine.packets import Streams
from railsim.engine.router_options import RouterOptions
from railsim.engine.settings import USUAL_TOLERANCE, Settings
from railsim.fabric import Cluster, Fabric
from railsim.fabric.graph import Zone
from railsim.fabric.reach import no_route
from railsim.schedules.tasks import Tasks
from railsim.schedules.traffic import Exchange, Flows, Pattern, count_patterns

MAX_FLOWS = core.MAX_FLOWS


@dataclass(frozen=True, eq=False)
class Lowered:
    """Patterns as the engine takes them: a transfer for each kind of flow, on classes of links."""

    cluster: Cluster
    settings: Settings
    patterns: Sequence[Pattern]
    options: RouterOptions
    steps: Floats
    """Of each pattern: its hops in a row inside domains, and across them."""
    phases: Floats
    """Of each pattern that a framework forwards: a byte's seconds on its busiest link inside
    domains, and on its busiest link across them. Zero for other patterns."""
    is_crowded: bool
    """Whether playing it exactly would take too long."""
    crowds: Mapping[int, core.Crowd]
    """The kinds that stand for many flows of their own sizes."""
    summed: Ints
    """The kinds in which equal flows were summed. They are right only where they run alone."""
    is_planned: Bools
    """Of each pattern: whether nonminimal routing has planned its split over the paths."""
    lacks_detours: bool
    """Whether a pattern was too large for the detours that were asked for."""
    streams: Streams
    """They are listed only where pauses can spread: on a lossless network, under hashing."""

    # Per kind.
    pattern: Ints
    size: Floats
    latency_inside: Floats
    """The seconds of its slowest hop inside a domain, or NaN where it has none."""
    latency_across: Floats
    """The same for its hops that leave a domain."""
    classes: Ragged
    coefficient: Floats

    # Per class.
    capacity: Floats
    example: Ints
    """One of its links."""
    sprayed_links: Ints
    """How many parallel links a member bundles, or 0 if packets have no others to choose from."""

    # Per link that carries anything.
    link: Ints
    class_of: Ints
    share: Floats
    """Its share of what one member of its class carries: a member may bundle many links."""

    @property
    def tolerance(self) -> float:
        """The error allowed in each task's finish."""
        return self.settings.tolerance or USUAL_TOLERANCE * self.is_crowded

    @cached_property
    def unsummed(self) -> "Lowered":
        """The same patterns, with no equal flows summed."""
        options = self.options._replace(sums_equal_flows=False)
        return _lowered(self.cluster, self.patterns, self.settings, options)

    @cached_property
    def kinds(self) -> Ragged:
        """The kinds of each pattern."""
        return Ragged.grouped(self.pattern, np.arange(len(self.size)), len(self.steps))

    @cached_property
    def is_real(self) -> Bools:
        """Per class: whether it has links of the fabric, and does not only set a pace."""
        return np.bincount(self.class_of, minlength=len(self.capacity)) > 0

    @cached_property
    def can_fill(self) -> Bools:
        """Per class: false if another of its sort is fuller whichever kinds are running."""
        by_class = Ragged.grouped(
            self.classes.values, np.arange(len(self.coefficient)), len(self.capacity)
        )
        owner, kind = by_class.row_of_value, self.classes.row_of_value[by_class.values]
        busy = self.coefficient[by_class.values] / self.capacity[owner]
        table = (
            pl.DataFrame({"class": owner, "kind": kind, "busy": busy})
            .group_by("class", maintain_order=True)
            .agg("kind", total=pl.col("busy").sum())
            .with_columns(sort=self.cluster.fabric.kind[self.example], is_real=self.is_real)
        )
        fullest = pl.col("class").get(pl.col("total").arg_max()).over("kind", "sort", "is_real")
        rival = table.select(fullest).to_series().to_numpy()
        is_fuller = busy > busy[by_class.offsets[rival[owner]] + by_class.place_in_row]
        can_fill = (sum_by_bin(owner, is_fuller, len(rival)) > 0) | (rival == np.arange(len(rival)))
        # The flows of a crowd end one by one, so their sum says nothing about which link fills.
        can_fill[self.classes.take(ints([*self.crowds])).values] = True
        return bools(can_fill)

    def links_of(self, patterns: Ints) -> Ints:
        """The links that these patterns use."""
        is_used = np.zeros(len(self.capacity), np.bool_)
        is_used[self.classes.take(self.kinds.take(patterns).values).values] = True
        return self.link[is_used[self.class_of]]

    def per_link(self, per_class: Floats) -> Floats:
        """What each link of the fabric carries, given what a member of each class does."""
        return sum_by_bin(
            self.link, per_class[self.class_of] * self.share, len(self.cluster.fabric.src)
        )


def lower(
    cluster: Cluster,
    patterns: Sequence[Pattern],
    settings: Settings,
    tasks: Tasks | None = None,
    may_pause: bool = False,
) -> Lowered:
    """Routes and folds. On a damaged fabric, no pattern goes faster than it did on the whole one.

    A detour spreads a flow over many links, which could make it faster than its own route was.
    But a library sizes a connection for the route that it was set up on. So a pattern also waits
    for its twin on a copy of the fabric as built.

    Nonminimal routing weighs patterns against each other by the sizes of their `tasks`.
    With `may_pause`, the patterns can pause each other on a lossless network that hashes.
    """
    options = RouterOptions.of(cluster, patterns, settings, tasks, may_pause)
    return _lowered(cluster, patterns, settings, options)


def _lowered(
    cluster: Cluster, patterns: Sequence[Pattern], settings: Settings, options: RouterOptions
) -> Lowered:
    fabric = cluster.fabric
    if any(pattern.one_border_nic for pattern in patterns):
        fabric = fabric.with_one_border_nic
    lowered = _routed(cluster, fabric, patterns, settings, options)
    if fabric.is_damaged:
        # The loss of a relay's GPU can open a route, and then there is no pace to keep.
        with suppress(NoRouteError):
            twins = [pattern.as_built() for pattern in patterns]
            options = options._replace(lists_streams=False)
            twin = _routed(cluster, fabric.as_built, twins, settings, options)
            lowered = _paced_by(lowered, twin)
    return _merged(lowered, patterns)


def _routed(
    cluster: Cluster,
    fabric: Fabric,
    patterns: Sequence[Pattern],
    settings: Settings,
    options: RouterOptions,
) -> Lowered:
    try:
        out = fabric.router.lower(patterns, options)
    except core.NoRoute as error:
        raise no_route(cluster, *error.args) from None
    except core.TooLarge as error:
        raise _too_large(error.args[0], cluster, patterns, settings) from None
    steps = _by_number(patterns, floats([pattern.steps for pattern in patterns]).reshape(-1, 2))
    classes = Ragged(out.pop("classes"), out.pop("offsets"))
    forwarded, phases = out.pop("forwarded"), np.zeros_like(steps)
    kind, weight, part = (out.pop(f"stream_{name}") for name in ("kind", "weight", "part"))
    paths = Ragged(out.pop("path_links"), out.pop("path_offsets"))
    streams = Streams(kind, weight, part, paths).of_kinds(kind, weight)
    out["is_planned"] = _by_number(patterns, out["is_planned"])
    out |= {"streams": streams, "classes": classes}
    lowered = Lowered(cluster, settings, patterns, options, steps, phases, **out)
    return _with_phases(lowered, np.unique(forwarded)) if len(forwarded) else lowered


def _with_phases(lowered: Lowered, forwarded: Ints) -> Lowered:
    uses, width = lowered.classes, len(lowered.capacity)
    pairs, pair = np.unique(
        lowered.pattern[uses.row_of_value] * width + uses.values, return_inverse=True
    )
    (pattern, used), phases = np.divmod(pairs, width), np.zeros_like(lowered.phases)
    busy = sum_by_bin(pair, lowered.size[uses.row_of_value] * lowered.coefficient, len(pairs))
    is_across = lowered.cluster.fabric.zone[lowered.example[used]] != Zone.INSIDE
    busy *= np.isin(pattern, forwarded) / lowered.capacity[used]
    np.maximum.at(phases, (pattern, ints(is_across)), busy)
    return replace(lowered, phases=phases)


def _paced_by(real: Lowered, twin: Lowered) -> Lowered:
    """Adds the twin's kinds to each pattern, on classes of their own that have no links."""
    names = ("pattern", "size", "latency_inside", "latency_across", "coefficient")
    both = {
        name: np.append(getattr(real, name), getattr(twin, name))
        for name in (*names, "capacity", "example", "sprayed_links")
    }
    classes = Ragged.from_lengths(
        np.append(real.classes.values, twin.classes.values + len(real.capacity)),
        np.append(real.classes.lengths, twin.classes.lengths),
    )
    first = len(real.size)
    return replace(
        real,
        phases=np.maximum(real.phases, twin.phases),
        classes=classes,
        is_crowded=real.is_crowded or twin.is_crowded,
        crowds={**real.crowds, **{first + kind: one for kind, one in twin.crowds.items()}},
        summed=np.append(real.summed, first + twin.summed),
        **both,  # type: ignore[arg-type]
    )


def _merged(lowered: Lowered, patterns: Sequence[Pattern]) -> Lowered:
    """Makes one kind of all those of a pattern that is one transfer.

    A split is planned for flows that all end together, so a pattern that has one is paced too.
    """
    is_paced = _by_number(patterns, np.array([one.paced for one in patterns], np.bool_))
    lone = [isinstance(one, Flows) and (one.apart or len(one.size) == 1) for one in patterns]
    is_lone = _by_number(patterns, np.array(lone, np.bool_))
    is_paced |= lowered.is_planned & ~is_lone
    merges = is_paced | is_lone
    if not (is_paced | (merges & (lowered.kinds.lengths > 1))).any():
        return lowered
    old, uses, width = np.arange(len(lowered.size)), lowered.classes, len(lowered.capacity)
    leader = lowered.kinds.values[lowered.kinds.offsets[lowered.pattern]]
    kept, new = np.unique(np.where(merges[lowered.pattern], leader, old), return_inverse=True)
    pairs, pair = np.unique(new[uses.row_of_value] * width + uses.values, return_inverse=True)
    scale = lowered.size / lowered.size[kept][new]
    inside, across = np.full((2, len(kept)), np.nan)
    np.fmax.at(inside, new, lowered.latency_inside)
    np.fmax.at(across, new, lowered.latency_across)
    # A paced pattern's hops run side by side, so one that leaves the domain is the last to end.
    inside[is_paced[lowered.pattern[kept]] & ~np.isnan(across)] = np.nan
    streams = lowered.streams
    return replace(
        lowered,
        streams=streams.of_kinds(new[streams.kind], streams.weight * scale[streams.kind]),
        crowds={int(new[kind]): one for kind, one in lowered.crowds.items()},
        summed=new[lowered.summed],
        pattern=lowered.pattern[kept],
        size=lowered.size[kept],
        latency_inside=inside,
        latency_across=across,
        classes=Ragged.from_lengths(
            pairs % width, np.bincount(pairs // width, minlength=len(kept))
        ),
        coefficient=sum_by_bin(pair, lowered.coefficient * scale[uses.row_of_value], len(pairs)),
    )


def _by_number(patterns: Sequence[Pattern], values: NDArray[Any]) -> NDArray[Any]:
    """A value for each pattern, repeated for each pattern number that it takes."""
    return np.repeat(values, ints([count_patterns(pattern) for pattern in patterns]), axis=0)


def _too_large(
    flows: int, cluster: Cluster, patterns: Sequence[Pattern], settings: Settings
) -> TooLargeError:
    """The error for traffic with too little symmetry to play."""
    cures = ["routing='spray'"] if settings.is_hashed_on(cluster) else []
    cures += [] if settings.fold else ["fold=True"]
    cures += [] if replace(settings, fold=True).may_estimate else ["tolerance=None"]
    advice = f"Use {' and '.join(cures)}, or" if cures else "Use"
    could_be_paced = any(isinstance(one, Exchange) and not one.paced for one in patterns)
    hint = " In a Workload, lockstep=True makes an all_to_all one transfer." * could_be_paced
    problem = (
        f"{flows:,} flows one by one, and the limit is {MAX_FLOWS:,}"
        if flows
        else "more routes than fit in memory"
    )
    return TooLargeError(f"This run would play {problem}. {advice} fewer ranks.{hint}")
