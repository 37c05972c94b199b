"""Every system call's verdict, and the reason for it. `sandbox/seccomp.py` compiles this table.

Whatever matches no row answers ENOSYS, which programs take for an older kernel and work around.
That includes every socket and ioctl that no row covers.
Arguments are allowed by equality alone: setting an unused high bit gets past a "not equal".
"""

import errno
import resource
import socket
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

ALLOW = None
#: The call returns 0, and the kernel never sees it.
IGNORE = 0
#: The call is counted, and then gets EPERM.
DENY = errno.EPERM
ABSENT = errno.ENOSYS

_ALL_BITS = 2**64 - 1
_INT_BITS = 2**32 - 1


class Equals(NamedTuple):
    """Holds when `args[index] & mask == value`."""

    argument: int
    value: int
    mask: int = _ALL_BITS


class NotNull(NamedTuple):
    """Holds when a pointer is not null. Only a row that keeps a call from the kernel may use it."""

    argument: int


@dataclass(frozen=True)
class Row:
    #: ALLOW, or the errno to answer.
    verdict: int | None
    reason: str
    calls: str
    #: The row applies if all the conditions of any one case hold.
    cases: tuple[tuple[Equals | NotNull, ...], ...] = ((),)


def _any_of(argument: int, *values: int, mask: int = _ALL_BITS) -> tuple[tuple[Equals, ...], ...]:
    return tuple((Equals(argument, value, mask),) for value in values)


_NAMESPACE_FLAGS = 0x7E020000
_NAMESPACE_BITS = [1 << bit for bit in range(32) if _NAMESPACE_FLAGS >> bit & 1]
_INET = (socket.AF_INET, socket.AF_INET6)
_TYPE_BITS = _ALL_BITS & ~(socket.SOCK_CLOEXEC | socket.SOCK_NONBLOCK)

# The kernel has 16 limits, and reads a limit's number as 32 bits.
_OTHER_LIMITS = [number for number in range(16) if number != resource.RLIMIT_CORE]
# The core limit is number 4. Every other is 0, or has one of the bits 1, 2 and 8.
_NOT_THE_CORE_LIMIT = (Equals(1, 0, _INT_BITS), *(Equals(1, bit, bit) for bit in (1, 2, 8)))
_THE_CORE_LIMIT = Equals(1, resource.RLIMIT_CORE, _INT_BITS)
# The caller is pid 0, and the capability-shell is pid 1. Every other pid has one of these bits, of the 22 in a pid.
_NOT_THE_SHELL = (Equals(0, 0), *(Equals(0, 1 << bit, 1 << bit) for bit in range(1, 22)))

# x86-64 and aarch64 number these alike.
_IOCTLS = (
    *(0x5410, 0x5411),  # TIOCSPGRP, TIOCOUTQ
    *(0x5413, 0x5414, 0x5415, 0x5420, 0x5422, 0x5429, 0x5441),  # window size, packet mode, session, peer
    *(0x802C542A, 0x402C542B, 0x402C542C, 0x402C542D),  # TCGETS2 and TCSETS2
    *(0x80045430, 0x40045431),  # TIOCGPTN, TIOCSPTLCK: opening a pseudo-terminal
    *(0x541B, 0x5421, 0x5450, 0x5451, 0x5452),  # FIONREAD, FIONBIO, FIONCLEX, FIOCLEX, FIOASYNC
    *(0x8905, 0x8910, 0x8912, 0x8913, 0x8915, 0x8919, 0x891B, 0x8921, 0x8927, 0x8933),  # SIOCG*: read-only
    0x80086601,  # FS_IOC_GETFLAGS
    *(0x8917, 0x891D, 0x8942, 0x8970),  # the rest of what ifconfig reads
)
# The second byte of a request names its driver. Rows decide among those of terminals (T), files (X, f and 0x94)
# and sockets (0x89). A sandbox has no other device, so these ranges, as (first, size), hold all other drivers.
_OTHER_DRIVERS = (
    *((0x00, 64), (0x40, 16), (0x50, 4), (0x55, 1), (0x56, 2), (0x59, 1), (0x5A, 2), (0x5C, 4), (0x60, 4), (0x64, 2)),
    *((0x67, 1), (0x68, 8), (0x70, 16), (0x80, 8), (0x88, 1), (0x8A, 2), (0x8C, 4), (0x90, 4), (0x95, 1), (0x96, 2)),
    *((0x98, 8), (0xA0, 32), (0xC0, 64)),
)
_AF_BLUETOOTH, _IPPROTO_MPTCP = 31, 262

POLICY = (
    Row(
        ALLOW,
        "reading and writing descriptors that the sandbox already has",
        "read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek sendfile splice tee "
        "copy_file_range close close_range dup dup2 dup3 fcntl flock pipe pipe2 fsync fdatasync "
        "sync_file_range fadvise64 readahead fallocate ftruncate",
    ),
    Row(
        ALLOW,
        "files by name: the mounts and Landlock decide what a name can reach",
        "open openat openat2 creat access faccessat faccessat2 stat lstat fstat newfstatat statx statfs fstatfs "
        "getdents getdents64 getcwd chdir fchdir mkdir mkdirat rmdir rename renameat renameat2 link linkat "
        "symlink symlinkat readlink readlinkat unlink unlinkat mknod mknodat truncate chmod fchmod fchmodat "
        "chown fchown lchown fchownat umask utime utimes utimensat futimesat getxattr lgetxattr fgetxattr "
        "setxattr lsetxattr fsetxattr listxattr llistxattr flistxattr removexattr lremovexattr fremovexattr "
        "inotify_init inotify_init1 inotify_add_watch inotify_rm_watch",
    ),
    Row(
        ALLOW,
        "the process's own memory",
        "brk mmap mprotect mremap munmap msync madvise mlock mlock2 munlock mlockall munlockall membarrier "
        "memfd_create pkey_alloc pkey_free pkey_mprotect get_mempolicy mincore",
    ),
    Row(
        ALLOW,
        "processes and threads, which the pid namespace keeps to themselves",
        "fork vfork execve execveat exit exit_group wait4 waitid getpid getppid gettid getpgid getpgrp setpgid "
        "getsid setsid pidfd_open set_tid_address set_robust_list rseq futex arch_prctl prctl restart_syscall",
    ),
    Row(
        ALLOW,
        "signals, which reach nothing outside the pid namespace",
        "kill tkill tgkill pidfd_send_signal rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending "
        "rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo rt_sigsuspend sigaltstack signalfd signalfd4 pause",
    ),
    Row(
        ALLOW,
        "ids: one uid is mapped and no capability is held, so none can change",
        "getuid geteuid getgid getegid getresuid getresgid getgroups setuid setgid setreuid setregid setresuid "
        "setresgid setfsuid setfsgid setgroups capget capset",
    ),
    Row(
        ALLOW,
        "scheduling, which an unprivileged process can only lower, and reading its limits and usage",
        "sched_yield sched_getaffinity sched_setaffinity sched_getattr sched_setattr sched_getparam "
        "sched_setparam sched_getscheduler sched_setscheduler sched_get_priority_max sched_get_priority_min "
        "sched_rr_get_interval getpriority setpriority ioprio_get getrlimit getrusage getcpu",
    ),
    Row(
        ALLOW,
        "waiting, timers, and reading the time and the system's name",
        "poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 "
        "eventfd eventfd2 nanosleep clock_nanosleep alarm getitimer setitimer timer_create timer_settime "
        "timer_gettime timer_getoverrun timer_delete timerfd_create timerfd_settime timerfd_gettime time times "
        "gettimeofday clock_gettime clock_getres uname sysinfo getrandom",
    ),
    Row(
        ALLOW,
        "using sockets, within the sandbox's network namespace",
        "bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt sendto "
        "recvfrom sendmsg recvmsg sendmmsg recvmmsg",
    ),
    Row(
        ALLOW,
        "System V and POSIX IPC, within the sandbox's IPC namespace",
        "shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open mq_unlink "
        "mq_timedsend mq_timedreceive mq_notify mq_getsetattr",
    ),
    Row(
        ALLOW,
        "a process may confine itself further, as sandbox-init does",
        "seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self",
    ),
    Row(ALLOW, "threads and children in the same namespaces", "clone", _any_of(0, 0, mask=_NAMESPACE_FLAGS)),
    Row(DENY, "no new namespace", "clone", tuple((Equals(0, bit, bit),) for bit in _NAMESPACE_BITS)),
    Row(ALLOW, "setting any limit but the core limit", "setrlimit", _any_of(0, *_OTHER_LIMITS, mask=_INT_BITS)),
    Row(
        ALLOW,
        "the limits of any process but the capability-shell; the core limit may only be read",
        "prlimit64",
        (*product(_NOT_THE_SHELL, _NOT_THE_CORE_LIMIT), *product(_NOT_THE_SHELL, [_THE_CORE_LIMIT], [Equals(2, 0)])),
    ),
    Row(
        IGNORE,
        "a core limit other than 1 lets a crash reach the host's core handler, and sanitizers abort if this fails",
        "setrlimit",
        _any_of(0, resource.RLIMIT_CORE, mask=_INT_BITS),
    ),
    Row(
        IGNORE,
        "setting the core limit, as libc does it",
        "prlimit64",
        tuple((pid, _THE_CORE_LIMIT, NotNull(2)) for pid in _NOT_THE_SHELL),
    ),
    Row(
        ALLOW,
        "asking for the personality, and the harmless ones; sanitizers turn address randomisation off",
        "personality",
        _any_of(0, 0, 0x40000, _INT_BITS, mask=_INT_BITS),
    ),
    # The kernel reads the request as 32 bits, and musl sign-extends it.
    Row(ALLOW, "TCGETS to TIOCGPGRP: a terminal's settings", "ioctl", _any_of(1, 0x5400, mask=_INT_BITS & ~0xF)),
    Row(ALLOW, "terminals, descriptors, interface queries", "ioctl", _any_of(1, *_IOCTLS, mask=_INT_BITS)),
    Row(
        DENY,
        "TIOCSTI and TIOCLINUX type into a terminal; TIOCSETD loads drivers; the rest move files between quotas",
        "ioctl",
        _any_of(1, 0x5412, 0x541C, 0x5423, 0x401C5820, 0x40086602, mask=_INT_BITS),
    ),
    Row(
        errno.EOPNOTSUPP,
        "FICLONE and FICLONERANGE: this answer makes tools copy the bytes",
        "ioctl",
        _any_of(1, 0x40049409, 0x4020940D, mask=_INT_BITS),
    ),
    Row(
        errno.EOPNOTSUPP,
        "SIOCETHTOOL, SIOCGMIIPHY and FS_IOC_FIEMAP: what loopback and tmpfs answer, so their callers expect it",
        "ioctl",
        _any_of(1, 0x8946, 0x8947, 0xC020660B, mask=_INT_BITS),
    ),
    Row(
        errno.ENOTTY,
        "serial lines, file attributes and other drivers: the kernel's answer for a file that is no such device",
        "ioctl",
        _any_of(1, 0x541E, 0x541F, 0x542E, 0x801C581F, mask=_INT_BITS)
        + tuple((Equals(1, first << 8, (0x100 - size) << 8),) for first, size in _OTHER_DRIVERS),
    ),
    Row(ALLOW, "local sockets", "socket socketpair", _any_of(0, socket.AF_UNIX)),
    Row(
        ALLOW,
        "TCP and UDP",
        "socket",
        tuple(
            (Equals(0, family), Equals(1, kind, _TYPE_BITS), Equals(2, protocol))
            for family in _INET
            for kind, named in (
                (socket.SOCK_STREAM, socket.IPPROTO_TCP),
                (socket.SOCK_DGRAM, socket.IPPROTO_UDP),
            )
            for protocol in (0, named)
        ),
    ),
    Row(
        ALLOW,
        "Node and glibc list interfaces through NETLINK_ROUTE",
        "socket",
        ((Equals(0, socket.AF_NETLINK), Equals(2, socket.NETLINK_ROUTE)),),
    ),
    Row(
        DENY,
        "raw packets; vsock, which no network namespace confines; the kernel's ciphers",
        "socket",
        _any_of(0, socket.AF_PACKET, socket.AF_VSOCK, socket.AF_ALG)
        + tuple((Equals(0, family), Equals(1, socket.SOCK_RAW, _TYPE_BITS)) for family in _INET),
    ),
    Row(
        errno.EPROTONOSUPPORT,
        "netlink's socket lists, audit, device events and wireless; SCTP and MPTCP: their clients accept this answer",
        "socket",
        tuple((Equals(0, socket.AF_NETLINK), Equals(2, protocol)) for protocol in (4, 9, 15, 16))
        + tuple(
            (Equals(0, family), Equals(1, socket.SOCK_STREAM, _TYPE_BITS), Equals(2, protocol))
            for family in _INET
            for protocol in (socket.IPPROTO_SCTP, _IPPROTO_MPTCP)
        ),
    ),
    Row(
        errno.EAFNOSUPPORT,
        "families that libraries try in order to learn whether the kernel has them",
        "socket",
        _any_of(0, socket.AF_CAN, socket.AF_RDS, socket.AF_TIPC, _AF_BLUETOOTH),
    ),
    Row(
        DENY,
        "changing the mounts, by the old API or the new",
        "mount umount2 pivot_root chroot open_tree move_mount fsopen fsconfig fsmount fspick mount_setattr",
    ),
    Row(DENY, "entering or making namespaces", "setns unshare sethostname setdomainname"),
    Row(
        DENY,
        "reaching into another process",
        "ptrace process_vm_readv process_vm_writev process_madvise process_mrelease pidfd_getfd kcmp "
        "get_robust_list move_pages migrate_pages",
    ),
    Row(
        DENY,
        "large kernel surfaces; io_uring would also make calls that this filter never sees",
        "bpf io_uring_setup io_uring_enter io_uring_register perf_event_open userfaultfd fanotify_init "
        "fanotify_mark modify_ldt",
    ),
    Row(DENY, "keyrings are shared across namespaces", "add_key request_key keyctl"),
    Row(DENY, "file handles bypass the mounts", "name_to_handle_at open_by_handle_at"),
    Row(
        DENY,
        "administering the host",
        "acct adjtimex clock_adjtime clock_settime settimeofday init_module finit_module delete_module "
        "kexec_load kexec_file_load reboot swapon swapoff syslog quotactl quotactl_fd iopl ioperm vhangup",
    ),
    Row(ABSENT, "its flags lie in memory that a filter cannot read; libc falls back to clone", "clone3"),
    Row(
        IGNORE,
        "these would flush every tenant's writes, or jump the disk's queue; sync and ionice fail on an error",
        "sync syncfs ioprio_set",
    ),
    Row(ABSENT, "changing the root, like chroot; libseccomp is older than this call", "fchroot"),
    Row(
        ABSENT,
        "asynchronous IO draws on one pool for the whole host",
        "io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents",
    ),
    Row(
        ABSENT,
        "page tricks and NUMA placement, which programs treat as optional",
        "vmsplice remap_file_pages memfd_secret mbind set_mempolicy set_mempolicy_home_node",
    ),
    Row(
        ABSENT,
        "too new for programs to rely on",
        "futex_waitv futex_wake futex_wait futex_requeue cachestat fchmodat2 map_shadow_stack statmount "
        "listmount lsm_get_self_attr lsm_set_self_attr lsm_list_modules mseal setxattrat getxattrat "
        "listxattrat removexattrat open_tree_attr uretprobe "
        "uprobe file_getattr file_setattr listns rseq_slice_yield",
    ),
    Row(
        ABSENT,
        "obsolete, or never implemented",
        "uselib ustat sysfs _sysctl create_module get_kernel_syms query_module nfsservctl getpmsg putpmsg "
        "afs_syscall tuxcall security vserver lookup_dcookie epoll_ctl_old epoll_wait_old set_thread_area "
        "get_thread_area",
    ),
)

#: Every call that can be counted.
DENIED_CALLS = sorted({call for row in POLICY if row.verdict == DENY for call in row.calls.split()})
