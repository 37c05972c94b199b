"""Turns what the browser adapter printed into `browser_action`'s payload. Its lines are untrusted."""

from typing import Any

from hw_spec.browser import BrowserAction, StepOutcome
from hw_spec.hashing import canonical_digest
from hw_spec.reasons import Reason
from hw_spec.text import inert
from hw_supervisor.endings import Ending

_DEPTH_MAX = 64


def read(action: BrowserAction, printed: bytes, truncated: bool) -> tuple[dict[str, Any], Ending | None]:
    """Every step gets an outcome, and the first that failed is the operation's ending."""
    lines = printed.split(b"\n", len(action.steps))[:-1]
    rows, ending = [], None
    for number, step in enumerate(action.steps):
        if ending:
            outcome = StepOutcome(status="skipped")
        elif number < len(lines):
            outcome = _outcome(lines[number])
        elif truncated:
            outcome = _failed("the steps' results passed stdioMaxBytes; read less, or raise that limit")
        else:
            outcome = _failed("the browser stopped before this step ended; see stderr")
        if outcome.status != "ok" and not ending:
            message = f"args.steps.{number} ({step['type']}) failed: {inert(outcome.error or '')}"
            ending = Ending(Reason.BROWSER_STEP_FAILED, message)
        rows.append({"type": step["type"], **outcome.to_wire()})
    return {"steps": rows}, ending


def _outcome(line: bytes) -> StepOutcome:
    try:
        outcome = StepOutcome.from_json(line)
        canonical_digest(outcome.value)
        if _depth(outcome.value) <= _DEPTH_MAX:
            return outcome
    except (ValueError, RecursionError):
        pass
    return _failed("the browser's answer was malformed, so what it did afterwards is unknown")


def _depth(value: object) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(_depth, children), default=0)


def _failed(error: str) -> StepOutcome:
    return StepOutcome(status="error", error=error)
