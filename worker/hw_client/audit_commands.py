"""`hw-sandbox verify` and `hw-sandbox ledger`, which need no worker. They load what they need when they run."""

import itertools
import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter, validators

from hw_client import settings
from hw_spec.errors import refuse
from hw_spec.text import inert, quoted

if TYPE_CHECKING:
    from hw_client.ledger import CallRow, Ledger, Row

ledger_app = App(name="ledger", help="List, show and verify the record of dispatches.")

_ACCEPTED, _REJECTED = 0, 1
_DISPATCH_MAX_BYTES = 64 << 20
_FAULTS_SHOWN = 10
_LISTED = ("id", "dispatchedAt", "operation", "op", "outcome", "reason", "cleanupState")
_LISTED_OF_A_CALL = ("sentAt", "operation", "callNumber", "call", "outcome", "reason")


def verify(result: Path, *, dispatch: Path, policy: Path | None = None, calls: Path | None = None) -> int:
    """Check a result's evidence and receipt. Exits 0 accepted, 1 rejected, 2 unreadable.

    Args:
        result: The result as JSON, such as `hw-sandbox run --json` prints.
        dispatch: The dispatch that it answers, such as `hw-sandbox run --save-dispatch` writes.
        policy: The mode, keys and pins to demand. By default SANDBOX_POLICY, or else production with no key.
        calls: For a session, a JSON list of each call and its answer, as objects with `call` and `result`.
    """
    from hw_spec.chain import session_violations
    from hw_spec.policy import Policy
    from hw_spec.verifier import violations
    from hw_spec.wire import load_json, read_file

    policy = policy or settings.policy_file(os.environ)
    answer = load_json(read_file(result, settings.DEFAULTS["answer_max_bytes"]), str(result))
    sent = load_json(read_file(dispatch, _DISPATCH_MAX_BYTES), str(dispatch))
    demands = Policy.load(policy) if policy else Policy(policy_version=1)
    if calls:
        made = load_json(read_file(calls, settings.DEFAULTS["answer_max_bytes"]), str(calls))
        if not isinstance(made, list):
            raise refuse("", "should be a list, with an object of `call` and `result` for each call", str(calls))
        found = session_violations(answer, sent, made, demands)
    else:
        found = violations(answer, sent, demands)
    if found:
        _print(f"rejected: treat {result} as unsandboxed")
        for violation in found:
            _print(f"  {violation}" + (f" (in {dispatch})" if violation.code == "dispatch_invalid" else ""))
        return _REJECTED
    ending = answer["status"] + (f" ({answer['reason']})" if answer["reason"] else "")
    _print(f"accepted: {answer['orgId']}/{answer['runId']}/{answer['opId']} ended {ending} in {answer['mode']} mode")
    return _ACCEPTED


@ledger_app.command(name="list")
def list_rows(
    *,
    org: str | None = None,
    run: str | None = None,
    outcome: Literal["pending", "succeeded", "blocked", "failed", "cancelled", "unsandboxed"] | None = None,
    cleanup_retrying: bool = False,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=sys.maxsize - 1))] = 50,
    as_json: Annotated[bool, Parameter("--json")] = False,
    ledger: str | None = None,
) -> None:
    """List rows, newest first.

    Args:
        org: Only this org's.
        run: Only this run's.
        outcome: Only those with this outcome.
        cleanup_retrying: Only those whose cleanup failed, and was being retried.
        limit: At most this many. 0 lists all.
        as_json: Print each whole row as a line of JSON.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or the one under XDG_STATE_HOME.
    """
    with _open(ledger) as book:
        rows = book.rows(org, run, outcome=outcome, cleanup_retrying=cleanup_retrying, newest_first=True)
        shown = itertools.islice(rows, limit or None)
        if as_json:
            for row in shown:
                print(_json(row))
        else:
            _print_table([list(_LISTED), *map(_cells, shown)])
        if next(rows, None):
            print(f"hw-sandbox: there are more than {limit} rows; --limit 0 lists all", file=sys.stderr)


@ledger_app.command(name="calls")
def list_calls(
    *,
    org: str | None = None,
    run: str | None = None,
    op: str | None = None,
    as_json: Annotated[bool, Parameter("--json")] = False,
    ledger: str | None = None,
) -> None:
    """List the calls of sessions, oldest first.

    Args:
        org: Only this org's.
        run: Only this run's.
        op: Only those of the session with this opId.
        as_json: Print each whole row as a line of JSON.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or the one under XDG_STATE_HOME.
    """
    with _open(ledger) as book:
        if as_json:
            for row in book.calls(org, run, op):
                print(_json(row))
        else:
            _print_table(
                [list(_LISTED_OF_A_CALL), *(_cells(row, _LISTED_OF_A_CALL) for row in book.calls(org, run, op))]
            )


@ledger_app.command
def show(which: str, *, ledger: str | None = None) -> None:
    """Print the whole row as JSON; or several, if different dispatches had the same ids.

    Args:
        which: A row's id, or ORG/RUN/OP.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or the one under XDG_STATE_HOME.
    """
    with _open(ledger) as book:
        rows = []
        if which.isascii() and which.isdigit() and len(which) < 19:
            rows = list(book.rows(row_id=int(which)))
        elif len(ids := which.split("/")) == 3:
            rows = list(book.rows(ids[0], ids[1], ids[2]))
    if not rows:
        raise refuse(
            "", f"has no row {quoted(which)}; give an id or ORG/RUN/OP from `hw-sandbox ledger list`", book.name
        )
    for row in rows:
        print(_json(row, indent=2))


@ledger_app.command(name="verify")
def verify_rows(
    *, policy: Path | None = None, org: str | None = None, run: str | None = None, ledger: str | None = None
) -> int:
    """Check each row against its receipt, and each session's chain of calls. Exits 0 sound, 1 not, 2 unreadable.

    Args:
        policy: A policy whose trustedKeys has every key that has signed, retired ones too. By default SANDBOX_POLICY.
        org: Only this org's rows.
        run: Only this run's rows.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or the one under XDG_STATE_HOME.
    """
    from hw_client.ledger.call_rows import session_faults
    from hw_spec.policy import Policy

    policy = policy or settings.policy_file(os.environ)
    if not policy or not (keys := Policy.load(policy).trusted_keys):
        raise refuse("--policy", "name a policy whose trustedKeys has the line that `hw-supervisor key` prints")
    verified, unsigned, failed = Counter[str | None](), 0, 0
    with _open(ledger) as book:
        sessions = Counter(call.dispatch_hash for call in book.calls(org, run))
        call_count = sessions.total()
        for row in book.rows(org, run):
            has_calls = sessions.pop(row.dispatch_hash, 0) or row.op == "session"  # it may have begun since the count
            calls = book.calls(dispatch_hash=row.dispatch_hash) if has_calls else ()
            if faults := row.faults(keys) + list(itertools.islice(session_faults(row, calls, keys), _FAULTS_SHOWN)):
                failed += 1
                _print(f"row {row.id} {row.key}: {'; '.join(faults)}")
            elif row.receipt is None:
                unsigned += 1
            else:
                verified[row.mode] += 1
        for dispatch_hash, count in sessions.items():
            failed += 1
            _print(f"{count} calls name a session that has no row: {dispatch_hash}")
    if not (verified or unsigned or failed):
        raise refuse("", "has no such rows, so nothing was verified; check --ledger, --org and --run", book.name)
    modes = ", ".join(f"{count} in {mode} mode" for mode, count in verified.most_common())
    _print(f"{verified.total()} verified{modes and f' ({modes})'}, {failed} failed, {unsigned} without a result")
    if call_count:
        _print(f"{call_count} calls of sessions were checked with their rows")
    return _REJECTED if failed else _ACCEPTED


def _open(location: str | None) -> "Ledger":
    from hw_client.ledger import Ledger

    return Ledger(location or settings.default_ledger(os.environ), create=False)


def _print(line: str) -> None:
    print(_one_line(line))


def _one_line(text: str) -> str:
    """Whoever can write to the database or the files chooses these words."""
    return inert(text).replace("\n", "\\n")


def _json(row: "Row | CallRow", indent: int | None = None) -> str:
    return json.dumps(row.to_wire(), indent=indent, default=repr)


def _cells(row: "Row | CallRow", names: tuple[str, ...] = _LISTED) -> list[str]:
    values = row.to_wire() | {"operation": row.key}
    return [_one_line(str(values[name] or "-")) for name in names]


def _print_table(lines: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
