"""Routes patterns on a cluster, and folds them into kinds of flows over classes of links.

Flows that behave alike form a kind, and links that carry the same mix of kinds form a class. The
engine then plays one transfer for each kind, on one link for each class.
"""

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
from railsim.engine.settings import DEFAULT_TOLERANCE, Settings
from railsim.fabric import Cluster, Fabric
from railsim.fabric.graph import Zone
from railsim.fabric.reach import no_route
from railsim.schedules.tasks import Tasks
from railsim.schedules.traffic import Exchange, Flows, Pattern, count_pattern_numbers

MAX_FLOWS = core.MAX_FLOWS


@dataclass(frozen=True, eq=False)
class Lowered:
    """Routed and folded patterns, in the form that the engine needs."""

    cluster: Cluster
    settings: Settings
    patterns: Sequence[Pattern]
    options: RouterOptions
    is_crowded: bool
    """Whether playing the patterns exactly would take too long."""
    crowds: Mapping[int, core.Crowd]
    """The kinds that stand for many flows of different sizes, with the flows of each."""
    summed: Ints
    """The kinds in which equal flows were summed. They are right only if they run alone."""
    lacks_detours: bool
    """Whether a pattern was too large for the detours that were asked for."""
    streams: Streams
    """The path of each queue pair. It is empty unless the network is lossless and hashes flows."""

    # These have an entry for each pattern number.
    steps_inside: Floats
    """How many consecutive hops the pattern takes inside domains."""
    steps_across: Floats
    """How many consecutive hops the pattern takes between domains."""
    forwarding_inside: Floats
    """If a framework forwards the pattern, the seconds per byte on its busiest link in a domain.

    It is zero for other patterns.
    """
    forwarding_across: Floats
    """The same for its busiest link between domains."""
    is_planned: Bools
    """Whether nonminimal routing has planned how the pattern is split over paths."""

    # These have an entry for each kind of flow.
    pattern: Ints
    size: Floats
    """The kind's size, as a share of its task's size."""
    latency_inside: Floats
    """The seconds of the kind's slowest hop inside a domain, or NaN if it has no such hop."""
    latency_across: Floats
    """The same for its hops that leave a domain."""
    classes: Ragged
    """The classes of links that the kind uses."""
    coefficient: Floats
    """For each of `classes.values`, the bytes on one member of that class per byte of the kind."""

    # These have an entry for each class. A member of a class is a link, or a bundle of links.
    capacity: Floats
    example: Ints
    """One link of the class."""
    sprayed_links: Ints
    """How many parallel links a member bundles, or 0 if packets have no choice of link."""

    # These have an entry for each link that carries anything.
    link: Ints
    class_of: Ints
    share: Floats
    """The link's share of the traffic on one member of its class."""

    @property
    def tolerance(self) -> float:
        """The relative error allowed in each task's finish."""
        if self.settings.tolerance:
            return self.settings.tolerance
        return DEFAULT_TOLERANCE if self.is_crowded else 0.0

    @property
    def has_forwarding(self) -> bool:
        """Whether a framework forwards any pattern in a second call."""
        return bool(self.forwarding_inside.any() or self.forwarding_across.any())

    @cached_property
    def unsummed(self) -> "Lowered":
        """The same patterns, lowered again without summing equal flows."""
        options = self.options._replace(sums_equal_flows=False)
        return _lower_with(self.cluster, self.patterns, self.settings, options)

    @cached_property
    def kinds(self) -> Ragged:
        """The kinds of each pattern number."""
        return Ragged.grouped(self.pattern, np.arange(len(self.size)), len(self.steps_inside))

    @cached_property
    def has_links(self) -> Bools:
        """Whether each class has real links. The classes of an undamaged twin have none."""
        return np.bincount(self.class_of, minlength=len(self.capacity)) > 0

    @cached_property
    def can_fill(self) -> Bools:
        """Whether each class could be a bottleneck.

        Classes are rivals if the same kinds of flow use them and their links are of one kind. A
        class cannot fill if every kind of flow loads its fullest rival at least as much.
        """
        uses_by_class = Ragged.grouped(
            self.classes.values, np.arange(len(self.coefficient)), len(self.capacity)
        )
        class_of_use = uses_by_class.row_of_value
        kind_of_use = self.classes.row_of_value[uses_by_class.values]
        load = self.coefficient[uses_by_class.values] / self.capacity[class_of_use]
        link_kind = self.cluster.fabric.kind[self.example]
        table = (
            pl.DataFrame({"class": class_of_use, "kinds": kind_of_use, "load": load})
            .group_by("class", maintain_order=True)
            .agg("kinds", total=pl.col("load").sum())
            .with_columns(link_kind=link_kind, has_links=self.has_links)
        )
        fullest = pl.col("class").get(pl.col("total").arg_max())
        rival = table.select(fullest.over("kinds", "link_kind", "has_links")).to_series().to_numpy()
        load_on_rival = load[
            uses_by_class.offsets[rival[class_of_use]] + uses_by_class.place_in_row
        ]
        is_ever_fuller = np.bincount(class_of_use[load > load_on_rival], minlength=len(rival)) > 0
        can_fill = is_ever_fuller | (rival == np.arange(len(rival)))
        # The flows of a crowd end one by one, so their sum says nothing about which link fills.
        can_fill[self.classes.take(ints([*self.crowds])).values] = True
        return bools(can_fill)

    def links_of(self, patterns: Ints) -> Ints:
        """Returns the links that these patterns use."""
        is_used = np.zeros(len(self.capacity), np.bool_)
        is_used[self.classes.take(self.kinds.take(patterns).values).values] = True
        return self.link[is_used[self.class_of]]

    def per_link(self, per_class: Floats) -> Floats:
        """Converts the bytes on one member of each class to the bytes on each real link."""
        carried = per_class[self.class_of] * self.share
        return sum_by_bin(self.link, carried, len(self.cluster.fabric.src))


def lower(
    cluster: Cluster,
    patterns: Sequence[Pattern],
    settings: Settings,
    tasks: Tasks | None = None,
    follows_pauses: bool = False,
) -> Lowered:
    """Routes and folds patterns.

    On a damaged fabric, no pattern goes faster than it did before the damage. A detour spreads a
    flow over many links, which could make the flow faster than its original route did. But a
    library sizes a connection for the route that it was set up on. So each pattern also waits for
    a twin that runs on an undamaged copy of the fabric.

    Args:
        cluster: The cluster to route on.
        patterns: The patterns, already placed on GPUs.
        settings: How to route and fold.
        tasks: The tasks that will play the patterns. Nonminimal routing weighs the patterns by
            the sizes of their tasks.
        follows_pauses: Whether patterns can pause each other on a lossless network that hashes.
    """
    options = RouterOptions.of(cluster, patterns, settings, tasks, follows_pauses)
    return _lower_with(cluster, patterns, settings, options)


def _lower_with(
    cluster: Cluster, patterns: Sequence[Pattern], settings: Settings, options: RouterOptions
) -> Lowered:
    fabric = cluster.fabric
    if any(pattern.one_border_nic for pattern in patterns):
        fabric = fabric.with_one_border_nic
    lowered = _route_and_fold(cluster, fabric, patterns, settings, options)
    if fabric.is_damaged:
        # Losing a relay's GPU can open a route that the undamaged fabric lacks.
        # The pattern then has no twin to wait for.
        with suppress(NoRouteError):
            twins = [pattern.as_built() for pattern in patterns]
            options = options._replace(lists_streams=False)
            twin = _route_and_fold(cluster, fabric.as_built, twins, settings, options)
            lowered = _with_undamaged_twin(lowered, twin)
    return _merge_lockstep_kinds(lowered, patterns)


def _route_and_fold(
    cluster: Cluster,
    fabric: Fabric,
    patterns: Sequence[Pattern],
    settings: Settings,
    options: RouterOptions,
) -> Lowered:
    """Calls the Rust router, and wraps the columns that it returns."""
    try:
        columns = fabric.router.lower(patterns, options)
    except core.NoRoute as error:
        raise no_route(cluster, *error.args) from None
    except core.TooLarge as error:
        raise _too_large(error.args[0], cluster, patterns, settings) from None
    steps_inside = _by_number(patterns, floats([pattern.steps.inside for pattern in patterns]))
    steps_across = _by_number(patterns, floats([pattern.steps.across for pattern in patterns]))
    streams = Streams(
        kind=columns.pop("stream_kind"),
        weight=columns.pop("stream_weight"),
        part=columns.pop("stream_part"),
        paths=Ragged(columns.pop("path_links"), columns.pop("path_offsets")),
    )
    classes = Ragged(columns.pop("classes"), columns.pop("offsets"))
    is_planned = _by_number(patterns, columns.pop("is_planned"))
    forwarded = columns.pop("forwarded")
    lowered = Lowered(
        cluster,
        settings,
        patterns,
        options,
        streams=streams.sorted_by_kind(),
        steps_inside=steps_inside,
        steps_across=steps_across,
        forwarding_inside=np.zeros_like(steps_inside),
        forwarding_across=np.zeros_like(steps_across),
        is_planned=is_planned,
        classes=classes,
        **columns,
    )
    return _with_forwarding(lowered, np.unique(forwarded)) if len(forwarded) else lowered


def _with_forwarding(lowered: Lowered, forwarded: Ints) -> Lowered:
    """Finds the busiest link inside domains and between them, for each `forwarded` pattern."""
    uses = lowered.classes
    n_classes = len(lowered.capacity)
    pairs, pair_of_use = np.unique(
        lowered.pattern[uses.row_of_value] * n_classes + uses.values, return_inverse=True
    )
    pattern, link_class = np.divmod(pairs, n_classes)
    carried = lowered.size[uses.row_of_value] * lowered.coefficient
    seconds = sum_by_bin(pair_of_use, carried, len(pairs))
    seconds *= np.isin(pattern, forwarded) / lowered.capacity[link_class]
    is_inside = lowered.cluster.fabric.zone[lowered.example[link_class]] == Zone.INSIDE
    inside, across = np.zeros((2, len(lowered.steps_inside)))
    np.maximum.at(inside, pattern[is_inside], seconds[is_inside])
    np.maximum.at(across, pattern[~is_inside], seconds[~is_inside])
    return replace(lowered, forwarding_inside=inside, forwarding_across=across)


def _with_undamaged_twin(damaged: Lowered, twin: Lowered) -> Lowered:
    """Adds the twin's kinds to each pattern, on separate classes that have no links."""
    classes = Ragged.from_lengths(
        np.append(damaged.classes.values, twin.classes.values + len(damaged.capacity)),
        np.append(damaged.classes.lengths, twin.classes.lengths),
    )
    first_twin_kind = len(damaged.size)
    twin_crowds = {first_twin_kind + kind: crowd for kind, crowd in twin.crowds.items()}
    return replace(
        damaged,
        is_crowded=damaged.is_crowded or twin.is_crowded,
        crowds={**damaged.crowds, **twin_crowds},
        summed=np.append(damaged.summed, first_twin_kind + twin.summed),
        forwarding_inside=np.maximum(damaged.forwarding_inside, twin.forwarding_inside),
        forwarding_across=np.maximum(damaged.forwarding_across, twin.forwarding_across),
        pattern=np.append(damaged.pattern, twin.pattern),
        size=np.append(damaged.size, twin.size),
        latency_inside=np.append(damaged.latency_inside, twin.latency_inside),
        latency_across=np.append(damaged.latency_across, twin.latency_across),
        classes=classes,
        coefficient=np.append(damaged.coefficient, twin.coefficient),
        capacity=np.append(damaged.capacity, twin.capacity),
        example=np.append(damaged.example, twin.example),
        sprayed_links=np.append(damaged.sprayed_links, twin.sprayed_links),
    )


def _merge_lockstep_kinds(lowered: Lowered, patterns: Sequence[Pattern]) -> Lowered:
    """Merges the kinds of each pattern that is to be played as one transfer.

    Those are the patterns in lockstep, and those that have a single flow. Nonminimal routing plans
    its split for flows that all end together, so a planned pattern is in lockstep too.
    """
    is_lockstep = _by_number(patterns, bools([pattern.lockstep for pattern in patterns]))
    is_one_flow = _by_number(patterns, bools([_is_one_flow(pattern) for pattern in patterns]))
    is_lockstep |= lowered.is_planned & ~is_one_flow
    merges = is_lockstep | is_one_flow
    if not (is_lockstep | (merges & (lowered.kinds.lengths > 1))).any():
        return lowered
    # A merged pattern keeps its first kind, and the other kinds add their loads to that kind.
    first_of_pattern = lowered.kinds.values[lowered.kinds.offsets[lowered.pattern]]
    merged_into = np.where(merges[lowered.pattern], first_of_pattern, np.arange(len(lowered.size)))
    kept, new_kind = np.unique(merged_into, return_inverse=True)
    relative_size = lowered.size / lowered.size[kept][new_kind]
    uses = lowered.classes
    n_classes = len(lowered.capacity)
    new_uses, new_use = np.unique(
        new_kind[uses.row_of_value] * n_classes + uses.values, return_inverse=True
    )
    coefficient = lowered.coefficient * relative_size[uses.row_of_value]
    inside, across = np.full((2, len(kept)), np.nan)
    np.fmax.at(inside, new_kind, lowered.latency_inside)
    np.fmax.at(across, new_kind, lowered.latency_across)
    # Flows in lockstep run side by side, so a flow that leaves the domain is the last to arrive.
    inside[is_lockstep[lowered.pattern[kept]] & ~np.isnan(across)] = np.nan
    streams = lowered.streams
    streams = streams._replace(
        kind=new_kind[streams.kind], weight=streams.weight * relative_size[streams.kind]
    )
    return replace(
        lowered,
        streams=streams.sorted_by_kind(),
        crowds={int(new_kind[kind]): crowd for kind, crowd in lowered.crowds.items()},
        summed=new_kind[lowered.summed],
        pattern=lowered.pattern[kept],
        size=lowered.size[kept],
        latency_inside=inside,
        latency_across=across,
        classes=Ragged.from_lengths(
            new_uses % n_classes, np.bincount(new_uses // n_classes, minlength=len(kept))
        ),
        coefficient=sum_by_bin(new_use, coefficient, len(new_uses)),
    )


def _is_one_flow(pattern: Pattern) -> bool:
    """Whether each of the pattern's numbers stands for a single flow."""
    return isinstance(pattern, Flows) and (pattern.separate_patterns or len(pattern.size) == 1)


def _by_number(patterns: Sequence[Pattern], values: NDArray[Any]) -> NDArray[Any]:
    """Repeats each pattern's value once for each pattern number that the pattern takes."""
    return np.repeat(values, ints([count_pattern_numbers(pattern) for pattern in patterns]))


def _too_large(
    flows: int, cluster: Cluster, patterns: Sequence[Pattern], settings: Settings
) -> TooLargeError:
    """Returns the error for traffic that has too little symmetry to be played."""
    if flows:
        problem = f"would play {flows:,} flows one by one, and the limit is {MAX_FLOWS:,}"
    else:
        problem = "has more routes than fit in memory"
    remedies = []
    if settings.is_hashed_on(cluster):
        remedies.append("routing='spray'")
    if not settings.fold:
        remedies.append("fold=True")
    if not replace(settings, fold=True).may_estimate:
        remedies.append("tolerance=None")
    advice = f"Use {' and '.join(remedies)}, or fewer ranks." if remedies else "Use fewer ranks."
    if any(isinstance(pattern, Exchange) and not pattern.lockstep for pattern in patterns):
        advice += " In a Workload, lockstep=True makes an all_to_all one transfer."
    return TooLargeError(f"This run {problem}. {advice}")
