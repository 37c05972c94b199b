"""Keeps untrusted text inert in terminals, logs and messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# Control characters other than tab and newline, bidirectional overrides, and lone surrogates.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """`text` with everything that a terminal would obey spelled as an escape."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def encodable(text: str) -> str:
    """`text` with its lone surrogates spelled as escapes. A path that is not UTF-8 has them, and so no JSON form."""
    return text.encode(errors="backslashreplace").decode()


def quoted(text: str, limit: int = 80) -> str:
    """A short, one-line quotation for a message."""
    return repr(text[:limit]) + ("..." if len(text) > limit else "")


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The nearest valid name, or else all of them."""
    names = sorted(valid)
    if near := get_close_matches(wrong[:80], names, n=1):
        return f"did you mean {near[0]!r}?"
    return f"use one of: {', '.join(names)}" if names else "there is none to choose from"
