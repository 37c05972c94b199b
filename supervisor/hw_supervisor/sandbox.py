"""One bwrap process tree, and the descriptors that lead to it."""

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable, Sequence

from hw_spec.dispatch import ARTIFACT_READ_MAX_BYTES
from hw_supervisor import linux
from hw_supervisor.gate import Gate
from hw_supervisor.launcher import Child, Launcher, readable
from hw_supervisor.seccomp import Filter
from hw_supervisor.streams import Capture, Feed, Spooled

_REPORT_MAX_BYTES = 2 * ARTIFACT_READ_MAX_BYTES
_DIAGNOSTICS_MAX_BYTES = 2000
_EXIT_SECONDS = 2
_GO = b"G"


class Sandbox:
    """One thread drives it at a time. Any thread may call `wake`, until it is closed."""

    def __init__(
        self,
        launcher: Launcher,
        argv: Sequence[str],
        seccomp: Filter,
        slot: int,
        uid: int | None,
        cgroup: int | None,
    ) -> None:
        self.gate: Gate | None = None
        self.report: Capture | None = None
        #: Pid 1 has ended, which the kernel allows only after the rest of its namespace. bwrap may still be exiting.
        self.is_empty = False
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

            self._stdin, stdin = pipe(we_read=False)
            self._stdout, stdout = pipe(we_read=True)
            self._stderr, stderr = pipe(we_read=True)
            self._alarm = self._own(linux.eventfd())
            self._control, control = socket.socketpair()
            theirs.enter_context(control)
            on_failure.enter_context(self._control).setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._control.setblocking(False)
            self._request = self._own(os.dup(self._control.fileno()))  # polled for writing, apart from the report
            theirs.callback(os.close, program := seccomp.open())
            fds = (stdin, stdout, stderr, control.fileno(), program)
            self.child: Child = launcher.start(argv, fds, slot, uid, cgroup)
            on_failure.pop_all()
        self._watch = select.poll()
        for fd in (self._alarm, self.child.lifeline.fileno()):
            self._watch.register(fd, select.POLLIN)

    def _own(self, fd: int) -> int:
        self._fds.add(fd)
        return fd

    def wake(self) -> None:
        """Makes `arrive` or `ends` return early."""
        os.write(self._alarm, (1).to_bytes(8, "little"))

    def arrive(self, seconds: float) -> Gate | None:
        """Waits until the sandbox stands at the gate."""
        watch = select.poll()
        for fd in (self._alarm, self._control.fileno()):
            watch.register(fd, select.POLLIN)
        if self._control.fileno() in dict(watch.poll(seconds * 1000)):
            self.gate = Gate.receive(self._control)
        return self.gate

    def is_waiting(self) -> bool:
        """At the gate, it has nothing to say: anything to read means that a part of it has died."""
        assert self.gate
        return not self._watch.poll(0) and not readable(self.gate.pidfd, 0)

    def diagnostics(self) -> str:
        """What the launcher, bwrap and sandbox-init said. Only for a sandbox that never got `go`."""
        fd = self._stderr
        return os.read(fd, _DIAGNOSTICS_MAX_BYTES).decode(errors="replace").strip() if readable(fd, 0) else ""

    def go(
        self, request: bytes, stdin: bytes | Spooled, keep_bytes: int, grew: Callable[[], None]
    ) -> tuple[Capture, Capture]:
        """Opens the gate. Everything that comes out from here on is untrusted."""
        self.report = Capture(self._control.fileno(), _REPORT_MAX_BYTES)
        for feed in (Feed(self._request, _GO + request, self._end_request), Feed(self._stdin, stdin, self._end_stdin)):
            if feed.step():
                self._follow(feed, select.POLLOUT)
        stdout, stderr = Capture(self._stdout, keep_bytes, grew), Capture(self._stderr, keep_bytes, grew)
        for capture in (stdout, stderr, self.report):
            self._follow(capture, select.POLLIN)
        assert self.gate
        self._watch.register(self.gate.pidfd, select.POLLIN)
        return stdout, stderr

    def _follow(self, stream: Capture | Feed, event: int) -> None:
        self._streams[stream.fd] = stream
        self._watch.register(stream.fd, event)

    def _end_request(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def _end_stdin(self) -> None:
        self._fds.remove(self._stdin)
        os.close(self._stdin)

    def ends(self, seconds: float, flood_bytes: int | None = None) -> bool:
        """Moves the streams along until the sandbox is empty. False after `seconds`, a `wake` or a flood."""
        deadline = time.monotonic() + seconds
        while not (self.is_empty or self.child.ended):
            events = self._watch.poll(max(0.0, deadline - time.monotonic()) * 1000)
            gone, woken = False, False
            for fd, _ in events:
                if stream := self._streams.get(fd):
                    if not stream.step():
                        self._watch.unregister(self._streams.pop(fd).fd)
                    elif flood_bytes and stream is not self.report and isinstance(stream, Capture):
                        woken |= stream.total > flood_bytes
                elif fd == self._alarm:
                    woken = bool(os.read(fd, 8))
                else:
                    gone = True
                    self.is_empty |= bool(self.gate and fd == self.gate.pidfd)
            if gone:
                break
            if woken or time.monotonic() >= deadline:
                return False
        return True

    def drain(self) -> None:
        """Takes what is still buffered. A pipe holds a MiB at most, so a writer that lives on cannot keep it here."""
        for _ in range(64):
            ready = [self._streams.get(fd) for fd, _ in self._watch.poll(0)]
            if not (captures := [stream for stream in ready if isinstance(stream, Capture)]):
                return
            for capture in captures:
                if not capture.step():
                    self._watch.unregister(self._streams.pop(capture.fd).fd)

    def collect(self, seconds: float) -> bool:
        """True once the kernel has shown that no process of the sandbox is left."""
        # A bwrap that is stopped on its way out takes the accounts of its children with it.
        if not self.child.wait(min(seconds, _EXIT_SECONDS) if self.is_empty else 0):
            self.child.stop()
            if not self.child.wait(seconds):
                return False
        if self.child.exit or self.is_empty:
            return True
        # Someone killed the launcher. Pid 1 ends only after the rest of its namespace; and until
        # the gate, every process of the sandbox holds the control socket.
        if self.gate and not self.report:
            self._end_request()  # end-of-file at the gate makes sandbox-init exit
        self.is_empty = readable(self.gate.pidfd if self.gate else self._control.fileno(), seconds)
        return self.is_empty

    def _close_descriptors(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def close(self) -> None:
        """Safe to repeat."""
        if self._fds:
            self._close_descriptors()
            self._control.close()
            if self.gate:
                self.gate.close()
