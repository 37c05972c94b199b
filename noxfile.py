"""Every check. `./dev test` runs the default sessions in .venv; `./dev test -s NAME` runs one."""

import contextlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "native", "tests", "packaging", "other_user", "lab", "knockout"]

ROOT = Path(__file__).parent
OUT = ROOT / "reports" / "out"
ZIG = (sys.executable, "-m", "ziglang")
IS_ROOT = os.geteuid() == 0
AS_ROOT = () if IS_ROOT else ("sudo",)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on everything, mypy on the source, the import contracts, and zig fmt."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
    session.run(*ZIG, "fmt", "--check", "supervisor/native", "adversaries/src")


@nox.session
def native(session: nox.Session) -> None:
    """The Zig unit tests, and a check that the programs compile for aarch64."""
    with tempfile.TemporaryDirectory() as scratch, session.chdir(scratch):
        for name in ("launcher", "sandbox_init", "capability_shell", "workspace_helper"):
            source = str(ROOT / "supervisor" / "native" / f"{name}.zig")
            session.run(*ZIG, "test", source)
            session.run(*ZIG, "build-exe", "-fno-emit-bin", "-target", "aarch64-linux", source)


@nox.session
def tests(session: nox.Session) -> None:
    """pytest, as the current user. Arguments after -- go to pytest."""
    allure = (f"--alluredir={OUT / 'allure'}", "--clean-alluredir")
    session.run("pytest", "-q", "-n", "auto", "--maxprocesses", "4", *allure, *session.posargs)


@nox.session
def quick(session: nox.Session) -> None:
    """For daily work: lint, native and tests."""
    for name in ("lint", "native", "tests"):
        session.notify(name)


@nox.session
def packaging(session: nox.Session) -> None:
    """pip installs the wheel, and the last commit by its git URL, into clean virtualenvs outside the checkout."""
    for source in (str(_wheel()), f"git+{ROOT.as_uri()}"):
        with _scratch() as folder, session.chdir(folder):
            session.run(sys.executable, "-m", "venv", "venv")
            session.run("venv/bin/pip", "install", "--quiet", source)
            job = ["venv/bin/hw-sandbox", "run", "--", "python3", "-c", "print(6 * 7)"]
            printed = subprocess.check_output(job, stdin=subprocess.DEVNULL, env={"PATH": os.environ["PATH"]})
            if printed != b"42\n":
                session.error(f"the install from {source} printed {printed!r}")


@nox.session
def other_user(session: nox.Session) -> None:
    """The tests again, on the installed wheel: as an ordinary user if we are root, and as root if we are not."""
    with _scratch() as folder:
        python = str(folder / "venv" / "bin" / "python")
        session.run("uv", "venv", "--quiet", "--python", sys.executable, str(folder / "venv"))
        wanted = [f"{_wheel()}[battery]", "hypothesis", "pytest-timeout", "-c", _pins(folder)]
        options = ["--quiet", "--compile-bytecode", "--link-mode=copy", "--python", python]
        session.run("uv", "pip", "install", *options, *wanted, env={"UV_SYSTEM_CERTS": "1"})
        _copy_tests(folder / "tests")
        become = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups") if IS_ROOT else AS_ROOT
        environment = ("env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8", "PYTHONDONTWRITEBYTECODE=1")
        (folder / "tests").chmod(0o777)
        with session.chdir(folder / "tests"):
            pytest = (python, "-m", "pytest", "-q", "-n", "2", "-p", "no:cacheprovider", *session.posargs)
            try:
                session.run(*become, *environment, *pytest)
            finally:
                session.run(*become, "rm", "-rf", ".hypothesis")


@nox.session
def lab(session: nox.Session) -> None:
    """Deploys the wheel in a QEMU guest, and runs the host-gated tests there. Arguments after -- go to pytest."""
    from hw_probes.lab import manual

    if platform.machine() != "x86_64":
        session.skip("NO_GO: the lab's guest is x86-64, and needs a host that is too")
    results = OUT / "lab"
    shutil.rmtree(results, ignore_errors=True)
    results.mkdir(parents=True)
    with _scratch() as folder:
        payload = shutil.copytree(ROOT / "probes/hw_probes/lab/guest", folder / "payload")
        manual.write_steps(ROOT / "docs/deploy.md", payload / "steps")
        _copy_tests(payload / "tests")
        (payload / "pytest-arguments.sh").write_text(f"set -- {shlex.join(session.posargs)}\n")
        guest = ["--python-version=3.11", "--only-binary=:all:", "--platform=linux_x86_64"]
        guest += [f"--platform=manylinux{glibc}_x86_64" for glibc in ("2014", "_2_28", "_2_34")]
        wanted = [f"{_wheel()}[battery]", "hypothesis", "pytest-timeout", "-c", _pins(folder)]
        session.run("pip", "download", "--quiet", "--dest", str(payload / "wheels"), *guest, *wanted, silent=True)
        session.run(*AS_ROOT, sys.executable, "-B", "-m", "hw_probes.lab", str(payload), str(results))


@nox.session
def knockout(session: nox.Session) -> None:
    """Takes each wall away in turn, and fails if no probe notices. The lab's last results add its rows."""
    OUT.mkdir(parents=True, exist_ok=True)
    matrix = (
        "env",
        f"PYTHONPATH={ROOT / 'probes'}",
        "PYTHONDONTWRITEBYTECODE=1",
        sys.executable,
        "-m",
        "knockout.matrix",
    )
    with (OUT / "knockout.jsonl").open("w") as records:
        session.run(*AS_ROOT, *matrix, str(OUT / "lab"), stdout=records, stderr=None)


@nox.session
def scorecard(session: nox.Session) -> None:
    """The same adversaries under each peer that is on PATH."""
    session.run(*AS_ROOT, "env", f"PATH={os.environ['PATH']}", sys.executable, "-B", "-m", "hw_probes.scorecard")


@nox.session
def bench(session: nox.Session) -> None:
    """Measures the figures in docs/performance.md."""
    session.run(sys.executable, "-m", "hw_probes.bench")


@cache
def _wheel() -> Path:
    """Built once for all the sessions of a run."""
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "--target", "wheel"], cwd=ROOT, check=True)
    return next((ROOT / "dist").glob("*.whl"))


def _pins(folder: Path) -> str:
    """The locked versions without their hashes, which would demand one for our own wheel too."""
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    (folder / "pins.txt").write_text("".join(line.rstrip("\\") + "\n" for line in lines if "==" in line))
    return str(folder / "pins.txt")


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """A folder outside the checkout, which another user can read even if the checkout is private."""
    with tempfile.TemporaryDirectory(prefix="hw-nox-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def _copy_tests(folder: Path) -> None:
    """The tests and what they read, without the packages that they test."""
    for source in (*ROOT.glob("*/tests"), ROOT / "probes/knockout", ROOT / "docs", ROOT / "supervisor/deploy"):
        shutil.copytree(source, folder / source.relative_to(ROOT), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
