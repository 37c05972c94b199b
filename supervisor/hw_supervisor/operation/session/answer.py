"""Takes one step's answer from the sandbox, and decides how its call ended.

The shell keeps the call's deadline. Our own clock is only a backstop for a shell that says nothing.
"""

import json
import time
from dataclasses import dataclass, field

from hw_spec.calls import ANSWER_MAX_BYTES
from hw_spec.limits import MIB
from hw_spec.reasons import Reason
from hw_supervisor.linux.spool import Spool
from hw_supervisor.operation.advice import with_hints, with_remark
from hw_supervisor.operation.control import Control
from hw_supervisor.operation.kinds.folder import archives
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.session.jobs import BROWSER, PYTHON, Job, Step
from hw_supervisor.operation.values import Held
from hw_supervisor.policy.endings import Ending
from hw_supervisor.sandbox.channel import Channel, ChannelBroken
from hw_supervisor.sandbox.report import ShellReport, StepReport
from hw_supervisor.sandbox.streams import Capture, Keeping

_POLL_SECONDS = 0.1
#: How long the shell may take beyond a call's timeout, or after an interrupt. Ending a job can take 12 seconds of that.
_SILENCE_SECONDS = 20
_DRIVERS = {
    PYTHON: ("interpreter", "variables", Reason.PYTHON_ERROR, "The code raised an exception. See error."),
    BROWSER: ("browser", "page and cookies", Reason.BROWSER_STEP_FAILED, "A step failed. See the steps in payload."),
}


@dataclass(frozen=True)
class Answer:
    """What came out of the sandbox during one call. None of it is parsed here but `report`."""

    stdout: Capture
    stderr: Capture
    from_driver: Capture
    changes: Capture
    report: StepReport = field(default_factory=StepReport)

    @classmethod
    def empty(cls, parts: Parts, held: Held, step: Step, control: Control) -> "Answer":
        def capture(max_bytes: int, with_end: bool = False) -> Capture:
            return Capture(-1, Keeping(Spool(parts.root.stores), max_bytes, with_end, control.notify))

        stdio_max_bytes = held.planned.admitted.terms.caps.limits.stdio_max_bytes
        is_transfer = step.job is not None and step.job.style == "transfer"
        stdout = capture(ANSWER_MAX_BYTES) if is_transfer else capture(stdio_max_bytes, with_end=True)
        return cls(stdout, capture(stdio_max_bytes, with_end=True), capture(ANSWER_MAX_BYTES), capture(MIB))

    @property
    def captures(self) -> dict[bytes, Capture]:
        return {b"O": self.stdout, b"E": self.stderr, b"A": self.from_driver, b"C": self.changes}


def exchange(held: Held, channel: Channel, step: Step, timeout_ms: int, answer: Answer, control: Control) -> StepReport:
    """Fills `answer`. An order to stop the call interrupts it. Raises ChannelBroken."""
    captures, flood_bytes = answer.captures, held.planned.admitted.terms.caps.workspace.stdio_flood_bytes
    control.live = {"stdout": answer.stdout.spool, "stderr": answer.stderr.spool}
    channel.send(_order(held, step, timeout_ms), step.stdin)
    silent_at, is_interrupted = time.monotonic() + timeout_ms / 1000 + _SILENCE_SECONDS, False
    try:
        while (report := channel.receive(captures, _POLL_SECONDS)) is None:
            control.check_callers()
            if any(each.truncated and each.total > flood_bytes for each in captures.values()):
                advice = "print less, or write to a file"
                control.stop(Ending(Reason.STDIO_FLOOD, f"The call printed more than {flood_bytes} bytes: {advice}."))
            if control.stop_order and not is_interrupted:
                channel.interrupt()
                silent_at, is_interrupted = min(silent_at, time.monotonic() + _SILENCE_SECONDS), True
            # Bytes that wait in the pipe are no silence: then it is this process that has been late.
            if time.monotonic() > silent_at:
                return _last_chance(channel, captures)
    finally:
        for capture in captures.values():
            capture.finish()
    return report


def _last_chance(channel: Channel, captures: dict[bytes, Capture]) -> StepReport:
    until = time.monotonic() + _SILENCE_SECONDS / 3
    while time.monotonic() < until:
        if report := channel.receive(captures, _POLL_SECONDS):
            return report
    raise ChannelBroken


def _order(held: Held, step: Step, timeout_ms: int) -> bytes:
    job = step.job
    start = {"request": job.call.to_wire(held.proxy), "style": job.style} if job and step.starts else None
    order = {
        "slot": job and job.slot,
        "start": start,
        "closeStdin": step.close_stdin,
        "signal": step.signal,
        "follow": step.follow,
        "until": step.until,
        "timeoutMs": timeout_ms,
        "atTimeout": step.at_timeout,
    }
    return json.dumps(order, ensure_ascii=False).encode()


def loses_state(step: Step, report: StepReport) -> bool:
    """A driver that was never started had none."""
    return bool(step.job and step.job.style == "driver" and report.ended and not report.ended.reason)


def judge(held: Held, step: Step, timeout_ms: int, answer: Answer, stop_order: Ending | None) -> Ending | None:
    """None for a success. A cancel that came after the call had ended changes nothing."""
    job, report = step.job, answer.report
    for capture in answer.captures.values():
        if capture.failure:
            raise OSError(*capture.failure.args)
    if job is None:
        return None
    if report.timed_out or (stop_order and stop_order.reason == Reason.STDIO_FLOOD):
        late = Ending(Reason.TIMEOUT, f"The call passed its timeoutMs of {timeout_ms}.")
        return with_remark(held, (stop_order or late).adding(_what_is_left(step, job, report)))
    if job.style == "driver" and not (report.ended and report.ended.reason):
        return _of_driver(held, job, answer)
    if report.ended:
        return _of_end(held, job, report.ended, answer)
    if step.until in ("fed", "started") and report.stdin_bytes < len(step.stdin):
        message = f"It took {report.stdin_bytes} of {len(step.stdin)} bytes, and its stdin is closed. See wait()."
        return Ending(Reason.STDIN_CLOSED, message)
    return None


def _what_is_left(step: Step, job: Job, report: StepReport) -> str:
    if job.style == "driver":
        name, state, _, _ = _DRIVERS[job.slot]
        if report.ended:
            return f"The {name} did not heed the interrupt and has ended, so its {state} are gone."
        return f"It was interrupted, and the {name} keeps its {state}."
    return "The program is still running." if step.at_timeout == "leave" else "The program was ended."


def _of_driver(held: Held, job: Job, answer: Answer) -> Ending | None:
    name, state, reason, failed = _DRIVERS[job.slot]
    if answer.report.ended:
        when = "during this call" if answer.report.stdin_bytes else "before this call, which did not run"
        message = f"The {name} ended {when}, so its {state} are gone. The next call starts a new one. See stderr."
        return with_remark(held, Ending(Reason.STATE_LOST, message))
    if answer.from_driver.truncated:
        return Ending(reason, f"The {name}'s answer was longer than {ANSWER_MAX_BYTES} bytes.")
    return None if answer.report.succeeded else Ending(reason, failed)


def _of_end(held: Held, job: Job, ended: ShellReport, answer: Answer) -> Ending | None:
    failure = ended.ending(job.subject, job.call.handler == "exec_argv", job.wording)
    if failure is None or failure.reason not in (Reason.EXIT_NONZERO, Reason.SIGNALED):
        return failure
    if job.style == "transfer":
        return archives.refusal(ended.exit_code, answer.stderr, held.visit.found if held.visit else None) or failure
    return with_hints(held, job.call, (answer.stderr, answer.stdout), failure)
