"""Writes JSON in pieces. 8 MiB of control characters become 48 MiB of JSON, so a result is never held whole.

Each builder returns a plain value if that is small, and else a `Streamed` that can write the value on demand.
"""

import base64
import codecs
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from hw_spec import hashing
from hw_supervisor.linux.spool import PIECE_BYTES, Spool
from hw_supervisor.locks import Lock
from hw_supervisor.store.index import Files, batches

T = TypeVar("T")
Pieces = Callable[[], Iterator[bytes]]

_FEW_FILES = 64
_COMPACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True)
class Streamed:
    #: Its RFC 8785 form, which is what a receipt seals.
    canonical: Pieces
    #: The form in which it is sent, where that differs.
    wire: Pieces | None = None


def text_and_base64(spool: Spool, is_cut: bool, turn: Lock) -> tuple[object, object]:
    """The bytes as text, and their base64 if they are not UTF-8. A character that a cap cut in two is left out."""
    if not spool.size:
        return "", None
    try:
        for _ in _in_turns(_decoded(spool, "strict", is_cut), turn):
            pass
    except UnicodeDecodeError:
        return _string(lambda: _decoded(spool, "replace", is_cut=False), spool.size), base64_of(spool)
    return _string(lambda: _decoded(spool, "strict", is_cut), spool.size), None


def base64_of(spool: Spool) -> object:
    if not spool.size:
        return ""
    # Pieces whose length is a multiple of three need no padding, so their encodings can be joined.
    return _string(lambda: (base64.b64encode(p).decode() for p in spool.pieces(length=3 * PIECE_BYTES)), spool.size)


def file_list(files: Files) -> object:
    """`[{path, sha256, sizeBytes}]`, sorted by path."""
    paths = sorted(path for path, file in files.items() if file.blob)

    def row(path: str) -> dict[str, object]:
        return {"path": path, "sha256": files[path].sha256, "sizeBytes": files[path].size}

    def pieces() -> Iterator[bytes]:
        rows = ([b",".join(hashing.canonical(row(path)) for path in batch)] for batch in batches(paths))
        return _joined(b"[", rows, b"]")

    return Streamed(pieces) if len(paths) > _FEW_FILES else [row(path) for path in paths]


def mapping(fields: Mapping[str, object]) -> object:
    """An object with ASCII keys, whose values may be streamed."""
    if not any(isinstance(value, Streamed) for value in fields.values()):
        return dict(fields)
    return Streamed(lambda: _object(sorted(fields.items()), _canonical_pieces))


def canonical(value: object, turn: Lock) -> Iterator[bytes]:
    return _in_turns(value.canonical(), turn) if isinstance(value, Streamed) else _canonical_pieces(value)


def document(fields: Mapping[str, object], turn: Lock) -> tuple[int, Pieces]:
    """The size and the pieces of a whole result. It has no line break."""
    if not any(isinstance(value, Streamed) for value in fields.values()):
        whole = _plain(fields)
        return len(whole), lambda: iter([whole])

    def pieces() -> Iterator[bytes]:
        return _in_turns(_object(fields.items(), _wire_pieces), turn)

    return sum(map(len, pieces())), pieces


def _plain(value: object) -> bytes:
    return _COMPACT.encode(value).encode()


def _canonical_pieces(value: object) -> Iterator[bytes]:
    return value.canonical() if isinstance(value, Streamed) else iter([hashing.canonical(value)])


def _wire_pieces(value: object) -> Iterator[bytes]:
    return (value.wire or value.canonical)() if isinstance(value, Streamed) else iter([_plain(value)])


def _object(fields: Iterable[tuple[str, object]], encode: Callable[[object], Iterator[bytes]]) -> Iterator[bytes]:
    return _joined(b"{", (itertools.chain([_plain(name) + b":"], encode(value)) for name, value in fields), b"}")


def _joined(opening: bytes, items: Iterable[Iterable[bytes]], closing: bytes) -> Iterator[bytes]:
    yield opening
    for number, item in enumerate(items):
        if number:
            yield b","
        yield from item
    yield closing


def _string(parts: Callable[[], Iterator[str]], size: int) -> object:
    """JSON escapes each character by itself, so a string can be escaped part by part."""
    if size <= PIECE_BYTES:
        return "".join(parts())
    return Streamed(lambda: itertools.chain([b'"'], (hashing.canonical(part)[1:-1] for part in parts()), [b'"']))


def _decoded(spool: Spool, errors: str, is_cut: bool) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors)
    yield from map(decoder.decode, spool.pieces())
    yield decoder.decode(b"", final=not is_cut)


def _in_turns(pieces: Iterator[T], turn: Lock) -> Iterator[T]:
    """Each piece is made during the org's turn, and used outside it."""
    while True:
        with turn:
            piece = next(pieces, None)
        if piece is None:
            return
        yield piece
