"""Which bubblewrap this is, and whether it may be used."""

import os
import re
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from hw_spec import ownership
from hw_spec.config import SupervisorConfig
from hw_supervisor import linux
from hw_supervisor.host.binaries import Binary
from hw_supervisor.linux.launcher import Launcher
from hw_supervisor.policy.findings import EVERY_MODE, Finding

#: The first with --disable-userns.
OLDEST = (0, 8, 0)
_INSTALL = "sudo apt-get install bubblewrap (Debian 12, Ubuntu 24.04 or later), or set supervisor.bwrapPath"
#: Other programs on the host may need the original as it is.
_USE_A_COPY = "copy it to a new folder under /opt, run chmod u-s,g-s on the copy, and set supervisor.bwrapPath to that"
_NOBODY = 65534


@dataclass(frozen=True)
class Bwrap:
    binary: Binary
    version: str


def locate(config: SupervisorConfig) -> Path:
    return Path(config.bwrap_path or shutil.which("bwrap") or "/usr/bin/bwrap").resolve()


def inspect(config: SupervisorConfig, launcher: Launcher) -> tuple[Bwrap | None, list[Finding]]:
    """Stops at the first objection, so that a program that is refused is never run."""
    path = locate(config)
    findings: list[Finding] = []

    def passes(name: str, requirement: str, problem: str | None, fix: str) -> bool:
        findings.append(Finding(name, EVERY_MODE, requirement, problem, fix))
        return problem is None

    try:
        binary, mode = Binary.read(path), path.stat().st_mode
    except OSError as error:
        passes("bwrap_missing", "bubblewrap is installed", f"{path}: {error.strerror}", _INSTALL)
        return None, findings
    passes("bwrap_missing", "bubblewrap is installed", None, _INSTALL)
    setuid = f"{path} is setuid or setgid" if mode & (stat.S_ISUID | stat.S_ISGID) else None
    other = f"{path} has the hash {binary.hash}" if config.bwrap_hash not in (None, binary.hash) else None
    if not (
        passes("bwrap_setuid", "bubblewrap has no privilege of its own", setuid, _USE_A_COPY)
        and passes("bwrap_hash_mismatch", "bubblewrap has the pinned hash, if any", other, _repin("bwrapHash"))
    ) or (config.mode != "development" and ownership.opening(path)):
        return None, findings  # the last of these is reported as binary_path_writable

    said = _ask_version(path, launcher)
    match = re.fullmatch(r"bubblewrap ((\d+)\.(\d+)\.(\d+)\S*)", said)
    version = match[1] if match else ""
    recent = match and tuple(map(int, match.groups()[1:])) >= OLDEST
    old = None if recent else f"{path} --version says {said!r}"
    other = f"{path} is version {version}" if config.bwrap_version not in (None, version) else None
    usable = passes("bwrap_too_old", "bubblewrap is 0.8.0 or later", old, _INSTALL) and passes(
        "bwrap_version_mismatch", "bubblewrap has the pinned version, if any", other, _repin("bwrapVersion")
    )
    return Bwrap(binary, version) if usable else None, findings


def _repin(key: str) -> str:
    return f"install the pinned build, or review this one and set supervisor.{key} to it"


def _ask_version(path: Path, launcher: Launcher) -> str:
    folder = os.open("/", linux.FOLDER)
    try:
        with open(linux.memfd("version"), "r+b") as said:
            uid = _NOBODY if linux.is_privileged() else None
            child = launcher.start([str(path), "--version"], [said.fileno()] * 3, folder, uid, timeout_ms=10_000)
            child.wait()
            return os.pread(said.fileno(), 200, 0).decode(errors="replace").strip()
    except OSError as error:
        return str(error)
    finally:
        os.close(folder)
