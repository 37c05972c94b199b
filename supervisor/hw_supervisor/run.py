"""Step 4: launch, wait for `ready`, say `go`, watch, and stop."""

import asyncio
import contextlib

from hw_spec.limits import AppliedLimits
from hw_spec.reasons import Reason
from hw_spec.text import inert
from hw_supervisor.endings import Ending, over_limit
from hw_supervisor.gate import Gate
from hw_supervisor.hold import Holdings
from hw_supervisor.host.bwrap import Bwrap
from hw_supervisor.launcher import readable
from hw_supervisor.plan import Binding, Shape
from hw_supervisor.record import Record
from hw_supervisor.sandbox import Sandbox
from hw_supervisor.seccomp import Filter
from hw_supervisor.workspace import TREES, Caps

_LAUNCH_SECONDS = 30
_DYING_SECONDS = 10
_LANDLOCK_FAILED = 121
#: Caps are polled often at first, and less often as the operation goes on.
_POLL_SECONDS = (0.02, 0.2)


def launch(held: Holdings, shape: Shape, bwrap: Bwrap) -> None:
    parts = held.parts
    assert held.slot and held.compute and isinstance(parts.seccomp, Filter)
    _require_unchanged(held, bwrap)
    argv = (str(bwrap.binary.path), *shape.arguments)
    held.sandbox = Sandbox(parts.launcher, argv, parts.seccomp, held.slot.fd, held.uid, held.compute.cgroup)


def _require_unchanged(held: Holdings, bwrap: Bwrap) -> None:
    """Called before the launch and at the gate, so the hashes are those of the bytes that ran."""
    for binary in (bwrap.binary, *held.parts.natives.values()):
        if not binary.unchanged():
            raise Ending(Reason.LAUNCH_FAILED, f"{binary.path} changed after it was checked. Try again.")


async def arrive(held: Holdings, interrupt: asyncio.Future[None]) -> Gate:
    assert held.sandbox
    if gate := await held.sandbox.arrive(interrupt, _LAUNCH_SECONDS):
        return gate
    if not interrupt.done():
        await held.sandbox.ends(interrupt, 1)  # for its exit status
    await halt(held)
    raise _launch_failure(held.sandbox)


def _launch_failure(sandbox: Sandbox) -> Ending:
    sandbox.child.wait(0)
    said = inert(sandbox.diagnostics()) or "it gave no reason"
    if sandbox.child.exit and sandbox.child.exit.code == _LANDLOCK_FAILED:
        reason = Reason.LANDLOCK_FAILED
    else:
        reason = Reason.SECCOMP_FAILED if "seccomp" in said.lower() else Reason.LAUNCH_FAILED
    return Ending(reason, f"The sandbox did not start, and no user code ran: {said}")


def confine(held: Holdings, gate: Gate, bwrap: Bwrap, caps: Caps) -> AppliedLimits:
    """Checks the waiting sandbox against the kernel, applies its limits, and reads them back."""
    assert held.compute and held.disk
    _require_unchanged(held, bwrap)
    gate.verify(held.uid)
    own = {
        "timeout_ms": caps.limits.timeout_ms,
        "stdio_max_bytes": caps.limits.stdio_max_bytes,
        "workspace_max_bytes": gate.tmpfs_cap_bytes(),
    }
    return AppliedLimits.model_validate(own | held.compute.limit(caps.limits, gate) | held.disk.limit(caps))


async def supervise(held: Holdings, record: Record, binding: Binding, caps: Caps) -> None:
    """Opens the gate, and returns when the sandbox has ended or must be stopped."""
    sandbox, limits = held.sandbox, caps.limits
    assert sandbox
    record.stdout, record.stderr = sandbox.go(binding.request, binding.stdin, limits.stdio_max_bytes)
    flood_bytes = max(caps.policy.stdio_flood_bytes, limits.stdio_max_bytes)

    def stop(ending: Ending) -> None:
        record.stop(ending)
        sandbox.child.stop()  # at once, even while a poll is under way

    def flood() -> None:
        advice = "print less, or write to a file in /workspace/output"
        stop(Ending(Reason.STDIO_FLOOD, f"The program printed more than {flood_bytes} bytes: {advice}."))

    def time_out() -> None:
        if not readable(sandbox.child.lifeline.fileno(), 0):  # a busy loop may be late to see that it ended
            stop(over_limit(Reason.TIMEOUT, limits))

    record.stdout.on_flood(flood_bytes, flood)
    record.stderr.on_flood(flood_bytes, flood)
    loop = asyncio.get_running_loop()
    timer = loop.call_later(limits.timeout_ms / 1000, time_out)
    try:
        pause, longest = _POLL_SECONDS
        while not await sandbox.ends(record.interrupt, pause) and not record.interrupt.done():
            await asyncio.to_thread(check_caps, held, caps)
            pause = min(pause * 1.5, longest)
    finally:
        timer.cancel()


def check_caps(held: Holdings, caps: Caps) -> None:
    """Raises the Ending for a cap that has been passed. Polled, and called once more at the end."""
    assert held.sandbox and held.sandbox.gate and held.compute and held.disk
    gate = held.sandbox.gate
    used = gate.tmpfs_used_bytes() + sum(held.disk.used_bytes(tree, caps) for tree in TREES)
    if used > caps.limits.workspace_max_bytes:
        raise over_limit(Reason.WORKSPACE_LIMIT, caps.limits)
    held.compute.check(caps.limits, gate)


async def halt(held: Holdings, by_force: bool = True) -> None:
    """Ends the sandbox, by the cgroup and by the launcher, and takes the last of its output."""
    if sandbox := held.sandbox:
        if by_force and held.compute:
            with contextlib.suppress(OSError):  # the launcher does the same job; `release` checks
                held.compute.kill()
        sandbox.child.stop()
        await sandbox.ends(None, _DYING_SECONDS)
        sandbox.hang_up()
