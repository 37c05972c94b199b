"""Makes systemd run the release that this command belongs to, whether it came as a package or as a wheel."""

import grp
import pwd
import sys
from collections.abc import Iterator
from pathlib import Path

from hw_host import units
from hw_host.changes import Changes, Step
from hw_host.programs import HostError, run
from hw_spec import ownership

PREFIX = Path(sys.prefix)
SHARE = PREFIX / "share/humanwork-sandbox"
_PACKAGE = Path("/usr/lib/humanwork-sandbox")
#: The wheel's units start the release that this link names.
_CURRENT = Path("/opt/humanwork-sandbox/current")
_SYSUSERS, _TMPFILES = (Path(f"/etc/{kind}.d/humanwork-sandbox.conf") for kind in ("sysusers", "tmpfiles"))


def steps() -> Iterator[Step]:
    if not SHARE.is_dir() or (opening := ownership.opening(PREFIX / "bin" / units.SUPERVISOR)):
        cause = opening if SHARE.is_dir() else f"{SHARE} is missing"
        raise HostError(f"this install cannot serve: {cause}. Install the package, or the wheel under /opt")
    if all(map(_starts_this_release, units.NAMES)):
        return
    if PREFIX.resolve() == _PACKAGE:
        yield Step(f"use the package's units, and keep those in {units.LASTING} as *.replaced", _select_package)
    else:
        yield Step(f"make the users, install the units in {units.LASTING}, and link {_CURRENT} here", _select_wheel)


def make_folders() -> None:
    """Makes the folders in /run, and gives the sandbox root its owner."""
    run("systemd-tmpfiles", "--create", _TMPFILES.name)


def _starts_this_release(unit: str) -> bool:
    program = units.program(unit)
    return program is not None and program.resolve() == (PREFIX / "bin" / unit).resolve()


def _select_package(changes: Changes) -> None:
    with units.reloading(changes):
        for path in (units.LASTING / f"{unit}.service" for unit in units.NAMES):
            if path.is_file():
                changes.write(path.with_suffix(".service.replaced"), path.read_bytes())
                changes.remove(path)
    _check()


def _select_wheel(changes: Changes) -> None:
    changes.write(_SYSUSERS, (SHARE / "sysusers.conf").read_bytes())
    changes.write(_TMPFILES, (SHARE / "tmpfiles.conf").read_bytes())
    for name in units.NAMES:
        if not _has_account(name):
            changes.on_undo(lambda name=name: _has_account(name) and run("userdel", name))  # type: ignore[misc]
    run("systemd-sysusers", _SYSUSERS)
    for folder in ("/run/humanwork-sandbox", "/var/lib/humanwork-sandbox"):
        changes.will_create(Path(folder))
    make_folders()
    with units.reloading(changes):
        changes.link(_CURRENT, str(PREFIX.resolve()))
        for name in (f"{unit}.service" for unit in units.NAMES):
            changes.write(units.LASTING / name, (SHARE / name).read_bytes())
    _check()


def _has_account(name: str) -> bool:
    try:
        pwd.getpwnam(name), grp.getgrnam(name)
    except KeyError:
        return False
    return True


def _check() -> None:
    for unit in (unit for unit in units.NAMES if not _starts_this_release(unit)):
        advice = f"`systemctl cat {unit}` shows the drop-in or the mask that is in the way; remove it"
        raise HostError(f"the unit {unit} starts {units.program(unit) or 'nothing'}, and not this release. {advice}")
