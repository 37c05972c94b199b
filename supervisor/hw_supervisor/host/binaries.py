"""The programs that confine a sandbox, and the hashes of the bytes that they really are."""

import hashlib
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Container, Iterator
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
_BUILD_PACKAGES = ("hw_spec", "hw_supervisor", "hw_egress", "hw_guest", "hw_helpers", "hw_images")
#: Every library that the daemon imports, or stages for a helper. A test holds this list to what it loads.
LIBRARIES = (
    *("_cffi_backend", "annotated_types", "attr", "attrs", "cryptography", "cyclopts", "docstring_parser", "h11"),
    *("prometheus_client", "pydantic", "pydantic_core", "pyroute2", "pyseccomp", "rfc8785", "typing_extensions"),
    *("psutil", "typing_inspection"),
)
#: Parts of it that no daemon imports, and that a distribution may install later.
_NOT_THE_STANDARD_LIBRARY = (
    *("distutils", "ensurepip", "idlelib", "lib2to3", "site-packages", "test", "tkinter", "turtledemo", "venv"),
)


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
    """Covers our code that the supervisor runs or stages, the libraries that it imports, and its Python.

    It leaves out cached bytecode, which Python writes when it likes, and the system's C libraries.
    """
    total = hashlib.sha256()
    for name, path in (*_own_files(), *_library_files(), *_python_files()):
        with open(path, "rb") as file:
            total.update(os.fsencode(f"{hashlib.file_digest(file, 'sha256').hexdigest()} {name}\n"))
    return "sha256:" + total.hexdigest()


def _own_files() -> Iterator[tuple[str, str]]:
    for package in map(package_folder, _BUILD_PACKAGES):
        yield from _walk(str(package), package.name)


def _library_files() -> Iterator[tuple[str, str]]:
    for name in LIBRARIES:
        if not ((spec := importlib.util.find_spec(name)) and spec.origin):
            continue  # a library that only some versions of another need
        if spec.submodule_search_locations:
            yield from _walk(os.path.dirname(spec.origin), name)
        else:
            yield name, spec.origin


def _python_files() -> Iterator[tuple[str, str]]:
    yield "python", sys.executable
    shared = os.path.join(sysconfig.get_config_var("LIBDIR") or "", sysconfig.get_config_var("INSTSONAME") or "")
    if os.path.isfile(shared) and "/libpython" in Path("/proc/self/maps").read_text(errors="replace"):
        yield "libpython", shared
    yield from _walk(sysconfig.get_path("stdlib"), "stdlib", _NOT_THE_STANDARD_LIBRARY)


def _walk(top: str, name: str, unwanted: Container[str] = ()) -> Iterator[tuple[str, str]]:
    for entry in sorted(os.scandir(top), key=lambda entry: entry.name):
        if entry.name == "__pycache__" or entry.name in unwanted or entry.name.startswith("config-3"):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path, f"{name}/{entry.name}")
        elif entry.is_file():
            yield f"{name}/{entry.name}", entry.path
