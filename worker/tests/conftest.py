"""A relay between the client and the real worker, which a test scripts to fail, stall or lie."""

import asyncio
import base64
import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hw_client import AsyncClient, Client, Policy
from hw_spec import receipt
from hw_spec.dsse import SigningKey
from hw_spec.service import CANCEL_ROUTE, DOWNLOAD_ROUTE, OPS_ROUTE, UPLOAD_ROUTE, Problem


class Turn(BaseHTTPRequestHandler):
    """One request. The next step of the script answers it, or else the worker does."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        relay, self._body = self.server, None
        relay.peers.append(self.client_address)
        is_scripted = self.path in (OPS_ROUTE, UPLOAD_ROUTE, DOWNLOAD_ROUTE) and relay.script
        try:
            (relay.script.pop(0) if is_scripted else Turn.forward)(self)
        except OSError:
            self.close_connection = True

    do_GET = do_POST

    @property
    def body(self):
        if self._body is None:
            self._body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            (self.server.cancels if self.path == CANCEL_ROUTE else self.server.bodies).append(self._body)
        return self._body

    def ask(self, **headers):
        """The worker's status, body and content type."""
        connection = http.client.HTTPConnection(self.server.worker)
        connection.request(self.command, self.path, self.body, dict(self.headers) | headers)
        with connection.getresponse() as response:
            answer = response.status, response.read(), response.headers["Content-Type"]
        connection.close()
        return answer

    def forward(self):
        self.answer(*self.ask())

    def answer(self, status, data=b"", kind="application/json", **headers):
        assert self.body is not None
        self.begin(status, kind, Content_Length=len(data), **headers)
        self.wfile.write(data)

    def begin(self, status, kind, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Type": kind}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.close_connection = "Content_Length" not in headers
        self.end_headers()

    def log_message(self, *_):
        pass


class Relay(ThreadingHTTPServer):
    def __init__(self, stack, policy):
        super().__init__(("127.0.0.1", 0), Turn)
        self.url, self.token = f"http://127.0.0.1:{self.server_port}", stack.token
        self.worker, self.key = stack.url.removeprefix("http://"), SigningKey()
        self.policy = policy.model_copy(update={"trusted_keys": [*policy.trusted_keys, self.key.public]})
        self.script, self.bodies, self.cancels, self.peers = [], [], [], []

    def client(self, *script, kind=Client, **options):
        self.script += script
        return kind(self.url, self.token, self.policy, **{"ledger": None, "retry_seconds": 0} | options)

    forward = staticmethod(Turn.forward)

    @staticmethod
    def refuse(status, **headers):
        problem = Problem.of(status, "Not now.").to_json()
        return lambda turn: turn.answer(status, problem, "application/problem+json", **headers)

    @staticmethod
    def lose_the_answer(turn):
        turn.ask()
        turn.close_connection = True

    @staticmethod
    def forge(**changes):
        """As a compromised worker could."""
        return lambda turn: turn.answer(200, json.dumps(json.loads(turn.ask()[1]) | changes).encode())

    def stream(self, stdout, result):
        """One event of output, and then the result with these changes; or with None, a hang-up."""

        def step(turn):
            events = b': alive\r\n\r\nevent: stdout\r\ndata: {"base64": "%b"}\r\n\r\n' % base64.b64encode(stdout)
            if result is not None:
                events += b"event: result\ndata: %b\n\n" % self.signed(turn, **result)
            turn.answer(200, events, "text/event-stream")

        return step

    def signed(self, turn, **changes):
        """The result that a trusted supervisor would give, had these things happened."""
        result = json.loads(turn.ask(Accept="application/json")[1]) | changes
        statement = receipt.statement(result, json.loads(turn.body)["nonce"])
        return json.dumps(result | {"receipt": self.key.sign_to_wire(receipt.PAYLOAD_TYPE, statement)}).encode()


@pytest.fixture(scope="session")
def stack_policy(stack):
    return Policy(policy_version=1, mode="development", trusted_keys=[stack.connect().health().receipt_key])


@pytest.fixture
def relay(stack, stack_policy):
    with Relay(stack, stack_policy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["sync", "async"])
def face(request):
    """Each client, and how to get the value of one of its calls."""
    return (Client, lambda value: value) if request.param == "sync" else (AsyncClient, asyncio.run)
