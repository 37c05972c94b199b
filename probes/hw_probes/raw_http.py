"""Posts dispatches past the client, which never hangs up and always reads its answer."""

import contextlib
import http.client

from hw_spec.service import OPS_ROUTE


def post(url: str, token: str, dispatch: bytes) -> http.client.HTTPConnection:
    """Returns the open connection, of which nothing has been read. It may be broken, if the worker is down."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=900)
    with contextlib.suppress(ConnectionError):
        connection.request("POST", OPS_ROUTE, dispatch, {"Authorization": f"Bearer {token}"})
    return connection
