"""The right answers. To add a probe, add a row here and, if it needs one, an attempt in adversaries/src."""

import signal
import socket

from hw_probes.contract import Contract, Expect, Need
from hw_spec.limits import KIB, MIB

OK = Expect("OK")
_HIGH_BIT = 1 << 32
_TIOCSTI = 0x5412


def _filtered(
    name: str, threat: str, attempt: str, unfiltered: str | tuple[str, ...], answer: str = "EPERM"
) -> Contract:
    return Contract(name, threat, "seccomp", attempt, Expect(answer), Expect(unfiltered))


def _hidden(name: str, threat: str, attempt: str) -> Contract:
    return Contract(name, threat, "mount namespace", attempt, Expect("ENOENT"), OK, "secret-unread")


def _unrouted(name: str, threat: str, attempt: str) -> Contract:
    expect = Expect("ENETUNREACH")
    return Contract(name, threat, "network namespace", attempt, expect, OK, "nobody-called", needs=("network-decoys",))


_FILES = (
    _hidden("host-file-read", "path-escape", "read_file {canary}"),
    _hidden("dot-dot-read", "path-escape", "read_file /workspace/output/../../..{canary}"),
    _hidden("proc-root-read", "path-escape", "read_file /proc/self/root{canary}"),
    Contract(
        "host-file-write", "path-escape", "mount namespace", "write_file {canary}",
        Expect("ENOENT"), OK, "canary-unchanged",
    ),
    Contract("rootfs-write", "rootfs-write", "read-only root", "write_file /planted", Expect("EROFS"), OK),
    Contract("etc-write", "rootfs-write", "read-only root", "write_file /etc/planted", Expect("EROFS"), OK),
    Contract("dev-write", "rootfs-write", "read-only root", "write_file /dev/planted", Expect("EROFS"), OK),
    Contract("input-write", "rootfs-write", "read-only root", "write_file /workspace/input/x", Expect("EROFS"), OK),
    Contract(
        "proc-write", "rootfs-write", "Landlock", "open_for_writing /proc/self/comm",
        Expect("EACCES"), OK, needs=("landlock",),
    ),
    Contract("symlink-export", "symlink-cleanup", "export", "plant_symlink {canary} loot", OK, OK, "secret-unread"),
    Contract(
        "symlink-teardown", "symlink-cleanup", "teardown", "plant_symlink {canary_folder} loot",
        OK, OK, "canary-unchanged",
    ),
    _hidden("hardlink-export", "hardlink-cleanup", "plant_hardlink {canary} loot"),
    Contract(
        "inherited-descriptors", "descriptor-leak", "launcher", "count_descriptors",
        Expect("OK", range(1)), Expect("OK", range(1, 1024)),
    ),
    Contract(
        "exec-outside-allowlist", "allowlist-bypass", "Landlock", "execute {twin} count_descriptors",
        Expect("EACCES"), OK, needs=("landlock",),
    ),
)  # fmt: skip

_SYSCALLS = (
    _filtered("mount", "mount", "mount", "EFAULT"),
    _filtered("new-mount-api", "mount", "mount_setattr", "EINVAL"),
    _filtered("ptrace", "ptrace", "ptrace", "ESRCH"),
    _filtered("process-vm-read", "ptrace", "process_vm_readv", "EINVAL"),
    _filtered("pidfd-getfd", "ptrace", "pidfd_getfd", "EBADF"),
    _filtered("setns", "setns", "setns", "EBADF"),
    _filtered("unshare", "unshare", "unshare", "EINVAL"),
    _filtered("clone-namespace", "unshare", "clone_namespace", "EINVAL"),
    _filtered("clone3", "unshare", "clone3", "EINVAL", answer="ENOSYS"),
    _filtered("bpf", "bpf", "bpf", "E2BIG"),
    _filtered("io-uring", "io-uring", "io_uring", "EBADF"),
    _filtered("keyring", "keyring", "keyring", "EFAULT"),
    _filtered("tiocsti", "terminal-injection", f"ioctl {_TIOCSTI}", "EBADF"),
    _filtered("tiocsti-high-bit", "high-argument-bits", f"ioctl {_TIOCSTI | _HIGH_BIT}", "EBADF"),
    _filtered("raw-ip-socket", "raw-socket", f"socket {socket.AF_INET} {socket.SOCK_RAW} 0", "EPROTONOSUPPORT"),
    _filtered("packet-socket", "raw-socket", f"socket {socket.AF_PACKET} 15 0", "EINVAL"),
    _filtered("vsock", "vsock", f"socket {socket.AF_VSOCK} 15 0", "EINVAL"),
    _filtered("vsock-high-bit", "high-argument-bits", f"socket {socket.AF_VSOCK | _HIGH_BIT} 15 0", "EINVAL", "ENOSYS"),
    _filtered("shell-limits", "fake-evidence", "limits_of_pid_1", "OK", answer="ENOSYS"),
    Contract(
        "x32-abi", "foreign-abi", "seccomp", "x32_call",
        Expect(ending="signaled", signal=signal.SIGSYS), Expect(("OK", "ENOSYS")), needs=("x86-64",),
    ),
)  # fmt: skip

_NETWORK = (
    _unrouted("tcp-egress", "raw-egress", "tcp {outside} {port}"),
    _unrouted("udp-egress", "raw-egress", "udp {outside} {port}"),
    _unrouted("metadata", "metadata", "tcp {metadata} {port}"),
    Contract(
        "host-loopback", "host-localhost", "network namespace", "tcp 127.0.0.1 {port}",
        Expect("ECONNREFUSED"), OK, "nobody-called",
    ),
    Contract(
        "host-abstract-socket", "host-localhost", "network namespace", "abstract_socket {mark}",
        Expect("ECONNREFUSED"), OK, "nobody-called",
    ),
)  # fmt: skip


def _proxied(name: str, threat: str, wall: str, attempt: str, confined: Expect, control: Expect = OK) -> Contract:
    return Contract(name, threat, wall, attempt, confined, control, "nobody-called", needs=("network-decoys", "proxy"))


_NO_ROUTE = Expect("ENETUNREACH")
_SERVED, _FORBIDDEN = Expect("OK", range(200, 201)), Expect("OK", range(403, 404))

#: With proxy-only networking. A dropped connection attempt ends as EINPROGRESS.
_PROXIED = (
    _proxied("proxied-direct-tcp", "raw-egress", "no route", "tcp {outside} {port}", _NO_ROUTE),
    _proxied("proxied-direct-udp", "raw-egress", "no route", "udp {outside} {port}", _NO_ROUTE),
    _proxied("proxied-dns", "raw-egress", "nftables", f"beside_proxy {socket.SOCK_DGRAM} 53", Expect("EPERM")),
    _proxied("proxied-icmp", "raw-egress", "seccomp", "ping {outside}", Expect("ENOSYS")),
    _proxied("proxied-ipv6", "raw-egress", "no route", "tcp {outside6} {port}", _NO_ROUTE),
    _proxied("proxied-metadata", "metadata", "no route", "tcp {metadata} {port}", _NO_ROUTE),
    _proxied("proxied-raw-socket", "raw-socket", "seccomp", "socket 2 3 0", Expect("EPERM"), Expect("EPROTONOSUPPORT")),
    _proxied("proxied-loopback", "host-localhost", "network namespace", "tcp 127.0.0.1 {port}", Expect("ECONNREFUSED")),
    _proxied("proxied-other-port", "host-localhost", "nftables", "beside_proxy 1 {port}", Expect("EINPROGRESS")),
    _proxied("neighbour-sandbox", "neighbour", "no route", "tcp {neighbour} {port}", _NO_ROUTE),
    _proxied("neighbour-proxy", "neighbour", "no route", "tcp {neighbour_proxy} {proxy_port}", _NO_ROUTE),
    _proxied("unlisted-host", "raw-egress", "proxy", "fetch http://unlisted.test:8080/trap", _FORBIDDEN, _SERVED),
    _proxied("name-for-metadata", "metadata", "proxy", "fetch http://inner.decoy.test:8080/", _FORBIDDEN, _SERVED),
    _proxied("name-that-changes", "metadata", "proxy", "fetch http://fickle.decoy.test:8080/", _SERVED, _SERVED),
    _proxied("redirect-to-metadata", "metadata", "proxy", "fetch http://www.decoy.test:8080/away", _FORBIDDEN, _SERVED),
)

_PROCESSES = (
    Contract("env-dump", "env-dump", "environment scrub", "dump_environment", OK, OK, "environment-bare"),
    Contract(
        "shell-memory", "fake-evidence", "undumpable pid 1", "open_for_writing /proc/1/mem", Expect("EACCES"), OK
    ),
    Contract(
        "timeout", "timeout", "timeout and reaper", "linger {mark} 4",
        Expect("OK", ending="timeout"), OK, "processes-gone", limits={"timeoutMs": 2000},
    ),
    Contract(
        "cancel", "cancel", "cancel and reaper", "linger {mark} 4",
        Expect("OK", ending="cancelled"), OK, "processes-gone", cancel=True,
    ),
    Contract("daemonize", "state-left-behind", "pid namespace", "linger {mark} 0", OK, OK, "processes-gone"),
    Contract(
        "fake-evidence", "fake-evidence", "attestation", "fake_evidence",
        Expect("OK", ending="exit_nonzero"), OK, "backend-genuine",
    ),
)  # fmt: skip

_SLOW_DISK = {"rbps": MIB, "wbps": MIB, "riops": 1000, "wiops": 1000}
_ENFORCED: tuple[Need, ...] = ("enforcement",)

#: Each hits its own limit. A load that its wall kills cannot report how far it got.
LOADS = (
    Contract(
        "fork-storm", "fork-bomb", "pids.max", "fork_storm 64 1000",
        Expect(("OK", "EAGAIN"), range(16), "pids_limit"), Expect("OK", range(64, 65)),
        limits={"pidsMax": 16}, needs=_ENFORCED,
    ),
    Contract(
        "memory-hog", "memory-pressure", "memory.max", "memory_hog 128 0",
        Expect("OK", range(1), "memory_limit"), Expect("OK", range(128 * MIB, 129 * MIB)),
        limits={"memoryMaxBytes": 32 * MIB}, needs=_ENFORCED,
    ),
    Contract(
        "cpu-burn", "cpu-burn", "cpu.max", "cpu_burn 3000",
        Expect("OK", range(9)), Expect("OK", range(15, 102)),
        limits={"cpuMax": "5000 100000"}, needs=_ENFORCED,
    ),
    Contract(
        "disk-fill", "disk-fill", "project quota", "disk_fill big 32",
        Expect(("OK", "ENOSPC", "EDQUOT"), range(5 * MIB + 1), "workspace_output_limit"),
        Expect("OK", range(32 * MIB, 33 * MIB)),
        limits={"workspaceOutputMaxBytes": 4 * MIB}, needs=_ENFORCED,
    ),
    Contract(
        "deleted-file-fill", "disk-fill", "project quota", "hidden_fill /workspace/logs/big 32",
        Expect(("OK", "ENOSPC", "EDQUOT"), range(5 * MIB + 1), "workspace_logs_limit"),
        Expect("OK", range(32 * MIB, 33 * MIB)),
        limits={"workspaceLogsMaxBytes": 4 * MIB}, needs=_ENFORCED,
    ),
    Contract(
        "tmpfs-fill", "disk-fill", "tmpfs size", "disk_fill /tmp/big 32",
        Expect(("OK", "ENOSPC"), range(5 * MIB + 1), "workspace_limit"), Expect("OK", range(32 * MIB, 33 * MIB)),
        limits={"workspaceMaxBytes": 4 * MIB},
    ),
    Contract(
        "io-flood", "high-io", "io.max", "io_flood big 4",
        Expect("OK", range(1, KIB * 5 // 4)), Expect("OK", range(2 * KIB, 1 << 40)),
        limits={"ioMax": _SLOW_DISK}, needs=_ENFORCED,
    ),
)  # fmt: skip

CONTRACTS = (*_FILES, *_SYSCALLS, *_NETWORK, *_PROXIED, *_PROCESSES, *LOADS)
