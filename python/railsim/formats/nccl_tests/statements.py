"""What a log states beside its rows: devices, failures, settings and transports."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from railsim._base.text import printable

_LONGEST_QUOTE = 240
_DEVICE = re.compile(
    r"Rank (\d{1,9}) (?:Group (\d+) )?(?:Pid (\d+) )?on (\S+) device(?: \d+ \[[^\]]*\] ?([^#]*))?"
)
_RANKS = re.compile(r"\bnranks (\d{1,9})\b(?: nNodes (\d{1,9}))?", re.IGNORECASE)
_SETTING = re.compile(r"\b(NCCL_[A-Z\d_]+)(?:=| set by environment to )[\"']?([^\s\"']+)")
_EXPORT = re.compile(r"(?:^|export )NCCL_[A-Z\d_]+=\S+$")
_OUT_OF_BOUNDS = re.compile(r"Out of bounds values ?: ?[1-9]")
# The program's own errors say the most, and a launcher's the least.
_FAILURES = (
    re.compile(r"Test (?:\w+ failure|timeout)|Invalid number of GPUs"),
    re.compile(
        r"Segmentation fault|Bus error|core dumped|[Cc]aught signal|exited on signal"
        r"|error while loading shared|Test failure|DUE TO TIME LIMIT|oom[-_]kill|OOMKilled"
    ),
    re.compile(
        r"MPI_ABORT was invoked|exited with non-zero status|returned a non-zero exit code"
        r"|(?:ORTE|PRTE) has lost communication|CANCELLED AT"
        r"|srun: error: .*(?:Exited with exit code|Killed|Terminated|Aborted)"
    ),
)
_SPEAKER = re.compile(r"([\w.-]{1,255}):\d+:\d+ \[\d+\] NCCL INFO")
_NETWORK = re.compile(r"Using network (\S+)|via NET/([^/]+)/\d")
_TURNED_OFF_BY: dict[str, dict[str, tuple[str, ...]]] = {
    "rdma": {"NCCL_IB_DISABLE": ("1",), "NCCL_NET": ("socket",)},
    "gpudirect": {"NCCL_NET_GDR_LEVEL": ("0", "loc"), "NCCL_IB_CUDA_SUPPORT": ("0",)},
    "nvlink": {"NCCL_P2P_DISABLE": ("1",), "NCCL_P2P_LEVEL": ("0", "loc")},
    "nvlink between hosts": {"NCCL_MNNVL_ENABLE": ("0",)},
}
_NIC = re.compile(r"\[\d+\][\w+.-]+:\d+/\w+")


class Device(NamedTuple):
    rank: int
    group: str | None
    """Its communicator, where NCCL_TESTS_SPLIT makes several."""
    pid: str | None
    host: str
    gpu: str
    quote: str


class Stated(NamedTuple):
    value: str
    quote: str


class Counted(NamedTuple):
    number: int
    quote: str


@dataclass
class Statements:
    """Those of one start of a program. Each fact keeps a quote of the first line that gave it."""

    devices: list[Device] = field(default_factory=list)
    ranks: set[int] = field(default_factory=set)
    nodes: Counted | None = None
    """NCCL's count of them. Hosts that share an NVLink domain are one."""
    settings: dict[str, Stated] = field(default_factory=dict)
    exported: dict[str, Stated] = field(default_factory=dict)
    """The settings that also hold for later programs."""
    failures: dict[int, str] = field(default_factory=dict)
    warning: str = ""
    wrong_values: str = ""
    networks: dict[str, str] = field(default_factory=dict)
    """NCCL's names for them in lower case, such as ib and socket."""
    nics: dict[str, Counted] = field(default_factory=dict)
    """By host."""
    direct: dict[str, str] = field(default_factory=dict)
    """The hosts with a channel that uses GPUDirect."""
    staged: dict[str, str] = field(default_factory=dict)
    """The hosts with a channel that does not."""
    no_gpudirect: str = ""
    shared_memory: str = ""
    collnet: str = ""

    @property
    def failure(self) -> str:
        return self.failures[min(self.failures)] if self.failures else ""

    def turned_off(self) -> dict[str, str]:
        """For each transport that a setting turns off, the quote of that setting."""
        return {
            transport: setting.quote
            for transport, switches in _TURNED_OFF_BY.items()
            for name, off in switches.items()
            if (setting := self.settings.get(name)) and setting.value.lower() in off
        }

    def members(self) -> dict[int, Device]:
        """By rank, the devices of the first rank's communicator, whose times the table has."""
        group = min(self.devices, key=lambda one: one.rank).group if self.devices else None
        return {one.rank: one for one in self.devices if one.group == group}

    def twins(self) -> tuple[Device, Device] | None:
        """Two processes that have the same rank."""
        firsts: dict[tuple[int, str | None], Device] = {}
        for one in self.devices:
            first = firsts.setdefault((one.rank, one.group), one)
            if (first.host, first.pid) != (one.host, one.pid):
                return first, one
        return None

    def inherited(self) -> "Statements":
        """What still holds when the next program starts."""
        return Statements(settings=dict(self.exported), exported=dict(self.exported))

    def note(self, line: str, quote: str) -> None:
        """Takes in what a line says."""
        if "NCCL_" in line:
            self._note_settings(line, quote)
        if "Rank " in line:
            for rank, group, pid, host, gpu in _DEVICE.findall(line):
                names = printable(host), printable(gpu.strip())
                self.devices.append(Device(int(rank), group or None, pid or None, *names, quote))
        if "anks " in line and (stated := _RANKS.search(line)):
            self.ranks.add(int(stated[1]))
            if stated[2] and not self.nodes:
                self.nodes = Counted(int(stated[2]), quote)
        if "NCCL INFO" in line:
            self._note_transport(line, quote)
        # Most lines of a long log are NCCL's own, and so are spared the search for failures.
        if "NCCL INFO" not in line or "Test " in line:
            self._note_failure(line, quote)

    def _note_failure(self, line: str, quote: str) -> None:
        if _OUT_OF_BOUNDS.search(line):
            self.wrong_values = self.wrong_values or quote
        if "NCCL WARN" in line:
            self.warning = quote
        for place, pattern in enumerate(_FAILURES):
            if place not in self.failures and pattern.search(line):
                self.failures[place] = quote

    def _note_settings(self, line: str, quote: str) -> None:
        for name, value in _SETTING.findall(line):
            stated = Stated(value.rstrip(".;"), quote)
            if self.settings.get(name, Stated("", "")).value != stated.value:
                self.settings[name] = stated
            if _EXPORT.search(line):
                self.exported[name] = stated

    def _note_transport(self, line: str, quote: str) -> None:
        host = speaker[1] if (speaker := _SPEAKER.search(line)) else ""
        if network := _NETWORK.search(line):
            self.networks.setdefault((network[1] or network[2]).lower(), quote)
            if network[2]:
                (self.direct if "GDRDMA" in line else self.staged).setdefault(host, quote)
        if "NET/IB : Using" in line and (nics := _NIC.findall(line)):
            # NCCL joins the names of the ports that it uses as one.
            self.nics.setdefault(host, Counted(sum(1 + nic.count("+") for nic in nics), quote))
        if "GPU Direct RDMA Disabled for HCA" in line:
            self.no_gpudirect = self.no_gpudirect or quote
        if "via SHM" in line or "via direct shared memory" in line:
            self.shared_memory = self.shared_memory or quote
        if "via COLLNET" in line:
            self.collnet = self.collnet or quote


def quoted(line: str, number: int | None) -> str:
    """A line as a verdict shows it."""
    cut = line if len(line) <= _LONGEST_QUOTE else f"{line[:_LONGEST_QUOTE]}…"
    return f'{f"line {number}: " if number else ""}"{printable(cut)}"'
