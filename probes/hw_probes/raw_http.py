"""Posts dispatches past the client, which never hangs up and always reads its answer."""

import contextlib
import http.client

from hw_spec.limits import MIB
from hw_spec.service import OPS_ROUTE

FLOOD_BYTES = 8 * MIB
#: Makes a result of 117 MiB: JSON takes six bytes for a NUL, and the last byte, which is not UTF-8, adds base64.
FLOOD_ARGV = [
    "python3",
    "-Sc",
    f"import sys\nfor to in sys.stdout, sys.stderr: to.buffer.write(bytes({FLOOD_BYTES - 1}) + b'\\xff'); to.flush()",
]
FLOOD_LIMITS = {"stdioMaxBytes": FLOOD_BYTES, "timeoutMs": 300_000}


def post(url: str, token: str, dispatch: bytes) -> http.client.HTTPConnection:
    """Returns the open connection, of which nothing has been read. It may be broken, if the worker is down."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=900)
    with contextlib.suppress(ConnectionError):
        connection.request("POST", OPS_ROUTE, dispatch, {"Authorization": f"Bearer {token}"})
    return connection
