"""CSV edge lists: one directed link a row."""

from collections.abc import Mapping
from pathlib import Path

from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.link_units import WrittenColumn, unit_notes
from railsim._base.sheets import Sheet, left_out_notes
from railsim.fabric import Cluster
from railsim.fabric.topologies.graphs import Edge, graph_cluster
from railsim.fabric.topologies.link_tables import REQUIRED, Column, link_columns
from railsim.fabric.topologies.servers import find_servers
from railsim.hardware import Domain

MAX_EDGES = 2_000_000
_PLAIN = Column("bandwidth"), Column("latency")


def read_edge_list(path: Path, text: str, name: str, like: Domain) -> Cluster:
    sheet = Sheet(path, text, REQUIRED, lambda header: Column.of(header).field)
    with errors_located_at(path):
        headers, notes = link_columns(sheet.headers, Edge._fields)
    of_bandwidth, of_latency = headers["bandwidth"], headers.get("latency", "latency")
    columns = Column.of(of_bandwidth), Column.of(of_latency)
    edges, bandwidths, latencies = list[Edge](), set[str](), set[str]()
    for line, cells in sheet:
        with errors_located_at(f"{path}, line {line}"):
            if len(edges) == MAX_EDGES:
                raise InputError(f"An edge list has at most {MAX_EDGES:,} links.")
            edges.append(edge_of({field: cells[one] for field, one in headers.items()}, columns))
        bandwidths.add(cells[of_bandwidth])
        latencies.add(cells.get(of_latency, ""))
    with errors_located_at(path):
        if not edges:
            raise InputError(
                "There is no link under the header. Add rows like gpu0,gpu1,50GB/s,1us."
            )
        notes += left_out_notes(sheet.left_out) + unit_notes(
            WrittenColumn(of_bandwidth, columns[0].unit, sorted(bandwidths)),
            WrittenColumn(of_latency, columns[1].unit, sorted(latencies - {""})),
            is_file=True,
        )
        graph = graph_cluster(name, edges, like, notes)
        return find_servers(graph, switch_reduces=like.switch_reduces)


def edge_of(row: Mapping[str, object], columns: tuple[Column, Column] = _PLAIN) -> Edge:
    """`columns` have the units of plain bandwidths and latencies."""
    for end in ("src", "dst"):
        if row.get(end) in (None, ""):
            raise InputError(f"{end} is empty. Name a node, such as gpu0.")
    bandwidth, latency = columns
    figures = bandwidth.parse(row.get("bandwidth")), latency.parse(row.get("latency") or 0.0)
    return Edge(str(row["src"]), str(row["dst"]), *figures)
