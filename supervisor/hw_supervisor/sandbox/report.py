"""The capability-shell's report. It comes from inside the sandbox, so it can set no evidence."""

import contextlib
import signal
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from hw_spec.dispatch import ARTIFACT_READ_MAX_BYTES
from hw_spec.egress import Count
from hw_spec.errors import InputError
from hw_spec.reasons import Reason
from hw_spec.text import quoted
from hw_spec.wire import WireModel
from hw_supervisor.policy.endings import Ending, disk_full, sandbox_died

REPORT_MAX_BYTES = 1024

_ADVICE = {
    "executable_not_allowed": "{subject} leads to a file that is not on the executable allowlist.",
    "executable_not_found": "{subject} is allowed, but this host does not have it. Ask the operator to install it.",
    "exec_failed": "{subject} could not be executed ({errno}). A script needs its interpreter among the helpers.",
    "cwd_not_found": "args.cwd is not a folder ({errno}). Each operation's output folder starts empty.",
    "landlock_failed": "Landlock could not be applied ({errno}), so {subject} was not started.",
    "artifact_not_found": "This run has no file {subject}. Use a path from an earlier result's outputs.",
    "artifact_too_large": f"{{subject}} is too large for one answer. Read up to {ARTIFACT_READ_MAX_BYTES} bytes "
    "at a time, with args.offset and args.length, or use artifact_download.",
    "artifact_failed": "{subject} could not be read or written ({errno}).",
}


class FileFacts(WireModel):
    """What a handler that launches no program has found."""

    size_bytes: Count | None = None
    eof: bool | None = None
    count: Count | None = None


class ShellReport(WireModel):
    exit_code: Annotated[int, Field(ge=0, le=255)] | None = None
    signal: Annotated[int, Field(ge=1, le=64)] | None = None
    reason: Literal[tuple(_ADVICE)] | None = None  # type: ignore[valid-type]
    errno: Annotated[str, Field(pattern=r"^[A-Z0-9]{1,20}$")] | None = None
    payload: FileFacts | None = None

    @classmethod
    def read(cls, data: bytes) -> "ShellReport":
        """A report that is missing or malformed says nothing."""
        with contextlib.suppress(InputError):
            return cls.from_json(data)
        return cls()

    def ending(self, subject: str, launches_program: bool, wording: Mapping[str, str]) -> Ending | None:
        """None for a success. `subject` is the program or the file that a message should name.

        `wording` replaces the usual advice, for a reason or for a reason and an errno, as in "artifact_failed XDEV".
        """
        if (self.reason, self.errno) == ("artifact_failed", "NOSPC"):  # a quota would have shown as a cap passed
            return disk_full()
        if self.reason:
            advice = wording.get(f"{self.reason} {self.errno}") or wording.get(self.reason) or _ADVICE[self.reason]
            return Ending(Reason(self.reason), advice.format(subject=quoted(subject), errno=f"E{self.errno}"))
        if self.signal:
            killed = Ending(Reason.SIGNALED, f"The program was killed by {_signal_name(self.signal)}. See stderr.")
            return killed.adding("A host that is out of memory does that too.") if self.signal == 9 else killed
        if self.exit_code:
            return Ending(Reason.EXIT_NONZERO, f"The program exited with status {self.exit_code}. See stderr.")
        succeeded = self.exit_code == 0 if launches_program else self.payload is not None
        return None if succeeded else sandbox_died()


class StepReport(WireModel):
    """The end of the shell's answer to one step of a session. native/protocol.zig explains the fields."""

    ended: ShellReport | None = None
    succeeded: bool | None = None
    timed_out: bool = False
    stdin_bytes: Count = 0
    stdout_dropped: bool = False
    stderr_dropped: bool = False


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
