"""Each kind of tampering, and the honest writes that look like it."""

import contextlib
import dataclasses
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from hw_client import EvidenceRejected, InputError, Ledger, LedgerError, WorkerError
from hw_client.ledger import chain, events, upkeep
from hw_client.ledger.database import Database
from hw_client.ledger.events import PruneEvent, RowEvent, RowKey
from hw_client.ledger.schema import CALLS, EVENTS, LEDGER, OUTCOME_COLUMNS
from hw_spec.calls import CallRequest

pytestmark = pytest.mark.xdist_group("ledger")
#: For the rules that no database has a part in.
on_sqlite = pytest.mark.parametrize("location", ["sqlite"], indirect=True)

SUCCEEDED, FAILED, BLOCKED, LOST, REJECTED, PENDING, REFUSED = range(1, 8)
NO_RESULT = dict.fromkeys(OUTCOME_COLUMNS)


def now():
    return datetime.now(UTC)


def blocked(reason="http_403"):
    return NO_RESULT | {"outcome": "blocked", "reason": reason, "standing": 1, "settled_at": now()}


class Scene:
    """A ledger with a row of each kind, and what somebody who can write to its database can do."""

    def __init__(self, relay, ledger, location):
        self.relay, self.ledger, self.database = relay, ledger, Database(location)
        self.client = relay.client(ledger=ledger)
        self.dispatches, run = {}, self.client.run("o")
        steps = [relay.forward, relay.forward, relay.refuse(429), relay.refuse(503), relay.forge(exitCode=1)]
        for row_id, step in enumerate(steps, 1):
            self.dispatches[row_id] = run.prepare("exec_argv", {"argv": ["false" if row_id == FAILED else "true"]})
            self.send(row_id, step)
        self.dispatches[PENDING] = run.prepare("exec_argv", {"argv": ["true"]})
        ledger.record_dispatch(self.dispatches[PENDING], "unanswered", "")
        with pytest.raises(InputError):
            run.exec(["sh"])

    def send(self, row_id, step):
        self.relay.script.append(step)
        with contextlib.suppress(WorkerError, EvidenceRejected):
            self.client.dispatch(self.dispatches[row_id])

    def call(self, session="unanswered"):
        """Records a call that has no answer."""
        ids = {"org_id": "o", "run_id": "r", "op_id": "s", "previous": events.NO_HASH}
        request = CallRequest(**ids, schema_version=2, call_number=1, call="open", args={})
        self.ledger.record_call(request, "call", session)

    def verify(self, *checkpoints, **demands):
        return self.ledger.verify(self.relay.policy.trusted_keys, checkpoints, **demands)

    def faults(self, *checkpoints, **demands):
        return "\n".join(self.verify(*checkpoints, **demands).faults)

    def checkpoint(self, **options):
        return self.ledger.checkpoint(**options).checkpoint

    def sql(self, statement):
        with self.database.transaction() as connection:
            answer = connection.execute(sa.text(statement) if isinstance(statement, str) else statement)
            return answer.mappings().all() if answer.returns_rows else None

    def edit(self, row_id, values, table=LEDGER):
        self.sql(table.update().filter_by(id=row_id).values(values))

    def invent(self, **values):
        columns = {"org_id": "o", "run_id": "r", "op_id": "p", "op": "exec_argv", "worker": "", "dispatch_hash": "new"}
        insert = LEDGER.insert().values(columns | blocked() | {"dispatched_at": now()} | values)
        return self.sql(insert.returning(LEDGER.c.id))[0]["id"]

    def forge(self, row_id, kind="changed", row_type="operation", metadata=None, **lies):
        """Appends a well-linked event with the row's present state, or with lies in it."""
        with self.database.transaction() as connection:
            (stored,) = chain.stored_rows(connection, row_type, [row_id])
            state = dataclasses.replace(events.state_of(row_type, stored), **lies)
            event = RowEvent(event_version=1, kind=kind, at="", state=state, metadata=metadata)
            chain.append(connection, event, RowKey(row_type, row_id))

    def forge_prune(self, before):
        event = PruneEvent(event_version=1, kind="pruned", at="", before=events.exact_stamp(before), fault_count=0)
        with self.database.transaction() as connection:
            chain.append(connection, event)

    def relink(self):
        """Numbers and hashes the events again, as they are now."""
        links, previous = list(self.ledger.events()), events.NO_HASH
        self.sql(EVENTS.delete())
        for sequence, link in enumerate(links, 1):
            link = link._replace(sequence=sequence)
            previous = link.hash_after(previous)
            self.sql(EVENTS.insert().values(link._replace(hash=previous)._asdict()))


@pytest.fixture
def scene(relay, ledger, location):
    made = Scene(relay, ledger, location)
    yield made
    made.database.close()


def test_honest_writes_are_sound_and_a_checkpoint_holds_as_they_go_on(scene, relay, ledger):
    held = scene.checkpoint()
    for row_id in scene.dispatches:
        for step in (relay.refuse(429), relay.refuse(502), relay.forward, relay.forge(exitCode=9)):
            scene.send(row_id, step)
    ledger.record_no_result("unanswered", "failed", "no_answer")
    ledger.replace_unsent("unanswered", "older")
    scene.call("older")
    ledger.record_call_failure("call", WorkerError("lost"))
    found = scene.verify(held, scene.checkpoint(), require_chained=True)
    assert (found.faults, found.unchained, found.verified.total(), found.without_result) == ([], 0, 6, 2)


def test_an_edit_of_any_column_of_a_row_or_a_call_is_found(scene):
    scene.call()
    others = {"BIGINT": 777, "JSON": {"a": 1}, "BOOLEAN": True, "DATETIME": now() + timedelta(days=1), "TEXT": "x"}
    for table, row_id in ((LEDGER, SUCCEEDED), (LEDGER, PENDING), (CALLS, 1)):
        (stored,) = scene.sql(table.select().filter_by(id=row_id))
        for column in table.columns[1:]:
            scene.edit(row_id, {column.name: others[str(column.type)]}, table)
            found = scene.verify()
            if column.name == "may_have_run_before":  # just what a released client does when it sends it again
                assert (found.faults, found.unchained, found.changed_outside) == ([], 1, [f"row {row_id}"])
                assert "outside the chain" in scene.faults(require_chained=True)
            else:
                assert any(f"row {row_id}" in fault for fault in found.faults), column.name
            scene.edit(row_id, {column.name: stored[column.name]}, table)
    assert scene.faults(require_chained=True) == ""


@on_sqlite
def test_a_time_that_is_only_spelt_differently_is_found_since_it_could_escape_a_filter(scene):
    scene.sql("UPDATE sandbox_ledger SET dispatched_at = replace(dispatched_at, ' ', 'T') WHERE id = 1")
    assert "never changes" in scene.faults()


def test_a_deleted_row_or_call_is_found_also_through_a_filter(scene):
    scene.call()
    scene.sql(LEDGER.delete().filter_by(id=BLOCKED))
    scene.sql(CALLS.delete())
    scene.edit(LOST, {"org_id": "another"})
    assert scene.verify(org_id="o").faults == [
        "row 4: a column that never changes was changed",
        "call row 1: it was deleted",
        "row 3: it was deleted",
    ]


@on_sqlite
def test_rows_that_have_changed_places_are_found(scene):
    for old, new in ((BLOCKED, 99), (LOST, BLOCKED), (99, LOST)):
        scene.edit(old, {"id": new})
    assert [fault.split()[1] for fault in scene.verify().faults] == ["3", "4"]


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        ("DELETE FROM {} WHERE sequence = 3", "event 4 comes after event 2"),
        ("DELETE FROM {} WHERE sequence = 1", "event 2 comes after event 0"),
        ("UPDATE {} SET sequence = 0 WHERE sequence = 4", "event 0 comes after event 0"),
        ("UPDATE {} SET body = replace(body, 'argvCount\":1', 'argvCount\":2')", "event 1 does not match its hash"),
        ("UPDATE {} SET row_id = 2 WHERE sequence = 1", "event 1 does not match its hash"),
        ("UPDATE {} SET row_type = 'call' WHERE sequence = 1", "event 1 does not match its hash"),
        ("UPDATE {} SET body = x'ff', hash = 7 WHERE sequence = 12", "event 12 cannot be read"),
        ("UPDATE {} SET row_id = 'x' WHERE sequence = 12", "event 12 cannot be read"),
        ("DELETE FROM {} WHERE sequence = 12", "neither a receipt nor an event"),
    ],
)
@on_sqlite
def test_a_damaged_chain_is_found_and_stops_no_client(scene, statement, fault):
    with scene.database.transaction() as connection:
        connection.exec_driver_sql(statement.format(EVENTS.name))
    assert fault in scene.faults()
    assert scene.ledger.checkpoint().fault_count
    assert scene.client.run("o").exec(["true"]).status == "ok"
    assert len(list(scene.ledger.rows())) == 8


@on_sqlite
def test_an_event_that_is_hashed_again_breaks_the_next(scene):
    first = next(scene.ledger.events())
    edited = first._replace(body=first.body.replace('argvCount":1', 'argvCount":2'))
    scene.sql(EVENTS.update().filter_by(sequence=1).values(body=edited.body, hash=edited.hash_after(events.NO_HASH)))
    assert scene.faults().startswith("event 2 does not match its hash")


def test_only_a_checkpoint_finds_a_chain_that_was_cut_short_rewritten_or_dropped(scene):
    held = scene.checkpoint()
    for row_id in (REFUSED, BLOCKED):
        scene.sql(LEDGER.delete().filter_by(id=row_id))
        scene.sql(EVENTS.delete().filter_by(row_id=row_id))
        scene.relink()
        assert (scene.faults(), "cut short" in scene.faults(held)) == ("", True)
    for _ in range(2):
        scene.client.run("o").exec(["true"])
    assert (scene.faults(), "rewritten" in scene.faults(held)) == ("", True)
    scene.sql("DROP TABLE sandbox_ledger_events")
    assert (scene.faults(), scene.verify().unchained, "cut short" in scene.faults(held)) == ("", 7, True)


@pytest.mark.parametrize(
    ("row_id", "values", "fault"),
    [
        (SUCCEEDED, {"op": "artifact_read"}, "never changes"),
        (SUCCEEDED, {"stdout_bytes": 5}, "outcome was edited"),
        (SUCCEEDED, {"stdout_bytes": 5, "settled_at": now()}, "cannot follow"),
        (FAILED, blocked() | {"may_have_run_before": True}, "cannot follow"),
        (REJECTED, blocked() | {"standing": 4}, "cannot follow"),
        (REJECTED, blocked(), "cannot follow"),
        (REJECTED, {"violations": None}, "was cleared"),
        (LOST, blocked(), "cannot follow"),
        (BLOCKED, {"dispatch_hash": "another"}, "dispatchHash was changed"),
        (REFUSED, {"may_have_run_before": True}, "never is"),
    ],
)
@on_sqlite
def test_an_edit_is_found_even_with_an_event_that_vouches_for_it(scene, row_id, values, fault):
    held = scene.checkpoint()
    scene.edit(row_id, values)
    assert fault in scene.faults(held)
    scene.forge(row_id)
    assert fault in scene.faults(held)


@pytest.mark.parametrize(
    ("row_id", "lies", "fault"),
    [
        (SUCCEEDED, {"outcome": "pending", "standing": 0, "progress": None}, "outcome was edited"),
        (SUCCEEDED, {"added_at": "1999"}, "never changes"),
        (SUCCEEDED, {"may_have_run_before": True}, "was cleared"),
        (SUCCEEDED, {"metadata": {"outputBytes": 9}}, "metadata was replaced"),
        (SUCCEEDED, {"kind": "added"}, "added a second time"),
        (FAILED, {"result": "", "settled_at": "", "progress": 4, "standing": 2}, "event 13, its outcome was replaced"),
        (LOST, {"result": "", "settled_at": "", "progress": 0, "standing": 2, "outcome": "blocked"}, "event 13, its"),
        (PENDING, {"kind": "adopted", "result": "", "settled_at": ""}, "event 13, it was changed with no event"),
    ],
)
@on_sqlite
def test_events_that_lie_about_a_row_on_the_way_are_found(scene, row_id, lies, fault):
    scene.forge(row_id, **lies)
    scene.forge(row_id)
    assert fault in scene.faults()


@on_sqlite
def test_what_a_released_client_would_have_marked_is_found_without_the_mark(scene):
    scene.edit(PENDING, blocked())
    scene.edit(LOST, {"violations": []})
    assert [fault.endswith("changed with no event") for fault in scene.verify().faults] == [True, True]
    scene.edit(LOST, {"violations": None})
    scene.edit(PENDING, NO_RESULT | {"outcome": "pending", "standing": 0, "may_have_run_before": True})
    assert scene.faults() == ""
    scene.edit(PENDING, {"dispatch_hash": "another"})
    assert "changed with no event" in scene.faults()


@on_sqlite
def test_an_invented_row_is_unchained_and_cannot_claim_what_only_new_code_or_a_supervisor_says(scene):
    row_id = scene.invent()
    assert (scene.faults(), scene.verify().unchained, scene.verify(org_id="another").unchained) == ("", 1, 0)
    assert "outside the chain" in scene.faults(require_chained=True)
    for reason in ("executable_not_allowed", "gate_raw_shell", None):
        scene.edit(row_id, {"reason": reason})
        assert "neither a receipt nor an event" in scene.faults()


@pytest.mark.parametrize("backdated", [{"id": 0}, {"dispatched_at": now() - timedelta(hours=1)}])
@on_sqlite
def test_a_row_that_is_passed_off_as_older_than_a_checkpoint_is_found(scene, backdated):
    held = scene.checkpoint()
    row_id = scene.invent(**backdated)
    assert (scene.faults(), "which does not have it" in scene.faults(held)) == ("", True)
    scene.forge(row_id, "added")
    assert "which does not have it" in scene.faults(scene.checkpoint(), held)


@on_sqlite
def test_a_call_is_held_against_the_checkpoints_last_call(scene, as_released):
    held = scene.checkpoint()
    with as_released():
        scene.call()
    assert (scene.faults(held), scene.verify(held).unchained) == ("", 1)
    scene.edit(1, {"id": 0}, CALLS)
    assert scene.faults(held).startswith("call row 0: its id or its time")


def test_a_checkpoint_adopts_released_rows_which_stay_unchained_and_can_no_longer_be_changed(scene, as_released):
    first = scene.checkpoint()
    with as_released():
        scene.client.run("o").exec(["true"])
        scene.ledger.record_dispatch(scene.dispatches[1], "in flight", "")
        for row_id in (SUCCEEDED, BLOCKED, LOST, REJECTED):
            scene.send(row_id, scene.relay.forward)
    assert (scene.faults(first), scene.verify().unchained) == ("", 6)
    unwritten = scene.checkpoint(read_only=True)
    assert (unwritten.sequence, unwritten.uncovered_rows, scene.faults(unwritten)) == (first.sequence, 6, "")
    held, adopted, _ = scene.ledger.checkpoint()
    assert (adopted, scene.verify().unchained, scene.faults(held, require_chained=True)) == (6, 6, "")
    assert len(scene.verify(held, first, require_chained=True).faults) == 6
    with as_released():
        scene.ledger.record_no_result("in flight", "failed", "no_answer")
    assert scene.faults(held) == ""
    scene.edit(8, {"worker": "another"})
    scene.sql(LEDGER.delete().filter_by(id=9))
    assert [fault.split(": ")[1] for fault in scene.verify(held).faults] == [
        "a column that never changes was changed",
        "it was deleted",
    ]


@on_sqlite
def test_a_released_row_that_a_new_client_sends_again_stays_unchained(scene, as_released):
    scene.dispatches[8] = scene.client.run("o").prepare("run_close", {})
    with as_released():
        scene.send(8, scene.relay.refuse(503))
    scene.send(8, scene.relay.forward)
    assert (scene.faults(), scene.verify().unchained) == ("", 1)


def test_a_prune_keeps_the_proof(scene, as_released, monkeypatch):
    monkeypatch.setattr(upkeep, "_BATCH_ROWS", 3)
    monkeypatch.setattr(upkeep, "_PAUSE_SECONDS", 0)
    with as_released():
        scene.client.run("o").exec(["true"])
    held, middle = scene.checkpoint(read_only=True), now()
    scene.send(BLOCKED, scene.relay.forward)
    assert scene.ledger.prune(middle) == 6
    assert [row.id for row in scene.ledger.rows()] == [BLOCKED, PENDING]
    scene.send(SUCCEEDED, scene.relay.forward)
    found = scene.verify(held, kept_since=middle)
    assert (found.faults, found.pruned, found.pruned_since_checkpoint, found.verified.total()) == ([], 6, 6, 2)
    assert "should have been kept" in scene.faults(held, kept_since=middle - timedelta(days=1))
    assert scene.dispatches[FAILED].run_id not in str(list(scene.ledger.events()))
    assert scene.ledger.prune(middle) == 0


@on_sqlite
def test_a_session_is_pruned_with_its_calls_and_not_before_the_last(scene):
    scene.ledger.record_no_result("unanswered", "failed", "no_answer")
    before_the_call = now()
    scene.call()
    assert (scene.ledger.prune(before_the_call), len(list(scene.ledger.calls())), scene.faults()) == (6, 1, "")
    assert (scene.ledger.prune(now()), list(scene.ledger.calls()), scene.faults()) == (2, [], "")


@on_sqlite
def test_a_deletion_cannot_be_passed_off_as_a_prune(scene):
    held = scene.checkpoint()
    (target,) = scene.ledger.rows(row_id=BLOCKED)
    scene.sql(LEDGER.delete().filter_by(id=BLOCKED))
    scene.forge_prune(target.dispatched_at - timedelta(days=1))
    assert scene.faults(held) == "row 3: it was deleted"
    scene.forge_prune(target.settled_at + timedelta(microseconds=1))
    assert ["it is still here" in fault for fault in scene.verify(held).faults] == [True, True]
    scene.forge(SUCCEEDED, "added")
    assert "added a second time" in scene.faults(held)


@on_sqlite
def test_a_row_cannot_be_aged_into_a_prune(scene):
    long_ago = now() - timedelta(days=400)
    scene.edit(PENDING, blocked() | {"settled_at": long_ago})
    scene.forge(PENDING)
    scene.sql(LEDGER.delete().filter_by(id=PENDING))
    scene.forge_prune(long_ago + timedelta(days=1))
    assert scene.faults() == "row 6: it was deleted"


@on_sqlite
def test_a_prune_refuses_a_ledger_that_shows_tampering_unless_it_is_forced(scene):
    scene.edit(BLOCKED, {"worker": "another"})
    with pytest.raises(LedgerError, match="nothing was deleted"):
        scene.ledger.prune(now())
    assert len(list(scene.ledger.rows())) == 7
    assert (scene.ledger.prune(now(), force=True), scene.verify().forced_prunes) == (6, 1)


def test_a_prune_takes_no_row_that_has_changed_since_it_looked(scene, as_released, monkeypatch):
    def adopt_then_send(*arguments):
        adopt(*arguments)
        with writing():
            scene.send(row_id, scene.relay.forward)

    adopt, before = upkeep._adopt, now()
    monkeypatch.setattr(upkeep, "_adopt", adopt_then_send)
    writing, row_id = as_released, BLOCKED
    with pytest.raises(LedgerError, match="row 3 changed during the prune"):
        scene.ledger.prune(before)
    writing, row_id = contextlib.nullcontext, LOST
    assert scene.ledger.prune(before) == 4
    assert ([row.id for row in scene.ledger.rows()], scene.faults()) == ([BLOCKED, LOST, PENDING], "")


def test_verify_sees_one_state_while_a_client_writes(scene, location, monkeypatch):
    def write_then_read(connection):
        scene.client.run("o").exec(["true"])
        return states(connection)

    states = chain.states
    monkeypatch.setattr(chain, "states", write_then_read)
    found = scene.verify(require_chained=True)
    assert (found.faults, found.verified.total()) == ([], 2)


def test_writers_checkpoints_and_prunes_at_once_on_postgres(relay, on_postgres):
    def write(number):
        with Ledger(on_postgres) as own:
            for count in range(15):
                own.record_dispatch(dispatch, name := f"{number}-{count % 5}", "")
                own.record_no_result(name, "failed", "no_answer")

    dispatch, held = relay.client().run("o").prepare("run_close", {}), []
    with Ledger(on_postgres) as ledger, ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, number % 3) for number in range(4)]
        while not all(writer.done() for writer in writers):
            held.append(ledger.checkpoint().checkpoint)
            ledger.prune(now())
        assert [writer.result() for writer in writers] == [None] * 4
        found = ledger.verify([], held, require_chained=True)
    assert (found.faults, found.events >= 60) == ([], True)


@pytest.mark.parametrize("location", ["postgresql"], indirect=True)
def test_a_checkpoint_and_a_prune_wait_for_a_released_client_that_has_not_committed(scene, postgres, monkeypatch):
    insert = """INSERT INTO sandbox_ledger (org_id, run_id, op_id, dispatch_hash, op, worker, dispatched_at, outcome,
        standing) VALUES ('o', 'r', 'p', 'slow', 'run_close', '', now(), 'pending', 0)"""
    admin = postgres[1]
    admin.execute(f"BEGIN; {insert}")
    try:
        scene.client.run("o").exec(["true"])  # it has a higher id, and commits first
        with monkeypatch.context() as patch:
            patch.setattr("hw_client.ledger.postgres._ANSWER_SECONDS", 0.3)
            with pytest.raises(LedgerError, match="has been writing"):
                scene.checkpoint()
            patch.setitem(importlib.import_module("hw_client.ledger.postgres")._SETTINGS, "lock_timeout", ("0", "50ms"))
            with pytest.raises(LedgerError, match="lock timeout"):
                scene.ledger.prune(now())
    finally:
        (committer := threading.Timer(0.1, admin.execute, ["COMMIT"])).start()
    held = scene.checkpoint()
    committer.join()
    assert (scene.faults(held), scene.verify().unchained) == ("", 1)


def test_a_row_is_never_written_without_its_event(scene):
    scene.sql("ALTER TABLE sandbox_ledger_events RENAME TO moved")
    with pytest.raises(LedgerError):
        scene.client.run("o").exec(["true"])
    scene.sql("ALTER TABLE moved RENAME TO sandbox_ledger_events")
    assert (len(list(scene.ledger.rows())), scene.faults(require_chained=True)) == (7, "")


@on_sqlite
def test_a_chain_of_a_later_version_is_neither_judged_nor_written_to(scene, location):
    scene.sql("INSERT INTO sandbox_ledger_event_versions VALUES (2)")
    with Ledger(location) as again:
        for action in (scene.verify, lambda: again.record_dispatch(scene.dispatches[1], "hash", "")):
            with pytest.raises(LedgerError, match="Upgrade"):
                action()
