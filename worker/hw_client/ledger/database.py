"""Connections to SQLite or PostgreSQL that are durable, safe across threads and forks, and tell no password."""

import contextlib
import json
import os
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from hw_client.errors import LedgerError
from hw_spec.errors import refuse
from hw_spec.text import inert

_BUSY_SECONDS = 60
_CONNECT_SECONDS = 10
_FORMS = (
    "name a file, or a URL such as postgresql://USER:PASSWORD@HOST/DATABASE; "
    "write any other '@' as %40, and in the password '/' as %2F and '?' as %3F"
)
#: A mistyped URL must not become a file that is named after its password.
_MEANT_AS_URL = re.compile(r"://|^\s*postgres[\w+]*:|password\s*=|^[^:]*:.*@", re.IGNORECASE | re.DOTALL)
#: With an '@' anywhere else, part of a password could be read as the host, which messages show.
_UNAMBIGUOUS = re.compile(r"[^:]*://([^/?@]*@)?[^@]*")

#: SQLite has one writer at a time, and threads that queue here do not poll for it.
_SQLITE_TURN = threading.RLock()
_DATABASES: "weakref.WeakSet[Database]" = weakref.WeakSet()


class Database:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        """Touches nothing yet."""
        url = _url(os.fspath(location))
        self.file = Path(url.database or "") if url.drivername == "sqlite" else None
        # The query can hold a password too.
        self.name = str(self.file or url.set(query={}).render_as_string(hide_password=True))
        options: dict[str, Any] = {"hide_parameters": True, "json_deserializer": _json_or_text}
        if self.file:
            options["creator"] = lambda file=self.file: _connect_sqlite(file)
        else:
            patience = {} if "connect_timeout" in url.query else {"connect_timeout": _CONNECT_SECONDS}
            options |= {"pool_pre_ping": True, "isolation_level": "READ COMMITTED", "connect_args": patience}
        try:
            self.engine = sa.create_engine(url, **options)
        except ImportError:
            raise LedgerError(
                "A PostgreSQL ledger needs its driver: pip install 'humanwork-sandbox[postgres]'"
            ) from None
        except (sa.exc.ArgumentError, ValueError):
            raise refuse("SANDBOX_LEDGER", _FORMS) from None
        with _SQLITE_TURN:
            _DATABASES.add(self)

    def prepare_for_writing(self) -> None:
        if not self.file:
            return
        with self._explained(), _SQLITE_TURN:
            # Private, where SQLite would follow the umask. Its side files take this one's mode.
            with contextlib.suppress(FileExistsError):
                self.file.parent.mkdir(0o700, parents=True, exist_ok=True)
                os.close(os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            _use_wal(self.file)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """On the disk when it ends."""
        with self._explained(), _SQLITE_TURN if self.file else contextlib.nullcontext(), self.engine.begin() as made:
            yield made

    def close(self) -> None:
        with _SQLITE_TURN:
            self.engine.dispose()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, sqlite3.Error, OSError, ValueError, TypeError) as error:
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
    """A damaged column must fail its own row's audit, and not the reading of every row."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return repr(text)


def _connect_sqlite(file: Path) -> sqlite3.Connection:
    # Even a reader makes side files. One who cannot can still read a ledger that no writer has open.
    is_archive = not os.access(file.parent, os.W_OK) and not os.path.exists(f"{file}-wal")
    uri = f"{file.as_uri()}?mode={'ro&immutable=1' if is_archive else 'rw'}"
    connection = sqlite3.connect(uri, _BUSY_SECONDS, check_same_thread=False, uri=True)
    connection.text_factory = lambda text: text.decode(errors="replace")
    connection.execute("PRAGMA synchronous = FULL")
    return connection


def _use_wal(file: Path) -> None:
    """The file remembers it. Unlike other statements, this one does not wait for a lock."""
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
    """A child would believe that it held the locks of an inherited SQLite connection, and could lose writes."""
    _SQLITE_TURN.acquire()
    for database in _DATABASES:
        if database.file:
            database.engine.dispose()


def _in_child() -> None:
    for database in _DATABASES:
        database.engine.dispose(close=False)
    _SQLITE_TURN.release()


os.register_at_fork(before=_before_fork, after_in_parent=_SQLITE_TURN.release, after_in_child=_in_child)
