"""A released client shares a chained ledger with today's."""

import json
import shutil
from datetime import UTC, datetime

import pytest

from baseline import SAMPLES
from baseline.builds import TODAY
from hw_client import Client, InputError, Ledger

WRITER = """
import json, sys, hw_client, hw_client.ledger
assert not hasattr(hw_client.Ledger, "checkpoint")
client = hw_client.Client()
run = client.run("old")
run.exec(["true"])
for stored in sys.argv[1:]:
    client.dispatch(json.loads(stored))
"""


@pytest.fixture
def old(released, todays_worker, tmp_path):
    """Runs a command of a released client on the test's ledger."""
    variables = todays_worker.variables | {"SANDBOX_LEDGER": str(tmp_path / "ledger")}
    return lambda *argv: released.output(*argv, env=variables)


def test_a_released_client_goes_on_writing_and_its_rows_count_as_unchained(old, todays_worker, tmp_path):
    old("python", "-c", WRITER)
    with Client(todays_worker.url, todays_worker.token, todays_worker.policy, ledger=tmp_path / "ledger") as client:
        ledger, keys = client.ledger, client.policy.trusted_keys
        found = ledger.verify(keys)
        assert (found.faults, found.unchained, found.events) == ([], 1, 0)
        run = client.run("new")
        run.send(stored := run.prepare("exec_argv", {"argv": ["true"]}))
        with pytest.raises(InputError):
            run.exec(["sh"])
        held = ledger.checkpoint().checkpoint

        old("python", "-c", WRITER, stored.as_sent().decode())
        found = ledger.verify(keys, [held])
        assert (found.faults, found.unchained, len(found.changed_outside)) == ([], 3, 1)
        assert ", 0 failed, 1 without a result" in old("hw-sandbox", "ledger", "verify")
        assert ledger.prune(datetime.now(UTC)) == 4
        assert ledger.verify(keys, [held]).faults == []


def test_a_released_ledger_is_verified_without_a_write_and_exported_whole(tmp_path, missing_from):
    file = shutil.copyfile(SAMPLES / "ledger.sqlite3", tmp_path / "ledger")
    recorded = [json.loads(line) for line in (SAMPLES / "ledger-rows.jsonl").read_text().splitlines()]
    verified = TODAY.output("hw-sandbox", "ledger", "verify", "--ledger", file, "--policy", SAMPLES / "policy.toml")
    assert f"\n{len(recorded)} unchained" in verified
    exported = map(json.loads, TODAY.output("hw-sandbox", "ledger", "export", "--ledger", file).splitlines())
    assert missing_from([row | {"receipt": bool(row["receipt"])} for row in exported], recorded[::-1]) == []
    assert file.read_bytes() == (SAMPLES / "ledger.sqlite3").read_bytes()
    with Ledger(file) as ledger:
        assert ledger.checkpoint()[1:] == (len(recorded), 0)
