"""Each released client shares a chained ledger with today's."""

import json
import shutil
import subprocess
from datetime import UTC, datetime

import pytest

from baseline import ROOT, SAMPLES, builds
from baseline.builds import TODAY
from hw_client import Client, InputError, Ledger

#: The release that added sessions, and their table of calls.
WITH_SESSIONS = "757cd3a"
WRITER = """
import json, sys, hw_client, hw_client.ledger
assert not hasattr(hw_client.Ledger, "checkpoint")
client = hw_client.Client()
run = client.run("old")
run.exec(["true"])
if hasattr(run, "session"):
    with run.session() as session:
        session.python("1")
for stored in sys.argv[1:]:
    client.dispatch(json.loads(stored))
"""


@pytest.fixture(params=[builds.COMMIT[:7], WITH_SESSIONS])
def old(request, released, todays_worker, tmp_path):
    """Runs a command of a released client on the test's ledger."""
    variables = todays_worker.variables | {"SANDBOX_LEDGER": str(tmp_path / "ledger")}
    if request.param == WITH_SESSIONS:
        archive = subprocess.check_output(["git", "-c", "core.autocrlf=false", "archive", WITH_SESSIONS], cwd=ROOT)
        subprocess.run(["tar", "--extract"], input=archive, cwd=tmp_path, check=True)
        variables["PYTHONPATH"] = ":".join(str(tmp_path / folder) for folder in ("spec", "worker", "supervisor"))
    return lambda *argv: released.output(*argv, env=variables)


def test_a_released_client_goes_on_writing_and_its_rows_count_as_unchained(old, todays_worker, tmp_path):
    old("python", "-c", WRITER)
    with Client(todays_worker.url, todays_worker.token, todays_worker.policy, ledger=tmp_path / "ledger") as client:
        ledger, keys = client.ledger, client.policy.trusted_keys
        written = len([*ledger.rows(), *ledger.calls()])
        found = ledger.verify(keys)
        assert (written in (1, 5), found.faults, found.unchained, found.events) == (True, [], written, 0)
        run = client.run("new")
        run.send(stored := run.prepare("exec_argv", {"argv": ["true"]}))
        with pytest.raises(InputError):
            run.exec(["sh"])
        held = ledger.checkpoint().checkpoint

        old("python", "-c", WRITER, stored.as_sent().decode())
        found = ledger.verify(keys, [held])
        assert (found.faults, found.unchained, len(found.changed_outside)) == ([], 2 * written + 1, 1)
        assert ", 0 failed, 1 without a result" in old("hw-sandbox", "ledger", "verify")
        assert ledger.prune(datetime.now(UTC)) == 2 * written + 2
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
