"""Trees of hard links that show a run's files to a sandbox."""

import contextlib
import errno
import os
import time
from collections.abc import Iterable
from pathlib import Path

from hw_supervisor.locks import Lock
from hw_supervisor.store.blobs import DAMAGE, Blobs
from hw_supervisor.store.index import Files, Index, batches, parents


def names_of(paths: Iterable[str]) -> set[str]:
    """Everything in a tree that these paths of an index stand for: the files, and the folders that hold them."""
    return {name for path in paths for name in (path.removesuffix("/"), *parents(path))}


def link(tree: Path, names: Iterable[str], index: Index, blobs: Blobs, turn: Lock) -> None:
    """Makes those of `names` that the index has. A blob that is damaged is left out, for the check to find."""
    for batch in batches(sorted(names)):
        with turn:
            for name in batch:
                try:
                    if name in index.folders:
                        os.mkdir(f"{tree}/{name}")
                    elif file := index.files.get(name):
                        blobs.link(file, f"{tree}/{name}")
                except OSError as error:
                    if error.errno not in (*DAMAGE, errno.EEXIST):
                        raise


def unlink(tree: Path, files: Files, blobs: Blobs, turn: Lock) -> None:
    """Removes the links to these files, and leaves the folders.

    Deleting the tree in any other way is as safe, but makes the next operation hash the files again.
    """
    for batch in batches(files.items()):
        with turn:
            for path, file in batch:
                with contextlib.suppress(OSError):
                    blobs.unlink(file, f"{tree}/{path}")


class View:
    """A tree with all the files of a large run. It is kept, so that the next operation pays only for what changed.

    It has one user at a time, and is brought up to date only between users, so it never changes under a sandbox.
    """

    def __init__(self, home: Path, index: Index) -> None:
        self.home = home
        self.idle_since = time.monotonic()
        #: The names at which it may differ from the index.
        self.outdated = {path.removesuffix("/") for path in index.files} | index.folders.keys()
        home.mkdir()

    def update(self, index: Index, blobs: Blobs, turn: Lock, is_new: bool = False) -> None:
        for batch in batches([] if is_new else sorted(self.outdated, reverse=True)):
            with turn:
                for name in batch:
                    self._remove(name, index)
        link(self.home, self.outdated, index, blobs, turn)
        self.outdated = set()

    def _remove(self, name: str, index: Index) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            try:
                os.unlink(f"{self.home}/{name}")
            except IsADirectoryError:
                if name not in index.folders:
                    os.rmdir(f"{self.home}/{name}")
