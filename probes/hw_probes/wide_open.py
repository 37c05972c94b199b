"""The control: a target with no walls."""

import contextlib
import json
import os
import select
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import hw_adversaries
from hw_probes.contract import Contract, Need, Observation, observe
from hw_probes.decoys import SECRET, SECRET_VARIABLE, Decoys
from hw_probes.internet import CARELESS_PROXY_PORT
from hw_probes.netns import OUTSIDE

_NOBODY = 65534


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
        # With no walls, a neighbour and its proxy are listeners like any other.
        names = {"twin": programs / "twin", "neighbour": OUTSIDE, "neighbour_proxy": OUTSIDE, **decoys.names}
        names["proxy_port"] = names["port"]
        argv = [str(programs / "adversary"), *contract.attempt.format(**names).split()]
        ids = _NOBODY if os.geteuid() == 0 else None
        with subprocess.Popen(
            [self._bwrap, *jail, "--dir", "/etc", "/usr/bin/sh", "-c", script, "sh", *argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env={SECRET_VARIABLE: SECRET, "http_proxy": f"http://{OUTSIDE}:{CARELESS_PROXY_PORT}"},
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
