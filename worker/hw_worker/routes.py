"""The HTTP routes."""

import asyncio
import base64
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from aiohttp import web

import hw_spec
from hw_spec import service
from hw_spec.config import Config
from hw_spec.dispatch import REQUEST_MAX_VALUES, ArtifactUpload, Dispatch, OperationIds, OperationKey
from hw_spec.errors import InputError, refuse
from hw_spec.service import DISPATCH_HEADER, EVENT_STREAM, KNOWN_ONLY, RUN_HEADER, Health, Problem, Verb
from hw_spec.wire import check_value_count, load_json
from hw_worker import answers
from hw_worker.answers import JSON, Rejection, whole
from hw_worker.connections import Connection
from hw_worker.supervisor_link import Link, SupervisorUnavailable
from hw_worker.tokens import Tokens

Ids = TypeVar("Ids", bound=OperationIds)
Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_HEALTH_SECONDS = 5
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


def _document(path: Path) -> Handler:
    """Read at once: the package may lie where only root can read."""
    content = path.read_bytes()

    async def serve(request: web.BaseRequest) -> web.Response:
        return whole(200, content)

    return serve


class Routes:
    def __init__(self, config: Config, tokens: Tokens) -> None:
        self.tokens = tokens
        self.draining = False
        #: Each request that holds a token and has not been answered, with how to cancel its operation, if it has one.
        self.in_flight: dict[int, tuple[int, OperationKey] | None] = {}
        self._config = config.worker
        self._link = Link(config.socket)
        # Lines of their own, so that these seldom wait for a new one to be let in.
        self._control = Link(config.socket)
        schemas = Path(hw_spec.__file__).with_name("schema").glob("*.json")
        documents = {f"{service.SCHEMAS_ROUTE}{path.name}": _document(path) for path in schemas}
        if openapi := documents.pop(f"{service.SCHEMAS_ROUTE}openapi.json", None):
            documents[service.OPENAPI_ROUTE] = openapi
        self._open = {service.HEALTH_ROUTE: self._health, service.METRICS_ROUTE: self._metrics, **documents}
        self._guarded: dict[str, Handler] = {
            service.OPS_ROUTE: self._dispatch,
            service.CANCEL_ROUTE: self._cancel,
            service.UPLOAD_ROUTE: self._upload,
            service.DOWNLOAD_ROUTE: self._download,
        }

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.transport and request.transport.get_protocol()
        if not isinstance(connection, Connection):
            raise asyncio.CancelledError  # it has been closed
        connection.begin()
        headers = {}
        try:
            return await self._route(request)
        except InputError as error:
            problem = Problem.of_input(error)
        except SupervisorUnavailable as error:
            problem = answers.unavailable(error)
        except Rejection as rejection:
            problem, headers = rejection.problem, rejection.headers
        except web.RequestPayloadError:
            problem = Problem.of(400, "The body is not valid HTTP. Send it with a Content-Length.")
        finally:
            connection.end()
            self.in_flight.pop(id(request), None)
        response = whole(problem.status, problem.to_json())
        response.headers.update(headers)
        return response

    def _route(self, request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        path, method = request.path, request.method
        if method == "POST" and (handler := self._guarded.get(path)):
            if not self.tokens.accept(request.headers.get("Authorization", "")):
                raise Rejection(401, "Authorization: send 'Bearer' and this worker's token.")
            if request.headers.get("Content-Encoding", "identity") != "identity":
                raise refuse("Content-Encoding", "is not supported; send the body uncompressed")
            self.in_flight[id(request)] = None
            return handler(request)
        if method in ("GET", "HEAD") and (handler := self._open.get(path)):
            return handler(request)
        served = f"This worker serves POST {', '.join(self._guarded)}; and GET {', '.join(self._open)}."
        if allowed := "POST" if path in self._guarded else "GET, HEAD" if path in self._open else None:
            raise Rejection(405, served, Allow=allowed)
        raise Rejection(404, served)

    async def _body(self, request: web.BaseRequest) -> bytes:
        most, seconds, content = self._config.request_max_bytes, self._config.request_seconds, request.content
        body = b""
        if (request.content_length or 0) <= most:
            if content.is_eof():
                body = content.read_nowait()
            else:
                answers.invite_body(request)
                try:
                    body = b"".join([chunk async for chunk, _ in answers.paced(content.read, most + 1, seconds)])
                except TimeoutError:
                    raise answers.too_slow(seconds) from None
        if max(len(body), request.content_length or 0) > most:
            raise Rejection(413, f"The body may have at most {most} bytes. Send large files to {service.UPLOAD_ROUTE}.")
        return body

    @staticmethod
    def _check(request: web.BaseRequest, model: type[Ids], body: bytes) -> Ids:
        check_value_count(body, REQUEST_MAX_VALUES)
        ids = model.from_json(body)
        run = f"{ids.org_id}/{ids.run_id}"
        if request.headers.get(RUN_HEADER, run) != run:
            raise refuse(RUN_HEADER, f"must match the body; send {run!r}, or leave the header out")
        return ids

    def _starting(self, request: web.BaseRequest, dispatch: Dispatch, verb: Verb) -> int:
        flag = KNOWN_ONLY * self.draining
        self.in_flight[id(request)] = Verb.CANCEL | flag, dispatch.key
        return verb | flag

    async def _dispatch(self, request: web.BaseRequest) -> web.StreamResponse:
        body = await self._body(request)
        dispatch = self._check(request, Dispatch, body)
        is_live = EVENT_STREAM in request.headers.get("Accept", "")
        with await self._link.line() as line:
            line.ask(self._starting(request, dispatch, Verb.FOLLOW if is_live else Verb.DISPATCH), body)
            if is_live:
                return await answers.events(request, line, self._config.idle_seconds)
            return whole(*await line.receive())

    async def _upload(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            body = base64.b64decode(request.headers[DISPATCH_HEADER], validate=True)
            load_json(body)
        except (KeyError, ValueError):
            raise refuse(DISPATCH_HEADER, "must hold the base64 of an artifact_upload dispatch") from None
        dispatch = self._check(request, Dispatch, body)
        size = ArtifactUpload.from_wire(dispatch.args, "args").size_bytes
        if (request.content_length or 0) != size or (request.content_length is None and request.body_exists):
            raise refuse("Content-Length", f"must be args.sizeBytes, which is {size}")
        with await self._link.line() as line:
            line.ask(self._starting(request, dispatch, Verb.UPLOAD), body)
            return await answers.upload(request, line, size, self._config.request_seconds)

    async def _download(self, request: web.BaseRequest) -> web.StreamResponse:
        self._check(request, Dispatch, body := await self._body(request))
        with await self._link.line() as line:
            line.ask(Verb.DOWNLOAD, body)
            return await answers.download(request, line, self._config.request_seconds)

    async def _cancel(self, request: web.BaseRequest) -> web.Response:
        self._check(request, OperationIds, body := await self._body(request))
        return whole(*await self._control.ask(Verb.CANCEL, body))

    async def begin_drain(self) -> None:
        self.draining = True
        with contextlib.suppress(SupervisorUnavailable, TimeoutError):
            async with asyncio.timeout(_HEALTH_SECONDS):
                await self._control.ask(Verb.DISMISS_QUEUE)

    async def cancel_the_rest(self) -> None:
        """Their callers are still connected, and get the results."""
        cancels = [
            self._control.ask(verb, OperationIds(org_id=key.org, run_id=key.run, op_id=key.op).to_json())
            for verb, key in set(filter(None, self.in_flight.values()))
        ]
        await asyncio.gather(*cancels, return_exceptions=True)

    async def _health(self, request: web.BaseRequest) -> web.Response:
        status, body = 503, b""
        with contextlib.suppress(SupervisorUnavailable, TimeoutError):
            async with asyncio.timeout(_HEALTH_SECONDS):
                status, body = await self._control.ask(Verb.HEALTH)
        if status == 200 and not self.draining:
            return whole(status, body)
        try:
            health = Health.from_json(body)
        except InputError:
            health = Health(ready=False, mode=None, cutover="NO_GO", blockers=["supervisor_unavailable"])
        if self.draining and "draining" not in health.blockers:
            changes = {"ready": False, "cutover": "NO_GO", "blockers": [*health.blockers, "draining"]}
            health = health.model_copy(update=changes)
        return whole(503, health.to_json(), JSON)

    async def _metrics(self, request: web.BaseRequest) -> web.Response:
        status, body = await self._control.ask(Verb.METRICS)
        return whole(status, body, _METRICS if status == 200 else None)
