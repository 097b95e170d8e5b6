"""Parses and writes the XML of an MSCCL program."""

import re
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import ParseError, fromstring

from railsim._base.checks import one_of, shown
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.text import printable
from railsim.formats.msccl.program import (
    ACTIONS,
    COLLECTIVES,
    NO_PEER,
    NOP,
    PROTOCOLS,
    BlockStep,
    BufferOffset,
    GpuProgram,
    MscclProgram,
    MscclStep,
    ThreadBlock,
)
from railsim.formats.msccl.runtimes import RuntimeLimits

MAX_GPUS = 8192
MAX_TOTAL_CHUNKS = 20_000_000
"""The limit on the chunks in all GPUs' buffers, and on the chunks that all steps touch."""
_BUFFERS = ("i", "o", "s")
_MAX_BYTES = 2**63 - 1
# Only microsoft/msccl loads a program with no maxBytes, and this is its default.
_DEFAULT_MAX_BYTES = 2**27
# The runtimes' parsers copy an attribute's value into a buffer of this size without a check.
_MAX_NAME_BYTES = 255


def parse_program(text: str) -> MscclProgram:
    try:
        algo = fromstring(re.sub(r"^\s*<\?xml[^>]*\?>", "", text), forbid_dtd=True)
    except DefusedXmlException:
        raise InputError(
            "An MSCCL program declares no document type and no entities. Remove them."
        ) from None
    except ParseError as error:
        raise InputError(f"This is not well-formed XML: {error}.") from None
    for element in algo.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
        element.attrib = {key.lower(): value.strip() for key, value in element.attrib.items()}
    if algo.tag != "algo":
        raise InputError(f"The top element is <{algo.tag}>, and an MSCCL program's is <algo>.")
    gpu_elements = algo.findall("gpu")
    n_gpus = _int_attribute(algo, "ngpus", 2, MAX_GPUS, default=len(gpu_elements))
    op = COLLECTIVES[one_of("coll", algo.get("coll"), COLLECTIVES)]
    chunks = _int_attribute(algo, "nchunksperloop", 1, MAX_TOTAL_CHUNKS // n_gpus)
    if chunks % n_gpus and op in ("all_gather", "reduce_scatter", "all_to_all"):
        raise InputError(
            f"nchunksperloop={chunks} does not divide among the {n_gpus} GPUs. Use a multiple of "
            f"{n_gpus}."
        )
    gpus = [GpuProgram({}, 0) for _ in range(n_gpus)]
    for number, element in _by_number(gpu_elements, "id", n_gpus - 1).items():
        with errors_located_at(f"gpu {number}"):
            gpus[number] = _parse_gpu(element, n_gpus)
    touched = sum(
        step.chunks for gpu in gpus for block in gpu.blocks.values() for step in block.steps
    )
    if touched > MAX_TOTAL_CHUNKS:
        raise InputError(
            f"The steps touch {touched:,} chunks, and the limit is {MAX_TOTAL_CHUNKS:,}."
        )
    in_place = _int_attribute(algo, "inplace", 0, 1, default=0) == 1
    return MscclProgram(
        algo.get("name") or "msccl",
        op,
        chunks,
        in_place,
        gpus,
        root=_int_attribute(algo, "root", 0, n_gpus - 1, default=0),
        protocol=one_of("proto", algo.get("proto") or "Simple", PROTOCOLS),
        min_bytes=_int_attribute(algo, "minbytes", 0, _MAX_BYTES, default=0),
        max_bytes=_int_attribute(algo, "maxbytes", 0, _MAX_BYTES, default=_DEFAULT_MAX_BYTES),
        also_out_of_place=in_place and _int_attribute(algo, "outofplace", 0, 1, default=0) == 1,
        threads=_int_attribute(algo, "nthreads", 0, 1024, default=0),
    )


def _parse_gpu(element: Element, n_gpus: int) -> GpuProgram:
    blocks = {}
    for number, block in _by_number(element.findall("tb"), "id", MAX_TOTAL_CHUNKS).items():
        with errors_located_at(f"thread block {number}"):
            send = _int_attribute(block, "send", NO_PEER, n_gpus - 1, default=NO_PEER)
            recv = _int_attribute(block, "recv", NO_PEER, n_gpus - 1, default=NO_PEER)
            channel = _int_attribute(block, "chan", 0, MAX_TOTAL_CHUNKS, default=0)
            blocks[number] = ThreadBlock(send, recv, channel, _parse_steps(block))
    scratch = _int_attribute(element, "s_chunks", 0, MAX_TOTAL_CHUNKS, default=0)
    return GpuProgram(blocks, scratch, has_copies=element.find("copy") is not None)


def _parse_steps(block: Element) -> list[MscclStep]:
    """Reads a block's steps. A gap in their numbers becomes a nop, so that no number changes."""
    numbered = _by_number(block.findall("step"), "s", 2 * len(block) + 256)
    steps = [NOP] * (max(numbered, default=-1) + 1)
    for number, step in numbered.items():
        try:
            steps[number] = _parse_step(step)
        except InputError as error:
            raise InputError(f"step {number}: {error}") from None
    return steps


def _parse_step(step: Element) -> MscclStep:
    kind = step.get("type")
    # `one_of` also accepts other spellings, but is too slow to call for every step.
    if kind not in ACTIONS:
        kind = one_of("type", kind, ACTIONS)
    src = _parse_position(step, "srcbuf", "srcoff")
    dst = _parse_position(step, "dstbuf", "dstoff")
    after = None
    if (block := _int_attribute(step, "depid", -1, MAX_TOTAL_CHUNKS, default=-1)) >= 0:
        after = BlockStep(block, _int_attribute(step, "deps", 0, MAX_TOTAL_CHUNKS))
    chunks = 0 if kind == "nop" else _int_attribute(step, "cnt", 0, MAX_TOTAL_CHUNKS, default=1)
    return MscclStep(kind, src, dst, chunks, after)


def _parse_position(step: Element, buffer_key: str, offset_key: str) -> BufferOffset:
    buffer = step.get(buffer_key, "i")
    if buffer not in _BUFFERS:
        buffer = one_of(buffer_key, buffer, _BUFFERS)
    return BufferOffset(buffer, _int_attribute(step, offset_key, -1, MAX_TOTAL_CHUNKS, default=-1))


def _by_number(elements: list[Element], key: str, most: int) -> dict[int, Element]:
    """Sorts elements by the number in their attribute `key`, which must be unique."""
    numbered: dict[int, Element] = {}
    for element in elements:
        number = _int_attribute(element, key, 0, most)
        if numbered.setdefault(number, element) is not element:
            raise InputError(f"Two <{element.tag}> have {key}={number}. Number each once.")
    return dict(sorted(numbered.items()))


def _int_attribute(
    element: Element, key: str, least: int, most: int, default: int | None = None
) -> int:
    text = element.get(key, default)
    try:
        if text is not None and least <= (number := int(text)) <= most:
            return number
    except ValueError:
        pass
    problem = f"no {key}" if text is None else shown(key, text)
    raise InputError(f"<{element.tag}> has {problem}. Use a whole number from {least} to {most:,}.")


def program_as_xml(program: MscclProgram, runtime: RuntimeLimits) -> str:
    """Writes only the XML that the runtimes can parse: no declaration, tabs or single quotes."""
    spelling_of = {op: name for name, op in COLLECTIVES.items()}
    channels = [block.channel for gpu in program.gpus for block in gpu.blocks.values()]
    algo = {
        "name": _escaped_name(program.name),
        "proto": program.protocol,
        "nchannels": max(channels, default=0) + 1,
        "nchunksperloop": program.n_chunks,
        "ngpus": len(program.gpus),
        "coll": (spelling_of | {"reduce_scatter": runtime.reduce_scatter})[program.op],
        "inplace": int(program.in_place),
        "outofplace": int(program.also_out_of_place or not program.in_place),
        "minBytes": program.min_bytes,
        "maxBytes": program.max_bytes,
    }
    if program.threads:
        algo["nthreads"] = program.threads
    attributes = " ".join(f'{key}="{value}"' for key, value in algo.items())
    lines = [f"<algo {attributes}>"]
    for number, gpu in enumerate(program.gpus):
        lengths = (f'{buffer}_chunks="{program.length(buffer, number)}"' for buffer in _BUFFERS)
        lines.append(f'  <gpu id="{number}" {" ".join(lengths)}>')
        lines += [*_block_lines(gpu), "  </gpu>"]
    return "\n".join([*lines, "</algo>\n"])


def _escaped_name(name: str) -> str:
    """Escapes a name for an attribute, and shortens it until it fits the parsers' buffer."""
    letters = [escape(letter, {'"': "&quot;"}) for letter in printable(name[:_MAX_NAME_BYTES])]
    while len("".join(letters).encode()) > _MAX_NAME_BYTES:
        letters.pop()
    return "".join(letters)


def _block_lines(gpu: GpuProgram) -> list[str]:
    awaited = {step.after for block in gpu.blocks.values() for step in block.steps}
    lines = []
    for number, (send, recv, channel, steps) in gpu.blocks.items():
        lines.append(f'    <tb id="{number}" send="{send}" recv="{recv}" chan="{channel}">')
        for index, (kind, src, dst, count, after) in enumerate(steps):
            block, step = after or (-1, -1)
            lines.append(
                f'      <step s="{index}" type="{kind}" srcbuf="{src.buffer}" '
                f'srcoff="{src.offset}" dstbuf="{dst.buffer}" dstoff="{dst.offset}" cnt="{count}" '
                f'depid="{block}" deps="{step}" hasdep="{(number, index) in awaited:d}"/>'
            )
        lines.append("    </tb>")
    return lines
