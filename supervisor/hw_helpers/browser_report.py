"""Turns what the browser adapter printed into the payload of `browser_action`. Those lines are untrusted.

argv[1]  JSON: `{"types": [each step's type], "truncated": whether stdin was cut at stdioMaxBytes}`
stdin    what the adapter printed, which should be one line of JSON for each step that ended
stdout   a line of at most 8 KiB, `{"failure": null or the ending's message}`, and then the payload
         `{"steps": [...]}` in RFC 8785 form

The RFC 8785 form is for sealing, and is not always fit to send. It writes the float 2.0**60 as 1152921504606847000,
which a client reads as an integer that has no RFC 8785 form, so that the receipt cannot be checked. With
`"wireForm": true` in argv[1], the first line also has `canonicalBytes`, and after that many bytes the same payload
follows as one line of ordinary JSON, with no line break at its end.
"""

import json
import re
import sys
from dataclasses import dataclass
from typing import Any, BinaryIO

import rfc8785

_HEAD_MAX_BYTES = 8192
_ERROR_MAX_CHARACTERS = 2000
_DEPTH_MAX = 64
_MALFORMED = "the browser's answer was malformed, so what it did afterwards is unknown"
_TRUNCATED = "the steps' results passed stdioMaxBytes; read less, or raise that limit"
_STOPPED = "the browser stopped before this step ended; see stderr"
#: What a terminal would obey. It is the set that `hw_spec.text.inert` escapes, and a test keeps the two alike.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class StepOutcome:
    status: str
    value: Any = None
    error: str | None = None


def main() -> None:
    request = json.loads(sys.argv[1])
    rows, failure = [], None
    for number, kind in enumerate(request["types"]):
        outcome = StepOutcome("skipped") if failure else _read_outcome(sys.stdin.buffer, request["truncated"])
        if outcome.status != "ok" and not failure:
            failure = f"args.steps.{number} ({kind}) failed: {_escape_controls(outcome.error or '')}"
        rows.append({"type": kind, "status": outcome.status, "value": outcome.value, "error": outcome.error})
    canonical = rfc8785.dumps({"steps": rows})
    if request.get("wireForm"):
        wire = json.dumps({"steps": rows}, ensure_ascii=False, separators=(",", ":")).encode()
        sys.stdout.buffer.writelines([_head(failure, canonicalBytes=len(canonical)), canonical, wire])
    else:
        sys.stdout.buffer.writelines([_head(failure), canonical])
    sys.stdout.buffer.flush()


def _read_outcome(printed: BinaryIO, truncated: bool) -> StepOutcome:
    """The next step's outcome. A line that is missing, unfinished or malformed is that step's failure."""
    line = printed.readline()
    if not line.endswith(b"\n"):
        return StepOutcome("error", error=_TRUNCATED if truncated else _STOPPED)
    try:
        outcome = StepOutcome(**json.loads(line.decode("utf-8-sig"), object_pairs_hook=_without_repeats))
        rfc8785.dumps([outcome.value, outcome.error])  # refuses NaN, lone surrogates and integers from 2^53 up
        if _is_well_formed(outcome):
            return outcome
    except (ValueError, TypeError, RecursionError):
        pass
    return StepOutcome("error", error=_MALFORMED)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key appears twice")
    return members


def _is_well_formed(outcome: StepOutcome) -> bool:
    error = outcome.error
    has_valid_error = error is None or (isinstance(error, str) and len(error) <= _ERROR_MAX_CHARACTERS)
    return outcome.status in ("ok", "error", "skipped") and has_valid_error and _depth(outcome.value) <= _DEPTH_MAX


def _depth(value: object) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(_depth, children), default=0)


def _escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _head(failure: str | None, **more: int) -> bytes:
    """The first line of the output. A message that its escapes make too long is cut; the payload has all of it."""
    line = rfc8785.dumps({"failure": failure, **more}) + b"\n"
    if failure and len(line) > _HEAD_MAX_BYTES:
        return _head(failure[: len(failure) * 3 // 4] + "...", **more)
    return line
