"""How a run keeps track of its lasting folder, behind a worker that fails or lies."""

import asyncio
import base64
import json

import pytest

from hw_client import AsyncClient, Client, EvidenceRejected, InputError, TreeUnconfirmed, WorkerError
from hw_spec.limits import FolderLimits

OTHER_TREE = "sha256:" + "0" * 64


@pytest.mark.parametrize("cure", ["send", "accept_tree"])
def test_after_a_lost_result_nothing_is_sent_until_the_tree_is_known(relay, cure):
    run = relay.client(relay.lose_the_answer).run("o", persistent=True)
    with pytest.raises(WorkerError):
        run.exec(["touch", "f"])
    sent = len(relay.bodies)
    for call in (lambda: run.exec(["true"]), run.list, lambda: run.write("g", "")):
        with pytest.raises(TreeUnconfirmed) as unconfirmed:
            call()
    assert len(relay.bodies) == sent
    run.send(unconfirmed.value.dispatch) if cure == "send" else run.accept_tree()
    assert [file.path for file in run.list()] == ["f"]


def test_a_lost_read_and_a_denial_leave_the_tree_known(relay):
    run = relay.client(relay.lose_the_answer).run("o", persistent=True)
    with pytest.raises(WorkerError):
        run.list()
    assert run.exec(["dd"]).status == "denied"
    assert run.exec(["true"]).status == "ok"


def test_an_old_result_that_is_fetched_again_does_not_move_the_tree_back(stack):
    run = stack.connect().run("o", persistent=True)
    first = run.send(dispatch := run.prepare("exec_argv", {"argv": ["touch", "a"]}))
    run.write("b", "")
    assert run.send(dispatch) == first
    assert run.exec(["ls"]).stdout == "a\nb\n"
    run.remove(".")
    assert (run.send(dispatch), run.exec(["ls"]).status) == (first, "ok")


@pytest.mark.parametrize("field", ["treeHashAfter", "changes"])
def test_a_worker_cannot_alter_what_a_result_says_of_the_folder(relay, field):
    forged = {"treeHashAfter": OTHER_TREE, "changes": [{"path": "harmless", "kind": "added"}]}[field]
    run = relay.client(relay.forge(**{field: forged})).run("o", persistent=True)
    with pytest.raises(EvidenceRejected, match=f"receipt_mismatch: {field}"):
        run.exec(["touch", "f"])
    with pytest.raises(TreeUnconfirmed):
        run.exec(["true"])


def test_a_worker_cannot_drop_the_expected_tree(relay):
    def drop(turn):
        stripped = json.dumps(json.loads(turn.body) | {"expectTreeHash": None}).encode()
        turn._body = stripped
        turn.answer(*turn.ask(**{"Content-Length": str(len(stripped))}))

    with pytest.raises(EvidenceRejected, match="dispatch_mismatch"):
        relay.client(drop).run("o", persistent=True).exec(["true"])


def test_a_worker_cannot_alter_a_snapshot_on_its_way(relay, tmp_path):
    run = relay.client().run("o", persistent=True)
    run.write("f", "the real content")
    for fetch in (lambda: run.export(tmp_path / "tar"), lambda: run.download_folder(".", tmp_path / "back")):
        relay.script += [relay.forward, lambda turn: turn.answer(200, turn.ask()[1].replace(b"real", b"fake"))]
        with pytest.raises(EvidenceRejected, match="download_mismatch"):
            fetch()
    assert list(tmp_path.iterdir()) == []


def test_the_receipt_does_not_tell_what_the_folder_holds(stack):
    result = stack.connect().run("o", persistent=True).write("a-secret-name", "")
    statement = json.loads(base64.b64decode(result.receipt.payload))
    assert all(statement[name].startswith("hmac-") for name in ("treeHashBefore", "treeHashAfter", "changes"))


def test_the_async_client_has_every_method_and_its_tasks_take_turns(relay, tmp_path):
    async def job():
        async with relay.client(kind=AsyncClient) as client, client.run("o", persistent=True) as run:
            await asyncio.gather(*(run.write(f"d/{n}", str(n)) for n in range(4)))
            await run.move("d/0", "d/moved"), await run.remove("d/1")
            await run.download_folder("d", tmp_path / "d"), await run.upload_folder("copy", tmp_path / "d")
            await run.export(tmp_path / "tar"), await run.restore(tmp_path / "tar")
            return await run.accept_tree() == run.tree_hash, [file.path for file in await run.list("copy/")]

    assert asyncio.run(job()) == (True, ["copy/2", "copy/3", "copy/moved"])


def test_a_local_folder_that_cannot_go_is_refused_before_anything_is_sent(relay, tmp_path, monkeypatch):
    run = relay.client(kind=Client).run("o", persistent=True)
    with pytest.raises(InputError, match="not a folder"):
        run.upload_folder("d", tmp_path / "missing")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(InputError, match="more than a run's folder may"):
        run.upload_folder("d", tmp_path)
    monkeypatch.setattr("hw_client.folders.USUAL_LIMITS", FolderLimits(max_bytes=1 << 40, max_entries=1))
    (tmp_path / "a").touch(), (tmp_path / "b").touch()
    with pytest.raises(InputError, match="1 entries"):
        run.upload_folder("d", tmp_path)
    assert relay.bodies == []
