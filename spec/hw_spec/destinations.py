"""Checks that a command can write where an option tells it to, and writes a file there whole."""

import os
import tempfile
from pathlib import Path

from hw_spec.errors import refuse


def check_folder(option: str, path: Path) -> None:
    """Raises InputError unless `path` is a folder that can be written to, or can be made with its parents."""
    nearest = next(each for each in (path, *path.parents, Path("/")) if os.path.lexists(each))
    if not os.path.isdir(nearest):
        kind = "a file" if os.path.exists(nearest) else "a broken link"
        so = "" if nearest == path else f", so {path} cannot be made"
        raise refuse(option, f"{nearest} is {kind}, not a folder{so}; name a folder, or a new path in one")
    try:
        tempfile.TemporaryFile(dir=nearest).close()  # os.access tells root that it may write to /proc
    except OSError:
        raise refuse(option, f"no file can be made in {nearest}; name a folder that you may write to") from None


def check_file(option: str, path: Path) -> None:
    """Raises InputError unless `path` can be opened for writing. It may be a device or a pipe."""
    if os.path.isdir(path):
        raise refuse(option, f"{path} is a folder; name a file in it")
    if not os.path.exists(path):
        _check_parent(option, path)
    elif not os.access(path, os.W_OK):
        raise refuse(option, f"you may not write to {path}; name another file")


def check_replaceable(option: str, path: Path) -> None:
    """Raises InputError unless a new file can take the name `path`. It must never take a device's name."""
    if os.path.isdir(path):
        raise refuse(option, f"{path} is a folder; name a file in it")
    # /dev/stdout is a link, which may lead to a regular file.
    if (os.path.exists(path) and not os.path.isfile(path)) or os.path.realpath(path.parent) == "/dev":
        raise refuse(option, f"{path} is not a regular file; name one")
    _check_parent(option, path)


def _check_parent(option: str, path: Path) -> None:
    check_folder(option, path.parent)
    if not os.path.isdir(path.parent):
        raise refuse(option, f"the folder {path.parent} does not exist; make it, or name a file in another")


def replace(path: Path, data: bytes, mode: int = 0o644, owner: tuple[int, int] | None = None) -> None:
    """Writes a file atomically: a reader sees the old content or the new, and a failure leaves the old."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            if owner:
                os.fchown(descriptor, *owner)
            os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
