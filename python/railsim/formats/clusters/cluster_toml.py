"""Reads and writes clusters as TOML.

A file holds a builder's arguments, a list of links or a survey. It also holds what was done to the
cluster afterwards, such as `ideal()` and faults.
"""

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
from railsim.fabric.faults import FAULT_PARTS
from railsim.fabric.mixing import for_each_part
from railsim.fabric.partition import GraphDescription, Partition
from railsim.fabric.survey.assembly import surveyed_cluster
from railsim.fabric.topologies.builders import build_clos
from railsim.fabric.topologies.design import NETWORKS, Design
from railsim.fabric.topologies.graphs import Edge, graph_cluster
from railsim.fabric.topologies.servers import as_servers
from railsim.formats.clusters.edge_lists import edge_from_row
from railsim.formats.clusters.survey_toml import survey_from_table, survey_to_table
from railsim.hardware import Domain

_DESIGN_KEYS = [field.name for field in fields(Design)]
_TECHNOLOGY_KEYS = ["technology", "queue_pairs"]
_STATE_KEYS = ["ideal", "recover", "fault"]
_SHAPE_KEYS = [key for key in _DESIGN_KEYS if key not in _TECHNOLOGY_KEYS]
_KEYS = ["name", *_DESIGN_KEYS, "links", "survey", *_STATE_KEYS]
_GRAPH_BUILDERS: dict[str, Callable[..., Cluster]] = {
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
        cluster = cluster_from_table(content)
    return cluster if name is None else replace(cluster, name=name)


def write_cluster(cluster: Cluster, path: FilePath) -> Path:
    return write_atomically(path, tomli_w.dumps({"version": VERSION} | cluster_to_table(cluster)))


def cluster_from_table(table: object) -> Cluster:
    """Builds the cluster that a TOML table describes."""
    builder = _GRAPH_BUILDERS.get(_network_name(table))
    known = [*_builder_keys(builder), "network", *_STATE_KEYS] if builder else [*_KEYS, *_MIX_KEYS]
    settings = with_known_keys("cluster", table, known)
    if builder:
        cluster = _from_graph_builder(builder, settings)
    elif any(key in settings for key in _MIX_KEYS):
        cluster = _from_parts(settings)
    elif "survey" in settings:
        cluster = _from_survey(settings)
    elif "links" in settings:
        cluster = _from_links(settings)
    else:
        cluster = _from_design(settings)
    cluster = cluster.with_technology(
        settings.get("technology"), queue_pairs=settings.get("queue_pairs")
    )
    if true_or_false("ideal", settings.get("ideal", False)):
        cluster = cluster.ideal()
    for entry in as_list(settings.get("fault", [])):
        fault = with_known_keys("fault", entry, [*FAULT_PARTS, "speed"])
        cluster = _with_fault(cluster, fault.pop("speed", 0), fault)
    if not true_or_false("recover", settings.get("recover", True)):
        cluster = cluster.fail(recover=False)
    return cluster


def cluster_to_table(cluster: Cluster) -> dict[str, Any]:
    """Returns the TOML table from which `cluster_from_table` rebuilds a cluster."""
    table: dict[str, Any] = {"name": cluster.name}
    if cluster.border:
        table |= _mixed_table(cluster.border, cluster.partitions)
    elif cluster.inventory:
        table["domain"] = _domain_table(cluster.domain)
        table["survey"] = survey_to_table(cluster.inventory.survey)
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
            {fault.part: list(fault.numbers), "speed": fault.speed}
            for fault in cluster.added_faults
        ]
    return table


def _design_table(design: Design) -> dict[str, Any]:
    options = {key: getattr(design, key) for key in _DESIGN_KEYS}
    return _without_unset(options) | {"domain": _domain_table(design.domain)}


def _without_unset(options: dict[str, Any]) -> dict[str, Any]:
    """Drops the options that are None, which TOML cannot express."""
    return {key: value for key, value in options.items() if value is not None}


def _graph_table(cluster: Cluster, graph: GraphDescription) -> dict[str, Any]:
    options = _without_unset(graph.options)
    table = {"network": graph.network, **options, "domain": _domain_table(cluster.domain)}
    fabric = cluster.fabric
    if graph.network == "links":
        links = cluster.links.with_columns(bandwidth=fabric.nominal).select(Edge._fields)
        if fabric.copper is not None:
            links = links.with_columns(copper=fabric.copper)
        table["links"] = links.filter(fabric.is_outside).to_dicts()
    return table


def _network_name(table: object) -> str:
    entries = table.items() if isinstance(table, dict) else ()
    network = next((value for key, value in entries if key.lower() == "network"), NETWORKS[0])
    return one_of("network", network, [*NETWORKS, *_GRAPH_BUILDERS])


def _builder_keys(builder: Callable[..., Cluster]) -> dict[str, bool]:
    """Maps the TOML key for each argument of a builder to whether that key is required."""
    return {
        "links" if name == "table" else name: parameter.default is parameter.empty
        for name, parameter in inspect.signature(builder).parameters.items()
    }


def _from_graph_builder(builder: Callable[..., Cluster], settings: dict[str, Any]) -> Cluster:
    arguments = _builder_keys(builder)
    if missing := [
        key for key, is_needed in arguments.items() if is_needed and key not in settings
    ]:
        raise InputError(
            f"{missing[0]} is missing, and network = {settings['network']!r} needs it."
        )
    options = {key: settings[key] for key in arguments if key in settings}
    if "domain" in options:
        options["domain"] = _read_domain(options["domain"])
    if "links" in options:
        rows = [
            with_known_keys("link", link, [*Edge._fields, "copper"])
            for link in as_list(options.pop("links"))
        ]
        options["table"] = pl.DataFrame(
            edge_from_row(row)._asdict()
            | {"copper": true_or_false("copper", row.get("copper", False))}
            | ({} if "latency" in row else {"latency": None})
            for row in rows
        )
    return builder(**options)


def _mixed_table(border: Border, partitions: tuple[Partition, ...]) -> dict[str, Any]:
    parts = [
        {key: getattr(partition, key) for key in ("name", *_BORDER_KEYS) if getattr(partition, key)}
        | _design_table(partition.design)
        for partition in partitions
        if partition.design
    ]
    return {"border_latency": border.latency, "tcp_bandwidth": border.tcp_bandwidth, "part": parts}


def _from_parts(settings: dict[str, Any]) -> Cluster:
    """Builds a mixed cluster. A part's border settings override those at the top of the file."""
    entries = as_list(settings.get("part", []))
    if len(entries) < 2:
        raise InputError("A cluster with a border needs two parts or more. Add [[part]] tables.")
    if extra := [key for key in (*_SHAPE_KEYS, "links") if key in settings]:
        raise InputError(f"{extra[0]} belongs to one part. Move it into a [[part]] table.")
    tables = [with_known_keys("part", entry, [*_KEYS, *_BORDER_KEYS]) for entry in entries]
    options = {key: settings.get(key) for key in ("name", "border_latency", "tcp_bandwidth")}
    for key in _BORDER_KEYS:
        defaults = for_each_part(key, settings.get(key), len(tables))
        options[key] = [
            table.pop(key, default) for table, default in zip(tables, defaults, strict=True)
        ]
    return mixed(map(cluster_from_table, tables), **options)


def _from_design(settings: dict[str, Any]) -> Cluster:
    if missing := [key for key in ("network", "domain", "gpus") if key not in settings]:
        raise InputError(
            f"{missing[0]} is missing. A cluster needs network, domain and gpus, as in "
            "network = 'rail-only', domain = 'dgx-h100', gpus = 1024; or links."
        )
    options = {key: settings[key] for key in ["name", *_DESIGN_KEYS] if key in settings}
    options["domain"] = _read_domain(settings["domain"])
    return build_clos(**options)


def _from_links(settings: dict[str, Any]) -> Cluster:
    if extra := [key for key in _SHAPE_KEYS if key in settings and key != "domain"]:
        raise InputError(
            f"links describe the whole network, so {extra[0]} cannot be given too. "
            "Remove one of the two."
        )
    edges = [
        edge_from_row(with_known_keys("link", link, Edge._fields))
        for link in as_list(settings["links"])
    ]
    name = string("name", settings.get("name", "graph"))
    domain = _read_domain(settings.get("domain", "dgx-h100"))
    graph = graph_cluster(name, edges, domain)
    table = settings.get("domain")
    if not (isinstance(table, dict) and "size" in table):
        return graph
    return as_servers(graph, domain.size, switch_reduces=domain.switch_reduces, any_clos=True)


def _from_survey(settings: dict[str, Any]) -> Cluster:
    if extra := [key for key in (*_SHAPE_KEYS, "links") if key in settings and key != "domain"]:
        raise InputError(
            f"survey describes the whole network, so {extra[0]} cannot be given too. "
            "Remove one of the two."
        )
    name = string("name", settings.get("name", "survey"))
    like = _read_domain(settings.get("domain", "dgx-h100"))
    return surveyed_cluster(name, survey_from_table(settings["survey"]), like)


def _with_fault(cluster: Cluster, speed: Any, parts: dict[str, Any]) -> Cluster:
    parts = {part: as_list(numbers) for part, numbers in parts.items()}
    if speed == 0:
        return cluster.fail(**parts)
    for part, numbers in parts.items():
        if not all(isinstance(number, int | str) for number in numbers):
            raise InputError(f"A fault's {part} must be a list of whole numbers.")
    speeds: dict[str, Any] = {
        part: dict.fromkeys(numbers, speed) for part, numbers in parts.items()
    }
    return cluster.degrade(**speeds)


def _read_domain(name_or_table: object) -> Domain:
    """Reads a catalogue name, or a table of fields whose `base` or `name` is a catalogue name."""
    if not isinstance(name_or_table, dict):
        return hardware.domain(one_of("domain", name_or_table, hardware.domain_names()))
    changes = {key.lower(): value for key, value in name_or_table.items()}
    base = changes.pop("base", None) or changes.pop("name", None)
    if base is None:
        raise InputError(
            "The domain has no base. Name the nearest catalogue entry: base = 'dgx-h100'."
        )
    return hardware.domain(base, **changes)


def _domain_table(domain: Domain) -> dict[str, Any]:
    """Lists every field of a domain, so that a saved file does not depend on the catalogue."""
    table = asdict(domain)
    gpu: dict[str, Any] = table.pop("gpu")
    base = domain.name if domain.name in hardware.domain_names() else hardware.domain_names()[0]
    return {"base": base, "gpu": gpu.pop("name")} | gpu | table
