"""Reads what a session's sandbox has answered. Its own code can write these bytes, so malformed ones read as none."""

import contextlib
from typing import Any, Literal, NamedTuple

from hw_spec.errors import InputError
from hw_spec.tree import Change
from hw_spec.wire import WireModel, load_json

_KINDS: dict[bytes, Literal["added", "modified", "deleted"]] = {b"a": "added", b"m": "modified", b"d": "deleted"}


class CellError(WireModel):
    """The exception that a `python` call raised."""

    name: str
    value: str
    traceback: str


class CellAnswer(WireModel):
    #: Jupyter MIME bundles: one for the last expression, each `display()` and each figure.
    results: list[dict[str, Any]]
    #: How many of their forms were left out, for size or for not being JSON.
    results_omitted: int
    error: CellError | None


class Changes(NamedTuple):
    listed: list[Change]
    omitted: int


def read_object(data: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(InputError):
        if isinstance(value := load_json(data), dict):
            return value
    return None


def read_cell(data: bytes) -> CellAnswer:
    with contextlib.suppress(InputError):
        return CellAnswer.from_json(data)
    return CellAnswer(results=[], results_omitted=0, error=None)


def read_changes(data: bytes) -> Changes | None:
    """Records that each end in a NUL: a kind's letter and a path, and last `+` and how many more there are."""
    try:
        *records, count, _ = data.split(b"\0")
        listed = [Change(path=each[1:].decode(errors="replace"), kind=_KINDS[each[:1]]) for each in records]
        return Changes(sorted(listed, key=lambda change: change.path), int(count))
    except (ValueError, KeyError):
        return None
