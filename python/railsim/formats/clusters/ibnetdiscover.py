"""Parses the output of ibnetdiscover, as rdma-core's ibnetdiscover.c prints it.

A node's record is a header, followed by a line for each port that is up. Each cable appears in the
records of both its ends:

    Switch  65 "S-00a0"      # "MF0;leaf0:MQM9700/U1" enhanced port 0 lid 1 lmc 0
    [1]  "H-0100"[1](100)    # "node0 mlx5_0" lid 10 4xNDR

    Ca  1 "H-0100"           # "node0 mlx5_0"
    [1](100)  "S-00a0"[1]    # lid 10 lmc 0 "MF0;leaf0:MQM9700/U1" lid 1 4xNDR
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim._base.text import COLOUR_CODE

MAX_NODES = 500_000
_COPY_AGAIN = "If the file was cut short or edited, run ibnetdiscover again."
# The data rate of one lane in Gb/s, after its line code: 8b/10b up to QDR, and 64b/66b for FDR.
_LANE_RATES = {"SDR": 2, "DDR": 4, "QDR": 8, "FDR10": 10, "FDR": 14.0625 * 64 / 66}
_LANE_RATES |= {"EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200}
_BANDWIDTHS = {
    f"{lanes}x{speed}": lanes * gigabits * 1e9 / 8
    for lanes in (1, 2, 4, 8, 12)
    for speed, gigabits in _LANE_RATES.items()
}
_DUMP = re.compile(
    r'^[ \t]*+((switch|ca|rt)guid=0x|(switch|ca|rt)[ \t]++\d++[ \t]++"[shr]-|# topology file: gen)',
    re.IGNORECASE | re.MULTILINE,
)
_STARTS_A_HEADER = re.compile(r"(switch|ca|rt)\s++\d", re.IGNORECASE)
_HEADER = re.compile(
    r'(?P<kind>\w++)\s++(?P<ports>\d{1,4})\s++"(?P<id>[^"]++)"\s*+#\s*+"(?P<description>.*)"',
    re.IGNORECASE,
)
# A port's number may be followed by its GUID, and by `[ext 3]` if the port is on a chassis.
_PORT = re.compile(
    r'\[(?P<port>\d{1,4})\][^"]*+"(?P<peer>[^"]++)"\[(?P<peer_port>\d{1,4})\]'
    r'[^#]*+#[^"]*+"(?P<description>.*)"(?P<rest>[^"]*+)'
)
_RATE = re.compile(r"(?<!\S)(?P<lanes>\d{1,2})x(?P<speed>\w++)", re.IGNORECASE)
# These lines come before the header of a record.
_PREAMBLE = re.compile(r"(vendid|devid|sysimgguid|switchguid|caguid|rtguid)\b", re.IGNORECASE)


class DumpedPort(NamedTuple):
    """A port that is up, with the number of its line and the far end of its cable."""

    line: int
    peer: str
    peer_port: int
    peer_description: str
    rate: str

    @property
    def bandwidth(self) -> float:
        return _BANDWIDTHS[self.rate]


@dataclass
class DumpedNode:
    """A switch, an adapter or a router, with the number of the line of its header."""

    line: int
    kind: str
    """`switch`, `ca` for a channel adapter, or `rt` for a router."""
    port_count: int
    description: str
    ports: dict[int, DumpedPort] = field(default_factory=dict)


def is_ibnetdiscover(text: str) -> bool:
    return bool(_DUMP.search(text))


def parse_ibnetdiscover(path: Path, text: str) -> dict[str, DumpedNode]:
    """Returns the nodes by their ids, such as `s-00a0`, and checks both ends of every cable.

    Comments, chassis headings and warnings are skipped. A node may be listed twice, as happens when
    the dumps from several adapters are joined.
    """
    nodes: dict[str, DumpedNode] = {}
    node = None
    in_preamble = False
    number = 0
    lines = re.sub(COLOUR_CODE, "", text).rstrip().split("\n")
    try:
        for number, line in enumerate(map(str.strip, lines), start=1):
            if line[:1] == "[" and line[1:2] in "0123456789":
                _add_port(None if in_preamble else node, line, number)
            elif _STARTS_A_HEADER.match(line):
                node = _add_node(nodes, line, number)
                in_preamble = False
            elif _PREAMBLE.match(line):
                in_preamble = True
        if in_preamble or not nodes:
            raise InputError(f"The file ends in the middle of a node's record. {_COPY_AGAIN}")
    except InputError as error:
        raise InputError(f"{path}, line {number}: {error}") from None
    _check_cables(path, nodes, number)
    return nodes


def _add_node(nodes: dict[str, DumpedNode], line: str, number: int) -> DumpedNode:
    if not (header := _HEADER.match(line)):
        raise InputError(f"{line[:60]!r} is not the whole header of a node. {_COPY_AGAIN}")
    if len(nodes) == MAX_NODES:
        raise InputError(f"The file has more than the limit of {MAX_NODES:,} nodes.")
    kind, ports, name, description = header.groups()
    return nodes.setdefault(name.lower(), DumpedNode(number, kind.lower(), int(ports), description))


def _add_port(node: DumpedNode | None, line: str, number: int) -> None:
    if node is None:
        raise InputError(f"This port follows no Switch or Ca line. {_COPY_AGAIN}")
    if not (found := _PORT.fullmatch(line)):
        raise InputError(f"{line[:60]!r} is not the whole line of a port. {_COPY_AGAIN}")
    port_number, peer, peer_port, description, rest = found.groups()
    written = _RATE.search(rest)
    rate = f"{written['lanes']}x{written['speed'].upper()}" if written else ""
    if rate not in _BANDWIDTHS:
        raise InputError(
            f"{rest.strip()[:40]!r} has no known width and speed, such as 4xNDR. An ibnetdiscover "
            f"that is older than the link prints ???, so use a newer one. {_COPY_AGAIN}"
        )
    port = DumpedPort(number, peer.lower(), int(peer_port), description, rate)
    earlier = node.ports.setdefault(int(port_number), port)
    if (earlier.peer, earlier.peer_port) != (port.peer, port.peer_port):
        raise InputError(
            f"Port {port_number} leads elsewhere on line {earlier.line}. Keep one of the two."
        )


def _check_cables(path: Path, nodes: dict[str, DumpedNode], last_line: int) -> None:
    for name, node in nodes.items():
        if not node.ports and (node.kind != "switch" or len(nodes) == 1):
            raise InputError(
                f"{path}, line {node.line}: {node.description!r} has no port that is up. "
                f"{_COPY_AGAIN} It must run on a port that is Active in ibstat."
            )
        for number, port in node.ports.items():
            peer = nodes.get(port.peer)
            far_end = peer.ports.get(port.peer_port) if peer else None
            if far_end and (far_end.peer, far_end.peer_port) == (name, number):
                continue
            if far_end:
                problem = f"but that port leads elsewhere on line {far_end.line}"
            elif peer:
                problem = f"but the record on line {peer.line} lacks that port"
            else:
                problem = f"which has no record up to the end of the file, on line {last_line}"
            raise InputError(
                f"{path}, line {port.line}: Port {number} of {node.description!r} is dangling. It "
                f"leads to port {port.peer_port} of {port.peer_description!r} ({port.peer}), "
                f"{problem}. {_COPY_AGAIN}"
            )
