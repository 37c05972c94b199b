"""How to take each wall away."""

import os
import shutil
import struct
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hw_probes.decoys import SECRET_VARIABLE
from hw_supervisor import linux
from hw_supervisor.host import binaries
from hw_supervisor.network import firewall, proxy
from hw_supervisor.network.order import PROXY, ProxyOrder
from hw_supervisor.policy import profile, shell_call
from hw_supervisor.resources import cgroups, quotas, watched
from hw_supervisor.sandbox import seccomp
from hw_supervisor.sandbox.gate import Gate

_SOURCES = Path(__file__).parents[2] / "supervisor" / "native"

#: Takes a scratch folder. The decoys lie below it.
Removal = Callable[[Path], None]


def _patch(owner: object, name: str, value: object) -> None:
    getattr(owner, name)  # a rename must fail here, and not leave the wall standing
    setattr(owner, name, value)


def _edit_arguments(*edits: tuple[str, str]) -> None:
    """The check at the gate goes too, because it would refuse most of these sandboxes."""
    original = profile.build

    def build(*arguments: Any) -> profile.Profile:
        made = original(*arguments)
        line = " ".join(made.arguments)
        for old, new in edits:
            assert old in line, old
            line = line.replace(old, new)
        return replace(made, arguments=tuple(line.split()))

    _patch(profile, "build", build)
    _patch(Gate, "verify", lambda *_: None)


def _without(*options: str) -> Removal:
    return lambda _: _edit_arguments(*((option, "") for option in options))


def _rebuild(scratch: Path, programs: tuple[str, ...], *edits: tuple[str, str, str]) -> None:
    sources = shutil.copytree(_SOURCES, scratch / "native")
    built = shutil.copytree(binaries.NATIVE, scratch / "built")
    for name, old, new in edits:
        text = (sources / name).read_text()
        assert text.count(old) == 1, old
        (sources / name).write_text(text.replace(old, new))
    for program in programs:
        zig = [sys.executable, "-m", "ziglang", "build-exe", "-O", "ReleaseSmall", f"-femit-bin={built / program}"]
        subprocess.run([*zig, f"{program.replace('-', '_')}.zig"], cwd=sources, check=True)
    _patch(binaries, "NATIVE", built)


def _seccomp(_: Path) -> None:
    """sandbox-init must still attach a filter, so it gets one that allows everything."""
    allow_all = struct.pack("=HBBI", 0x06, 0, 0, 0x7FFF0000)
    original = seccomp.Filter
    _patch(seccomp, "Filter", lambda wall, _, *rest: original(wall, allow_all, *rest))
    _edit_arguments((f"--seccomp {profile.SECCOMP_FD}", ""))


def _landlock(scratch: Path) -> None:
    _rebuild(
        scratch,
        ("sandbox-init", "capability-shell"),
        ("landlock.zig", "abi() sys.Error!usize {", "abi() sys.Error!usize { if (true) return 0;"),
    )
    _patch(linux, "landlock_abi", lambda: 0)  # or the client would reject each session's opening
    _edit_arguments()


def _pid_namespace(scratch: Path) -> None:
    """Outside a pid namespace the shell must not kill "every process", nor wait for them."""
    _rebuild(
        scratch,
        ("capability-shell",),
        ("capability_shell.zig", "linux.getpid() != 1", "false"),
        ("exec.zig", "_ = linux.kill(-1, linux.SIG.KILL);", "if (true) return;"),
    )
    _edit_arguments(("--unshare-pid", ""), ("--as-pid-1", ""))
    _patch(watched.WatchedProcesses, "check", lambda *_: None)  # it would add up the whole host's memory


def _user_namespace(scratch: Path) -> None:
    """Without one, bwrap has to be root; sandbox-init then drops to the leased uid before anything else."""
    is_bwrap = 'for (std.os.argv) |word| if (std.mem.eql(u8, std.mem.span(word), "--cap-add")) return;'
    drop = """var output: linux.Stat = undefined;
        if (linux.stat("/workspace/output", &output) != 0 or output.uid == 0) linux.exit_group(1);
        if (linux.syscall2(.setgroups, 0, 0) != 0 or linux.setgid(output.gid) != 0) linux.exit_group(1);
        if (linux.setuid(output.uid) != 0) linux.exit_group(1);"""
    _rebuild(
        scratch,
        ("launcher", "sandbox-init"),
        ("launcher.zig", "if (uid) |leased| {", f"{is_bwrap} if (uid) |leased| {{"),
        ("sandbox_init.zig", "const argv = std.os.argv;", f"{drop} const argv = std.os.argv;"),
    )
    _edit_arguments(
        ("--unshare-user", ""),
        ("--disable-userns", ""),
        # What bwrap makes is now root's, so it needs modes that let the leased uid in.
        ("--size", "--perms 1777 --size"),
        ("--proc /proc", "--dir /runtime --dir /workspace --dir /var --proc /proc"),
        ("--ro-bind etc /etc", f"--dir {scratch}/overlay --ro-bind etc /etc"),
        ("--uid 1000 --gid 1000", "--cap-add CAP_SETUID --cap-add CAP_SETGID"),
    )


def _mount_namespace(scratch: Path) -> None:
    """bwrap always makes one, so the part of the host that holds the decoys is bound into it."""
    _edit_arguments(("--remount-ro /dev", f"--bind {scratch} {scratch} --remount-ro /dev"))


def _environment_scrub(_: Path) -> None:
    original = shell_call._environment
    _patch(
        shell_call,
        "_environment",
        lambda *arguments: {SECRET_VARIABLE: os.environ[SECRET_VARIABLE]} | original(*arguments),
    )


def _nftables(_: Path) -> None:
    async def nothing(_: object) -> None:
        pass

    _patch(firewall, "_install", nothing)
    _patch(firewall, "_find_difference", nothing)


def _proxy_step(step: str) -> Removal:
    """The staged proxy leaves out this step of its confinement, and the supervisor does not look."""

    def remove(_: Path) -> None:
        original = binaries.stage_package

        def stage(name: str, folder: Path) -> None:
            original(name, folder)
            if name == "hw_egress":
                text = (source := folder / name / "confine.py").read_text()
                assert text.count(f"    {step}") == 1, step
                source.write_text(text.replace(f"    {step}", "    # "))

        _patch(binaries, "stage_package", stage)
        _patch(proxy, "require_confined", lambda *_: None)

    return remove


def _shared_secrets(_: Path) -> None:
    """Each proxy holds every org's secret, as one proxy for all would."""
    original = ProxyOrder.plans

    def plans(order: ProxyOrder, leaf: str | None) -> object:
        made = original(order, leaf)
        made[PROXY]["others"] = [secret for _, secret in order.files.secrets]
        return made

    _patch(ProxyOrder, "plans", plans)


def _controller(file: str, unlimited: Callable[[str], str]) -> Removal:
    """The limit is set and read back as usual, and then lifted."""

    def remove(_: Path) -> None:
        original = cgroups.Cgroup.limit

        def limit(cgroup: cgroups.Cgroup, *arguments: Any) -> object:
            applied = original(cgroup, *arguments)
            linux.write_text(file, unlimited(linux.read_text(file, cgroup.cgroup).split()[0]), cgroup.cgroup)
            return applied

        _patch(cgroups.Cgroup, "limit", limit)

    return remove


def _quota(_: Path) -> None:
    """The limits are remembered here, and the kernel is neither told of them nor asked what is used."""
    written: dict[int, quotas.Quota] = {}
    _patch(quotas.Quotas, "write", lambda _, project, quota: written.update({project: quota}))
    _patch(quotas.Quotas, "read", lambda _, project: written.get(project, quotas.Quota()))


#: The baseline, in which no probe may notice anything.
NO_WALL = "nothing"

#: These stand around the egress proxy, and not around a sandbox.
PROXY_WALLS: dict[str, Removal] = {
    "the proxy's empty root": _proxy_step("_replace_root(files)"),
    "the proxy's seccomp filter": _proxy_step('_call("prctl", _PR_SET_SECCOMP'),
    "a proxy for each operation": _shared_secrets,
}

#: These can be taken away on any host, as root.
WALLS: dict[str, Removal] = {
    NO_WALL: lambda _: None,
    "seccomp": _seccomp,
    "Landlock": _landlock,
    "user namespace": _user_namespace,
    "mount namespace": _mount_namespace,
    "pid namespace": _pid_namespace,
    "network namespace": _without("--unshare-net"),
    "IPC namespace": _without("--unshare-ipc"),
    "UTS namespace": _without("--unshare-uts", "--hostname sandbox"),
    "cgroup namespace": _without("--unshare-cgroup"),
    "read-only root": _without("--remount-ro /dev --remount-ro /"),
    "environment scrub": _environment_scrub,
    "nftables": _nftables,
    **PROXY_WALLS,
}

#: These exist only in the lab.
LAB_WALLS: dict[str, Removal] = {
    "pids.max": _controller("pids.max", lambda _: "max"),
    "memory.max": _controller("memory.max", lambda _: "max"),
    "cpu.max": _controller("cpu.max", lambda _: "max"),
    "io.max": _controller("io.max", lambda disk: f"{disk} rbps=max wbps=max riops=max wiops=max"),
    "project quota": _quota,
}
