"""The overheads that a collective library, such as NCCL, adds to the data-sheet figures."""

from dataclasses import dataclass
from typing import NamedTuple

from railsim._base.checks import finite_number
from railsim._base.resources import data_table
from railsim._base.units import format_size

CONSTANTS_FILE = "nccl_constants.csv"
MOST_MEASURED_RANKS = 192
"""The number of ranks in the largest run that the constants were fitted to."""
SAME_LINKS = {"dgx-h200": "dgx-h100", "dgx-a100-40gb": "dgx-a100", "gb300-nvl72": "gb200-nvl72"}
"""Entries that share another entry's constants, because their domains have the same links."""
# These entries were measured only on large collectives, which show rates but not latencies.
# Each takes its latencies from the entry that it is mapped to.
_LATENCY_LENDERS = {"gb200-nvl72": "dgx-b200", "mi300x": "dgx-h100", "mi355x": "dgx-h100"}
# An entry with no measurements borrows all the constants of a similar entry, or of the default.
_LENDERS = {"dgx-b300": "dgx-b200", "mi325x": "mi300x"} | dict.fromkeys(
    ("a800", "hgx-a100-4", "a100-pcie", "a100-pcie-bridged", "l20-pcie"), "dgx-a100"
)
_DEFAULT_LENDER = "dgx-h100"
# Nothing at all is measured on these racks, so they also borrow the efficiency of GPU kernels.
_DATA_SHEET_ONLY = {"vr200-nvl72": "gb200-nvl72", "mi455x-helios": "mi355x"}
UNMEASURED_PREFIX = "No measurement backs"
"""The first words of every caveat that says that constants are borrowed."""


class ConstantRange(NamedTuple):
    """The values between which a fit may move a constant."""

    least: float
    most: float


_TIME = ConstantRange(1e-9, 1.0)
_SHARE = ConstantRange(1e-4, 1.0)
CONSTANT_RANGES = {
    "launch": _TIME,
    "launch_ll128": _TIME,
    "launch_ll": _TIME,
    "step_inside": _TIME,
    "step_across": _TIME,
    "efficiency_inside": _SHARE,
    "efficiency_across": _SHARE,
    "ll128_share": ConstantRange(1e-4, 120 / 128),
    "ll_share": ConstantRange(1e-4, 0.5),
    "switch_share": _SHARE,
    "chunk": ConstantRange(1.0, 1e9),
    "own_shard": ConstantRange(1e-4, 4.0),
    "message_inside": _TIME,
    "message_across": _TIME,
    "ll_share_across": ConstantRange(1e-4, 0.5),
    "tree_share": _SHARE,
    "ll128_share_tree": _SHARE,
}


@dataclass(frozen=True)
class Library:
    """The overheads of a domain's collective library, such as NCCL. It is `domain.library`.

    NCCL has three protocols. Simple is for large messages. LL128 and LL mix flags into the data, so
    they start sooner but carry less. Times are in seconds. The defaults of this class are only the
    round figures from which a fit starts. To change a constant, use
    `rs.domain("dgx-h100", library={"efficiency_across": 0.8})` or `rs.calibrate`.

    Attributes:
        launch: The fixed time of a call under Simple, to start the kernel and to fill and drain its
            pipeline.
        step_inside: The time that each successive hop inside a domain adds to the links' latency,
            under Simple.
        step_across: The time that each successive hop over the network adds, under Simple.
        efficiency_inside: The share of the data-sheet bandwidth that Simple reaches inside a
            domain.
        efficiency_across: The share of the data-sheet bandwidth that Simple reaches over the
            network.
        launch_ll128: The fixed time of a call under LL128.
        launch_ll: The fixed time of a call under LL.
        ll128_share: LL128's rate inside a domain, as a share of Simple's. One word in sixteen is a
            flag, and polling the flags takes time.
        ll_share: LL's rate inside a domain, as a share of Simple's. Half of what LL sends is flags.
        switch_share: The rate of a reduction in the domain's switch, as a share of Simple's.
        chunk: The bytes that a rank has in one stage of a tree or of an in-switch reduction, summed
            over all its channels.
        own_shard: The time that a rank takes to copy its own shard, divided by the time to send
            that shard.
        caveat: A note that says which sizes no measurement backs, or which constants `rs.calibrate`
            changed. It is empty for hardware that is measured at all sizes.
        message_inside: The time to start a direct send to one peer in the same domain.
        message_across: The time that a rank's proxy thread takes to post one message to the
            network.
        ll_share_across: LL's rate over the network, as a share of Simple's. It is low because a CPU
            must read every flag.
        tree_share: The share of its rate inside a domain that Simple keeps in a tree that spans
            several domains.
        ll128_share_tree: The share of its rate that LL128 keeps in a tree that spans several
            domains, where it has fewer channels.
    """

    launch: float = 40e-6
    step_inside: float = 0.3e-6
    step_across: float = 14e-6
    efficiency_inside: float = 0.8
    efficiency_across: float = 0.9
    launch_ll128: float = 14e-6
    launch_ll: float = 6.6e-6
    ll128_share: float = 0.8
    ll_share: float = 0.35
    switch_share: float = 0.8
    chunk: float = 4e6
    own_shard: float = 0.4
    caveat: str = ""
    message_inside: float = 0.3e-6
    message_across: float = 2e-6
    ll_share_across: float = 0.1
    tree_share: float = 1.0
    ll128_share_tree: float = 0.8

    def __post_init__(self) -> None:
        for name, allowed in CONSTANT_RANGES.items():
            # A user may set an overhead to zero, but a rate of zero would carry nothing.
            is_rate = "efficiency" in name or "share" in name
            least = allowed.least if is_rate else 0.0
            finite_number(name, getattr(self, name), least=least, most=allowed.most)


def library_of(domain_name: str) -> Library:
    """Returns the constants of a catalogue entry, which are fitted to it or borrowed."""
    rows = {row["domain"]: row for row in data_table(CONSTANTS_FILE).to_dicts()}
    family = SAME_LINKS.get(domain_name, domain_name)
    if family in rows:
        row = rows[family]
        is_partly_measured = family in _LATENCY_LENDERS
        caveat = small_sizes_caveat(domain_name) if is_partly_measured else ""
    else:
        lender = (_LENDERS | _DATA_SHEET_ONLY).get(domain_name, _DEFAULT_LENDER)
        row = rows[lender]
        caveat = _unmeasured_caveat(domain_name, lender)
    return Library(**{name: row[name] for name in CONSTANT_RANGES}, caveat=caveat)


def small_sizes_caveat(domain_name: str) -> str:
    """Writes the caveat of an entry that was measured only on large collectives."""
    family = SAME_LINKS.get(domain_name, domain_name)
    smallest = _smallest_measured_size(domain_name)
    sentences = [f"{UNMEASURED_PREFIX} {domain_name} for collectives below {smallest}."]
    if family != domain_name:
        sentences.append(
            f"It shares its constants with {family}, which has the same links and is measured "
            f"from {_smallest_measured_size(family)} up."
        )
    sentences.append(
        "The latencies, which set the time of a small collective, are borrowed from "
        f"{_LATENCY_LENDERS[family]}."
    )
    return " ".join(sentences)


def _unmeasured_caveat(domain_name: str, lender: str) -> str:
    caveat = (
        f"{UNMEASURED_PREFIX} {domain_name} for collectives of any size, so it borrows the "
        f"overheads of {lender}. Fit them to your own runs with rs.calibrate."
    )
    if domain_name in _DATA_SHEET_ONLY:
        caveat += (
            f" Its GPU kernels are assumed to reach the same share of the data-sheet peak as "
            f"the kernels of {lender} do."
        )
    return caveat


def _smallest_measured_size(domain_name: str) -> str:
    """Returns the smallest size in the published runs on an entry, as text such as "512 MiB"."""
    runs = data_table("nccl_runs.csv").filter(domain=domain_name).select("run")
    return format_size(min(data_table("nccl_times.csv").join(runs, on="run")["size_bytes"]))
