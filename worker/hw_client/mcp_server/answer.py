"""What a model is told: the outcome first, then the output, the changed files, and what to do next."""

import base64
import contextlib
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from hw_client.mcp_server import images, text
from hw_spec.calls import CallResult
from hw_spec.reasons import Reason

#: For all the blocks of one answer together.
BLOCKS_MAX_BYTES = 12_000
_BLOCKS_MAX = 30
_NEXT_STEPS = {
    Reason.TIMEOUT: "Give it a larger timeout_seconds, or start it with run_program and background=true.",
    Reason.EXECUTABLE_NOT_ALLOWED: "Launch an allowed program, or do the work with run_python.",
    Reason.LIMIT_ABOVE_CEILING: "Give a smaller timeout_seconds, or stop a background program with check_program.",
    Reason.PYTHON_ERROR: "Fix the code and run it again. Variables are kept.",
    Reason.BROWSER_STEP_FAILED: "The page stays as it is. An outline step shows what is on it.",
    Reason.MEMORY_LIMIT: "Work on less data at a time. The files are kept.",
}
#: The supervisor's advice is for a program that dispatches, and a model cannot follow it.
_OFFLINE_HINT, _OFFLINE_PAGE = "network='proxy-only'", "ERR_INTERNET_DISCONNECTED"
_ASK_FOR_NETWORK = "Work without the network, or ask the user to start this server with --network proxy-only."


class ToolError(Exception):
    """Its message has the cause and the fix, and is safe to show."""


@dataclass
class Answer:
    outcome: str
    is_error: bool = False
    #: Each is a label of ours and text from the sandbox.
    blocks: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shown: list[images.Image] = field(default_factory=list)
    next_step: str | None = None
    #: A file's text keeps its colour codes, as escapes.
    is_file: bool = False

    def show(self, data: bytes, what: str) -> None:
        if len(self.shown) == images.MAX_COUNT:
            self.note(images.TOO_MANY)
        elif image := images.checked(data):
            self.shown.append(image)
        else:
            self.note(f"{what} is not shown. {images.RULE}")

    def note(self, note: str) -> None:
        self.notes += [note] * (note not in self.notes)

    def as_text(self) -> str:
        clean = text.content if self.is_file else text.output
        blocks = [(label, clean(content)) for label, content in self.blocks if content]
        if len(blocks) > _BLOCKS_MAX:
            self.note(f"{len(blocks) - _BLOCKS_MAX} results in the middle are left out.")
            blocks = blocks[: _BLOCKS_MAX // 2] + blocks[-_BLOCKS_MAX // 2 :]
        most = _share([len(content.encode()) for _, content in blocks])
        lines = [self.outcome]
        for label, content in blocks:
            is_cut = len(content.encode()) > most
            lines += [f"{label}{' (start and end)' * is_cut}:", text.fenced(text.clip(content, most))]
            if is_cut:
                self.note("To see what was cut, print less, or write it to a file and use read_file.")
        return "\n".join([*lines, *self.notes, *([f"Next: {self.next_step}"] if self.next_step else [])])


def _share(sizes: list[int]) -> int:
    """The most that one block may have. Short blocks stay whole, and the long ones share the rest."""
    room = BLOCKS_MAX_BYTES
    for done, size in enumerate(sorted(sizes)):
        if size > (even := room // (len(sizes) - done)):
            return even
        room -= size
    return BLOCKS_MAX_BYTES


def of_call(call: CallResult) -> Answer:
    blocks = [("stdout", call.stdout), ("stderr", call.stderr)]
    if call.reason is None:
        return Answer("ok" if call.exit_code is None else f"ok, exit code {call.exit_code}", blocks=blocks)
    outcome = f"{call.reason}: {text.line(call.message or '')}"
    next_step = _ASK_FOR_NETWORK if _OFFLINE_HINT in outcome else _NEXT_STEPS.get(call.reason)
    return Answer(outcome, True, blocks, next_step=next_step)


def of_cell(call: CallResult) -> Answer:
    answer = of_call(call)
    for bundle in call.results:
        if encoded := bundle.get("image/png") or bundle.get("image/jpeg"):
            data = b""
            with contextlib.suppress(ValueError, TypeError):
                data = base64.b64decode(encoded)
            answer.show(data, "A figure")
        else:
            answer.blocks.append(("result", _as_text(bundle.get("text/plain"))))
    if (call.payload or {}).get("resultsOmitted"):
        answer.note("Some results were too large to bring back.")
    if error := call.error:
        answer.blocks.append(("error", error.traceback or f"{error.name}: {error.value}"))
    return answer


def of_browsing(call: CallResult, steps: list[dict[str, Any]]) -> Answer:
    """The labels come from `steps`, which the client has checked, since the sandbox writes the payload."""
    answer, payload = of_call(call), call.payload or {}
    if payload:
        answer.blocks = []  # Chromium's own log helps only if it gave no answer
    for number, (step, row) in enumerate(zip(steps, rows(payload, "steps"), strict=False), 1):
        if row.get("error"):
            answer.blocks.append((f"step {number}, {step['type']}, failed", _as_text(row["error"])))
            if _OFFLINE_PAGE in _as_text(row["error"]):
                answer.next_step = _ASK_FOR_NETWORK
        elif step["type"] != "screenshot":
            answer.blocks.append((f"step {number}, {step['type']}", _as_text(row.get("value"))))
    for label, key in (("console", "console"), ("page errors", "pageErrors")):
        said = [f"{row.get('level')}: {row.get('text')} ({row.get('url')})" for row in rows(payload, key)]
        answer.blocks.append((label, "\n".join(each.removesuffix(" ()") for each in said)))
    return answer


def changed_files(call: CallResult, but: Collection[str] = ()) -> list[str]:
    changes = [each for each in call.changes or () if each.path not in but]
    by_kind = {kind: [each.path for each in changes if each.kind == kind] for kind in ("added", "modified", "deleted")}
    lines = [f"{kind}: {text.names(paths)}" for kind, paths in by_kind.items() if paths]
    return lines + ([f"{call.changes_omitted} more files have changed."] if call.changes_omitted else [])


def rows(payload: dict[str, Any], key: str) -> list[dict[str, Any]]:
    found = payload.get(key)
    return [row if isinstance(row, dict) else {} for row in found] if isinstance(found, list) else []


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
