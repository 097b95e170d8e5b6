"""Calls vl-convert, whose JavaScript engine aborts the process if it lacks address space.

That engine reserves 64 GiB of address space, and uses little of it. Login nodes often set a lower
limit with `ulimit -v`.
"""

import json
import subprocess
import sys
from typing import Any

import vl_convert

from railsim._base.errors import RailsimError

_CHILD_SCRIPT = """
import json, resource, sys, vl_convert
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
name, options = json.load(sys.stdin)
json.dump(getattr(vl_convert, name)(**options), sys.stdout)
"""


class NoAddressSpaceError(RailsimError):
    """vl-convert cannot start under this process's limit on address space."""


def call_vl_convert(function: str, **options: Any) -> str:
    """Calls a function of vl-convert by name, and returns its text.

    If address space is limited, the call runs in a child process, so that an abort is survived.
    """
    if (limit := _address_space_limit()) is None:
        return str(getattr(vl_convert, function)(**options))
    child = subprocess.run(
        [sys.executable, "-P", "-c", _CHILD_SCRIPT],
        input=json.dumps([function, options]).encode(),
        capture_output=True,
    )
    if child.returncode:
        raise NoAddressSpaceError(
            f"vl-convert failed under a `ulimit -v` of {limit / 2**30:.3g} GiB. It reserves about "
            "64 GiB of address space, though it uses little. Raise the limit."
        )
    return str(json.loads(child.stdout))


def _address_space_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit
