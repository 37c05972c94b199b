"""The ledger's tables, and the migrations that lead to them."""

from datetime import UTC, datetime
from typing import Any, Literal

import sqlalchemy as sa

from hw_client.errors import LedgerError


class _TimeAsText(sa.TypeDecorator[Any]):
    """A time in UTC, stored as text. A damaged one is read as it is, so that it fails its own row's audit alone."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> str | None:
        return value.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S.%f") if value else None

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        try:
            return datetime.fromisoformat(value).replace(tzinfo=UTC)
        except (ValueError, TypeError):
            return value


_JSON = sa.JSON(none_as_null=True)
_TIME = sa.DateTime(timezone=True).with_variant(_TimeAsText(), "sqlite")

#: Each entry's statements bring the database to the next version. Add entries; never edit one that was released.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        """CREATE TABLE sandbox_ledger (
            id {serial}, org_id TEXT NOT NULL, run_id TEXT NOT NULL, op_id TEXT NOT NULL,
            dispatch_hash TEXT NOT NULL UNIQUE, op TEXT NOT NULL, runtime TEXT, specialist_id TEXT,
            worker TEXT NOT NULL, dispatched_at {time} NOT NULL, violations {json},
            may_have_run_before BOOLEAN NOT NULL DEFAULT FALSE,
            outcome TEXT NOT NULL, standing BIGINT NOT NULL, settled_at {time}, status TEXT, reason TEXT,
            exit_code BIGINT, signal BIGINT, duration_ms BIGINT,
            stdout_bytes BIGINT, stderr_bytes BIGINT, output_count BIGINT,
            mode TEXT, sandbox_backend TEXT, supervisor_version TEXT,
            operation_manifest_hash TEXT, sandbox_profile_hash TEXT, seccomp_profile_hash TEXT,
            requested_network TEXT, effective_network TEXT, limits {json},
            cleanup {json}, cleanup_state TEXT, cleanup_retry_seconds BIGINT, receipt {json})""",
        "CREATE INDEX sandbox_ledger_ids ON sandbox_ledger (org_id, run_id, op_id)",
    ),
]
#: The same for the tables that the first release lacks. It refuses a ledger whose version above is newer than its own,
#: and must go on writing to this one, so these are counted apart. They are made when they are first written to.
ADDITIONS: list[tuple[str, ...]] = [
    (
        """CREATE TABLE sandbox_ledger_calls (
            id {serial}, org_id TEXT NOT NULL, run_id TEXT NOT NULL, op_id TEXT NOT NULL, dispatch_hash TEXT NOT NULL,
            call_number BIGINT NOT NULL, call TEXT NOT NULL, call_hash TEXT NOT NULL UNIQUE, sent_at {time} NOT NULL,
            outcome TEXT NOT NULL, settled_at {time}, violations {json}, status TEXT, reason TEXT, mode TEXT,
            exit_code BIGINT, signal BIGINT, duration_ms BIGINT, stdout_bytes BIGINT, stderr_bytes BIGINT,
            receipt {json})""",
        "CREATE INDEX sandbox_ledger_calls_ids ON sandbox_ledger_calls (org_id, run_id, op_id)",
        "CREATE INDEX sandbox_ledger_calls_sessions ON sandbox_ledger_calls (dispatch_hash, id)",
    ),
]
#: The same for the chain, which the release that added calls would refuse among its own additions.
EVENT_MIGRATIONS: list[tuple[str, ...]] = [
    (
        """CREATE TABLE sandbox_ledger_events (
            sequence {integer} PRIMARY KEY, row_type TEXT, row_id BIGINT, body TEXT NOT NULL, hash TEXT NOT NULL)""",
        "CREATE INDEX sandbox_ledger_events_rows ON sandbox_ledger_events (row_id)",
    ),
]
#: The groups of tables that each have a version.
Part = Literal["rows", "calls", "events"]
_TYPES = {
    "sqlite": {"serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "integer": "INTEGER", "time": "TEXT", "json": "TEXT"},
    "postgresql": {
        "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "integer": "BIGINT",
        "time": "TIMESTAMPTZ",
        "json": "JSONB",
    },
}
#: Taken before the version is read, so that of several first opens one migrates and the others wait for it.
_LOCKS = {"sqlite": "BEGIN IMMEDIATE", "postgresql": "SELECT pg_advisory_xact_lock(7528595416385349490)"}


def _columns(kind: sa.types.TypeEngine[Any], names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names.split()]


_ABOUT_THE_OUTCOME = [
    *_columns(sa.Text(), "outcome status reason mode sandbox_backend supervisor_version cleanup_state"),
    *_columns(sa.Text(), "operation_manifest_hash sandbox_profile_hash seccomp_profile_hash"),
    *_columns(sa.Text(), "requested_network effective_network"),
    *_columns(sa.BigInteger(), "standing exit_code signal duration_ms cleanup_retry_seconds"),
    *_columns(sa.BigInteger(), "stdout_bytes stderr_bytes output_count"),
    *_columns(_JSON, "limits cleanup receipt"),
    *_columns(_TIME, "settled_at"),
]
OUTCOME_COLUMNS = tuple(column.name for column in _ABOUT_THE_OUTCOME)
LEDGER = sa.Table(
    "sandbox_ledger",
    sa.MetaData(),
    sa.Column("id", sa.BigInteger, primary_key=True),
    *_columns(sa.Text(), "org_id run_id op_id dispatch_hash op runtime specialist_id worker"),
    *_columns(_TIME, "dispatched_at"),
    *_columns(_JSON, "violations"),
    *_columns(sa.Boolean(), "may_have_run_before"),
    *_ABOUT_THE_OUTCOME,
)
CALLS = sa.Table(
    "sandbox_ledger_calls",
    sa.MetaData(),
    sa.Column("id", sa.BigInteger, primary_key=True),
    *_columns(sa.Text(), "org_id run_id op_id dispatch_hash call call_hash outcome status reason mode"),
    *_columns(sa.BigInteger(), "call_number exit_code signal duration_ms stdout_bytes stderr_bytes"),
    *_columns(_TIME, "sent_at settled_at"),
    *_columns(_JSON, "violations receipt"),
)
EVENTS = sa.Table(
    "sandbox_ledger_events",
    sa.MetaData(),
    sa.Column("sequence", sa.BigInteger, primary_key=True, autoincrement=False),
    *_columns(sa.Text(), "row_type body hash"),
    *_columns(sa.BigInteger(), "row_id"),
)


def _versions(part: Part) -> tuple[sa.Table, list[tuple[str, ...]]]:
    name, migrations = {
        "rows": ("sandbox_ledger_versions", MIGRATIONS),
        "calls": ("sandbox_ledger_addition_versions", ADDITIONS),
        "events": ("sandbox_ledger_event_versions", EVENT_MIGRATIONS),
    }[part]
    version = sa.Column("version", sa.Integer, primary_key=True, autoincrement=False)
    return sa.Table(name, sa.MetaData(), version), migrations


def version_of(connection: sa.Connection, name: str, part: Part = "rows") -> int:
    """Returns the version of the ledger's tables, or 0 if the database has none."""
    versions, migrations = _versions(part)
    if not sa.inspect(connection).has_table(versions.name):
        return 0
    version = int(connection.scalar(sa.select(sa.func.max(versions.c.version))) or 0)
    if version > len(migrations):
        raise LedgerError(
            f"The ledger {name} has version {version}, and this release knows only {len(migrations)}. "
            "Upgrade humanwork-sandbox here."
        )
    return version


def migrate(connection: sa.Connection, name: str, part: Part = "rows") -> None:
    """Brings the tables up to date in the caller's transaction, so that a crash leaves the old version whole."""
    dialect, (versions, migrations) = connection.dialect.name, _versions(part)
    connection.exec_driver_sql(_LOCKS[dialect])
    current = version_of(connection, name, part)
    versions.create(connection, checkfirst=True)
    for version, statements in enumerate(migrations[current:], current + 1):
        for statement in statements:
            connection.exec_driver_sql(statement.format_map(_TYPES[dialect]))
        connection.execute(versions.insert().values(version=version))
