"""Reads SimAI's topology files.

A file has a line of counts, a line with the ids of its switches, and then a line for each cable.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from railsim import hardware
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.units import parse_bandwidth, parse_time
from railsim.fabric.cluster import Cluster
from railsim.fabric.topologies.graphs import Edge, graph_cluster
from railsim.fabric.topologies.servers import as_servers
from railsim.hardware.catalogue import MAX_GPUS, Domain, domain_names

MAX_CABLES = 1_000_000
_HEADER_FIELDS = "nodes gpus_per_server nvswitches other_switches links gpu_type"
_LINK_FIELDS = "src dst bandwidth latency error_rate, as in '0 8 400Gbps 0.0005ms 0'"
_FIRST_LINE = re.compile(r"(\d{1,9} ){5}[A-Za-z]\S*")


class _TopologyLine(NamedTuple):
    number: int
    cells: list[str]

    @property
    def is_header(self) -> bool:
        return bool(_FIRST_LINE.fullmatch(" ".join(self.cells)))


def is_simai(text: str) -> bool:
    """Whether the text starts like a SimAI topology. Such files have no suffix to go by."""
    return any(line.is_header for line in _lines(text[:10_000]))


def read_simai(path: Path, text: str, name: str, like: Domain) -> Cluster:
    """Reads a topology, and uses its figures as written.

    Error rates are ignored, since flows lose no packets. The GPUs are those of the file's
    `gpu_type` if the catalogue has it, and otherwise those of `like`.
    """
    lines = _lines(text)
    header = next((line for line in lines if line.is_header), None)
    if header is None:
        raise InputError(f"{path}, line 1: expected '{_HEADER_FIELDS}'.")
    *counts, gpu_type = header.cells
    nodes, gpus_per_server, nvswitches, other_switches, links = map(int, counts)
    n_gpus = nodes - nvswitches - other_switches
    if not (0 < n_gpus <= MAX_GPUS and gpus_per_server):
        raise InputError(
            f"{path}, line {header.number}: expected '{_HEADER_FIELDS}', with 1 to "
            f"{MAX_GPUS:,} GPUs."
        )
    switch_line = _TopologyLine(header.number + 1, [])
    if nvswitches + other_switches:
        switch_line = next(lines, switch_line)
    cables = [*islice(lines, MAX_CABLES + 1)]
    with errors_located_at(f"{path}, line {header.number}"):
        _check_counts(nodes, links, len(cables))
    with errors_located_at(f"{path}, line {switch_line.number}"):
        names = _node_names(switch_line.cells, nodes, nvswitches, other_switches)
    edges = [edge for line in cables for edge in _edges_of_cable(path, line, names)]
    domain = _domain_with_gpu(gpu_type) or like
    with errors_located_at(path):
        graph = graph_cluster(name, edges, domain)
        if graph.n_gpus < n_gpus:
            raise InputError(f"gpu{graph.n_gpus} has no link. Add one, or lower the node count.")
    return as_servers(graph, gpus_per_server, switch_reduces=domain.switch_reduces, any_clos=True)


def _check_counts(nodes: int, announced: int, found: int) -> None:
    if max(announced, found) > MAX_CABLES:
        raise InputError(f"a topology has at most {MAX_CABLES:,} links. Use rs.from_links.")
    if announced != found or not found:
        raise InputError(
            f"{announced:,} links are announced, and {found:,} follow. Correct the count, or check "
            "that the file is whole."
        )
    if nodes > 2 * found:
        raise InputError(
            f"{nodes:,} nodes are announced, and the links reach {2 * found:,} at most. Add links, "
            "or lower the node count."
        )


def _lines(text: str) -> Iterator[_TopologyLine]:
    for number, line in enumerate(text.split("\n"), start=1):
        if cells := line.partition("#")[0].split():
            yield _TopologyLine(number, cells)


def _node_names(ids: list[str], nodes: int, nvswitches: int, others: int) -> dict[str, str]:
    """Names each node id. The switches are listed in `ids`, and every other node is a GPU."""
    known = {str(node) for node in range(nodes)} if len(ids) == nvswitches + others else set()
    if len(known & set(ids)) != nvswitches + others:
        raise InputError(
            f"expected the ids of {nvswitches} NVSwitches and then {others} other switches, "
            f"all different and below {nodes}."
        )
    names = {node: f"nvswitch{node}" for node in ids[:nvswitches]}
    names |= {node: f"switch{node}" for node in ids[nvswitches:]}
    gpus = sorted(known - set(ids), key=int)
    return names | {node: f"gpu{index}" for index, node in enumerate(gpus)}


def _edges_of_cable(path: Path, line: _TopologyLine, names: dict[str, str]) -> tuple[Edge, Edge]:
    number, cells = line
    with errors_located_at(f"{path}, line {number}"):
        if len(cells) not in (4, 5):
            raise InputError(f"expected {_LINK_FIELDS}.")
        if unknown := [end for end in cells[:2] if end not in names]:
            raise InputError(f"there is no node {unknown[0][:20]}. Use 0 to {len(names) - 1}.")
        src, dst = (names[end] for end in cells[:2])
        figures = _bandwidth_and_latency(*cells[2:4])
    return Edge(src, dst, *figures), Edge(dst, src, *figures)


@lru_cache
def _bandwidth_and_latency(bandwidth: str, latency: str) -> tuple[float, float]:
    # SimAI passes these strings to ns-3, which reads a rate with no unit as bits per second.
    rate = bandwidth + "bps" if bandwidth[-1].isdigit() else bandwidth
    return parse_bandwidth("bandwidth", rate), parse_time("latency", latency)


def _domain_with_gpu(gpu_type: str) -> Domain | None:
    wanted = {"a800": "a100"}.get(gpu_type.lower(), gpu_type.lower())
    entries = (hardware.domain(name) for name in domain_names())
    found = (entry for entry in entries if wanted in (entry.gpu.name, entry.name))
    return next(found, None)
