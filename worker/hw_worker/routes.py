"""The HTTP routes."""

import asyncio
import base64
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TypeVar

from aiohttp import web

import hw_spec
from hw_spec import service
from hw_spec.calls import CallRequest
from hw_spec.config import Config
from hw_spec.dispatch import REQUEST_MAX_VALUES, Dispatch, FolderImport, OperationIds, OperationKey
from hw_spec.errors import InputError, refuse
from hw_spec.service import DISPATCH_HEADER, EVENT_STREAM, KNOWN_ONLY, RUN_HEADER, Health, Problem, Verb
from hw_spec.wire import check_value_count, load_json
from hw_worker import call_socket
from hw_worker.auth_log import AuthFailureLog
from hw_worker.connections import Connection
from hw_worker.relay import Relay, read_pieces, send_continue
from hw_worker.responses import JSON, Rejection, respond, too_slow, unavailable
from hw_worker.supervisor_socket import Frame, SupervisorPool, SupervisorUnavailable
from hw_worker.tokens import Tokens

Ids = TypeVar("Ids", bound=OperationIds)
Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

#: How long the worker waits for the supervisor's health or metrics.
_STATUS_SECONDS = 5
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


def _document(path: Path) -> Handler:
    """A handler that serves this file. It is read now, because the package may lie where only root can read."""
    content = path.read_bytes()

    async def serve(request: web.BaseRequest) -> web.Response:
        return respond(200, content)

    return serve


class Routes:
    """aiohttp's request handler: checks the token and the request, and passes it to the supervisor."""

    def __init__(self, config: Config, tokens: Tokens) -> None:
        self.tokens = tokens
        self.auth_failures = AuthFailureLog()
        self.draining = False
        #: Each request that holds a token and has not been answered, with how to cancel its operation, if it has one.
        self.in_flight: dict[int, tuple[int, OperationKey] | None] = {}
        self._config = config.worker
        self._operations = SupervisorPool(config.socket)
        # Cancels, health and metrics have a pool of their own, so that they seldom wait for a new connection.
        self._control = SupervisorPool(config.socket)
        schemas = Path(hw_spec.__file__).with_name("schema").glob("*.json")
        documents = {f"{service.SCHEMAS_ROUTE}{path.name}": _document(path) for path in schemas}
        if openapi := documents.pop(f"{service.SCHEMAS_ROUTE}openapi.json", None):
            documents[service.OPENAPI_ROUTE] = openapi
        self._public = {service.HEALTH_ROUTE: self._health, service.METRICS_ROUTE: self._metrics, **documents}
        self._authenticated: dict[str, Handler] = {
            service.OPS_ROUTE: self._dispatch,
            service.CANCEL_ROUTE: self._cancel,
            service.UPLOAD_ROUTE: self._upload,
            service.DOWNLOAD_ROUTE: self._download,
            service.CALLS_ROUTE: self._call,
            service.CANCEL_CALL_ROUTE: self._call,
        }

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.transport and request.transport.get_protocol()
        if not isinstance(connection, Connection):
            raise asyncio.CancelledError  # it has been closed
        connection.begin_request()
        headers = {}
        try:
            return await self._route(request, connection)
        except InputError as error:
            problem = Problem.of_input(error)
        except SupervisorUnavailable as error:
            problem = unavailable(error)
        except Rejection as rejection:
            problem, headers = rejection.problem, rejection.headers
        except web.RequestPayloadError:
            problem = Problem.of(400, "The body is not valid HTTP. Send it with a Content-Length.")
        finally:
            connection.end_request()
            self.in_flight.pop(id(request), None)
        response = respond(problem.status, problem.to_json())
        response.headers.update(headers)
        return response

    def _route(self, request: web.BaseRequest, connection: Connection) -> Awaitable[web.StreamResponse]:
        path, method = request.path, request.method
        if method == "POST" and (handler := self._authenticated.get(path)):
            self._require_token(request)
            if request.headers.get("Content-Encoding", "identity") != "identity":
                raise refuse("Content-Encoding", "is not supported; send the body uncompressed")
            self.in_flight[id(request)] = None
            return handler(request)
        if path == service.CALL_SOCKET_ROUTE:
            if method != "GET":
                raise Rejection(405, "This route is a WebSocket.", Allow="GET")
            self._require_token(request)
            most, counting = self._config.request_max_bytes, functools.partial(self._call_in_flight, request)
            return call_socket.serve(request, connection, self._operations, most, counting)
        if method in ("GET", "HEAD") and (handler := self._public.get(path)):
            return handler(request)
        served = f"This worker serves POST {', '.join(self._authenticated)}; and GET {', '.join(self._public)}."
        if allowed := "POST" if path in self._authenticated else "GET, HEAD" if path in self._public else None:
            raise Rejection(405, served, Allow=allowed)
        raise Rejection(404, served)

    def _has_token(self, request: web.BaseRequest) -> bool:
        if not (is_accepted := self.tokens.accept(request.headers.get("Authorization", ""))):
            self.auth_failures.record(request.remote, request.path)
        return is_accepted

    def _require_token(self, request: web.BaseRequest) -> None:
        if not self._has_token(request):
            raise Rejection(401, "Authorization: send 'Bearer' and this worker's token.")

    @contextlib.contextmanager
    def _call_in_flight(self, request: web.BaseRequest) -> Iterator[bool]:
        """A socket's token is checked again for each call, since it may have been withdrawn."""
        self.in_flight[id(request)] = None
        try:
            yield self._has_token(request)
        finally:
            del self.in_flight[id(request)]

    async def _read_body(self, request: web.BaseRequest) -> bytes:
        most, seconds, content = self._config.request_max_bytes, self._config.request_seconds, request.content
        body = b""
        if (request.content_length or 0) <= most:
            if content.is_eof():
                body = content.read_nowait()
            else:
                send_continue(request)
                try:
                    body = b"".join([chunk async for chunk, _ in read_pieces(content.read, most + 1, seconds)])
                except TimeoutError:
                    raise too_slow(seconds) from None
        if max(len(body), request.content_length or 0) > most:
            raise Rejection(413, f"The body may have at most {most} bytes. Send large files to {service.UPLOAD_ROUTE}.")
        return body

    @staticmethod
    def _parse(request: web.BaseRequest, model: type[Ids], body: bytes) -> Ids:
        """Parses the body as `model`, and refuses it if the run header names another run."""
        check_value_count(body, REQUEST_MAX_VALUES)
        ids = model.from_json(body)
        run = f"{ids.org_id}/{ids.run_id}"
        if request.headers.get(RUN_HEADER, run) != run:
            raise refuse(RUN_HEADER, f"must match the body; send {run!r}, or leave the header out")
        return ids

    def _track(self, request: web.BaseRequest, dispatch: Dispatch, verb: Verb) -> int:
        """Notes how a drain can cancel this operation, and returns the verb to send for it."""
        flag = KNOWN_ONLY * self.draining
        self.in_flight[id(request)] = Verb.CANCEL | flag, dispatch.key
        return verb | flag

    async def _dispatch(self, request: web.BaseRequest) -> web.StreamResponse:
        body = await self._read_body(request)
        dispatch = self._parse(request, Dispatch, body)
        is_live = EVENT_STREAM in request.headers.get("Accept", "")
        with await self._operations.connect() as supervisor:
            supervisor.send_request(self._track(request, dispatch, Verb.FOLLOW if is_live else Verb.DISPATCH), body)
            relay = Relay(request, supervisor, self._config)
            return await (relay.events() if is_live else relay.result())

    async def _call(self, request: web.BaseRequest) -> web.StreamResponse:
        self._parse(request, CallRequest, body := await self._read_body(request))
        verb = Verb.FOLLOW_CALL if EVENT_STREAM in request.headers.get("Accept", "") else Verb.CALL
        if request.path == service.CANCEL_CALL_ROUTE:
            verb = Verb.CANCEL_CALL
        with await self._operations.connect() as supervisor:
            supervisor.send_request(verb, body)
            relay = Relay(request, supervisor, self._config)
            return await (relay.events() if verb == Verb.FOLLOW_CALL else relay.result())

    async def _upload(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            body = base64.b64decode(request.headers[DISPATCH_HEADER], validate=True)
            load_json(body)
        except (KeyError, ValueError):
            raise refuse(
                DISPATCH_HEADER, "must hold the base64 of an artifact_upload or folder_import dispatch"
            ) from None
        dispatch = self._parse(request, Dispatch, body)
        # The supervisor checks the rest, by the model that the manifest gives this operation.
        content = {name: dispatch.args[name] for name in ("sizeBytes", "sha256") if name in dispatch.args}
        size = FolderImport.from_wire(content, "args").size_bytes
        if (request.content_length or 0) != size or (request.content_length is None and request.body_exists):
            raise refuse("Content-Length", f"must be args.sizeBytes, which is {size}")
        with await self._operations.connect() as supervisor:
            supervisor.send_request(self._track(request, dispatch, Verb.UPLOAD), body)
            return await Relay(request, supervisor, self._config).upload(size)

    async def _download(self, request: web.BaseRequest) -> web.StreamResponse:
        self._parse(request, Dispatch, body := await self._read_body(request))
        with await self._operations.connect() as supervisor:
            supervisor.send_request(Verb.DOWNLOAD, body)
            return await Relay(request, supervisor, self._config).download()

    async def _cancel(self, request: web.BaseRequest) -> web.Response:
        self._parse(request, OperationIds, body := await self._read_body(request))
        answer = await self._control.ask(Verb.CANCEL, body, seconds=self._config.idle_seconds)
        return respond(answer.code, answer.body)

    async def begin_drain(self) -> None:
        """From now on no operation starts, those that wait in the supervisor's queue are refused, and sessions end."""
        self.draining = True
        with contextlib.suppress(SupervisorUnavailable):
            await self._control.ask(Verb.DISMISS_QUEUE, seconds=_STATUS_SECONDS)

    async def cancel_in_flight(self, seconds: float) -> None:
        """Cancels the operations that are still running. Their callers are still connected, and get the results."""
        cancels = [
            self._control.ask(
                verb, OperationIds(org_id=key.org, run_id=key.run, op_id=key.op).to_json(), seconds=seconds
            )
            for verb, key in set(filter(None, self.in_flight.values()))
        ]
        await asyncio.gather(*cancels, return_exceptions=True)

    async def _health(self, request: web.BaseRequest) -> web.Response:
        answer = Frame(503, b"")
        with contextlib.suppress(SupervisorUnavailable):
            answer = await self._control.ask(Verb.HEALTH, seconds=_STATUS_SECONDS)
        if answer.code == 200 and not self.draining:
            return respond(200, answer.body)
        try:
            health = Health.from_json(answer.body)
        except InputError:
            health = Health(ready=False, mode=None, cutover="NO_GO", blockers=["supervisor_unavailable"])
        if self.draining and "draining" not in health.blockers:
            changes = {"ready": False, "cutover": "NO_GO", "blockers": [*health.blockers, "draining"]}
            health = health.model_copy(update=changes)
        return respond(503, health.to_json(), JSON)

    async def _metrics(self, request: web.BaseRequest) -> web.Response:
        answer = await self._control.ask(Verb.METRICS, seconds=_STATUS_SECONDS)
        return respond(answer.code, answer.body, _METRICS if answer.code == 200 else None)
