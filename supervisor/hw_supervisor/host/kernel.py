"""Checks on the kernel. Each reads from `proc_sys`, which is /proc/sys."""

import platform
import re
import resource
from collections.abc import Iterator
from pathlib import Path

from hw_supervisor import linux
from hw_supervisor.policy.findings import ENFORCING, EVERY_MODE, Finding

#: It brought cgroup.kill, quotactl_fd, and RLIMIT_NPROC counted for each user namespace.
OLDEST = (5, 14)
_OTHER_NAMESPACES = ("mnt", "pid", "net", "ipc", "uts", "cgroup")
PROC_SYS = Path("/proc/sys")
_APPARMOR_FIX = (
    "on a deployed host, run `hw-host prepare`. For development, use /usr/bin/bwrap under Ubuntu's own profile: "
    "sudo apt-get install apparmor-profiles && "
    "sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
    "sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"
)


def _setting(proc_sys: Path, name: str) -> str | None:
    try:
        return (proc_sys / name.replace(".", "/")).read_text().strip()
    except OSError:
        return None


def _turn_on(name: str, value: int) -> str:
    """Loads our file alone. Loading every file would undo what was set since the boot, such as forwarding."""
    file = "/etc/sysctl.d/60-humanwork-sandbox.conf"
    return f"echo {name}={value} | sudo tee -a {file} && sudo sysctl -p {file}"


def check(proc_sys: Path = PROC_SYS) -> Iterator[Finding]:
    release = platform.release()
    yield Finding(
        "kernel_too_old",
        EVERY_MODE,
        "Linux is 5.14 or later",
        f"this is Linux {release}" if tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST else None,
        "boot a newer kernel",
    )
    groups = {
        "user_namespaces_disabled": {
            "user.max_user_namespaces": 32768,
            "kernel.unprivileged_userns_clone": 1,
        },
        "namespace_disabled": {f"user.max_{kind}_namespaces": 32768 for kind in _OTHER_NAMESPACES},
    }
    for (blocker, settings), kinds in zip(groups.items(), ("user", ", ".join(_OTHER_NAMESPACES)), strict=True):
        off = [name for name in settings if _setting(proc_sys, name) == "0"]
        yield Finding(
            blocker,
            EVERY_MODE,
            f"an unprivileged user can make {kinds} namespaces",
            f"{' and '.join(off)} is 0" if off else None,
            "; ".join(_turn_on(name, settings[name]) for name in off),
        )
    yield landlock_renames(linux.landlock_abi())
    yield _core_handler(_setting(proc_sys, "kernel.core_pattern") or "")


def landlock_renames(abi: int) -> Finding:
    """It blocks no mode: the walls hold, and many programs copy the file instead."""
    return Finding(
        "landlock_forbids_renames",
        (),
        "programs can rename and link files between folders",
        "this kernel has Landlock ABI 1, under which that fails with EXDEV" if abi == 1 else None,
        "boot Linux 5.19 or later",
    )


def _core_handler(pattern: str) -> Finding:
    """Each sandbox has a core limit of 1, which stops a dump to a file or a pipe, but not to a socket."""
    problem = None
    if pattern.startswith("@"):
        problem = "kernel.core_pattern names a socket, which gets a crash whatever the core limit"
    elif pattern.startswith("|") and resource.getrlimit(resource.RLIMIT_CORE)[1] == 0:
        problem = "kernel.core_pattern names a program, and this process's hard core limit of 0 cannot be made 1"
    fix = (
        "for a program, set LimitCORE=0:1 in the supervisor's unit; "
        "for a socket, set the host's crash collector up to take dumps through a program"
    )
    return Finding("core_handler_reachable", ENFORCING, "a sandbox's crash reaches no core handler", problem, fix)


def explain_launch(failure: str | None, proc_sys: Path = PROC_SYS) -> Iterator[Finding]:
    """Whether AppArmor exempts bwrap shows only by trying, so it is blamed only for a failed trial."""
    restricted = _setting(proc_sys, "kernel.apparmor_restrict_unprivileged_userns") == "1"
    refused = bool(failure and re.search("bwrap: .*(Permission denied|not permitted|No permissions)", failure))
    yield Finding(
        "apparmor_blocks_userns",
        EVERY_MODE,
        "AppArmor lets bwrap use user namespaces",
        f"AppArmor restricts them, as on Ubuntu 24.04 ({failure})" if restricted and refused else None,
        _APPARMOR_FIX,
    )
    yield Finding(
        "sandbox_launch_failed",
        EVERY_MODE,
        "a trial sandbox reaches the gate, confined as planned",
        None if restricted and refused else failure,
        "remove the cause; in a container, allow nested namespaces and an unmasked /proc, or use a virtual machine",
    )
