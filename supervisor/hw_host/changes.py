"""Changes a host in steps, and takes every change back if a step fails or a signal arrives."""

import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hw_host.programs import HostError
from hw_spec.destinations import replace
from hw_spec.text import inert

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def say(text: str) -> None:
    """A terminal that has gone must not stop the work of putting things back."""
    with contextlib.suppress(OSError):
        print(f"hw-host: {inert(text)}", file=sys.stderr, flush=True)


class Changes:
    """Keeps the way back from each change. It is noted before the change is made, so it must cope with half of one."""

    def __init__(self) -> None:
        self._undos: list[Callable[[], object]] = []

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undos.append(undo)

    def undo(self) -> None:
        """The latest change first. One that cannot be taken back does not keep the others from it."""
        failures = []
        with _handling_signals(lambda *_: None):
            while self._undos:
                try:
                    self._undos.pop()()
                except (HostError, OSError) as error:
                    failures.append(str(error))
        if failures:
            raise HostError(f"not everything could be put back: {'; '.join(failures)}")

    @contextlib.contextmanager
    def for_a_while(self) -> Iterator[Self]:
        """Changes that are taken back at the end of the block, however it ends."""
        inner = type(self)()
        self.on_undo(inner.undo)
        yield inner
        inner.undo()

    def will_create(self, path: Path) -> None:
        """For a file or a folder that something else is about to make."""
        if not os.path.lexists(path):
            self.on_undo(lambda: delete(path))

    def make_folder(self, path: Path) -> None:
        for folder in reversed([each for each in (path, *path.parents) if not each.exists()]):
            self.on_undo(lambda folder=folder: folder.exists() and folder.rmdir())  # type: ignore[misc]
            folder.mkdir(0o755)

    def write(self, path: Path, data: bytes, mode: int = 0o644, uid: int = 0, gid: int = 0) -> None:
        self.make_folder(path.parent)
        self._note_content(path)
        replace(path, data, mode, (uid, gid))

    def edit(self, path: Path, data: bytes) -> None:
        """Keeps the file's owner and mode, and a link that leads to it."""
        status = (path := path.resolve()).stat()
        self.write(path, data, status.st_mode & 0o7777, status.st_uid, status.st_gid)

    def link(self, path: Path, target: str) -> None:
        self.make_folder(path.parent)
        self.remove(path)
        path.symlink_to(target)

    def remove(self, path: Path) -> None:
        self._note_content(path)
        path.unlink(missing_ok=True)

    def _note_content(self, path: Path) -> None:
        if path.is_symlink():
            target = os.readlink(path)
            self.on_undo(lambda: path.symlink_to(target))
            self.on_undo(lambda: path.unlink(missing_ok=True))
        elif path.exists():
            data, status = path.read_bytes(), path.stat()
            self.on_undo(lambda: replace(path, data, status.st_mode & 0o7777, (status.st_uid, status.st_gid)))
        else:
            self.will_create(path)


@dataclass(frozen=True)
class Step:
    #: What it will do, as an order: "format /dev/vdb".
    description: str
    apply: Callable[[Changes], object]


def perform(steps: Sequence[Step]) -> None:
    """Applies all of the steps, or none."""
    changes = Changes()
    with _handling_signals(_interrupt):
        try:
            for step in steps:
                say(step.description)
                step.apply(changes)
        except BaseException as error:
            with _handling_signals(lambda *_: None):
                say("interrupted" if isinstance(error, KeyboardInterrupt) else "that failed")
                try:
                    changes.undo()
                except HostError as failure:
                    raise HostError(f"{error}\nAlso, {failure}" if str(error) else str(failure)) from None
                say("everything has been put back")
            raise


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _interrupt(*_: object) -> None:
    """Only the first signal interrupts. A second must not cut the cleanup short."""
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


@contextlib.contextmanager
def _handling_signals(handler: Callable[..., None]) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        for number in (number for number, old in before.items() if old != signal.SIG_IGN):
            signal.signal(number, handler)
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)
