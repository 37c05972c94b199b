"""The HTTP routes."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from hw_spec.dispatch import REQUEST_MAX_VALUES, Dispatch, OperationIds
from hw_spec.errors import InputError, refuse
from hw_spec.service import CANCEL_ROUTE, HEALTH_ROUTE, OPS_ROUTE, RUN_HEADER, Health, Problem, Verb
from hw_spec.wire import check_value_count
from hw_worker.supervisor_link import SupervisorUnavailable, ask
from hw_worker.tokens import Tokens

_HEALTH_SECONDS = 5
_JSON, _PROBLEM = "application/json", "application/problem+json"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def _respond(status: int, body: bytes, content_type: str | None = None) -> web.Response:
    content_type = content_type or (_JSON if status == 200 else _PROBLEM)
    headers = _HEADERS.get(status, {}) | {"X-Content-Type-Options": "nosniff"}
    return web.Response(status=status, body=body, content_type=content_type, headers=headers)


@web.middleware
async def _as_problems(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except InputError as error:
        problem = Problem.of_input(error)
    except SupervisorUnavailable as error:
        problem = Problem.of(503, f"{error} Try again shortly.")
    except web.HTTPUnauthorized:
        problem = Problem.of(401, "Authorization: send 'Bearer' and this worker's token.")
    except web.HTTPRequestEntityTooLarge:
        limit = request.client_max_size
        problem = Problem.of(413, f"The body may have at most {limit} bytes. Send large data as several files.")
    except web.HTTPException as error:
        routes = f"POST {OPS_ROUTE}, POST {CANCEL_ROUTE} and GET {HEALTH_ROUTE}"
        problem = Problem.of(error.status, f"This worker serves {routes}.")
    return _respond(problem.status, problem.to_json())


@dataclass(frozen=True)
class _Routes:
    socket_path: str
    tokens: Tokens

    async def dispatch(self, request: web.Request) -> web.Response:
        return await self._forward(request, Verb.DISPATCH, Dispatch)

    async def cancel(self, request: web.Request) -> web.Response:
        return await self._forward(request, Verb.CANCEL, OperationIds)

    async def health(self, request: web.Request) -> web.Response:
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                status, body = await ask(self.socket_path, Verb.HEALTH)
        except (SupervisorUnavailable, TimeoutError):
            blockers = ["supervisor_unavailable"]
            status, body = 503, Health(ready=False, mode=None, cutover="NO_GO", blockers=blockers).to_json()
        return _respond(status, body, _JSON)

    async def _forward(self, request: web.Request, verb: Verb, model: type[OperationIds]) -> web.Response:
        if not self.tokens.accept(request.headers.get("Authorization", "")):
            raise web.HTTPUnauthorized
        if (length := request.content_length or 0) > request.client_max_size:
            raise web.HTTPRequestEntityTooLarge(request.client_max_size, length)
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise refuse("Content-Encoding", "is not supported; send the JSON uncompressed")
        body = await request.read()
        check_value_count(body, REQUEST_MAX_VALUES)
        ids = model.from_json(body)
        run = f"{ids.org_id}/{ids.run_id}"
        if request.headers.get(RUN_HEADER, run) != run:
            raise refuse(RUN_HEADER, f"must match the body; send {run!r}, or leave the header out")
        return _respond(*await ask(self.socket_path, verb, body))


def application(socket_path: str, tokens: Tokens, request_max_bytes: int) -> web.Application:
    routes = _Routes(socket_path, tokens)
    app = web.Application(middlewares=[_as_problems], client_max_size=request_max_bytes)
    app.router.add_post(OPS_ROUTE, routes.dispatch)
    app.router.add_post(CANCEL_ROUTE, routes.cancel)
    app.router.add_get(HEALTH_ROUTE, routes.health)
    return app
