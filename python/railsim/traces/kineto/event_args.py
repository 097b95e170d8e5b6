"""Reads operations and sizes from the args of the profiler's events."""

import math
import re
from typing import Any

import msgspec

from railsim._base.checks import shown, whole_number
from railsim._base.columns import Floats, floats
from railsim._base.errors import InputError
from railsim.formats.traces.kineto import ProfilerEvent
from railsim.formats.traces.rank import RECV
from railsim.schedules.goals import SEND

EventArgs = dict[str, Any]
"""The args of a kernel and of the host's calls around its launch, in one dictionary."""

# Longer names come first, because they contain shorter names. A batch of sends and receives is not
# a single operation, so its names map to "".
_OP_BY_SPELLING = {
    "allreduce": "all_reduce",
    "reducescatter": "reduce_scatter",
    "allgather": "all_gather",
}
_OP_BY_SPELLING |= {
    "alltoall": "all_to_all",
    "barrier": "all_reduce",
    "sendrecv": "",
    "isendirecv": "",
}
_OP_BY_SPELLING |= {op: op for op in (SEND, RECV, "broadcast", "reduce", "gather", "scatter")}
# The widths are in bytes. `dtype` uses PyTorch's names for the types, and `Input type` uses C++'s.
_TYPES_BY_WIDTH = {
    1: "byte char signedchar unsignedchar bool int8 uint8 qint8 quint8 bits8",
    2: "half bfloat16 float16 short shortint int16 uint16 unsignedshort shortunsignedint bits16",
    4: "float float32 int int32 unsignedint uint32 qint32 complexhalf",
    8: "double float64 long longint longlong longlongint int64 uint64 unsignedlong "
    "longunsignedint complexfloat",
    16: "complexdouble",
}
_WIDTHS = {name: width for width, names in _TYPES_BY_WIDTH.items() for name in names.split()}
_MAX_ELEMENTS = 2**60
_ARGS_DECODER = msgspec.json.Decoder(EventArgs)


def args_of(event: ProfilerEvent) -> EventArgs:
    return event.arguments(_ARGS_DECODER)


def operation_in(name: object) -> str | None:
    """Returns the operation that the name of a call or a kernel mentions, if it mentions any."""
    bare_name = str(name).lower().replace("_", "")
    return (
        next((op for spelling, op in _OP_BY_SPELLING.items() if spelling in bare_name), None)
        or None
    )


def count_argument(args: EventArgs, key: str) -> int | None:
    """Reads a count, or None if it is missing. The profiler writes an unknown count as negative."""
    if (value := args.get(key)) is None:
        return None
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}", value):
        value = int(value)
    count = whole_number(key, value, least=-_MAX_ELEMENTS, most=_MAX_ELEMENTS)
    return count if count >= 0 else None


def size_in(args: EventArgs, op: str) -> float | None:
    """Returns the bytes that this rank contributes, or those of a receive or a whole scatter."""
    if "barrier" in f"{args.get('Collective name')} {args.get('call')}":
        return 1.0
    elements = count_argument(args, "In msg nelems")
    width = _element_bytes(args.get("dtype"))
    if elements is None or width is None:
        return float(sum(sizes)) if (sizes := tensor_bytes(args)) else None
    if op in ("scatter", RECV):
        # Older versions swap the two sizes of a scatter, and a receive may have only an output.
        elements = max(elements, count_argument(args, "Out msg nelems") or 0)
    return float(elements * width)


def tensor_bytes(args: EventArgs) -> list[int]:
    """Returns the bytes of each tensor among a call's inputs, if their shapes were recorded."""
    shapes = args.get("Input Dims")
    kinds = args.get("Input type")
    if not (isinstance(shapes, list) and isinstance(kinds, list)):
        return []
    widths = map(_element_bytes, kinds)
    return [
        _count_elements(shape) * width
        for shape, width in zip(shapes, widths, strict=False)
        if width
    ]


def matrix_shape(args: EventArgs, index: int) -> tuple[int, int] | None:
    """Returns the rows and the columns of a call's input at `index`, if that input is a matrix."""
    shapes = args.get("Input Dims")
    shape = shapes[index] if isinstance(shapes, list) and index < len(shapes) else None
    if not isinstance(shape, list) or len(shape) != 2:
        return None
    return _count_elements(shape[:1]), _count_elements(shape[1:])


def ranks_by_buffers(args: EventArgs, op: str) -> int | None:
    """Infers the ranks of an all-gather or a reduce-scatter from the ratio of its two buffers."""
    if op not in ("all_gather", "reduce_scatter"):
        return None
    buffers = [count_argument(args, key) for key in ("In msg nelems", "Out msg nelems")]
    if None in buffers and isinstance(shapes := args.get("buffers"), list):
        buffers = [*map(_count_elements, shapes[:2])]
    sizes = sorted(filter(None, buffers))
    return sizes[1] // sizes[0] if len(sizes) == 2 and sizes[0] < sizes[1] else None


def splits_in(args: EventArgs, size: float, ranks: int | None) -> Floats | None:
    """Returns the bytes that an all-to-all sends to each rank, if all its splits are listed.

    The splits count rows of unknown width, so they are scaled to add up to `size`.
    """
    listed = str(args.get("In split size", ""))
    rows = floats(re.findall(r"\d{1,18}", listed))
    if "..." in listed or len(rows) != ranks or not rows.any():
        return None
    return floats(rows * size / rows.sum())


def _count_elements(shape: object) -> int:
    """Counts the elements of a tensor of this shape, or of a list of tensors."""
    if not isinstance(shape, list):
        raise InputError(f"{shown('Input Dims', shape)} is not a shape.")
    if shape and isinstance(shape[0], list):
        return sum(map(_count_elements, shape))
    lengths = (
        whole_number("Input Dims", length, least=0, most=_MAX_ELEMENTS) for length in shape[:64]
    )
    count = math.prod(lengths)
    return whole_number("the product of Input Dims", count, least=0, most=_MAX_ELEMENTS)


def _element_bytes(kind: object) -> int | None:
    name = re.sub(r"c10::|torch\.|[ _<>]", "", str(kind).lower())
    return 1 if name.startswith(("float8", "float4")) else _WIDTHS.get(name)
