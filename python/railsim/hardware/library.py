"""What a vendor's collective library adds to the data-sheet figures."""

from dataclasses import dataclass

from railsim._base.checks import finite_number
from railsim._base.resources import data_table

CONSTANTS_FILE = "nccl_constants.csv"
MOST_MEASURED_RANKS = 192
"""The largest run that those constants were fitted to."""
SAME_LINKS = {"dgx-h200": "dgx-h100", "dgx-a100-40gb": "dgx-a100", "gb300-nvl72": "gb200-nvl72"}
# These have no runs of their own, and a nearer relative than the usual lender.
_LENDERS = {"dgx-b300": "dgx-b200", "mi325x": "mi300x"} | dict.fromkeys(
    ("a800", "hgx-a100-4", "a100-pcie", "a100-pcie-bridged", "l20-pcie"), "dgx-a100"
)
_LENDER = "dgx-h100"
# Nothing on these racks is measured, so their GPUs' kernels are the lender's too.
_DATA_SHEET_ONLY = {"vr200-nvl72": "gb200-nvl72", "mi455x-helios": "mi355x"}
UNBACKED = "No measurement backs"
"""How the caveat of borrowed constants begins."""

_TIME, _SHARE = (1e-9, 1.0), (1e-4, 1.0)
RANGES = {
    "launch": _TIME,
    "launch_ll128": _TIME,
    "launch_ll": _TIME,
    "step_inside": _TIME,
    "step_across": _TIME,
    "efficiency_inside": _SHARE,
    "efficiency_across": _SHARE,
    "ll128_share": (1e-4, 120 / 128),
    "ll_share": (1e-4, 0.5),
    "switch_share": _SHARE,
    "chunk": (1.0, 1e9),
    "own_shard": (1e-4, 4.0),
    "message_inside": _TIME,
    "message_across": _TIME,
    "ll_share_across": (1e-4, 0.5),
    "tree_share": _SHARE,
    "ll128_share_tree": _SHARE,
}


@dataclass(frozen=True)
class Library:
    """Times are in seconds. The first five describe Simple, NCCL's protocol for large messages.

    The defaults are round figures from which the fits start.
    """

    launch: float = 40e-6
    """Once a call: starting the kernel, and filling and draining its pipeline."""
    step_inside: float = 0.3e-6
    """For each hop in a row inside a domain, on top of the links' latency."""
    step_across: float = 14e-6
    efficiency_inside: float = 0.8
    """The share of a link's data-sheet bandwidth that carries payload."""
    efficiency_across: float = 0.9
    launch_ll128: float = 14e-6
    launch_ll: float = 6.6e-6
    ll128_share: float = 0.8
    """Of Simple's rate inside a domain. One word in sixteen is a flag, and polling takes time."""
    ll_share: float = 0.35
    """Of Simple's rate inside a domain. Half of what LL sends is flags."""
    switch_share: float = 0.8
    """Of Simple's rate inside a domain, when its switch reduces."""
    chunk: float = 4e6
    """The bytes that a rank has in one stage of a tree or of a switch, over all its channels."""
    own_shard: float = 0.4
    """The time that a rank takes to copy its own shard, over the time to send it."""
    caveat: str = ""
    """What no measurement backs, or what `calibrate` moved."""
    message_inside: float = 0.3e-6
    """For each peer in its domain that a rank sends to directly."""
    message_across: float = 2e-6
    """For each message that a rank's proxy thread posts to the network."""
    ll_share_across: float = 0.1
    """LL's share of Simple's rate over the network, where a CPU must read every flag."""
    tree_share: float = 1.0
    """What Simple keeps of its rate inside a domain when a tree takes its sums on to others."""
    ll128_share_tree: float = 0.8
    """What LL128 keeps of its rate in a tree across domains, which has fewer channels."""

    def __post_init__(self) -> None:
        for name, limits in RANGES.items():
            least = limits[0] if "efficiency" in name or "share" in name else 0.0
            finite_number(name, getattr(self, name), least=least, most=limits[1])


def library_of(domain_name: str) -> Library:
    """The fitted constants of a catalogue entry, or borrowed ones that say so."""
    rows = {row["domain"]: row for row in data_table(CONSTANTS_FILE).to_dicts()}
    own = rows.get(SAME_LINKS.get(domain_name, domain_name))
    lender = (_LENDERS | _DATA_SHEET_ONLY).get(domain_name, _LENDER)
    unbacked = (
        f"{UNBACKED} {domain_name}: its collectives borrow the overheads of {lender}. "
        "Fit them to your own runs with rs.calibrate."
    )
    if domain_name in _DATA_SHEET_ONLY:
        unbacked += (
            f" Its kernels are assumed to reach the same shares of the data sheet as on {lender}."
        )
    caveat = (own["caveat"] or "") if own else unbacked
    return Library(**{name: (own or rows[lender])[name] for name in RANGES}, caveat=caveat)
