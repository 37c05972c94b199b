"""The system calls of an operation's egress proxy, and of its dialer. Any other answers ENOSYS.

Neither can start a program, map executable memory, or name another process.
"""

import fcntl
import mmap
import socket
import termios

from hw_supervisor.policy.syscalls import ALLOW, Equals, Row

_TYPE_BITS = (2**64 - 1) & ~(socket.SOCK_CLOEXEC | socket.SOCK_NONBLOCK)
_CLONE_THREAD, _NAMESPACE_FLAGS = 0x10000, 0x7E020000
_INET = (socket.AF_INET, socket.AF_INET6)

_BOTH = (
    Row(ALLOW, "its own memory", "brk munmap mremap madvise"),
    Row(ALLOW, "memory that cannot be executed", "mmap mprotect", ((Equals(2, 0, mmap.PROT_EXEC),),)),
    Row(
        ALLOW,
        "the interpreter, its event loop and OpenSSL",
        "futex epoll_ctl epoll_wait epoll_pwait clock_gettime gettimeofday getrandom getpid gettid "
        "rt_sigprocmask rt_sigreturn restart_syscall exit exit_group",
    ),
    Row(
        ALLOW,
        "sockets that it has already",
        "read write recvfrom recvmsg shutdown close getsockname getpeername getsockopt",
    ),
    Row(
        ALLOW,
        "not blocking, and not the calls that direct signals at a process",
        "ioctl",
        ((Equals(1, termios.FIONBIO),), (Equals(1, termios.FIONREAD),)),
    ),
)

#: It can open no file, and can neither make a socket nor connect one elsewhere.
PROXY = (
    *_BOTH,
    Row(ALLOW, "the sandbox's connections", "accept4"),
    Row(ALLOW, "sending with no address: with one, TCP Fast Open would connect", "sendto", ((Equals(4, 0),),)),
    Row(ALLOW, "TCP_NODELAY", "setsockopt", ((Equals(1, socket.IPPROTO_TCP), Equals(2, socket.TCP_NODELAY)),)),
)

DIALER = (
    *_BOTH,
    Row(ALLOW, "the resolver's files, which are all that it has", "openat stat fstat newfstatat lseek uname"),
    Row(ALLOW, "lookups and connections", "connect bind setsockopt sendto sendmsg sendmmsg poll ppoll"),
    Row(
        ALLOW,
        "TCP, DNS, and asking the kernel for a route. No Unix socket of the host",
        "socket",
        (
            *(
                (Equals(0, family), Equals(1, kind, _TYPE_BITS))
                for family in _INET
                for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
            ),
            (Equals(0, socket.AF_NETLINK), Equals(2, socket.NETLINK_ROUTE)),
        ),
    ),
    Row(ALLOW, "flags of its own descriptors", "fcntl", ((Equals(1, fcntl.F_GETFL),), (Equals(1, fcntl.F_GETFD),))),
    Row(ALLOW, "threads, for lookups", "clone", ((Equals(0, _CLONE_THREAD, _CLONE_THREAD | _NAMESPACE_FLAGS),),)),
    Row(ALLOW, "what a new thread does first", "rseq set_robust_list rt_sigaction"),
)
