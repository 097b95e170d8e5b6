"""Decides the tests in a script, where that is possible without running it."""

import operator
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import groupby, pairwise

from tree_sitter import Node

from railsim._base.errors import InputError
from railsim.formats.jobs.shell.arithmetic import calculate
from railsim.formats.jobs.shell.unknowns import UNKNOWN, drop_unset_marks
from railsim.formats.jobs.shell.variables import ShellVariables
from railsim.formats.jobs.shell.words import WordExpander

ShellAnswer = bool | None
"""Whether a test or a command succeeds. It is None if only running the script would tell."""

_NUMBER_COMPARISONS = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_TEXT_COMPARISONS = ("=", "==", "!=")
_NUMBER = re.compile(r"\s*[-+]?\d{1,18}\s*")
_COMPOUND = ("binary_expression", "unary_expression")


def evaluate_test(test: Node, variables: ShellVariables) -> ShellAnswer:
    """Decides `[ ... ]` or `[[ ... ]]`."""
    opening, *inside, closing = test.children
    if opening.type == "[":
        return evaluate_test_words(
            WordExpander(test, variables).words(opening.end_byte, closing.start_byte)
        )
    terms = [*_flatten_terms(inside)]
    return any_of(
        all_of(_in_double_brackets(clause, variables) for clause in _split_terms(disjunct, "&&"))
        for disjunct in _split_terms(terms, "||")
    )


def evaluate_test_words(words: list[str]) -> ShellAnswer:
    """Decides `[` or `test` from its arguments. A test that bash finds malformed fails."""
    words = [*map(drop_unset_marks, words)]
    if UNKNOWN.search("".join(words)):
        return None
    if len(words) > 4 and {"-a", "-o"} & set(words):
        disjuncts = (_split_words(disjunct, "-a") for disjunct in _split_words(words, "-o"))
        answers = [[*map(_evaluate_clause, disjunct)] for disjunct in disjuncts]
        # A clause that cannot be decided may be malformed, which would fail the whole test.
        is_decided = all(None not in disjunct for disjunct in answers)
        return any(map(all, answers)) if is_decided else None
    match words:
        case [] | [_]:
            return any(words)
        case [first, _] if first != "!" and (
            not first.startswith("-") or first in _NUMBER_COMPARISONS
        ):
            return False
        case [left, sign, right] if sign in _NUMBER_COMPARISONS:
            return bool(_evaluate_clause([left, sign, right]))
    return _evaluate_clause(words)


def matches_pattern(text: str, pattern: Node, variables: ShellVariables) -> ShellAnswer:
    """Matches text as `case` and `[[ == ]]` do. Only `*`, `?` and `[abc]` are supported."""
    pieces = WordExpander(pattern, variables).pieces(splits=False)
    unquoted = "".join(piece.text for piece in pieces if piece.kind == "bare")
    glob = "".join(
        piece.text if piece.kind == "bare" else re.sub(r"[*?[]", r"[\g<0>]", piece.text)
        for piece in pieces
    )
    if UNKNOWN.search(text + glob) or re.search(r"\[(?![\w-]+\])|[(\\\s]", unquoted):
        return None
    return fnmatchcase(drop_unset_marks(text), drop_unset_marks(glob))


def any_of(answers: Iterable[ShellAnswer]) -> ShellAnswer:
    distinct = set(answers)
    if True in distinct:
        return True
    return None if None in distinct else False


def all_of(answers: Iterable[ShellAnswer]) -> ShellAnswer:
    return negated(any_of(map(negated, answers)))


def negated(answer: ShellAnswer) -> ShellAnswer:
    return None if answer is None else not answer


def _evaluate_clause(words: list[str]) -> ShellAnswer:
    match words:
        case [left, sign, right] if sign in _TEXT_COMPARISONS:
            return left != right if sign == "!=" else left == right
        case [left, sign, right] if sign in _NUMBER_COMPARISONS:
            are_numbers = _NUMBER.fullmatch(left) and _NUMBER.fullmatch(right)
            return bool(_NUMBER_COMPARISONS[sign](int(left), int(right))) if are_numbers else None
        case ["-n" | "-z" as sign, text]:
            return bool(text) if sign == "-n" else not text
        case ["!", *rest]:
            return negated(_evaluate_clause(rest))
        case [text] if not text.startswith(("-", "(", ")")):
            return bool(text)
    return None


def _in_double_brackets(terms: list[Node], variables: ShellVariables) -> ShellAnswer:
    if terms and terms[0].type == "!":
        return negated(_in_double_brackets(terms[1:], variables))
    is_spaced = all(term.end_byte < following.start_byte for term, following in pairwise(terms))
    if not is_spaced or any(term.type == "parenthesized_expression" for term in terms):
        return None
    words = [drop_unset_marks(WordExpander(term, variables).text()) for term in terms]
    match words:
        case [text, sign, _] if sign in _TEXT_COMPARISONS:
            answer = matches_pattern(text, terms[2], variables)
            return negated(answer) if sign == "!=" else answer
        case [left, sign, right] if sign in _NUMBER_COMPARISONS:
            # In `[[ ]]` both sides are arithmetic. A malformed side ends only the test.
            with suppress(InputError):
                left, right = (
                    drop_unset_marks(calculate(side, variables)) for side in (left, right)
                )
                return _evaluate_clause([left, sign, right])
            return None
    return None if UNKNOWN.search("".join(words)) else _evaluate_clause(words)


def _flatten_terms(nodes: Iterable[Node]) -> Iterable[Node]:
    """Flattens a test into its terms, since the grammar does not group them as bash does."""
    for node in nodes:
        yield from _flatten_terms(node.children) if node.type in _COMPOUND else [node]


def _split_terms(terms: list[Node], separator: str) -> list[list[Node]]:
    groups = groupby(terms, lambda term: term.type == separator)
    return [list(group) for is_separator, group in groups if not is_separator]


def _split_words(words: list[str], separator: str) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    for word in words:
        if word == separator:
            groups.append([])
        else:
            groups[-1].append(word)
    return groups
