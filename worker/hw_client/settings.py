"""What a client is told, and the environment variables that can tell it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from hw_spec.errors import refuse

if TYPE_CHECKING:
    from hw_client.ledger import Ledger

Location = str | os.PathLike[str]


class Options(TypedDict, total=False):
    #: An SQLite file, a PostgreSQL URL or an open ledger. None keeps no record. Left out, it is `default_ledger`.
    ledger: "Location | Ledger | None"
    #: For how long to send a dispatch again after overload, a drain or a broken connection.
    retry_seconds: float
    #: A copy of the worker's manifest, from which the gate derives the executable allowlist.
    manifest: Location | None
    #: The certificates to trust for an https worker, in place of the system's.
    ca_file: Location | None
    #: The most that a worker can make the client hold. The default fits any result under the shipped ceilings.
    answer_max_bytes: int


DEFAULTS: Options = {"retry_seconds": 60, "manifest": None, "ca_file": None, "answer_max_bytes": 256 << 20}


def from_environment(environment: Mapping[str, str]) -> Options:
    return {
        "manifest": environment.get("SANDBOX_MANIFEST") or None,
        "ca_file": environment.get("SANDBOX_WORKER_CA_FILE") or None,
    }


def policy_file(environment: Mapping[str, str]) -> Path | None:
    return Path(named) if (named := environment.get("SANDBOX_POLICY")) else None


def default_ledger(environment: Mapping[str, str]) -> str:
    if named := environment.get("SANDBOX_LEDGER"):
        return named
    # The XDG specification says to ignore a relative path.
    state = Path(environment.get("XDG_STATE_HOME") or os.environ.get("XDG_STATE_HOME", ""))
    if not state.is_absolute():
        state = Path(os.path.expanduser("~/.local/state"))
    if not state.is_absolute():
        raise refuse("SANDBOX_LEDGER", "this user has no home to keep a ledger in; set it to a file or a URL")
    return str(state / "humanwork-sandbox/ledger.sqlite3")
