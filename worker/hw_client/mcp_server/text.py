"""Puts the sandbox's text into an answer: bounded, inert, and never to be taken for the answer's own words."""

import json
import re
from collections.abc import Sequence

from hw_spec.text import inert

_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_PLAIN_NAME = re.compile(r"[\w./@+=~-]+")
#: A fence is longer than any row of backticks inside it, so such a row must be bounded too.
_MANY_BACKTICKS = re.compile("`{40,}")
_NAME_MAX_BYTES = 200


def clip(text: str, max_bytes: int) -> str:
    """The start and the end, cut between lines where that loses little."""
    if len(data := text.encode()) <= max_bytes:
        return text
    start, end = data[: max_bytes // 2], data[-(max_bytes // 2) :]
    if (cut := start.rfind(b"\n")) > len(start) * 3 // 4:
        start = start[:cut]
    if 0 <= (cut := end.find(b"\n")) < len(end) // 4:
        end = end[cut + 1 :]
    return f"{start.decode(errors='ignore')}\n[... cut ...]\n{end.decode(errors='ignore')}"


def content(text: str) -> str:
    return inert(text.replace("\r\n", "\n"))


def output(text: str) -> str:
    """What a program has printed, without its colours."""
    return content(_COLOURS.sub("", text))


def fenced(text: str) -> str:
    text = _MANY_BACKTICKS.sub(lambda row: f"[{len(row[0])} backticks]", inert(text)).removesuffix("\n")
    fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence}\n{text}\n{fence}"


def line(text: str, max_bytes: int = 1500) -> str:
    return " ".join(clip(inert(text), max_bytes).split())


def name(path: str, max_bytes: int = _NAME_MAX_BYTES) -> str:
    """A file's name, in quotes unless it is plain."""
    shown = path if _PLAIN_NAME.fullmatch(path) else inert(json.dumps(path, ensure_ascii=False))
    return " ".join(clip(shown, max_bytes).splitlines())


def names(paths: Sequence[str], max_bytes: int = 500) -> str:
    shown: list[str] = []
    for path in map(name, paths):
        if (max_bytes := max_bytes - len(path.encode()) - 2) < 0:
            break
        shown.append(path)
    return ", ".join(shown) + (f" and {len(paths) - len(shown)} more" if len(shown) < len(paths) else "")
