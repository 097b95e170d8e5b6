"""Reads SimAI's topology files."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

from railsim import hardware
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.units import parse_bandwidth, parse_time
from railsim.fabric.cluster import Cluster
from railsim.fabric.topologies.graphs import Edge, graph_cluster
from railsim.fabric.topologies.servers import as_servers
from railsim.hardware.catalogue import MAX_GPUS, Domain, domain_names

MAX_CABLES = 1_000_000
_COUNTS = "nodes gpus_per_server nvswitches other_switches links gpu_type"
_LINK = "src dst bandwidth latency error_rate, as in '0 8 400Gbps 0.0005ms 0'"
_FIRST_LINE = re.compile(r"(\d{1,9} ){5}[A-Za-z]\S*")

Line = tuple[int, list[str]]


def is_simai(text: str) -> bool:
    """Whether the text opens as such a file does. They have no suffix to tell them by."""
    return any(_FIRST_LINE.fullmatch(" ".join(cells)) for _, cells in _lines(text[:10_000]))


def read_simai(path: Path, text: str, name: str, like: Domain) -> Cluster:
    """Figures are used as written. Error rates are left out: flows lose no packets.

    The GPUs are those of `like`, unless the catalogue has the file's own type.
    """
    lines = _lines(text)
    top = next((line for line in lines if _FIRST_LINE.fullmatch(" ".join(line[1]))), None)
    if top is None:
        raise InputError(f"{path}, line 1: expected '{_COUNTS}'.")
    nodes, per_server, nvswitches, others, links = map(int, top[1][:5])
    if not (0 < nodes - nvswitches - others <= MAX_GPUS and per_server):
        raise InputError(
            f"{path}, line {top[0]}: expected '{_COUNTS}', with 1 to {MAX_GPUS:,} GPUs."
        )
    number, ids = next(lines, (top[0] + 1, [])) if nvswitches + others else (0, [])
    cables = [*islice(lines, MAX_CABLES + 1)]
    with errors_located_at(f"{path}, line {top[0]}"):
        _check_counts(nodes, links, len(cables))
    with errors_located_at(f"{path}, line {number}"):
        names = _node_names(ids, nodes, nvswitches, others)
    edges = [edge for line in cables for edge in _cable(path, line, names)]
    unit = _with_gpu(top[1][5]) or like
    with errors_located_at(path):
        graph = graph_cluster(name, edges, unit)
        if graph.n_gpus < nodes - nvswitches - others:
            raise InputError(f"gpu{graph.n_gpus} has no link. Add one, or lower the node count.")
    return as_servers(graph, per_server, switch_reduces=unit.switch_reduces, any_clos=True)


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


def _lines(text: str) -> Iterator[Line]:
    for number, line in enumerate(text.split("\n"), start=1):
        if cells := line.partition("#")[0].split():
            yield number, cells


def _node_names(ids: list[str], nodes: int, nvswitches: int, others: int) -> dict[str, str]:
    known = {str(node) for node in range(nodes)} if len(ids) == nvswitches + others else set()
    if len(known & set(ids)) != nvswitches + others:
        raise InputError(
            f"expected the ids of {nvswitches} NVSwitches and then {others} other switches, "
            f"all different and below {nodes}."
        )
    names = {node: f"nvswitch{node}" for node in ids[:nvswitches]}
    names |= {node: f"switch{node}" for node in ids[nvswitches:]}
    gpus = sorted(known - set(ids), key=int)
    return names | {node: f"gpu{place}" for place, node in enumerate(gpus)}


def _cable(path: Path, line: Line, names: dict[str, str]) -> tuple[Edge, Edge]:
    number, cells = line
    with errors_located_at(f"{path}, line {number}"):
        if len(cells) not in (4, 5):
            raise InputError(f"expected {_LINK}.")
        if unknown := [end for end in cells[:2] if end not in names]:
            raise InputError(f"there is no node {unknown[0][:20]}. Use 0 to {len(names) - 1}.")
        src, dst, figures = names[cells[0]], names[cells[1]], _figures(cells[2], cells[3])
    return Edge(src, dst, *figures), Edge(dst, src, *figures)


@lru_cache
def _figures(bandwidth: str, latency: str) -> tuple[float, float]:
    # ns-3, which SimAI hands these to, takes a bare rate as bits per second.
    rate = bandwidth + "bps" if bandwidth[-1].isdigit() else bandwidth
    return parse_bandwidth("bandwidth", rate), parse_time("latency", latency)


def _with_gpu(gpu_type: str) -> Domain | None:
    wanted = {"a800": "a100"}.get(gpu_type.lower(), gpu_type.lower())
    entries = (hardware.domain(name) for name in domain_names())
    found = (entry for entry in entries if wanted in (entry.gpu.name, entry.name))
    return next(found, None)
