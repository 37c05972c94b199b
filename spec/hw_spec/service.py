"""The service's answers other than a result, and the frames that carry them from the supervisor."""

import struct
from enum import IntEnum
from http import HTTPStatus
from typing import Literal, Self

from hw_spec.errors import InputError
from hw_spec.result import Mode
from hw_spec.wire import WireModel

OPS_ROUTE = "/v1/sandbox/ops"
CANCEL_ROUTE = "/v1/sandbox/ops/cancel"
HEALTH_ROUTE = "/health"
RUN_HEADER = "X-Humanwork-Run"


class Health(WireModel):
    """`cutover` is GO only with every production primitive and the ADR-022 cosign."""

    ready: bool
    mode: Mode | None
    cutover: Literal["GO", "NO_GO"]
    blockers: list[str]
    cleanups_pending: int = 0


class CancelAnswer(WireModel):
    """`cancelled` is false when no such operation was running."""

    cancelled: bool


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


#: Heads each message on the supervisor's socket: a verb (or, in the answer, an HTTP status) and the
#: length of the JSON that follows. A connection carries one request, and closing it is a hang-up.
FRAME = struct.Struct("!HI")
