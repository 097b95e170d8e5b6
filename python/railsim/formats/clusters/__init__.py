"""Reads a cluster from any of the formats that railsim knows."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from railsim._base.checks import one_of, string
from railsim._base.choices import TechnologyName
from railsim._base.errors import InputError
from railsim._base.files import FilePath, as_path, errors_located_at, read_text
from railsim._base.resources import bundled
from railsim.fabric import Cluster
from railsim.fabric.survey.assembly import surveyed_cluster
from railsim.fabric.survey.records import Survey
from railsim.formats.clusters.astra_sim import is_astra_sim, read_astra_sim
from railsim.formats.clusters.cluster_toml import read_cluster_toml
from railsim.formats.clusters.edge_lists import read_edge_list
from railsim.formats.clusters.host_lists import names_given
from railsim.formats.clusters.ibnetdiscover import is_ibnetdiscover
from railsim.formats.clusters.infiniband_survey import read_ibnetdiscover
from railsim.formats.clusters.lookalikes import refuse_lookalikes
from railsim.formats.clusters.servers import ServerOptions
from railsim.formats.clusters.simai import is_simai, read_simai
from railsim.formats.clusters.slurm_survey import read_slurm_topology
from railsim.formats.clusters.slurm_topology import is_slurm_topology
from railsim.hardware import Domain, domain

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
    hosts: str | Iterable[str] | None = None,
    nics: str | Iterable[str] | None = None,
) -> Cluster:
    """Reads a cluster from a file, whose format is told from its content.

    The formats are the output of `ibnetdiscover`, Slurm's `topology.conf`, railsim's own TOML, a
    CSV edge list, a SimAI topology and an ASTRA-sim network.

    Args:
        path: The file. `"meta"`, `"hpn"`, `"deepseek"` and `"superpod"` name the descriptions
            that come with railsim.
        like: The servers, where the file does not describe them.
        name: The cluster's name, if not the file's.
        technology: As in `rail_only`. A file's links are pure fluid unless the file or this option
            names one. The output of `ibnetdiscover` is InfiniBand. The option comes first.
        queue_pairs: As in `rail_only`. It too comes before what the file says.
        hosts: The GPU hosts of an `ibnetdiscover` dump or a `topology.conf`, in the order of their
            GPUs' numbers: names, or a Slurm host list such as `"dgx[001-128]"`. By default they
            are found from the file, and sorted by name.
        nics: The compute NICs of each host in a dump, in the order of their GPUs, such as
            `"mlx5_[0,3-6,9-11]"`. By default they are found from the file.

    Returns:
        The cluster. Its `notes` say what was assumed or left out. If the file is a dump, its
        `findings` list what looks miswired.

    Raises:
        InputError: The file is damaged, past a limit of size, or lacks something that is needed.

    Example:
        >>> rs.read_cluster("deepseek").n_gpus
        2048
    """
    label = None if name is None else string("name", name)
    servers = ServerOptions(domain(like), names_given("hosts", hosts), names_given("nics", nics))
    cluster = _read(as_path(path), label, servers)
    return cluster.with_technology(technology, queue_pairs=queue_pairs)


def _read(file: Path, label: str | None, servers: ServerOptions) -> Cluster:
    text, suffix, gpus = _text_of(file), file.suffix.lower(), servers.like
    if suffix != ".toml" and is_ibnetdiscover(text):
        survey = read_ibnetdiscover(file, text, servers)
        return _cluster_of(survey, file, label, gpus).with_technology("infiniband")
    if suffix != ".toml" and is_slurm_topology(text):
        return _cluster_of(read_slurm_topology(file, text, servers), file, label, gpus)
    refuse_lookalikes(file, text)
    if servers.hosts or servers.nics:
        raise InputError(
            f"hosts and nics are for the output of ibnetdiscover and for topology.conf, and {file} "
            "is neither. Leave them out."
        )
    if suffix == ".toml" or _TOML_LINE.search(text):
        return read_cluster_toml(file, text, label)
    if suffix in (".yml", ".yaml") or is_astra_sim(text):
        return read_astra_sim(file, text, label or file.stem, gpus)
    if is_simai(text):
        return read_simai(file, text, label or file.name, gpus)
    return read_edge_list(file, text, label or file.stem, gpus)


def _cluster_of(survey: Survey, file: Path, label: str | None, like: Domain) -> Cluster:
    with errors_located_at(file):
        return surveyed_cluster(label or file.stem, survey, like)


def _text_of(file: Path) -> str:
    """A bare word that names no file is a shipped cluster."""
    if not str(file).isalpha() or os.path.lexists(file):
        return read_text(file)
    shipped = {
        match[1]: content
        for name, content in bundled("data").items()
        if (match := re.fullmatch(r"cluster_(\w+)\.toml", name))
    }
    with errors_located_at(f"There is no file {file}"):
        return shipped[one_of("cluster", str(file), shipped)].decode()
