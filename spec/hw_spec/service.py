"""The service's answers other than a result, and the frames that carry them from the supervisor."""

import struct
from enum import IntEnum
from http import HTTPStatus
from typing import Literal, Self

from pydantic import Field

from hw_spec.errors import InputError
from hw_spec.result import Mode
from hw_spec.wire import WireModel

OPS_ROUTE = "/v1/sandbox/ops"
CANCEL_ROUTE = "/v1/sandbox/ops/cancel"
UPLOAD_ROUTE = "/v1/sandbox/ops/upload"
DOWNLOAD_ROUTE = "/v1/sandbox/ops/download"
CALLS_ROUTE = "/v1/sandbox/calls"
CANCEL_CALL_ROUTE = "/v1/sandbox/calls/cancel"
#: A WebSocket that carries small calls and their answers, which spares each an HTTP request.
CALL_SOCKET_ROUTE = "/v1/sandbox/calls/socket"
CALL_SOCKET_MAX_BYTES = 256 * 1024
HEALTH_ROUTE = "/health"
METRICS_ROUTE = "/metrics"
OPENAPI_ROUTE = "/openapi.json"
#: Followed by the name of a file in the package's `schema` folder.
SCHEMAS_ROUTE = "/schemas/"
RUN_HEADER = "X-Humanwork-Run"
#: Carries an upload's dispatch, as base64.
DISPATCH_HEADER = "X-Humanwork-Dispatch"
#: On a result that says nothing of where its run lives, so that a load balancer does not tie the run to this worker.
UNPLACED_HEADER = "X-Humanwork-Unplaced"
#: Accept this from the operations route to get `stdout` and `stderr` events, and then a `result` or a `problem`.
EVENT_STREAM = "text/event-stream"


class Health(WireModel):
    """`cutover` is GO only with every production primitive and the ADR-022 cosign."""

    ready: bool
    mode: Mode | None
    cutover: Literal["GO", "NO_GO"]
    blockers: list[str]
    cleanups_pending: int = 0
    #: The public key of the receipts. The worker could lie about it: pin the one that `hw-supervisor key` prints.
    receipt_key: str | None = None


class CancelAnswer(WireModel):
    """`cancelled` is false when no such operation was running."""

    cancelled: bool
    #: Its dispatch has not arrived. If it does, it is answered `cancelled` and does not run.
    barred: bool = False


class LiveOutput(WireModel):
    """The data of a `stdout` or `stderr` event. Nothing vouches for it until the result does."""

    base64: str


class FieldProblem(WireModel):
    field: str
    message: str


class Problem(WireModel):
    """An RFC 9457 problem."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldProblem]

    @classmethod
    def of(cls, status: int, detail: str) -> Self:
        return cls(title=HTTPStatus(status).phrase, status=status, detail=detail, errors=[])

    @classmethod
    def of_input(cls, error: InputError, status: int = 400) -> Self:
        errors = [FieldProblem(field=fault.field, message=fault.message) for fault in error.faults]
        return cls(title=HTTPStatus(status).phrase, status=status, detail=str(error), errors=errors)


class Verb(IntEnum):
    """What the worker asks of the supervisor."""

    DISPATCH = 1
    CANCEL = 2
    HEALTH = 3
    #: A dispatch whose output is wanted as it comes.
    FOLLOW = 4
    UPLOAD = 5
    DOWNLOAD = 6
    METRICS = 7
    STATUS = 8
    #: From a worker that begins to drain: refuse every dispatch that waits for a place, and end each idle session.
    DISMISS_QUEUE = 9
    #: A session's call, the same with its output as it comes, and the same to be cancelled if it is not yet over.
    CALL = 10
    FOLLOW_CALL = 11
    CANCEL_CALL = 12


#: Added to a verb by a worker that drains: answer or cancel a dispatch that is known, and start or bar none.
KNOWN_ONLY = 0x100


class Interim(IntEnum):
    """What the supervisor may say in place of an HTTP status."""

    #: Send the upload's bytes.
    CONTINUE = 100
    STDOUT = 101
    STDERR = 102
    #: Its body is a decimal count, and so many bytes follow it. They end the answer.
    CONTENT = 103
    #: Its body is a `ResultHead`, and the result's JSON follows it as raw bytes. They end the answer.
    #: The JSON must hold no raw line break, because it may become the data of one server-sent event.
    RESULT = 104
    #: The session that this dispatch opens now takes calls.
    OPEN = 105


def ends_answer(code: int) -> bool:
    """Whether a frame with this code is the last of its answer. Raw bytes may still follow it."""
    return code >= 200 or code in (Interim.CONTENT, Interim.RESULT)


class ResultHead(WireModel):
    """All that the worker needs to know of a result, so that it can pass the bytes on without reading them."""

    size_bytes: int = Field(ge=1)
    #: False for a result that says nothing of where its run lives. The worker then sets `UNPLACED_HEADER`.
    placed: bool


#: Heads each message on the supervisor's socket: a verb (or, in the answer, an HTTP status) and the length of
#: the body that follows. A connection carries one request at a time, and closing it is a hang-up.
FRAME = struct.Struct("!HI")
