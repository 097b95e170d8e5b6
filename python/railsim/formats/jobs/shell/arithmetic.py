"""The shell's arithmetic on decimal whole numbers, with C's operators and their precedence."""

import operator
import re
from collections.abc import Callable

from railsim._base.errors import InputError
from railsim.formats.jobs.shell.unknowns import PLAIN, UNKNOWN, UNSET, as_in_bash, excerpt
from railsim.formats.jobs.shell.variables import NAME, Variables

DECIMAL = re.compile(r"-?(?:0|[1-9]\d{0,17})")
_TOKEN = re.compile(r"\w+|\*\*|<<|>>|[<>=!]=|&&|\|\||\S")
_FOLLOWED = re.compile(r"(?:\s|[-+*/%()<>=!&|^~?:]|\b(?:0|[1-9]\d{0,17})\b)*+")
_ASSIGNS = re.compile(r"(?<![<>=!])=(?!=)|<<=|>>=|\+\+|--")
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*)\s*([-+*/]?)=(?!=)([^=,]*)")
_LARGEST = 2**63 - 1


def _divided(left: int, right: int) -> int:
    """C rounds towards zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _small(number: int) -> int:
    if not 0 <= number < 64:
        raise ArithmeticError
    return number


# From the loosest to the tightest.
_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, by: left << _small(by), ">>": lambda left, by: left >> _small(by)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divided, "%": lambda left, by: left - by * _divided(left, by)},
    {"**": lambda base, power: base ** _small(power)},
)
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}


def calculated(expression: str, variables: Variables) -> str:
    """The value of an expression whose `$` expansions are made.

    One assignment with `=`, `+=`, `-=`, `*=` or `/=` is followed. Any other way to assign makes
    all variables of the expression unknown.
    """
    marks, plain = variables.marks, as_in_bash(expression)
    if (assignment := _ASSIGNMENT.fullmatch(plain)) and not _ASSIGNS.search(assignment[3]):
        name, sign, right = assignment.groups()
        value = calculated(f"{name} {sign} ({right})" if sign else right, variables)
        variables.assign(name, value)
        return value
    if _ASSIGNS.search(plain):
        return _not_followed(plain, variables)
    unset = UNSET.findall(expression)

    def value_of(name: re.Match[str]) -> str:
        text = variables.text(name[0])
        text = marks.unset(name[0]) if text is None else text
        unset.extend(UNSET.findall(text))
        number = as_in_bash(text).strip() or "0"
        if DECIMAL.fullmatch(number) or UNKNOWN.search(number):
            return f"({number})"
        # Bash calculates any other text in turn.
        return _not_followed(number, variables)

    numbers = NAME.sub(value_of, plain)
    if unknown := UNKNOWN.search(numbers):
        return marks.derived(unknown[0], PLAIN)
    if not _FOLLOWED.fullmatch(numbers):
        return _not_followed(plain, variables)
    try:
        return f"{_value(_TOKEN.findall(numbers) or ['0'])}{''.join(unset[:1])}"
    except (ArithmeticError, IndexError, ValueError):
        # Bash would drop the rest of the statement, and what follows from that is not the job.
        cause = f"It needs {marks.explained(unset[0])}" if unset else "Correct it."
        raise InputError(
            f"line {marks.line}: {excerpt(expression)!r} cannot be calculated. {cause}"
        ) from None


def is_true(expression: str, variables: Variables) -> bool | None:
    """As `let` and `(( ))` judge an expression. None if its value is unknown."""
    value = as_in_bash(calculated(expression, variables))
    return None if UNKNOWN.search(value) else value != "0"


def _not_followed(expression: str, variables: Variables) -> str:
    mark = variables.marks.unknown(f"calculates {excerpt(expression)}", PLAIN)
    if _ASSIGNS.search(expression):
        variables.forget(NAME.findall(expression), mark)
    return mark


def _value(tokens: list[str]) -> int:
    """Reads the tokens by recursive descent, taking each off the end of the reversed list."""
    waiting = ["end", *reversed(tokens)]

    def choice(closing: str) -> int:
        value = binary(0)
        if waiting[-1] == "?":
            waiting.pop()
            if_so, otherwise = choice(":"), choice(closing)
            return if_so if value else otherwise
        if waiting.pop() != closing:
            raise ValueError(closing)
        return value

    def binary(level: int) -> int:
        if level == len(_LEVELS):
            return operand()
        value = binary(level + 1)
        while (sign := waiting[-1]) in _LEVELS[level]:
            waiting.pop()
            # Only powers group from the right.
            value = int(_LEVELS[level][sign](value, binary(level + (sign != "**"))))
            if abs(value) > _LARGEST:
                raise OverflowError
        return value

    def operand() -> int:
        token = waiting.pop()
        if token in _UNARY:
            return int(_UNARY[token](operand()))
        return choice(")") if token == "(" else int(token)

    return choice("end")
