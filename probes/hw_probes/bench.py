"""`nox -s bench`: our cost as a ratio to bare bubblewrap, interleaved in one run."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from hw_client.run import Run
from hw_client.stack import DevelopmentStack

_BARE = (
    "--unshare-all --unshare-user --disable-userns --new-session --die-with-parent --ro-bind /usr /usr "
    "--symlink usr/lib /lib --symlink usr/lib64 /lib64 --symlink usr/bin /bin --proc /proc --dev /dev "
    "--tmpfs /tmp --tmpfs /workspace --remount-ro / /usr/bin/true"
)
_PAUSE_SECONDS = 0.015


def medians(rounds: int, *contenders: Callable[[], object]) -> list[float]:
    """The median milliseconds of each, taking turns so that they share the machine's moods."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for taken, contender in zip(times, contenders, strict=True):
            time.sleep(_PAUSE_SECONDS)
            start = time.perf_counter()
            contender()
            taken.append((time.perf_counter() - start) * 1000)
    return [statistics.median(taken) for taken in times]


def bare_bwrap(path: str = shutil.which("bwrap") or "bwrap") -> None:
    if os.waitpid(os.posix_spawn(path, [path, *_BARE.split()], {}), 0)[1]:
        raise RuntimeError("bare bwrap failed")


def succeed(run: Run, *argv: str, **fields: object) -> None:
    if (result := run.exec(argv, b"", None, **fields)).status != "ok":
        raise RuntimeError(f"{result.message}\n{result.stderr}")


def private_stack() -> None:
    argv = [str(Path(sys.executable).with_name("hw-sandbox")), "run", "--", "true"]
    subprocess.run(argv, input=b"", capture_output=True, check=True, env={"PATH": os.environ["PATH"]})


def main() -> None:
    with DevelopmentStack() as stack:
        client = stack.connect()
        bare, ours = medians(300, bare_bwrap, lambda: succeed(Run(client, "bench"), "true"))
    print(f"bare bwrap, true                   {bare:7.1f} ms")
    print(f"one operation, true                {ours:7.1f} ms   {ours / bare:.2f}x bare bwrap (target 3x)")
    print(f"hw-sandbox run, private stack      {medians(7, private_stack)[0]:7.0f} ms   (target 1500)")


if __name__ == "__main__":
    main()
