"""The programs that confine a sandbox, and the hashes of the bytes that they really are."""

import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import hw_spec
from hw_spec.hashing import digest

PACKAGE = Path(__file__).parent
NATIVE = PACKAGE / "bin"
#: Bound at /runtime/bin.
_INSIDE = ("sandbox-init", "capability-shell")
_OUTSIDE = ("launcher", "workspace-helper")


def _signature(status: os.stat_result) -> tuple[int, ...]:
    # No process can set ctime, and every write, chmod and chown moves it.
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


@dataclass(frozen=True)
class Binary:
    path: Path
    hash: str
    signature: tuple[int, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            signature = _signature(os.fstat(file.fileno()))
            return cls(path, digest(file.read()), signature)

    def unchanged(self) -> bool:
        try:
            return _signature(self.path.stat()) == self.signature
        except OSError:
            return False


def stage(runtime: Path) -> dict[str, Binary]:
    """Copies the native programs to where a leased uid can reach them; a virtualenv may be private."""
    staged = {}
    for folder, names in (("bin", _INSIDE), ("libexec", _OUTSIDE)):
        (runtime / folder).mkdir()
        for name in names:
            path = runtime / folder / name
            path.write_bytes((NATIVE / name).read_bytes())
            path.chmod(0o555)
            staged[name] = Binary.read(path)
    stage_package(PACKAGE / "browser", runtime / "bin")
    return staged


def stage_package(package: Path, folder: Path) -> None:
    """Copies the sources, readable by everyone whatever the umask was when they were installed."""
    (folder / package.name).mkdir(parents=True, exist_ok=True)
    for path in package.iterdir():
        if path.is_file():
            shutil.copyfile(path, folder / package.name / path.name)


def build_id() -> str:
    """Covers the installed code of the supervisor and of the spec, and the native programs."""
    total = hashlib.sha256()
    for package in (Path(hw_spec.__file__).parent, PACKAGE):
        for path in sorted(package.rglob("*")):
            if "__pycache__" not in path.parts and path.is_file():
                total.update(f"{digest(path.read_bytes())} {path.relative_to(package.parent)}\n".encode())
    return "sha256:" + total.hexdigest()
