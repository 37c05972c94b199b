"""A ledger on SQLite, and one on a real PostgreSQL server."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import sqlalchemy as sa

from hw_client import Ledger, cli
from hw_client.ledger import chain
from hw_client.ledger.database import Database

PASSWORD = "pw-" + secrets.token_hex(8)


@pytest.fixture(scope="session")
def postgres(eventually):
    """Debian's server, on a Unix socket alone. It will not run as root."""
    psycopg = pytest.importorskip("psycopg")
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if not programs:
        pytest.skip("needs the package postgresql")
    with tempfile.TemporaryDirectory(prefix="hw-postgres-") as folder:
        user = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
        Path(folder, "password").write_text(PASSWORD)
        for path in (folder, f"{folder}/password") if user else ():
            shutil.chown(path, 65534, 65534)
        initdb = [programs / "initdb", "data", "--no-sync", "--no-locale", "-EUTF8", "-Uapi", "-Apassword"]
        subprocess.run([*initdb, "--pwfile=password"], cwd=folder, check=True, stdout=subprocess.DEVNULL, **user)
        serve = [programs / "postgres", "-Ddata", "-k", folder, "--listen_addresses=", "--log_statement=all"]
        with (
            open(f"{folder}/log", "wb") as log,
            subprocess.Popen(serve, cwd=folder, stderr=log, **user) as server,
        ):

            def connect():
                with contextlib.suppress(psycopg.OperationalError):
                    return psycopg.connect(
                        host=folder, user="api", password=PASSWORD, dbname="postgres", autocommit=True
                    )

            try:
                with eventually(connect) as admin:
                    yield folder, admin
            finally:
                server.send_signal(signal.SIGQUIT)


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "new folder?" / "ledger.sqlite3")
    return request.getfixturevalue("on_postgres")


@pytest.fixture
def ledger(location):
    with Ledger(location) as opened:
        yield opened


@pytest.fixture
def sql(location):
    def execute(statement):
        with contextlib.closing(Database(location)) as database, database.transaction() as connection:
            answer = connection.execute(sa.text(statement) if isinstance(statement, str) else statement)
            return answer.all() if answer.returns_rows else None

    return execute


@pytest.fixture
def on_postgres(postgres):
    folder, admin = postgres
    admin.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return f"postgresql://api:{PASSWORD}@/postgres?host={folder}"


@pytest.fixture
def as_released(monkeypatch):
    """A block in which rows are written as a released client writes them. compat/tests has the real ones."""

    @contextlib.contextmanager
    def block():
        with monkeypatch.context() as patch:
            patch.setattr(chain, "record", lambda *_: None)
            yield

    return block


@pytest.fixture
def hw_ledger(location, stack_policy, tmp_path, monkeypatch, capsys):
    """Runs `hw-sandbox ledger` in this process, and returns its status, stdout and stderr."""
    (tmp_path / "policy").write_bytes(stack_policy.to_json())
    monkeypatch.setenv("SANDBOX_POLICY", str(tmp_path / "policy"))
    monkeypatch.setenv("SANDBOX_LEDGER", location)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*words):
        monkeypatch.setattr("sys.argv", ["hw-sandbox", "ledger", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return (ending.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def password():
    return PASSWORD
