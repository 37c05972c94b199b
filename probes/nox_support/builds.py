"""The wheel, the Debian package and the container image. Each is built once for all the sessions of a run."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from nox_support import CACHE, DIST, ROOT

RELEASED = "4bb96290e964390a7e13073f7a9f74d370bbab35"


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder outside the checkout, which another user can read even if the checkout is private."""
    with tempfile.TemporaryDirectory(prefix="hw-nox-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def _copy_checkout(folder: Path) -> Path:
    listed = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in filter(lambda name: name and os.path.lexists(ROOT / name), os.fsdecode(listed).split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


def _build_wheel(source: Path, target: Path, machine: str | None = None) -> Path:
    for earlier in target.glob("*.whl"):
        earlier.unlink()
    variables = os.environ | ({"_PYTHON_HOST_PLATFORM": f"linux-{machine}"} if machine else {})
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(target)]
    subprocess.run(build, cwd=source, env=variables, check=True)
    return next(target.glob("*.whl"))


@cache
def wheel() -> Path:
    return _build_wheel(ROOT, DIST)


def wheel_for(machine: str) -> Path:
    """From a copy, since a build leaves its native programs in the tree."""
    with scratch() as folder:
        return _build_wheel(_copy_checkout(folder), CACHE / f"wheel-{machine}", machine)


def released(folder: Path) -> tuple[Path, Path]:
    """Unpacks release 0.1.0 into `folder`. Returns its wheel and its guide."""
    archive = subprocess.check_output(["git", "-c", "core.autocrlf=false", "archive", RELEASED], cwd=ROOT)
    subprocess.run(["tar", "--extract", "--no-same-permissions"], input=archive, cwd=folder, check=True)
    return _build_wheel(folder, folder / "dist"), folder / "docs/deploy.md"


@cache
def package() -> Path:
    """From a copy, since dpkg-buildpackage writes into the tree and beside it."""
    variables = os.environ | {"WHEEL": str(wheel()), "DH_QUIET": "1"}
    with scratch() as folder:
        build = ["dpkg-buildpackage", "--build=binary", "--no-sign", "--no-pre-clean"]
        subprocess.run(build, cwd=_copy_checkout(folder / "source"), env=variables, umask=0o022, check=True)
        for earlier in DIST.glob("*.deb"):
            earlier.unlink()
        return Path(shutil.copy(next(folder.glob("*.deb")), DIST))


def from_conda_forge(name: str, version: str) -> Path | None:
    """The package's folder of programs. None if it is not in .cache, and there is no micromamba to fetch it."""
    prefix = CACHE / f"{name}-{version}"
    if not (prefix / "bin").exists():
        if not shutil.which("micromamba"):
            return None
        options = ["--yes", "--quiet", "--prefix", str(prefix), "--override-channels", "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, f"{name}={version}"], check=True)
    return prefix / "bin"
