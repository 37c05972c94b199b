"""The programs that confine a sandbox, and the hashes of the bytes that they really are."""

import hashlib
import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hw_spec.hashing import digest
from hw_supervisor.host.paths import impassable

PACKAGE = Path(__file__).parent.parent
NATIVE = PACKAGE / "bin"
#: Bound at /runtime/bin.
_INSIDE = ("sandbox-init", "capability-shell")
_OUTSIDE = ("launcher", "workspace-helper")
_BUILD_PACKAGES = ("hw_spec", "hw_supervisor", "hw_egress", "hw_guest", "hw_helpers")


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
    stage_package("hw_guest", runtime / "bin")
    return staged


def stage_python_program(folder: Path, module: str, library: str) -> list[str]:
    """Copies `module`'s package and the library that it needs. Returns the argv that runs its `main`."""
    for package in (module.partition(".")[0], library):
        stage_package(package, folder)
    (folder / "__main__.py").write_text(f"from {module} import main\n\nmain()\n")
    own = Path(sys.executable).resolve()
    return ["/usr/bin/python3" if impassable(own) else str(own), "-I", "-S", "-B", str(folder)]


def package_folder(name: str) -> Path:
    """Where a top-level package is installed. None of its code runs."""
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin):
        raise FileNotFoundError(f"the package {name} is missing; install humanwork-sandbox again")
    return Path(spec.origin).parent


def stage_package(name: str, folder: Path) -> None:
    """Copies a package's sources into `folder`, readable by everyone whatever the umask was at their install."""
    package = package_folder(name)
    for path in package.rglob("*"):
        copy = folder / name / path.relative_to(package)
        if "__pycache__" not in path.parts and path.is_file():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def build_id() -> str:
    """Covers the installed code of the supervisor, of the spec and of every program that the supervisor stages."""
    total = hashlib.sha256()
    for package in map(package_folder, _BUILD_PACKAGES):
        for path in sorted(package.rglob("*")):
            if "__pycache__" not in path.parts and path.is_file():
                total.update(f"{digest(path.read_bytes())} {path.relative_to(package.parent)}\n".encode())
    return "sha256:" + total.hexdigest()
