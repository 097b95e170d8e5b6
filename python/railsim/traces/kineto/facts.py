"""Reads operations and sizes from the args of the profiler's events."""

import math
import re
from typing import Any

import msgspec

from railsim._base.checks import shown, whole_number
from railsim._base.columns import Floats, floats
from railsim._base.errors import InputError
from railsim.formats.traces.kineto import Event
from railsim.formats.traces.rank import RECV
from railsim.schedules.goals import SEND

Facts = dict[str, Any]
"""The args of a kernel and of the host's calls around its launch, in one dictionary."""

# Longer names come first, as they hold the shorter ones. A batch of sends is no one operation.
_OPS = {"allreduce": "all_reduce", "reducescatter": "reduce_scatter", "allgather": "all_gather"}
_OPS |= {"alltoall": "all_to_all", "barrier": "all_reduce", "sendrecv": "", "isendirecv": ""}
_OPS |= {op: op for op in (SEND, RECV, "broadcast", "reduce", "gather", "scatter")}
# `dtype` has PyTorch's names for the types, and `Input type` has those of C++.
_TYPES = {
    1: "byte char signedchar unsignedchar bool int8 uint8 qint8 quint8 bits8",
    2: "half bfloat16 float16 short shortint int16 uint16 unsignedshort shortunsignedint bits16",
    4: "float float32 int int32 unsignedint uint32 qint32 complexhalf",
    8: "double float64 long longint longlong longlongint int64 uint64 unsignedlong "
    "longunsignedint complexfloat",
    16: "complexdouble",
}
_WIDTHS = {name: width for width, names in _TYPES.items() for name in names.split()}
_MAX_NUMBERS = 2**60
_ARGUMENTS = msgspec.json.Decoder(Facts)


def facts_of(event: Event) -> Facts:
    return event.arguments(_ARGUMENTS)


def operation_in(name: object) -> str | None:
    plain = str(name).lower().replace("_", "")
    return next((op for spelled, op in _OPS.items() if spelled in plain), None) or None


def count_in(facts: Facts, key: str) -> int | None:
    """The profiler writes a negative number where it knows none."""
    if (given := facts.get(key)) is None:
        return None
    if isinstance(given, str) and re.fullmatch(r"-?[0-9]{1,18}", given):
        given = int(given)
    count = whole_number(key, given, least=-_MAX_NUMBERS, most=_MAX_NUMBERS)
    return count if count >= 0 else None


def size_in(facts: Facts, op: str) -> float | None:
    """The bytes that this rank puts in, or those of a receive or of a whole scatter."""
    if "barrier" in f"{facts.get('Collective name')} {facts.get('call')}":
        return 1.0
    numbers, width = count_in(facts, "In msg nelems"), _width(facts.get("dtype"))
    if numbers is None or width is None:
        return float(sum(sizes)) if (sizes := tensor_bytes(facts)) else None
    if op in ("scatter", RECV):
        # Older versions swap the two sizes of a scatter, and a receive may have only an output.
        numbers = max(numbers, count_in(facts, "Out msg nelems") or 0)
    return float(numbers * width)


def tensor_bytes(facts: Facts) -> list[int]:
    """Of each tensor among the inputs of a call, if their shapes were recorded."""
    shapes, kinds = facts.get("Input Dims"), facts.get("Input type")
    if not (isinstance(shapes, list) and isinstance(kinds, list)):
        return []
    widths = map(_width, kinds)
    return [_numbers(shape) * width for shape, width in zip(shapes, widths, strict=False) if width]


def matrix_shape(facts: Facts, place: int) -> tuple[int, int] | None:
    """The rows and the columns of one input of a call, if that is a matrix."""
    shapes = facts.get("Input Dims")
    shape = shapes[place] if isinstance(shapes, list) and place < len(shapes) else None
    if not isinstance(shape, list) or len(shape) != 2:
        return None
    return _numbers(shape[:1]), _numbers(shape[1:])


def ranks_by_buffers(facts: Facts, op: str) -> int | None:
    """The ranks of a gather or a scatter, from how much larger one of its two buffers is."""
    if op not in ("all_gather", "reduce_scatter"):
        return None
    buffers = [count_in(facts, key) for key in ("In msg nelems", "Out msg nelems")]
    if None in buffers and isinstance(shapes := facts.get("buffers"), list):
        buffers = [*map(_numbers, shapes[:2])]
    sizes = sorted(filter(None, buffers))
    return sizes[1] // sizes[0] if len(sizes) == 2 and sizes[0] < sizes[1] else None


def splits_in(facts: Facts, size: float, ranks: int | None) -> Floats | None:
    """The bytes of an all-to-all for each rank. The splits count rows, of any width."""
    listed = str(facts.get("In split size", ""))
    rows = floats(re.findall(r"\d{1,18}", listed))
    if "..." in listed or len(rows) != ranks or not rows.any():
        return None
    return floats(rows * size / rows.sum())


def _numbers(shape: object) -> int:
    """In a tensor of this shape, or in a list of tensors."""
    if not isinstance(shape, list):
        raise InputError(f"{shown('Input Dims', shape)} is not a shape.")
    if shape and isinstance(shape[0], list):
        return sum(map(_numbers, shape))
    count = math.prod(whole_number("Input Dims", n, least=0, most=_MAX_NUMBERS) for n in shape[:64])
    return whole_number("the product of Input Dims", count, least=0, most=_MAX_NUMBERS)


def _width(kind: object) -> int | None:
    name = re.sub(r"c10::|torch\.|[ _<>]", "", str(kind).lower())
    return 1 if name.startswith(("float8", "float4")) else _WIDTHS.get(name)
