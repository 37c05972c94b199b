"""The closed list of ways for an operation to end other than `ok`."""

from enum import StrEnum
from typing import Literal, Self

Status = Literal["ok", "error", "denied", "timeout", "cancelled"]


class Reason(StrEnum):
    status: Status
    in_version_1: str

    def __new__(cls, name: str, status: Status = "error", in_version_1: str | None = None) -> Self:
        reason = str.__new__(cls, name)
        reason._value_ = name
        reason.status = status
        reason.in_version_1 = in_version_1 or name
        return reason

    # Refused before any user code ran.
    HOST_NOT_READY = "host_not_ready", "denied"
    UNKNOWN_OPERATION = "unknown_operation", "denied"
    HANDLER_MISSING = "handler_missing", "denied"
    INVALID_ARGS = "invalid_args", "denied"
    UNKNOWN_RUNTIME = "unknown_runtime", "denied"
    NETWORK_NOT_ALLOWED = "network_not_allowed", "denied"
    PROXY_ONLY_UNAVAILABLE = "proxy_only_unavailable", "denied"
    LIMIT_ABOVE_CEILING = "limit_above_ceiling", "denied"
    ALLOWLIST_WIDENED = "allowlist_widened", "denied"
    EXECUTABLE_NOT_ALLOWED = "executable_not_allowed", "denied"
    RUN_STORE_LOST = "run_store_lost", "denied"
    SPECIALIST_MISMATCH = "specialist_mismatch", "denied"

    # The program, or the handler, did not succeed.
    EXIT_NONZERO = "exit_nonzero"
    SIGNALED = "signaled"
    EXECUTABLE_NOT_FOUND = "executable_not_found"
    EXEC_FAILED = "exec_failed"
    CWD_NOT_FOUND = "cwd_not_found"
    ARTIFACT_NOT_FOUND = "artifact_not_found"
    ARTIFACT_TOO_LARGE = "artifact_too_large"
    ARTIFACT_FAILED = "artifact_failed"
    BROWSER_STEP_FAILED = "browser_step_failed"

    # The supervisor ended it.
    TIMEOUT = "timeout", "timeout"
    CANCELLED = "cancelled", "cancelled"
    STDIO_FLOOD = "stdio_flood"
    MEMORY_LIMIT = "memory_limit"
    PIDS_LIMIT = "pids_limit"
    WORKSPACE_LIMIT = "workspace_limit"
    WORKSPACE_OUTPUT_LIMIT = "workspace_output_limit"
    WORKSPACE_LOGS_LIMIT = "workspace_logs_limit"
    WORKSPACE_TOO_MANY_FILES = "workspace_too_many_files"
    WORKSPACE_TOO_DEEP = "workspace_too_deep"
    RUN_STORE_FULL = "run_store_full"

    # The sandbox or its host failed.
    LAUNCH_FAILED = "launch_failed"
    SECCOMP_FAILED = "seccomp_failed"
    LANDLOCK_FAILED = "landlock_failed"
    SANDBOX_DIED = "sandbox_died"
    PROXY_DIED = "proxy_died"
    HOST_DISK_FULL = "host_disk_full"
    CLEANUP_FAILED = "cleanup_failed"
    INTERNAL_ERROR = "internal_error"

    # The dispatch was sent before, and is not run again.
    INTERRUPTED = "interrupted"
    RESULT_EXPIRED = "result_expired"

    # Only in version 2. The third value is the reason that a version 1 result gives instead.
    RUN_STORE_DAMAGED = "run_store_damaged", "denied", "run_store_lost"
    INPUT_DAMAGED = "input_damaged", "error", "artifact_failed"
    HOST_OUT_OF_MEMORY = "host_out_of_memory", "error", "sandbox_died"
    ENV_NOT_ALLOWED = "env_not_allowed", "denied", "invalid_args"
    TREE_CHANGED = "tree_changed", "denied", "invalid_args"
    FOLDER_FULL = "folder_full", "error", "run_store_full"
    FOLDER_FILE_TOO_LARGE = "folder_file_too_large", "error", "run_store_full"
    FOLDER_TOO_DEEP = "folder_too_deep", "error", "run_store_full"
    FOLDER_UNREADABLE = "folder_unreadable", "error", "run_store_full"
    ARCHIVE_REFUSED = "archive_refused", "error", "artifact_failed"
    FOLDER_IN_SESSION = "folder_in_session", "denied", "host_not_ready"
    IMAGE_CHANGED = "image_changed", "error", "launch_failed"
    CREDENTIAL_NOT_ALLOWED = "credential_not_allowed", "denied", "invalid_args"
    SESSION_IDLE = "session_idle", "timeout", "timeout"

    # Only in the receipt of a session's call.
    PYTHON_ERROR = "python_error", "error", "exec_failed"
    STATE_LOST = "state_lost", "error", "exec_failed"
    STDIN_CLOSED = "stdin_closed", "error", "exec_failed"
    SESSION_ENDED = "session_ended", "error", "exec_failed"


#: Each reason that version 1 lacks, with the one that a version 1 result gives instead.
NEW_REASONS: dict[str, Reason] = {
    reason.value: Reason(reason.in_version_1) for reason in Reason if reason.in_version_1 != reason
}

#: These depend on the moment or the worker. Where nothing ran, the dispatch is judged afresh if it is sent again.
NOT_KEPT = (
    Reason.HOST_NOT_READY,
    Reason.RUN_STORE_LOST,
    Reason.SPECIALIST_MISMATCH,
    Reason.HOST_DISK_FULL,
    Reason.FOLDER_IN_SESSION,
)

#: These say that the dispatch was taken before, and not how it ended. They list no outputs, although it may have some.
OUTCOME_LOST = (Reason.INTERRUPTED, Reason.RESULT_EXPIRED)
