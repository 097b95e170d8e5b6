"""Works out sums of whole numbers and of lists, such as `[0]*3+[1]*58`, without running them."""

import ast
import operator
from collections.abc import Callable
from typing import Any

_MAX_TEXT, _MAX_ENTRIES, _MAX_NUMBER = 100_000, 100_000, 2**63
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def evaluated(text: str) -> int | list[int] | None:
    """None if it is no such sum, or if its result is too large."""
    try:
        return _value(ast.parse(text.strip(), mode="eval").body) if len(text) < _MAX_TEXT else None
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return None


def _value(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.List(elts=entries) | ast.Tuple(elts=entries):
            return [operator.index(_value(entry)) for entry in entries]  # type: ignore[arg-type]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _applied(ast.Sub(), 0, _value(operand))
        case ast.BinOp(left, op, right):
            return _applied(op, _value(left), _value(right))
    raise ValueError(node)


def _applied(op: ast.AST, left: Any, right: Any) -> int | list[int]:
    sizes = [len(side) if isinstance(side, list) else abs(side) for side in (left, right)]
    size = sizes[0] * sizes[1] if isinstance(op, ast.Mult) else sum(sizes)
    most = _MAX_ENTRIES if list in (type(left), type(right)) else _MAX_NUMBER
    if type(op) not in _OPERATORS or size > most:
        raise ValueError(op)
    result = _OPERATORS[type(op)](left, right)
    return result if isinstance(result, list) else int(result)
