"""Holds one result against what the witness saw, and against the dispatch's earlier results. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from hw_probes.soak.witness import Sighting
from hw_spec.reasons import NOT_KEPT
from hw_spec.result import Result

#: A program that ended in one of these ways ran to its own end.
_FINISHED = frozenset({"ok", "exit_nonzero"})
#: These say that the dispatch was sent before, and that its own result is not at hand.
NO_RESULT_AT_HAND = frozenset({"interrupted", "result_expired"})


def ending_of(result: Result) -> str:
    return str(result.reason or "ok")


@dataclass(frozen=True)
class Outcome:
    """As much of a result as it takes to tell it from another."""

    ending: str
    #: The receipt's, which covers every field. None for an ending that is signed anew for each resend.
    signature: str | None
    #: False for a refusal that is judged afresh when the dispatch is sent again, and for `result_expired`.
    is_final: bool

    @classmethod
    def of(cls, result: Result) -> Self:
        ending, had_sandbox = ending_of(result), result.limits is not None
        is_signed_anew = ending in {*NO_RESULT_AT_HAND, "cancelled"} and not had_sandbox
        is_final = had_sandbox or ending not in {*NOT_KEPT, "result_expired"}
        return cls(ending, None if is_signed_anew else result.receipt.signatures[0].sig, is_final)


def second_outcome(first: Outcome, later: Outcome, excused: frozenset[str]) -> Iterator[str]:
    """`excused` has the endings that may stand in for a result which the supervisor no longer has."""
    if first.is_final and later != first and later.ending not in excused:
        yield f"outcomes: it ended {first.ending}, and a resend got another result, which says {later.ending}"


def false_ending(result: Result, seen: Sighting, sent_at: float) -> Iterator[str]:
    """For a watched program, whose dispatch was first sent no earlier than `sent_at`."""
    ending = ending_of(result)
    if seen.starts > 1 or (seen.starts == 0 and ending in _FINISHED):
        yield f"starts: it ended {ending}, and its program started {seen.starts} times"
    if result.limits is None:
        if seen.starts and ending not in NO_RESULT_AT_HAND:
            yield f"starts: it ended {ending} with no sandbox, but its program ran"
        return
    allowed = result.limits.timeout_ms / 1000
    if ending in _FINISHED and seen.least_seconds > allowed:
        yield f"deadline: it ended {ending}, but ran for at least {seen.least_seconds:.2f} s of {allowed} s"
    # Half, because whatever keeps the deadline needs a moment to see that the program has ended.
    if ending == "timeout" and seen.ends and seen.ended_by - sent_at < allowed / 2:
        yield f"deadline: it ended timeout, but ran for at most {seen.ended_by - sent_at:.2f} s of {allowed} s"


def false_cleanup(result: Result, seen: Sighting | None, has_slot: bool) -> Iterator[str]:
    """`seen` and `has_slot` are from a look that was taken after the result arrived."""
    if result.cleanup.process_tree_reaped and seen and seen.is_running:
        yield "cleanup: it signs processTreeReaped, but a process of it still runs"
    if result.cleanup.workspace_torn_down and has_slot:
        yield f"cleanup: it ended {ending_of(result)} and signs workspaceTornDown, but its folder is still there"
