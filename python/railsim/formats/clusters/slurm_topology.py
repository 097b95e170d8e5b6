"""Parses Slurm's topology.conf, as a tree or as blocks, and `scontrol show topology`'s output."""

import re
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.toml_files import with_known_keys
from railsim.formats.clusters.host_lists import expand_host_list, natural_order
from railsim.formats.clusters.slurm_conf import SlurmStatement, statements

MAX_NAMES_IN_A_FILE = 500_000
MAX_LEVELS = 8
_STATEMENT = re.compile(
    r"^[ \t]*+((switchname|blockname|blocksizes|ringname)[ \t]*+=|include[ \t]++\S++[ \t]*+(#|$))",
    re.IGNORECASE | re.MULTILINE,
)
_KEYS = [
    *("SwitchName", "Switches", "Nodes", "LinkSpeed", "BlockName", "BlockSizes", "RingName"),
    # Only scontrol prints these.
    *("Level", "BlockIndex", "BlockSize", "AggregatedBlock"),
]


class TopologyEntry(NamedTuple):
    """A switch or a block, with the hosts and the switches that are directly below it."""

    location: str
    hosts: list[str]
    switches: list[str]


@dataclass
class SlurmTopology:
    switches: dict[str, TopologyEntry] = field(default_factory=dict)
    """The switches by name. Each switch comes after the switches below it."""
    blocks: dict[str, TopologyEntry] = field(default_factory=dict)
    has_link_speeds: bool = False


def is_slurm_topology(text: str) -> bool:
    return bool(_STATEMENT.search(text))


def parse_slurm_topology(path: Path, text: str) -> SlurmTopology:
    topology = SlurmTopology()
    n_names = 0
    statement = None
    for statement in statements(path, text):
        with errors_located_at(statement.location):
            n_names += _add_statement(statement, topology)
            if n_names > MAX_NAMES_IN_A_FILE:
                raise InputError(
                    f"The file's lists expand to more than the limit of {MAX_NAMES_IN_A_FILE:,} "
                    "names. Check their ranges."
                )
    # Slurm allows an empty switch or block. On the last line, it more likely means truncation.
    if statement and [*map(str.lower, statement.values)] in (["switchname"], ["blockname"]):
        raise InputError(
            f"{statement.location}: The file ends on a name with nothing under it. If it was cut "
            "short, copy it again. Otherwise remove the line."
        )
    if not any(entry.hosts for entry in (*topology.switches.values(), *topology.blocks.values())):
        raise InputError(f"{path} lists no host. Add a line like SwitchName=s0 Nodes=node[01-18].")
    topology.switches = _sorted_from_the_leaves(topology.switches)
    _check_blocks_are_disjoint(topology.blocks)
    return topology


def _add_statement(statement: SlurmStatement, topology: SlurmTopology) -> int:
    """Adds a statement's switch or block, and returns how many names it lists."""
    values = with_known_keys("topology.conf", statement.values, _KEYS)
    if empty := [key for key, value in values.items() if not value]:
        raise InputError(f"{empty[0]} has no value. If the file was cut short, copy it again.")
    if "RingName" in values:
        raise InputError(
            "RingName is for Slurm's ring plugin, which describes no switches. Give a file of "
            "SwitchName or BlockName lines, or use rs.torus."
        )
    if "BlockSizes" in values and not re.fullmatch(r"[0-9]+(,[0-9]+)*", values["BlockSizes"]):
        raise InputError("BlockSizes is not a list of counts. Write it as BlockSizes=18,36.")
    key = next((key for key in ("SwitchName", "BlockName") if key in values), None)
    if key is None:
        if values.keys() & {"BlockSizes", "AggregatedBlock"}:
            return 0
        raise InputError("The line has no SwitchName or BlockName. Start it with one.")
    name = values[key]
    entries = topology.switches if key == "SwitchName" else topology.blocks
    if name in entries:
        raise InputError(f"{name} is already defined ({entries[name].location}). Rename one.")
    if "Switches" in values and "Level" in values:
        # scontrol also lists the hosts anywhere below a switch.
        values.pop("Nodes", None)
    if "Nodes" in values and "Switches" in values:
        raise InputError(f"{name} has both Nodes and Switches, which Slurm refuses. Keep one.")
    hosts = expand_host_list(values.get("Nodes", "").replace("(null)", ""))
    switches = expand_host_list(values.get("Switches", "").replace("(null)", ""))
    entries[name] = TopologyEntry(statement.location, hosts, switches)
    topology.has_link_speeds |= "LinkSpeed" in values and "Level" not in values
    return len(hosts) + len(switches)


def _sorted_from_the_leaves(switches: dict[str, TopologyEntry]) -> dict[str, TopologyEntry]:
    """Sorts the switches by level and then by name, and checks that they form a hierarchy."""
    for name, entry in switches.items():
        if unknown := [child for child in entry.switches if child not in switches]:
            raise InputError(
                f"{entry.location}: {name} has the switch {unknown[0]} below it, which no line "
                "defines. Add its line. If the file was cut short, copy it again."
            )
    children = {name: entry.switches for name, entry in switches.items()}
    try:
        order = [*TopologicalSorter(children).static_order()]
    except CycleError as error:
        _, cycle = error.args
        name = cycle[0]
        raise InputError(
            f"{switches[name].location}: {name} is below itself. Make a tree."
        ) from None
    levels: dict[str, int] = {}
    for name in order:
        levels[name] = 1 + max((levels[child] for child in switches[name].switches), default=0)
        if levels[name] > MAX_LEVELS:
            raise InputError(
                f"{switches[name].location}: {name} is above the limit of {MAX_LEVELS} levels."
            )
    order.sort(key=lambda name: (levels[name], natural_order(name)))
    return {name: switches[name] for name in order}


def _check_blocks_are_disjoint(blocks: dict[str, TopologyEntry]) -> None:
    block_of: dict[str, str] = {}
    for name, entry in blocks.items():
        for host in entry.hosts:
            if block_of.setdefault(host, name) != name:
                raise InputError(
                    f"{entry.location}: {host} is in both {block_of[host]} and {name}. Keep it in "
                    "one block."
                )
