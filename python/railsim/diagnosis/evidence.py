"""What a log itself says went wrong, and which causes of a slow run it states or denies."""

import re
from typing import Literal, NamedTuple

from railsim.calibration.measurements import MeasuredRun
from railsim.diagnosis import causes
from railsim.formats.nccl_tests import Entry
from railsim.formats.nccl_tests.statements import Counted, Statements
from railsim.hardware import Domain

_WITHOUT = {
    "rdma": causes.TCP,
    "gpudirect": causes.NO_GPUDIRECT,
    "nvlink": causes.PCIE,
    "nvlink between hosts": causes.SPLIT,
}
_LIMITS = re.compile(r"NCHANNELS|NRINGS|MAX_CTAS|BUFFSIZE|NTHREADS|SPLIT_DATA|PXN_DISABLE|SHM_DIS")


class Failure(NamedTuple):
    status: Literal["corrupt", "crashed", "unjoined"]
    text: str


class Testimony(NamedTuple):
    """Each is a quote, by the name of a cause."""

    stated: dict[str, str]
    denied: dict[str, str]
    nics_a_host: int | None = None


def failure_of(entry: Entry) -> Failure | None:
    """What makes a run unhealthy, whatever its rate."""
    stated = entry.stated
    if stated.wrong_values:
        return Failure(
            "corrupt",
            f"Corrupt: the run gave wrong values ({stated.wrong_values}). "
            "Train on none of these GPUs until the faulty part is found.",
        )
    if twins := stated.twins():
        first, second = twins
        hosts = f"on two hosts, {first.host} and {second.host}"
        return Failure(
            "unjoined",
            f"Unjoined: rank {first.rank} is "
            f"{hosts if first.host != second.host else f'in two processes on {first.host}'} "
            f"({first.quote}; {second.quote}). MPI never joined them, so each ran apart. Build "
            "nccl-tests with MPI=1, and start it with that same MPI.",
        )
    warning = f" NCCL's last warning is {stated.warning}." if stated.warning else ""
    if stated.failure:
        return Failure("crashed", f"Crashed: the run failed ({stated.failure}).{warning}")
    if not entry.rows:
        return Failure(
            "crashed",
            f"Crashed or hung: the run began, and the log ends before its first row.{warning}",
        )
    return None


def testimony_of(stated: Statements, domain: Domain, run: MeasuredRun) -> Testimony:
    """What NCCL says that it did outranks what it was told to do."""
    found = Testimony({_WITHOUT[name]: quote for name, quote in stated.turned_off().items()}, {})
    _hear_the_network(stated, found)
    if stated.shared_memory:
        found.stated[causes.PCIE] = stated.shared_memory
    if causes.PCIE in found.stated:
        found.stated[causes.SHARED_PCIE] = found.stated[causes.PCIE]
    if stated.nodes:
        is_split = stated.nodes.number > run.count_domains(domain)
        (found.stated if is_split else found.denied)[causes.SPLIT] = stated.nodes.quote
    found = _with_the_nics(stated, domain, run, found)
    for cause in found.denied:
        found.stated.pop(cause, None)
    return found


def limits_in(stated: Statements) -> list[str]:
    """The quotes of settings that can lower a rate, by an amount that is not simulated."""
    limits = (one.quote for name, one in stated.settings.items() if _LIMITS.search(name))
    return [*dict.fromkeys(limits)]


def _hear_the_network(stated: Statements, found: Testimony) -> None:
    if sockets := stated.networks.get("socket"):
        # Sockets use one interface and host memory, so that needs no saying.
        found.stated[causes.TCP] = sockets
        found.stated.pop(causes.NO_GPUDIRECT, None)
        return
    for name, quote in stated.networks.items():
        found.stated.pop(causes.TCP, None)
        if name.startswith("ib"):
            found.denied[causes.TCP] = quote
    # Some healthy hosts stage what they send, and use GPUDirect only to receive.
    if staged := [quote for host, quote in stated.staged.items() if host not in stated.direct]:
        found.stated[causes.NO_GPUDIRECT] = staged[0]
    elif stated.direct:
        found.denied[causes.NO_GPUDIRECT] = next(iter(stated.direct.values()))
    elif stated.no_gpudirect:
        found.stated[causes.NO_GPUDIRECT] = stated.no_gpudirect


def _with_the_nics(
    stated: Statements, domain: Domain, run: MeasuredRun, found: Testimony
) -> Testimony:
    lists = sorted(stated.nics.values()) or _nics_asked_for(stated)
    if not lists or causes.TCP in found.stated:
        return found
    fewest, most, hosts = lists[0], lists[-1], run.count_hosts(domain)
    needed = min(domain.nics * domain.host_size // domain.size, -(-run.ranks // hosts))
    if fewest.number > 1:
        found.denied[causes.ONE_NIC] = fewest.quote
    if fewest.number >= needed:
        if len(stated.nics) >= hosts and fewest.number == most.number:
            found.denied[causes.NIC_DOWN] = fewest.quote
        return found
    if fewest.number == needed - 1 > 1:
        found.stated[causes.NIC_DOWN] = fewest.quote
        return found
    found.stated[causes.ONE_NIC if fewest.number == 1 else causes.FEW_NICS] = fewest.quote
    return found._replace(nics_a_host=fewest.number)


def _nics_asked_for(stated: Statements) -> list[Counted]:
    """NCCL_IB_HCA gives a count only if it lists whole names, and not prefixes or exceptions."""
    setting = stated.settings.get("NCCL_IB_HCA")
    names = setting.value.lstrip("=").split(",") if setting else []
    if setting and all(re.fullmatch(r"\w+_\d+(:\d+)?", name) for name in names):
        return [Counted(len(names), setting.quote)]
    return []
