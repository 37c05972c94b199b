"""Runs the system's programs and our other commands."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Container, Mapping
from pathlib import Path

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_STOP_SECONDS = 30

Word = str | Path


class HostError(Exception):
    """A step failed. The message has the cause."""


def run(*argv: Word, accepted: Container[int] = (0,), variables: Mapping[str, str] = {}, quiet: bool = True) -> str:
    """Returns what the program printed. Unless `quiet`, its stderr is ours."""
    # A caller's variables could name another root or worker. In a session of its own, it gets no Ctrl-C but from us.
    environment = {"PATH": _SYSTEM_PATH, "LANG": "C.UTF-8", **variables}
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if quiet else None,
        env=environment,
        cwd="/",
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            printed, said = process.communicate()
        except BaseException:
            _stop(process)
            raise
    if process.returncode not in accepted:
        last_lines = " ".join((said or "").strip().splitlines()[-3:])
        raise HostError(f"`{shlex.join(map(str, argv))}` ended with the status {process.returncode}. {last_lines}")
    return printed


def ours(package: str) -> tuple[str, ...]:
    """The argv of another command of this release."""
    return sys.executable, "-P", "-m", package


def _stop(process: subprocess.Popen[str]) -> None:
    """Lets the program and its children clean up, and then kills what is left of them."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_STOP_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
