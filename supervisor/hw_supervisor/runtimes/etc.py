"""Writes a runtime's /etc: the generated files, its copies, and its further settings."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from hw_spec.hashing import canonical_digest, digest
from hw_spec.text import encodable
from hw_supervisor.policy.profile import ETC_FILES, Bind, RuntimeRoot


def write_etc(folder: Path, root: RuntimeRoot) -> str | None:
    """Returns the hash of what it copied, if anything.

    The folder is bound read-only, so it must already hold a mount point for each bind below /etc.
    """
    folder.mkdir()
    for name, text in ETC_FILES.items():
        if f"/etc/{name}" not in root.settings:
            (folder / name).write_text(text)
    for bind in (bind for bind in root.binds if bind.target.startswith("/etc/")):
        point = _place(folder, bind)
        if os.path.isdir(bind.source):
            point.mkdir(exist_ok=True)
        else:
            point.write_bytes(b"")
    made = [each for copy in root.copies for each in _copy_public(copy.source, str(_place(folder, copy)))]
    made += _write_settings(folder, root.settings)
    copied = {encodable("/etc" + path.removeprefix(str(folder))): encodable(content) for path, content in made}
    return canonical_digest(copied) if copied else None


def _place(folder: Path, bind: Bind) -> Path:
    place = folder / bind.target.removeprefix("/etc/")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def _write_settings(folder: Path, settings: Mapping[str, bytes | str]) -> Iterator[tuple[str, str]]:
    """Yields like `_copy_public`. It too replaces nothing, and writes through no link."""
    for path, content in sorted(settings.items()):
        *parents, name = path.removeprefix("/etc/").split("/")
        place = str(folder)
        for parent in parents:
            with contextlib.suppress(FileExistsError):
                os.mkdir(place := f"{place}/{parent}")
                yield place, "folder"
            if not stat.S_ISDIR(os.lstat(place).st_mode):
                break
        else:
            yield from _write(f"{place}/{name}", content)


def _write(target: str, content: bytes | str) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(FileExistsError):
        if isinstance(content, str):
            os.symlink(content, target)
            yield target, f"link:{content}"
        else:
            with open(target, "xb") as file:
                file.write(content)
            yield target, digest(content)


def _copy_public(source: str, target: str) -> Iterator[tuple[str, str]]:
    """Copies only what any user may read, as a bind would show. Links stay links, and nothing is replaced.

    Yields each path that it made, with the hash of a file's bytes, the target of a link, or the word "folder".
    """
    mode = os.lstat(source).st_mode
    is_open_folder = stat.S_ISDIR(mode) and mode & stat.S_IXOTH and mode & stat.S_IROTH
    if stat.S_ISLNK(mode):
        yield from _write(target, os.readlink(source))
    elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
        yield from _write(target, Path(source).read_bytes())
    elif is_open_folder:
        with contextlib.suppress(FileExistsError):
            os.mkdir(target)
            yield target, "folder"
    if is_open_folder and stat.S_ISDIR(os.lstat(target).st_mode):
        for name in os.listdir(source):
            yield from _copy_public(f"{source}/{name}", f"{target}/{name}")
