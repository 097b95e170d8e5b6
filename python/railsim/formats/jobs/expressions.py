"""Evaluates Megatron's layer patterns, such as `[0]*3+[1]*58`, without running them as Python."""

import ast
import operator
from collections.abc import Callable
from typing import Any

_MAX_TEXT_LENGTH = 100_000
_MAX_LIST_LENGTH = 100_000
_MAX_NUMBER = 2**63
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def evaluate_pattern(text: str) -> int | list[int] | None:
    """Evaluates `+`, `-` and `*` on whole numbers and on lists of whole numbers.

    It returns None for any other text, and for a result that is too large.

    Example:
        >>> evaluate_pattern("[0] + [1] * 3")
        [0, 1, 1, 1]
    """
    if len(text) >= _MAX_TEXT_LENGTH:
        return None
    try:
        return _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return None


def _evaluate(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.List(elts=entries) | ast.Tuple(elts=entries):
            return [operator.index(_evaluate(entry)) for entry in entries]  # type: ignore[arg-type]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _apply(ast.Sub(), 0, _evaluate(operand))
        case ast.BinOp(left, op, right):
            return _apply(op, _evaluate(left), _evaluate(right))
    raise ValueError(node)


def _apply(op: ast.AST, left: Any, right: Any) -> int | list[int]:
    """Applies an operator, after checking that the result cannot fill the memory."""
    left_size, right_size = (
        len(side) if isinstance(side, list) else abs(side) for side in (left, right)
    )
    size = left_size * right_size if isinstance(op, ast.Mult) else left_size + right_size
    limit = _MAX_LIST_LENGTH if list in (type(left), type(right)) else _MAX_NUMBER
    if type(op) not in _OPERATORS or size > limit:
        raise ValueError(op)
    result = _OPERATORS[type(op)](left, right)
    return result if isinstance(result, list) else int(result)
