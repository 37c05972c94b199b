"""The table of calls. Each row turns a call's arguments into a step for the shell, or raises the denial.

Every program is admitted and launched by the kind that would launch it as an operation of its own.
"""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hw_spec import calls
from hw_spec.browser import BrowserAction
from hw_spec.dispatch import ArtifactDownload, FolderExport, FolderMove, FolderRemove
from hw_spec.errors import InputError
from hw_spec.limits import KIB, TIB
from hw_spec.reasons import Reason
from hw_supervisor.operation.kinds.exec_argv import ExecArgvKind
from hw_supervisor.operation.kinds.folder import archives, files, programs
from hw_supervisor.operation.kinds.session import SessionKind
from hw_supervisor.operation.session.jobs import BROWSER, EXEC, PYTHON, TRANSFER, Job, Jobs, Step
from hw_supervisor.operation.values import Held
from hw_supervisor.policy import admission, shell_call
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.shell_call import ShellCall

#: Unlike our other guests, it sees the runtime's packages. The folder's own modules come only after it has loaded.
_NOTEBOOK = [
    "-u",
    "-c",
    "import sys; del sys.path[0]; sys.path.append('/runtime/bin'); import hw_guest.notebook.__main__",
]
_ADAPTER = shell_call.guest_argv("browser", "session")
#: The rest of an answer is for its error, or its console messages.
_VALUES_MAX_BYTES = calls.ANSWER_MAX_BYTES - 1024 * KIB
_WORDING = files.WORDING | {
    "artifact_not_found": "The session's folder has no file {subject}. list() shows its files. If the run has no "
    "lasting folder, its earlier files are in /workspace/input, where only programs read them.",
    "artifact_failed MSGSIZE": "The content of {subject} did not have args.sizeBytes, so nothing was written.",
}


@dataclass(frozen=True)
class Scene:
    """What a row may look at."""

    held: Held
    kind: SessionKind
    jobs: Jobs

    def program(self, slot: int, **args: object) -> Job:
        admitted, row = self.held.planned.admitted, programs.ExecKind if self.held.visit else ExecArgvKind
        try:
            kind = row(row.model.from_wire(args, "args"))
        except InputError as error:
            raise Ending(Reason.INVALID_ARGS, str(error)) from None
        admission.require_program(kind.program(), admitted.terms.programs)
        admission.require_env(kind.env(), admitted.request.dispatch, admitted.terms)
        kind.check(admitted.terms)
        return Job(slot, "program", kind.call(admitted.terms), kind.subject(), kind.wording)


def _ask(scene: Scene, slot: int, argv: list[str], request: dict[str, Any]) -> Step:
    running = scene.jobs.driver(slot)
    job = running or replace(scene.program(slot, argv=argv), style="driver")
    line = json.dumps(request, ensure_ascii=False).encode() + b"\n"
    return Step(job, starts=not running, stdin=line, follow=True, until="answered", at_timeout="interrupt")


def _python(scene: Scene, args: calls.PythonCall) -> Step:
    request = {"code": args.code, "resultsMaxBytes": _VALUES_MAX_BYTES}
    return _ask(scene, PYTHON, [scene.kind.args.python, *_NOTEBOOK], request)


def _browse(scene: Scene, args: BrowserAction) -> Step:
    places = {"input": scene.kind.top if scene.held.visit else "/workspace/input", "output": scene.kind.top}
    viewport = {} if "viewport" in args.model_fields_set else {"viewport": None}
    return _ask(scene, BROWSER, _ADAPTER, args.to_wire() | viewport | places | {"room": _VALUES_MAX_BYTES})


def _run(job: Job, stdin: bytes = b"", has_more: bool = False) -> Step:
    """An interrupt lets the archiver remove what it has unpacked."""
    step = Step(job, starts=True, stdin=stdin, at_timeout="interrupt" if job.style == "transfer" else "kill")
    return replace(step, until="fed") if has_more else replace(step, close_stdin=True, follow=True, until="ended")


def _exec(scene: Scene, args: calls.ProgramCall) -> Step:
    job = scene.program(EXEC, **args.model_dump(exclude_none=True))
    return _run(job, job.call.stdin)


def _start(scene: Scene, args: calls.ProgramCall) -> Step:
    job = scene.program(scene.jobs.free_slot(), **args.model_dump(exclude_none=True))
    return Step(job, starts=True, stdin=job.call.stdin, until="started")


def _input(scene: Scene, args: calls.InputCall) -> Step:
    job = scene.jobs.started_by(args.process)
    return Step(job, stdin=base64.b64decode(args.stdin_base64), close_stdin=args.close, until="fed")


def _handler(name: str, path: str, **fields: object) -> Job:
    return Job(TRANSFER, "transfer", ShellCall(name, {"path": path, **fields}), path or ".", _WORDING)


def _read(_: Scene, args: ArtifactDownload) -> Step:
    return _run(_handler("folder_read", args.path, offset=0, length=None, maxLength=TIB))


def _write(_: Scene, args: calls.WriteCall) -> Step:
    job = _handler("folder_write", args.path, executable=args.executable, sizeBytes=args.size_bytes)
    return _run(job, base64.b64decode(args.stdin_base64), args.more)


def _remove(_: Scene, args: FolderRemove) -> Step:
    return _run(_handler("folder_remove", args.path))


def _move(scene: Scene, args: FolderMove) -> Step:
    files.MoveKind(args).check(scene.held.planned.admitted.terms)
    return _run(_handler("folder_move", args.path, to=args.to))


def _archiver(scene: Scene, *words: object) -> Job:
    return replace(scene.program(TRANSFER, argv=[*archives.ARCHIVER, *map(str, words)]), style="transfer")


def _export(scene: Scene, args: FolderExport) -> Step:
    return _run(_archiver(scene, "pack", args.path or "."))


def _import(scene: Scene, args: calls.ImportCall) -> Step:
    """The room is what the folder had when the session began."""
    visit, caps = scene.held.visit, scene.held.planned.admitted.terms.caps
    room = visit.found.room if visit else (caps.max_bytes("output"), caps.workspace.max_entries)
    job = _archiver(scene, "replace" if args.replace else "merge", args.path or ".", *room)
    return _run(job, base64.b64decode(args.stdin_base64), args.more)


#: The arguments of each are those of `hw_spec.calls.CALL_ARGS`.
CALLS: dict[str, Callable[[Scene, Any], Step]] = {
    "open": lambda *_: Step(),
    "close": lambda *_: Step(),
    "python": _python,
    "browse": _browse,
    "exec": _exec,
    "start": _start,
    "input": _input,
    "signal": lambda scene, args: Step(scene.jobs.started_by(args.process), signal=args.signal),
    "output": lambda scene, args: Step(scene.jobs.started_by(args.process), follow=True),
    "wait": lambda scene, args: Step(scene.jobs.started_by(args.process), follow=True, until="ended"),
    "read": _read,
    "write": _write,
    "list": lambda _, args: _run(_handler("folder_list", args.prefix)),
    "remove": _remove,
    "move": _move,
    "export": _export,
    "import": _import,
}
