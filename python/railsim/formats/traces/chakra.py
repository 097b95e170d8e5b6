"""The protobuf messages of Chakra's `et_def.proto`, with only the fields that railsim uses.

They are declared in a private descriptor pool, so that they do not clash with Chakra's Python
package if a program imports both.
"""

import io
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, proto
from google.protobuf.message import DecodeError

from railsim._base.errors import InputError

# The values of a node's `type`.
METADATA, MEMORY_LOAD, MEMORY_STORE, COMP, COMM_SEND, COMM_RECV, COMM_COLL = range(1, 8)
COLLECTIVES = ["all_reduce", "reduce", "all_gather", "gather", "scatter", "broadcast"]
COLLECTIVES += ["all_to_all", "reduce_scatter", "reduce_scatter", "barrier"]
"""The operation that each value of `comm_type` stands for."""
RAILSIM_VERSION = 1
"""The version of the attributes that railsim adds, whose names start with `railsim_`."""


class _ProtoField(NamedTuple):
    name: str
    number: int
    type: str
    is_repeated: bool = False


# An attribute's value has one of these types, in fields 3, 5, 7 and so on.
_SCALARS = "double float int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 sfixed32 sfixed64"
_VALUE_TYPES = [*_SCALARS.split(), "bool", "string", "bytes"]
# `attr` is declared as bytes. Most attributes repeat, so each distinct one is decoded only once.
_MESSAGES = {
    "Attribute": [
        _ProtoField("name", 1, "string"),
        *(
            _ProtoField(f"{kind}_val", 3 + 2 * index, kind)
            for index, kind in enumerate(_VALUE_TYPES)
        ),
    ],
    "IOInfo": [_ProtoField("values", 1, "string")],
    "GlobalMetadata": [
        _ProtoField("version", 1, "string"),
        _ProtoField("attr", 2, "bytes", is_repeated=True),
    ],
    "Node": [
        _ProtoField("id", 1, "uint64"),
        _ProtoField("name", 2, "string"),
        _ProtoField("type", 3, "int32"),
        _ProtoField("data_deps", 5, "uint64", is_repeated=True),
        _ProtoField("duration_micros", 7, "uint64"),
        _ProtoField("inputs", 8, "IOInfo"),
        _ProtoField("attr", 10, "bytes", is_repeated=True),
    ],
}


def _message_classes() -> list[Any]:
    """Builds a protobuf class for each entry of `_MESSAGES`."""
    file = descriptor_pb2.FileDescriptorProto(name="et_def.proto", syntax="proto3")
    codes: Any = descriptor_pb2.FieldDescriptorProto
    for name, declarations in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for declared in declarations:
            field = message.field.add(name=declared.name, number=declared.number)
            field.label = codes.LABEL_REPEATED if declared.is_repeated else codes.LABEL_OPTIONAL
            if declared.type in _MESSAGES:
                field.type = codes.TYPE_MESSAGE
                field.type_name = f".{declared.type}"
            else:
                field.type = getattr(codes, f"TYPE_{declared.type.upper()}")
            if declared.name.endswith("_val"):
                field.oneof_index = 0
        if name == "Attribute":
            message.oneof_decl.add(name="value")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES]


Attribute, IOInfo, GlobalMetadata, Node = _message_classes()


def messages_in(content: bytes) -> Iterator[Any]:
    """Yields a file's `GlobalMetadata`, and then each of its nodes."""
    stream = io.BytesIO(content)
    message_class = GlobalMetadata
    while (offset := stream.tell()) < len(content):
        try:
            yield proto.parse_length_prefixed(message_class, stream)
        except (DecodeError, ValueError, OverflowError, IndexError):
            raise InputError(
                f"the message at byte {offset:,} of {len(content):,} is truncated, or this is not "
                "a Chakra trace. Copy the file again."
            ) from None
        message_class = Node


def attributes(message: Any) -> dict[str, Any]:
    """Returns the attributes of a node or of the metadata, by name."""
    return dict(map(_decode_attribute, message.attr))


@lru_cache(maxsize=4096)
def _decode_attribute(encoded: bytes) -> tuple[str, Any]:
    """Returns an attribute's name and value. A missing value counts as zero."""
    try:
        attribute = Attribute.FromString(encoded)
    except DecodeError:
        raise InputError("an attribute is damaged. Copy the file again.") from None
    field = attribute.WhichOneof("value")
    return attribute.name, getattr(attribute, field) if field else 0


def encode_attributes(**values: bool | int | float | str) -> list[bytes]:
    """Serializes attributes, each with the protobuf type that ASTRA-sim expects for it."""
    return [
        Attribute(name=name, **{_value_field(name, value): value}).SerializeToString()
        for name, value in values.items()
    ]


def _value_field(name: str, value: bool | int | float | str) -> str:
    if name in ("comm_src", "comm_dst", "comm_tag"):
        return "int32_val"
    return {bool: "bool_val", int: "int64_val", float: "double_val", str: "string_val"}[type(value)]
