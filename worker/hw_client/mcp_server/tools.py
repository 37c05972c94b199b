"""The table of tools. Each row makes calls of the session, and returns an answer."""

import contextlib
import secrets
import signal
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from hw_client.errors import CallFailed, OperationFailed
from hw_client.exchanges import OnOutput
from hw_client.mcp_server import answer as answers
from hw_client.mcp_server import arguments, images, text
from hw_client.mcp_server.answer import Answer, ToolError
from hw_client.mcp_server.workspace import Workspace
from hw_client.session import AsyncProcess
from hw_spec.calls import CallResult
from hw_spec.reasons import Reason

_GUEST_REFUSED = 3
_LISTED_MAX = 200
#: How long a background program gets to fail or to listen, and later to heed SIGTERM.
_SETTLE_MS = 1000

M = TypeVar("M", bound=BaseModel)


@dataclass
class Use:
    """One use of a tool."""

    workspace: Workspace
    on_output: OnOutput | None = None
    #: The files that its calls have changed, or None if they could not all be listed.
    changed: list[str] | None = field(default_factory=list)

    def track(self, call: CallResult) -> CallResult:
        self.workspace.is_in_doubt |= call.state_lost
        if call.changes_omitted or (call.state_lost and call.changes is None) or self.changed is None:
            self.changed = None
        else:
            self.changed += [change.path for change in call.changes or ()]
        return call


class _Part(BaseModel):
    text: str
    lines: int
    next: tuple[int, int] | None
    size: int
    traits: list[str]


class _Edited(BaseModel):
    count: int
    line: int


class _Listing(BaseModel):
    entries: list[tuple[str, str]]
    more: bool


async def _run_program(use: Use, args: arguments.RunProgram) -> Answer:
    workspace, cwd = use.workspace, None if args.cwd == "." else args.cwd
    if args.background and (args.stdin or args.timeout_seconds):
        raise ToolError("A background program takes no stdin and no timeout_seconds. Leave those out.")
    session = await workspace.session()
    if not args.background:
        call = await session.exec(
            args.argv, args.stdin, cwd, env=args.env, timeout_ms=_ms(args.timeout_seconds), on_output=use.on_output
        )
        return await _with_files(use, call, answers.of_call(call))
    process = await session.start(args.argv, cwd, env=args.env)
    use.track(process.started)
    workspace.started_count += 1
    workspace.processes[workspace.started_count] = process
    return await _of_process(use, workspace.started_count, await process.wait(_SETTLE_MS), process.started)


async def _check_program(use: Use, args: arguments.CheckProgram) -> Answer:
    await use.workspace.session()
    if not (process := use.workspace.processes.get(args.process)):
        known = ", ".join(map(str, use.workspace.processes)) or "none"
        raise ToolError(f"Process {args.process} has ended, or never was. Start it again. In the background: {known}.")
    if args.stop:
        *earlier, last = await _stop(use, process)
        answer = await _of_process(use, args.process, last, *earlier)
        if not last.running and last.reason in (None, Reason.SIGNALED, Reason.EXIT_NONZERO):
            answer.outcome, answer.is_error = f"ok, process {args.process} has ended", False
        return answer
    if wait_ms := _ms(args.wait_seconds):
        return await _of_process(use, args.process, await process.wait(wait_ms, on_output=use.on_output))
    return await _of_process(use, args.process, await process.output())


async def _stop(use: Use, process: AsyncProcess) -> list[CallResult]:
    calls = []
    for number in (signal.SIGTERM, signal.SIGKILL):
        calls += [use.track(await process.signal(number)), use.track(await process.wait(_SETTLE_MS))]
        if not calls[-1].running:
            break
    return calls


async def _of_process(use: Use, number: int, call: CallResult, *earlier: CallResult) -> Answer:
    answer = answers.of_call(call)
    streams = [("stdout", "".join(each.stdout for each in (*earlier, call)))]
    answer.blocks = [*streams, ("stderr", "".join(each.stderr for each in (*earlier, call)))]
    if call.running and call.reason in (None, Reason.TIMEOUT):
        next_step = f"check_program with process={number} gets more output, waits for it or stops it."
        answer = Answer(f"ok, process {number} is running", blocks=answer.blocks, next_step=next_step)
    elif not call.running:
        del use.workspace.processes[number]
    return await _with_files(use, call, answer)


async def _run_python(use: Use, args: arguments.RunPython) -> Answer:
    session = await use.workspace.session()
    call = await session.python(args.code, timeout_ms=_ms(args.timeout_seconds), on_output=use.on_output)
    return await _with_files(use, call, answers.of_cell(call))


async def _with_files(use: Use, call: CallResult, answer: Answer) -> Answer:
    """Adds the changed files. A few new images among them are plots, unless those are shown already."""
    answer.notes += answers.changed_files(use.track(call))
    if call.changes is None and call.status == "ok":
        answer.note("The folder has too many files to tell which have changed.")
    plots = [each.path for each in call.changes or () if each.kind != "deleted" and _is_image(each.path)]
    if not (answer.shown or call.state_lost) and len(plots) <= images.MAX_COUNT:
        for path in plots:
            await _show_file(use, answer, path)
    return answer


async def _show_file(use: Use, answer: Answer, path: str) -> None:
    data = b""
    with contextlib.suppress(CallFailed, ValueError):  # it has gone, or has a name that no call can spell
        data = await _image_bytes(use, path)
    answer.show(data, text.name(path))


class _TooLarge(Exception):
    pass


async def _image_bytes(use: Use, path: str) -> bytes:
    """Empty for a file that is too large, of which only the first piece is fetched."""

    def check(size: int, _: int) -> None:
        if size > images.MAX_BYTES:
            raise _TooLarge

    with tempfile.TemporaryDirectory(prefix="hw-image-") as scratch, contextlib.suppress(_TooLarge):
        session = await use.workspace.session()
        use.track(await session.download(path, local := Path(scratch, "image"), on_progress=check))
        return local.read_bytes()
    return b""


async def _read_file(use: Use, args: arguments.ReadFile) -> Answer:
    name = text.name(args.path)
    if _is_image(args.path):
        try:
            image = images.checked(await _image_bytes(use, args.path))
        except CallFailed as failure:
            if failure.result.reason != Reason.ARTIFACT_NOT_FOUND:
                raise
            raise ToolError(f"{name}: It does not exist. Use list_files to see what does.") from None
        if not image:
            raise ToolError(f"{name} cannot be shown. {images.RULE} Make it smaller with run_python.")
        return Answer(f"{name}, {len(image.data)} bytes", shown=[image])
    place = {"line": args.start_line, "column": args.start_column, "max_lines": args.max_lines}
    part = await _ask(use, _Part, "read", args.path, **place, max_bytes=answers.BLOCKS_MAX_BYTES)
    answer = Answer(text.line(", ".join([name, f"{part.size} bytes", *part.traits])), is_file=True)
    end = "" if part.next else ", the end" if args.start_line > 1 else ", all"
    answer.blocks.append((f"lines {args.start_line} to {args.start_line + part.lines - 1}{end}", part.text))
    if part.next:
        column = f" and start_column={part.next[1]}" * (part.next[1] > 1)
        answer.next_step = f"For more, use start_line={part.next[0]}{column}."
    return answer


async def _write_file(use: Use, args: arguments.WriteFile) -> Answer:
    data = args.content.encode()
    use.track(await (await use.workspace.session()).write(args.path, data))
    return _written(use, args.path, f"ok, wrote {len(data)} bytes to {text.name(args.path)}")


async def _edit_file(use: Use, args: arguments.EditFile) -> Answer:
    request = {"old": args.old_text, "new": args.new_text, "replace_all": args.replace_all}
    edited = await _ask(use, _Edited, "edit", args.path, **request)
    where = f"{edited.count} places, from line" if edited.count > 1 else "the text at line"
    return _written(use, args.path, f"ok, replaced {where} {edited.line} of {text.name(args.path)}")


def _written(use: Use, path: str, outcome: str) -> Answer:
    """The path is saved also where no call lists changes, as in .git."""
    if use.changed is not None:
        use.changed.append(path)
    return Answer(outcome)


async def _list_files(use: Use, args: arguments.ListFiles) -> Answer:
    page = {"skip": args.skip, "max_entries": _LISTED_MAX, "max_bytes": answers.BLOCKS_MAX_BYTES}
    found = await _ask(use, _Listing, "list", args.path, depth=args.depth, **page)
    lines = [f"{text.name(path, 1100)} {detail}".rstrip() for path, detail in found.entries]
    answer = Answer("ok" if lines else "ok, no files", blocks=[(f"to depth {args.depth}", "\n".join(lines))])
    if found.more:
        answer.next_step = f"There are more. Use skip={args.skip + len(lines)}, or a deeper path."
    return answer


async def _ask(use: Use, model: type[M], action: str, path: str, **request: object) -> M:
    call = use.track(await use.workspace.guest(action, path=path, **request))
    if call.exit_code == _GUEST_REFUSED:
        raise ToolError(f"{text.name(path)}: {text.line(call.stderr)}")
    if call.status != "ok":
        raise CallFailed(call)
    try:
        return model.model_validate_json(call.stdout_bytes)
    except ValidationError:
        raise ToolError("The sandbox's answer was cut or damaged. Ask for less, or use run_python.") from None


async def _browse(use: Use, args: arguments.Browse) -> Answer:
    steps = [{"type": "goto", "url": args.url}] * bool(args.url) + (args.steps or [{"type": "outline"}])
    # A screenshot without a path is only to be looked at.
    unnamed = {
        number: f".hw-screenshot-{secrets.token_hex(4)}.png"
        for number, step in enumerate(steps)
        if step.get("type") == "screenshot" and "path" not in step
    }
    steps = [step | {"path": unnamed[number]} if number in unnamed else step for number, step in enumerate(steps)]
    session = await use.workspace.session()
    try:
        call = await session.browse(*steps, timeout_ms=_ms(args.timeout_seconds))
        answer = answers.of_browsing(use.track(call), steps)
        answer.notes += answers.changed_files(call, but=unnamed.values())
        done = zip(steps, answers.rows(call.payload or {}, "steps"), strict=False)
        taken = [step["path"] for step, row in done if step["type"] == "screenshot" and row.get("status") == "ok"]
        for path in taken[: images.MAX_COUNT]:
            await _show_file(use, answer, path)
        if len(taken) > images.MAX_COUNT:
            answer.note(images.TOO_MANY)
    finally:
        for path in unnamed.values():
            with contextlib.suppress(OperationFailed):
                use.track(await session.remove(path))
    return answer


def _is_image(path: str) -> bool:
    return path.lower().endswith(images.SUFFIXES)


def _ms(seconds: float | None) -> int | None:
    return max(10, round(seconds * 1000)) if seconds else None


class Tool(NamedTuple):
    arguments: type[arguments.Arguments]
    perform: Callable[[Use, Any], Awaitable[Answer]]
    is_read_only: bool = False


TOOLS = {
    "run_program": Tool(arguments.RunProgram, _run_program),
    "check_program": Tool(arguments.CheckProgram, _check_program),
    "run_python": Tool(arguments.RunPython, _run_python),
    "read_file": Tool(arguments.ReadFile, _read_file, is_read_only=True),
    "write_file": Tool(arguments.WriteFile, _write_file),
    "edit_file": Tool(arguments.EditFile, _edit_file),
    "list_files": Tool(arguments.ListFiles, _list_files, is_read_only=True),
    "browse": Tool(arguments.Browse, _browse),
}
