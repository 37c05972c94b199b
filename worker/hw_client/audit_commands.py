"""`hw-sandbox verify`, and the `ledger` commands that show rows. They load what they need when they run."""

import itertools
import json
import os
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter, validators

from hw_client import settings
from hw_spec.errors import refuse
from hw_spec.text import inert, quoted

if TYPE_CHECKING:
    from hw_client.ledger import CallRow, Ledger, Row
    from hw_client.ledger.events import Link

ledger_app = App(name="ledger", help="List, export, verify and prune the record of dispatches.")

ACCEPTED, REJECTED = 0, 1
_DISPATCH_MAX_BYTES = 64 << 20
_EXPORT_VERSION = 1
_LISTED = ("id", "dispatchedAt", "operation", "op", "outcome", "reason", "cleanupState", "denials")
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
        print_line(f"rejected: treat {result} as unsandboxed")
        for violation in found:
            print_line(f"  {violation}" + (f" (in {dispatch})" if violation.code == "dispatch_invalid" else ""))
        return REJECTED
    ending = answer["status"] + (f" ({answer['reason']})" if answer["reason"] else "")
    print_line(
        f"accepted: {answer['orgId']}/{answer['runId']}/{answer['opId']} ended {ending} in {answer['mode']} mode"
    )
    return ACCEPTED


@ledger_app.command(name="list")
def list_rows(
    *,
    org: str | None = None,
    run: str | None = None,
    outcome: Literal["pending", "succeeded", "blocked", "failed", "cancelled", "unsandboxed"] | None = None,
    cleanup_retrying: bool = False,
    since: str | None = None,
    until: str | None = None,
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
        since: Only those sent at this time or later, such as 2026-01-31 or 2026-01-31T09:00+01:00. By default in UTC.
        until: Only those sent before this time.
        limit: At most this many. 0 lists all.
        as_json: Print each whole row as a line of JSON.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or the one under XDG_STATE_HOME.
    """
    times = _period(since, until)
    with open_ledger(ledger) as book:
        rows = book.rows(org, run, outcome=outcome, cleanup_retrying=cleanup_retrying, newest_first=True, **times)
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
    since: str | None = None,
    until: str | None = None,
    as_json: Annotated[bool, Parameter("--json")] = False,
    ledger: str | None = None,
) -> None:
    """List the calls of sessions, oldest first.

    Args:
        org: Only this org's.
        run: Only this run's.
        op: Only those of the session with this opId.
        since: Only those sent at this time or later, such as 2026-01-31 or 2026-01-31T09:00+01:00. By default in UTC.
        until: Only those sent before this time.
        as_json: Print each whole row as a line of JSON.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or the one under XDG_STATE_HOME.
    """
    times = _period(since, until)
    with open_ledger(ledger) as book:
        calls = book.calls(org, run, op, **times)
        if as_json:
            for row in calls:
                print(_json(row))
        else:
            _print_table([list(_LISTED_OF_A_CALL), *(_cells(row, _LISTED_OF_A_CALL) for row in calls)])


@ledger_app.command
def show(which: str, *, ledger: str | None = None) -> None:
    """Print the whole row as JSON; or several, if different dispatches had the same ids.

    Args:
        which: A row's id, or ORG/RUN/OP.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or the one under XDG_STATE_HOME.
    """
    with open_ledger(ledger) as book:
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


@ledger_app.command
def export(
    *,
    org: str | None = None,
    run: str | None = None,
    since: str | None = None,
    until: str | None = None,
    events: bool = False,
    ledger: str | None = None,
) -> None:
    """Print every row and then every call as JSON Lines, oldest first.

    Args:
        org: Only this org's.
        run: Only this run's.
        since: Only those sent at this time or later, such as 2026-01-31 or 2026-01-31T09:00+01:00. By default in UTC.
        until: Only those sent before this time.
        events: Print the whole chain of events instead.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or the one under XDG_STATE_HOME.
    """
    if events and (org or run or since or until):
        raise refuse("--events", "prints the whole chain, since a part proves nothing; leave out the filters")
    times = _period(since, until)
    with open_ledger(ledger) as book:
        parts: dict[str, Iterable[Row | CallRow | Link]] = (
            {"event": book.events()}
            if events
            else {"operation": book.rows(org, run, **times), "call": book.calls(org, run, **times)}
        )
        for kind, part in parts.items():
            for each in part:
                print(json.dumps({"exportVersion": _EXPORT_VERSION, "type": kind} | each.to_wire(), default=repr))


def parse_time(flag: str, text: str) -> datetime:
    """Reads a date or a time. One that names no zone is in UTC, as the ledger's own are."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise refuse(flag, f"{quoted(text)} is not a time; write 2026-01-31 or 2026-01-31T09:00:00Z") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _period(since: str | None, until: str | None) -> dict[str, Any]:
    given = {"since": since, "until": until}
    return {name: parse_time(f"--{name}", text) for name, text in given.items() if text is not None}


def open_ledger(location: str | None) -> "Ledger":
    from hw_client.ledger import Ledger

    return Ledger(location or settings.default_ledger(os.environ), create=False)


def print_line(line: str) -> None:
    print(_one_line(line))


def _one_line(text: str) -> str:
    """Whoever can write to the database or the files chooses these words."""
    return inert(text).replace("\n", "\\n")


def _json(row: "Row | CallRow", indent: int | None = None) -> str:
    return json.dumps(row.to_wire(), indent=indent, default=repr)


def _cells(row: "Row | CallRow", names: tuple[str, ...] = _LISTED) -> list[str]:
    values = row.to_wire()
    denials = ",".join(f"{each['syscall']}:{each['count']}" for each in values.get("denials") or ())
    values |= {"operation": row.key, "denials": denials}
    return [_one_line(str(values[name] or "-")) for name in names]


def _print_table(lines: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
