"""Evaluates the shell's arithmetic, which has C's operators, on decimal whole numbers."""

import operator
import re
from collections.abc import Callable

from railsim._base.errors import InputError
from railsim.formats.jobs.shell.unknowns import (
    UNKNOWN,
    UNSET,
    VALUE_WITHOUT_FLAGS,
    drop_unset_marks,
    excerpt,
)
from railsim.formats.jobs.shell.variables import VARIABLE_NAME, ShellVariables

DECIMAL = re.compile(r"-?(?:0|[1-9]\d{0,17})")
_TOKEN = re.compile(r"\w+|\*\*|<<|>>|[<>=!]=|&&|\|\||\S")
_SUPPORTED_EXPRESSION = re.compile(r"(?:\s|[-+*/%()<>=!&|^~?:]|\b(?:0|[1-9]\d{0,17})\b)*+")
_ASSIGNING_OPERATOR = re.compile(r"(?<![<>=!])=(?!=)|<<=|>>=|\+\+|--")
_ASSIGNMENT = re.compile(r"\s*(?P<name>[A-Za-z_]\w*)\s*(?P<sign>[-+*/]?)=(?!=)(?P<right>[^=,]*)")
_LARGEST = 2**63 - 1


def _divide(left: int, right: int) -> int:
    """Divides as C does, rounding towards zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _checked_exponent(number: int) -> int:
    """Refuses a shift or a power that does not fit in 64 bits."""
    if not 0 <= number < 64:
        raise ArithmeticError
    return number


# The binary operators, from the lowest precedence to the highest.
_PRECEDENCE_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {
        "<<": lambda left, by: left << _checked_exponent(by),
        ">>": lambda left, by: left >> _checked_exponent(by),
    },
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda left, by: left - by * _divide(left, by)},
    {"**": lambda base, power: base ** _checked_exponent(power)},
)
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}


def calculate(expression: str, variables: ShellVariables) -> str:
    """Evaluates an expression whose `$` expansions are already made. The result may be a mark.

    One assignment with `=`, `+=`, `-=`, `*=` or `/=` is followed. Any other way to assign makes
    all variables of the expression unknown.
    """
    marks = variables.marks
    plain = drop_unset_marks(expression)
    if (assignment := _ASSIGNMENT.fullmatch(plain)) and not _ASSIGNING_OPERATOR.search(
        assignment["right"]
    ):
        name, sign, right = assignment.groups()
        value = calculate(f"{name} {sign} ({right})" if sign else right, variables)
        variables.assign(name, value)
        return value
    if _ASSIGNING_OPERATOR.search(plain):
        return _unknown_result(plain, variables)
    unset_marks = UNSET.findall(expression)

    def substitute(name: re.Match[str]) -> str:
        text = variables.text(name.group())
        if text is None:
            text = marks.unset(name.group())
        unset_marks.extend(UNSET.findall(text))
        number = drop_unset_marks(text).strip() or "0"
        if DECIMAL.fullmatch(number) or UNKNOWN.search(number):
            return f"({number})"
        # Bash would evaluate any other text as a further expression.
        return _unknown_result(number, variables)

    substituted = VARIABLE_NAME.sub(substitute, plain)
    if unknown := UNKNOWN.search(substituted):
        return marks.derived_from(unknown.group(), VALUE_WITHOUT_FLAGS)
    if not _SUPPORTED_EXPRESSION.fullmatch(substituted):
        return _unknown_result(plain, variables)
    try:
        number = _evaluate(_TOKEN.findall(substituted) or ["0"])
    except (ArithmeticError, IndexError, ValueError):
        # Bash would drop the rest of the statement, and so would not run the intended job.
        cause = f"It needs {marks.explain(unset_marks[0])}" if unset_marks else "Correct it."
        raise InputError(
            f"line {marks.line}: {excerpt(expression)!r} cannot be calculated. {cause}"
        ) from None
    # The result keeps the mark of an unset variable, so that a later error can name the variable.
    return f"{number}{unset_marks[0]}" if unset_marks else str(number)


def is_nonzero(expression: str, variables: ShellVariables) -> bool | None:
    """Whether `let` or `(( ))` succeeds on an expression, or None if its value is unknown."""
    value = drop_unset_marks(calculate(expression, variables))
    return None if UNKNOWN.search(value) else value != "0"


def _unknown_result(expression: str, variables: ShellVariables) -> str:
    """Returns a mark for the value, and makes unknown any variable that may be assigned."""
    mark = variables.marks.unknown(f"calculates {excerpt(expression)}", VALUE_WITHOUT_FLAGS)
    if _ASSIGNING_OPERATOR.search(expression):
        variables.forget(VARIABLE_NAME.findall(expression), mark)
    return mark


def _evaluate(tokens: list[str]) -> int:
    """Evaluates tokens by recursive descent. It pops each token off the end of a reversed list."""
    waiting = ["end", *reversed(tokens)]

    def ternary(closing: str) -> int:
        value = binary(0)
        if waiting[-1] == "?":
            waiting.pop()
            if_true = ternary(":")
            if_false = ternary(closing)
            return if_true if value else if_false
        if waiting.pop() != closing:
            raise ValueError(closing)
        return value

    def binary(level: int) -> int:
        if level == len(_PRECEDENCE_LEVELS):
            return operand()
        value = binary(level + 1)
        while (sign := waiting[-1]) in _PRECEDENCE_LEVELS[level]:
            waiting.pop()
            # Only powers group from the right.
            right = binary(level if sign == "**" else level + 1)
            value = int(_PRECEDENCE_LEVELS[level][sign](value, right))
            if abs(value) > _LARGEST:
                raise OverflowError
        return value

    def operand() -> int:
        token = waiting.pop()
        if token in _UNARY:
            return int(_UNARY[token](operand()))
        return ternary(")") if token == "(" else int(token)

    return ternary("end")
