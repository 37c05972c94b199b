"""One client's tool calls, one at a time, and its end. Every failure becomes an answer that says what to do."""

import asyncio
import contextlib
from typing import Any

from pydantic import ValidationError

from hw_client import terminal
from hw_client.errors import CallFailed, LedgerError, OperationFailed, SessionEnded, WorkerError
from hw_client.exchanges import OnOutput
from hw_client.mcp_server import answer as answers
from hw_client.mcp_server import saving, text
from hw_client.mcp_server.answer import Answer, ToolError
from hw_client.mcp_server.tools import TOOLS, Use
from hw_client.mcp_server.workspace import Workspace
from hw_spec.errors import InputError
from hw_spec.text import quoted, suggest
from hw_spec.verifier import EvidenceRejected

_TELL_THE_USER = "You cannot fix this from here. Tell the user."
#: The first row that fits gives the next step.
_FAILURES: dict[type[Exception], str | None] = {
    ToolError: None,
    InputError: None,
    SessionEnded: "Call again for a new session. The files are kept.",
    OperationFailed: f"The sandbox could not be set up. {_TELL_THE_USER}",
    WorkerError: "The call may have run or not. Check before you repeat it, and tell the user if this goes on.",
    LedgerError: f"Nothing runs without its record. {_TELL_THE_USER}",
    EvidenceRejected: f"Nothing shows that this ran in a sandbox, so no more will run or be saved. {_TELL_THE_USER}",
    OSError: _TELL_THE_USER,
}
_EXPECTED = tuple(_FAILURES)


class Connection:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._turn = asyncio.Lock()
        self._rejection: EvidenceRejected | None = None
        #: The changes that calls have listed and that are not saved yet, or None if they are not all known.
        self._unsaved: list[str] | None = []

    async def call(self, name: str, given: dict[str, Any], on_output: OnOutput | None) -> Answer:
        """Cancelling the task interrupts the call, and the session goes on."""
        if not (tool := TOOLS.get(name)):
            return Answer(f"There is no tool {quoted(name)}; {suggest(name, TOOLS)}", is_error=True)
        try:
            args = tool.arguments.model_validate(given)
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
            fix = f"Nothing ran. {name} takes: {', '.join(tool.arguments.model_fields)}."
            return Answer(text.line(faults.replace("Value error, ", "")), is_error=True, next_step=fix)
        async with self._turn:
            if self._rejection:
                return self._failure(self._rejection)
            use = Use(self._workspace, on_output)
            try:
                answer = await tool.perform(use, args)
            except _EXPECTED as error:
                answer = self._failure(error)
            except asyncio.CancelledError:
                self._unsaved, self._workspace.is_in_doubt = None, True
                raise
            self._unsaved = None if self._unsaved is None or use.changed is None else self._unsaved + use.changed
            answer = await self._save(answer)
            answer.notes[:0], self._workspace.notes = self._workspace.notes, []
            return answer

    async def _save(self, answer: Answer) -> Answer:
        workspace = self._workspace
        if workspace.local.destination and workspace.is_filled and self._unsaved != [] and not self._rejection:
            try:
                answer.notes += await saving.after_call(workspace, self._unsaved)
            except _EXPECTED as error:
                failure = self._failure(error)
                if self._rejection:
                    return failure
                answer.note(f"The changes are not saved to the user's folder yet: {failure.outcome}")
                return answer
        self._unsaved = []
        return answer

    def _failure(self, error: Exception) -> Answer:
        if isinstance(error, EvidenceRejected):
            self._rejection = error
        self._workspace.is_in_doubt |= not isinstance(error, ToolError | InputError)
        if isinstance(error, CallFailed):
            return answers.of_call(error.result)
        next_step = next(step for kind, step in _FAILURES.items() if isinstance(error, kind))
        return Answer(text.line(str(error)), is_error=True, next_step=next_step)

    async def close(self) -> bool:
        """Ends the session, saves the folder and deletes the run. False if any of that fell short, which it says."""
        workspace, is_saved = self._workspace, False
        async with self._turn, workspace.client:
            try:
                if self._rejection:
                    with contextlib.suppress(*_EXPECTED):
                        await workspace.run.close()
                    raise self._rejection
                await workspace.end_session()
                is_saved = await saving.at_end(workspace, _say)
                await workspace.run.close()
            except _EXPECTED as error:
                run = f"{workspace.run.org_id}/{workspace.run.run_id}"
                _say(f"{error}")
                _say(f"the run {run} was not closed; on a worker, its files stay until they expire")
                return False
        return is_saved


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # the client has gone, and its pipe with it
        terminal.say(message)
