"""A session's calls in the ledger."""

import json

import pytest

from hw_client import Client, LedgerError


@pytest.fixture
def audit(stack, ledger, location, command, tmp_path):
    """Has a session of five calls in the ledger, and runs a `ledger` command on that."""
    client = Client.for_development(stack.url, stack.token, ledger=ledger)
    with client.run("acme").session(op_id="s") as s:
        s.python("print('top secret')")
        s.python("1 / 0")
        s.exec(["gdb"])
    (tmp_path / "policy").write_bytes(client.policy.to_json())
    return lambda *words: command(
        "hw-sandbox", "ledger", *words, "--ledger", location, env={"SANDBOX_POLICY": str(tmp_path / "policy")}
    )


def test_each_call_has_a_redacted_row(audit, ledger, sql):
    assert sql("SELECT max(version) FROM sandbox_ledger_versions") == [(1,)]  # or the first release would refuse it
    rows = [json.loads(line) for line in audit("calls", "--json").stdout.splitlines()]
    assert [(row["callNumber"], row["call"], row["outcome"]) for row in rows] == [
        *((1, "open", "succeeded"), (2, "python", "succeeded"), (3, "python", "failed")),
        *((4, "exec", "blocked"), (5, "close", "succeeded")),
    ]
    assert {row["dispatchHash"] for row in rows} == {row.dispatch_hash for row in ledger.rows()}
    assert (rows[1]["stdoutBytes"], "secret" in str(rows), b"python_error" in audit("calls").stdout) == (
        11,
        False,
        True,
    )
    done = audit("verify")
    assert (done.returncode, b"5 calls" in done.stdout) == (0, True)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM sandbox_ledger_calls WHERE call_number = 3",
        "DELETE FROM sandbox_ledger_calls WHERE call_number = 5",
        "DELETE FROM sandbox_ledger_calls",
        "DELETE FROM sandbox_ledger",
        "UPDATE sandbox_ledger_calls SET outcome = 'succeeded' WHERE call_number = 3",
        "UPDATE sandbox_ledger_calls SET receipt = NULL WHERE call_number = 5",
        "UPDATE sandbox_ledger_calls SET receipt = (SELECT receipt FROM sandbox_ledger) WHERE call_number = 5",
        "UPDATE sandbox_ledger SET receipt = (SELECT receipt FROM sandbox_ledger_calls WHERE call_number = 5)",
    ],
)
@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_verify_finds_a_call_that_is_missing_or_altered(audit, sql, statement):
    sql(statement)
    assert audit("verify").returncode == 1


def test_a_ledger_without_sessions_has_no_calls(ledger):
    assert list(ledger.calls()) == []


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_an_answer_that_the_ledger_refused_is_recorded_before_the_next_call(stack, ledger, sql):
    with Client.for_development(stack.url, stack.token, ledger=ledger).run("acme").session() as s:
        sql("CREATE TRIGGER stuck BEFORE UPDATE ON sandbox_ledger_calls BEGIN SELECT RAISE(FAIL, 'no'); END")
        for code in ("1", "2"):
            with pytest.raises(LedgerError) as failure:
                s.python(code)
            assert failure.value.call.results == [{"text/plain": "1"}]
        sql("DROP TRIGGER stuck")
    assert [row.outcome for row in ledger.calls()] == ["succeeded"] * 3
