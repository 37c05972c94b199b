"""Connections to SQLite or PostgreSQL that are durable, safe across threads and forks, and tell no password."""

import contextlib
import functools
import json
import os
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from hw_client.errors import LedgerError
from hw_spec.errors import refuse
from hw_spec.text import inert

T = TypeVar("T")

_BUSY_SECONDS = 60
#: How long a reader without the right to write waits for a writer to finish making or removing the side files.
_SIDE_FILES_SECONDS = 1
_FORMS = (
    "name a file, or a URL such as postgresql://USER:PASSWORD@HOST/DATABASE; "
    "write any other '@' as %40, and in the password '/' as %2F and '?' as %3F"
)
#: A mistyped URL must not become a file that is named after its password.
_MEANT_AS_URL = re.compile(r"://|^\s*postgres[\w+]*:|password\s*=|^[^:]*:.*@", re.IGNORECASE | re.DOTALL)
#: With an '@' anywhere else, part of a password could be read as the host, which messages show.
_UNAMBIGUOUS = re.compile(r"[^:]*://([^/?@]*@)?[^@]*")

#: SQLite has one writer at a time, and threads that queue here do not poll for it.
_SQLITE_LOCK = threading.RLock()
_DATABASES: "weakref.WeakSet[Database]" = weakref.WeakSet()


class Database:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        """Checks the location, and opens nothing yet."""
        url = _url(os.fspath(location))
        self.file = Path(url.database or "") if url.drivername == "sqlite" else None
        # The query can hold a password too.
        self.name = str(self.file or url.set(query={}).render_as_string(hide_password=True))
        options: dict[str, Any] = {"hide_parameters": True, "json_deserializer": _json_or_text}
        try:
            if self.file:
                self.engine = sa.create_engine(url, creator=functools.partial(_connect_sqlite, self.file), **options)
            else:
                from hw_client.ledger import postgres  # its driver is optional

                self.engine = postgres.create_engine(url, **options)
        except ImportError:
            raise LedgerError(
                "A PostgreSQL ledger needs its driver: pip install 'humanwork-sandbox[postgres]'"
            ) from None
        except (sa.exc.ArgumentError, ValueError):
            raise refuse("SANDBOX_LEDGER", _FORMS) from None
        with _SQLITE_LOCK:
            _DATABASES.add(self)

    def prepare_for_writing(self) -> None:
        if not self.file:
            return
        with self._explained(), _SQLITE_LOCK:
            # Private, where SQLite would follow the umask. Its side files take this one's mode.
            with contextlib.suppress(FileExistsError):
                self.file.parent.mkdir(0o700, parents=True, exist_ok=True)
                os.close(os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            _use_wal(self.file)

    @contextlib.contextmanager
    def transaction(self, snapshot: bool = False) -> Iterator[sa.Connection]:
        """Gives a connection, and commits when the block ends. What it wrote is then on the disk.

        With `snapshot`, all its statements see the ledger as the first one did.
        """
        with self._explained(), _SQLITE_LOCK if self.file else contextlib.nullcontext(), self.engine.begin() as made:
            if snapshot:
                made.exec_driver_sql("BEGIN" if self.file else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            if not self.file:
                from hw_client.ledger import postgres

                postgres.apply_settings(made)
            yield made

    def read(self, query: Callable[[sa.Connection], T], snapshot: bool = False) -> T:
        """Returns what `query` finds in one consistent state of the ledger. It may be called more than once."""
        if self.file and _is_read_only(self.file):
            return self._read_without_write_access(self.file, query, snapshot)
        with self.transaction(snapshot) as connection:
            return query(connection)

    def wait_for_writers(self, tables: list[str]) -> None:
        """Returns once every id that has been handed out is committed, or never will be. SQLite commits in order."""
        if not self.file:
            from hw_client.ledger import postgres

            with self.transaction() as connection:
                postgres.wait_for_writers(connection, tables)

    def _read_without_write_access(self, file: Path, query: Callable[[sa.Connection], T], snapshot: bool) -> T:
        """Reads on a new connection, and again if the file changed meanwhile, since it may have had no lock."""
        began = time.monotonic()
        while time.monotonic() - began < _BUSY_SECONDS:
            with self._explained():
                before = _version_on_disk(file)
                try:
                    with self.transaction(snapshot) as connection:
                        found = query(connection)
                    if _version_on_disk(file) == before:
                        return found
                except LedgerError:
                    time.sleep(_SIDE_FILES_SECONDS / 20)
                    if _version_on_disk(file) == before and time.monotonic() - began > _SIDE_FILES_SECONDS:
                        raise
                finally:
                    self.close()
        raise LedgerError(f"The ledger {self.name} kept changing while it was read. Try again, or read a backup.")

    def close(self) -> None:
        with _SQLITE_LOCK:
            self.engine.dispose()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (
            sa.exc.SQLAlchemyError,
            sqlite3.Error,
            OSError,
            ValueError,
            TypeError,
            OverflowError,
            RecursionError,
        ) as error:
            cause = inert(str(getattr(error, "orig", error))).partition("\n")[0]
            advice = "Check that SANDBOX_LEDGER is right, and that this user may write there."
            raise LedgerError(f"The ledger {self.name} cannot be used: {cause}. {advice}") from None


def _url(location: str) -> sa.URL:
    try:
        is_url = _MEANT_AS_URL.search(location)
        url = sa.make_url(location) if is_url else sa.URL.create("sqlite", database=location)
    except (sa.exc.ArgumentError, ValueError):
        raise refuse("SANDBOX_LEDGER", _FORMS) from None
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg") and _UNAMBIGUOUS.fullmatch(location):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return sa.URL.create("sqlite", database=os.path.abspath(os.path.expanduser(url.database or "")))
    raise refuse("SANDBOX_LEDGER", _FORMS)


def _json_or_text(text: str | bytes) -> Any:
    """Parses a column, or quotes a damaged one, so that it fails its own row's audit and not the reading of all."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return repr(text)


def _is_read_only(file: Path) -> bool:
    real = file.resolve()
    return not (os.access(real, os.W_OK) and os.access(real.parent, os.W_OK))


def _has_wal(file: Path) -> bool:
    """Tells whether the write-ahead log exists, as it does while anyone has the ledger open."""
    return os.path.exists(f"{file.resolve()}-wal")


def _version_on_disk(file: Path) -> tuple[int, ...]:
    """Returns something that differs after any write to the database file itself."""
    found = file.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _connect_sqlite(file: Path) -> sqlite3.Connection:
    # SQLite's locks are in side files, which a user who may only read cannot make. Where no writer has made them, such
    # a user can only read without locks, and `Database.read` finds out whether a writer came meanwhile.
    mode = "ro&immutable=1" if _is_read_only(file) and not _has_wal(file) else "rw"
    uri = f"{file.as_uri()}?mode={mode}"
    connection = sqlite3.connect(uri, timeout=_BUSY_SECONDS, check_same_thread=False, uri=True)
    connection.text_factory = lambda text: text.decode(errors="replace")
    connection.execute("PRAGMA synchronous = FULL")
    return connection


def _use_wal(file: Path) -> None:
    """Puts the file in WAL mode for good. Unlike other statements, this one does not wait for a lock by itself."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            with contextlib.closing(_connect_sqlite(file)) as connection:
                connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _before_fork() -> None:
    """Closes the SQLite connections. A child would believe that it held their locks, and could lose writes."""
    _SQLITE_LOCK.acquire()
    for database in _DATABASES:
        if database.file:
            database.engine.dispose()


def _in_child() -> None:
    for database in _DATABASES:
        database.engine.dispose(close=False)
    _SQLITE_LOCK.release()


os.register_at_fork(before=_before_fork, after_in_parent=_SQLITE_LOCK.release, after_in_child=_in_child)
