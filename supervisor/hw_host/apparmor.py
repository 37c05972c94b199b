"""Where AppArmor restricts user namespaces, as on Ubuntu, gives them to the supervisor's unit and to nobody else."""

from collections.abc import Iterator
from pathlib import Path

from hw_host import release, units
from hw_host.changes import Changes, Step
from hw_host.programs import run

RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_NAME = "humanwork-sandbox"
_PROFILE = Path("/etc/apparmor.d", _NAME)
#: Release 0.1.0 advised this one. It gives user namespaces to all who run bwrap, and clashes with Ubuntu's own.
_WITHDRAWN = Path("/etc/apparmor.d/humanwork-bwrap")
_DROP_IN = units.drop_in(units.LASTING, units.SUPERVISOR, "apparmor")


def steps() -> Iterator[Step]:
    if not _is_restricted():
        return
    if _WITHDRAWN.exists():
        yield Step(f"unload and remove {_WITHDRAWN}, which gives user namespaces to every user", _withdraw)
    if not (_DROP_IN.exists() and _PROFILE.exists() and _PROFILE.read_bytes() == _shipped()):
        yield Step(f"load {_PROFILE}, and run the supervisor under it", _install)


def prefix() -> tuple[str, ...]:
    """What goes before the argv of a command that makes sandboxes of its own."""
    return ("aa-exec", "--profile", _NAME, "--") if _is_restricted() else ()


def _is_restricted() -> bool:
    return RESTRICTION.exists() and RESTRICTION.read_text().strip() == "1"


def _shipped() -> bytes:
    return (release.SHARE / "apparmor" / _NAME).read_bytes()


def _withdraw(changes: Changes) -> None:
    changes.on_undo(lambda: _load(_WITHDRAWN))
    _unload(_WITHDRAWN)
    changes.remove(_WITHDRAWN)


def _install(changes: Changes) -> None:
    is_new = not _PROFILE.exists()
    if not is_new:
        changes.on_undo(lambda: _load(_PROFILE))
    changes.write(_PROFILE, _shipped())
    if is_new:
        changes.on_undo(lambda: _unload(_PROFILE))
    _load(_PROFILE)
    with units.reloading(changes):
        changes.write(_DROP_IN, f"[Service]\nAppArmorProfile={_NAME}\n".encode())


def _load(profile: Path) -> None:
    run("apparmor_parser", "--replace", profile)


def _unload(profile: Path) -> None:
    run("apparmor_parser", "--remove", profile, accepted=(0, 254))  # 254 means that it was not loaded
