"""Makes users' text safe to show in a terminal, a web page or a chart."""

import re
from collections import Counter
from collections.abc import Iterable

COLOUR_CODE = r"\x1b\[[\d;]*[A-Za-z]"
"""The pattern of an ANSI colour code, which a log copied from a terminal may still hold."""

# Control codes other than tab and newline, the marks that reverse the order of text, and the
# halves of characters that Python makes of a file name in another encoding.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    r"""The text with each character that a terminal would obey spelled out, as in `\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def safe_in_script(json_text: str) -> str:
    """Escapes JSON so that no text in it can end the `<script>` element around it."""
    return json_text.replace("<", "\\u003c")


def made_unique(names: Iterable[str]) -> list[str]:
    """Numbers the names that repeat, so that "a", "a" becomes "a", "a (2)"."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct
