"""Reads the network YAML of ASTRA-sim's analytical backend."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from railsim._base.checks import one_of, shown, whole_number
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.units import parse_bandwidth, parse_time
from railsim.fabric.cluster import Cluster
from railsim.fabric.topologies.graphs import Edge, graph_cluster
from railsim.fabric.topologies.servers import as_servers, server_size
from railsim.hardware import Domain

MAX_LINKS = 4_000_000
_MAX_CHARACTERS = 1_000_000
_KEYS = ("topology", "npus_count", "bandwidth", "latency")
_EXAMPLE = "topology: [Ring], npus_count: [8], bandwidth: [50.0] in GB/s, latency: [500.0] in ns"


class _NetworkDimension(NamedTuple):
    """One dimension of the network: groups of `npus` NPUs that are wired as `kind` says."""

    kind: str
    npus: int
    bandwidth: float
    latency: float

    @property
    def links_per_npu(self) -> int:
        return self.npus - 1 if self.kind == "FullyConnected" else 2


def is_astra_sim(text: str) -> bool:
    return bool(
        re.search(r"^[ \t]*+(topology|npus.count)[ \t]*+:", text, re.IGNORECASE | re.MULTILINE)
    )


def read_astra_sim(path: Path, text: str, name: str, like: Domain) -> Cluster:
    """Reads a network whose NPUs become the GPUs of `like`.

    The file's figures are for one link in one direction, and are used as written.
    """
    with errors_located_at(path):
        dimensions = _dimensions(_settings(text))
        npus = math.prod(dimension.npus for dimension in dimensions)
        if not 0 < npus * sum(dimension.links_per_npu for dimension in dimensions) <= MAX_LINKS:
            raise InputError(f"npus_count must give 2 NPUs or more, on up to {MAX_LINKS:,} links.")
        edges = [edge for level in range(len(dimensions)) for edge in _edges(dimensions, level)]
        graph = graph_cluster(name, edges, like)
    # A last dimension of switches is a rail-only network over all the others.
    if len(dimensions) > 1 and dimensions[-1].kind == "Switch":
        return as_servers(graph, npus // dimensions[-1].npus)
    default_server_size = npus if dimensions[0].kind == "Ring" else dimensions[0].npus
    return as_servers(graph, server_size(graph.fabric) or default_server_size)


def _settings(text: str) -> dict[str, list[Any]]:
    if len(text) > _MAX_CHARACTERS:
        raise InputError(
            f"the file is longer than the limit of {_MAX_CHARACTERS:,} characters. Shorten it."
        )
    try:
        # Every value is loaded as text, because YAML would read 1e3 as a word and 010 as eight.
        found = yaml.load(text.expandtabs(2), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        raise InputError(f"line {line} is not YAML. Expected {_EXAMPLE}.") from None
    pairs = found.items() if isinstance(found, dict) else ()
    settings = {key.lower().replace("-", "_"): value for key, value in pairs}
    if missing := [key for key in _KEYS if not settings.get(key)]:
        raise InputError(f"there is no {', '.join(missing)}. Expected {_EXAMPLE}.")
    lists = {key: settings[key] for key in _KEYS}
    lists = {key: value if isinstance(value, list) else [value] for key, value in lists.items()}
    if nested := [key for key in _KEYS if not all(isinstance(value, str) for value in lists[key])]:
        raise InputError(f"{nested[0]} is not a flat list. Expected {_EXAMPLE}.")
    if len({len(values) for values in lists.values()}) > 1:
        lengths = ", ".join(f"{key} has {len(values)}" for key, values in lists.items())
        raise InputError(f"{lengths} entries. Give each list one for every dimension.")
    return lists


def _dimensions(settings: dict[str, list[Any]]) -> list[_NetworkDimension]:
    dimensions = [
        _NetworkDimension(
            one_of("topology", kind, ("Ring", "FullyConnected", "Switch")),
            whole_number("npus_count", int(npus) if npus.isdecimal() and len(npus) < 19 else npus),
            parse_bandwidth("bandwidth", _with_unit("bandwidth", bandwidth, "GB/s")),
            parse_time("latency", _with_unit("latency", latency, "ns")),
        )
        for kind, npus, bandwidth, latency in zip(*settings.values(), strict=True)
    ]
    return [dimension for dimension in dimensions if dimension.npus > 1]


def _with_unit(name: str, figure: str, unit: str) -> str:
    if not any(map(str.isdigit, figure)):
        raise InputError(f"{shown(name, figure)} is not a number. Expected {_EXAMPLE}.")
    return figure if figure[-1].isalpha() else figure + unit


def _edges(dimensions: list[_NetworkDimension], level: int) -> Iterator[Edge]:
    """Yields the links of one dimension. The first dimension varies fastest in an NPU's number."""
    counts = [dimension.npus for dimension in reversed(dimensions)]
    dimension = dimensions[level]
    npus = np.arange(math.prod(counts)).reshape(counts)
    groups = np.moveaxis(npus, -1 - level, -1).reshape(-1, dimension.npus)
    for number, group in enumerate(groups.tolist()):
        members = [f"gpu{npu}" for npu in group]
        for src, dst in _cables(dimension.kind, members, f"dim{level}switch{number}"):
            yield Edge(src, dst, dimension.bandwidth, dimension.latency)
            yield Edge(dst, src, dimension.bandwidth, dimension.latency)


def _cables(kind: str, members: list[str], switch: str) -> Iterator[tuple[str, str]]:
    if kind == "Switch":
        return ((member, switch) for member in members)
    if kind == "Ring" and len(members) > 2:
        return itertools.pairwise([*members, members[0]])
    return itertools.combinations(members, 2)
