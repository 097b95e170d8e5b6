"""Works out which algorithms and protocols NCCL may use under the settings that a log shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from railsim.formats.nccl_tests.statements import LogStatements, QuotedSetting

T = TypeVar("T")
# These tables give railsim's name for each value of NCCL_ALGO and of NCCL_PROTO.
_ALGORITHMS = {
    "ring": "ring",
    "tree": "tree",
    "pat": "pat",
    "nvls": "in_switch",
    "nvlstree": "in_switch",
    "collnet": "in_switch",
    "collnetdirect": "in_switch",
    "collnetchain": "in_switch",
}
_PROTOCOLS = {"simple": "simple", "ll128": "ll128", "ll": "ll"}
_UNSET = QuotedSetting("", "")


@dataclass(frozen=True)
class AllowedAlgorithms:
    """The algorithms and protocols that NCCL may choose from. An empty set allows them all."""

    algorithms: frozenset[str] = frozenset()
    protocols: frozenset[str] = frozenset()
    sharp: bool = False
    """Whether the network's switches reduce."""

    def select(self, options: Mapping[tuple[str, str], T]) -> dict[tuple[str, str], T]:
        """Keeps the allowed entries of a table whose keys are an algorithm and a protocol.

        A setting that would leave no entry is ignored.
        """
        with_allowed_algorithm = {
            (algorithm, protocol): option
            for (algorithm, protocol), option in options.items()
            if algorithm in self.algorithms
        } or dict(options)
        return {
            (algorithm, protocol): option
            for (algorithm, protocol), option in with_allowed_algorithm.items()
            if protocol in self.protocols
        } or with_allowed_algorithm


def allowed_algorithms(statements: LogStatements, op: str) -> tuple[AllowedAlgorithms, list[str]]:
    """Returns what NCCL may run for an operation, and quotes of the settings that restrict it."""
    nccl_algo = statements.settings.get("NCCL_ALGO", _UNSET)
    nccl_proto = statements.settings.get("NCCL_PROTO", _UNSET)
    nvls_enable = statements.settings.get("NCCL_NVLS_ENABLE", _UNSET)
    asks_for_collnet = "collnet" in nccl_algo.value.lower() and "^" not in nccl_algo.value
    sharp = bool(statements.collnet) or asks_for_collnet

    quotes = []
    algorithms = {_ALGORITHMS[name] for name in _parse_list(nccl_algo.value, op, _ALGORITHMS)}
    if algorithms:
        quotes.append(nccl_algo.quote)
    if nvls_enable.value == "0" and not sharp:
        algorithms = (algorithms or set(_ALGORITHMS.values())) - {"in_switch"}
        quotes.append(nvls_enable.quote)
    protocols = _parse_list(nccl_proto.value, op, _PROTOCOLS)
    if protocols:
        quotes.append(nccl_proto.quote)
    allowed = AllowedAlgorithms(frozenset(algorithms), frozenset(protocols), sharp)
    return allowed, list(dict.fromkeys(quotes))


def may_use_sharp(statements: LogStatements) -> bool:
    """Whether the run asked for SHARP. That does not prove that the network has SHARP."""
    return statements.settings.get("NCCL_COLLNET_ENABLE", _UNSET).value == "1"


def _parse_list(value: str, op: str, known: Mapping[str, str]) -> set[str]:
    """Returns the names that a value of NCCL_ALGO or NCCL_PROTO allows for an operation.

    Example:
        >>> _parse_list("ring;allreduce:tree", "all_reduce", _ALGORITHMS)
        {'tree'}
        >>> sorted(_parse_list("^LL", "all_reduce", _PROTOCOLS))
        ['ll128', 'simple']
    """
    allowed: set[str] = set()
    for clause in value.lower().split(";"):
        only_for_op, _, names = clause.rpartition(":")
        if only_for_op in ("", op.replace("_", "")):
            listed = {name.replace("_", "") for name in names.lstrip("^").split(",")}
            allowed = known.keys() - listed if names.startswith("^") else known.keys() & listed
    # Once NVLS is excluded, only CollNet could reduce in the switches, and it is off by default.
    if "^" in value and not allowed & {"nvls", "nvlstree"}:
        allowed = {name for name in allowed if known[name] != "in_switch"}
    return allowed
