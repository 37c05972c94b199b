"""Builds the HTTP responses that are small enough to hold whole: problems, and short answers."""

from aiohttp import web

from hw_spec.service import Problem
from hw_worker.supervisor_socket import SupervisorUnavailable

JSON = "application/json"
NOSNIFF = {"X-Content-Type-Options": "nosniff"}
_PROBLEM = "application/problem+json"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class Rejection(Exception):
    """The worker refuses a request itself, with this problem and these further headers."""

    def __init__(self, status: int, detail: str, **headers: str) -> None:
        self.problem = Problem.of(status, detail)
        self.headers = headers


def respond(status: int, body: bytes, content_type: str | None = None) -> web.Response:
    """A response that leaves in one write. By default it is JSON for a 200, and a problem for any other status."""
    content_type = content_type or (JSON if status == 200 else _PROBLEM)
    headers = {"Content-Type": content_type, **NOSNIFF, **_HEADERS.get(status, {})}
    return web.Response(status=status, body=body, headers=headers)


def unavailable(error: SupervisorUnavailable) -> Problem:
    return Problem.of(503, f"{error} Send the same request again shortly.")


def too_slow(seconds: int) -> Rejection:
    return Rejection(408, f"The body must arrive within {seconds} s for each MiB. Nothing ran; send it again.")
