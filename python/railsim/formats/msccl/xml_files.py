"""The XML of an MSCCL program, in and out."""

import re
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import ParseError, fromstring

from railsim._base.checks import one_of, shown
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.text import printable
from railsim.formats.msccl.program import ACTIONS, COLLECTIVES, PROTOCOLS, Block, Gpu, Program, Step
from railsim.formats.msccl.runtimes import Runtime

MAX_GPUS = 8192
MAX_SLOTS = 20_000_000
"""Chunks in the buffers of all GPUs, and chunks that all steps touch."""
_MAX_BYTES = 2**63 - 1
# Only microsoft/msccl loads a program with no maxBytes, and it takes this.
_UNSTATED_MAX_BYTES = 2**27
# The parsers copy a value into a buffer of this size without a check.
_MAX_NAME_BYTES = 255


def parse(text: str) -> Program:
    try:
        top = fromstring(re.sub(r"^\s*<\?xml[^>]*\?>", "", text), forbid_dtd=True)
    except DefusedXmlException:
        raise InputError(
            "An MSCCL program declares no document type and no entities. Remove them."
        ) from None
    except ParseError as error:
        raise InputError(f"This is not well-formed XML: {error}.") from None
    for element in top.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
        element.attrib = {key.lower(): value.strip() for key, value in element.attrib.items()}
    if top.tag != "algo":
        raise InputError(f"The top element is <{top.tag}>, and an MSCCL program's is <algo>.")
    listed = top.findall("gpu")
    count = _whole(top, "ngpus", 2, MAX_GPUS, default=len(listed))
    op = COLLECTIVES[one_of("coll", top.get("coll"), COLLECTIVES)]
    chunks = _whole(top, "nchunksperloop", 1, MAX_SLOTS // count)
    if chunks % count and op in ("all_gather", "reduce_scatter", "all_to_all"):
        raise InputError(f"nchunksperloop={chunks} is no multiple of the {count} GPUs. Use one.")
    gpus = [Gpu({}, 0) for _ in range(count)]
    for number, element in _numbered(listed, "id", count - 1).items():
        with errors_located_at(f"gpu {number}"):
            gpus[number] = _gpu(element, count)
    touched = sum(s.chunks for gpu in gpus for block in gpu.blocks.values() for s in block.steps)
    if touched > MAX_SLOTS:
        raise InputError(f"The steps touch {touched:,} chunks, and the limit is {MAX_SLOTS:,}.")
    in_place = _whole(top, "inplace", 0, 1, default=0) == 1
    return Program(
        top.get("name") or "msccl",
        op,
        chunks,
        in_place,
        gpus,
        root=_whole(top, "root", 0, count - 1, default=0),
        protocol=one_of("proto", top.get("proto") or "Simple", PROTOCOLS),
        min_bytes=_whole(top, "minbytes", 0, _MAX_BYTES, default=0),
        max_bytes=_whole(top, "maxbytes", 0, _MAX_BYTES, default=_UNSTATED_MAX_BYTES),
        also_out_of_place=in_place and _whole(top, "outofplace", 0, 1, default=0) == 1,
        threads=_whole(top, "nthreads", 0, 1024, default=0),
    )


def _gpu(element: Element, count: int) -> Gpu:
    blocks = {}
    for number, block in _numbered(element.findall("tb"), "id", MAX_SLOTS).items():
        with errors_located_at(f"thread block {number}"):
            peers = (_whole(block, end, -1, count - 1, default=-1) for end in ("send", "recv"))
            channel = _whole(block, "chan", 0, MAX_SLOTS, default=0)
            blocks[number] = Block(next(peers), next(peers), channel, _steps(block))
    scratch = _whole(element, "s_chunks", 0, MAX_SLOTS, default=0)
    return Gpu(blocks, scratch, has_copies=element.find("copy") is not None)


def _steps(block: Element) -> list[Step]:
    """A gap in the numbers is a step that does nothing, so that the others keep theirs."""
    numbered = _numbered(block.findall("step"), "s", 2 * len(block) + 256)
    steps = [Step("nop", ("i", -1), ("o", -1), 0)] * (max(numbered, default=-1) + 1)
    for number, step in numbered.items():
        try:
            steps[number] = _step(step)
        except InputError as error:
            raise InputError(f"step {number}: {error}") from None
    return steps


def _step(step: Element) -> Step:
    kind = step.get("type")
    kind = kind if kind in ACTIONS else one_of("type", kind, ACTIONS)
    places = []
    for name, offset in (("srcbuf", "srcoff"), ("dstbuf", "dstoff")):
        buffer = step.get(name, "i")
        buffer = buffer if buffer in ("i", "o", "s") else one_of(name, buffer, "ios")
        places.append((buffer, _whole(step, offset, -1, MAX_SLOTS, default=-1)))
    block = _whole(step, "depid", -1, MAX_SLOTS, default=-1)
    after = (block, _whole(step, "deps", 0, MAX_SLOTS)) if block >= 0 else None
    count = 0 if kind == "nop" else _whole(step, "cnt", 0, MAX_SLOTS, default=1)
    return Step(kind, places[0], places[1], count, after)


def _numbered(elements: list[Element], key: str, most: int) -> dict[int, Element]:
    numbered: dict[int, Element] = {}
    for element in elements:
        number = _whole(element, key, 0, most)
        if numbered.setdefault(number, element) is not element:
            raise InputError(f"Two <{element.tag}> have {key}={number}. Number each once.")
    return dict(sorted(numbered.items()))


def _whole(element: Element, key: str, least: int, most: int, default: int | None = None) -> int:
    text = element.get(key, default)
    try:
        if text is not None and least <= (number := int(text)) <= most:
            return number
    except ValueError:
        pass
    problem = f"no {key}" if text is None else shown(key, text)
    raise InputError(f"<{element.tag}> has {problem}. Use a whole number from {least} to {most:,}.")


def written(program: Program, runtime: Runtime) -> str:
    """The runtimes' parsers know a small part of XML: no declaration, tabs or single quotes."""
    spelled = {op: name for name, op in COLLECTIVES.items()}
    channels = [block.channel for gpu in program.gpus for block in gpu.blocks.values()]
    top = {
        "name": _as_a_value(program.name),
        "proto": program.protocol,
        "nchannels": max(channels, default=0) + 1,
        "nchunksperloop": program.n_chunks,
        "ngpus": len(program.gpus),
        "coll": (spelled | {"reduce_scatter": runtime.reduce_scatter})[program.op],
        "inplace": int(program.in_place),
        "outofplace": int(program.also_out_of_place or not program.in_place),
        "minBytes": program.min_bytes,
        "maxBytes": program.max_bytes,
    } | ({"nthreads": program.threads} if program.threads else {})
    attributes = " ".join(f'{key}="{value}"' for key, value in top.items())
    lines = [f"<algo {attributes}>"]
    for number, gpu in enumerate(program.gpus):
        lengths = (f'{buffer}_chunks="{program.length(buffer, number)}"' for buffer in "ios")
        lines.append(f'  <gpu id="{number}" {" ".join(lengths)}>')
        lines += [*_block_lines(gpu), "  </gpu>"]
    return "\n".join([*lines, "</algo>\n"])


def _as_a_value(name: str) -> str:
    letters = [escape(letter, {'"': "&quot;"}) for letter in printable(name[:_MAX_NAME_BYTES])]
    while len("".join(letters).encode()) > _MAX_NAME_BYTES:
        letters.pop()
    return "".join(letters)


def _block_lines(gpu: Gpu) -> list[str]:
    awaited = {step.after for block in gpu.blocks.values() for step in block.steps}
    lines = []
    for number, (send, recv, channel, steps) in gpu.blocks.items():
        lines.append(f'    <tb id="{number}" send="{send}" recv="{recv}" chan="{channel}">')
        for place, (kind, src, dst, count, after) in enumerate(steps):
            block, step = after or (-1, -1)
            lines.append(
                f'      <step s="{place}" type="{kind}" srcbuf="{src[0]}" srcoff="{src[1]}" '
                f'dstbuf="{dst[0]}" dstoff="{dst[1]}" cnt="{count}" depid="{block}" '
                f'deps="{step}" hasdep="{(number, place) in awaited:d}"/>'
            )
        lines.append("    </tb>")
    return lines
