"""One bwrap process tree, and the descriptors that lead to it."""

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hw_spec.reasons import Reason
from hw_spec.text import inert
from hw_supervisor import linux
from hw_supervisor.linux.launcher import Child, Launcher
from hw_supervisor.linux.spool import Spool
from hw_supervisor.policy.endings import Ending
from hw_supervisor.sandbox import denials
from hw_supervisor.sandbox.channel import Channel
from hw_supervisor.sandbox.gate import Gate
from hw_supervisor.sandbox.report import REPORT_MAX_BYTES
from hw_supervisor.sandbox.seccomp import Filter, sealed
from hw_supervisor.sandbox.streams import Capture, Feed, Keeping

_DIAGNOSTICS_MAX_BYTES = 2000
_LANDLOCK_FAILED = 121  # sandbox-init's exit status
_LAUNCH_SECONDS = 30
_DYING_SECONDS = 10
_LISTENER_TAKEN = (
    "(Something around the supervisor has a seccomp listener, and the kernel allows only one. Run it in a virtual "
    "machine, or where no system calls are intercepted.)"
)


@dataclass(frozen=True)
class Streams:
    """What comes out of a sandbox after `go`. All of it is untrusted."""

    stdout: Capture
    stderr: Capture
    report: Capture


class Sandbox:
    """One thread drives it at a time. Any thread may call `wake`, until it is released."""

    def __init__(
        self, launcher: Launcher, argv: Sequence[str], seccomp: Filter, slot: int, uid: int | None, cgroup: int | None
    ) -> None:
        self._gate: Gate | None = None
        self._streams: dict[int, Capture | Feed] = {}
        self._fds: set[int] = set()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._close_descriptors)

            def pipe(we_read: bool) -> tuple[int, int]:
                read, write = os.pipe()
                mine, other = (read, write) if we_read else (write, read)
                theirs.callback(os.close, other)
                os.set_blocking(self._own(mine), False)
                if uid is not None:
                    os.fchown(other, uid, uid)  # or opening /dev/stdout would give EACCES
                return mine, other

            def socket_pair() -> tuple[socket.socket, int]:
                mine, other = socket.socketpair()
                return on_failure.enter_context(mine), theirs.enter_context(other).fileno()

            self._stdin, stdin = pipe(we_read=False)
            self._stdout, stdout = pipe(we_read=True)
            self._stderr, stderr = pipe(we_read=True)
            self._alarm = self._own(linux.eventfd())
            self._control, control = socket_pair()
            self._control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._control.setblocking(False)
            self._request = self._own(os.dup(self._control.fileno()))  # polled for writing, apart from the report
            self._gate_socket, gate = socket_pair()
            theirs.callback(os.close, wall := sealed(seccomp.wall))
            theirs.callback(os.close, counting := sealed(seccomp.counting))
            self._denials, self._counted = self._own(linux.memfd("denials")), seccomp.counted
            os.pwrite(self._denials, bytes(denials.TABLE.size), 0)
            fds = (stdin, stdout, stderr, control, gate, wall, counting)
            self.child: Child = launcher.start(
                argv, fds, slot, uid, cgroup, gate=self._gate_socket.fileno(), denials=self._denials
            )
            on_failure.pop_all()
        self._watch = select.poll()
        for fd in (self._alarm, self.child.lifeline.fileno()):
            self._watch.register(fd, select.POLLIN)

    def _own(self, fd: int) -> int:
        self._fds.add(fd)
        return fd

    def wake(self) -> None:
        """Makes `await_gate` or `wait` return early."""
        os.write(self._alarm, (1).to_bytes(8, "little"))

    def await_gate(self, tmpfs_count: int) -> Gate | None:
        """Waits until sandbox-init says `ready`. None if the sandbox ends or hangs instead, or after a `wake`."""
        watch = select.poll()
        for fd in (self._alarm, self._control.fileno()):
            watch.register(fd, select.POLLIN)
        if self._control.fileno() in dict(watch.poll(_LAUNCH_SECONDS * 1000)):
            self._gate = Gate.receive(self._control, self._gate_socket, tmpfs_count)
        return self._gate

    def launch_failure(self) -> Ending:
        """Why it never reached the gate, from what the launcher, bwrap and sandbox-init said."""
        self.wait(1)
        self.stop()
        said = b""
        with contextlib.suppress(BlockingIOError):
            said = os.read(self._stderr, _DIAGNOSTICS_MAX_BYTES)
        cause = inert(said.decode(errors="replace").strip()) or "it gave no reason"
        if self.child.exit and self.child.exit.code == _LANDLOCK_FAILED:
            reason = Reason.LANDLOCK_FAILED
        else:
            reason = Reason.SECCOMP_FAILED if "seccomp" in cause.lower() else Reason.LAUNCH_FAILED
        ending = Ending(reason, f"The sandbox did not start, and no user code ran: {cause}")
        return ending.adding(_LISTENER_TAKEN) if "listener: EBUSY" in cause else ending

    def is_waiting(self) -> bool:
        """At the gate it has nothing to say, so anything to read means that a part of it has died."""
        return self._gate is not None and not self._watch.poll(0) and not linux.readable(self._gate.pidfd, 0)

    def connect(
        self, request: bytes, stdin: bytes | Spool | None, stdout: Keeping, stderr: Keeping, report: Spool
    ) -> Streams:
        """Prepares the streams for `go`. With no `stdin`, both it and stdout are left to `channel`."""
        feeds = [] if stdin is None else [Feed(self._stdin, stdin, self.close_stdin)]
        for feed in (Feed(self._request, request, self._end_request), *feeds):
            if feed.step():
                self._follow(feed, select.POLLOUT)
        streams = Streams(
            stdout=Capture(self._stdout, stdout),
            stderr=Capture(self._stderr, stderr),
            report=Capture(self._control.fileno(), Keeping(report, REPORT_MAX_BYTES)),
        )
        for capture in (streams.stderr, streams.report, *([] if stdin is None else [streams.stdout])):
            self._follow(capture, select.POLLIN)
        return streams

    def channel(self) -> Channel:
        """Another thread may use it, until `close_stdin` or `release`."""
        return Channel(self._stdin, self._stdout)

    def go(self, timeout_ms: int) -> None:
        """Opens the gate. From here on, user code runs."""
        self.child.open_gate(timeout_ms)

    def denials(self) -> denials.Denials:
        """The refused calls so far. Any thread may ask, until it is released."""
        return denials.read(self._denials, self._counted)

    def _follow(self, stream: Capture | Feed, event: int) -> None:
        self._streams[stream.fd] = stream
        self._watch.register(stream.fd, event)

    def _step(self, stream: Capture | Feed) -> None:
        if not stream.step():
            self._watch.unregister(self._streams.pop(stream.fd).fd)

    def _end_request(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def close_stdin(self) -> None:
        self._fds.remove(self._stdin)
        os.close(self._stdin)

    def wait(self, seconds: float, enough: Callable[[], bool] = lambda: False) -> bool:
        """Moves the streams along until the launcher ends. False after `seconds`, a `wake`, or once `enough`."""
        deadline = time.monotonic() + seconds
        while not self.child.ended:
            woken = False
            for fd, _ in self._watch.poll(max(0.0, deadline - time.monotonic()) * 1000):
                if stream := self._streams.get(fd):
                    self._step(stream)
                elif fd == self._alarm:
                    woken = bool(os.read(fd, 8))
                elif self.child.wait(0):
                    self._watch.unregister(fd)
            if woken or enough() or time.monotonic() >= deadline:
                break
        return self.child.ended

    def stop(self, seconds: float = _DYING_SECONDS) -> bool:
        """Ends the sandbox, and takes the last of its output. True once the kernel shows that no process is left."""
        deadline = time.monotonic() + seconds
        self.child.stop()
        for feed in [stream for stream in self._streams.values() if isinstance(stream, Feed)]:
            self._watch.unregister(self._streams.pop(feed.fd).fd)
        while not self.wait(deadline - time.monotonic()) and time.monotonic() < deadline:
            pass
        is_gone = self.child.exit is not None or (self.child.ended and self._ends_unguarded(seconds))
        self._drain()
        for capture in [stream for stream in self._streams.values() if isinstance(stream, Capture)]:
            capture.finish()
        return is_gone

    def _ends_unguarded(self, seconds: float) -> bool:
        """For a sandbox whose launcher was killed.

        Pid 1 ends only after the rest of its namespace. Before there is one, every process holds the control socket.
        """
        self._gate_socket.close()  # end-of-file at the gate makes sandbox-init exit
        if self._gate:
            return linux.readable(self._gate.pidfd, seconds)
        return linux.readable(self._control.fileno(), seconds, select.POLLRDHUP)

    def _drain(self) -> None:
        """Takes what is still buffered. A pipe holds a MiB at most, so a writer that lives on cannot keep it here."""
        for _ in range(64):
            ready = [self._streams.get(fd) for fd, _ in self._watch.poll(0)]
            if not (captures := [stream for stream in ready if isinstance(stream, Capture)]):
                return
            for capture in captures:
                self._step(capture)

    def release(self) -> None:
        """Raises OSError unless every process is gone. Once they are, it closes the descriptors."""
        if not self._fds:
            return
        if not self.stop(1):
            raise OSError("a process of the sandbox has not ended")
        self._streams.clear()
        self._close_descriptors()
        self._control.close()
        self._gate_socket.close()
        if self._gate:
            self._gate.close()

    def _close_descriptors(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
