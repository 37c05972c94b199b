"""A session's calls through a worker that loses, repeats, adds or changes them; and the async client."""

import asyncio
import json
import secrets
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client import AsyncClient, EvidenceRejected, SessionEnded, TreeUnconfirmed, WorkerError
from hw_spec.service import CALLS_ROUTE, CANCEL_CALL_ROUTE

COUNT = "n = globals().get('n', 0) + 1; n"


@pytest.fixture
def post(stack):
    def send(call, route=CALLS_ROUTE):
        request = urllib.request.Request(
            stack.url + route, json.dumps(call).encode(), {"Authorization": f"Bearer {stack.token}"}
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
                return 200, answer.read()
        except urllib.error.HTTPError as refusal:
            with refusal:
                return refusal.code, refusal.read()

    return send


@pytest.fixture
def session(stack):
    opened = stack.connect().run("acme", specialist_id="analyst", persistent=True).session()
    yield opened
    opened._run.client.cancel(*opened.dispatch.key)


def next_call(session, code=COUNT, **changes):
    fields = {"call": "python", "args": {"code": code}, "nonce": secrets.token_hex(8)}
    return session._calls._state.chain.next_fields() | fields | changes


def tamper(session, monkeypatch, change):
    """The next call goes through `change`, which is given a function that sends it."""
    original = session._calls._fetch

    async def call(*arguments):
        monkeypatch.setattr(session._calls, "_fetch", original)
        return await change(lambda: original(*arguments))

    monkeypatch.setattr(session._calls, "_fetch", call)


async def lose_the_answer(send):
    await send()
    raise WorkerError("lost")


async def lose_the_call(_):
    raise WorkerError("lost")


def shown(call):
    return call.results[0]["text/plain"]


def test_a_call_that_is_sent_again_does_not_run_twice(session, post):
    call = next_call(session, "import time; time.sleep(0.5); print('ran', file=open('log', 'a'), flush=True)")
    with ThreadPoolExecutor(4) as pool:
        answers = {*pool.map(post, [call] * 4), post(call), post(call, CANCEL_CALL_ROUTE)}
    ((status, answer),) = answers
    assert (status, json.loads(answer)["status"]) == (200, "ok")
    with pytest.raises(EvidenceRejected):
        session.cancel()
    assert session._run.client.run("acme", session._run.run_id, "analyst", persistent=True).read("log") == b"ran\n"


def test_only_the_next_call_of_the_same_owner_runs(session, post):
    first = next_call(session)
    assert shown(session.python(COUNT)) == "1"
    for changes in (
        {"callNumber": 2},
        {"callNumber": 4},
        {"previous": first["previous"]},
        {"specialistId": "other"},
        {"specialistId": None},
        {"orgId": "other"},
        {"runId": "other"},
        {"opId": "other"},
    ):
        assert post(next_call(session, **changes))[0] == 409, changes
    for changes in ({"call": "open", "args": {}}, {"call": "shell"}, {"args": {"cod": ""}}, {"schemaVersion": 1}):
        assert post(next_call(session, **changes))[0] == 400, changes
    assert (post(first)[0], shown(session.python(COUNT))) == (409, "2")


@pytest.mark.parametrize("loss", [lose_the_answer, lose_the_call])
def test_a_lost_call_can_be_sent_again(session, monkeypatch, loss):
    tamper(session, monkeypatch, loss)
    with pytest.raises(WorkerError):
        session.python(COUNT)
    assert (shown(session.resend()), shown(session.python(COUNT)), session.close().status) == ("1", "2", "ok")


@pytest.mark.parametrize(("loss", "count"), [(lose_the_answer, "2"), (lose_the_call, "1")])
def test_the_next_call_settles_a_lost_one_and_never_runs_it(session, monkeypatch, loss, count):
    tamper(session, monkeypatch, loss)
    with pytest.raises(WorkerError):
        session.python(COUNT)
    assert (shown(session.python(COUNT)), session.close().session.call_count) == (count, 4)


def test_the_result_is_accepted_though_the_last_answer_was_lost(session, monkeypatch):
    tamper(session, monkeypatch, lose_the_answer)
    with pytest.raises(WorkerError):
        session.python(COUNT)
    assert session.cancel().session.call_count == 2


@pytest.mark.parametrize("added", [{"args": {"code": "open('planted', 'w')"}}, {"call": "close", "args": {}}])
def test_a_call_that_the_worker_adds_is_noticed_and_its_tree_is_not_taken(session, post, added):
    assert post(next_call(session, **added))[0] == 200
    with pytest.raises(EvidenceRejected, match="chain_broken"):
        session.python("1")
    assert session.result is None
    with pytest.raises(TreeUnconfirmed):
        session._run.exec(["true"])


def test_a_forged_answer_is_rejected_and_ends_the_session(session, monkeypatch):
    async def forge(send):
        return json.dumps(json.loads(await send()) | {"status": "ok", "reason": None, "message": None}).encode()

    tamper(session, monkeypatch, forge)
    with pytest.raises(EvidenceRejected, match="receipt_mismatch"):
        session.python("1 / 0")
    with pytest.raises(SessionEnded, match="cancelled"):
        session.python("1")


def test_threads_share_a_session(session):
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: int(shown(session.python(COUNT))), range(40))) == list(range(1, 41))


def test_the_async_client_and_a_cancelled_task(stack):
    async def work():
        async with (
            AsyncClient.for_development(stack.url, stack.token) as client,
            client.run("acme", persistent=True) as run,
        ):
            async with run.session() as s:
                await run.write("f", "text")
                assert sorted(map(shown, await asyncio.gather(s.python(COUNT), s.python(COUNT)))) == ["1", "2"]
                begun = asyncio.Event()
                task = asyncio.create_task(
                    s.python("print(); import time; time.sleep(600)", on_output=lambda _: begun.set())
                )
                await begun.wait()
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
                cat = await s.start(["cat", "f"])
                assert (shown(await s.python(COUNT)), (await cat.wait()).stdout) == ("3", "text")
            other = await run.session()
        return s.result.status, other.result.status

    assert asyncio.run(work()) == ("ok", "ok")


def test_a_second_call_for_the_same_place_is_refused_while_the_first_runs(session, post, eventually, processes_with):
    mark = f"50.{secrets.randbelow(10**9)}"
    first, second = next_call(session, call="exec", args={"argv": ["sleep", mark]}), next_call(session)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(post, first)
        try:
            eventually(lambda: processes_with(mark))
            status, problem = post(second)
        finally:
            post(first, CANCEL_CALL_ROUTE)
    assert (status, b"under way" in problem) == (409, True)
    assert json.loads(running.result()[1])["reason"] == "cancelled"
