"""Reads the arguments that Megatron prints when it starts, and the times of its iterations."""

import re
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim.formats.jobs.megatron.arguments import Arguments
from railsim.formats.jobs.megatron.listing import listed_arguments

# A launcher may put a rank or a time before each line, so none of these is tied to a line's start.
_OPENING, _CLOSING = re.compile(r"--- arguments ---"), re.compile(r"--- end of arguments ---")
# At the end of a line, a time without its decimals is one that a launcher cut in two.
_ELAPSED = re.compile(
    r"elapsed time per iteration \((m?s)\): *(\d{1,12}\.\d{1,12}|\d{1,12}(?=[ |/]))[ |/\n](.*)"
)
_BATCH = re.compile(r"global batch size: *(\d{1,9}) *\|")
_PADDED_VOCABULARY = re.compile(r"padded vocab \(size: \d+\).{0,40}\(new size: (\d{1,9})\)")
_HAS_ARGUMENTS = re.compile(r"\b(?:hidden_size|num_layers) \.\.")
_OF_DEEPSPEED = re.compile(r" (zero_optimization_stage|train_batch_size) \.{2,}+ +(\d{1,9})\n")
_PEAK = re.compile(r"memory \(MB\) \|.{0,60}max allocated: (\d{1,9}\.\d+)")


class LoggedRun(NamedTuple):
    """One start of a job, in a log that may hold several."""

    text: str
    """From its arguments on."""
    above: str = ""
    """What its launcher printed before those."""
    first_line: int = 1

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        start = self.first_line - self.above.count("\n")
        return enumerate((self.above + self.text).split("\n"), start=start)


def last_run(text: str) -> tuple[LoggedRun, list[str]]:
    """A restarted job adds to its log. Gives the last run that has iteration times, and a note."""
    starts = [found.start() for found in _OPENING.finditer(text)]
    if len(starts) < 2:
        return LoggedRun(text), []
    runs = [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
    place = max(range(len(runs)), key=lambda at: (has_iterations(runs[at]), at))
    # Whatever follows the last iteration, or the arguments, of a run belongs to the next one.
    above = _after_its_end(runs[place - 1]) if place else text[: starts[0]]
    own = runs[place]
    if place + 1 < len(runs):
        own = own.removesuffix(_after_its_end(own))
    run = LoggedRun(own, above, text.count("\n", 0, starts[place]) + 1)
    return run, [f"The log holds {len(runs)} runs, and number {place + 1} is read."]


def _after_its_end(run: str) -> str:
    ends = [
        found.end() for pattern in (_CLOSING, _ELAPSED, _PEAK) for found in pattern.finditer(run)
    ]
    return run[max(ends, default=0) :]


def printed_arguments(run: LoggedRun) -> Arguments | None:
    text = run.text
    opening, closing = _OPENING.search(text), _CLOSING.search(text)
    start = opening.end() if opening else 0
    line = run.first_line + text.count("\n", 0, start)
    if opening and not closing:
        raise InputError(f"the arguments from line {line:,} on are truncated. Copy the whole log.")
    listing = text[start : closing.start() if closing else len(text)]
    if not _HAS_ARGUMENTS.search(listing):
        return None
    arguments = listed_arguments(listing, line)
    if padded := _PADDED_VOCABULARY.search(text):
        arguments.values["padded_vocab_size"] = padded[1]
    # DeepSpeed prints the settings of its own file in the same form, further down.
    arguments.values |= dict(_OF_DEEPSPEED.findall(text))
    return arguments


def peak_memory(run: str) -> float | None:
    """In bytes. Megatron's MB are MiB, and it prints them for the GPUs of the first replica."""
    return max(map(float, _PEAK.findall(run)), default=0) * 2**20 or None


def has_iterations(text: str) -> bool:
    return bool(_ELAPSED.search(text))


def step_time(run: str, arguments: Arguments) -> float | None:
    """The median at the last batch size, which becomes the job's. The first time is left out."""
    lines = [
        (float(time) / (1000 if unit == "ms" else 1), (_BATCH.findall(rest) or [""])[0])
        for unit, time, rest in _ELAPSED.findall(run + "\n")
        if float(time)
    ]
    if not lines:
        return None
    if len(lines) == 1:
        arguments.notes.append("The only iteration time may include warm-up. Log a few more.")
    batch = next((batch for _, batch in reversed(lines) if batch), "")
    if batch and batch != arguments.text("global_batch_size"):
        if arguments.has("global_batch_size"):
            arguments.notes.append(f"The batch is {batch}, as in the last iteration.")
        arguments.values["global_batch_size"] = batch
    return median([time for time, its in lines[1:] if its == batch] or [lines[-1][0]])
