"""Reads a cluster from a file in any supported format."""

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
from railsim.formats.clusters.host_lists import names_in_option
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
    """Reads a cluster from a file. The format is recognized from the file's content.

    These formats are read:

    - The output of `ibnetdiscover`, plain or grouped. A rail-only fabric has a subnet for each
      rail, so join the dumps of all its rails into one file.
    - Slurm's `topology.conf` in its tree and block forms, and the output of
      `scontrol show topology`. It lists no cables, so every host is assumed to have the NICs of
      `like`, and every switch as much bandwidth up as down.
    - The TOML that `Cluster.to_toml` writes, or that you write with a builder's arguments as keys.
    - A CSV edge list with the columns `src`, `dst`, `bandwidth` and optionally `latency`, and a
      row for each directed link. Nodes named `gpu0`, `gpu1` and so on are GPUs, and all other
      nodes are switches.
    - A SimAI topology, and the network YAML of ASTRA-sim.

    The figures in the last three formats are used as written, with no library's overheads.

    Args:
        path: The file. Four bare words name clusters that come with railsim, unless a file has
            that name: "meta" (Llama 3's network), "hpn" (a pod of Alibaba's HPN), "deepseek"
            (DeepSeek-V3's cluster) and "superpod" (a DGX SuperPOD of GB200 racks).
        like: The servers, as a catalogue name or a `Domain`. It supplies what the file does not
            say: the kind of GPU, and how many GPUs a host and a rack have. With a rack such as
            "gb200-nvl72", a block of `topology.conf` is one NVLink domain. Without blocks, a note
            says how the hosts were put into racks.
        name: The cluster's name. By default it is the name in a TOML file, or else the file's name.
        technology: How the network frames and routes its packets, as in `rail_only`: "infiniband",
            "roce" (RDMA over Ethernet) or "ultra_ethernet". It overrides what the file says. By
            default the output of `ibnetdiscover` is InfiniBand, and a TOML file decides for
            itself. The links of any other file are fluid, with no packets.
        queue_pairs: How many queue pairs each connection uses, as in `rail_only`. It overrides
            what the file says.
        hosts: The GPU hosts of an `ibnetdiscover` dump or a `topology.conf`, in the order of their
            GPUs' numbers. Give a list of names, or a Slurm host list such as "dgx[001-128]". By
            default they are found from the file, and sorted by name.
        nics: The compute NICs of each host in an `ibnetdiscover` dump, in the order of their GPUs,
            such as "mlx5_[0,3-6,9-11]". By default they are found from the file.

    Returns:
        The cluster, whose `notes` say what was assumed or left out. For a dump or a
        `topology.conf`, the switches keep their names, and the tables `hosts` and `nics` say which
        GPUs belong to which host and NIC. For a dump, `findings` lists what looks miswired.

    Raises:
        InputError: If the file is damaged or too large, or lacks something that is needed. The
            limits are 256 MiB a file, 2 million links in an edge list, 500,000 nodes in a dump, and
            262,144 GPUs in a dump or a `topology.conf`.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("topology.conf").write_text('''
        ... SwitchName=leaf0 Nodes=dgx[01-02]
        ... SwitchName=leaf1 Nodes=dgx[03-04]
        ... SwitchName=top Switches=leaf[0-1]
        ... ''')
        >>> cluster = rs.read_cluster("topology.conf", like="dgx-h100")
        >>> cluster.n_gpus, cluster.switches["name"].to_list()
        (32, ['leaf0', 'leaf1', 'top'])
        >>> cluster.hosts.filter(host="dgx03")["gpus"][0].to_list()
        [16, 17, 18, 19, 20, 21, 22, 23]
    """
    if name is not None:
        name = string("name", name)
    servers = ServerOptions(
        domain(like), names_in_option("hosts", hosts), names_in_option("nics", nics)
    )
    cluster = _read_any_format(as_path(path), name, servers)
    return cluster.with_technology(technology, queue_pairs=queue_pairs)


def _read_any_format(file: Path, name: str | None, servers: ServerOptions) -> Cluster:
    text = _file_or_shipped_text(file)
    suffix = file.suffix.lower()
    like = servers.like
    if suffix != ".toml" and is_ibnetdiscover(text):
        survey = read_ibnetdiscover(file, text, servers)
        return _cluster_from_survey(survey, file, name, like).with_technology("infiniband")
    if suffix != ".toml" and is_slurm_topology(text):
        return _cluster_from_survey(read_slurm_topology(file, text, servers), file, name, like)
    refuse_lookalikes(file, text)
    if servers.hosts or servers.nics:
        raise InputError(
            f"hosts and nics are for the output of ibnetdiscover and for topology.conf, and {file} "
            "is neither. Leave them out."
        )
    if suffix == ".toml" or _TOML_LINE.search(text):
        return read_cluster_toml(file, text, name)
    if suffix in (".yml", ".yaml") or is_astra_sim(text):
        return read_astra_sim(file, text, name or file.stem, like)
    if is_simai(text):
        return read_simai(file, text, name or file.name, like)
    return read_edge_list(file, text, name or file.stem, like)


def _cluster_from_survey(survey: Survey, file: Path, name: str | None, like: Domain) -> Cluster:
    with errors_located_at(file):
        return surveyed_cluster(name or file.stem, survey, like)


def _file_or_shipped_text(file: Path) -> str:
    """Reads a file. A bare word that names no file selects a cluster that ships with railsim."""
    if not str(file).isalpha() or os.path.lexists(file):
        return read_text(file)
    shipped = {
        match["cluster"]: content
        for name, content in bundled("data").items()
        if (match := re.fullmatch(r"cluster_(?P<cluster>\w+)\.toml", name))
    }
    with errors_located_at(f"There is no file {file}"):
        return shipped[one_of("cluster", str(file), shipped)].decode()
