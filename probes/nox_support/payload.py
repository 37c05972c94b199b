"""What the lab copies into its guest, as /lab."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import hw_spec
from hw_probes.lab import manual
from nox_support import ROOT, builds

KUBERNETES = "1.34"
_KUBERNETES_PROGRAMS = {
    "kubernetes-client": ("kubectl",),
    "kubernetes-node": ("kubelet",),
    "kubernetes-server": ("kube-apiserver", "kube-controller-manager", "kube-scheduler"),
}
TEST_TOOLS = ("allure-pytest", "hypothesis", "pytest-timeout", "pytest-xdist")


def copy_tests(folder: Path) -> None:
    """The tests and what they read, without the packages that they test."""
    ignore = shutil.ignore_patterns("__pycache__")
    for pattern in ("*/tests", "probes/knockout", "docs", "supervisor/deploy", "evidence-fixtures"):
        for source in set(ROOT.glob(pattern)) - {ROOT / "compat/tests"}:  # those need the checkout
            shutil.copytree(source, folder / source.relative_to(ROOT), ignore=ignore)
    for name in ("conftest.py", "pyproject.toml", "README.md", "probes/trial_build.py", "probes/warm_start.py"):
        shutil.copy(ROOT / name, folder / name)


def pins(folder: Path) -> str:
    """The locked versions without their hashes, which would demand one for our own wheel too."""
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    (folder / "pins.txt").write_text("".join(line.rstrip("\\") + "\n" for line in lines if "==" in line))
    return str(folder / "pins.txt")


def make(folder: Path, scenario: str, machine: str, wheel: Path, pytest_arguments: Sequence[str]) -> None:
    shutil.copytree(ROOT / "probes/hw_probes/lab/guest", folder)
    manual.write_steps(ROOT / "docs/deploy.md", folder / "steps")
    copy_tests(folder / "tests")
    settings = {"SCENARIO": scenario, "VERSION": hw_spec.__version__, "PYTEST_ARGUMENTS": shlex.join(pytest_arguments)}
    (folder / "settings.sh").write_text("".join(f"{name}={shlex.quote(value)}\n" for name, value in settings.items()))
    guest = ["--python-version=3.11", "--only-binary=:all:", f"--platform=linux_{machine}"]
    guest += [f"--platform=manylinux{glibc}_{machine}" for glibc in ("2014", "_2_28", "_2_34")]
    wanted = [str(wheel), *TEST_TOOLS, "-c", pins(folder)]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(folder / "wheels")]
    subprocess.run([*download, *guest, *wanted], check=True)


def add_released(folder: Path) -> None:
    """Release 0.1.0, and the commands of its own guide."""
    (folder / "released").mkdir()
    with builds.scratch() as source:
        wheel, guide = builds.released(source)
        shutil.copy(wheel, folder / "released")
        manual.write_steps(guide, folder / "released/steps")


def add_kubernetes(folder: Path, as_root: Sequence[str]) -> None:
    """The cluster's programs, and the images of the shipped Dockerfile and of a pod's pause process."""
    (programs := folder / "kubernetes/bin").mkdir(parents=True)
    for package, names in _KUBERNETES_PROGRAMS.items():
        if not (installed := builds.from_conda_forge(package, KUBERNETES)):
            sys.exit("Kubernetes comes from conda-forge: put micromamba on PATH")
        for name in names:
            shutil.copy(installed / name, programs)
    script = Path(__file__).with_name("images.sh")
    arguments = [ROOT, builds.package(), hw_spec.__version__, folder / "kubernetes"]
    subprocess.run([*as_root, "sh", str(script), *map(str, arguments)], check=True)


def add_apparmor_4(folder: Path, as_root: Sequence[str]) -> None:
    """Debian 13's parser, since 12's knows no user namespaces, and the profile for bwrap that Ubuntu has."""
    options = ["--quiet", "--variant=extract", "--include=apparmor,apparmor-profiles", "--dpkgopt=force-unsafe-io"]
    subprocess.run([*as_root, "mmdebstrap", *options, "trixie", str(folder / "apparmor-4.tar")], check=True)
