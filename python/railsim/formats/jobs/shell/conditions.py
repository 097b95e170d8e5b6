"""Decides a script's tests. None stands for an answer that only running it would give."""

import operator
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import groupby, pairwise

from tree_sitter import Node

from railsim._base.errors import InputError
from railsim.formats.jobs.shell.arithmetic import calculated
from railsim.formats.jobs.shell.unknowns import UNKNOWN, as_in_bash
from railsim.formats.jobs.shell.variables import Variables
from railsim.formats.jobs.shell.words import Expansion

_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_OF_TEXTS = ("=", "==", "!=")
_NUMBER = re.compile(r"\s*[-+]?\d{1,18}\s*")
_COMPOUND = ("binary_expression", "unary_expression")


def tested(test: Node, variables: Variables) -> bool | None:
    """Of `[ ... ]` or `[[ ... ]]`."""
    opening, *inside, closing = test.children
    if opening.type == "[":
        return holds(Expansion(test, variables).words(opening.end_byte, closing.start_byte))
    terms = [*_terms(inside)]
    return any_of(
        all_of(_in_double_brackets(clause, variables) for clause in _split(option, "&&"))
        for option in _split(terms, "||")
    )


def holds(words: list[str]) -> bool | None:
    """Of the arguments of `[` or `test`. A test that bash calls malformed does not hold."""
    words = [*map(as_in_bash, words)]
    if UNKNOWN.search("".join(words)):
        return None
    if len(words) > 4 and {"-a", "-o"} & {*words}:
        options = (_apart(option, "-a") for option in _apart(words, "-o"))
        answers = [[*map(_clause, option)] for option in options]
        # One malformed clause fails the whole test.
        is_sound = all(None not in option for option in answers)
        return any(map(all, answers)) if is_sound else None
    match words:
        case [] | [_]:
            return any(words)
        case [first, _] if first != "!" and (not first.startswith("-") or first in _OF_NUMBERS):
            return False
        case [left, sign, right] if sign in _OF_NUMBERS:
            return bool(_clause([left, sign, right]))
    return _clause(words)


def matches(text: str, pattern: Node, variables: Variables) -> bool | None:
    """As `case` and `[[ == ]]` match. Only `*`, `?` and `[abc]` are followed."""
    pieces = Expansion(pattern, variables).pieces(splits=False)
    bare = "".join(piece.text for piece in pieces if piece.kind == "bare")
    wanted = "".join(
        piece.text if piece.kind == "bare" else re.sub(r"[*?[]", r"[\g<0>]", piece.text)
        for piece in pieces
    )
    if UNKNOWN.search(text + wanted) or re.search(r"\[(?![\w-]+\])|[(\\\s]", bare):
        return None
    return fnmatchcase(as_in_bash(text), as_in_bash(wanted))


def any_of(answers: Iterable[bool | None]) -> bool | None:
    found = {*answers}
    return True if True in found else None if None in found else False


def all_of(answers: Iterable[bool | None]) -> bool | None:
    return negated(any_of(map(negated, answers)))


def negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def _clause(words: list[str]) -> bool | None:
    match words:
        case [left, sign, right] if sign in _OF_TEXTS:
            return (left == right) == (sign != "!=")
        case [left, sign, right] if sign in _OF_NUMBERS:
            are_numbers = _NUMBER.fullmatch(left) and _NUMBER.fullmatch(right)
            return bool(_OF_NUMBERS[sign](int(left), int(right))) if are_numbers else None
        case ["-n" | "-z" as sign, text]:
            return bool(text) == (sign == "-n")
        case ["!", *rest]:
            return negated(_clause(rest))
        case [text] if not text.startswith(("-", "(", ")")):
            return bool(text)
    return None


def _in_double_brackets(terms: list[Node], variables: Variables) -> bool | None:
    if terms and terms[0].type == "!":
        return negated(_in_double_brackets(terms[1:], variables))
    is_spaced = all(a.end_byte < b.start_byte for a, b in pairwise(terms))
    if not is_spaced or any(term.type == "parenthesized_expression" for term in terms):
        return None
    words = [as_in_bash(Expansion(term, variables).text()) for term in terms]
    match words:
        case [text, sign, _] if sign in _OF_TEXTS:
            answer = matches(text, terms[2], variables)
            return negated(answer) if sign == "!=" else answer
        case [left, sign, right] if sign in _OF_NUMBERS:
            # Here the two sides are arithmetic, and one that is malformed ends only the test.
            with suppress(InputError):
                left, right = (as_in_bash(calculated(side, variables)) for side in (left, right))
                return _clause([left, sign, right])
            return None
    return None if UNKNOWN.search("".join(words)) else _clause(words)


def _terms(nodes: Iterable[Node]) -> Iterable[Node]:
    """The grammar does not group a test as bash does, so its grouping is undone."""
    for node in nodes:
        yield from _terms(node.children) if node.type in _COMPOUND else [node]


def _split(terms: list[Node], joint: str) -> list[list[Node]]:
    return [[*run] for is_joint, run in groupby(terms, lambda t: t.type == joint) if not is_joint]


def _apart(words: list[str], joint: str) -> list[list[str]]:
    runs: list[list[str]] = [[]]
    for word in words:
        if word == joint:
            runs.append([])
        else:
            runs[-1].append(word)
    return runs
