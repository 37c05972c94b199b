"""Looks whether a sandbox has passed a cap. `execute` and a session poll these, and `collect` asks once more."""

from hw_spec.reasons import Reason
from hw_supervisor.operation.values import AtGate
from hw_supervisor.policy.caps import TREES, Caps
from hw_supervisor.policy.endings import Ending, over_limit
from hw_supervisor.sandbox.process import Streams

#: A throttled process cannot even die until its next turn. This long after the deadline, we kill its cgroup too.
OVERDUE_SECONDS = 0.25


def is_flooded(streams: Streams, caps: Caps) -> bool:
    return any(s.truncated and s.total > caps.workspace.stdio_flood_bytes for s in (streams.stdout, streams.stderr))


def check_streams(streams: Streams, caps: Caps) -> None:
    """Raises for output that the disk did not take, or that has become a flood."""
    for stream in (streams.stdout, streams.stderr):
        if stream.failure:
            raise OSError(*stream.failure.args)
    if is_flooded(streams, caps):
        most = max(caps.workspace.stdio_flood_bytes, caps.limits.stdio_max_bytes)
        advice = "print less, or write to a file in /workspace/output"
        raise Ending(Reason.STDIO_FLOOD, f"The program printed more than {most} bytes: {advice}.")


def check_caps(box: AtGate, caps: Caps, is_running: bool, with_disk: bool = True) -> None:
    """Raises the Ending for a cap that has been passed, or for an image that has changed under the sandbox."""
    box.catalog.require_intact(box.profile)
    in_tmpfs = box.gate.tmpfs_used_bytes()
    on_disk = sum(box.quotas.used_bytes(tree, caps) for tree in TREES) if with_disk else 0
    if in_tmpfs + on_disk > caps.limits.workspace_max_bytes:
        raise over_limit(Reason.WORKSPACE_LIMIT, caps.limits)
    box.compute.check(caps.limits, box.gate if is_running else None, in_tmpfs)
