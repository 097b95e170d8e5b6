"""Reads a cluster from any of the formats that railsim knows."""

import os
import re
from pathlib import Path

from railsim._base.checks import instance, one_of
from railsim._base.files import FilePath, as_path, located, read_text
from railsim._base.resources import bundled
from railsim.fabric import Cluster
from railsim.formats.clusters.astra_sim import is_astra_sim, read_astra_sim
from railsim.formats.clusters.cluster_toml import read_cluster_toml
from railsim.formats.clusters.edge_lists import read_edge_list
from railsim.formats.clusters.simai import is_simai, read_simai
from railsim.hardware import Domain, domain
from railsim.hardware.technology import TechnologyName

_TOML_LINE = re.compile(
    r"^[ \t]*+(\[++[\w.]++\]++[ \t]*+$|(version|network|domain|gpus)[ \t]*+=)", re.I | re.M
)


def read_cluster(
    path: FilePath,
    *,
    like: str | Domain = "dgx-h100",
    name: str | None = None,
    technology: TechnologyName | None = None,
    queue_pairs: int | None = None,
) -> Cluster:
    """Reads a TOML description, a CSV edge list, a SimAI topology or an ASTRA-sim network.

    `"meta"`, `"hpn"`, `"deepseek"` and `"superpod"` name the descriptions that come with railsim.
    An edge list says nothing of its GPUs, so a training step takes them from `like`.

    A file's links are pure fluid unless the file or `technology` names one. That option and
    `queue_pairs` are as in `rail_only`, and come before what the file says.
    """
    label = None if name is None else instance("name", name, str, "quotes")
    cluster = _read(as_path(path), label, domain(like))
    return cluster.with_technology(technology, queue_pairs=queue_pairs)


def _read(file: Path, label: str | None, gpus: Domain) -> Cluster:
    text, suffix = _text_of(file), file.suffix.lower()
    if suffix == ".toml" or _TOML_LINE.search(text):
        return read_cluster_toml(file, text, label)
    if suffix in (".yml", ".yaml") or is_astra_sim(text):
        return read_astra_sim(file, text, label or file.stem, gpus)
    if is_simai(text):
        return read_simai(file, text, label or file.name, gpus)
    return read_edge_list(file, text, label or file.stem, gpus)


def _text_of(file: Path) -> str:
    """A bare word that names no file is a shipped cluster."""
    if not str(file).isalpha() or os.path.lexists(file):
        return read_text(file)
    shipped = {
        match[1]: content
        for name, content in bundled("data").items()
        if (match := re.fullmatch(r"cluster_(\w+)\.toml", name))
    }
    with located(f"There is no file {file}"):
        return shipped[one_of("cluster", str(file), shipped)].decode()
