"""Clusters in TOML: a builder's arguments or a graph's links, and what has befallen them since."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import polars as pl
import tomli_w

from railsim import hardware
from railsim._base.checks import one_of, string, true_or_false
from railsim._base.errors import InputError
from railsim._base.files import FilePath, errors_located_at, write_atomically
from railsim._base.toml_files import VERSION, as_list, parse_toml, with_known_keys
from railsim.fabric import Cluster, dragonfly, from_links, mixed, torus, zcube
from railsim.fabric.border import Border
from railsim.fabric.faults import PARTS
from railsim.fabric.mixing import for_each_part
from railsim.fabric.partition import Graph, Partition
from railsim.fabric.survey.assembly import surveyed_cluster
from railsim.fabric.topologies.builders import build
from railsim.fabric.topologies.design import NETWORKS, Design
from railsim.fabric.topologies.graphs import Edge, graph_cluster
from railsim.fabric.topologies.servers import as_servers
from railsim.formats.clusters.edge_lists import edge_of
from railsim.formats.clusters.survey_toml import survey_of, survey_table
from railsim.hardware import Domain

_DESIGN_KEYS = [field.name for field in fields(Design)]
_TECHNOLOGY_KEYS = ["technology", "queue_pairs"]
_STATE_KEYS = ["ideal", "recover", "fault"]
_SHAPE_KEYS = [key for key in _DESIGN_KEYS if key not in _TECHNOLOGY_KEYS]
_KEYS = ["name", *_DESIGN_KEYS, "links", "survey", *_STATE_KEYS]
_GRAPHS: dict[str, Callable[..., Cluster]] = {
    "torus": torus,
    "dragonfly": dragonfly,
    "zcube": zcube,
    "links": from_links,
}
_BORDER_KEYS = ["border_bandwidth", "border_nics"]
_MIX_KEYS = ["part", *_BORDER_KEYS, "border_latency", "tcp_bandwidth"]


def read_cluster_toml(path: Path, text: str, name: str | None) -> Cluster:
    content = parse_toml(path, text)
    with errors_located_at(path):
        cluster = cluster_of(content)
    return cluster if name is None else replace(cluster, name=name)


def write_cluster(cluster: Cluster, path: FilePath) -> Path:
    return write_atomically(path, tomli_w.dumps({"version": VERSION} | table_of(cluster)))


def cluster_of(table: object) -> Cluster:
    make = _GRAPHS.get(_network_of(table))
    known = [*_arguments(make), "network", *_STATE_KEYS] if make else [*_KEYS, *_MIX_KEYS]
    given = with_known_keys("cluster", table, known)
    if make:
        cluster = _made_by(make, given)
    elif any(key in given for key in _MIX_KEYS):
        cluster = _mixed(given)
    elif "survey" in given:
        cluster = _surveyed(given)
    else:
        cluster = _graph(given) if "links" in given else _built(given)
    cluster = cluster.with_technology(given.get("technology"), queue_pairs=given.get("queue_pairs"))
    if true_or_false("ideal", given.get("ideal", False)):
        cluster = cluster.ideal()
    for entry in as_list(given.get("fault", [])):
        fault = with_known_keys("fault", entry, [*PARTS, "speed"])
        cluster = _struck(cluster, fault.pop("speed", 0), fault)
    return (
        cluster
        if true_or_false("recover", given.get("recover", True))
        else cluster.fail(recover=False)
    )


def table_of(cluster: Cluster) -> dict[str, Any]:
    table: dict[str, Any] = {"name": cluster.name}
    if cluster.border:
        table |= _mixed_table(cluster.border, cluster.partitions)
    elif cluster.inventory:
        table["domain"] = _domain_table(cluster.domain)
        table["survey"] = survey_table(cluster.inventory.survey)
    elif cluster.design:
        table |= _design_table(cluster.design)
    elif (graph := cluster.partitions[0].graph) and graph.network:
        table |= _graph_table(cluster, graph)
    else:
        links = cluster.links.with_columns(bandwidth=cluster.fabric.nominal)
        table["links"] = links.select(Edge._fields).to_dicts()
        table["domain"] = _domain_table(cluster.domain)
    if not cluster.border:
        table |= _without_unset({key: getattr(cluster, key) for key in _TECHNOLOGY_KEYS})
    table["ideal"] = cluster.is_ideal
    if cluster.added_faults or not cluster.fabric.recover:
        table["recover"] = cluster.fabric.recover
        table["fault"] = [
            {one.part: list(one.numbers), "speed": one.speed} for one in cluster.added_faults
        ]
    return table


def _design_table(design: Design) -> dict[str, Any]:
    options = {key: getattr(design, key) for key in _DESIGN_KEYS}
    return _without_unset(options) | {"domain": _domain_table(design.domain)}


def _without_unset(options: dict[str, Any]) -> dict[str, Any]:
    """TOML has no value for None."""
    return {key: value for key, value in options.items() if value is not None}


def _graph_table(cluster: Cluster, graph: Graph) -> dict[str, Any]:
    options = _without_unset(graph.options)
    table = {"network": graph.network, **options, "domain": _domain_table(cluster.domain)}
    fabric = cluster.fabric
    if graph.network == "links":
        links = cluster.links.with_columns(bandwidth=fabric.nominal).select(Edge._fields)
        if fabric.copper is not None:
            links = links.with_columns(copper=fabric.copper)
        table["links"] = links.filter(fabric.is_outside).to_dicts()
    return table


def _network_of(table: object) -> str:
    named = table.items() if isinstance(table, dict) else ()
    network = next((value for key, value in named if key.lower() == "network"), NETWORKS[0])
    return one_of("network", network, [*NETWORKS, *_GRAPHS])


def _arguments(make: Callable[..., Cluster]) -> dict[str, bool]:
    """The keys that stand for a function's arguments, and whether each is needed."""
    return {
        "links" if name == "table" else name: one.default is one.empty
        for name, one in inspect.signature(make).parameters.items()
    }


def _made_by(make: Callable[..., Cluster], given: dict[str, Any]) -> Cluster:
    arguments = _arguments(make)
    if missing := [key for key, is_needed in arguments.items() if is_needed and key not in given]:
        raise InputError(f"{missing[0]} is missing, and network = {given['network']!r} needs it.")
    options = {key: given[key] for key in arguments if key in given}
    if "domain" in options:
        options["domain"] = _domain(options["domain"])
    if "links" in options:
        rows = [
            with_known_keys("link", one, [*Edge._fields, "copper"])
            for one in as_list(options.pop("links"))
        ]
        options["table"] = pl.DataFrame(
            edge_of(row)._asdict()
            | {"copper": true_or_false("copper", row.get("copper", False))}
            | ({} if "latency" in row else {"latency": None})
            for row in rows
        )
    return make(**options)


def _mixed_table(border: Border, partitions: tuple[Partition, ...]) -> dict[str, Any]:
    parts = [
        {key: getattr(one, key) for key in ("name", *_BORDER_KEYS) if getattr(one, key)}
        | _design_table(one.design)
        for one in partitions
        if one.design
    ]
    return {"border_latency": border.latency, "tcp_bandwidth": border.tcp_bandwidth, "part": parts}


def _mixed(given: dict[str, Any]) -> Cluster:
    """A part's own border_bandwidth and border_nics come before those given for all."""
    entries = as_list(given.get("part", []))
    if len(entries) < 2:
        raise InputError("A cluster with a border needs two parts or more. Add [[part]] tables.")
    if extra := [key for key in (*_SHAPE_KEYS, "links") if key in given]:
        raise InputError(f"{extra[0]} belongs to one part. Move it into a [[part]] table.")
    tables = [with_known_keys("part", entry, [*_KEYS, *_BORDER_KEYS]) for entry in entries]
    options = {key: given.get(key) for key in ("name", "border_latency", "tcp_bandwidth")}
    for key in _BORDER_KEYS:
        for_all = for_each_part(key, given.get(key), len(tables))
        options[key] = [table.pop(key, one) for table, one in zip(tables, for_all, strict=True)]
    return mixed(map(cluster_of, tables), **options)


def _built(given: dict[str, Any]) -> Cluster:
    if missing := [key for key in ("network", "domain", "gpus") if key not in given]:
        raise InputError(
            f"{missing[0]} is missing. A cluster needs network, domain and gpus, as in "
            "network = 'rail-only', domain = 'dgx-h100', gpus = 1024; or links."
        )
    options = {key: given[key] for key in ["name", *_DESIGN_KEYS] if key in given}
    options["domain"] = _domain(given["domain"])
    return build(**options)


def _graph(given: dict[str, Any]) -> Cluster:
    if extra := [key for key in _SHAPE_KEYS if key in given and key != "domain"]:
        raise InputError(f"links are the whole network, so {extra[0]} has no place. Remove one.")
    edges = [
        edge_of(with_known_keys("link", link, Edge._fields)) for link in as_list(given["links"])
    ]
    name = string("name", given.get("name", "graph"))
    domain = _domain(given.get("domain", "dgx-h100"))
    graph = graph_cluster(name, edges, domain)
    table = given.get("domain")
    if not (isinstance(table, dict) and "size" in table):
        return graph
    return as_servers(graph, domain.size, switch_reduces=domain.switch_reduces, any_clos=True)


def _surveyed(given: dict[str, Any]) -> Cluster:
    if extra := [key for key in (*_SHAPE_KEYS, "links") if key in given and key != "domain"]:
        raise InputError(f"survey is the whole network, so {extra[0]} has no place. Remove one.")
    name = string("name", given.get("name", "survey"))
    like = _domain(given.get("domain", "dgx-h100"))
    return surveyed_cluster(name, survey_of(given["survey"]), like)


def _struck(cluster: Cluster, speed: Any, parts: dict[str, Any]) -> Cluster:
    parts = {part: as_list(numbers) for part, numbers in parts.items()}
    if speed == 0:
        return cluster.fail(**parts)
    for part, numbers in parts.items():
        if not all(isinstance(one, int | str) for one in numbers):
            raise InputError(f"A fault's {part} must be a list of whole numbers.")
    speeds: dict[str, Any] = {p: dict.fromkeys(n, speed) for p, n in parts.items()}
    return cluster.degrade(**speeds)


def _domain(given: object) -> Domain:
    """A catalogue name, or a table of fields whose `base`, or else `name`, is one."""
    if not isinstance(given, dict):
        return hardware.domain(one_of("domain", given, hardware.domain_names()))
    changes = {key.lower(): value for key, value in given.items()}
    base = changes.pop("base", None) or changes.pop("name", None)
    if base is None:
        raise InputError(
            "The domain has no base. Name the nearest catalogue entry: base = 'dgx-h100'."
        )
    return hardware.domain(base, **changes)


def _domain_table(domain: Domain) -> dict[str, Any]:
    """A domain as a TOML table.

    Every field, so that the file means the same whatever the catalogue later says.
    """
    table = asdict(domain)
    gpu: dict[str, Any] = table.pop("gpu")
    base = domain.name if domain.name in hardware.domain_names() else hardware.domain_names()[0]
    return {"base": base, "gpu": gpu.pop("name")} | gpu | table
