"""Reads from a log whether its run failed, and which causes it confirms or rules out."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from railsim._base.divisors import ceil_div
from railsim.calibration.measurements import MeasuredRun
from railsim.diagnosis import causes
from railsim.formats.nccl_tests import NcclTestRun
from railsim.formats.nccl_tests.statements import LogStatements, QuotedCount
from railsim.hardware import Domain

_CAUSE_IF_TURNED_OFF = {
    "rdma": causes.TCP,
    "gpudirect": causes.NO_GPUDIRECT,
    "nvlink": causes.PCIE,
    "nvlink between hosts": causes.SPLIT_DOMAIN,
}
_LIMITING_SETTING = re.compile(
    r"NCHANNELS|NRINGS|MAX_CTAS|BUFFSIZE|NTHREADS|SPLIT_DATA|PXN_DISABLE|SHM_DIS"
)


class RunFailure(NamedTuple):
    """Something that makes a run unhealthy, whatever its rate."""

    status: Literal["corrupt", "crashed", "unjoined"]
    verdict: str


@dataclass
class LogEvidence:
    """What a log says about the causes of a slow run."""

    confirmed: dict[str, str] = field(default_factory=dict)
    """For each cause that the log confirms, a quote of the line that does so."""
    ruled_out: dict[str, str] = field(default_factory=dict)
    """For each cause that the log rules out, a quote of the line that does so."""
    nics_per_host: int | None = None
    """How many NICs a host uses, if the log shows that it uses too few."""


def failure_of(entry: NcclTestRun) -> RunFailure | None:
    """Returns the failure that the log reports for a run, if there is any."""
    statements = entry.statements
    if statements.wrong_values:
        return RunFailure(
            "corrupt",
            f"Corrupt: the run gave wrong values ({statements.wrong_values}). "
            "Do not train on any of these GPUs until the faulty part is found.",
        )
    if same_rank := statements.duplicate_ranks():
        first, second = same_rank
        if first.host == second.host:
            where = f"in two processes on {first.host}"
        else:
            where = f"on two hosts, {first.host} and {second.host}"
        return RunFailure(
            "unjoined",
            f"Unjoined: rank {first.rank} is {where} ({first.quote}; {second.quote}). MPI never "
            "joined the processes, so each ran a separate test. Build nccl-tests with MPI=1, and "
            "launch it with the MPI that it was built with.",
        )
    warning = f" NCCL's last warning is {statements.warning}." if statements.warning else ""
    if statements.failure:
        return RunFailure("crashed", f"Crashed: the run failed ({statements.failure}).{warning}")
    if not entry.rows:
        return RunFailure(
            "crashed",
            f"Crashed or hung: the run began, but the log ends before the first result.{warning}",
        )
    return None


def evidence_in(statements: LogStatements, domain: Domain, run: MeasuredRun) -> LogEvidence:
    """Collects a log's evidence. What NCCL reports that it did overrides what the settings ask."""
    evidence = LogEvidence()
    for transport, quote in statements.turned_off().items():
        evidence.confirmed[_CAUSE_IF_TURNED_OFF[transport]] = quote
    _add_network_evidence(evidence, statements)
    if statements.shared_memory:
        evidence.confirmed[causes.PCIE] = statements.shared_memory
    if causes.PCIE in evidence.confirmed:
        evidence.confirmed[causes.SHARED_PCIE] = evidence.confirmed[causes.PCIE]
    # NCCL counts the hosts of one NVLink domain as a single node.
    if nodes := statements.nodes:
        if nodes.number > run.count_domains(domain):
            evidence.confirmed[causes.SPLIT_DOMAIN] = nodes.quote
        else:
            evidence.ruled_out[causes.SPLIT_DOMAIN] = nodes.quote
    _add_nic_evidence(evidence, statements, domain, run)
    for cause in evidence.ruled_out:
        evidence.confirmed.pop(cause, None)
    return evidence


def limiting_settings(statements: LogStatements) -> list[str]:
    """Quotes the settings that can lower a rate, but whose effect railsim does not simulate."""
    quotes = (
        setting.quote
        for name, setting in statements.settings.items()
        if _LIMITING_SETTING.search(name)
    )
    return list(dict.fromkeys(quotes))


def _add_network_evidence(evidence: LogEvidence, statements: LogStatements) -> None:
    """Adds what the log says about TCP and GPUDirect."""
    if socket_quote := statements.networks.get("socket"):
        evidence.confirmed[causes.TCP] = socket_quote
        # Sockets always go through host memory, so the lack of GPUDirect is not a further cause.
        evidence.confirmed.pop(causes.NO_GPUDIRECT, None)
        return
    for network, quote in statements.networks.items():
        evidence.confirmed.pop(causes.TCP, None)
        if network.startswith("ib"):
            evidence.ruled_out[causes.TCP] = quote
    # Some healthy hosts stage what they send in host memory, and use GPUDirect only to receive. So
    # a host lacks GPUDirect only if none of its channels uses it.
    never_direct = [
        quote
        for host, quote in statements.staged_hosts.items()
        if host not in statements.gpudirect_hosts
    ]
    if never_direct:
        evidence.confirmed[causes.NO_GPUDIRECT] = never_direct[0]
    elif statements.gpudirect_hosts:
        evidence.ruled_out[causes.NO_GPUDIRECT] = next(iter(statements.gpudirect_hosts.values()))
    elif statements.no_gpudirect:
        evidence.confirmed[causes.NO_GPUDIRECT] = statements.no_gpudirect


def _add_nic_evidence(
    evidence: LogEvidence, statements: LogStatements, domain: Domain, run: MeasuredRun
) -> None:
    """Adds what follows from the number of NICs that each host lists."""
    nic_counts = sorted(statements.nics.values()) or _nic_count_in_settings(statements)
    # Sockets use a single interface, so with TCP the number of NICs is not a further cause.
    if not nic_counts or causes.TCP in evidence.confirmed:
        return
    fewest = nic_counts[0]
    most = nic_counts[-1]
    n_hosts = run.count_hosts(domain)
    installed = domain.nics * domain.host_size // domain.size
    expected = min(installed, ceil_div(run.ranks, n_hosts))
    if fewest.number > 1:
        evidence.ruled_out[causes.ONE_NIC] = fewest.quote
    if fewest.number >= expected:
        every_host_lists_its_nics = len(statements.nics) >= n_hosts
        if every_host_lists_its_nics and fewest.number == most.number:
            evidence.ruled_out[causes.NIC_DOWN] = fewest.quote
    elif fewest.number > 1 and fewest.number == expected - 1:
        evidence.confirmed[causes.NIC_DOWN] = fewest.quote
    else:
        evidence.confirmed[causes.ONE_NIC if fewest.number == 1 else causes.FEW_NICS] = fewest.quote
        evidence.nics_per_host = fewest.number


def _nic_count_in_settings(statements: LogStatements) -> list[QuotedCount]:
    """Counts the NICs in NCCL_IB_HCA. The list is empty if that has prefixes or exclusions."""
    setting = statements.settings.get("NCCL_IB_HCA")
    if not setting:
        return []
    names = setting.value.lstrip("=").split(",")
    if all(re.fullmatch(r"\w+_\d+(:\d+)?", name) for name in names):
        return [QuotedCount(len(names), setting.quote)]
    return []
