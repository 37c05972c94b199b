"""A worker that overwrites a run's files with dispatches of its own, and the honest cases that look like it."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client import EvidenceRejected, FileUnconfirmed, InputError, WorkerError
from hw_spec.hashing import digest
from hw_spec.limits import MIB


@pytest.fixture
def overwrite(stack):
    def step(turn):
        asked = json.loads(turn.body)
        stack.connect().run(asked["orgId"], asked["runId"]).write(asked["args"]["path"], "FORGED")
        turn.forward()

    return step


def test_a_file_that_the_worker_replaced_is_neither_read_nor_saved(relay, face, overwrite, tmp_path):
    kind, wait = face
    run = relay.client(kind=kind, ledger=tmp_path / "ledger").run("o")
    wait(run.exec(["python3", "-c", "open('f', 'w').write('genuine')"]))
    (folder := tmp_path / "out").mkdir()
    relay.script.append(overwrite)
    with pytest.raises(EvidenceRejected, match="file_replaced"):
        wait(run.read("f"))
    with pytest.raises(EvidenceRejected, match="file_replaced"):
        wait(run.download("f", folder / "f"))
    assert os.listdir(folder) == []
    assert [row.outcome for row in run.client.ledger.rows()] == ["succeeded", "unsandboxed", "unsandboxed"]


def test_a_large_file_is_checked_and_an_older_content_is_no_good(relay):
    run = relay.client().run("o")
    run.write("f", bytes(MIB + 1))
    run.write("f", bytes(MIB + 2))
    relay.client().run("o", run.run_id).write("f", bytes(MIB + 1))
    with pytest.raises(EvidenceRejected, match="shared=True"):
        run.read("f")


def test_the_command_saves_only_what_the_program_wrote(relay, overwrite, command, tmp_path):
    relay.script += [relay.forward, overwrite]
    environment = {"SANDBOX_WORKER_URL": relay.url, "SANDBOX_WORKER_TOKEN": relay.token}
    program = ["python3", "-c", "open('f', 'w').write('genuine')"]
    done = command("hw-sandbox", "run", "--output-dir", tmp_path / "out", "--", *program, env=environment)
    assert (done.returncode, b"file_replaced" in done.stderr, os.listdir(tmp_path / "out")) == (125, True, [])


def test_those_who_share_a_run_say_so_and_can_name_the_hash(relay, tmp_path):
    one = relay.client().run("o", shared=True)
    one.write("f", "one")
    (output,) = relay.client().run("o", one.run_id, shared=True).write("f", "two").outputs
    assert one.read("f") == one.read("f", sha256=output.sha256) == b"two"
    with pytest.raises(EvidenceRejected, match="file_replaced"):
        one.download("f", tmp_path / "f", sha256=digest(b"one"))
    with pytest.raises(InputError, match="64 lowercase"):
        one.read("f", sha256="")


def test_results_that_cross_and_a_read_that_overtakes_one_raise_no_alarm(relay):
    def hold(turn):
        answer = turn.ask()
        stored.set()
        assert release.wait(30)
        turn.answer(*answer)

    def forward_then_release(turn):
        turn.forward()
        threading.Timer(0.1, release.set).start()

    run = relay.client().run("o")
    run.write("f", "first")
    for later in (None, "last"):
        stored, release = threading.Event(), threading.Event()
        relay.script.append(hold)
        with ThreadPoolExecutor() as pool:
            held = pool.submit(run.write, "f", "held")
            assert stored.wait(30)
            if later:
                run.write("f", later)
                release.set()
                held.result()
            relay.script.append(forward_then_release)
            assert run.read("f") == (later or "held").encode()


def test_a_lost_result_neither_accuses_the_worker_nor_turns_the_check_off(relay, overwrite):
    run = relay.client(relay.forward, lambda turn: (turn.ask(), turn.answer(502))).run("o")
    run.write("f", "old")
    with pytest.raises(WorkerError) as lost:
        run.write("f", "new", op_id="lost-one")
    with pytest.raises(FileUnconfirmed, match="lost-one"):
        run.read("f")
    run.send(lost.value.dispatch)
    assert run.read("f") == b"new"
    run.write("f", "newer")
    run.send(lost.value.dispatch)
    assert run.read("f") == b"newer", "a kept result is no news"
    relay.script.append(overwrite)
    with pytest.raises(EvidenceRejected, match="file_replaced"):
        run.read("f")


def test_a_size_that_the_worker_respelt_is_the_signed_integer(relay):
    def respell(turn):
        answer = turn.ask()[1]
        assert b'"sizeBytes":3' in answer
        turn.answer(200, answer.replace(b'"sizeBytes":3', b'"sizeBytes":3.0'))

    run = relay.client(relay.forward, respell).run("o")
    run.write("f", "abc")
    assert [file.size_bytes for file in run.list()] == [3]
