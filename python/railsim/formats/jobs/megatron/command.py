"""Finds Megatron's arguments in a launch script, and the number of GPUs that its launcher uses."""

import re
from collections.abc import Mapping, Sequence

from railsim._base.errors import InputError
from railsim.formats.jobs.launch.flag_words import CommandFlags
from railsim.formats.jobs.launch.processes import count_processes
from railsim.formats.jobs.launch.script import LaunchCommand, LaunchScript
from railsim.formats.jobs.megatron.arguments import MegatronArguments, as_flag
from railsim.formats.jobs.shell.unknowns import UNKNOWN, UNSET, drop_unset_marks, program_name
from railsim.formats.jobs.shell.variables import ShellVariables

SHAPE_FLAG = re.compile(r"--(?:num[-_]layers|hidden[-_]size)\b(?!-)")
"""Matches a flag of the model's shape, by which a command of Megatron's is recognized."""
_BATCH_FLAG = re.compile(r"--(?:micro[-_])?batch[-_]size")
# Any Python file, except the launchers `run.py` and `launch.py`.
_TRAINING_PROGRAM = re.compile(r"(?!--)(?!(?:.*/)?(?:run|launch)\.py).*\.py")
# The value of such a flag does not affect the job's speed, so an unset variable in it is harmless.
_PATH_OR_NAME_FLAG = re.compile(r".*(?:path|paths|dir|file|model|save|load|name|project|config)")
_BACKSLASH_ADVICE = (
    "End the line before it with a backslash, and put no space or comment after that."
)
_ZERO_STAGE_IN_JSON = re.compile(r'"stage"\s*:\s*(?P<stage>\d)')


def read_command(text: str, args: Sequence[str], env: Mapping[str, str]) -> MegatronArguments:
    """Reads the arguments with which a script or a pasted command launches Megatron.

    If the script may launch several jobs, the arguments in which they differ are unknown.
    """
    script = LaunchScript(text, args, env, _may_be_a_launch)
    launches = _training_launches(script)
    if script.unparsed_line:
        unread_text = "\n".join(text.split("\n")[script.unparsed_line :])
        if not launches or SHAPE_FLAG.search(unread_text):
            raise InputError(
                f"line {script.unparsed_line} is not understood, and may change the job. Correct "
                "it, or give the run's log."
            )
    arguments = _common_arguments(script, launches) if launches else _arguments_in_variables(script)
    for stray in script.stray_flags:
        for name in CommandFlags.parse(stray.words, script.marks).values:
            arguments.unknown_errors[name] = (
                f"{as_flag(name)} on line {stray.line} is not part of the launch. "
                f"{_BACKSLASH_ADVICE}"
            )
    arguments.notes += _script_notes(script)
    return arguments


def _may_be_a_launch(command: str) -> bool:
    return ".py" in command or bool(SHAPE_FLAG.search(command))


def _training_launches(script: LaunchScript) -> list[LaunchCommand]:
    """Picks the launches that train the model.

    A script may also convert a checkpoint, with the same flags for the model's shape. So the
    launches that have a batch size are preferred.
    """
    with_shape = []
    with_shape_and_batch = []
    for launch in script.launches:
        text = script.marks.with_alternatives(" ".join(launch.words))
        if SHAPE_FLAG.search(text):
            with_shape.append(launch)
            if _BATCH_FLAG.search(text):
                with_shape_and_batch.append(launch)
    if with_shape:
        return with_shape_and_batch or with_shape
    # All flags of the launch may be hidden in an unknown value.
    with_unknown_flags = [
        launch
        for launch in script.launches
        if CommandFlags.parse(launch.words, script.marks).unknown_flags_mark
    ]
    return with_unknown_flags[-1:]


def _common_arguments(script: LaunchScript, launches: list[LaunchCommand]) -> MegatronArguments:
    """Returns the first launch's arguments, and makes unknown any that another launch changes."""
    arguments, *others = [_launch_arguments(script, launch) for launch in launches]
    for launch, other in zip(launches[1:], others, strict=True):
        arguments.unknown_errors |= other.unknown_errors
        for name in arguments.values | other.values:
            if arguments.values.get(name) != other.values.get(name):
                difference = "their count of GPUs" if name == "world_size" else as_flag(name)
                arguments.unknown_errors[name] = (
                    f"the launches on lines {launches[0].line} and {launch.line} differ in "
                    f"{difference}. Give the command or the log of just one launch."
                )
    return arguments


def _launch_arguments(script: LaunchScript, launch: LaunchCommand) -> MegatronArguments:
    """Reads one launch, which is a launcher, then a Python program, then the program's flags."""
    words = launch.words
    shape_index = next((i for i, word in enumerate(words) if SHAPE_FLAG.search(word)), len(words))
    program_index = next(
        (i for i in range(shape_index) if _TRAINING_PROGRAM.fullmatch(drop_unset_marks(words[i]))),
        None,
    )
    if program_index is None:
        launcher_words = words[:shape_index]
        flag_words = words
        program = ""
    else:
        launcher_words = words[:program_index]
        flag_words = words[program_index + 1 :]
        program = program_name(words[program_index])
    flags = CommandFlags.parse(flag_words, script.marks)
    arguments = _arguments_from_flags(flags)
    arguments.program = program
    _add_world_size(arguments, launcher_words, launch.variables)
    deepspeed_file = drop_unset_marks(flags.values.get("deepspeed_config", ""))
    if zero := _ZERO_STAGE_IN_JSON.search(script.files.get(deepspeed_file, "")):
        arguments.values["zero_optimization_stage"] = zero["stage"]
    arguments.environment = launch.environment()
    return arguments


def _add_world_size(
    arguments: MegatronArguments, launcher_words: list[str], variables: ShellVariables
) -> None:
    """Records the number of GPUs. If that is unknown, the error waits, since `gpus` may give it."""
    try:
        gpus, notes = count_processes(launcher_words, variables)
    except InputError as error:
        arguments.unknown_errors["world_size"] = (
            f"the count of GPUs is unknown: {error} You can give the count as gpus=, or --gpus."
        )
        return
    if gpus:
        arguments.values["world_size"] = str(gpus)
    arguments.notes += notes


def _arguments_from_flags(flags: CommandFlags) -> MegatronArguments:
    marks = flags.marks
    if flags.unknown_flags_mark:
        raise InputError(
            f"the launch may have more flags: it needs {marks.explain(flags.unknown_flags_mark)}"
        )
    arguments = MegatronArguments({}, is_log=False)
    taken_as_empty = []
    for name, value in flags.values.items():
        arguments.values[name] = " ".join(UNKNOWN.sub("?", drop_unset_marks(value)).split())
        flag = as_flag(name)
        if unknown := UNKNOWN.search(value):
            arguments.unknown_errors[name] = f"{flag} needs {marks.explain(unknown.group())}"
        if unset_marks := UNSET.findall(value):
            arguments.unset_errors[name] = f"{flag} needs {marks.explain(unset_marks[0])}"
            if not _PATH_OR_NAME_FLAG.fullmatch(name):
                taken_as_empty += unset_marks
    if names := dict.fromkeys(f"${marks[mark].variable}" for mark in taken_as_empty):
        arguments.notes.append(
            f"These variables are not set, and are taken to be empty: {', '.join(names)}."
        )
    return arguments


def _arguments_in_variables(script: LaunchScript) -> MegatronArguments:
    """Reads a fragment of a script that puts the flags into variables but launches nothing."""
    marks = script.marks
    variables = script.process.variables
    values = (" ".join(variables.words(name)) for name in variables.values)
    flag_texts = [value for value in values if "--" in value]
    is_fragment = not (script.launches or script.process.exit_line)
    if not (is_fragment and any(map(SHAPE_FLAG.search, flag_texts))):
        raise InputError(_why_no_launch(script))
    flags_by_variable = [CommandFlags.parse(text.split(), marks) for text in flag_texts]
    all_words = " ".join(flag_texts).split()
    arguments = _arguments_from_flags(CommandFlags.parse(all_words, marks))
    for flags in flags_by_variable:
        for name, value in flags.values.items():
            if drop_unset_marks(value).strip() != arguments.values[name]:
                arguments.unknown_errors.setdefault(
                    name, f"the variables differ in {as_flag(name)}. Give the launch command too."
                )
    _add_world_size(arguments, all_words, variables)
    arguments.notes.append(
        "The script has no launch command, so the flags in all of its variables are read."
    )
    return arguments


def _why_no_launch(script: LaunchScript) -> str:
    if script.stray_flags:
        line = script.stray_flags[0].line
        return f"the flags on line {line} are not part of a command. {_BACKSLASH_ADVICE}"
    if script.process.exit_line:
        cause = f"the script exits on line {script.process.exit_line}, before any launch"
    else:
        cause = "the script runs no command that has --num-layers"
    return f"{cause}. Give its arguments and variables as args= and env=, or --arg and --env."


def _script_notes(script: LaunchScript) -> list[str]:
    notes = [
        f"{name} is unknown since line {line}, so its value is taken from env."
        for name, line in script.process.variables.supplied_since.items()
    ]
    if hint := script.marks.missing_argument_hint():
        notes.append(hint)
    if script.unparsed_line:
        notes.append(f"Line {script.unparsed_line} is not understood, and reading stopped there.")
    return notes
