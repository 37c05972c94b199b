"""Compiles the static Zig programs into the wheel, so that users need no compiler."""

import hashlib
import importlib.metadata
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROGRAMS = {
    "supervisor/native/launcher.zig": "supervisor/hw_supervisor/bin/launcher",
    "supervisor/native/sandbox_init.zig": "supervisor/hw_supervisor/bin/sandbox-init",
    "supervisor/native/capability_shell.zig": "supervisor/hw_supervisor/bin/capability-shell",
    "supervisor/native/workspace_helper.zig": "supervisor/hw_supervisor/bin/workspace-helper",
    "adversaries/src/main.zig": "adversaries/hw_adversaries/bin/adversary",
}
MACHINES = ("x86_64", "aarch64")


def compile_program(source: Path, target: Path, machine: str) -> None:
    target.parent.mkdir(exist_ok=True)
    # ReleaseSafe keeps the bounds checks. Naming the target selects its baseline processor.
    flags = ["-O", "ReleaseSafe", "-fstrip", "-fsingle-threaded", "-target", f"{machine}-linux"]
    command = [sys.executable, "-m", "ziglang", "build-exe", *flags, f"-femit-bin={target}", str(source)]
    subprocess.run(command, check=True)


def _stamp(root: Path, machine: str) -> str:
    """Covers the compiler, the sources and the programs as they are now."""
    sources = {path for source in PROGRAMS for path in (root / source).parent.glob("*.zig")}
    paths = [Path(__file__), *sorted(sources), *(root / target for target in PROGRAMS.values())]
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else "absent" for path in paths]
    return " ".join([machine, importlib.metadata.version("ziglang"), *hashes])


class ZigHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # For a cross build, _PYTHON_HOST_PLATFORM changes this.
        machine = sysconfig.get_platform().partition("-")[2]
        if sys.platform != "linux" or machine not in MACHINES:
            raise RuntimeError(f"The sandbox needs Linux on x86-64 or aarch64, not {sys.platform} {machine}.")
        root = Path(self.root)
        stamp = root / ".cache" / "native-programs"
        if not stamp.exists() or stamp.read_text() != _stamp(root, machine):
            with ThreadPoolExecutor() as pool:
                jobs = [pool.submit(compile_program, root / s, root / t, machine) for s, t in PROGRAMS.items()]
            for job in jobs:
                job.result()
            stamp.parent.mkdir(exist_ok=True)
            stamp.write_text(_stamp(root, machine))
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{machine}"
