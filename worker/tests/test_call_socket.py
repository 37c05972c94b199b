"""Both ends of the WebSocket for a session's calls."""

import asyncio
import json
import logging
import time

import aiohttp
import pytest
from aiohttp import web

from hw_client.sender import Sender
from hw_client.stack import DevelopmentStack
from hw_client.waiting import OnEventLoop
from hw_spec.dispatch import OperationIds
from hw_spec.service import CALL_SOCKET_MAX_BYTES, CALL_SOCKET_ROUTE


def on_socket(stack, talk, token=None):
    async def connect():
        headers = {"Authorization": f"Bearer {token or stack.token}"}
        async with (
            aiohttp.ClientSession() as http,
            http.ws_connect(stack.url + CALL_SOCKET_ROUTE, headers=headers) as socket,
        ):
            return await talk(socket)

    return asyncio.run(connect())


def next_call(session, code):
    return json.dumps(session._calls._state.chain.next_fields() | {"call": "python", "args": {"code": code}}).encode()


def test_small_calls_need_no_request_and_a_large_answer_is_posted_for_without_running_twice(stack, monkeypatch):
    client, posted = stack.connect(), []
    with client.run("acme").session(limits={"stdioMaxBytes": 1 << 20}) as s:
        post = client._dispatcher.sender.call
        monkeypatch.setattr(
            client._dispatcher.sender, "call", lambda call, *rest: posted.append(call) or post(call, *rest)
        )
        assert (s.python("n = 0").status, len(posted)) == ("ok", 0)
        assert (len(s.python("n += 1; print('x' * 500_000)").stdout), len(posted)) == (500_001, 1)
        assert (s.python("n").results, len(posted)) == ([{"text/plain": "1"}], 1)


def test_a_socket_that_the_worker_has_closed_for_idling_is_opened_again():
    with DevelopmentStack(worker={"idleSeconds": 1}) as stack, stack.connect().run("acme").session() as s:
        first, deadline = s._calls._socket._use, time.monotonic() + 60
        while not first.failure and time.monotonic() < deadline:
            time.sleep(0.05)
        assert (s.exec(["sleep", "2"]).status, s._calls._socket._use is not first) == ("ok", True)
        assert s._calls._socket._use.failure is None


def test_it_needs_the_token_for_every_call(open_folder, eventually):
    (tokens := open_folder / "tokens").write_text("the-first-token-is-this-one\n")

    async def talk(socket):
        tokens.write_text("the-second-token-is-another\n")
        stack.reload()
        eventually(lambda: "reloaded the tokens" in stack.log.read_text())
        await socket.send_bytes(b"{}")
        return (await socket.receive()).type

    with DevelopmentStack(worker={"tokenFile": str(tokens)}) as stack:
        stack.connect()
        with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
            on_socket(stack, talk, "not-a-token-of-this-worker")
        assert on_socket(stack, talk, "the-first-token-is-this-one") == aiohttp.WSMsgType.CLOSE


def test_a_bad_call_gets_a_problem_and_an_oversized_one_nothing(stack):
    def sending(message):
        async def talk(socket):
            await socket.send_bytes(message)
            return [message.data async for message in socket]

        return talk

    (problem,) = on_socket(stack, sending(b"{}"))
    assert json.loads(problem)["status"] == 400
    assert not [
        each for each in on_socket(stack, sending(bytes(CALL_SOCKET_MAX_BYTES + 1))) if isinstance(each, str | bytes)
    ]


def test_a_caller_who_does_not_wait_is_cut_off_and_its_call_is_interrupted(stack, eventually, processes_with):
    async def talk(socket):
        await socket.send_bytes(next_call(s, "import subprocess; subprocess.run(['sleep', '55.0191'])"))
        eventually(lambda: processes_with("55.0191"))
        await socket.send_bytes(b"")
        return (await socket.receive(20)).type

    s = stack.connect().run("acme").session()
    assert on_socket(stack, talk) in (aiohttp.WSMsgType.CLOSED, aiohttp.WSMsgType.ERROR)
    eventually(lambda: not processes_with("55.0191"), 30)
    stack.connect().cancel(*s.dispatch.key)


def ask_a_hostile_worker(handler):
    """What two calls get, and the paths that the client has asked for."""
    paths = []

    async def handle(request):
        paths.append(request.path)
        return await handler(request)

    async def ask():
        runner = web.ServerRunner(web.Server(handle, logger=logging.getLogger("hostile")), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        sender = Sender(f"http://127.0.0.1:{runner.addresses[0][1]}", "token", None, OnEventLoop())
        socket = sender.call_socket(OperationIds(org_id="o", run_id="r", op_id="s"))
        try:
            first = await socket.ask(b"call", 30)
            await asyncio.sleep(0.5)
            return [first, await socket.ask(b"call", 30)]
        finally:
            socket.close()
            await asyncio.to_thread(sender.close)
            await runner.cleanup()

    return asyncio.run(ask()), paths


def test_the_client_follows_no_redirect_and_does_not_try_again():
    async def redirect(_):
        return web.Response(status=302, headers={"Location": "/elsewhere"})

    assert ask_a_hostile_worker(redirect) == ([None, None], [CALL_SOCKET_ROUTE])


@pytest.mark.parametrize(
    ("answers", "got"), [([bytes(2 * CALL_SOCKET_MAX_BYTES)], None), ([b"own", b"unasked"], b"own")]
)
def test_a_worker_that_sends_too_much_loses_the_socket(answers, got):
    async def babble(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        async for _ in socket:
            for answer in answers:
                await socket.send_bytes(answer)
                await asyncio.sleep(0.2)
        return socket

    assert ask_a_hostile_worker(babble) == ([got, got], [CALL_SOCKET_ROUTE] * 2)
