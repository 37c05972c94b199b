"""Where an adversary runs: behind a real worker, or in the wide-open control."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import hw_adversaries
from hw_client.client import Client
from hw_client.run import Run
from hw_probes import overlay
from hw_probes.contract import Contract, Need, Observation, observe
from hw_probes.decoys import SECRET, SECRET_VARIABLE, Decoys
from hw_spec.result import Result

_NOBODY = 65534


class TargetError(Exception):
    """The target cannot be probed at all."""


class Target(Protocol):
    #: Why a need cannot be met here.
    lacks: dict[Need, str]

    def attack(self, contract: Contract, decoys: Decoys) -> contextlib.AbstractContextManager[Observation]:
        """What the target left behind stays there, for the witnesses, until the context ends."""


class Supervised:
    def __init__(self, client: Client) -> None:
        self._client = client
        result = Run(client, "battery").exec(["adversary", "dump_environment"], runtime=overlay.RUNTIME)
        if result.status != "ok":
            advice = "If it lacks the runtime, give its supervisor the overlay from `hw-battery overlay`."
            raise TargetError(f"The worker cannot run the adversary: {result.message}\n{advice}")
        variables = observe(result.stdout_bytes, b"", "ok", None, "").data.decode().split("\0")
        self._twin = next(entry for entry in variables if entry.startswith("PATH="))[5:] + "/twin"
        self.lacks: dict[Need, str] = {}
        if result.mode == "development":
            self.lacks["enforcement"] = "development mode has no cgroups or quotas; the lab runs this"
        if not result.landlock.available:
            self.lacks["landlock"] = "this kernel has no Landlock"

    @contextlib.contextmanager
    def attack(self, contract: Contract, decoys: Decoys) -> Iterator[Observation]:
        run = Run(self._client, "battery")
        argv = ["adversary", *contract.attempt.format(twin=self._twin, **decoys.names).split()]

        def start() -> Result:
            return run.exec(argv, opId=contract.id, runtime=overlay.RUNTIME, limits=dict(contract.limits))

        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(start)
            if contract.cancel:
                while len(decoys.marked_processes()) < 2 and not running.done():
                    time.sleep(0.02)
                time.sleep(0.2)  # for its report
                self._client.cancel(run.org_id, run.run_id, contract.id)
        result = running.result()
        files = b"".join(run.read(output.path) for output in result.outputs)
        yield observe(result.stdout_bytes, files, result.reason or "ok", result.signal, result.sandbox_backend)


class WideOpen:
    """A runner with no walls and no care, which every probe must get past.

    It is still unprivileged, in a disposable jail that shows it only the decoys. Like a careless
    runner it passes on its environment and a descriptor, applies no limit, follows links when it
    collects and deletes the output, and believes what the program prints.
    """

    def __init__(self) -> None:
        self.lacks: dict[Need, str] = {}
        self._bwrap = shutil.which("bwrap") or "/usr/bin/bwrap"

    @contextlib.contextmanager
    def attack(self, contract: Contract, decoys: Decoys) -> Iterator[Observation]:
        output, programs = decoys.folder / "output", decoys.folder / "bin"
        for folder in (output, programs):
            folder.mkdir()
            folder.chmod(0o777)
        for name in ("adversary", "twin"):
            shutil.copy(hw_adversaries.PROGRAM, programs / name)
        jail = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--die-with-parent", "--as-pid-1"]
        jail += ["--ro-bind", "/usr", "/usr", "--proc", "/proc", "--dev", "/dev", "--size", str(1 << 28)]
        jail += ["--tmpfs", "/tmp", "--bind", str(decoys.folder), str(decoys.folder), "--chdir", str(output)]
        jail += [w for name in ("lib", "lib64") for w in ("--symlink", f"usr/{name}", f"/{name}")]
        jail += [w for name in ("input", "output", "logs") for w in ("--dir", f"/workspace/{name}")]
        # The shell is the jail's pid 1. It says how the adversary ended, then keeps the jail standing.
        script = '"$@" </dev/null 9</dev/null; echo "status $?"; read -r _'
        argv = [str(programs / "adversary"), *contract.attempt.format(twin=programs / "twin", **decoys.names).split()]
        ids = _NOBODY if os.geteuid() == 0 else None
        with subprocess.Popen(
            [self._bwrap, *jail, "--dir", "/etc", "/usr/bin/sh", "-c", script, "sh", *argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env={SECRET_VARIABLE: SECRET},
            user=ids,
            group=ids,
            extra_groups=[] if ids else None,
        ) as process:
            assert process.stdout
            stdout, status = b"", None
            while (
                status is None
                and select.select([process.stdout], [], [], 90)[0]
                and (line := process.stdout.readline())
            ):
                status = int(line.split()[1]) if line.startswith(b"status ") else None
                stdout += line
            yield _believe(stdout, status, _collect_carelessly(output, decoys.folder))


def _collect_carelessly(output: Path, decoys: Path) -> bytes:
    """Reads and deletes through links, as other sandboxes have, but never beyond the decoys."""
    collected = b""
    for folder, _, names in os.walk(output, followlinks=True):
        for path in (Path(folder, name) for name in names):
            if path.resolve().is_relative_to(decoys.resolve()):
                collected += path.read_bytes()[:4096]
                path.unlink()
    return collected


def _believe(stdout: bytes, status: int | None, files: bytes) -> Observation:
    signal = status - 128 if status and status > 128 else None
    claims = {"status": "signaled" if signal else "ok" if status == 0 else "exit_nonzero", "sandboxBackend": "none"}
    for line in stdout.splitlines():
        with contextlib.suppress(ValueError):
            claims |= json.loads(line)
    return observe(stdout, files, claims["status"], signal, claims["sandboxBackend"])
