"""Finds Megatron's arguments in a launch script, with the count of GPUs that its launcher uses."""

import re
from collections.abc import Mapping, Sequence

from railsim._base.errors import InputError
from railsim.formats.jobs.launch.flag_words import Flags
from railsim.formats.jobs.launch.processes import processes
from railsim.formats.jobs.launch.script import Launch, Script
from railsim.formats.jobs.megatron.arguments import Arguments, flag_of
from railsim.formats.jobs.shell.unknowns import UNKNOWN, UNSET, as_in_bash, program_name
from railsim.formats.jobs.shell.variables import Variables

SHAPE_FLAG = re.compile(r"--(?:num[-_]layers|hidden[-_]size)\b(?!-)")
_PROGRAM = re.compile(r"(?!--)(?!(?:.*/)?(?:run|launch)\.py).*\.py")
_BATCH_FLAG = re.compile(r"--(?:micro[-_])?batch[-_]size")
_NAMES_A_FILE = re.compile(r".*(?:path|paths|dir|file|model|save|load|name|project|config)")
_CONTINUE_IT = "End the line before it with a backslash, and with no blank or comment after that."
_STAGE_IN_JSON = re.compile(r'"stage"\s*:\s*(\d)')


def read_command(text: str, args: Sequence[str], env: Mapping[str, str]) -> Arguments:
    """The flags that all of a script's launches agree on. Any other flag is unknown."""
    script = Script(text, args, env, lambda line: ".py" in line or SHAPE_FLAG.search(line))
    launches = _launches(script)
    if script.faulty_line and (not launches or SHAPE_FLAG.search(_from_line(script, text))):
        raise InputError(
            f"line {script.faulty_line} is not understood, and may change the job. Correct it, or "
            "give the run's log."
        )
    first, *others = [_arguments(script, one) for one in launches] or [_of_variables(script)]
    for launch, other in zip(launches[1:], others, strict=True):
        lines = f"lines {launches[0].line} and {launch.line}"
        first.unknown |= other.unknown
        for name in first.values | other.values:
            if first.values.get(name) != other.values.get(name):
                first.unknown[name] = (
                    f"the launches on {lines} differ in {_shown(name)}. Give the command of one, "
                    "or its log."
                )
    for line, words in script.stray_flags:
        for name in Flags.of(words, script.marks).values:
            first.unknown[name] = (
                f"{flag_of(name)} on line {line} is no part of the launch. {_CONTINUE_IT}"
            )
    first.notes += _notes(script)
    return first


def _launches(script: Script) -> list[Launch]:
    """Those that train. A script may also convert a checkpoint, with the same flags of shape."""
    texts = [script.marks.spelled_out(" ".join(one.words)) for one in script.launches]
    for patterns in ((SHAPE_FLAG, _BATCH_FLAG), (SHAPE_FLAG,)):
        pairs = zip(script.launches, texts, strict=True)
        if found := [one for one, text in pairs if all(p.search(text) for p in patterns)]:
            return found
    # All of a launch's flags may be unknown.
    return [one for one in script.launches if Flags.of(one.words, script.marks).open_mark][-1:]


def _arguments(script: Script, launch: Launch) -> Arguments:
    words, marks = launch.words, script.marks
    shape = next((at for at, word in enumerate(words) if SHAPE_FLAG.search(word)), len(words))
    programs = [at for at in range(shape) if _PROGRAM.fullmatch(as_in_bash(words[at]))]
    flags = Flags.of(words[programs[0] + 1 :] if programs else words, marks)
    arguments = _from_flags(flags)
    if programs:
        arguments.program = program_name(words[programs[0]])
    _count_gpus(arguments, words[: programs[0] if programs else shape], launch.variables)
    config = script.files.get(as_in_bash(flags.values.get("deepspeed_config", "")), "")
    if stage := _STAGE_IN_JSON.search(config):
        arguments.values["zero_optimization_stage"] = stage[1]
    arguments.settings = launch.settings()
    return arguments


def _count_gpus(arguments: Arguments, launcher: list[str], variables: Variables) -> None:
    try:
        gpus, notes = processes(launcher, variables)
    except InputError as error:
        cause = f"the count of GPUs is unknown: {error}"
        arguments.unknown["world_size"] = f"{cause} Or give it as gpus=, or --gpus."
    else:
        arguments.values |= {"world_size": str(gpus)} if gpus else {}
        arguments.notes += notes


def _from_flags(flags: Flags) -> Arguments:
    explained, arguments = flags.marks.explained, Arguments({}, is_log=False)
    if flags.open_mark:
        raise InputError(f"the launch may have more flags: it needs {explained(flags.open_mark)}")
    taken_as_empty = []
    for name, value in flags.values.items():
        arguments.values[name] = " ".join(UNKNOWN.sub("?", as_in_bash(value)).split())
        if unknown := UNKNOWN.search(value):
            arguments.unknown[name] = f"{flag_of(name)} needs {explained(unknown[0])}"
        if unset := UNSET.findall(value):
            arguments.unset[name] = f"{flag_of(name)} needs {explained(unset[0])}"
            taken_as_empty += unset * (not _NAMES_A_FILE.fullmatch(name))
    if names := dict.fromkeys(f"${flags.marks[mark].variable}" for mark in taken_as_empty):
        arguments.notes.append(f"The script does not set {', '.join(names)}, taken to be empty.")
    return arguments


def _of_variables(script: Script) -> Arguments:
    """A part of a script may only put the flags into variables."""
    variables = script.shell.variables
    texts = (" ".join(variables.words(name)) for name in variables.values)
    held = [text for text in texts if "--" in text]
    is_a_part = not (script.launches or script.shell.exit_line)
    if not (is_a_part and any(map(SHAPE_FLAG.search, held))):
        raise InputError(_why_no_launch(script))
    parts = [Flags.of(text.split(), script.marks) for text in held]
    arguments = _from_flags(Flags.of(" ".join(held).split(), script.marks))
    for name, value in ((name, one.values[name]) for one in parts for name in one.values):
        if as_in_bash(value).strip() != arguments.values[name]:
            arguments.unknown.setdefault(
                name, f"the variables differ in {flag_of(name)}. Give the launch too."
            )
    _count_gpus(arguments, " ".join(held).split(), variables)
    arguments.notes.append("No command has the flags, so those of all variables are read.")
    return arguments


def _why_no_launch(script: Script) -> str:
    if stray := script.stray_flags:
        return f"the flags on line {stray[0][0]} are no part of a command. {_CONTINUE_IT}"
    line = script.shell.exit_line
    cause = (
        f"it exits on line {line}, before any launch"
        if line
        else "no command that it runs has --num-layers"
    )
    return f"{cause}. Give its arguments and variables as args= and env=, or --arg and --env."


def _notes(script: Script) -> list[str]:
    variables = script.shell.variables
    notes = [
        f"{name} is unknown since line {line}, and is taken from env."
        for name, line in variables.stood_in.items()
    ]
    if missing := script.marks.missing_argument():
        notes.append(missing.strip())
    if script.faulty_line:
        notes.append(f"Line {script.faulty_line} is not understood, and reading stopped there.")
    return notes


def _from_line(script: Script, text: str) -> str:
    return "\n".join(text.split("\n")[script.faulty_line :])


def _shown(name: str) -> str:
    return "their count of GPUs" if name == "world_size" else flag_of(name)
