"""For the tests: starts our commands by forking a process which has imported them already. It is not shipped.

The tests start over a thousand commands and daemons, and importing was half of all their time. A forked one runs the
same `main`, and is the test's own child, with the descriptors, variables and network namespace that it was given.
Only /proc shows a difference: `cmdline` and `environ` are the server's. The server also works out once what is the
same for every supervisor.

Any start that is not that plain is left to `subprocess`. So is every start in a test that is marked `cold`, and under
`pytest --cold`.
"""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import io
import os
import pickle
import resource
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_PACKAGES = {
    "hw-battery": "hw_probes",
    "hw-cutover": "hw_reports",
    "hw-sandbox": "hw_client",
    "hw-supervisor": "hw_supervisor",
    "hw-worker": "hw_worker",
}
#: What a command imports only when it needs it, which is nearly always.
_IMPORTED_LATER = {"hw_client": ("hw_client.client", "hw_client.ledger"), "hw_supervisor": ("hw_images.cli",)}
#: Slow functions that take no argument, and whose answers cannot change during a run of the tests.
_CALLED_ONCE = {"hw_supervisor": (("host.binaries", "build_id"), ("sandbox.seccomp", "compile_filter"))}
_PR_SET_CHILD_SUBREAPER, _CLONE_NEWNET, _CLONE_NEWNS = 36, 0x40000000, 0x20000
_MESSAGE_BYTES = 1 << 17
_libc = ctypes.CDLL(None, use_errno=True)


class Start(NamedTuple):
    argv: list[bytes]
    variables: dict[bytes, bytes]
    folder: str
    umask: int
    is_new_session: bool
    #: The number that each descriptor in the message gets. One more follows them: the network namespace.
    numbers: list[int]
    #: The mount namespace that `nsenter` was to enter, if any.
    mounts: bytes


class Servers:
    """One server for each command, started when it is first needed."""

    def __init__(self) -> None:
        self._fork_exec = subprocess._fork_exec  # type: ignore[attr-defined]
        self._channels: dict[str, socket.socket] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock, self._pid, self._usual = threading.Lock(), os.getpid(), _state(dict(os.environb))
        self.is_on = True

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        subprocess._fork_exec = self._start  # type: ignore[attr-defined]
        try:
            yield
        finally:
            subprocess._fork_exec = self._fork_exec  # type: ignore[attr-defined]
            for process in self._processes:
                process.kill()
                process.wait()

    def _start(self, *given: Any) -> int:
        """Takes the arguments of `_posixsubprocess.fork_exec`, as Python 3.11 to 3.14 have them."""
        argv, _, _, kept, folder, pairs, stdin, _, _, stdout, _, stderr, _, error_pipe, _, is_new_session = given[:16]
        variables = dict(os.environb) if pairs is None else dict(pair.split(b"=", 1) for pair in pairs)
        streams = {number: number if fd == -1 else fd for number, fd in enumerate((stdin, stdout, stderr))}
        mounts, command = _without_nsenter(list(map(os.fsencode, argv)))
        package, arguments = _recognise(command)
        is_plain = given[16:22] == (-1, None, None, None, -1, None) and not any(map(os.isatty, streams.values()))
        is_plain = is_plain and sum(map(len, (*arguments, *variables.values()))) < _MESSAGE_BYTES // 2
        if not (package and is_plain and self.is_on and os.getpid() == self._pid and _state(variables) == self._usual):
            return int(self._fork_exec(*given))
        fds = streams | {fd: fd for fd in kept if fd != error_pipe}
        umask = int(Path("/proc/self/status").read_text().partition("Umask:")[2].split()[0], 8)
        start = Start(arguments, variables, os.path.abspath(folder or "."), umask, is_new_session, list(fds), mounts)
        with self._lock, open("/proc/thread-self/ns/net") as network:
            channel = self._channel(package)
            # The server's child forks and exits, and so the orphan becomes ours.
            _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(channel, [pickle.dumps(tuple(start))], [*fds.values(), network.fileno()])
                return int(channel.recv(100))
            finally:
                _libc.prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def _channel(self, package: str) -> socket.socket:
        if package not in self._channels:
            self._channels[package], theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                argv = [sys.executable, "-P", __file__, package]
                self._processes.append(subprocess.Popen(argv, stdin=theirs.fileno(), start_new_session=True))
            self._channels[package].recv(100)
        return self._channels[package]


def _without_nsenter(argv: list[bytes]) -> tuple[bytes, list[bytes]]:
    if len(argv) > 2 and argv[0] == b"nsenter" and argv[1].startswith(b"--mount="):
        return argv[1].removeprefix(b"--mount="), argv[2:]
    return b"", argv


def _recognise(argv: Sequence[bytes]) -> tuple[str | None, list[bytes]]:
    """The package that `argv` runs, if it is a command of ours, and its `sys.argv`."""
    program, words = Path(os.fsdecode(argv[0])), list(map(os.fsdecode, argv[1:4]))
    if program.parent == Path(sys.executable).parent and program.name in _PACKAGES:
        return _PACKAGES[program.name], list(argv)
    if str(program) == sys.executable and words[:2] == ["-P", "-m"] and words[2] in _PACKAGES.values():
        return words[2], list(argv[3:])
    return None, []


def _state(variables: dict[bytes, bytes]) -> object:
    """What decides how Python starts, and what a process inherits and cannot set."""
    python = {name: value for name, value in variables.items() if name.startswith((b"PYTHON", b"LANG", b"LC_", b"TZ"))}
    namespaces = [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in ("mnt", "user")]
    limits = [resource.getrlimit(number) for number in range(16)]
    return python, namespaces, limits, os.geteuid(), os.sched_getaffinity(0)


def _serve(package: str) -> Start:
    """Returns only in a process that is to run the command."""
    for module in (f"{package}.__main__", f"{package}.cli", *_IMPORTED_LATER.get(package, ())):
        importlib.import_module(module)
    _build_models(importlib.import_module("hw_spec.wire").WireModel)
    for name, function in _CALLED_ONCE.get(package, ()):
        owner = importlib.import_module(f"{package}.{name}")
        setattr(owner, function, cached := functools.cache(getattr(owner, function)))
        cached()
    gc.freeze()
    channel = socket.socket(fileno=os.dup(0))
    channel.send(b"ready")
    while True:
        message, fds, _, _ = socket.recv_fds(channel, _MESSAGE_BYTES, 64)
        if not message:
            os._exit(0)
        start, (reading, writing) = Start(*pickle.loads(message)), os.pipe()
        if (child := os.fork()) == 0:
            if os.fork():
                os._exit(0)
            channel.close()
            _become(start, fds, writing)
            return start
        os.waitpid(child, 0)
        os.close(writing)
        channel.send(os.read(reading, 100))
        for fd in (*fds, reading):
            os.close(fd)


def _build_models(kind: Any) -> None:
    for model in kind.__subclasses__():
        model.model_rebuild(raise_errors=False)
        _build_models(model)


def _become(start: Start, fds: list[int], report: int) -> None:
    if not os.path.samestat(os.fstat(fds[-1]), os.stat("/proc/self/ns/net")) and _libc.setns(fds[-1], _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")
    if start.mounts and _libc.setns(os.open(start.mounts, os.O_RDONLY), _CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "setns")
    if start.is_new_session:
        os.setsid()
    os.chdir(start.folder)
    os.umask(start.umask)
    os.environb.clear()
    os.environb.update(start.variables)
    os.write(report, b"%d" % os.getpid())
    # Out of the way first, since one may have the number that another is to get.
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(start.numbers) + 1) for fd in fds[:-1]]
    for fd, number in zip(moved, start.numbers, strict=True):
        os.dup2(fd, number)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - set(start.numbers):
        with contextlib.suppress(OSError):
            os.close(fd)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        buffering = 0 if number and old.write_through else -1
        stream = open(number, "wb" if number else "rb", buffering, closefd=False)  # noqa: SIM115
        new = io.TextIOWrapper(stream, old.encoding, old.errors, "\n", old.line_buffering, old.write_through)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _run(package: str) -> None:
    """Ends as Python would, but for taking its modules apart, which copies every page that the fork shares."""
    try:
        importlib.import_module(f"{package}.__main__").main()
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            raise
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(ending.code or 0)


if __name__ == "__main__":
    _package = sys.argv[1]
    sys.argv = list(map(os.fsdecode, _serve(_package).argv))
    _run(_package)
