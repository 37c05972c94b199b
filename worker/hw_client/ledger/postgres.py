"""PostgreSQL connections that never wait without a limit, and whose commits are on the disk. Needs psycopg."""

import time
from collections.abc import Generator
from typing import Any

import psycopg
import sqlalchemy as sa

#: libpq's parameters, unless the URL gives them. With these, a host that has gone silent is noticed within a minute.
_NETWORK: dict[str, Any] = {
    "connect_timeout": 10,
    "keepalives": 1,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
}
#: How long any one answer may take. A server that hangs keeps no timeout of its own, and still answers keepalives.
_ANSWER_SECONDS = 60
#: Each server setting, the value of it that the ledger does not accept, and what it uses in its place.
_SETTINGS = {
    "synchronous_commit": ("off", "on"),
    "statement_timeout": ("0", "30s"),
    "lock_timeout": ("0", "20s"),
    "idle_in_transaction_session_timeout": ("0", "60s"),
}
_SET_LOCALLY = """
    SELECT set_config(name, wanted, true)
    FROM unnest(%s::text[], %s::text[], %s::text[]) AS setting (name, refused, wanted)
    WHERE current_setting(name) = refused
"""
_WRITERS = """
    SELECT virtualtransaction FROM pg_locks
    WHERE mode = 'RowExclusiveLock' AND relation IN (SELECT to_regclass(name) FROM unnest(%s::text[]) AS name)
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


def create_engine(url: sa.URL, **options: Any) -> sa.Engine:
    engine = sa.create_engine(url, pool_pre_ping=True, isolation_level="READ COMMITTED", **options)

    @sa.event.listens_for(engine, "do_connect")
    def connect(dialect: object, record: object, arguments: Any, parameters: dict[str, Any]) -> _Connection:
        return _Connection.connect(*arguments, **_NETWORK | parameters)

    return engine


def apply_settings(connection: sa.Connection) -> None:
    """Applies the settings to the open transaction alone, so that they also hold behind a connection pooler."""
    refused, wanted = zip(*_SETTINGS.values(), strict=True)
    connection.exec_driver_sql(_SET_LOCALLY, (list(_SETTINGS), list(refused), list(wanted)))


def wait_for_writers(connection: sa.Connection, tables: list[str]) -> None:
    """Waits for the transactions that are writing to these tables now. It needs no right but to read."""
    deadline = time.monotonic() + _ANSWER_SECONDS
    writers = set(connection.exec_driver_sql(_WRITERS, (tables,)).scalars())
    while writers:
        if time.monotonic() > deadline:
            raise TimeoutError(f"a transaction has been writing to it for over {_ANSWER_SECONDS} seconds")
        time.sleep(0.01)
        writers &= set(connection.exec_driver_sql(_WRITERS, (tables,)).scalars())


class _Connection(psycopg.Connection[Any]):
    """Gives up on a server that does not answer. psycopg does all its waiting in `wait`."""

    def wait(self, gen: Generator[Any, Any, Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().wait(_with_deadline(gen), *arguments, **keywords)
        except TimeoutError:
            self.close()
            raise psycopg.OperationalError(f"the server did not answer within {_ANSWER_SECONDS} seconds") from None


def _with_deadline(steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Passes on the steps of one exchange, which psycopg resumes several times a second even if nothing has come."""
    deadline, ready = time.monotonic() + _ANSWER_SECONDS, None
    while True:
        try:
            wanted = steps.send(ready)
        except StopIteration as end:
            return end.value
        if time.monotonic() > deadline:
            raise TimeoutError
        ready = yield wanted
