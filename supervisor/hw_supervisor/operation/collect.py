"""Step 5: read what the sandbox left, keep its files, and decide how the operation ended.

Where several things went wrong, the first of these is the reason:

1. the supervisor stopped it: a cancel, a flood, a cap that a poll saw passed
2. a cap is found passed now, even if the program exited 0
3. its time ran out
4. it failed while the host's disk was full, or its files could not be kept
5. the egress proxy died
6. what the sandbox itself reported

Only the last comes from inside the sandbox, and it can turn none of the others into a success.
"""

from dataclasses import replace

from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.operation.export import Exported, export
from hw_supervisor.operation.failures import as_ending, ending_of
from hw_supervisor.operation.kinds.base import Remains
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.run import check_caps, check_streams
from hw_supervisor.operation.values import Exited, Finished, Held, Output
from hw_supervisor.policy.caps import TREES
from hw_supervisor.policy.endings import Ending, disk_full, over_limit, sandbox_died
from hw_supervisor.sandbox.report import ShellReport


def collect(parts: Parts, exited: Exited) -> Finished:
    held, streams = exited.held, exited.streams
    admitted = held.planned.admitted
    key, limits = admitted.request.dispatch.key, admitted.terms.caps.limits
    if admitted.upload:
        admitted.upload.uncount()  # its copy in the store is about to be counted
    timeout = _with_remark(held, over_limit(Reason.TIMEOUT, limits)) if exited.timed_out else None
    is_channel = admitted.kind.channel_bytes(admitted.terms) is not None
    output = Output(stdout=None if is_channel else streams.stdout, stderr=streams.stderr)
    if not exited.is_gone:
        return Finished(held, exited.stopped_for or timeout or sandbox_died(), output)

    ending = exited.stopped_for or ending_of(lambda: _check_limits(exited), key) or timeout
    try:
        output, failure = _read_outcome(parts, exited, output)
        if failure and linux.disk_is_full(parts.root.path):
            ending = ending or disk_full()
    except Exception as error:
        failure = as_ending(error, key)

    exported, not_kept = _keep_files(held)
    if ending and not_kept and not_kept.reason != ending.reason:
        ending = ending.adding(f"Also, when its files were saved: {not_kept.message}")
    ending = ending or not_kept or failure or ending_of(lambda: admitted.kind.commit(held.claimed.store), key)
    return Finished(
        held, ending, replace(output, exported=exported, closed_run=admitted.kind.closes_run and not ending)
    )


def _check_limits(exited: Exited) -> None:
    box, caps = exited.held.box, exited.held.planned.admitted.terms.caps
    check_streams(exited.streams, caps)
    for tree in TREES:
        box.slot.remove_if_empty(tree)  # so that no helper is started to measure nothing
    check_caps(box, caps, is_running=False)


def _read_outcome(parts: Parts, exited: Exited, output: Output) -> tuple[Output, Ending | None]:
    """The accounts of the kernel, of the proxy and of the sandbox, and the failure that the last two report."""
    held = exited.held
    kind, box, proxy_path = held.planned.admitted.kind, held.box, held.resources.proxy_path
    # Before any helper runs, and while the sandbox's cgroup is still there.
    usage, egress = box.compute.usage(box.sandbox.child.exit), proxy_path.report() if proxy_path else None

    # A report counts only if the launcher vouches that the sandbox ended in time.
    in_time = box.sandbox.child.exit is not None and not exited.timed_out
    report = ShellReport.read(exited.streams.report.spool.read(0) if in_time else b"")
    failure = report.ending(kind.subject(), launches_program=kind.program() is not None)
    if failure and failure.reason in (Reason.EXIT_NONZERO, Reason.SIGNALED):
        failure = _with_remark(held, failure)

    shown = held.snapshot.files if held.snapshot else {}
    remains = Remains(
        report.payload, exited.streams.stdout, shown, box.slot, held.claimed.store, parts.helpers, parts.root.stores
    )
    payload, objection = kind.answer(remains)
    if objection and (failure is None or failure.reason == Reason.EXIT_NONZERO):
        failure = objection
    if proxy_path and egress is None:
        failure = Ending(Reason.PROXY_DIED, "The egress proxy stopped during the operation. Use a new opId.")
    found = replace(
        output, exit_code=report.exit_code, signal=report.signal, payload=payload, usage=usage, egress=egress
    )
    return found, failure


def _keep_files(held: Held) -> tuple[Exported, Ending | None]:
    """Files are kept also after a failure or a timeout."""
    admitted = held.planned.admitted
    if not admitted.terms.writes_store:
        return Exported(), None
    try:
        return export(held.box.slot, held.claimed.store, admitted.terms.caps, before_commit=held.claimed.claim.flush)
    except Exception as error:
        return Exported(), as_ending(error, admitted.request.dispatch.key)


def _with_remark(held: Held, ending: Ending) -> Ending:
    remark = held.box.compute.remark(held.planned.admitted.terms.caps.limits)
    return ending.adding(remark) if remark else ending
