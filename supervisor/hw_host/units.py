"""The two daemons' systemd units."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from hw_host.changes import Changes
from hw_host.programs import HostError, run

SUPERVISOR, WORKER = NAMES = ("hw-supervisor", "hw-worker")
#: The operator's units and drop-ins, and those that a reboot removes.
LASTING, TEMPORARY = Path("/etc/systemd/system"), Path("/run/systemd/system")


def drop_in(folder: Path, unit: str, name: str) -> Path:
    return folder / f"{unit}.service.d" / f"{name}.conf"


def show(unit: str, name: str) -> str:
    return run("systemctl", "show", "--value", f"--property={name}", unit).strip()


def program(unit: str) -> Path | None:
    """The file that the unit starts, or None if there is no such unit."""
    found = re.search(r"path=(\S+)", show(unit, "ExecStart"))
    return Path(found[1]) if found else None


def running() -> list[str]:
    return [unit for unit in NAMES if show(unit, "ActiveState") in ("active", "activating", "reloading")]


@contextlib.contextmanager
def reloading(changes: Changes) -> Iterator[None]:
    """For a block that changes what systemd reads. It reads that again after the block, and after its undoing."""
    changes.on_undo(lambda: run("systemctl", "daemon-reload"))
    yield
    run("systemctl", "daemon-reload")


def stop(changes: Changes) -> None:
    """Drains the daemons. The way back starts those that ran, once every later change has been taken back."""
    if were_running := running():
        changes.on_undo(lambda: _start(*were_running))
        run("systemctl", "stop", *were_running)


def start(changes: Changes, *names: str) -> None:
    changes.on_undo(lambda: run("systemctl", "stop", *NAMES))
    _start(*names)


def enable(changes: Changes) -> None:
    for unit in NAMES:
        link = LASTING / "multi-user.target.wants" / f"{unit}.service"
        changes.remove(link)  # it may lead to the unit of an earlier release
    run("systemctl", "enable", *NAMES)


def _start(*names: str) -> None:
    try:
        run("systemctl", "start", *names)
    except HostError:
        options = ["--output=cat", "--lines=8", "--no-pager", *(f"--unit={name}" for name in names)]
        journal = run("journalctl", *options)
        raise HostError(f"{' or '.join(names)} did not start. The journal ends:\n{journal}") from None
