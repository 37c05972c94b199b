"""Runs the commands and daemons of a build: today's, or the released one from the git history."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from baseline import ROOT

COMMIT = "4bb96290e964390a7e13073f7a9f74d370bbab35"
SOURCE = ROOT / ".cache" / f"released-{COMMIT[:7]}"

_COMPILE = """
import platform, pathlib, hatch_build
for source, target in hatch_build.PROGRAMS.items():
    hatch_build.compile_program(pathlib.Path(source), pathlib.Path(target), platform.machine())
"""


@dataclass(frozen=True)
class Worker:
    """A running `hw-sandbox up`."""

    #: The three variables that it printed.
    variables: dict[str, str]
    #: What it and its daemons write to stderr.
    log: Path

    @property
    def url(self) -> str:
        return self.variables["SANDBOX_WORKER_URL"]

    @property
    def token(self) -> str:
        return self.variables["SANDBOX_WORKER_TOKEN"]

    @property
    def policy(self) -> Path:
        return Path(self.variables["SANDBOX_POLICY"])


@dataclass(frozen=True)
class Build:
    #: The folder with its `python` and its five commands.
    bin: Path

    def run(
        self, command: str, *arguments: object, env: Mapping[str, str] = {}, stdin: str = "", cwd: Path | None = None
    ) -> subprocess.CompletedProcess[str]:
        argv = [str(self.bin / command), *map(str, arguments)]
        return subprocess.run(argv, input=stdin, capture_output=True, text=True, env=_environment(env), cwd=cwd)

    def output(self, command: str, *arguments: object, env: Mapping[str, str] = {}, cwd: Path | None = None) -> str:
        """What a command printed. Raises RuntimeError, with all that it said, unless it exits 0."""
        done = self.run(command, *arguments, env=env, cwd=cwd)
        if done.returncode:
            raise RuntimeError(f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    @contextlib.contextmanager
    def up(self, *options: object, env: Mapping[str, str] = {}) -> Iterator[Worker]:
        """Starts this build's supervisor and worker, and stops them cleanly."""
        argv = [str(self.bin / "hw-sandbox"), "up", "--port", "0", *map(str, options)]
        with (
            tempfile.NamedTemporaryFile("a") as log,
            subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=log, text=True, env=_environment(env)) as process,
        ):
            try:
                lines = [line.strip() for _, line in zip(range(3), process.stdout or (), strict=False)]
                if not lines:
                    raise RuntimeError(f"hw-sandbox up did not start:\n{Path(log.name).read_text()}")
                yield Worker(dict(line.split("=", 1) for line in lines), Path(log.name))
            finally:
                process.terminate()


TODAY = Build(Path(sys.executable).parent)


def is_in_history(checkout: Path = ROOT) -> bool:
    """Whether git has the released commit. A git that fails is an error, so that no test skips by accident."""
    if not (checkout / ".git").exists():
        return False
    answer = subprocess.check_output(["git", "cat-file", "--batch-check"], input=COMMIT, text=True, cwd=checkout)
    return answer.split()[1] == "commit"


def released(folder: Path) -> Build:
    """Makes `folder` a virtualenv with the released packages and today's third-party libraries."""
    _prepare_source()
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    # Python does not read the .pth files in a folder that a .pth file names, so today's packages stay out of reach.
    paths = [*sorted({str((SOURCE / package).parent) for package in packages}), sysconfig.get_path("purelib")]
    venv.create(folder, symlinks=True)
    (site_packages,) = folder.glob("lib/*/site-packages")
    (site_packages / "released.pth").write_text("\n".join(paths))
    for name, entry_point in project["project"]["scripts"].items():
        module, function = entry_point.split(":")
        script = folder / "bin" / name
        script.write_text(f"#!{folder}/bin/python\nfrom {module} import {function}\n{function}()\n")
        script.chmod(0o755)
    return Build(folder / "bin")


def _prepare_source() -> None:
    """Unpacks the commit and compiles its native programs, once for a checkout."""
    SOURCE.parent.mkdir(exist_ok=True)
    with SOURCE.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (SOURCE / "compiled").exists():
            return
        shutil.rmtree(SOURCE, ignore_errors=True)
        SOURCE.mkdir()
        archive = subprocess.check_output(["git", "-c", "core.autocrlf=false", "archive", COMMIT], cwd=ROOT)
        subprocess.run(["tar", "--extract", "--no-same-permissions"], input=archive, cwd=SOURCE, check=True)
        subprocess.run([sys.executable, "-c", _COMPILE], cwd=SOURCE, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", *SOURCE.glob("*/hw_*")], check=True)
        (SOURCE / "compiled").touch()


def _environment(added: Mapping[str, str]) -> dict[str, str]:
    """Leaves out whatever could choose another worker, ledger or build."""
    dropped = ("SANDBOX_", "HUMANWORK_", "PYTHONPATH", "PYTHONOPTIMIZE")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | dict(added)
