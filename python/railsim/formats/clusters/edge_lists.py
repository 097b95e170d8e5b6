"""Reads CSV edge lists, which have a row for each directed link."""

from collections.abc import Mapping
from pathlib import Path

from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.link_units import WrittenColumn, unit_notes
from railsim._base.sheets import Sheet, left_out_notes
from railsim.fabric import Cluster
from railsim.fabric.topologies.graphs import Edge, graph_cluster
from railsim.fabric.topologies.link_tables import REQUIRED_LINK_COLUMNS, LinkHeader, link_columns
from railsim.fabric.topologies.servers import find_servers
from railsim.hardware import Domain

MAX_EDGES = 2_000_000
_COLUMNS_WITHOUT_UNITS = LinkHeader("bandwidth"), LinkHeader("latency")


def read_edge_list(path: Path, text: str, name: str, like: Domain) -> Cluster:
    sheet = Sheet(path, text, REQUIRED_LINK_COLUMNS, lambda header: LinkHeader.of(header).field)
    with errors_located_at(path):
        headers, notes = link_columns(sheet.headers, Edge._fields)
    bandwidth_header = headers["bandwidth"]
    latency_header = headers.get("latency", "latency")
    bandwidth_column = LinkHeader.of(bandwidth_header)
    latency_column = LinkHeader.of(latency_header)
    edges: list[Edge] = []
    bandwidths: set[str] = set()
    latencies: set[str] = set()
    for line, cells in sheet:
        with errors_located_at(f"{path}, line {line}"):
            if len(edges) == MAX_EDGES:
                raise InputError(f"An edge list has at most {MAX_EDGES:,} links.")
            row = {field: cells[header] for field, header in headers.items()}
            edges.append(edge_from_row(row, (bandwidth_column, latency_column)))
        bandwidths.add(cells[bandwidth_header])
        latencies.add(cells.get(latency_header, ""))
    with errors_located_at(path):
        if not edges:
            raise InputError(
                "There is no link under the header. Add rows like gpu0,gpu1,50GB/s,1us."
            )
        notes += left_out_notes(sheet.left_out) + unit_notes(
            WrittenColumn(bandwidth_header, bandwidth_column.unit, sorted(bandwidths)),
            WrittenColumn(latency_header, latency_column.unit, sorted(latencies - {""})),
            is_file=True,
        )
        graph = graph_cluster(name, edges, like, notes)
        return find_servers(graph, switch_reduces=like.switch_reduces)


def edge_from_row(
    row: Mapping[str, object], columns: tuple[LinkHeader, LinkHeader] = _COLUMNS_WITHOUT_UNITS
) -> Edge:
    """Parses a link. `columns` give the units of a bandwidth and a latency that have none."""
    for end in ("src", "dst"):
        if row.get(end) in (None, ""):
            raise InputError(f"{end} is empty. Name a node, such as gpu0.")
    bandwidth_column, latency_column = columns
    bandwidth = bandwidth_column.parse(row.get("bandwidth"))
    latency = latency_column.parse(row.get("latency") or 0.0)
    return Edge(str(row["src"]), str(row["dst"]), bandwidth, latency)
