"""These tests cause faults from outside real daemons, and judge only what a caller or an operator can see."""

import base64
import contextlib
import http.client
import json
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from hw_client.stack import DevelopmentStack
from hw_spec.policy import Policy
from hw_spec.reasons import NOT_KEPT
from hw_spec.service import OPS_ROUTE
from hw_spec.verifier import verify

#: Renames its process to show that it is ready, and waits for SIGUSR1.
WAIT = """
import ctypes, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
ctypes.CDLL(None).prctl(15, b"waiting")  # PR_SET_NAME
signal.sigwait([signal.SIGUSR1])
"""


class PlainRun:
    """A run over plain HTTP, in one version of the wire. It never retries, and verifies every result."""

    def __init__(self, stack, version):
        self.stack, self.version = stack, version
        self.run_id, self.store_id = f"run-{secrets.token_hex(6)}", None
        self.folder = stack.root / "stores/acme" / self.run_id
        with stack.connect() as client:
            self.policy = Policy(policy_version=1, mode="development", trusted_keys=[client.health().receipt_key])

    def prepare(self, op, args, **fields):
        ids = {"schemaVersion": self.version, "orgId": "acme", "runId": self.run_id, "opId": secrets.token_hex(6)}
        dispatch = ids | {"storeId": self.store_id, "op": op, "args": args} | fields
        return {name: value for name, value in dispatch.items() if value is not None}

    def program(self, source, *arguments, **fields):
        return self.prepare("exec_argv", {"argv": ["python3", "-c", source, *arguments]}, **fields)

    def post(self, body, route=OPS_ROUTE):
        """The answer's status and exact bytes."""
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.stack.url).netloc, timeout=120)) as connection:
            connection.request("POST", route, json.dumps(body), {"Authorization": f"Bearer {self.stack.token}"})
            response = connection.getresponse()
            return response.status, response.read()

    def verified(self, dispatch, answer):
        status, body = answer
        assert status == 200, body
        result = verify(json.loads(body), dispatch, self.policy)
        assert result.schema_version == dispatch["schemaVersion"]
        self.store_id = result.store_id or self.store_id
        return result

    def send(self, dispatch):
        return self.verified(dispatch, self.post(dispatch))

    def do(self, op, **args):
        return self.send(self.prepare(op, args))

    def python(self, source, **fields):
        return self.send(self.program(source, **fields))

    def write(self, path, content):
        result = self.do("artifact_write", path=path, contentBase64=base64.b64encode(content).decode())
        assert result.status == "ok", result.message

    def read(self, path):
        result = self.do("artifact_read", path=path)
        assert result.status == "ok", result.message
        return base64.b64decode(result.payload["contentBase64"])

    def paths(self):
        result = self.do("artifact_list", limit=5000)
        assert result.status == "ok", result.message
        return [file["path"] for file in result.payload["files"]]

    def grow_large(self):
        """A run of over 200 files is given to its programs, and listed on the disk, in another way."""
        assert self.python("[open(f'many-{n}', 'w').write(str(n)) for n in range(230)]").status == "ok"

    def is_final(self, dispatch, answer):
        """Whether this answer is the dispatch's one outcome, which every resend must get too."""
        if answer[0] != 200:
            assert answer[0] in (429, 503), answer
            return False
        result = self.verified(dispatch, answer)
        return result.reason not in NOT_KEPT or result.limits is not None


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def version(request):
    return request.param


@pytest.fixture(scope="session")
def plain_run():
    return PlainRun


@pytest.fixture(scope="module")
def module_stack():
    """Apart from the session's stack, whose other tests expect no damage."""
    with DevelopmentStack() as started:
        yield started


@pytest.fixture(scope="session")
def down():
    """The supervisor is gone inside the block, and answers again after it."""

    @contextlib.contextmanager
    def between(stack, number=signal.SIGTERM):
        with stack.processes["supervisor"] as supervisor:
            supervisor.send_signal(number)
            supervisor.wait(60)
        try:
            yield
        finally:
            stack.start("supervisor")
        stack.connect().close()

    return between


@pytest.fixture
def in_background():
    pool = ThreadPoolExecutor(256)
    yield pool.submit
    pool.shutdown(wait=False)  # what still waits ends with its stack


@pytest.fixture
def paused_program(in_background, eventually, processes_with):
    """Starts Python source that waits before its first line. Returns the dispatch, its answer to come, and its pid."""

    def is_waiting(pid):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
            return "(waiting)" in stat.read()

    def start(run, source, **fields):
        dispatch = run.program(WAIT + source, mark := secrets.token_hex(8), **fields)
        answer = in_background(run.post, dispatch)
        found = eventually(lambda: answer.done() or list(filter(is_waiting, processes_with(mark))))
        assert not answer.done(), answer.result()
        return dispatch, answer, found[0]

    return start
