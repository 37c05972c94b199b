"""The other ways to run a program. Each peer takes part if it is installed."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from hw_probes import peers
from hw_probes.bench.timing import Contender

BARE = "bare bwrap"
TRUE = "/usr/bin/true"
_BWRAP = (
    "--unshare-all --unshare-user --disable-userns --new-session --die-with-parent --ro-bind /usr /usr "
    "--symlink usr/lib /lib --symlink usr/lib64 /lib64 --symlink usr/bin /bin --proc /proc --dev /dev "
    "--tmpfs /tmp --tmpfs /workspace --remount-ro /"
)
_NSJAIL = "-Mo -Q --user 99999 --group 99999 -R /usr -R /lib -R /lib64 -T /tmp -T /workspace --"


def spawning(program: str, *arguments: str) -> Contender:
    path, environment = shutil.which(program) or program, {"PATH": os.environ["PATH"]}

    def contender() -> float:
        start = time.perf_counter()
        if os.waitpid(os.posix_spawn(path, [path, *arguments], environment), 0)[1]:
            raise RuntimeError(f"{program} failed")
        return time.perf_counter() - start

    return contender


def bare_bwrap() -> Contender:
    return spawning("bwrap", *_BWRAP.split(), TRUE)


def quick(held: contextlib.ExitStack) -> dict[str, Contender]:
    found = {"no sandbox": spawning(TRUE), BARE: bare_bwrap()}
    if shutil.which("nsjail"):
        found["nsjail"] = spawning("nsjail", *_NSJAIL.split(), TRUE)
    if peers.has_sandlock():
        found["sandlock"] = _sandlock(held)
    return found


def _sandlock(held: contextlib.ExitStack) -> Contender:
    """It is timed around its library call, so the start of Python does not count against it."""
    argv = [*peers.SANDLOCK, "time", TRUE]
    runner = held.enter_context(subprocess.Popen(argv, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    def contender() -> float:
        assert runner.stdin
        assert runner.stdout
        runner.stdin.write(b"\n")
        return float(runner.stdout.read(100))

    return contender


@contextlib.contextmanager
def ipykernel(home: Path | None = None) -> Iterator[Callable[[str], str]]:
    """Gives a function that runs a cell, and returns all that the kernel showed for it."""
    from jupyter_client.manager import start_new_kernel

    def run_cell(code: str) -> str:
        shown: list[object] = []
        client.execute_interactive(code, output_hook=lambda message: shown.append(message["content"]))
        return str(shown)

    environment = {**os.environ, **({"HOME": str(home)} if home else {})}
    manager, client = start_new_kernel(stderr=subprocess.DEVNULL, env=environment)
    try:
        yield run_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def slow(held: contextlib.ExitStack) -> dict[str, Contender]:
    folder = Path(held.enter_context(tempfile.TemporaryDirectory()))
    found = {}
    if shutil.which("runsc") and os.geteuid() == 0:
        found["gVisor"] = _gvisor(folder)
    if shutil.which("srt"):
        files: dict[str, list[str]] = {"denyRead": [], "allowWrite": [], "denyWrite": []}
        settings = {"network": {"allowedDomains": [], "deniedDomains": []}, "filesystem": files}
        (folder / "srt.json").write_text(json.dumps(settings))
        found["sandbox-runtime"] = spawning("srt", "--settings", str(folder / "srt.json"), TRUE)
    return found


def _gvisor(folder: Path) -> Contender:
    """The bundle that `runsc spec` writes, with /usr and no network. It may not touch our cgroups."""
    (folder / "rootfs/usr").mkdir(parents=True)
    for name in ("lib", "lib64"):
        (folder / "rootfs" / name).symlink_to(f"usr/{name}")
    subprocess.run(["runsc", "spec"], cwd=folder, check=True)
    spec = json.loads((folder / "config.json").read_text())
    spec["process"] |= {"args": [TRUE], "terminal": False}
    spec["mounts"].append({"type": "bind", "source": "/usr", "destination": "/usr", "options": ["ro"]})
    (folder / "config.json").write_text(json.dumps(spec))
    options = (f"--root={folder}/state", "--network=none", "--ignore-cgroups", "--platform=ptrace")
    return spawning("runsc", *options, "run", f"--bundle={folder}", "bench")
