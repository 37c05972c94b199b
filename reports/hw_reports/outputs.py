"""Keeps what `hw-cutover` writes from destroying what it reads, and an old page from outliving a failed check."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from hw_spec import destinations
from hw_spec.errors import refuse

_HEAD_BYTES = 4096
#: A signed report, a cosign file, or a private key. Swapped arguments would make one of them the page.
_PRECIOUS = re.compile(rb'\s*(\{\s*"(payload|payloadType|signatures|cosignVersion)"|-----BEGIN )')
_OUR_PAGE = re.compile(rb"<title>(NO_)?GO: sandbox cutover on ")


def check(option: str, path: Path, inputs: Iterable[Path | None]) -> None:
    """Raises InputError unless `path` can be replaced, and is none of `inputs` under any name or link."""
    destinations.check_replaceable(option, path)
    for given in filter(None, inputs):
        if _is_same(path, given):
            raise refuse(option, f"{path} would overwrite {given}, which this command reads; name another place")


def check_page(option: str, path: Path, inputs: Iterable[Path | None]) -> None:
    check(option, path, inputs)
    if _PRECIOUS.match(_head(path)):
        raise refuse(option, f"{path} holds a report, a cosign or a key, which the page would overwrite; name another")


def remove_page_named_in(arguments: list[str]) -> None:
    """For a `check` whose arguments did not parse. Its inputs are unknown, so only a page of ours is removed."""
    if arguments[:1] != ["check"]:
        return
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for option, value in itertools.pairwise(words):
        if option == "--page" and _OUR_PAGE.search(_head(Path(value))):
            destinations.check_replaceable(option, Path(value))
            Path(value).unlink()


def _is_same(one: Path, other: Path) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:  # one of them is not there yet
        return os.path.realpath(one) == os.path.realpath(other)


def _head(path: Path) -> bytes:
    """The start of a regular file, without a BOM. Opening a pipe would wait."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    return b""
