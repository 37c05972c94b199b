"""An API's program, written for the released client. It takes its worker and its ledger from the environment."""

import asyncio
import contextlib
import json
import os
from pathlib import Path

from hw_client import (
    AsyncClient,
    Client,
    EvidenceRejected,
    IdsTaken,
    InputError,
    OperationFailed,
    Policy,
    WorkerError,
)
from hw_spec.dsse import SigningKey
from hw_spec.verifier import verify

LARGE = os.urandom(1_100_000)  # too large to travel inside a dispatch or a result


@contextlib.contextmanager
def raises(kind):
    caught = []
    try:
        yield caught
    except kind as error:
        caught.append(error)
    assert caught, f"{kind.__name__} was not raised"


def files(run):
    run.write("names.txt", "b\na\n")
    result = run.exec(["sort", "-o", "sorted.txt", "/workspace/input/names.txt"], op_id="sort")
    assert (result.status, result.exit_code, result.cleanup.complete) == ("ok", 0, True)
    assert run.read("sorted.txt", sha256=result.outputs[0].sha256) == b"a\nb\n"
    Path("large").write_bytes(LARGE)
    run.upload("d/large", "large")
    run.download("d/large", "back")
    assert Path("back").read_bytes() == run.read("d/large") == LARGE
    assert [(file.path, file.size_bytes) for file in run.list("d/")] == [("d/large", len(LARGE))]
    with raises(OperationFailed) as caught:
        run.read("absent")
    assert caught[0].result.reason == "artifact_not_found"


def endings(run):
    def ending(argv, **fields):
        result = run.exec(argv, **fields)
        return result.status, result.reason

    assert ending(["false"]) == ("error", "exit_nonzero")
    assert ending(["python3", "-c", "import os; os.kill(os.getpid(), 9)"]) == ("error", "signaled")
    assert ending(["sleep", "30"], limits={"timeoutMs": 100}) == ("timeout", "timeout")
    assert ending(["dd"]) == ("denied", "executable_not_allowed")
    assert ending(["true"], runtime="absent") == ("denied", "unknown_runtime")
    assert ending(["true"], cwd="/workspace/input/absent") == ("error", "cwd_not_found")
    assert run.client.cancel(run.org_id, run.run_id, "barred") is False
    assert ending(["true"], op_id="barred") == ("cancelled", "cancelled")
    with raises(InputError):
        run.exec(["sh", "-c", "true"])


def output(run):
    pieces = []
    result = run.exec(["cat"], stdin="é\n", on_output=pieces.append)
    assert (result.stdout, b"".join(piece.data for piece in pieces).decode()) == ("é\n", "é\n")
    assert run.exec(["cat"], stdin=b"\xff\0").stdout_base64 == "/wA="


def resends(client):
    stored = client.run("acme").prepare("exec_argv", {"argv": ["date", "+%N"]}).as_sent()
    first = client.dispatch(sent := json.loads(stored))
    assert client.dispatch(json.loads(stored)) == first
    assert verify(first.to_wire(), sent, client.policy) == first
    with raises(IdsTaken):
        client.run("acme", sent["runId"]).exec(["true"], op_id=sent["opId"])
    by_hand = {"schemaVersion": 1, "orgId": "acme", "runId": sent["runId"], "opId": "by-hand", "op": "run_close"}
    closed = client.dispatch(by_hand | {"args": {}})
    assert (closed.status, closed.schema_version) == ("ok", 1)
    assert client.dispatch(sent).reason == "result_expired"


def refusals(client):
    options = {"ledger": None, "retry_seconds": 0, "manifest": None, "ca_file": None, "answer_max_bytes": 1 << 20}
    with raises(WorkerError) as caught:
        Client(client.url, "not-the-token-of-this-worker", client.policy, **options).run("acme").exec(["true"])
    assert (caught[0].problem.status, caught[0].may_have_run) == (401, False)
    distrustful = Policy(policy_version=1, mode="development", trusted_keys=[SigningKey().public])
    with raises(EvidenceRejected) as caught:
        Client(client.url, client.token, distrustful, **options).run("acme").exec(["true"])
    assert [violation.code for violation in caught[0].violations] == ["receipt_untrusted"]


async def concurrently():
    async with AsyncClient() as client, client.run("acme") as run:
        await run.write("word", "one")
        results = await asyncio.gather(run.exec(["cat", "../input/word"]), run.exec(["printf", "two"]))
        assert [result.stdout for result in results] == ["one", "two"]


with Client() as client:
    assert client.health().ready
    with client.run("acme", specialist_id="alice") as run:
        files(run)
        endings(run)
        output(run)
    assert run.exec(["true"]).reason == "run_store_lost"
    resends(client)
    refusals(client)
    (row,) = client.ledger.rows("acme", run.run_id, "sort")
    assert (row.outcome, row.faults(client.policy.trusted_keys)) == ("succeeded", [])
asyncio.run(concurrently())
print("done")
