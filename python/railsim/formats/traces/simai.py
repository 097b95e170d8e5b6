"""Reads the workloads of SimAI and AICB: a line for each layer, with its three passes.

The first word is a policy, which says which passes run and on which ranks. The forward passes run
down the file and the backward passes up it. A collective of the weights' gradients runs beside what
follows it, and every other one holds the GPU up.
"""

import re
from itertools import pairwise
from typing import NamedTuple

from railsim._base.checks import finite_number, one_of, whole_number
from railsim._base.columns import floats, ints
from railsim._base.divisors import must_divide
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim.formats.traces.rank import GAP, Group, Message, RankTrace
from railsim.formats.traces.sources import Source, as_text
from railsim.hardware.catalogue import MAX_GPUS
from railsim.workloads.ops import refuse_too_many

MAX_LAYERS = 1_000_000
_RECOMPUTING, _TRANSFORMER = "HYBRID_TRANSFORMER_FWD_IN_BCKWD", "HYBRID_TRANSFORMER"
_MICRO, _DATA = "MICRO", "DATA"
_POLICIES = (_RECOMPUTING, _TRANSFORMER, _MICRO, _DATA)
# These take their groups from the dimensions of ASTRA-sim's network, which the file lacks.
_OTHER_POLICIES = re.compile(r"MODEL|DISTRIBUTED_INFERENCE|HYBRID_\w+")
# AICB ends each step with one of these layers.
_LAST_LAYERS = ("cross_entropy3", "optimizer4")
_OPS = {"ALLREDUCE": "all_reduce", "ALLGATHER": "all_gather", "ALLTOALL": "all_to_all"}
_OPS |= {"REDUCESCATTER": "reduce_scatter", "BROADCAST": "broadcast"}
_COLLECTIVES = ["NONE", *(op + group for op in _OPS for group in ("", "_EP", "_DP_EP"))]
_TAGS = ["forward", "backward", "weights", GAP]
_FORWARD, _INPUTS, _WEIGHTS, _UPDATE = range(4)
_FIELDS = 12
_NANOSECOND = 1e-9


class _Line(NamedTuple):
    finite_number: int
    words: list[str]


class _Pass(NamedTuple):
    seconds: float
    collective: str
    size: float


class _Layer(NamedTuple):
    line: int
    passes: list[_Pass]
    update: float
    """The seconds that follow each of its collectives."""


def read_simai(source: Source, dp: int | None) -> RankTrace:
    numbered = enumerate(as_text(source.content).splitlines(), start=1)
    lines = [_Line(at, words) for at, line in numbered if (words := line.split("#")[0].split())]
    (at, words), (count_at, count), *rows = lines[_header_place(lines) :]
    with errors_located_at(f"line {count_at}"):
        notes = _check_count(whole_number("layers", _number(count[0]), most=MAX_LAYERS), rows)
    layers, policy = [_layer(*row) for row in rows], words[0].upper()
    with errors_located_at(f"line {at}"):
        # Only the policies for transformers have options. In the others, every rank is a replica.
        options = words if policy in (_RECOMPUTING, _TRANSFORMER) else []
        header = _Header(" ".join(options).lower(), dp)
        step = _Iteration(header.groups)
        if policy == _MICRO:
            step.add_benchmark(layers)
        elif policy == _DATA:
            step.add_data_parallel(layers)
        elif policy == _TRANSFORMER:
            step.add_transformer(layers, set(), set())
        else:
            step.add_transformer(layers, *header.checkpoints(len(layers)))
    return RankTrace(
        source.path.name,
        0,
        floats(step.seconds),
        ints(step.tag),
        _TAGS,
        ints(step.waits).reshape(-1, 2).T,
        step.messages,
        [*notes, *header.notes, *_unlike_simai(policy, layers)],
        header.world,
        header.groups["dp"],
    )


def _header_place(lines: list[_Line]) -> int:
    """The header names a policy, and a count follows it. A title may start like a header."""
    for place, ((at, words), (_, following)) in enumerate(pairwise(lines)):
        policy, is_counted = words[0].upper(), isinstance(_number(following[0]), float)
        if policy in (_RECOMPUTING, _TRANSFORMER) or (is_counted and policy in _POLICIES):
            return place
        if is_counted and _OTHER_POLICIES.fullmatch(policy):
            raise InputError(
                f"line {at}: the policy {words[0][:40]} does not say which ranks form its groups. "
                f"Write the workload as {_TRANSFORMER}, with model_parallel_NPU_group and all_gpus."
            )
    raise InputError(
        f"not a SimAI workload, which has a line that starts with {' or '.join(_POLICIES)}, "
        "a count, and then the layers."
    )


def _check_count(stated: int, rows: list[_Line]) -> list[str]:
    """A note, if layers were taken out of a file that is whole, as in one of AICB's examples."""
    if stated == len(rows):
        return []
    found = f"{stated:,} layers are announced, and {len(rows):,} follow."
    if 0 < len(rows) < stated and (last := rows[-1].words[0]).lower() in _LAST_LAYERS:
        return [f"{found} They end with {last}, as a whole step does, and only they are played."]
    raise InputError(f"{found} Correct the count, or copy the file again.")


def _unlike_simai(policy: str, layers: list[_Layer]) -> list[str]:
    """Notes on what the file states, and SimAI itself passes over."""
    notes = []
    if policy == _MICRO and len(layers) > 1:
        notes.append("The lines of MICRO run one after another. SimAI itself runs only the first.")
    if any(one.collective.startswith("BROADCAST") for layer in layers for one in layer.passes):
        notes.append("A BROADCAST starts at its group's first rank. SimAI itself skips them.")
    return notes


def _number(word: str) -> object:
    """A word that is no number stays as it is, for the check that names it."""
    try:
        return float(word)
    except ValueError:
        return word


def _layer(line: int, words: list[str]) -> _Layer:
    with errors_located_at(f"line {line}"):
        if len(words) != _FIELDS:
            raise InputError(f"{len(words)} fields, where a layer has {_FIELDS}.")
        passes = [
            _Pass(
                finite_number("compute", _number(time), most=1e18) * _NANOSECOND,
                one_of("collective", collective, _COLLECTIVES),
                finite_number("size", _number(size), most=1e18),
            )
            for time, collective, size in (words[2:5], words[5:8], words[8:11])
        ]
        update = finite_number("update", _number(words[11]), most=1e18) * _NANOSECOND
        return _Layer(line, passes, update)


class _Header:
    """Ranks count through tp first, then ep, the rest of dp, and pp."""

    def __init__(self, text: str, dp: int | None) -> None:
        self._text = text
        self.notes: list[str] = []
        tp, ep, pp = (self._degree(key) or 1 for key in ("model_parallel_npu_group", "ep", "pp"))
        if not (world := self._degree("all_gpus")):
            world = whole_number("tp × pp × dp", tp * pp * (dp or max(ep, 2)), most=MAX_GPUS)
            if dp is None:
                self.notes.append(
                    f"The header has no all_gpus, so the job has the fewest replicas that share "
                    f"gradients, {world // tp // pp}. Give their number as dp."
                )
        must_divide("tp × ep × pp", tp * ep * pp, world, f"the {world} GPUs")
        if pp > 1:
            self.notes.append(
                f"The lines are one of {pp} pipeline stages, and all stages play them at once. "
                "They hold neither the sends between stages nor the bubble."
            )
        self.world, stage = world, world // pp
        shapes = {"tp": (tp, 1), "dp": (stage, tp), "ep": (tp * ep, tp), "dp_ep": (stage, tp * ep)}
        self.groups = {name: Group(name, tuple(range(0, *shape))) for name, shape in shapes.items()}

    def checkpoints(self, layers: int) -> tuple[set[int], set[int]]:
        """The layers that keep their input, and those whose backward pass first recomputes."""
        kept, redoing = (
            self._listed(key, layers) for key in ("checkpoints", "checkpoint_initiates")
        )
        if redoing and min(redoing) < min(kept, default=layers):
            raise InputError(f"Layer {min(redoing)} recomputes, and no checkpoint lies before it.")
        return kept, redoing

    def _words_after(self, key: str) -> list[str]:
        found = re.search(rf"(?:^| ){key}: ?(.*)", self._text)
        return found[1].split() if found else []

    def _degree(self, key: str) -> int:
        words = self._words_after(key)
        return whole_number(key, _number(words[0]), least=0, most=MAX_GPUS) if words else 0

    def _listed(self, key: str, layers: int) -> set[int]:
        words = self._words_after(key)[1 : 1 + self._degree(key)]
        return {whole_number(key, _number(word), least=0, most=layers - 1) for word in words}


class _Iteration:
    def __init__(self, groups: dict[str, Group]) -> None:
        self._groups = groups
        self.seconds: list[float] = []
        self.tag: list[int] = []
        self.waits: list[tuple[int, int]] = []
        self.messages: list[Message] = []
        self._last: list[int] = []
        self._last_gradients: list[int] = []

    def add_benchmark(self, layers: list[_Layer]) -> None:
        """Only the collectives of the weights' column run, with no compute."""
        if all(layer.passes[_WEIGHTS].collective == "NONE" for layer in layers):
            raise InputError(
                f"{_MICRO} runs a line's third collective, and each is NONE. Name one."
            )
        for layer in layers:
            self._add_collective(layer, _WEIGHTS)

    def add_data_parallel(self, layers: list[_Layer]) -> None:
        """Only the weights' gradients are sent, and the first layer needs none of its input."""
        for layer in layers:
            self._add_compute(layer, _FORWARD)
        for layer in reversed(layers):
            self._add_pass(layer, _WEIGHTS)
            if layer is not layers[0]:
                self._add_compute(layer, _INPUTS)

    def add_transformer(self, layers: list[_Layer], kept: set[int], redoing: set[int]) -> None:
        for layer in layers:
            self._add_pass(layer, _FORWARD)
        for place in reversed(range(len(layers))):
            if place in redoing:
                for layer in layers[max(at for at in kept if at <= place) : place]:
                    self._add_pass(layer, _FORWARD)
            self._add_pass(layers[place], _INPUTS)
            self._add_pass(layers[place], _WEIGHTS)

    def _add_pass(self, layer: _Layer, way: int) -> None:
        self._add_compute(layer, way)
        self._add_collective(layer, way)

    def _add_compute(self, layer: _Layer, way: int) -> None:
        self._last = self._add(layer.passes[way].seconds, way, self._last)

    def _add_collective(self, layer: _Layer, way: int) -> None:
        _, collective, size = layer.passes[way]
        if collective == "NONE":
            return
        op, _, suffix = collective.partition("_")
        group = self._groups[suffix.lower() or ("dp" if way == _WEIGHTS else "tp")]
        queued = self._last_gradients if way == _WEIGHTS else []
        [node] = self._add(0.0, way, self._last + queued)
        self.messages.append(Message(node, _OPS[op], size, f"line {layer.line}", group))
        updated = self._add(layer.update, _UPDATE, [node])
        if way == _WEIGHTS:
            self._last_gradients = updated
        else:
            self._last = updated

    def _add(self, seconds: float, tag: int, after: list[int]) -> list[int]:
        node = len(self.seconds)
        refuse_too_many(node + 1, "Use fewer layers, or recompute fewer.")
        self.seconds.append(seconds)
        self.tag.append(tag)
        self.waits += [(node, earlier) for earlier in after]
        return [node]
