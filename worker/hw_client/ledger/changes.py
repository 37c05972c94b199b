"""The ways in which a client changes a row. Any writer can append events, so each change is judged. Pure."""

from hw_client.ledger.events import State
from hw_client.ledger.rows import Standing
from hw_spec.reasons import Reason

_WITH_RECEIPT = (Standing.NOT_FINAL, Standing.FINAL)
#: A dispatch that is sent again after any other outcome is marked `may_have_run_before`.
_HAS_NOT_RUN = ("pending", "blocked")
_SIGNED_REASONS = frozenset(Reason)


def fault_of_change(row_type: str, before: State, after: State) -> str | None:
    """Says why no client would make this change, or any series of changes with this effect."""
    if (after.fixed, after.added_at) != (before.fixed, before.added_at):
        return "a column that never changes was changed"
    if before.may_have_run_before > after.may_have_run_before or (before.violations and not after.violations):
        return "mayHaveRunBefore or violations was cleared"
    if after.dispatch_hash != before.dispatch_hash and not (row_type == "operation" and _may_be_unsent(before)):
        return "its dispatchHash was changed"
    if before.standing == Standing.FINAL and before.progress is None and after != before:
        return "it was changed, and a refusal or an answered call never is"
    if _outcome(after) == _outcome(before):
        return None
    if after.settled_at == before.settled_at:
        return "its outcome was edited"
    if row_type == "operation" and not _gives_way(before, after):
        return "its outcome was replaced by one that cannot follow it"
    return None


def fault_of_unchained(row_type: str, before: State | None, after: State, is_adopted: bool) -> str | None:
    """Says why not even a released client, which appends no event, can have written this.

    `before` is the row's last state in the chain. If that was adopted, its sender may have been at work still.
    """
    if before and (fault := fault_of_change(row_type, before, after)):
        return fault
    if before and not is_adopted:
        is_sent_again = after.may_have_run_before or before.outcome == "blocked"
        if row_type == "call" or not is_sent_again or after.dispatch_hash != before.dispatch_hash:
            return "it was changed with no event"
    if row_type == "operation" and after.outcome == "blocked" and after.progress is None:
        reason = after.reason or ""
        if not reason or reason in _SIGNED_REASONS or reason.startswith("gate_"):
            return "it claims a refusal that has neither a receipt nor an event"
    return None


def _outcome(state: State) -> tuple[object, ...]:
    """A forged event can keep the digest and lie in the fields beside it, so all of them count."""
    return state.result, state.outcome, state.standing, state.reason, state.settled_at, state.progress


def _may_be_unsent(state: State) -> bool:
    return state.outcome == "pending" or (state.reason, state.progress) == ("no_answer", None)


def _gives_way(before: State, after: State) -> bool:
    if (after.standing in _WITH_RECEIPT) != (after.progress is not None):
        return False
    if before.standing >= Standing.REJECTED:
        shows_more = before.progress is None or (after.progress or 0) > before.progress
        return after.standing == Standing.FINAL and shows_more
    stands_higher = after.standing > before.standing and after.outcome not in _HAS_NOT_RUN
    return stands_higher or before.outcome in _HAS_NOT_RUN or after.may_have_run_before
