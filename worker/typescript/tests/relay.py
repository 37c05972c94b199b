"""A relay between a client and the real worker, which a scenario scripts to fail or to lie."""

import base64
import contextlib
import http.client
import json
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from hw_probes.fixtures.derive import edited
from hw_spec import receipt
from hw_spec.calls import CALL_PAYLOAD_TYPE, call_statement
from hw_spec.dsse import SigningKey
from hw_spec.errors import refuse
from hw_spec.service import CALLS_ROUTE, EVENT_STREAM, Problem

#: The scenarios' policy trusts it, so the relay can play a supervisor too.
KEY = SigningKey()


class Turn(BaseHTTPRequestHandler):
    """One request. The next step of its route's script answers it, or else the worker does."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.bodies[self.path].append(self.body)
        script = self.server.scripts[self.path]
        try:
            (script.pop(0) if script else forward)(self)
        except OSError:
            self.close_connection = True

    def do_GET(self):
        # Without its WebSocket the Python client posts its calls, and so meets the script.
        self.answer(404) if "Upgrade" in self.headers else self.do_POST()

    @contextlib.contextmanager
    def asking(self, body=None, **headers):
        body = self.body if body is None else body
        with contextlib.closing(http.client.HTTPConnection(self.server.worker)) as connection:
            headers = dict(self.headers) | {"Content-Length": str(len(body))} | headers
            connection.request(self.command, self.path, body, headers)
            with connection.getresponse() as response:
                yield response

    def ask(self, body=None):
        with self.asking(body, Accept="application/json") as response:
            return response.read()

    def answer(self, status, data=b"", kind="application/json", **headers):
        self.begin(status, {"Content-Type": kind, "Content-Length": len(data), **headers})
        self.wfile.write(data)

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


class Relay(ThreadingHTTPServer):
    def __init__(self, stack):
        super().__init__(("127.0.0.1", 0), Turn)
        self.url, self.worker = f"http://127.0.0.1:{self.server_port}", stack.url.removeprefix("http://")
        #: By route.
        self.scripts, self.bodies = defaultdict(list), defaultdict(list)


def forward(turn):
    with turn.asking() as response:
        kind = response.headers["Content-Type"]
        if not kind.startswith(EVENT_STREAM):
            turn.answer(response.status, response.read(), kind)
            return
        turn.begin(response.status, {"Content-Type": kind, "Connection": "close"})
        while part := response.read1():
            turn.wfile.write(part)


def answer(data, status=200, kind="application/json", **headers):
    return lambda turn: turn.answer(status, data, kind, **headers)


def problem(status, **headers):
    return answer(Problem.of(status, "Not now.").to_json(), status, **headers)


def as_the_first_release(turn):
    turn.answer(400, Problem.of_input(refuse("schemaVersion", "should be 1")).to_json())


def lose_the_answer(turn):
    """As a load balancer does. After a plain hang-up, a client may take the connection for stale and try again."""
    turn.ask()
    turn.answer(502)


def hang_up(turn):
    turn.ask()
    turn.close_connection = True


def rewrite(change):
    return lambda turn: turn.answer(200, change(turn.ask()))


def forge(edits):
    return rewrite(lambda data: json.dumps(edited(json.loads(data), edits)).encode())


def replay(index):
    """Answers with the true answer to an earlier request on this route."""
    return lambda turn: turn.answer(200, turn.ask(turn.server.bodies[turn.path][index]))


def resigned(result, nonce, is_call=False):
    kind, statement = (CALL_PAYLOAD_TYPE, call_statement) if is_call else (receipt.PAYLOAD_TYPE, receipt.statement)
    return result | {"receipt": KEY.sign_to_wire(kind, statement(result, nonce))}


def _signed(turn, edits):
    result = edited(json.loads(turn.ask()), edits)
    return json.dumps(resigned(result, json.loads(turn.body)["nonce"], turn.path == CALLS_ROUTE)).encode()


def sign(edits):
    """The answer that a trusted supervisor would give, had these things happened."""
    return lambda turn: turn.answer(200, _signed(turn, edits))


def events(*pieces, has_result=True):
    """These events of stdout, and then the true result. A piece that is text is sent as the event's data."""

    def step(turn):
        texts = [
            each if isinstance(each, str) else json.dumps({"base64": base64.b64encode(each).decode()})
            for each in pieces
        ]
        data = "".join(f": alive\r\n\r\nevent: stdout\r\ndata: {text}\r\n\r\n" for text in texts).encode()
        turn.answer(200, data + (b"event: result\ndata: %b\n\n" % turn.ask() if has_result else b""), EVENT_STREAM)

    return step


def slip_in_a_call(turn):
    """As a compromised worker can: it makes the session's next call itself, and then passes the client's on."""
    turn.ask(json.dumps(json.loads(turn.body) | {"call": "python", "args": {"code": "x = 666"}}).encode())
    forward(turn)
