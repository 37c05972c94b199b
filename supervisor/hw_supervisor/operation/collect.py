"""Step 5: read what the sandbox left, keep its files, and decide how the operation ended.

Where several things went wrong, the first of these is the reason:

1. the supervisor stopped it: a cancel, a flood, a cap that a poll saw passed
2. a cap is found passed now, or the lasting folder cannot be hashed, even if the program exited 0
3. its time ran out, or a file that its program was shown has been damaged since `hold` checked it
4. it failed while the host's disk was full, or its files could not be kept
5. the egress proxy died, or the counter of refused calls
6. what the shell reported, or what the operation's kind objects to in its answer

Only the last comes from inside the sandbox, and it can turn none of the others into a success. The program cannot write
the shell's report: the shell is pid 1, cannot be traced, and does not hand that socket on. Success needs a report that
says so. One that is missing or malformed is `sandbox_died`.
"""

from dataclasses import replace

from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.operation.advice import with_denials, with_hints, with_remark
from hw_supervisor.operation.caps import check_caps, check_streams
from hw_supervisor.operation.export import Exported, export
from hw_supervisor.operation.failures import as_ending, ending_of
from hw_supervisor.operation.kinds.base import Remains
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.values import Exited, Finished, Held, Output
from hw_supervisor.policy.caps import TREES
from hw_supervisor.policy.endings import Ending, disk_full, over_limit, sandbox_died
from hw_supervisor.sandbox.report import ShellReport


def collect(parts: Parts, exited: Exited) -> Finished:
    held, admitted = exited.held, exited.held.planned.admitted
    key, kind, proxy_path = admitted.request.dispatch.key, admitted.kind, held.resources.proxy_path
    if admitted.upload:
        admitted.upload.uncount()  # its copy in the store is about to be counted
    timeout = with_remark(held, over_limit(Reason.TIMEOUT, admitted.terms.caps.limits)) if exited.timed_out else None
    egress, credentials = proxy_path.report() if proxy_path else (None, None)
    denials = held.box.sandbox.denials()
    output = Output(
        stdout=None if kind.channel_bytes(admitted.terms) else exited.streams.stdout,
        stderr=exited.streams.stderr,
        usage=held.box.compute.usage(held.box.sandbox.child.exit),
        egress=egress,
        credentials=credentials,
        session=exited.session,
        denials=denials.counts,
    )
    if not exited.is_gone:
        return Finished(held, exited.stopped_for or timeout or sandbox_died(), output)

    ending = exited.stopped_for or ending_of(lambda: _check_limits(exited), key)  # 1 and 2
    output, ending = _leave_folder(held, output, ending)  # 2
    ending = ending or timeout or ending_of(lambda: _check_input(held), key)  # 3
    try:
        output, failure = _read_answer(parts, exited, output)  # 6
    except Exception as error:
        failure = as_ending(error, key)
    if not denials.is_complete:  # 5
        failure = sandbox_died()
    if proxy_path and output.egress is None:  # 5
        failure = Ending(Reason.PROXY_DIED, "The egress proxy stopped during the operation. Use a new opId.")
    if failure and not ending and linux.disk_is_full(parts.root.path):  # 4
        ending = disk_full()
    exported, not_kept = _keep_files(held)  # 4
    if ending and not_kept and not_kept.reason != ending.reason:
        ending = ending.adding(f"Also, when its files were saved: {not_kept.message}")

    ending = ending or not_kept or failure
    if ending is None:  # only now may a kind have its last effect, such as closing the run
        ending = ending_of(lambda: kind.commit(held.claimed.store), key)
    if ending is None and held.parcel:
        parts.stores.outbox.keep(key, held.parcel)
    ending = ending and with_denials(denials.counts, ending)
    return Finished(held, ending, replace(output, exported=exported, closed_run=kind.closes_run and not ending))


def _check_limits(exited: Exited) -> None:
    box, caps = exited.held.box, exited.held.planned.admitted.terms.caps
    check_streams(exited.streams, caps)
    for tree in TREES:
        box.slot.remove_if_empty(tree)  # so that no helper is started to measure nothing
    check_caps(box, caps, is_running=False)


def _leave_folder(held: Held, output: Output, ending: Ending | None) -> tuple[Output, Ending | None]:
    """The scan says more exactly than a poll did what is wrong with the folder."""
    if held.visit is None:
        return output, ending
    try:
        tree, fault = held.visit.end()
    except Exception as error:
        tree, fault = None, as_ending(error, held.planned.admitted.request.dispatch.key)
    if fault and ending and ending.reason not in (Reason.FOLDER_FULL, fault.reason):
        return replace(output, tree=tree), ending.adding(f"Also: {fault.message}")
    return replace(output, tree=tree), fault or ending


def _check_input(held: Held) -> None:
    """A kind that launches no program checks what it returns in its `answer`."""
    if held.snapshot and held.planned.admitted.kind.runs_programs():
        held.claimed.store.require_still_intact(held.snapshot, held.box.slot.input)


def _read_answer(parts: Parts, exited: Exited, output: Output) -> tuple[Output, Ending | None]:
    """Adds the exit status and the payload to `output`, and returns the failure that they show."""
    held = exited.held
    kind, box = held.planned.admitted.kind, held.box
    # A report counts only if the launcher vouches that the sandbox ended in time.
    in_time = box.sandbox.child.exit is not None and not exited.timed_out
    report = ShellReport.read(exited.streams.report.spool.read(0) if in_time else b"")
    failure = report.ending(kind.subject(), kind.runs_programs(), kind.wording)
    if failure and failure.reason in (Reason.EXIT_NONZERO, Reason.SIGNALED):
        failure = with_hints(held, held.call, (output.stderr, output.stdout), failure)

    shown = held.snapshot.files if held.snapshot else {}
    remains = Remains(
        facts=report.payload,
        exit_code=report.exit_code,
        stdout=exited.streams.stdout,
        stderr=exited.streams.stderr,
        shown=shown,
        slot=box.slot,
        store=held.claimed.store,
        visit=held.visit,
        parcel=held.parcel,
        helpers=parts.helpers,
        spools=parts.root.stores,
    )
    payload, objection = kind.answer(remains)
    if objection and (failure is None or failure.reason == Reason.EXIT_NONZERO):
        failure = objection
    return replace(output, exit_code=report.exit_code, signal=report.signal, payload=payload), failure


def _keep_files(held: Held) -> tuple[Exported, Ending | None]:
    """Files are kept also after a failure or a timeout. Beside a lasting folder, nothing else is."""
    admitted = held.planned.admitted
    if not admitted.terms.writes_store:
        return Exported(), None
    try:
        if held.visit:
            left = [(f"/workspace/{tree}", "not_lasting") for tree in TREES if not held.box.slot.remove_if_empty(tree)]
            return Exported(skipped=tuple(left), skipped_count=len(left)), None
        return export(held.box.slot, held.claimed.store, admitted.terms.caps, before_commit=held.claimed.claim.flush)
    except Exception as error:
        return Exported(), as_ending(error, admitted.request.dispatch.key)
