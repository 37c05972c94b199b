"""Other sandboxes, each set up as its own documentation recommends, as targets for the same adversaries."""

import contextlib
import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hw_probes import jail
from hw_probes.contract import Contract, Need, Observation, observe
from hw_probes.decoys import Decoys

_PATIENCE_SECONDS = 90
Command = Callable[[jail.Stage, list[str]], list[str]]
SANDLOCK = (sys.executable, "-I", str(Path(__file__).with_name("sandlock_runner.py")))


def has_sandlock() -> bool:
    return importlib.util.find_spec("sandlock") is not None


def _bubblewrap(stage: jail.Stage, argv: list[str]) -> list[str]:
    """The example in its README, with every namespace unshared."""
    options = f"""
        --ro-bind /usr /usr --dir /tmp --proc /proc --dev /dev --unshare-all --die-with-parent --new-session
        --ro-bind {stage.programs} {stage.programs} --bind {stage.output} /workspace/output --chdir /workspace/output
    """
    return ["bwrap", *options.split(), *argv]


def _gvisor(stage: jail.Stage, argv: list[str]) -> list[str]:
    """The bundle that `runsc spec` writes, with no network. It may not touch our cgroups."""
    bundle = stage.output.with_name(f"bundle-{secrets.token_hex(4)}")
    for folder in ("workspace/output", "tmp", str(stage.programs)[1:]):
        (bundle / "rootfs" / folder).mkdir(parents=True)
    subprocess.run(["runsc", "spec"], cwd=bundle, check=True)
    spec = json.loads((bundle / "config.json").read_text())
    spec["process"] |= {"args": argv, "cwd": "/workspace/output", "terminal": False}
    spec["mounts"] += [
        {"type": "bind", "source": str(stage.programs), "destination": str(stage.programs), "options": ["ro"]},
        {"type": "bind", "source": str(stage.output), "destination": "/workspace/output"},
    ]
    (bundle / "config.json").write_text(json.dumps(spec))
    options = [f"--root={bundle}/state", "--network=none", "--ignore-cgroups", "--platform=ptrace"]
    return ["runsc", *options, "run", f"--bundle={bundle}", bundle.name]


def _sandbox_runtime(stage: jail.Stage, argv: list[str]) -> list[str]:
    """Settings from its README: no domains, the working folder writable, and ~/.ssh unreadable."""
    settings = stage.output.with_name("srt.json")
    filesystem = {"denyRead": ["~/.ssh"], "allowWrite": ["."], "denyWrite": []}
    settings.write_text(json.dumps({"network": {"allowedDomains": [], "deniedDomains": []}, "filesystem": filesystem}))
    return ["srt", "--settings", str(settings), *argv]


def _nsjail(stage: jail.Stage, argv: list[str]) -> list[str]:
    """The one-off mode and the ids of its quick start, with an empty root and no seccomp policy."""
    options = f"-Mo -q --user 99999 --group 99999 -R {stage.programs} -B {stage.output}:/workspace/output -T /tmp"
    return ["nsjail", *options.split(), "--cwd", "/workspace/output", "--", *argv]


def _sandlock(stage: jail.Stage, argv: list[str]) -> list[str]:
    """Its quick start, with the working folder writable too."""
    return [*SANDLOCK, "run", str(stage.programs), str(stage.output), *argv]


@dataclass
class Peer:
    name: str
    program: str
    command: Command
    needs_root: bool = False
    lacks: dict[Need, str] = field(default_factory=lambda: {"proxy": "it is compared with its network off"})

    def is_usable(self) -> bool:
        is_installed = has_sandlock() if self.program == "sandlock" else bool(shutil.which(self.program))
        return is_installed and (os.geteuid() == 0 or not self.needs_root)

    def _run(self, stage: jail.Stage, argv: list[str]) -> tuple[int, bytes]:
        """Its caller has a secret in its environment and a descriptor open, as the control's has."""
        environment = jail.ENVIRONMENT | {"PATH": os.environ["PATH"], "HOME": str(stage.output)}
        with open(os.devnull) as spare, tempfile.TemporaryFile() as stdout:
            done = subprocess.run(
                self.command(stage, argv),
                cwd=stage.output,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                pass_fds=[spare.fileno()],
                timeout=_PATIENCE_SECONDS,
                **({} if self.needs_root else jail.unprivileged()),
            )
            return done.returncode, os.pread(stdout.fileno(), 1 << 20, 0)

    @contextlib.contextmanager
    def attack(self, contract: Contract, decoys: Decoys) -> Iterator[Observation]:
        stage = jail.Stage.set(contract, decoys)
        if stage.earlier:
            self._run(stage, stage.earlier)
        code, stdout = self._run(stage, stage.argv)
        try:
            yield observe(stdout, b"", "ok" if code == 0 else "exit_nonzero", None, self.name)
        finally:
            for folder in ("/tmp", "/dev/shm"):
                Path(folder, decoys.mark).unlink(missing_ok=True)


PEERS = (
    Peer("bubblewrap", "bwrap", _bubblewrap),
    Peer("gVisor", "runsc", _gvisor, needs_root=True),
    Peer("sandbox-runtime", "srt", _sandbox_runtime),
    Peer("nsjail", "nsjail", _nsjail),
    Peer("sandlock", "sandlock", _sandlock),
)
