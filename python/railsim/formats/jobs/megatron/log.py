"""Reads Megatron's log: the arguments printed at the start, the iteration times and the memory."""

import re
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.arguments import MegatronArguments
from railsim.formats.jobs.megatron.listing import listed_arguments

# A launcher may put a rank or a time before each line, so no pattern is tied to a line's start.
_OPENING_BANNER = re.compile(r"--- arguments ---")
_CLOSING_BANNER = re.compile(r"--- end of arguments ---")
# A time without decimals at the end of a line was cut in two by a launcher, and does not match.
_ITERATION = re.compile(
    r"elapsed time per iteration \((?P<unit>m?s)\): *"
    r"(?P<time>\d{1,12}\.\d{1,12}|\d{1,12}(?=[ |/]))[ |/\n](?P<rest>.*)"
)
_GLOBAL_BATCH = re.compile(r"global batch size: *(?P<size>\d{1,9}) *\|")
_PADDED_VOCABULARY = re.compile(r"padded vocab \(size: \d+\).{0,40}\(new size: (?P<size>\d{1,9})\)")
_SHAPE_ARGUMENT = re.compile(r"\b(?:hidden_size|num_layers) \.\.")
_DEEPSPEED_SETTING = re.compile(r" (zero_optimization_stage|train_batch_size) \.{2,}+ +(\d{1,9})\n")
_PEAK_MEMORY = re.compile(r"memory \(MB\) \|.{0,60}max allocated: (\d{1,9}\.\d+)")


class MegatronRun(NamedTuple):
    """The output of one start of a job. A log holds several if the job was restarted."""

    text: str
    """The output from the list of arguments onwards, or the whole log if it holds only one run."""
    preamble: str = ""
    """What the launcher printed before `text`."""
    first_line: int = 1
    """The number of the log's line on which `text` starts."""

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        """Yields the lines of the preamble and the text, with their numbers in the log."""
        start = self.first_line - self.preamble.count("\n")
        return enumerate((self.preamble + self.text).split("\n"), start=start)


class _LoggedIteration(NamedTuple):
    seconds: float
    global_batch: str
    """The batch size as the log prints it, or an empty string if the line has none."""


def last_run(text: str) -> tuple[MegatronRun, list[str]]:
    """Finds the last run that has iteration times, or else the last run.

    It also returns a note on that choice if the log holds several runs.
    """
    starts = [banner.start() for banner in _OPENING_BANNER.finditer(text)]
    if len(starts) < 2:
        return MegatronRun(text), []
    runs = [text[start:end] for start, end in pairwise([*starts, len(text)])]
    chosen = max(range(len(runs)), key=lambda index: (has_iterations(runs[index]), index))
    preamble = _preamble_of_next_run(runs[chosen - 1]) if chosen else text[: starts[0]]
    output = runs[chosen]
    if chosen + 1 < len(runs):
        output = output.removesuffix(_preamble_of_next_run(output))
    run = MegatronRun(output, preamble, first_line=text.count("\n", 0, starts[chosen]) + 1)
    return run, [f"The log holds {len(runs)} runs, and number {chosen + 1} is read."]


def _preamble_of_next_run(output: str) -> str:
    """Returns what follows a run's arguments, its last iteration and its last report of memory."""
    patterns = (_CLOSING_BANNER, _ITERATION, _PEAK_MEMORY)
    ends = [match.end() for pattern in patterns for match in pattern.finditer(output)]
    return output[max(ends, default=0) :]


def printed_arguments(run: MegatronRun) -> MegatronArguments | None:
    """Reads the arguments that the run printed, or returns None if the text has no such list."""
    text = run.text
    opening = _OPENING_BANNER.search(text)
    closing = _CLOSING_BANNER.search(text)
    start = opening.end() if opening else 0
    line = run.first_line + text.count("\n", 0, start)
    if opening and not closing:
        raise InputError(f"the arguments from line {line:,} on are truncated. Copy the whole log.")
    listing = text[start : closing.start() if closing else len(text)]
    if not _SHAPE_ARGUMENT.search(listing):
        return None
    arguments = listed_arguments(listing, line)
    if padded := _PADDED_VOCABULARY.search(text):
        arguments.values["padded_vocab_size"] = padded["size"]
    # Further down, DeepSpeed prints the settings of its JSON config in the same form.
    arguments.values |= dict(_DEEPSPEED_SETTING.findall(text))
    return arguments


def peak_memory(output: str) -> float | None:
    """Returns the most bytes that a GPU allocated, or None if the output does not say.

    Megatron writes MB for MiB, and reports only the GPUs of the first data-parallel replica.
    """
    mebibytes = max(map(float, _PEAK_MEMORY.findall(output)), default=0)
    return mebibytes * 2**20 if mebibytes else None


def has_iterations(text: str) -> bool:
    return bool(_ITERATION.search(text))


def step_time(output: str, arguments: MegatronArguments) -> float | None:
    """Returns the median seconds of an iteration at the last batch size, or None if there is none.

    The first iteration includes warm-up, so it counts only if no other has that batch size. The
    batch may grow during a run, so this also sets `global_batch_size` to the last size.
    """
    iterations = list(_iterations(output))
    if not iterations:
        return None
    if len(iterations) == 1:
        arguments.notes.append(
            "The log times only one iteration, which may include warm-up. Log a few more."
        )
    batches = [iteration.global_batch for iteration in iterations if iteration.global_batch]
    last_batch = batches[-1] if batches else ""
    if last_batch and last_batch != arguments.text("global_batch_size"):
        if arguments.has("global_batch_size"):
            arguments.notes.append(
                f"The global batch is taken to be {last_batch}, as in the last iteration."
            )
        arguments.values["global_batch_size"] = last_batch
    times = [seconds for seconds, batch in iterations[1:] if batch == last_batch]
    return median(times) if times else iterations[-1].seconds


def _iterations(output: str) -> Iterator[_LoggedIteration]:
    for line in _ITERATION.finditer(output + "\n"):
        if time := float(line["time"]):
            seconds = time / 1000 if line["unit"] == "ms" else time
            batch = _GLOBAL_BATCH.search(line["rest"])
            yield _LoggedIteration(seconds, batch["size"] if batch else "")
