"""Recognizes files that look like a fabric's description but lack what railsim needs."""

import re
from pathlib import Path

from railsim._base.errors import InputError
from railsim._base.text import COLOUR_CODE

_CHARACTERS_SEARCHED = 20_000
_GIVE_A_DUMP = "Give the output of ibnetdiscover, run with no options."
_LOOKALIKES = {
    r"^[ \t]*+GPU0[ \t]++X([ \t]|$)": (
        "is one host's matrix of GPUs and NICs from nvidia-smi topo -m, and says nothing of the "
        "network between hosts. Give the output of ibnetdiscover or Slurm's topology.conf, and "
        "name the servers in like=."
    ),
    r"^(Switch|CA):? .*\n.*==\(": f"is the output of iblinkinfo. {_GIVE_A_DUMP}",
    r"^(SW|CA) ++\d++ ++\d++ 0x[0-9a-f]{16} ": f"is the output of ibnetdiscover -p. {_GIVE_A_DUMP}",
    r"^(Switch|Ca)[ \t]++: 0x[0-9a-f]{16} ports": f"lists nodes, but no cables. {_GIVE_A_DUMP}",
    r"^-[ \t]++topology:": "is Slurm's topology.yaml. Give the output of scontrol show topology.",
}


def refuse_lookalikes(path: Path, text: str) -> None:
    """Raises an error that says what such a file is, and which file to give instead."""
    head = re.sub(COLOUR_CODE, "", text[:_CHARACTERS_SEARCHED])
    for pattern, message in _LOOKALIKES.items():
        if re.search(pattern, head, re.IGNORECASE | re.MULTILINE):
            raise InputError(f"{path} {message}")
