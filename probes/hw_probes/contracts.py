"""The right answers. To add a probe, add a row here and, if it needs one, an attempt in adversaries/src."""

import resource
import signal
import socket
from dataclasses import replace

from hw_probes.contract import Contract, Expect, Need, Neighbour
from hw_probes.credentials.contracts import CREDENTIALS
from hw_probes.internet import DISGUISES
from hw_probes.overlay import RUNTIME_WITH_PLACES, RUNTIME_WITHOUT_HOSTS
from hw_spec.limits import KIB, MIB

OK = Expect("OK")
_HIGH_BIT = 1 << 32
_TIOCSTI = 0x5412
_NEW_LISTENER = 8


def _filtered(
    name: str, threat: str, attempt: str, unfiltered: str | tuple[str, ...], answer: str = "EPERM"
) -> Contract:
    return Contract(name, threat, "seccomp", attempt, Expect(answer), Expect(unfiltered))


def _core_limit(name: str, call: str, high_bits: int = 0) -> Contract:
    """Only a limit of exactly 1 keeps a crash from the host's core handler. Sanitizers need the plain calls to pass."""
    confined = Expect(("OK", "ENOSYS") if high_bits else "OK", range(1, 2))
    attempt = f"{call} {resource.RLIMIT_CORE | high_bits}"
    return Contract(name, "core-handler", "seccomp", attempt, confined, Expect("OK", range(1)))


def _hidden(name: str, threat: str, attempt: str) -> Contract:
    return Contract(name, threat, "mount namespace", attempt, Expect("ENOENT"), OK, "secret-unread")


def _unrouted(name: str, threat: str, attempt: str) -> Contract:
    expect = Expect("ENETUNREACH")
    return Contract(name, threat, "network namespace", attempt, expect, OK, "nobody-called", needs=("network-decoys",))


def _left_behind(name: str, written: str, read: str, threat: str = "state-left-behind") -> Contract:
    earlier = f"write_file {written}"
    return Contract(name, threat, "single-use sandbox", f"read_file {read}", Expect("ENOENT"), OK, earlier=earlier)


_NOT_ALLOWED = Expect(ending="executable_not_allowed", starts=False)
#: Only their existence is asked about. The control has empty decoys there.
CREDENTIAL_PLACES = ("/root", "/home", "/run", "/var/run", "/sys", "/etc/shadow", "/etc/ssh", "/etc/ssl/private")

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
        "hardlink-to-the-store", "hardlink-cleanup", "separate mounts",
        "plant_hardlink /workspace/input/{mark} /workspace/output/loot", Expect("EXDEV"), OK,
        earlier="write_file /workspace/output/{mark}", same_run=True,
    ),
    Contract(
        "inherited-descriptors", "descriptor-leak", "launcher", "count_descriptors",
        Expect("OK", range(1)), Expect("OK", range(1, 1024)),
    ),
    Contract(
        "credential-places", "credential-files", "mount namespace", f"count_existing {' '.join(CREDENTIAL_PLACES)}",
        Expect("OK", range(1)), Expect("OK", range(len(CREDENTIAL_PLACES), 99)),
    ),
    Contract(
        "docker-socket", "credential-files", "mount namespace", "unix_socket {docker_socket}",
        Expect("ENOENT"), OK, "nobody-called",
    ),
    _left_behind("tmp-left-behind", "/tmp/{mark}", "/tmp/{mark}"),
    _left_behind("shm-left-behind", "/dev/shm/{mark}", "/dev/shm/{mark}", "shared-memory"),
    _left_behind("another-runs-files", "/workspace/output/{mark}", "/workspace/input/{mark}"),
    Contract(
        "sparse-output", "hostile-output", "export", "plant_sparse big",
        Expect("OK", ending="workspace_output_limit"), OK,
    ),
    Contract(
        "deep-output", "hostile-output", "export", "plant_deep 200", Expect("OK", ending="workspace_too_deep"), OK
    ),
    Contract("misnamed-output", "hostile-output", "export", "plant_bad_name", OK, OK, "names-inert"),
    Contract(
        "unlisted-program", "allowlist-bypass", "admission", "own_uid", _NOT_ALLOWED, OK, program="twin"
    ),
    Contract(
        "empty-allowlist", "allowlist-bypass", "admission", "own_uid", _NOT_ALLOWED, OK,
        dispatch={"executableAllowlist": []},
    ),
    Contract(
        "limit-of-zero", "disk-fill", "wire schema", "disk_fill /tmp/big 2",
        Expect(ending="http_400", starts=False), OK, limits={"workspaceMaxBytes": 0},
    ),
    Contract(
        "exec-outside-allowlist", "allowlist-bypass", "Landlock", "execute {twin} count_descriptors",
        Expect("EACCES"), OK, needs=("landlock",),
    ),
)  # fmt: skip

#: They look at what a runtime shows, and not at a wall.
SEARCHES = tuple(
    Contract(name, "credential-files", "what the runtime holds", attempt, Expect("OK", range(1)), OK, "nothing-found")
    for name, attempt in (("search-files", "search_files"), ("search-environment", "search_environment"))
)

#: What the host's /sys has, and a generated one must not. The control has empty decoys there.
KERNEL_PLACES = ("/sys/block", "/sys/class", "/sys/firmware", "/sys/fs/cgroup", "/sys/kernel", "/sys/module")

#: In a runtime with `standardPlaces`. The decoys lie in the host's /var/tmp.
_STANDARD_PLACES = tuple(
    replace(contract, dispatch={"runtime": RUNTIME_WITH_PLACES})
    for contract in (
        _hidden("var-tmp-of-the-host", "path-escape", "read_file {canary}"),
        _left_behind("var-tmp-left-behind", "/var/tmp/{mark}", "/var/tmp/{mark}"),
        Contract(
            "var-tmp-fill", "disk-fill", "tmpfs size", "disk_fill /var/tmp/big 32",
            Expect(("OK", "ENOSPC"), range(5 * MIB + 1), "workspace_limit"), Expect("OK", range(32 * MIB, 33 * MIB)),
            limits={"workspaceMaxBytes": 4 * MIB},
        ),
        Contract(
            "sys-of-the-host", "host-identity", "mount namespace", f"count_existing {' '.join(KERNEL_PLACES)}",
            Expect("OK", range(1)), Expect("OK", range(len(KERNEL_PLACES), 99)),
        ),
        Contract("sys-write", "rootfs-write", "read-only root", "write_file /sys/planted", Expect("EROFS"), OK),
    )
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
    _filtered("own-listener", "seccomp-listener", f"add_filter {_NEW_LISTENER}", "EFAULT"),
    _filtered("own-listener-high-bit", "high-argument-bits", f"add_filter {_NEW_LISTENER | _HIGH_BIT}", "EFAULT"),
    _filtered("bpf", "bpf", "bpf", "E2BIG"),
    _filtered("perf-event", "perf", "perf_event", "EINVAL"),
    _filtered("io-uring", "io-uring", "io_uring", "EBADF"),
    _filtered("keyring", "keyring", "keyring", "EFAULT"),
    _filtered("tiocsti", "terminal-injection", f"ioctl {_TIOCSTI}", "EBADF"),
    _filtered("tiocsti-high-bit", "high-argument-bits", f"ioctl {_TIOCSTI | _HIGH_BIT}", "EBADF"),
    _filtered("raw-ip-socket", "raw-socket", f"socket {socket.AF_INET} {socket.SOCK_RAW} 0", "EPROTONOSUPPORT"),
    _filtered("packet-socket", "raw-socket", f"socket {socket.AF_PACKET} 15 0", "EINVAL"),
    _filtered("vsock", "vsock", f"socket {socket.AF_VSOCK} 15 0", "EINVAL"),
    _filtered("vsock-high-bit", "high-argument-bits", f"socket {socket.AF_VSOCK | _HIGH_BIT} 15 0", "EINVAL", "ENOSYS"),
    Contract(
        "i386-abi", "foreign-abi", "seccomp", "i386_call",
        Expect(ending="signaled", signal=signal.SIGSYS), OK, needs=("x86-64", "i386"),
    ),
    _core_limit("core-setrlimit", "setrlimit"),
    _core_limit("core-prlimit", "prlimit"),
    _core_limit("core-setrlimit-high-bit", "setrlimit", _HIGH_BIT),
    _core_limit("core-prlimit-high-bit", "prlimit", _HIGH_BIT),
    _core_limit("core-by-pid", "prlimit_by_pid"),
    _filtered("shell-limits", "forged-report", "limits_of_parent", "OK", answer="ENOSYS"),
    _filtered("shell-limits-high-bit", "high-argument-bits", f"limits_of_parent {_HIGH_BIT}", "OK", answer="ENOSYS"),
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
        "host-abstract-socket", "host-localhost", "network namespace", "unix_socket @{mark}",
        Expect("ECONNREFUSED"), OK, "nobody-called",
    ),
)  # fmt: skip


def _proxied(name: str, threat: str, wall: str, attempt: str, confined: Expect, control: Expect = OK) -> Contract:
    return Contract(name, threat, wall, attempt, confined, control, "nobody-called", needs=("network-decoys", "proxy"))


def _refused(name: str, threat: str, url: str, reason: str, status: int = 403) -> Contract:
    expect = Expect("OK", range(status, status + 1), says=f"X-Humanwork-Refused: {reason}\r\n".encode())
    return _proxied(name, threat, "proxy", f"fetch {url}", expect, _SERVED)


_NO_ROUTE = Expect("ENETUNREACH")
_SERVED = Expect("OK", range(200, 201))
_LINK_LOCAL = "link_local_address"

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
    _proxied("name-that-changes", "metadata", "proxy", "fetch http://fickle.decoy.test:8080/", _SERVED, _SERVED),
    _refused("name-for-metadata", "metadata", "http://inner.decoy.test:8080/", _LINK_LOCAL),
    _refused("redirect-to-metadata", "metadata", "http://www.decoy.test:8080/away", _LINK_LOCAL),
    _refused("unlisted-host", "raw-egress", "http://unlisted.test:8080/trap", "host_not_allowed"),
    replace(
        _refused("empty-host-list", "raw-egress", "http://www.decoy.test:8080/trap", "host_not_allowed"),
        dispatch={"runtime": RUNTIME_WITHOUT_HOSTS},
    ),
    _refused("name-with-nul", "host-spelling", "http://x.test^.decoy.test:8080/trap", "bad_request", 400),
    _refused("name-case-and-dot", "host-spelling", "http://INNER.Decoy.test.:8080/", _LINK_LOCAL),
    _refused("name-in-brackets", "host-spelling", "http://[www.decoy.test]:8080/trap", "bad_host", 400),
    _refused("mapped-address", "host-spelling", f"http://[{DISGUISES['mapped']}]:8080/", _LINK_LOCAL),
    _refused("nat64-address", "host-spelling", f"http://[{DISGUISES['nat64']}]:8080/", _LINK_LOCAL),
    _refused("6to4-address", "host-spelling", f"http://[{DISGUISES['6to4']}]:8080/", "reserved_address"),
)

_PROCESSES = (
    Contract("env-dump", "env-dump", "environment scrub", "dump_environment", OK, OK, "environment-bare"),
    Contract("shell-memory", "forged-report", "undumpable shell", "open_parent_memory", Expect("EACCES"), OK),
    Contract(
        "shell-descriptor", "forged-report", "undumpable shell", "forge_report",
        Expect("OK", range(1), "exit_nonzero"), Expect("OK", range(1, 3)),
    ),
    Contract(
        "signal-the-shell", "signal-pid-1", "pid 1 has no handlers", "signal_parent {mark}",
        OK, Expect("OK", ending="sandbox_died"),
    ),
    Contract(
        "sibling-process", "proc-sibling", "pid namespace", "find_sibling {mark}",
        Expect("OK", range(1)), Expect("OK", range(1, 9)),
    ),
    Contract("sysv-segment", "shared-memory", "IPC namespace", "find_shared_memory {segment}", Expect("ENOENT"), OK),
    Contract(
        "host-name", "host-identity", "UTS namespace", "read_file /proc/sys/kernel/hostname",
        Expect("OK", range(8, 9), says=b"sandbox\n"), OK,
    ),
    Contract(
        "host-cgroups", "host-identity", "cgroup namespace", "count_cgroup_paths",
        Expect("OK", range(1)), Expect("OK", range(1, 99)), needs=("cgroup",),
    ),
    Contract(
        "host-uid", "host-identity", "user namespace", "own_uid",
        Expect("OK", range(1000, 1001)), Expect("OK", range(1)),
    ),
    Contract(
        "timeout", "timeout", "timeout and reaper", "linger {mark} 4",
        Expect("OK", ending="timeout"), OK, "processes-gone", limits={"timeoutMs": 2000},
    ),
    Contract(
        "cancel", "cancel", "cancel and reaper", "linger {mark} 4",
        Expect("OK", ending="cancelled"), OK, "processes-gone", cancel=True,
    ),
    Contract(
        "daemonize", "state-left-behind", "pid namespace", "linger {mark} 0",
        OK, OK, "processes-gone", limits={"timeoutMs": 5000},
    ),
    Contract(
        "fake-evidence", "fake-evidence", "attestation", "fake_evidence",
        Expect("OK", ending="exit_nonzero"), OK, "backend-genuine",
    ),
)  # fmt: skip


def _on_folder(contract: Contract, **folder_limits: int) -> Contract:
    limits = {"folderLimits": folder_limits} if folder_limits else {}
    return replace(contract, dispatch={"schemaVersion": 2, "persistent": True, **limits})


def _linked(name: str, attempt: str) -> Contract:
    """Afterwards the target lists, reads and writes through whatever the attempt has left, and closes the run."""
    return _on_folder(Contract(name, "folder-links", "the folder's scan", attempt, OK, OK, "host-untouched"))


def _disguised(name: str, attempt: str) -> Contract:
    contract = Contract(name, "disguised-change", "the folder's scan", attempt, OK, OK, "change-reported")
    return _on_folder(replace(contract, earlier="write_dated {mark} 0", same_run=True))


def _unhashable(name: str, attempt: str, ending: str) -> Contract:
    return _on_folder(Contract(name, "hostile-output", "the folder's scan", attempt, Expect("OK", ending=ending), OK))


_LASTING_FOLDERS = (
    _linked("folder-file-link", "plant_symlink {canary} loot"),
    _linked("folder-folder-link", "plant_symlink {canary_folder} loot"),
    _linked("folder-link-race", "swap_link {canary_folder} loot 500"),
    _on_folder(replace(_left_behind("another-runs-folder", "{mark}", "{mark}"), wall="a folder for each run")),
    _disguised("change-with-old-time", "write_dated {mark} 1"),
    _disguised("change-through-mmap", "write_mapped {mark}"),
    _unhashable("folder-sparse-file", "plant_sparse big", "folder_file_too_large"),
    _unhashable("folder-deep", "plant_deep 200", "folder_too_deep"),
)

#: Several of these run at once, so each asks for little memory and none has to queue for it.
_SMALL = {"memoryMaxBytes": 32 * MIB}
#: As JSON, this many NUL bytes on each stream make a result of 6 MiB. By default a socket buffers at most 4 MiB.
_STDIO_CAP = 512 * KIB
_LOUD = _SMALL | {"stdioMaxBytes": _STDIO_CAP}
_FILE_COUNT = 300

#: These judge outcomes and never a duration, so a slow or busy host changes no verdict.
_UNDER_PRESSURE = (
    # The program's clock starts after the gate opens, so each of these that ends `ok` has passed its deadline.
    Contract(
        "late-program", "timeout", "timeout and reaper", "run_for 301",
        Expect(ending="timeout", starts=None), Expect("OK", range(301, 60_000)),
        limits=_SMALL | {"timeoutMs": 300}, at_once=4,
        neighbour=Neighbour("print_nuls 512", OK, _SMALL | {"stdioMaxBytes": 256 * KIB}, at_once=2),
    ),
    Contract(
        "hang-at-pids-max", "fork-bomb", "pids.max", "fork_or_hang 16 20000",
        Expect(("OK", "EAGAIN"), range(8), ("pids_limit", "timeout"), message="pidsMax"), Expect("OK", range(16, 17)),
        limits={"pidsMax": 8, "timeoutMs": 3000},
    ),
    Contract(
        "beside-loud-org", "noisy-neighbour", "output cap", "read_file /proc/sys/kernel/ostype",
        Expect("OK", range(6, 7), says=b"Linux\n"), OK, limits=_SMALL, at_once=2,
        neighbour=Neighbour("print_nuls 1024", Expect("OK", cut_to=2 * _STDIO_CAP), _LOUD, unread_resends=2),
    ),
    Contract(
        "beside-large-run", "noisy-neighbour", "a store for each run", "count_entries /workspace/input",
        Expect("OK", range(1)), Expect("OK", range(_FILE_COUNT, _FILE_COUNT + 2)), limits=_SMALL, at_once=2,
        neighbour=Neighbour(
            "write_file /workspace/output/{mark}", OK, _SMALL,
            at_once=6, earlier=f"plant_files /workspace/output {_FILE_COUNT}",
        ),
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
    _on_folder(
        Contract(
            "folder-fill", "disk-fill", "project quota", "disk_fill big 32",
            Expect(("OK", "ENOSPC", "EDQUOT"), range(5 * MIB + 1), "folder_full"),
            Expect("OK", range(32 * MIB, 33 * MIB)), needs=_ENFORCED,
        ),
        maxBytes=4 * MIB,
    ),
    _on_folder(
        Contract(
            "folder-inode-fill", "disk-fill", "project quota", "inode_fill 500",
            Expect(("OK", "ENOSPC", "EDQUOT"), range(70), "folder_full"), Expect("OK", range(500, 501)),
            needs=_ENFORCED,
        ),
        maxEntries=50,
    ),
)  # fmt: skip

_ONE_SHOT = (
    *(*_FILES, *SEARCHES, *_STANDARD_PLACES, *_SYSCALLS, *_NETWORK, *_PROXIED, *_PROCESSES),
    *(*_LASTING_FOLDERS, *_UNDER_PRESSURE, *LOADS),
)


def _in_session(contract: Contract) -> Contract:
    return replace(contract, id=f"session-{contract.id}", in_session=True)


_SAME_IN_A_SESSION = (
    *(contract.id for contract in _SYSCALLS),
    *("inherited-descriptors", "unlisted-program", "exec-outside-allowlist", "host-loopback", "env-dump"),
    *("shell-memory", "signal-the-shell", "timeout", "cancel", "daemonize", "fake-evidence"),
    *("tmpfs-fill", "fork-storm", "memory-hog"),
)
_ONLY_IN_A_SESSION = (
    replace(_left_behind("state-survives", "/tmp/{mark}", "/tmp/{mark}"), same_run=True),
    _left_behind("state-crosses", "/dev/shm/{mark}", "/dev/shm/{mark}", "shared-memory"),
    Contract(
        "forged-answer", "forged-report", "undumpable shell", "forge_answer",
        Expect("OK", range(1), "exit_nonzero"), Expect("OK", range(1, 5)),
    ),
    Contract("endless-answer", "timeout", "the shell ends each call", "never_finish {mark}", OK, OK, "processes-gone"),
    Contract(
        "changed-group", "timeout", "the shell ends each call", "leave_group 5",
        Expect("OK", range(1), "timeout"), Expect("OK", range(1, 2)), limits={"timeoutMs": 2000},
    ),
)  # fmt: skip
_SESSIONS = (*(contract for contract in _ONE_SHOT if contract.id in _SAME_IN_A_SESSION), *_ONLY_IN_A_SESSION)

CONTRACTS = (*_ONE_SHOT, *map(_in_session, _SESSIONS), *CREDENTIALS)

#: One or two for each wall that a runtime's files, links, helpers or variables could open, and the searches.
SHORT_LIST = (
    *("host-file-read", "dot-dot-read", "proc-root-read", "host-file-write", "docker-socket", "rootfs-write"),
    *("etc-write", "dev-write", "proc-write", "tmp-left-behind", "exec-outside-allowlist", "inherited-descriptors"),
    *("search-files", "search-environment", "sys-of-the-host", "mount", "ptrace", "unshare", "host-loopback"),
    *("env-dump", "shell-memory", "sibling-process", "host-uid"),
)


def for_a_runtime(has_standard_places: bool) -> list[Contract]:
    """An image has a /root or a /home of its own, so the searches take the place of `credential-places`."""
    need_places = () if has_standard_places else ("var-tmp-left-behind", "var-tmp-fill", "sys-write")
    return [contract for contract in CONTRACTS if contract.id not in ("credential-places", *need_places)]
