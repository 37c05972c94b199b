"""Step 4: launch, wait for `ready`, say `go`, watch, and stop."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from hw_spec.limits import AppliedLimits
from hw_spec.reasons import Reason
from hw_spec.text import inert
from hw_supervisor import plan
from hw_supervisor.endings import Ending, over_limit
from hw_supervisor.gate import Gate
from hw_supervisor.hold import Holdings
from hw_supervisor.plan import Binding
from hw_supervisor.record import Control, Record
from hw_supervisor.sandbox import Sandbox
from hw_supervisor.seccomp import Filter
from hw_supervisor.workspace import TREES, Caps

_LAUNCH_SECONDS = 30
DYING_SECONDS = 10
_LANDLOCK_FAILED = 121
#: Caps are polled often at first, and less often as the operation goes on.
_POLL_SECONDS = (0.02, 0.2)


class Turns:
    """Hundreds of threads at one job finish no sooner, and starve /health. A stuck one delays others briefly."""

    def __init__(self, at_once: int, patience_seconds: float) -> None:
        self._free = threading.Semaphore(at_once)
        self._patience_seconds = patience_seconds

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        has_turn = self._free.acquire(timeout=self._patience_seconds)
        try:
            yield
        finally:
            if has_turn:
                self._free.release()


LAUNCHES = Turns(2 * len(os.sched_getaffinity(0)), 5)
_POLLS = Turns(1, 0.05)


def start_unclaimed(held: Holdings, runtime: str | None, workspace_max_bytes: int) -> Gate:
    """Takes a sandbox that belongs to no operation as far as the gate."""
    (held.acquire(plan.shape(held.catalog.roots[runtime], workspace_max_bytes)).path / "input").mkdir()
    launch(held)
    return arrive(held, Control())


def launch(held: Holdings) -> None:
    parts = held.parts
    assert held.slot and held.compute and held.shape and isinstance(parts.seccomp, Filter)
    if held.bwrap is None:
        raise Ending(Reason.LAUNCH_FAILED, "bwrap changed after it was checked. Run hw-supervisor doctor.")
    _require_unchanged(held)
    argv = (str(held.bwrap.binary.path), *held.shape.arguments)
    held.sandbox = Sandbox(parts.launcher, argv, parts.seccomp, held.slot.fd, held.uid, held.compute.cgroup)


def arrive(held: Holdings, control: Control) -> Gate:
    """Returns once the sandbox waits at the gate, and the kernel has confirmed its walls."""
    sandbox = held.sandbox
    assert sandbox
    control.wake_with(sandbox.wake)
    if not control.order and (gate := sandbox.gate or sandbox.arrive(_LAUNCH_SECONDS)):
        if not held.is_verified:
            gate.verify(held.uid)
            held.is_verified = True
        return gate
    if control.order:
        raise control.order
    sandbox.ends(1)  # for its exit status
    halt(held)
    raise _launch_failure(sandbox)


def _require_unchanged(held: Holdings) -> None:
    """Called before the launch and before `go`, so the hashes are those of the bytes that ran."""
    assert held.bwrap
    for binary in (held.bwrap.binary, *held.parts.natives.values()):
        if not binary.unchanged():
            raise Ending(Reason.LAUNCH_FAILED, f"{binary.path} changed after it was checked. Use a new opId.")


def _launch_failure(sandbox: Sandbox) -> Ending:
    sandbox.child.wait(0)
    said = inert(sandbox.diagnostics()) or "it gave no reason"
    if sandbox.child.exit and sandbox.child.exit.code == _LANDLOCK_FAILED:
        reason = Reason.LANDLOCK_FAILED
    else:
        reason = Reason.SECCOMP_FAILED if "seccomp" in said.lower() else Reason.LAUNCH_FAILED
    return Ending(reason, f"The sandbox did not start, and no user code ran: {said}")


def confine(held: Holdings, gate: Gate, caps: Caps) -> AppliedLimits:
    """Applies the limits to a waiting sandbox, and reads them back."""
    assert held.compute and held.disk
    _require_unchanged(held)
    own = {
        "timeout_ms": caps.limits.timeout_ms,
        "stdio_max_bytes": caps.limits.stdio_max_bytes,
        "workspace_max_bytes": gate.tmpfs_cap_bytes(),
    }
    return AppliedLimits.model_validate(own | held.compute.limit(caps.limits, gate) | held.disk.limit(caps))


def open_gate(held: Holdings, record: Record, binding: Binding, caps: Caps) -> float:
    """Opens the gate. Returns the deadline."""
    assert held.sandbox
    stdin, limits = record.upload or binding.stdin, caps.limits
    stdout, stderr = held.sandbox.go(binding.request, stdin, limits.stdio_max_bytes, record.control.announce)
    record.stdout, record.stderr = stdout, stderr
    record.live = {"stdout": stdout, "stderr": stderr} if binding.prints else {"stderr": stderr}
    return time.monotonic() + limits.timeout_ms / 1000


def supervise(held: Holdings, record: Record, caps: Caps, deadline: float, lingers: Callable[[], None]) -> None:
    """Returns when the sandbox has ended. Raises the Ending for one that must be stopped."""
    sandbox, limits, control, stdout, stderr = held.sandbox, caps.limits, record.control, record.stdout, record.stderr
    assert sandbox and stdout and stderr
    flood_bytes = max(caps.policy.stdio_flood_bytes, limits.stdio_max_bytes)
    pause, longest = _POLL_SECONDS
    while True:
        ended = sandbox.ends(min(pause, deadline - time.monotonic()), flood_bytes)
        if max(stdout.total, stderr.total) > flood_bytes:
            advice = "print less, or write to a file in /workspace/output"
            raise Ending(Reason.STDIO_FLOOD, f"The program printed more than {flood_bytes} bytes: {advice}.")
        if ended:
            return
        if control.must_stop():
            record.obey()
        # On a busy host this thread may be late to see that the program ended in time.
        if time.monotonic() >= deadline and not sandbox.ends(0):
            raise over_limit(Reason.TIMEOUT, limits)
        if pause == _POLL_SECONDS[0]:
            lingers()
        with _POLLS.take():
            check_caps(held, caps)
        pause = min(pause * 1.5, longest)


def check_caps(held: Holdings, caps: Caps, running: bool = True) -> None:
    """Raises the Ending for a cap that has been passed. Polled, and called once more at the end."""
    assert held.sandbox and held.sandbox.gate and held.compute and held.disk
    gate = held.sandbox.gate
    in_tmpfs = gate.tmpfs_used_bytes()
    used = in_tmpfs + sum(held.disk.used_bytes(tree, caps) for tree in TREES)
    if used > caps.limits.workspace_max_bytes:
        raise over_limit(Reason.WORKSPACE_LIMIT, caps.limits)
    held.compute.check(caps.limits, gate if running else None, in_tmpfs)


def halt(held: Holdings, by_force: bool = True) -> None:
    """Ends the sandbox, by the cgroup and by the launcher, and takes the last of its output."""
    if sandbox := held.sandbox:
        if by_force and held.compute:
            with contextlib.suppress(OSError):  # the launcher does the same job; `release` checks
                held.compute.kill()
        if not sandbox.is_empty:
            sandbox.child.stop()
            deadline = time.monotonic() + DYING_SECONDS
            while not sandbox.ends(deadline - time.monotonic()) and time.monotonic() < deadline:
                pass
        sandbox.drain()
