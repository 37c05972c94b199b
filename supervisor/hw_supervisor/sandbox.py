"""One bwrap process tree, and the descriptors that lead to it."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Sequence
from typing import Any

from hw_spec.dispatch import ARTIFACT_READ_MAX_BYTES
from hw_supervisor.gate import Gate
from hw_supervisor.launcher import Child, Launcher, readable
from hw_supervisor.seccomp import Filter
from hw_supervisor.streams import Capture, Feed

_REPORT_MAX_BYTES = 2 * ARTIFACT_READ_MAX_BYTES
_DIAGNOSTICS_MAX_BYTES = 2000
_GO = b"G"


class Sandbox:
    """Created and collected on any thread; `arrive`, `go` and `hang_up` need the event loop."""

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
        self.stdout: Capture | None = None
        self.stderr: Capture | None = None
        self.report: Capture | None = None
        self._feeds: list[Feed] = []
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def pipe(we_read: bool) -> tuple[Any, int]:
                read, write = os.pipe()
                mine, other = (read, write) if we_read else (write, read)
                theirs.callback(os.close, other)
                file = ours.enter_context(open(mine, "rb" if we_read else "wb", buffering=0))
                if uid is not None:
                    os.fchown(other, uid, uid)  # or opening /dev/stdout would give EACCES
                return file, other

            self._stdin, stdin = pipe(we_read=False)
            self._stdout, stdout = pipe(we_read=True)
            self._stderr, stderr = pipe(we_read=True)
            self._control, control = socket.socketpair()
            ours.enter_context(self._control).setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            theirs.enter_context(control)
            theirs.callback(os.close, program := seccomp.open())
            fds = (stdin, stdout, stderr, control.fileno(), program)
            self.child: Child = launcher.start(argv, fds, slot, uid, cgroup)
            self._descriptors = ours.pop_all()

    async def arrive(self, interrupt: asyncio.Future[Any], seconds: float) -> Gate | None:
        """Waits until the sandbox stands at the gate."""
        if await _wait_readable(self._control.fileno(), interrupt, seconds):
            self.gate = Gate.receive(self._control)
        return self.gate

    def diagnostics(self) -> str:
        """What the launcher, bwrap and sandbox-init said. Only for a sandbox that never got `go`."""
        fd = self._stderr.fileno()
        return os.read(fd, _DIAGNOSTICS_MAX_BYTES).decode(errors="replace").strip() if readable(fd, 0) else ""

    def go(self, request: bytes, stdin: bytes, keep_bytes: int) -> tuple[Capture, Capture]:
        """Opens the gate. Everything that comes out from here on is untrusted."""
        self._feeds = [
            Feed(self._stdin.fileno(), stdin, self._stdin.close),
            Feed(self._control.fileno(), _GO + request, self._end_request),
        ]
        self.stdout = Capture(self._stdout.fileno(), keep_bytes)
        self.stderr = Capture(self._stderr.fileno(), keep_bytes)
        self.report = Capture(self._control.fileno(), _REPORT_MAX_BYTES)
        return self.stdout, self.stderr

    def _end_request(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    async def ends(self, interrupt: asyncio.Future[Any] | None, seconds: float) -> bool:
        return self.child.ended or await _wait_readable(self.child.lifeline.fileno(), interrupt, seconds)

    def hang_up(self) -> None:
        for stream in (*self._feeds, self.stdout, self.stderr, self.report):
            if stream:
                stream.finish()

    def collect(self, seconds: float) -> bool:
        """True once the kernel has shown that no process of the sandbox is left."""
        self.child.stop()
        if not self.child.wait(seconds):
            return False
        if self.child.exit:
            return True
        # Someone killed the launcher. Pid 1 ends only after the rest of its namespace; and until
        # the gate, every process of the sandbox holds the control socket.
        return readable(self.gate.pidfd if self.gate else self._control.fileno(), seconds)

    def close(self) -> None:
        self._descriptors.close()
        if self.gate:
            self.gate.close()


async def _wait_readable(fd: int, interrupt: asyncio.Future[Any] | None, seconds: float) -> bool:
    loop = asyncio.get_running_loop()
    woken: asyncio.Future[bool] = loop.create_future()

    def wake(is_readable: object = False) -> None:
        if not woken.done():
            woken.set_result(is_readable is True)

    timer = loop.call_later(seconds, wake)
    loop.add_reader(fd, wake, True)
    if interrupt:
        interrupt.add_done_callback(wake)
    try:
        return await woken
    finally:
        timer.cancel()
        loop.remove_reader(fd)
        if interrupt:
            interrupt.remove_done_callback(wake)
