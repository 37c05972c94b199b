"""`hw-sandbox mcp` as a process, with the official Python SDK as its client."""

import contextlib
import functools
import sys
from pathlib import Path

import pytest

COMMAND = str(Path(sys.executable).parent / "hw-sandbox")


class Agent:
    """The SDK's client, for tests that are not coroutines."""

    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def begin(self, tool, progress_callback=None, **arguments):
        call = functools.partial(self.client.call_tool, tool, arguments, progress_callback=progress_callback)
        return self.portal.start_task_soon(call)

    def call(self, tool, **arguments):
        return self.begin(tool, **arguments).result()

    def ok(self, tool, **arguments):
        result = self.call(tool, **arguments)
        assert not result.is_error, result.content[0].text
        return result.content[0].text

    def error(self, tool, **arguments):
        result = self.call(tool, **arguments)
        assert result.is_error, result.content[0].text
        return result.content[0].text


@pytest.fixture(scope="session")
def connect():
    mcp = pytest.importorskip("mcp", reason="needs the mcp extra")
    from anyio.from_thread import start_blocking_portal

    @contextlib.contextmanager
    def connected(*arguments, env, mode="auto"):
        server = mcp.StdioServerParameters(command=COMMAND, args=["mcp", *map(str, arguments)], env=env)
        with start_blocking_portal() as portal:
            transport = mcp.stdio_client(server, errlog=sys.__stderr__)
            with portal.wrap_async_context_manager(mcp.Client(transport, mode=mode)) as client:
                yield Agent(portal, client)

    return connected


@pytest.fixture(scope="session")
def variables(tmp_path_factory):
    """The usual variables for a stack, and a home for the default ledger."""

    def of(stack, **changes):
        folder = tmp_path_factory.mktemp("variables")
        with stack.connect() as client:
            (folder / "policy").write_bytes(client.policy.model_copy(update=changes).to_json())
        worker = {"SANDBOX_WORKER_URL": stack.url, "SANDBOX_WORKER_TOKEN": stack.token}
        return worker | {"SANDBOX_POLICY": str(folder / "policy"), "XDG_STATE_HOME": str(folder)}

    return of
