"""Reads the workload files of SimAI and AICB, which have a line for each layer.

A line gives the compute time and the collective of three passes: the forward pass, the gradient of
the inputs, and the gradient of the weights. The file's first word is a policy, which says which
passes run and on which ranks. The forward passes run down the file and the backward passes run back
up. A collective on the weights' gradients overlaps with what follows it. Every other collective
blocks the GPU.
"""

import re
from itertools import pairwise
from typing import NamedTuple

from railsim._base.checks import finite_number, one_of, whole_number
from railsim._base.columns import floats, ints
from railsim._base.divisors import must_divide
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim.formats.traces.rank import GAP, NodeWaits, RankTrace, TracedGroup, TracedMessage
from railsim.formats.traces.sources import TraceFile, as_text
from railsim.hardware.catalogue import MAX_GPUS
from railsim.workloads.ops import refuse_too_many_ops

MAX_LAYERS = 1_000_000
_RECOMPUTING = "HYBRID_TRANSFORMER_FWD_IN_BCKWD"
_TRANSFORMER = "HYBRID_TRANSFORMER"
_MICRO = "MICRO"
_DATA = "DATA"
_POLICIES = (_RECOMPUTING, _TRANSFORMER, _MICRO, _DATA)
# These policies take their groups from the dimensions of ASTRA-sim's network, which the file lacks.
_OTHER_POLICIES = re.compile(r"MODEL|DISTRIBUTED_INFERENCE|HYBRID_\w+")
# AICB ends each step with one of these layers.
_LAST_LAYERS = ("cross_entropy3", "optimizer4")
_OPS = {"ALLREDUCE": "all_reduce", "ALLGATHER": "all_gather", "ALLTOALL": "all_to_all"}
_OPS |= {"REDUCESCATTER": "reduce_scatter", "BROADCAST": "broadcast"}
_COLLECTIVES = ["NONE", *(op + group for op in _OPS for group in ("", "_EP", "_DP_EP"))]
_TAGS = ["forward", "backward", "weights", GAP]
# Indices into `_TAGS`. The first three are also indices into a layer's passes.
_FORWARD, _INPUTS, _WEIGHTS, _UPDATE = range(4)
_FIELDS_PER_LAYER = 12
_NANOSECOND = 1e-9


class _WorkloadLine(NamedTuple):
    number: int
    words: list[str]


class _SimaiPass(NamedTuple):
    seconds: float
    collective: str
    size: float


class _SimaiLayer(NamedTuple):
    line: int
    passes: list[_SimaiPass]
    update: float
    """The seconds of the update that follows each of the layer's collectives."""


def read_simai(source: TraceFile, dp: int | None) -> RankTrace:
    """Reads a workload as the trace of rank 0. `dp` sizes a job whose header has no GPU count."""
    lines = [
        _WorkloadLine(number, words)
        for number, line in enumerate(as_text(source.content).splitlines(), start=1)
        if (words := line.split("#")[0].split())
    ]
    header_line, count_line, *rows = lines[_header_index(lines) :]
    with errors_located_at(f"line {count_line.number}"):
        announced = whole_number("layers", _number_or_word(count_line.words[0]), most=MAX_LAYERS)
        notes = _check_layer_count(announced, rows)
    layers = [_parse_layer(*row) for row in rows]
    policy = header_line.words[0].upper()
    with errors_located_at(f"line {header_line.number}"):
        # Only the policies for transformers have options. In the others, every rank is a replica.
        options = header_line.words if policy in (_RECOMPUTING, _TRANSFORMER) else []
        header = _WorkloadHeader(" ".join(options).lower(), dp)
        iteration = _IterationBuilder(header.groups)
        if policy == _MICRO:
            iteration.add_benchmark(layers)
        elif policy == _DATA:
            iteration.add_data_parallel(layers)
        elif policy == _TRANSFORMER:
            iteration.add_transformer(layers, checkpointed=set(), recomputing=set())
        else:
            iteration.add_transformer(layers, *header.checkpoints(len(layers)))
    return RankTrace(
        file=source.path.name,
        rank=0,
        seconds=floats(iteration.seconds),
        tag=ints(iteration.tag),
        tags=_TAGS,
        waits=NodeWaits.from_pairs(iteration.waits),
        messages=iteration.messages,
        notes=[*notes, *header.notes, *_notes_on_differences(policy, layers)],
        world_size=header.world_size,
        data_parallel=header.groups["dp"],
    )


def _header_index(lines: list[_WorkloadLine]) -> int:
    """Finds the header: the line that starts with a policy.

    A title above the header may start with a word such as "Data" or "Model" too. So those policies
    count only if the next line is the number of layers.
    """
    for index, (line, following) in enumerate(pairwise(lines)):
        policy = line.words[0].upper()
        has_count = isinstance(_number_or_word(following.words[0]), float)
        if policy in (_RECOMPUTING, _TRANSFORMER) or (has_count and policy in _POLICIES):
            return index
        if has_count and _OTHER_POLICIES.fullmatch(policy):
            raise InputError(
                f"line {line.number}: the policy {line.words[0][:40]} does not say which ranks "
                f"form its groups. Write the workload as {_TRANSFORMER}, with "
                "model_parallel_NPU_group and all_gpus."
            )
    raise InputError(
        f"not a SimAI workload, which has a line that starts with {' or '.join(_POLICIES)}, "
        "a count, and then the layers."
    )


def _check_layer_count(announced: int, rows: list[_WorkloadLine]) -> list[str]:
    """Refuses a wrong layer count, unless the file ends with the last layer of an AICB step.

    Such a file is not truncated. Layers were removed from it, as in one of AICB's examples, and the
    result is then a note that says so.
    """
    if announced == len(rows):
        return []
    found = f"{announced:,} layers are announced, and {len(rows):,} follow."
    if 0 < len(rows) < announced and (last := rows[-1].words[0]).lower() in _LAST_LAYERS:
        return [f"{found} They end with {last}, as a whole step does, and only they are played."]
    raise InputError(f"{found} Correct the count, or copy the file again.")


def _notes_on_differences(policy: str, layers: list[_SimaiLayer]) -> list[str]:
    """Returns a note for each thing in the file that railsim plays and SimAI itself skips."""
    notes = []
    if policy == _MICRO and len(layers) > 1:
        notes.append("The lines of MICRO run one after another. SimAI itself runs only the first.")
    collectives = (collective for layer in layers for _, collective, _ in layer.passes)
    if any(collective.startswith("BROADCAST") for collective in collectives):
        notes.append("A BROADCAST starts at its group's first rank. SimAI itself skips them.")
    return notes


def _number_or_word(word: str) -> object:
    """Parses a number. Any other word is returned unchanged, so that a check can quote it."""
    try:
        return float(word)
    except ValueError:
        return word


def _parse_layer(line: int, words: list[str]) -> _SimaiLayer:
    with errors_located_at(f"line {line}"):
        if len(words) != _FIELDS_PER_LAYER:
            raise InputError(f"{len(words)} fields, where a layer has {_FIELDS_PER_LAYER}.")
        passes = [
            _SimaiPass(
                finite_number("compute", _number_or_word(time), most=1e18) * _NANOSECOND,
                one_of("collective", collective, _COLLECTIVES),
                finite_number("size", _number_or_word(size), most=1e18),
            )
            for time, collective, size in (words[2:5], words[5:8], words[8:11])
        ]
        update = finite_number("update", _number_or_word(words[11]), most=1e18) * _NANOSECOND
        return _SimaiLayer(line, passes, update)


class _WorkloadHeader:
    """The degrees of parallelism in a header, and the process groups of rank 0.

    Ranks are numbered through tp first, then ep, then the rest of dp, and then pp.
    """

    def __init__(self, text: str, dp: int | None) -> None:
        self._text = text
        self.notes: list[str] = []
        tp, ep, pp = (
            self._count_after(key) or 1 for key in ("model_parallel_npu_group", "ep", "pp")
        )
        if not (world_size := self._count_after("all_gpus")):
            world_size = whole_number("tp × pp × dp", tp * pp * (dp or max(ep, 2)), most=MAX_GPUS)
            if dp is None:
                self.notes.append(
                    f"The header has no all_gpus, so the job is given {world_size // tp // pp} "
                    "replicas, the fewest that can share gradients. Give the real number as dp."
                )
        must_divide("tp × ep × pp", tp * ep * pp, world_size, f"the {world_size} GPUs")
        if pp > 1:
            self.notes.append(
                f"The file describes one of {pp} pipeline stages, and all stages play it at once. "
                "The sends between stages and the pipeline bubble are left out."
            )
        self.world_size = world_size
        ranks_per_stage = world_size // pp
        members = {
            "tp": range(tp),
            "dp": range(0, ranks_per_stage, tp),
            "ep": range(0, tp * ep, tp),
            "dp_ep": range(0, ranks_per_stage, tp * ep),
        }
        self.groups = {name: TracedGroup(name, tuple(ranks)) for name, ranks in members.items()}

    def checkpoints(self, layers: int) -> tuple[set[int], set[int]]:
        """Returns the layers that keep their input, and the layers that start a recomputation."""
        checkpointed = self._listed_layers("checkpoints", layers)
        recomputing = self._listed_layers("checkpoint_initiates", layers)
        if recomputing and min(recomputing) < min(checkpointed, default=layers):
            raise InputError(
                f"Layer {min(recomputing)} recomputes, but no checkpoint lies before it."
            )
        return checkpointed, recomputing

    def _words_after(self, key: str) -> list[str]:
        found = re.search(rf"(?:^| ){key}: ?(?P<rest>.*)", self._text)
        return found["rest"].split() if found else []

    def _count_after(self, key: str) -> int:
        words = self._words_after(key)
        return whole_number(key, _number_or_word(words[0]), least=0, most=MAX_GPUS) if words else 0

    def _listed_layers(self, key: str, layers: int) -> set[int]:
        """Reads a list of layers, which is written as its length followed by the layers."""
        words = self._words_after(key)[1 : 1 + self._count_after(key)]
        return {
            whole_number(key, _number_or_word(word), least=0, most=layers - 1) for word in words
        }


class _IterationBuilder:
    """Builds the nodes, waits and messages of one training iteration."""

    def __init__(self, groups: dict[str, TracedGroup]) -> None:
        self._groups = groups
        self.seconds: list[float] = []
        self.tag: list[int] = []
        self.waits: list[tuple[int, int]] = []
        self.messages: list[TracedMessage] = []
        self._last_nodes: list[int] = []
        self._last_gradient_nodes: list[int] = []

    def add_benchmark(self, layers: list[_SimaiLayer]) -> None:
        """Adds the third collective of each line, one after another and with no compute."""
        if all(layer.passes[_WEIGHTS].collective == "NONE" for layer in layers):
            raise InputError(
                f"{_MICRO} runs the third collective of each line, but all of them are NONE. "
                "Name a collective there."
            )
        for layer in layers:
            self._add_collective(layer, _WEIGHTS)

    def add_data_parallel(self, layers: list[_SimaiLayer]) -> None:
        """Adds all the compute, but only the collectives on the weights' gradients.

        The first layer does not compute the gradient of its input, which nothing needs.
        """
        for layer in layers:
            self._add_compute(layer, _FORWARD)
        for layer in reversed(layers):
            self._add_pass(layer, _WEIGHTS)
            if layer is not layers[0]:
                self._add_compute(layer, _INPUTS)

    def add_transformer(
        self, layers: list[_SimaiLayer], checkpointed: set[int], recomputing: set[int]
    ) -> None:
        for layer in layers:
            self._add_pass(layer, _FORWARD)
        for index in reversed(range(len(layers))):
            if index in recomputing:
                checkpoint = max(earlier for earlier in checkpointed if earlier <= index)
                for layer in layers[checkpoint:index]:
                    self._add_pass(layer, _FORWARD)
            self._add_pass(layers[index], _INPUTS)
            self._add_pass(layers[index], _WEIGHTS)

    def _add_pass(self, layer: _SimaiLayer, direction: int) -> None:
        self._add_compute(layer, direction)
        self._add_collective(layer, direction)

    def _add_compute(self, layer: _SimaiLayer, direction: int) -> None:
        self._last_nodes = self._add_node(
            layer.passes[direction].seconds, direction, self._last_nodes
        )

    def _add_collective(self, layer: _SimaiLayer, direction: int) -> None:
        _, collective, size = layer.passes[direction]
        if collective == "NONE":
            return
        op, _, suffix = collective.partition("_")
        group = self._groups[suffix.lower() or ("dp" if direction == _WEIGHTS else "tp")]
        queued = self._last_gradient_nodes if direction == _WEIGHTS else []
        [node] = self._add_node(0.0, direction, self._last_nodes + queued)
        self.messages.append(TracedMessage(node, _OPS[op], size, f"line {layer.line}", group))
        updated = self._add_node(layer.update, _UPDATE, [node])
        if direction == _WEIGHTS:
            self._last_gradient_nodes = updated
        else:
            self._last_nodes = updated

    def _add_node(self, seconds: float, tag: int, after: list[int]) -> list[int]:
        """Adds a node, and returns it in a list that can be a later node's `after`."""
        node = len(self.seconds)
        refuse_too_many_ops(node + 1, "Use fewer layers, or recompute fewer.")
        self.seconds.append(seconds)
        self.tag.append(tag)
        self.waits += [(node, earlier) for earlier in after]
        return [node]
