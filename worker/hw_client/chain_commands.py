"""The `hw-sandbox ledger` commands that check the ledger and keep its proof. They load what they need when they run."""

import os
import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from hw_client import settings
from hw_client.audit_commands import ACCEPTED, REJECTED, open_ledger, parse_time, print_line
from hw_spec.errors import refuse

if TYPE_CHECKING:
    from hw_client.ledger import Verification


def verify(
    *,
    policy: Path | None = None,
    checkpoints: Annotated[list[Path] | None, Parameter("--checkpoint", consume_multiple=False)] = None,
    require_chained: bool = False,
    retention_days: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=15_000))] = None,
    org: str | None = None,
    run: str | None = None,
    ledger: str | None = None,
) -> int:
    """Check the rows against their receipts and the chain of events. Exits 0 sound, 1 not, 2 unreadable.

    Args:
        policy: A policy whose trustedKeys has every key that has signed, retired ones too. By default SANDBOX_POLICY.
        checkpoints: A file that `ledger checkpoint` printed, to hold the ledger against. Repeat it for more.
        require_chained: Fail what was written outside the chain, unless the oldest checkpoint covers it.
        retention_days: Fail if a row was pruned that is not this many days old.
        org: Only this org's rows. The chain is always checked whole.
        run: Only this run's rows.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or the one under XDG_STATE_HOME.
    """
    from hw_client.ledger import Checkpoint
    from hw_spec.policy import Policy

    policy = policy or settings.policy_file(os.environ)
    if not policy or not (keys := Policy.load(policy).trusted_keys):
        raise refuse("--policy", "name a policy whose trustedKeys has the line that `hw-supervisor key` prints")
    held = [Checkpoint.load(path) for path in checkpoints or ()]
    kept_since = None if retention_days is None else datetime.now(UTC) - timedelta(days=retention_days)
    with open_ledger(ledger) as book:
        found = book.verify(keys, held, org_id=org, run_id=run, require_chained=require_chained, kept_since=kept_since)
    is_all_pruned = found.pruned and org is None and run is None
    if not (found.verified or found.without_result or found.faults or is_all_pruned):
        raise refuse("", "has no such rows, so nothing was verified; check --ledger, --org and --run", book.name)
    for line in (*found.faults, *_summary(found)):
        print_line(line)
    for each in held if not found.faults else ():
        uncovered = f"; it left out {each.uncovered_rows} unchained rows" if each.uncovered_rows else ""
        print_line(f"the checkpoint of {each.taken_at} holds for {each.sequence} of {found.events} events{uncovered}")
    return REJECTED if found.faults else ACCEPTED


def checkpoint(*, read_only: bool = False, ledger: str | None = None) -> int:
    """Print what `ledger verify --checkpoint FILE` later holds the ledger against. Keep it away from its writers.

    Exits 1, and still prints it, if the ledger already shows tampering.

    Args:
        read_only: Write nothing. Rows of released clients are then left out, instead of being adopted into the chain.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or the one under XDG_STATE_HOME.
    """
    with open_ledger(ledger) as book:
        taken, adopted, fault_count = book.checkpoint(read_only=read_only)
    print(taken.to_json().decode())
    if adopted:
        _say(f"adopted {adopted} unchained rows as they are now")
    if taken.uncovered_rows:
        _say(f"{taken.uncovered_rows} unchained rows are not covered; leave out --read-only to adopt them")
    if fault_count:
        _say("the ledger already shows tampering; `hw-sandbox ledger verify` says where")
    return REJECTED if fault_count else ACCEPTED


def prune(*, before: str, force: bool = False, ledger: str | None = None) -> None:
    """Delete the rows that were settled before a time, with their calls. Their events stay, and checkpoints hold.

    Args:
        before: A time such as 2026-01-31 or 2026-01-31T09:00+01:00. By default in UTC.
        force: Prune even if the ledger shows tampering. The chain records that.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or the one under XDG_STATE_HOME.
    """
    moment = parse_time("--before", before)
    with open_ledger(ledger) as book:
        print(f"pruned {book.prune(moment, force=force)} rows")


def _summary(found: "Verification") -> Iterator[str]:
    modes = ", ".join(f"{count} in {mode} mode" for mode, count in found.verified.most_common())
    counts = f"{len(found.faults)} failed, {found.without_result} without a result"
    yield f"{found.verified.total()} verified{modes and f' ({modes})'}, {counts}"
    if found.calls:
        yield f"{found.calls} calls of sessions were checked with their rows"
    if found.unchained:
        yield f"{found.unchained} unchained: written outside the chain, by a released client or by anybody else"
    for row in found.changed_outside:
        yield f"{row} has changed since its last event, in a way that a released client could have changed it"
    if found.pruned:
        since = f", {found.pruned_since_checkpoint} since the checkpoint" if found.pruned_since_checkpoint else ""
        yield f"{found.pruned} rows from before {found.pruned_before} were pruned{since}"
    if found.forced_prunes:
        yield f"{found.forced_prunes} prunes were forced while the ledger showed tampering"


def _say(message: str) -> None:
    print(f"hw-sandbox: {message}", file=sys.stderr)
