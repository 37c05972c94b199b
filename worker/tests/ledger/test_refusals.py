"""What the ledger keeps of a request that the gate refused, and of any request's payload."""

import asyncio
import threading

import pytest

from hw_client import AsyncClient, Client, InputError, Ledger
from hw_supervisor import manifests

pytestmark = pytest.mark.xdist_group("ledger")
on_sqlite = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


def test_each_refusal_has_one_redacted_row_and_nothing_is_sent(relay, ledger, face, tmp_path):
    (manifest := tmp_path / "manifest.toml").write_bytes(manifests.shipped("development"))
    kind, wait = face
    client = relay.client(kind=kind, ledger=ledger, manifest=manifest)
    run = client.run("acme", "r", "alice")
    valid = run.prepare("exec_argv", {"argv": ["true"]})
    requests = [
        (lambda: wait(run.exec(["sh", "-c", "ls"], op_id="p")), "gate_raw_shell", ["args.argv"]),
        (lambda: wait(run.exec(["dd"])), "gate_not_in_manifest", ["args.argv"]),
        (lambda: run.prepare("exec_argv", {"argv": ["true"]}, env={}), "gate_environment", ["env"]),
        (lambda: wait(run.send(valid.model_copy(update={"op_id": "\0"}))), "gate_invalid", ["opId"]),
        (lambda: client.prepare({"cmd": "ls", "orgId": 1, "args": 2}), "gate_raw_shell", ["cmd"]),
        (lambda: wait(client.dispatch(valid.to_wire() | {"unheardOf": 1})), "gate_invalid", []),
    ]
    for request, _, _ in requests:
        with pytest.raises(InputError):
            request()
    rows = list(ledger.rows(outcome="blocked"))
    assert [(row.reason, row.payload_metadata["request"]["refusedFields"]) for row in rows] == [
        (reason, fields) for _, reason, fields in requests
    ]
    assert (rows[0].key, rows[0].op, rows[0].specialist_id) == ("acme/r/p", "exec_argv", "alice")
    assert (rows[0].payload_metadata["request"]["argvCount"], rows[3].key, rows[4].key) == (3, "acme/r/", "//")
    found = ledger.verify([], require_chained=True)
    assert (found.faults, found.without_result, relay.peers) == ([], 6, [])


@on_sqlite
def test_a_dispatch_with_no_canonical_form_is_a_refusal(relay, ledger):
    with pytest.raises(InputError, match="RFC 8785"):
        relay.client(ledger=ledger).run("o").dispatch("custom", {"sizeBytes": 2**60})
    assert [row.payload_metadata["request"] for row in ledger.rows()] == [{"refusedFields": ["args"]}]


@on_sqlite
def test_a_sessions_refusals_have_rows_with_its_ids(stack, stack_policy, ledger):
    run = Client.for_development(stack.url, stack.token, ledger=ledger).run("o", "r")
    with pytest.raises(InputError):
        run.session(op_id="never", runtime="../x")
    with run.session(op_id="s") as session:
        for call in (lambda: session.exec("ls"), lambda: session.start(["sh"]), lambda: session.python(1)):
            with pytest.raises(InputError):
                call()
    assert [(row.op_id, row.op, row.reason) for row in ledger.rows(outcome="blocked")] == [
        ("never", "session", "gate_invalid"),
        ("s", "session.exec", "gate_raw_shell"),
        ("s", "session.start", "gate_raw_shell"),
        ("s", "session.python", "gate_invalid"),
    ]
    assert ledger.verify(stack_policy.trusted_keys).faults == []


@on_sqlite
def test_a_subclass_that_prepares_records_a_refusal_once(relay, ledger):
    class Own(Client):
        def prepare(self, request):
            return super().prepare(request)

    with pytest.raises(InputError):
        relay.client(kind=Own, ledger=ledger).run("o").exec(["sh"])
    assert len(list(ledger.rows())) == 1


@on_sqlite
def test_the_async_client_records_a_refusal_off_its_event_loop(relay, ledger, monkeypatch):
    threads = []
    monkeypatch.setattr(Ledger, "record_refusal", lambda *_: threads.append(threading.current_thread()))
    with pytest.raises(InputError):
        asyncio.run(relay.client(kind=AsyncClient, ledger=ledger).run("o").exec(["sh"]))
    assert [thread is threading.current_thread() for thread in threads] == [False]


@pytest.mark.parametrize("broken", ["/dev/null/ledger", "mysql://db"])
def test_a_ledger_that_fails_does_not_hide_the_refusal(relay, broken):
    with pytest.raises(InputError, match="no raw shell") as refusal:
        relay.client(ledger=broken).run("o").exec(["sh"])
    assert refusal.value.__notes__[0].startswith("The ledger has no row for this refusal")


@on_sqlite
def test_a_row_has_the_sizes_of_its_request_and_its_result(relay, ledger):
    run = relay.client(ledger=ledger).run("o")
    source = "open('f', 'w').write(input()); print('x' * 5000)"
    run.exec(["python3", "-c", source], stdin="hello", limits={"stdioMaxBytes": 4096})
    run.read("f")
    lost = run.prepare("exec_argv", {"argv": ["true"]}, storeId="elsewhere")
    run.client.dispatch(lost)
    program, read, denied = ledger.rows()
    plain = {"stdoutTruncated": False, "stderrTruncated": False, "outputBytes": 0, "skippedOutputCount": 0}
    assert program.payload_metadata == {
        "request": {"argvCount": 3, "stdinBytes": 5},
        "result": plain | {"stdoutTruncated": True, "outputBytes": 5},
    }
    assert read.payload_metadata["result"].items() >= {"sizeBytes": 5}.items()
    assert denied.payload_metadata["result"] == plain
    ledger.record_dispatch(lost, denied.dispatch_hash, "")
    assert next(ledger.rows(row_id=3)).payload_metadata == {"request": {"argvCount": 1}, "result": None}
