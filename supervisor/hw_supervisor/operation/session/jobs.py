"""The children of a session's shell. The supervisor chooses each one's slot, and remembers what it started there."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from hw_spec.calls import PROCESSES_MAX
from hw_spec.reasons import Reason
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.shell_call import ShellCall

#: A new job in one of these slots takes the place of the last.
PYTHON, BROWSER, EXEC, TRANSFER = range(4)
_STARTED = range(TRANSFER + 1, TRANSFER + 1 + PROCESSES_MAX)


@dataclass(frozen=True)
class Job:
    slot: int
    style: Literal["program", "driver", "transfer"]
    call: ShellCall
    #: The program or the file that a failure's message names, and the advice for it: see `ShellReport.ending`.
    subject: str
    wording: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    """native/protocol.zig explains the fields."""

    job: Job | None = None
    starts: bool = False
    stdin: bytes = b""
    close_stdin: bool = False
    signal: int | None = None
    follow: bool = False
    until: Literal["now", "started", "fed", "ended", "answered"] = "now"
    at_timeout: Literal["leave", "kill", "interrupt"] = "leave"


class Jobs:
    def __init__(self) -> None:
        #: By the number of the call that started it, oldest first.
        self._jobs: dict[int, Job] = {}
        self._ended_slots: set[int] = set()

    def note(self, call_number: int, step: Step, has_ended: bool) -> None:
        if job := step.job:
            if step.starts:
                self._jobs = {n: old for n, old in self._jobs.items() if old.slot != job.slot} | {call_number: job}
                self._ended_slots.discard(job.slot)
            if has_ended:
                self._ended_slots.add(job.slot)

    def is_running(self, job: Job | None) -> bool:
        """As far as any call has seen."""
        return job is not None and job.slot not in self._ended_slots

    def is_process_running(self, call_number: int) -> bool:
        return self.is_running(self._jobs.get(call_number))

    def driver(self, slot: int) -> Job | None:
        return next((job for job in self._jobs.values() if job.slot == slot and self.is_running(job)), None)

    def started_by(self, call_number: int) -> Job:
        job = self._jobs.get(call_number)
        if job is None or job.slot < TRANSFER:
            cause = "that call started none, or its program has ended and a later one has taken its place"
            raise Ending(Reason.INVALID_ARGS, f"args.process: there is no process {call_number}; {cause}.")
        return job

    def free_slot(self) -> int:
        """One that was never used, or else that of the oldest program whose end has been seen."""
        used = [job.slot for job in self._jobs.values() if job.slot in _STARTED]
        free = [slot for slot in _STARTED if slot not in used] or [slot for slot in used if slot in self._ended_slots]
        if not free:
            advice = "End one with signal(), if it still runs, and then wait() for it."
            message = f"A session may have {PROCESSES_MAX} started programs that nobody has waited for. {advice}"
            raise Ending(Reason.LIMIT_ABOVE_CEILING, message)
        return free[0]
