"""Sessions, on real daemons."""

import secrets

import pytest


@pytest.fixture
def run(stack):
    with stack.connect().run("acme") as opened:
        yield opened


@pytest.fixture
def folder_run(stack):
    with stack.connect().run("acme", persistent=True) as opened:
        yield opened


@pytest.fixture
def session(run):
    with run.session() as opened:
        yield opened


@pytest.fixture
def mark():
    """A number of seconds for `sleep`, by which its process can be found."""
    return f"50.{secrets.randbelow(10**9)}"


@pytest.fixture(scope="session")
def text():
    def of(call):
        assert call.status == "ok", (call.message, call.error, call.stderr)
        return call.results[0]["text/plain"]

    return of
