"""The worker's routes in OpenAPI 3.1. `hw_spec.schemas` adds the models and writes the file."""

from collections.abc import Callable
from typing import Any

import hw_spec
from hw_spec import service
from hw_spec.calls import CallRequest, CallResult
from hw_spec.dispatch import Dispatch, OperationIds
from hw_spec.result import Result
from hw_spec.service import CancelAnswer, Health, LiveOutput, Problem
from hw_spec.wire import WireModel

Json = dict[str, Any]

_ABOUT = (
    "Write integers with no fraction or exponent, and no key twice. Trust a result only once it is verified. "
    "A result has the `schemaVersion` of its dispatch, 1 or 2, and version 1 never gains a field or a reason."
)
_BYTES: Json = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_PROBLEMS = {
    400: "The request is malformed. `errors` names each field at fault.",
    401: "The token is missing or wrong.",
    404: "There is no such schema.",
    408: "The body came too slowly.",
    409: "Another dispatch has these ids. For a download: it has no `ok` result here, or the file has changed. "
    "For a call: its session is not open here, or it is not the next one.",
    413: "The body is larger than the worker's requestMaxBytes.",
    429: "The host is at its capacity.",
    503: "The supervisor is down or draining.",
}
_RETRY_AFTER = {"Retry-After": {"required": True, "schema": {"type": "integer", "minimum": 0}}}
_OF_A_POST = (400, 401, 408, 409, 413, 429, 503)
_RUN = {
    "name": service.RUN_HEADER,
    "in": "header",
    "description": "`orgId/runId`, for load balancers. It must match the dispatch.",
    "schema": {"type": "string"},
}
_DISPATCH = {
    "name": service.DISPATCH_HEADER,
    "in": "header",
    "required": True,
    "description": "An `artifact_upload` or `folder_import` dispatch, as base64 of its JSON.",
    "schema": {"type": "string", "contentEncoding": "base64", "contentMediaType": "application/json"},
}
_EVENTS = (
    "With `Accept: text/event-stream`: `stdout` and `stderr` events, which nothing vouches for, and last a `result` "
    "or a `problem`. A session's dispatch gets an `open` event once it takes calls."
)


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _operation(name: str, summary: str, answer: str, content: Json, problems: tuple[int, ...] = ()) -> Json:
    refusals = {str(status): {"$ref": f"#/components/responses/Problem{status}"} for status in problems}
    responses = {"200": {"description": answer, "content": content}} | refusals
    return {"operationId": name, "summary": summary, "responses": responses}


def _post(name: str, summary: str, body: Json, answer: str, content: Json, *headers: Json) -> Json:
    request = {"parameters": [_RUN, *headers], "requestBody": {"required": True, "content": body}}
    return {"post": _operation(name, summary, answer, content, _OF_A_POST) | request | {"security": [{"token": []}]}}


def document(ref: Callable[[type[WireModel]], Json], schema_files: list[str]) -> Json:
    dispatch, result, anything = _json(ref(Dispatch)), _json(ref(Result)), _json({"type": "object"})
    data = {"anyOf": [ref(LiveOutput), ref(Result), ref(CallResult), ref(Problem)]}
    events = {service.EVENT_STREAM: {"schema": {"description": _EVENTS}, "x-event-data": data}}
    signed = "The signed result, whatever its `status`. Verify it before you use it."
    call, answer = _json(ref(CallRequest)), _json(ref(CallResult))
    answered = "The call's answer with its receipt, whatever its `status`. Verify it before you use it."
    health = _operation("health", "Whether operations are taken", "They are.", _json(ref(Health)))
    health["responses"]["503"] = {"description": "They are not.", "content": _json(ref(Health))}
    socket = _operation("callSocket", "A WebSocket for a session's small calls", "", {}, (400, 401))
    del socket["responses"]["200"]
    socket["responses"]["101"] = {"description": "Each binary message is a call, and gets its answer or a problem."}
    text = {"text/plain": {"schema": {"type": "string"}}}
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string", "enum": schema_files}}
    schema = _operation("schema", "One model's JSON Schema", "The schema.", anything, (404,)) | {"parameters": [name]}
    paths = {
        service.OPS_ROUTE: _post("dispatch", "Run one operation", dispatch, signed, result | events),
        service.CANCEL_ROUTE: _post(
            "cancel", "Stop an operation", _json(ref(OperationIds)), "It is over.", _json(ref(CancelAnswer))
        ),
        service.UPLOAD_ROUTE: _post("upload", "Stream a file into a run", _BYTES, signed, result, _DISPATCH),
        service.DOWNLOAD_ROUTE: _post(
            "download",
            "Stream the content of an `artifact_download` or a `folder_export` that has been dispatched",
            dispatch,
            "The content. Compare its hash with the signed result's.",
            _BYTES,
        ),
        service.CALLS_ROUTE: _post("call", "Make the next call of a session", call, answered, answer | events),
        service.CANCEL_CALL_ROUTE: _post(
            "cancelCall", "Interrupt this call, or keep it from running, unless it is over", call, answered, answer
        ),
        service.CALL_SOCKET_ROUTE: {"get": socket | {"parameters": [_RUN], "security": [{"token": []}]}},
        service.HEALTH_ROUTE: {"get": health},
        service.METRICS_ROUTE: {"get": _operation("metrics", "Prometheus metrics", "The metrics.", text, (503,))},
        service.OPENAPI_ROUTE: {"get": _operation("openapi", "This document", "The document.", anything)},
        service.SCHEMAS_ROUTE + "{name}": {"get": schema},
    }
    problems = {
        f"Problem{status}": {"description": cause, "content": {"application/problem+json": {"schema": ref(Problem)}}}
        | ({"headers": _RETRY_AFTER} if status in (429, 503) else {})
        for status, cause in _PROBLEMS.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Humanwork sandbox worker", "version": hw_spec.__version__, "description": _ABOUT},
        "paths": paths,
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}, "responses": problems},
    }
