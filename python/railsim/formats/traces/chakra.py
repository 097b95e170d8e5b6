"""The messages of Chakra's `et_def.proto`, as far as railsim uses them.

They are declared in a pool of their own, so that Chakra's package can be loaded beside them.
"""

import io
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, proto
from google.protobuf.message import DecodeError

from railsim._base.errors import InputError

METADATA, MEMORY_LOAD, MEMORY_STORE, COMP, COMM_SEND, COMM_RECV, COMM_COLL = range(1, 8)
COLLECTIVES = ["all_reduce", "reduce", "all_gather", "gather", "scatter", "broadcast"]
COLLECTIVES += ["all_to_all", "reduce_scatter", "reduce_scatter", "barrier"]
"""By `comm_type`."""
OWN_VERSION = 1
"""Of the attributes that railsim adds, whose names start with `railsim_`."""

# An attribute's value has one of these types, in fields 3, 5, 7 and so on.
_SCALARS = "double float int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 sfixed32 sfixed64"
_VALUES = [*_SCALARS.split(), "bool", "string", "bytes"]
# Attributes stay as bytes until they are needed, since most repeat and can be read once.
_MESSAGES = {
    "Attribute": [("name", 1, "string")]
    + [(f"{kind}_val", 3 + 2 * place, kind) for place, kind in enumerate(_VALUES)],
    "IOInfo": [("values", 1, "string")],
    "GlobalMetadata": [("version", 1, "string"), ("attr", 2, "repeated bytes")],
    "Node": [
        ("id", 1, "uint64"),
        ("name", 2, "string"),
        ("type", 3, "int32"),
        ("data_deps", 5, "repeated uint64"),
        ("duration_micros", 7, "uint64"),
        ("inputs", 8, "IOInfo"),
        ("attr", 10, "repeated bytes"),
    ],
}


def _classes() -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="et_def.proto", syntax="proto3")
    fields: Any = descriptor_pb2.FieldDescriptorProto
    for name, rows in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for label, number, spelled in rows:
            field, kind = message.field.add(name=label, number=number), spelled.split()[-1]
            field.label = fields.LABEL_REPEATED if kind != spelled else fields.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = fields.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(fields, f"TYPE_{kind.upper()}")
            if label.endswith("_val"):
                field.oneof_index = 0
    file.message_type[0].oneof_decl.add(name="value")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _MESSAGES]


Attribute, IOInfo, GlobalMetadata, Node = _classes()


def messages_in(content: bytes) -> Iterator[Any]:
    """The file's metadata, and then its nodes."""
    stream, kind = io.BytesIO(content), GlobalMetadata
    while (at := stream.tell()) < len(content):
        try:
            yield proto.parse_length_prefixed(kind, stream)
        except (DecodeError, ValueError, OverflowError, IndexError):
            raise InputError(
                f"the message at byte {at:,} of {len(content):,} is truncated, or this is no "
                "Chakra trace. Copy the file again."
            ) from None
        kind = Node


def attributes(message: Any) -> dict[str, Any]:
    return dict(map(_attribute, message.attr))


@lru_cache(maxsize=4096)
def _attribute(encoded: bytes) -> tuple[str, Any]:
    """A value that is absent is zero."""
    try:
        attribute = Attribute.FromString(encoded)
    except DecodeError:
        raise InputError("an attribute is damaged. Copy the file again.") from None
    field = attribute.WhichOneof("value")
    return attribute.name, getattr(attribute, field) if field else 0


def encoded(**values: bool | int | float | str) -> list[bytes]:
    """Attributes, each in the type that ASTRA-sim reads it as."""
    kinds = {bool: "bool", int: "int64", float: "double", str: "string"}
    narrow = ("comm_src", "comm_dst", "comm_tag")
    return [
        Attribute(
            name=name, **{f"{'int32' if name in narrow else kinds[type(value)]}_val": value}
        ).SerializeToString()
        for name, value in values.items()
    ]
