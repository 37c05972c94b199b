"""A run's files and its live output, through both clients."""

import asyncio
import contextlib
import filecmp
import io
import itertools
import os
import secrets
import signal
import subprocess
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hw_client import AsyncClient, Client, EvidenceRejected, InputError, OperationFailed, WorkerError
from hw_client.live import Events, Transcript
from hw_spec.limits import MIB


@pytest.fixture
def fresh(stack, face):
    return face[0].for_development(stack.url, stack.token).run("o")


def test_write_exec_read_list_and_close(fresh, face, monkeypatch):
    run, wait = fresh, face[1]
    monkeypatch.setattr("hw_client.run._PAGE_FILES", 2)
    for path, content in (("in/é.txt", "é"), ("in/empty", b""), ("large", b"x" * (MIB + 1))):
        wait(run.write(path, content))
    assert wait(run.exec(["cp", "-t", ".", "../input/in/é.txt", "../input/large"])).status == "ok"
    assert [wait(run.read(path)) for path in ("é.txt", "in/empty", "large")] == ["é".encode(), b"", b"x" * (MIB + 1)]
    assert [file.path for file in wait(run.list())] == ["in/empty", "in/é.txt", "large", "é.txt"]
    assert [file.size_bytes for file in wait(run.list("in/"))] == [0, 2]
    with pytest.raises(OperationFailed, match="artifact_not_found"):
        wait(run.read("nothing"))
    wait(run.close())
    wait(run.close())
    assert wait(run.exec(["true"])).reason == "run_store_lost"


def test_a_damaged_file_is_named_and_the_run_still_closes(stack):
    content = secrets.token_bytes(32)
    with stack.connect().run("o") as run:
        run.write("f", content)
        stored = [path for path in (stack.root / "stores/o" / run.run_id).rglob("*") if path.is_file()]
        (file,) = (path for path in stored if path.read_bytes() == content)
        file.chmod(0o644)
        file.write_bytes(content[::-1])
        with pytest.raises(OperationFailed, match="run_store_damaged"):
            run.read("f")
        assert run.exec(["true"]).reason == "run_store_damaged"
        run.write("f", content)
        assert run.read("f") == content


def test_leaving_a_block_closes_the_run_and_hides_no_error(relay):
    async def use():
        async with relay.client(kind=AsyncClient).run("o") as run:
            await run.write("f", "")
        return await run.exec(["true"])

    with relay.client().run("o"):
        pass
    assert relay.bodies == []
    assert asyncio.run(use()).reason == "run_store_lost"
    with contextlib.suppress(ZeroDivisionError), relay.client().run("o") as run:
        run.write("f", "")
        raise ZeroDivisionError
    assert run.exec(["true"]).reason == "run_store_lost"
    with pytest.raises(ZeroDivisionError), relay.client(relay.refuse(503)).run("o", "named"):
        raise ZeroDivisionError
    with pytest.raises(WorkerError), relay.client(relay.refuse(503)).run("o", "named"):
        pass


def test_a_file_streams_both_ways_in_constant_memory(fresh, face, tmp_path):
    run, wait = fresh, face[1]
    (tmp_path / "sent").write_bytes(os.urandom(MIB - 1) * 48)
    wait(run.exec(["true"]))
    tracemalloc.start()
    try:
        wait(run.upload("f", tmp_path / "sent"))
        wait(run.download("f", tmp_path / "got"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (filecmp.cmp(tmp_path / "sent", tmp_path / "got", shallow=False), peak < 12 * MIB) == (True, True)


def test_an_upload_takes_a_pipe_or_the_rest_of_a_file_and_starts_over_for_each_attempt(relay):
    run = relay.client(relay.refuse(429), relay.lose_the_answer, retry_seconds=30).run("o")
    with subprocess.Popen(["echo", "piped"], stdout=subprocess.PIPE) as echo:
        run.upload("pipe", echo.stdout)
    assert relay.bodies == [b"piped\n"] * 3
    (rest := io.BytesIO(b"head rest")).seek(5)
    run.upload("rest", rest)
    assert (run.read("pipe"), run.read("rest")) == (b"piped\n", b"rest")


def test_an_upload_that_cannot_work_says_why(stack, tmp_path):
    class Shrinking(io.BytesIO):
        def seek(self, offset):
            self.truncate(1)
            return super().seek(offset)

    run = stack.connect().run("o")
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(1 << 40)
    for content, said in (
        (tmp_path / "huge", "larger than"),
        (tmp_path, "Is a directory"),
        (io.StringIO("text"), "open it with 'rb'"),
        (Shrinking(b"ab"), "shrank"),
    ):
        with pytest.raises(InputError, match=said):
            run.upload("f", content)
    # The worker answers this one without reading it.
    with pytest.raises(OperationFailed, match="limit_above_ceiling"):
        run.write("f", bytes(32 * MIB), limits={"workspaceOutputMaxBytes": 1 << 40})
    assert run.list() == []


@pytest.mark.parametrize("content", [b"forged!", b"genuine and more", b"genuin"])
def test_a_download_that_is_not_the_signed_file_replaces_nothing(relay, tmp_path, content):
    run = relay.client(ledger=tmp_path / "ledger").run("o")
    run.write("f", b"genuine")
    (folder := tmp_path / "out").mkdir()
    (folder / "f").write_text("old")
    relay.script += [relay.forward, lambda turn: turn.answer(200, content)]
    with pytest.raises(EvidenceRejected, match="download_mismatch"):
        run.download("f", folder / "f")
    assert (os.listdir(folder), (folder / "f").read_text()) == (["f"], "old")
    assert [row.outcome for row in run.client.ledger.rows()] == ["succeeded", "unsandboxed"]


def test_a_download_leaves_a_private_file_private(run, tmp_path):
    run.write("f", b"secret")
    (tmp_path / "f").touch(0o600)
    run.download("f", tmp_path / "f")
    assert ((tmp_path / "f").read_bytes(), (tmp_path / "f").stat().st_mode & 0o777) == (b"secret", 0o600)


def test_a_download_never_replaces_what_is_not_a_file(relay, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(InputError, match="not a regular file"):
        relay.client().run("o").download("f", tmp_path / "fifo")


def test_a_download_that_breaks_starts_over(relay, tmp_path):
    def break_off(turn):
        assert turn.body
        turn.begin(200, "application/octet-stream", Content_Length=3 * MIB)
        turn.wfile.write(bytes(2 * MIB))
        turn.close_connection = True

    run, content = relay.client(retry_seconds=30).run("o"), os.urandom(3 * MIB)
    run.write("f", content)
    relay.script += [relay.forward, break_off]
    run.download("f", tmp_path / "f")
    assert ((tmp_path / "f").read_bytes() == content, relay.script) == (True, [])


def test_output_arrives_while_the_program_runs(fresh, face, processes_with):
    def let_it_go_on(piece):
        if not any(shown.values()):
            os.kill(*processes_with(mark), signal.SIGUSR1)
        shown[piece.stream] += piece.data

    async def awaited(piece):
        await asyncio.sleep(0)
        let_it_go_on(piece)

    (kind, wait), mark, shown = face, secrets.token_hex(8), {"stdout": b"", "stderr": b""}
    source = (
        "import os, signal; signal.pthread_sigmask(signal.SIG_BLOCK, [10]); os.write(1, b'first \\xff')\n"
        "signal.sigwait([10]); os.write(2, b'oops'); os.write(1, 'é'.encode() * 1000)"
    )
    callback = awaited if kind is AsyncClient else let_it_go_on
    result = wait(fresh.exec(["python3", "-c", source, mark], on_output=callback, limits={"stdioMaxBytes": 100}))
    assert (result.status, result.stdout_truncated) == ("ok", True)
    assert shown == {"stdout": result.stdout_bytes, "stderr": b"oops"}


def test_a_stream_that_a_restart_cuts_short_ends_interrupted(own_stack):
    def restart(piece):
        stack.processes["supervisor"].kill()
        stack.processes["supervisor"].communicate()
        stack.start("supervisor")

    stack = own_stack(poolSize=0)
    stack.connect()
    run = Client.for_development(stack.url, stack.token, retry_seconds=60).run("o")
    result = run.exec(["python3", "-c", "import os, time; os.write(1, b'x'); time.sleep(60)"], on_output=restart)
    assert (result.status, result.reason, result.stdout) == ("error", "interrupted", "")


def test_a_limit_that_cuts_a_character_in_two_is_no_mismatch(stack):
    shown = []
    result = stack.connect().run("o").exec(["echo", "é€😀"], on_output=shown.append, limits={"stdioMaxBytes": 8})
    assert "".join(piece.data.decode() for piece in shown) == result.stdout == "é€"


def test_each_byte_is_shown_once_however_often_the_stream_breaks(relay):
    problem = b'event: problem\ndata: {"title": "", "status": 503, "detail": "", "errors": []}\n\n'
    script = [relay.stream(b"ab", None), lambda turn: turn.answer(200, problem, "text/event-stream")]
    script += [relay.stream(b"a", None), relay.stream(b"abcd", {})]
    shown = []
    relay.client(*script, retry_seconds=30).run("o").exec(["echo", "abcdef"], on_output=shown.append)
    assert [piece.data for piece in shown] == [b"ab", b"cd", b"ef\n"]


@pytest.mark.parametrize("live", [b"forged", b"real\nand more"])
def test_live_output_that_the_signed_result_does_not_bear_out_is_rejected(relay, live):
    with pytest.raises(EvidenceRejected, match="live_output_mismatch"):
        relay.client(relay.stream(live, {})).run("o").exec(["echo", "real"], on_output=lambda piece: None)


@given(st.lists(st.integers(0, 70)))
def test_events_are_the_same_however_their_bytes_are_split(cuts):
    data = b": hello\n\nevent: stdout\r\ndata: 1\r\n\r\nevent:result\ndata:a\ndata:b\n\nevent: cut"
    events, bounds = Events(100, 100), [0, *sorted(cuts), len(data)]
    found = [event for start, end in itertools.pairwise(bounds) for event in events.feed(data[start:end])]
    assert [(name, body.split()) for name, body in found] == [("stdout", [b"1"]), ("result", [b"a", b"b"])]


def test_an_event_with_many_values_is_refused_before_it_is_parsed():
    event = b"[" + b"{}," * 100_000 + b"0]"
    tracemalloc.start()
    try:
        with pytest.raises(EvidenceRejected, match="live_output_mismatch"):
            Transcript(100).add("stdout", event)
        assert tracemalloc.get_traced_memory()[1] < len(event)
    finally:
        tracemalloc.stop()
