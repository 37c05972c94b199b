"""Prepares each runtime's read-only part of the sandbox root: its binds, links and synthetic /etc."""

import contextlib
import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from hw_spec.manifest import LoadedManifest, Runtime
from hw_supervisor.mounts import Bind, MountPolicy

SANDBOX_UID = 1000
HOME = "/workspace/tmp/home"
HOSTNAME = "sandbox"

ETC_FILES = {
    "passwd": f"sandbox:x:{SANDBOX_UID}:{SANDBOX_UID}:Sandbox:{HOME}:/bin/sh\n",
    "group": f"sandbox:x:{SANDBOX_UID}:\n",
    "nsswitch.conf": "".join(f"{db}: files\n" for db in ("passwd", "group", "hosts", "protocols", "services")),
    "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
    # The run's files in /workspace/input have another owner, which git would distrust.
    "gitconfig": "[user]\nname = Sandbox\nemail = sandbox@localhost\n[safe]\ndirectory = *\n",
}

#: On a merged-/usr host these are links into /usr.
_TOP_LINKS = ("/bin", "/lib", "/lib32", "/lib64", "/sbin")


@dataclass(frozen=True)
class RuntimeRoot:
    """A runtime as this host can provide it. The one with no name binds nothing."""

    name: str | None = None
    binds: tuple[Bind, ...] = ()
    links: tuple[Bind, ...] = ()
    copies: tuple[Bind, ...] = ()

    @property
    def etc_name(self) -> str:
        return "etc" if self.name is None else f"etc-{self.name}"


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


def write_etc(folder: Path, root: RuntimeRoot) -> None:
    """It is bound read-only, so it must already hold a mount point for each bind below /etc."""
    folder.mkdir()
    for name, text in ETC_FILES.items():
        (folder / name).write_text(text)
    for bind in (bind for bind in root.binds if bind.target.startswith("/etc/")):
        point = _place(folder, bind)
        if os.path.isdir(bind.source):
            point.mkdir(exist_ok=True)
        else:
            point.write_bytes(b"")
    for copy in root.copies:
        _copy_public(copy.source, str(_place(folder, copy)))


def _place(folder: Path, bind: Bind) -> Path:
    place = folder / bind.target.removeprefix("/etc/")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def _copy_public(source: str, target: str) -> None:
    """Copies only what any user may read, as a bind would show. Links stay links, and nothing is replaced."""
    mode = os.lstat(source).st_mode
    is_open_folder = stat.S_ISDIR(mode) and mode & stat.S_IXOTH and mode & stat.S_IROTH
    with contextlib.suppress(FileExistsError):
        if stat.S_ISLNK(mode):
            os.symlink(os.readlink(source), target)
        elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
            with open(source, "rb", buffering=0) as old, open(target, "xb") as new:
                shutil.copyfileobj(old, new)
        elif is_open_folder:
            os.mkdir(target)
    if is_open_folder and stat.S_ISDIR(os.lstat(target).st_mode):
        for name in os.listdir(source):
            _copy_public(f"{source}/{name}", f"{target}/{name}")
