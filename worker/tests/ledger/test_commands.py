"""`hw-sandbox ledger checkpoint`, `verify`, `prune` and `export`, and the filters by time."""

import json
import re
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest

from hw_client import Client, InputError, LedgerError
from hw_client.ledger import chain

pytestmark = [pytest.mark.xdist_group("ledger"), pytest.mark.filterwarnings("ignore:Cyclopts application invoked")]
on_sqlite = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


@pytest.fixture
def run(stack, ledger):
    made = Client.for_development(stack.url, stack.token, ledger=ledger).run("o")
    made.exec(["true"], op_id="first")
    return made


def lines(answer):
    assert answer[0] == 0, answer
    return [json.loads(line) for line in answer[1].splitlines()]


@on_sqlite
def test_a_checkpoint_is_held_through_a_prune_and_finds_what_follows(run, hw_ledger, as_released, sql, tmp_path):
    with as_released():
        run.exec(["true"])
    assert "1 unchained rows are not covered" in hw_ledger("checkpoint", "--read-only")[2]
    assert hw_ledger("verify", "--require-chained")[0] == 1
    status, printed, said = hw_ledger("checkpoint")
    assert (status, json.loads(printed)["checkpointVersion"], "adopted 1 unchained" in said) == (0, 1, True)
    (held := tmp_path / "checkpoint").write_text(printed)
    status, printed, _ = hw_ledger("verify", "--checkpoint", held, "--checkpoint", held, "--require-chained")
    assert (status, "\n1 unchained" in printed, "holds for 3 of 3 events" in printed) == (0, True, True)
    assert hw_ledger("prune", "--before", datetime.now(UTC).isoformat()) == (0, "pruned 2 rows\n", "")
    status, printed, _ = hw_ledger("verify", "--checkpoint", held)
    assert (status, "were pruned, 2 since the checkpoint" in printed) == (0, True)
    assert [hw_ledger("verify", "--retention-days", days)[0] for days in (0, 1)] == [0, 1]
    assert hw_ledger("verify", "--org", "o")[0] == 2
    sql("DELETE FROM sandbox_ledger_events WHERE sequence > 2")
    status, printed, _ = hw_ledger("verify", "--checkpoint", held)
    assert (status, "cut short" in printed, "holds" in printed) == (1, True, False)
    status, printed, said = hw_ledger("checkpoint")
    assert (status, json.loads(printed)["sequence"], "already shows tampering" in said) == (1, 2, True)
    assert hw_ledger("prune", "--before", datetime.now(UTC).isoformat(), "--force")[0] == 0
    assert "1 prunes were forced" in hw_ledger("verify")[1]


@on_sqlite
def test_a_checkpoint_that_cannot_adopt_names_the_way_out(run, ledger, as_released, sql):
    with as_released():
        run.exec(["true"])
    sql("CREATE TRIGGER stuck BEFORE INSERT ON sandbox_ledger_events BEGIN SELECT RAISE(FAIL, 'no'); END")
    with pytest.raises(LedgerError, match="--read-only"):
        ledger.checkpoint()


@on_sqlite
def test_a_checkpoint_file_works_however_it_was_saved_or_says_what_is_wrong(run, hw_ledger, tmp_path):
    def verify(data):
        (tmp_path / "file").write_bytes(data)
        return hw_ledger("verify", "--checkpoint", tmp_path / "file")

    held = json.loads(hw_ledger("checkpoint")[1])
    text = json.dumps(held, indent=2).replace("\n", "\r\n") + "\r\n"
    assert [verify(text.encode(encoding))[0] for encoding in ("utf-8", "utf-8-sig", "utf-16")] == [0, 0, 0]
    for data, cause in {
        b"\r\n": "is empty",
        b"[]": "is not a checkpoint",
        text[:40].encode(): "not valid JSON",
        json.dumps(held | {"checkpointVersion": 2}).encode(): "upgrade humanwork-sandbox",
        json.dumps(held | {"takenAt": "0001-01-01T00:00:00Z"}).encode(): "takenAt: should be a time",
        json.dumps(held | {"takenAt": "\x1b"}).encode(): "takenAt: should be a time",
    }.items():
        status, _, said = verify(data)
        assert (status, cause in said, str(tmp_path / "file") in said) == (2, True, True), said


@on_sqlite
def test_a_bad_time_is_refused_and_nothing_is_deleted(run, ledger, hw_ledger):
    for words, cause in {
        ("list", "--since", "yesterday"): "--since: 'yesterday' is not a time",
        ("calls", "--until", "0001-01-01T00:00+05:00"): "out of range",
        ("export", "--since", "2030-01-02", "--until", "2030-01-01"): "swap them",
        ("export", "--events", "--org", "o"): "leave out the filters",
        ("prune", "--before", "9000-01-01"): "in the future",
    }.items():
        status, printed, said = hw_ledger(*words)
        assert (status, printed, cause in said) == (2, "", True), said
    with pytest.raises(InputError, match="no time zone"):
        ledger.prune(datetime(2020, 1, 1))
    assert len(list(ledger.rows())) == 1


def test_rows_and_calls_are_exported_and_chosen_by_time(run, ledger, hw_ledger, monkeypatch):
    monkeypatch.setattr(chain, "_PAGE_ROWS", 2)
    with run.session(op_id="second") as session:
        call = session.python("1")
    edge = list(ledger.rows())[1].dispatched_at
    exported = lines(hw_ledger("export"))
    assert [(line["exportVersion"], line["type"]) for line in exported] == [(1, "operation")] * 2 + [(1, "call")] * 3
    assert exported[0] == {"exportVersion": 1, "type": "operation"} | json.loads(hw_ledger("show", 1)[1])
    assert exported[3]["payloadMetadata"]["request"] == {"codeBytes": 1}
    assert exported[3]["payloadMetadata"]["result"]["answerBytes"] > 0
    for time in (edge.astimezone(timezone(timedelta(hours=-7))).isoformat(), edge.replace(tzinfo=None).isoformat()):
        assert lines(hw_ledger("export", "--since", time)) == exported[1:]
        assert lines(hw_ledger("export", "--until", time)) == exported[:1]
    assert [row["opId"] for row in lines(hw_ledger("list", "--json", "--since", time))] == ["second"]
    assert [len(lines(hw_ledger("calls", "--json", flag, time))) for flag in ("--since", "--until")] == [3, 0]
    assert lines(hw_ledger("export", "--org", "another")) == []
    ledger.record_call_result(call)  # again, as a client does that has missed the answer to its commit
    assert hw_ledger("verify", "--require-chained")[0] == 0


@on_sqlite
def test_the_manuals_example_hashes_the_exported_events_up_to_the_checkpoint(run, hw_ledger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("events.jsonl").write_text(hw_ledger("export", "--events")[1])
    page = (Path(__file__).parents[3] / "docs/ledger.md").read_text()
    (source,) = (text for text in re.findall("```python\n(.*?)```", page, re.DOTALL) if "events.jsonl" in text)
    exec(source, names := {})
    assert names["previous"] == json.loads(hw_ledger("checkpoint")[1])["hash"]
    assert json.loads(names["event"]["body"])["eventVersion"] == 1
