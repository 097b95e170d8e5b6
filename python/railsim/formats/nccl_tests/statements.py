"""Collects what a log states apart from its rows: devices, failures, settings and transports."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from railsim._base.text import printable

_LONGEST_QUOTE = 240
_DEVICE = re.compile(
    r"Rank (\d{1,9}) (?:Group (\d+) )?(?:Pid (\d+) )?on (\S+) device(?: \d+ \[[^\]]*\] ?([^#]*))?"
)
_RANKS = re.compile(r"\bnranks (?P<ranks>\d{1,9})\b(?: nNodes (?P<nodes>\d{1,9}))?", re.IGNORECASE)
_SETTING = re.compile(r"\b(NCCL_[A-Z\d_]+)(?:=| set by environment to )[\"']?([^\s\"']+)")
_EXPORT = re.compile(r"(?:^|export )NCCL_[A-Z\d_]+=\S+$")
_OUT_OF_BOUNDS = re.compile(r"Out of bounds values ?: ?[1-9]")
# The most informative failures come first: the test's errors, then crashes, then a launcher's.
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
_LOGGING_HOST = re.compile(r"(?P<host>[\w.-]{1,255}):\d+:\d+ \[\d+\] NCCL INFO")
_NETWORK = re.compile(r"Using network (?P<chosen>\S+)|via NET/(?P<of_channel>[^/]+)/\d")
# For each transport, the settings and their values that turn it off.
_TURNED_OFF_BY: dict[str, dict[str, tuple[str, ...]]] = {
    "rdma": {"NCCL_IB_DISABLE": ("1",), "NCCL_NET": ("socket",)},
    "gpudirect": {"NCCL_NET_GDR_LEVEL": ("0", "loc"), "NCCL_IB_CUDA_SUPPORT": ("0",)},
    "nvlink": {"NCCL_P2P_DISABLE": ("1",), "NCCL_P2P_LEVEL": ("0", "loc")},
    "nvlink between hosts": {"NCCL_MNNVL_ENABLE": ("0",)},
}
_NIC = re.compile(r"\[\d+\][\w+.-]+:\d+/\w+")


class LoggedDevice(NamedTuple):
    """A rank in a log's list of devices, with a quote of its line."""

    rank: int
    group: str | None
    """The rank's communicator, if NCCL_TESTS_SPLIT makes several."""
    pid: str | None
    host: str
    gpu: str
    quote: str


class QuotedSetting(NamedTuple):
    """The value of a setting, with a quote of the line that states it."""

    value: str
    quote: str


class QuotedCount(NamedTuple):
    """A count, with a quote of the line that it comes from."""

    number: int
    quote: str


@dataclass
class LogStatements:
    """What a log states about one launch of a program.

    A fact is stored as a quote of the line that gave it, usually the first such line. An empty
    string means that no line did.
    """

    devices: list[LoggedDevice] = field(default_factory=list)
    ranks: set[int] = field(default_factory=set)
    nodes: QuotedCount | None = None
    """NCCL's count of nodes, in which the hosts of one NVLink domain count as one node."""
    settings: dict[str, QuotedSetting] = field(default_factory=dict)
    exported: dict[str, QuotedSetting] = field(default_factory=dict)
    """The settings that also hold for later programs."""
    failures: dict[int, str] = field(default_factory=dict)
    """The first failure of each kind, by the index of its pattern in `_FAILURES`."""
    warning: str = ""
    """NCCL's last warning."""
    wrong_values: str = ""
    networks: dict[str, str] = field(default_factory=dict)
    """The networks that NCCL used, by their names in lower case, such as "ib" and "socket"."""
    nics: dict[str, QuotedCount] = field(default_factory=dict)
    """How many NICs NCCL used on each host."""
    gpudirect_hosts: dict[str, str] = field(default_factory=dict)
    """The hosts with a channel that uses GPUDirect."""
    staged_hosts: dict[str, str] = field(default_factory=dict)
    """The hosts with a channel that goes through host memory instead."""
    no_gpudirect: str = ""
    shared_memory: str = ""
    collnet: str = ""

    @property
    def failure(self) -> str:
        """The quote of the most informative failure, or an empty string if there was none."""
        return self.failures[min(self.failures)] if self.failures else ""

    def turned_off(self) -> dict[str, str]:
        """Maps each transport that a setting turns off to the quote of that setting."""
        return {
            transport: setting.quote
            for transport, off_values_by_name in _TURNED_OFF_BY.items()
            for name, off_values in off_values_by_name.items()
            if (setting := self.settings.get(name)) and setting.value.lower() in off_values
        }

    def members(self) -> dict[int, LoggedDevice]:
        """Returns the devices by rank for the first rank's communicator, which the table times."""
        group = min(self.devices, key=lambda device: device.rank).group if self.devices else None
        return {device.rank: device for device in self.devices if device.group == group}

    def duplicate_ranks(self) -> tuple[LoggedDevice, LoggedDevice] | None:
        """Returns two processes that claim the same rank, if there are any."""
        first_of_rank: dict[tuple[int, str | None], LoggedDevice] = {}
        for device in self.devices:
            first = first_of_rank.setdefault((device.rank, device.group), device)
            if (first.host, first.pid) != (device.host, device.pid):
                return first, device
        return None

    def inherited(self) -> "LogStatements":
        """Returns the statements that still hold when the next program starts."""
        return LogStatements(settings=dict(self.exported), exported=dict(self.exported))

    def read_line(self, line: str, quote: str) -> None:
        """Records whatever a line states. `quote` is that line as the user should see it."""
        if "NCCL_" in line:
            self._note_settings(line, quote)
        if "Rank " in line:
            for rank, group, pid, host, gpu in _DEVICE.findall(line):
                names = printable(host), printable(gpu.strip())
                self.devices.append(
                    LoggedDevice(int(rank), group or None, pid or None, *names, quote)
                )
        # This quick test matches both "nranks" and "nRanks".
        if "anks " in line and (counts := _RANKS.search(line)):
            self.ranks.add(int(counts["ranks"]))
            if counts["nodes"] and not self.nodes:
                self.nodes = QuotedCount(int(counts["nodes"]), quote)
        if "NCCL INFO" in line:
            self._note_transport(line, quote)
        # Most lines of a long log are NCCL INFO, so not searching them for failures saves time.
        if "NCCL INFO" not in line or "Test " in line:
            self._note_failure(line, quote)

    def _note_failure(self, line: str, quote: str) -> None:
        if _OUT_OF_BOUNDS.search(line):
            self.wrong_values = self.wrong_values or quote
        if "NCCL WARN" in line:
            self.warning = quote
        for kind, pattern in enumerate(_FAILURES):
            if kind not in self.failures and pattern.search(line):
                self.failures[kind] = quote

    def _note_settings(self, line: str, quote: str) -> None:
        for name, value in _SETTING.findall(line):
            stated = QuotedSetting(value.rstrip(".;"), quote)
            if self.settings.get(name, QuotedSetting("", "")).value != stated.value:
                self.settings[name] = stated
            if _EXPORT.search(line):
                self.exported[name] = stated

    def _note_transport(self, line: str, quote: str) -> None:
        host = prefix["host"] if (prefix := _LOGGING_HOST.search(line)) else ""
        if network := _NETWORK.search(line):
            self.networks.setdefault((network["chosen"] or network["of_channel"]).lower(), quote)
            if network["of_channel"]:
                hosts = self.gpudirect_hosts if "GDRDMA" in line else self.staged_hosts
                hosts.setdefault(host, quote)
        if "NET/IB : Using" in line and (nics := _NIC.findall(line)):
            # When NCCL merges several ports into one device, it joins their names with "+".
            self.nics.setdefault(host, QuotedCount(sum(1 + nic.count("+") for nic in nics), quote))
        if "GPU Direct RDMA Disabled for HCA" in line:
            self.no_gpudirect = self.no_gpudirect or quote
        if "via SHM" in line or "via direct shared memory" in line:
            self.shared_memory = self.shared_memory or quote
        if "via COLLNET" in line:
            self.collnet = self.collnet or quote


def quote_line(line: str, number: int | None) -> str:
    """Quotes a line for a message to the user, after its line number if it has one."""
    shortened = line if len(line) <= _LONGEST_QUOTE else f"{line[:_LONGEST_QUOTE]}…"
    prefix = f"line {number}: " if number else ""
    return f'{prefix}"{printable(shortened)}"'
