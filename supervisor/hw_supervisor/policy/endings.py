"""How an operation ends when it is not `ok`."""

from hw_spec.limits import Limits
from hw_spec.reasons import Reason


class Ending(Exception):
    """A reason, and a message that tells the caller what to do differently."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message

    def adding(self, sentence: str) -> "Ending":
        return Ending(self.reason, f"{self.message} {sentence}")


_LIMITS = {
    Reason.TIMEOUT: ("timeoutMs", "do less in one operation"),
    Reason.MEMORY_LIMIT: ("memoryMaxBytes", "use less memory (files in /tmp count too)"),
    Reason.PIDS_LIMIT: ("pidsMax", "start fewer processes and threads"),
    Reason.WORKSPACE_LIMIT: ("workspaceMaxBytes", "keep less in output, logs and the temporary folders"),
    Reason.WORKSPACE_OUTPUT_LIMIT: (
        "workspaceOutputMaxBytes",
        "leave less in /workspace/output (a sparse file counts at its full length)",
    ),
    Reason.WORKSPACE_LOGS_LIMIT: ("workspaceLogsMaxBytes", "leave less in /workspace/logs"),
}


def over_limit(reason: Reason, limits: Limits) -> Ending:
    name, advice = _LIMITS[reason]
    value = limits.to_wire()[name]
    return Ending(reason, f"The operation passed its {name} of {value}: {advice}, or raise limits.{name}.")


def disk_full() -> Ending:
    return Ending(
        Reason.HOST_DISK_FULL,
        "The disk that holds the sandbox root is full. Close runs that are done, or try another worker.",
    )


def stores_full() -> Ending:
    return Ending(
        Reason.HOST_DISK_FULL,
        "This worker's runs, or this org's, keep all that it allows. Close runs that are done, or use another worker.",
    )


def store_lost(cause: str) -> Ending:
    return Ending(
        Reason.RUN_STORE_LOST,
        f"storeId: this run's files are not here: {cause}. Start a new run, and write its inputs again.",
    )


def sandbox_died() -> Ending:
    return Ending(Reason.SANDBOX_DIED, "The sandbox gave no report: something outside killed it. Use a new opId.")


def cancelled(cause: str) -> Ending:
    message = f"The supervisor cancelled the operation because {cause}. If it is still wanted, use a new opId."
    return Ending(Reason.CANCELLED, message)


class Refusal(Exception):
    """A request that gets an HTTP problem and no result. Nothing has run, so it can be sent again."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


def draining() -> Refusal:
    return Refusal(503, "This worker is shutting down, and nothing ran. Send the dispatch again shortly.")
