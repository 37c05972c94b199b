"""What the ledger records of each dispatch, and how a changed row is found."""

import base64
import contextlib
import hashlib
import itertools
import json
import logging
import secrets
import sqlite3
from pathlib import Path

import pytest

from hw_client import Client, EvidenceRejected, IdsTaken, InputError, Ledger, LedgerError, WorkerError
from hw_client.ledger import book, schema
from hw_spec.reasons import Reason

pytestmark = pytest.mark.xdist_group("ledger")


def outcomes(ledger):
    return [(row.outcome, row.reason) for row in ledger.rows()]


def test_every_dispatch_is_recorded_before_it_is_sent_and_has_one_outcome_after(relay, ledger, location):
    def look_then_forward(turn):
        with Ledger(location) as another:
            seen.extend(outcomes(another))
        turn.forward()

    def interrupt(piece):
        raise KeyboardInterrupt

    seen, run = [], relay.client(look_then_forward, ledger=ledger).run("o")
    run.exec(["true"])
    assert seen == [("pending", None)]
    run.exec(["false"])
    run.exec(["dd"])
    run.exec(["sleep", "60"], limits={"timeoutMs": 10})
    run.client.cancel("o", run.run_id, "overtaken")
    run.exec(["true"], op_id="overtaken")
    relay.script.append(relay.stream(stdout=b"1", result=None))
    with pytest.raises(KeyboardInterrupt):
        run.exec(["echo", "1"], on_output=interrupt)
    relay.script += [relay.forge(stdout="forged"), relay.refuse(429), relay.refuse(503), lambda turn: turn.answer(502)]
    for error in (EvidenceRejected, WorkerError, WorkerError, WorkerError):
        with pytest.raises(error):
            run.exec(["true"])
    assert outcomes(ledger) == [
        ("succeeded", None),
        ("failed", "exit_nonzero"),
        ("blocked", "executable_not_allowed"),
        ("failed", "timeout"),
        ("cancelled", "cancelled"),
        ("cancelled", "abandoned"),
        ("unsandboxed", None),
        ("blocked", "http_429"),
        ("failed", "http_503"),
        ("failed", "no_answer"),
    ]
    assert [row.faults(relay.policy.trusted_keys) for row in ledger.rows()] == [[]] * 10
    (forged,) = ledger.rows(outcome="unsandboxed")
    assert (forged.violations, forged.receipt) == ([{"code": "receipt_mismatch", "field": "stdout"}], None)


def test_a_refusal_after_an_attempt_that_may_have_run_is_a_failure(relay, ledger):
    busy = relay.refuse(429, Retry_After=99)
    for first in (relay.refuse(429), relay.lose_the_answer, relay.refuse(504)):
        with pytest.raises(WorkerError, match="429") as error:
            relay.client(first, busy, ledger=ledger, retry_seconds=30).run("o").exec(["true"])
    with pytest.raises(WorkerError, match="429"):
        relay.client(busy, ledger=ledger).dispatch(error.value.dispatch)
    assert outcomes(ledger) == [("blocked", "http_429"), ("failed", "http_429"), ("failed", "http_429")]


def test_a_denial_does_not_hide_an_earlier_attempt_that_got_no_answer(relay, ledger):
    def lost(client):
        return client.run("o").prepare("exec_argv", {"argv": ["true"]}, storeId="elsewhere")

    client = relay.client(relay.refuse(429), ledger=ledger, retry_seconds=30)
    client.dispatch(lost(client))
    relay.script.append(relay.refuse(502))
    client.dispatch(lost(client))
    client = relay.client(relay.refuse(502), ledger=ledger)
    with pytest.raises(WorkerError, match="502") as error:
        client.dispatch(lost(client))
    for _ in range(2):
        client.dispatch(error.value.dispatch)
    assert outcomes(ledger) == [("blocked", "run_store_lost")] * 3
    assert [row.may_have_run_before for row in ledger.rows()] == [False, True, True]


def test_a_full_disk_gives_way_to_the_result_of_a_later_attempt(own_stack, ledger):
    stack = own_stack(storesMaxBytes=1 << 20, orgSharePercent=100)
    stack.connect()
    client = Client.for_development(stack.url, stack.token, ledger=ledger)
    hog = client.run("o")
    hog.write("f", bytes(1_000_000))
    assert any(hog.exec(["true"]).reason == "host_disk_full" for _ in range(100))
    dispatch = client.run("o").prepare("exec_argv", {"argv": ["true"]})
    assert client.dispatch(dispatch).reason == "host_disk_full"
    hog.close()
    assert client.dispatch(dispatch).status == "ok"
    assert outcomes(ledger)[-2] == ("succeeded", None)


def test_a_damaged_time_fails_its_own_row_alone_also_in_a_read_only_copy(relay, tmp_path):
    with Ledger(file := tmp_path / "ledger") as ledger:
        run = relay.client(ledger=ledger).run("o")
        for _ in range(3):
            run.exec(["true"])
    with contextlib.closing(sqlite3.connect(file)) as editor, editor:
        editor.execute("UPDATE sandbox_ledger SET settled_at = 'yesterday' WHERE id = 1")
        editor.execute("UPDATE sandbox_ledger SET dispatched_at = CAST(x'ff' AS TEXT) WHERE id = 2")
    file.chmod(0o444)
    tmp_path.chmod(0o555)  # which stops an ordinary user, and not root
    with Ledger(file, create=False) as ledger:
        rows = list(ledger.rows())
    tmp_path.chmod(0o700)
    assert [row.faults(relay.policy.trusted_keys) for row in rows] == [["one of its times is damaged"]] * 2 + [[]]
    assert rows[0].to_wire()["settledAt"] == "yesterday"


def test_a_row_without_a_receipt_may_have_only_a_known_outcome(relay, ledger, sql):
    ledger.record_dispatch(relay.client().run("o").prepare("run_close", {}), "hash", "")
    for outcome in ("succeeded", "succeeded ", "Succeeded", "ok"):
        sql(schema.LEDGER.update().values(outcome=outcome))
        assert next(ledger.rows()).faults([]) == ["it has no receipt for its outcome"]


def test_files_listing_and_closing_have_rows_like_any_operation(relay, ledger, tmp_path):
    with relay.client(ledger=ledger).run("o") as run:
        run.write("a", "small")
        run.upload("b", __file__)
        run.read("a")
        run.download("b", tmp_path / "b")
        run.list()
    ops = ["artifact_write", "artifact_upload", "artifact_read", "artifact_download", "artifact_list", "run_close"]
    assert [(row.op, row.outcome) for row in ledger.rows()] == [(op, "succeeded") for op in ops]


def test_a_cleanup_that_is_still_being_retried_is_in_the_row(relay, ledger):
    flags = {"processTreeReaped": True, "cgroupKilled": False, "cgroupRemoved": True, "workspaceTornDown": False}
    failure = {"status": "error", "reason": "cleanup_failed", "message": "The workspace is busy."}
    failure |= {"cleanup": flags | {"quotaReleased": True}, "cleanupRetry": {"cause": "EBUSY", "ttlSeconds": 3600}}
    run = relay.client(lambda turn: turn.answer(200, relay.signed(turn, **failure)), ledger=ledger).run("o")
    run.exec(["true"])
    run.exec(["true"])
    assert [row.cleanup_state for row in ledger.rows()] == ["retrying", "complete"]
    (row,) = ledger.rows(cleanup_retrying=True)
    assert (row.outcome, row.cleanup["workspaceTornDown"], row.cleanup_retry_seconds) == ("failed", False, 3600)
    assert row.to_wire()["cleanupRetryUntil"] > row.to_wire()["settledAt"]
    assert row.faults(relay.policy.trusted_keys) == []


def test_a_dispatch_that_is_sent_again_keeps_its_row_and_a_success_is_never_replaced(relay, ledger):
    run = relay.client(relay.refuse(503), relay.forward, relay.refuse(429), relay.forge(exitCode=1), ledger=ledger).run(
        "o"
    )
    dispatch = run.prepare("exec_argv", {"argv": ["true"]})
    history = []
    for _ in range(5):
        with contextlib.suppress(WorkerError, EvidenceRejected):
            run.send(dispatch)
        history += [(row.outcome, bool(row.violations)) for row in ledger.rows()]
    assert history == [("failed", False), *[("succeeded", False)] * 2, *[("succeeded", True)] * 2]
    with pytest.raises(IdsTaken, match="store what prepare"):
        run.exec(["true"], op_id=dispatch.op_id)
    assert outcomes(ledger) == [("succeeded", None), ("blocked", "http_409")]


NO_SANDBOX = {"limits": None, "exit_code": None}
DENIED = NO_SANDBOX | {"status": "denied", "reason": "unknown_runtime"}
NEVER_STARTED = NO_SANDBOX | {"status": "error", "reason": "internal_error"}
INTERRUPTED = NO_SANDBOX | {"status": "error", "reason": "interrupted"}
EXPIRED = NO_SANDBOX | {"status": "error", "reason": "result_expired"}
HALF_BUILT = {"status": "error", "reason": "internal_error", "exit_code": None}
TIMED_OUT = {"status": "timeout", "reason": "timeout", "exit_code": None}
DIED_AFTER_ITS_EXIT = {"status": "error", "reason": "sandbox_died"}


def test_of_two_verified_results_the_row_keeps_the_one_that_shows_more_of_what_ran(relay, ledger):
    run = relay.client().run("o")
    ok, dispatch = run.exec(["true"]), run.prepare("run_close", {})
    ranks = [[DENIED], [NEVER_STARTED], [INTERRUPTED, HALF_BUILT], [TIMED_OUT, DIED_AFTER_ITS_EXIT], [{}]]
    endings = [(rank, ending) for rank, equals in enumerate(ranks) for ending in equals]
    expected = []
    for (rank, first), (later_rank, later) in itertools.product(endings, [*endings, (2, EXPIRED)]):
        name = str(len(expected))
        for ending in (first, later):
            ledger.record_dispatch(dispatch, name, "")
            result = ok.model_copy(update=ending | {"reason": ending.get("reason") and Reason(ending["reason"])})
            ledger.record_result(name, result)
        kept = later if later_rank > rank else first
        expected.append((kept.get("reason"), kept.get("limits", True) is None))
    assert [(row.reason, row.limits is None) for row in ledger.rows()] == expected


def test_a_signed_failure_gives_way_when_the_dispatch_then_runs(relay, ledger):
    failure = {"status": "error", "reason": "internal_error", "message": "Too many open files.", "exitCode": None}

    def fail(turn):
        turn.answer(200, relay.signed(turn, **failure))

    run, history = relay.client(fail, relay.forward, fail, ledger=ledger).run("o"), []
    dispatch = run.prepare("exec_argv", {"argv": ["true"]})
    for _ in range(3):
        run.send(dispatch)
        history += outcomes(ledger)
    assert history == [("failed", "internal_error"), ("succeeded", None), ("succeeded", None)]
    assert next(ledger.rows()).faults(relay.policy.trusted_keys) == []


def test_a_result_that_is_replaced_leaves_a_mark_if_it_may_have_run(relay, ledger):
    run = relay.client().run("o")
    ok, dispatch = run.exec(["true"]), run.prepare("run_close", {})
    for name, ending in enumerate((DENIED, TIMED_OUT)):
        ledger.record_dispatch(dispatch, str(name), "")  # two senders at once
        for result in (ok.model_copy(update=ending | {"reason": Reason(ending["reason"])}), ok):
            ledger.record_result(str(name), result)
    assert [(row.outcome, row.may_have_run_before) for row in ledger.rows()] == [
        ("succeeded", False),
        ("succeeded", True),
    ]


def test_no_secret_reaches_the_database_or_a_log(
    request, relay, stack, ledger, location, password, sql, caplog, tmp_path
):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "sqlalchemy.engine")
    secret = "s3cret" + secrets.token_hex(9)
    run = relay.client(relay.refuse(429), ledger=ledger, retry_seconds=5).run("o")
    (tmp_path / secret).write_text(secret)
    run.write(secret, secret)
    run.upload(f"up/{secret}", tmp_path / secret)
    run.download(secret, tmp_path / "copy")
    assert (run.read(secret), run.list(secret)[0].path) == (secret.encode(), secret)
    source = "import os, sys; s = input(); print(s); open(s, 'w').write(s); os.symlink('/', s + '.link'); sys.exit(s)"
    result = run.exec(["python3", "-c", source, secret], secret, on_output=lambda piece: None, nonce=secret)
    assert result.stdout == result.stderr == secret + "\n"
    assert secret in run.exec([secret]).message
    run.exec(["true"], cwd=f"input/{secret}")
    lies = dict.fromkeys((secret, "status", "reason", "mode", "sandboxBackend", "opId", "supervisorVersion"), secret)
    lies |= {"limits": {secret: secret}, "receipt": {"payload": secret}}
    problem = json.dumps({"title": secret, "status": 400, "detail": secret, "errors": []}).encode()
    relay.script += [relay.forge(**lies), lambda turn: turn.answer(400, problem)]
    for error in (EvidenceRejected, WorkerError):
        with pytest.raises(error, match=secret):
            run.exec(["true"])
    for fields in ({"op_id": f"{secret}/"}, {secret: secret}, {"limits": {secret: 1}}, {"env": {secret: secret}}):
        with pytest.raises(InputError):
            run.exec([f"echo {secret}"] if "env" in fields else ["echo", secret], **fields)
    run.close()

    rows = list(ledger.rows())
    haystacks = [repr(sql("SELECT * FROM sandbox_ledger")).encode(), caplog.text.encode(), stack.log.read_bytes()]
    haystacks[0] += repr(sql("SELECT * FROM sandbox_ledger_events")).encode()
    haystacks += [base64.b64decode(row.receipt["payload"]) for row in rows if row.receipt]
    if location.startswith("postgresql"):
        haystacks.append(Path(request.getfixturevalue("postgres")[0], "log").read_bytes())
    else:
        haystacks.append(b"".join(path.read_bytes() for path in Path(location).parent.iterdir()))
    assert len(rows) == 15
    assert all(run.run_id.encode() in haystack for haystack in haystacks), "a search that cannot find is no search"
    plain = secret.encode()
    needles = [plain, base64.b64encode(plain), hashlib.sha256(plain).hexdigest().encode(), stack.token.encode()]
    assert [needle for needle in [*needles, password.encode()] for haystack in haystacks if needle in haystack] == []


def test_a_ledger_that_fails_stops_the_dispatch_or_withholds_the_acknowledgement(relay, ledger, sql):
    def break_the_ledger(turn):
        sql("ALTER TABLE sandbox_ledger RENAME TO moved")
        turn.forward()

    run = relay.client(break_the_ledger, ledger=ledger).run("o")
    with pytest.raises(LedgerError) as after:
        run.exec(["echo", "ran"])
    with pytest.raises(LedgerError) as before:
        run.exec(["true"])
    assert (after.value.result.stdout, before.value.result, len(relay.peers)) == ("ran\n", None, 1)
    sql("ALTER TABLE moved RENAME TO sandbox_ledger")
    relay.script.append(lambda turn: (sql("DROP TABLE sandbox_ledger"), turn.answer(200, b"{}")))
    with pytest.raises(EvidenceRejected, match="Its row is still pending"):
        run.exec(["true"])


def test_a_change_to_any_signed_column_is_found(relay, ledger, sql):
    relay.client(ledger=ledger).run("o").exec(["false"])
    ((row,), keys) = ledger.rows(), relay.policy.trusted_keys
    unsigned = {"id", "op", "runtime", "specialist_id", "worker", "dispatched_at", "settled_at", "violations"}
    unsigned |= {"standing", "may_have_run_before", "stdout_bytes", "stderr_bytes", "output_count"}
    changes = [(c.name, {"BIGINT": 777_777, "JSON": {}}.get(str(c.type), "succeeded")) for c in schema.LEDGER.columns]
    for name, value in [*changes, ("receipt", None), ("receipt", row.receipt | {"payload": "e30="})]:
        if name not in unsigned:
            sql(schema.LEDGER.update().values({name: value}))
            assert next(ledger.rows()).faults(keys), name
            sql(schema.LEDGER.update().values({name: getattr(row, name)}))
    assert next(ledger.rows()).faults(keys) == []
    assert "receipt_untrusted" in row.faults([relay.key.public])[0]


def test_rows_come_in_pages_and_a_filter_is_only_text(relay, ledger, monkeypatch):
    monkeypatch.setattr(book, "_PAGE_ROWS", 2)
    for number in range(5):
        ledger.record_dispatch(relay.client().run("o").prepare("run_close", {}, op_id=f"p{number}"), str(number), "")
    assert [row.op_id for row in ledger.rows("o")] == ["p0", "p1", "p2", "p3", "p4"]
    assert [row.op_id for row in ledger.rows(newest_first=True)] == ["p4", "p3", "p2", "p1", "p0"]
    assert [row for org in ("' OR 1=1 --", "\0", "\udcff") for row in ledger.rows(org)] == []
