"""What the client raises, beside InputError for a refused dispatch and EvidenceRejected for a refused result."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hw_spec.calls import CallResult
    from hw_spec.dispatch import Dispatch
    from hw_spec.result import Result
    from hw_spec.service import Problem


class WorkerError(Exception):
    """The worker could not be reached, or gave no result. `problem` is its answer, if it gave one."""

    #: What was sent. While its run's store lives, sending it again is safe, and gets the result if there was one.
    dispatch: "Dispatch | None" = None
    #: False if every request that went out was refused with a 4xx, which is only the worker's word.
    may_have_run = True

    def __init__(self, message: str, problem: "Problem | None" = None) -> None:
        super().__init__(message)
        self.problem = problem


class IdsTaken(WorkerError):
    """The worker says that another dispatch has these ids, and so that this one did not run."""


class FileUnconfirmed(WorkerError):
    """A file has changed, perhaps by an operation of this run whose result is missing. Its content is withheld."""


class TreeUnconfirmed(WorkerError):
    """An operation on a lasting folder has no result, so nobody knows what the folder holds. Nothing more is sent."""

    may_have_run = False


class OperationFailed(Exception):
    """An operation whose answer was needed did not end `ok`."""

    def __init__(self, result: "Result") -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"{self.result.reason}: {self.result.message}"


class SessionEnded(OperationFailed):
    """The session is over, so the call has no answer. `result` is the session's, and says why."""

    def __str__(self) -> str:
        return f"the session has ended ({super().__str__() if self.result.reason else 'it was closed'})"


class CallFailed(OperationFailed):
    """A call whose answer was needed did not end `ok`. It is caught wherever a failed file operation is."""

    result: "CallResult"  # type: ignore[assignment]

    def __init__(self, result: "CallResult") -> None:
        super().__init__(result)  # type: ignore[arg-type]


class MayHaveRunTwice(RuntimeWarning):
    """A run's first dispatch was sent again, and another worker of the fleet may have run it too. `result` is true."""

    def __init__(self, result: "Result") -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        name = f"{self.result.org_id}/{self.result.run_id}/{self.result.op_id}"
        return (
            f"{name} may have run twice: it was sent again after an attempt with no result, and no storeId tied it to "
            "one worker. To rule that out, begin each run with a file operation, such as run.list()."
        )


class LedgerError(Exception):
    """The ledger could not be opened, read or written."""

    #: The verified result, if the operation ran and only its outcome could not be recorded.
    result: "Result | None" = None
    #: The same for a session's call. It is recorded before the next call is made.
    call: "CallResult | None" = None
