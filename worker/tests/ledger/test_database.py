"""The database under the ledger: its location, durability, timeouts, migrations and readers."""

import contextlib
import importlib
import os
import secrets
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
import sqlalchemy as sa

from hw_client import Client, InputError, Ledger, LedgerError
from hw_client.ledger import schema
from hw_client.ledger.database import Database

pytestmark = pytest.mark.xdist_group("ledger")


AUDITOR = """
import os, sys
from hw_client import Ledger
from hw_client.ledger import book
Ledger(sys.argv[1] + ".own").close()  # loads everything while the checkout can still be read
os.setgroups([]), os.setgid(65534), os.setuid(65534)
select = book._select

def select_then_wait(query, connection):
    found = select(query, connection)
    while pauses:
        print(pauses.pop(), flush=True), input()
    return found

ledger, book._select = Ledger(sys.argv[1], create=False), select_then_wait
for line in sys.stdin:
    pauses = ["reading"] * line.startswith("slowly")
    assert pauses or ledger.verify([], [ledger.checkpoint().checkpoint]).faults == []
    print(len(list(ledger.rows())), flush=True)
"""


@pytest.mark.root
@pytest.mark.parametrize("folder_mode", [0o755, 0o777])
def test_an_auditor_who_may_only_read_follows_a_ledger_that_is_being_written(relay, open_folder, folder_mode):
    def write(ledger, count):
        for _ in range(count):
            ledger.record_dispatch(dispatch, secrets.token_hex(64), "")

    def tell(line):
        print(line, file=auditor.stdin, flush=True)
        return auditor.stdout.readline().strip()

    dispatch, file = relay.client().run("o").prepare("run_close", {}), open_folder / "ledger"
    with Ledger(file) as ledger:
        write(ledger, 1)
    file.chmod(0o644)
    open_folder.chmod(folder_mode)
    (link := open_folder / "link").symlink_to(file)
    argv = [sys.executable, "-c", AUDITOR, link]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as auditor:
        assert tell("now") == "1"
        with Ledger(file) as ledger:
            write(ledger, 100)
            assert tell("now") == "101", "while the writer has it open"
        assert tell("slowly") == "reading"
        with Ledger(file) as ledger:
            write(ledger, 100)
        assert tell("go on") == "201", "a writer came and went during the read"
    assert [path.name for path in open_folder.iterdir() if path.lstat().st_uid] == []


@pytest.mark.parametrize(
    ("options", "in_force"),
    [
        ("-csynchronous_commit=off", ["on", "30s", "20s", "1min"]),
        ("-csynchronous_commit=remote_apply -cstatement_timeout=5s", ["remote_apply", "5s", "20s", "1min"]),
    ],
)
def test_postgres_commits_durably_and_has_timeouts_in_every_transaction(on_postgres, options, in_force):
    names = ("synchronous_commit", "statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout")
    with contextlib.closing(Database(f"{on_postgres}&options={quote(options)}&keepalives_idle=7")) as database:
        for _ in range(2):
            with database.transaction() as connection:
                assert [connection.scalar(sa.text(f"SHOW {name}")) for name in names] == in_force
                network = connection.connection.driver_connection.info.get_parameters()
    assert (network["connect_timeout"], network["keepalives_count"], network["keepalives_idle"]) == ("10", "3", "7")


def test_a_postgres_table_that_stays_locked_is_an_error_and_nothing_is_sent(relay, postgres, on_postgres, monkeypatch):
    monkeypatch.setitem(importlib.import_module("hw_client.ledger.postgres")._SETTINGS, "lock_timeout", ("0", "100ms"))
    with Ledger(on_postgres) as ledger, postgres[1].transaction():
        postgres[1].execute("LOCK TABLE sandbox_ledger")
        with pytest.raises(LedgerError, match="lock timeout"):
            relay.client(ledger=ledger).run("o").exec(["true"])
    assert relay.peers == []


def test_a_postgres_server_that_hangs_is_given_up_on(on_postgres, monkeypatch):
    def stop_the_backend(connection):
        stopped.append(connection.scalar(sa.text("SELECT pg_backend_pid()")))
        os.kill(stopped[-1], signal.SIGSTOP)

    monkeypatch.setattr("hw_client.ledger.postgres._ANSWER_SECONDS", 2)
    stopped, database = [], Database(on_postgres)
    try:
        with pytest.raises(LedgerError, match="did not answer within 2 seconds"):
            database.read(stop_the_backend)
        os.kill(
            stopped_while_idle := database.read(lambda c: c.scalar(sa.text("SELECT pg_backend_pid()"))), signal.SIGSTOP
        )
        stopped.append(stopped_while_idle)
        assert database.read(lambda connection: connection.scalar(sa.text("SELECT 1"))) == 1
    finally:
        database.close()
        for pid in stopped:
            os.kill(pid, signal.SIGCONT)


WRITERS = """
import os, sys, threading
from hw_client import Client, Ledger
url, token, location = sys.argv[1:]
client = Client.for_development(url, token, ledger=location)

def write():
    while True:
        result = client.run("o").exec(["true"])
        os.write(1, f"{result.run_id}\\n".encode())

os.fork(), os.fork()
client.ledger  # four first opens at once
os.fork()  # and a child that inherits each
threading.Thread(target=write).start()
write()
"""


def test_concurrent_writers_and_a_sigkill_lose_nothing_that_was_acknowledged(stack, stack_policy, location, sql):
    argv = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", WRITERS, stack.url, stack.token, location]
    with subprocess.Popen(
        argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
    ) as writers:
        try:
            acknowledged = [writers.stdout.readline().strip() for _ in range(60)]
        finally:
            os.killpg(writers.pid, signal.SIGKILL)
        acknowledged += writers.stdout.read().split()
    with Ledger(location) as ledger:
        rows = {row.run_id: row for row in ledger.rows()}
        assert ledger.verify(stack_policy.trusted_keys, require_chained=True).faults == []
    assert [name for name in acknowledged if name not in rows or rows[name].outcome != "succeeded"] == []
    assert {row.outcome for row in rows.values()} <= {"succeeded", "pending"}
    assert not any(row.faults(stack_policy.trusted_keys) for row in rows.values())
    assert sql("SELECT version FROM sandbox_ledger_versions") == [(1,)]


def test_migrations_keep_the_rows_are_all_or_nothing_and_a_newer_database_is_refused(
    relay, ledger, location, sql, monkeypatch
):
    relay.client(ledger=ledger).run("o").exec(["true"])
    assert set(sql("SELECT * FROM sandbox_ledger")[0]._fields) == set(schema.LEDGER.columns.keys())
    add = "ALTER TABLE sandbox_ledger ADD COLUMN note TEXT"
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, (add, "NOT SQL")])
        with pytest.raises(LedgerError, match="syntax error"):
            Ledger(location)
        schema.MIGRATIONS[-1] = (add,)
        with ThreadPoolExecutor(4) as pool:
            for upgraded in pool.map(Ledger, [location] * 4):
                with upgraded:
                    assert [(row.outcome, row.reason) for row in upgraded.rows()] == [("succeeded", None)]
    with pytest.raises(LedgerError, match=r"has version 2, and this release knows only 1\. Upgrade"):
        Ledger(location)


def test_the_default_ledger_is_a_private_file(stack, stack_policy, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with Client(stack.url, stack.token, stack_policy) as client:
        client.run("o").exec(["true"])
        folder = tmp_path / "humanwork-sandbox"
        outcomes = [(row.outcome, row.reason) for row in client.ledger.rows()]
        assert (client.ledger.name, outcomes) == (str(folder / "ledger.sqlite3"), [("succeeded", None)])
        assert [path for path in (folder, *folder.iterdir()) if path.stat().st_mode & 0o077] == []
    monkeypatch.setenv("SANDBOX_LEDGER", str(tmp_path / "named"))
    assert Client(stack.url, stack.token).ledger.name == str(tmp_path / "named")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://api:{}@/db?host=/no/such/folder",
        "postgresql://api@/db?host=/no/such/folder&password={}",
        "postgresql://api:x@{}@/db?host=/no/such/folder",
        "postgresql://api:x@/{}@/db?host=/no/such/folder",
        "postgresql://api:{}",
        "postgresql:/api:{}@/db",
        "postgresql://db:5432/x?host=/no/such/folder&password=se@{}?host=/no/such/folder",
        "postgresql+psycopg:/u:{}@h/db",
        "u:{}@h:5432/db",
        "mysql://api:{}@/db",
        "host=/no/such/folder password={}",
    ],
)
def test_a_location_that_cannot_be_used_never_shows_its_password(url, password, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((InputError, LedgerError)) as error:
        Ledger(url.format(password))
    assert (password in str(error.value), os.listdir(tmp_path)) == (False, [])
