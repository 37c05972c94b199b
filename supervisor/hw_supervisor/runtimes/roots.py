"""Prepares each runtime's read-only part of the sandbox root: its binds, links and synthetic /etc."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from hw_spec.hashing import canonical_digest, digest
from hw_spec.manifest import LoadedManifest, Runtime
from hw_spec.text import encodable
from hw_supervisor.policy.profile import ETC_FILES, Bind, RuntimeRoot
from hw_supervisor.runtimes.binds import MountPolicy

#: On a merged-/usr host these are links into /usr.
_TOP_LINKS = ("/bin", "/lib", "/lib32", "/lib64", "/sbin")


def resolve(loaded: LoadedManifest, policy: MountPolicy) -> dict[str | None, RuntimeRoot]:
    roots: dict[str | None, RuntimeRoot] = {None: RuntimeRoot()}
    for name, runtime in loaded.manifest.runtimes.items():
        roots[name] = _resolve(name, runtime, policy, loaded.source)
    return roots


def _resolve(name: str, runtime: Runtime, policy: MountPolicy, source: str) -> RuntimeRoot:
    binds = set(policy.binds(name, runtime, source))
    links = []
    if "/usr" in runtime.binds:
        for path in _TOP_LINKS:
            if os.path.islink(path):
                links.append(Bind(path, os.readlink(path)))
                binds = {bind for bind in binds if bind.target != path}
            elif os.path.isdir(path):
                binds.add(Bind(path, path))
    return RuntimeRoot(name, tuple(sorted(binds)), tuple(links), policy.copies(name, runtime, source))


def write_etc(folder: Path, root: RuntimeRoot) -> str | None:
    """Returns the hash of what it copied, if anything.

    The folder is bound read-only, so it must already hold a mount point for each bind below /etc.
    """
    folder.mkdir()
    for name, text in ETC_FILES.items():
        (folder / name).write_text(text)
    for bind in (bind for bind in root.binds if bind.target.startswith("/etc/")):
        point = _place(folder, bind)
        if os.path.isdir(bind.source):
            point.mkdir(exist_ok=True)
        else:
            point.write_bytes(b"")
    copied = {
        encodable("/etc" + path.removeprefix(str(folder))): encodable(content)
        for copy in root.copies
        for path, content in _copy_public(copy.source, str(_place(folder, copy)))
    }
    return canonical_digest(copied) if copied else None


def _place(folder: Path, bind: Bind) -> Path:
    place = folder / bind.target.removeprefix("/etc/")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def _copy_public(source: str, target: str) -> Iterator[tuple[str, str]]:
    """Copies only what any user may read, as a bind would show. Links stay links, and nothing is replaced.

    Yields each path that it made, with the hash of a file's bytes, the target of a link, or the word "folder".
    """
    mode = os.lstat(source).st_mode
    is_open_folder = stat.S_ISDIR(mode) and mode & stat.S_IXOTH and mode & stat.S_IROTH
    with contextlib.suppress(FileExistsError):
        if stat.S_ISLNK(mode):
            os.symlink(link := os.readlink(source), target)
            yield target, f"link:{link}"
        elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
            content = Path(source).read_bytes()
            with open(target, "xb") as file:
                file.write(content)
            yield target, digest(content)
        elif is_open_folder:
            os.mkdir(target)
            yield target, "folder"
    if is_open_folder and stat.S_ISDIR(os.lstat(target).st_mode):
        for name in os.listdir(source):
            yield from _copy_public(f"{source}/{name}", f"{target}/{name}")
