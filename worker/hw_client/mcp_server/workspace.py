"""The run and the session of one connection. Both begin at the first call, and begin again if they have ended."""

import asyncio
import contextlib
import json
import os
import tempfile
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from hw_client import settings
from hw_client.client import AsyncClient
from hw_client.errors import OperationFailed, SessionEnded, TreeUnconfirmed, WorkerError
from hw_client.mcp_server.local_folders import LocalFolders
from hw_client.session import AsyncProcess, AsyncSession
from hw_client.stack import DevelopmentStack
from hw_client.waiting import OnEventLoop
from hw_spec.calls import CallResult
from hw_spec.dispatch import OperationIds
from hw_spec.errors import InputError, refuse
from hw_spec.reasons import OUTCOME_LOST, Reason

_GUEST = (resources.files(__package__) / "guest.py").read_text()
#: Less than the minute after which most clients give up on a call.
_RETRY_SECONDS = 10
#: Calls a function that blocks. A caller that is cancelled still waits for its end.
in_thread = OnEventLoop().call


def connect(stack: DevelopmentStack | None, policy: Path | None, ledger: str | None) -> AsyncClient:
    """A worker is held to `policy`, and always has a ledger. A private stack is held to its own key."""
    if stack:
        with stack.connect() as started:
            return AsyncClient(stack.url, stack.token, started.policy, ledger=ledger or None, retry_seconds=0)
    return AsyncClient(
        policy=policy, ledger=ledger or settings.default_ledger(os.environ), retry_seconds=_RETRY_SECONDS
    )


class Workspace:
    """One task uses it at a time."""

    def __init__(self, client: AsyncClient, org: str, fields: Mapping[str, Any], local: LocalFolders) -> None:
        """`fields` are those of each session's dispatch."""
        try:
            OperationIds.from_wire({"orgId": org, "runId": "run", "opId": "op"})
        except InputError as error:
            raise refuse("--org", error.faults[0].message) from None
        self.client, self.local = client, local
        self.fields = {name: value for name, value in fields.items() if value}
        self.run = client.run(org, persistent=True)
        #: Whether the run has got its first files. Until then it has nothing to save.
        self.is_filled = False
        #: Set when a call may have ended the session, whose result then takes a moment to come.
        self.is_in_doubt = False
        #: The programs in the background, by the numbers that the model knows.
        self.processes: dict[int, AsyncProcess] = {}
        self.started_count = 0
        #: What the next answer must tell.
        self.notes: list[str] = []
        self._session: AsyncSession | None = None
        self._opening: asyncio.Task[AsyncSession] | None = None

    async def session(self) -> AsyncSession:
        if self._session and (self.is_in_doubt or self._session.has_ended):
            await self._forget_session_if_over(self._session)
        if self._session is None:
            # It goes on after a cancel, or a folder that takes longer than the client waits would never arrive.
            self._opening = self._opening or asyncio.create_task(self._open())
            await asyncio.wait([self._opening])
            opened, self._opening = self._opening, None
            self._session = opened.result()
        return self._session

    async def guest(self, action: str, **request: object) -> CallResult:
        """Calls a function of guest.py."""
        return await _call_guest(await self.session(), action, request)

    async def _forget_session_if_over(self, session: AsyncSession) -> None:
        try:
            await _call_guest(session, "nothing", {})
        except Exception as error:
            if not session.has_ended:
                raise
            self._session, self.processes = None, {}
            if not isinstance(error, SessionEnded | WorkerError):
                raise
            why = error.result.reason if isinstance(error, SessionEnded) else "its worker was lost"
            self.notes.append(
                f"This is a new session, since the last one ended ({why}). The files are kept. "
                "Python's variables, background programs and the browser's page are gone."
            )
        self.is_in_doubt = False

    async def _open(self) -> AsyncSession:
        try:
            await (self._confirm_tree() if self.is_filled else self._fill())
            return await self.run.session(**self.fields)
        except OperationFailed as failure:
            if failure.result.reason == Reason.RUN_STORE_LOST:
                self.is_filled = False
                self.notes.append("The worker has lost the folder. The next call starts again from the first files.")
            raise

    async def _fill(self) -> None:
        """In a new run, since an earlier attempt may have left a part of the files."""
        await self.run.close()
        self.run = self.client.run(self.run.org_id, persistent=True)
        with tempfile.TemporaryFile() as archive:
            if await in_thread(self.local.pack, archive):
                await self.run.restore(archive)
        self.is_filled = True

    async def _confirm_tree(self) -> None:
        """Fetches a result that was lost. The folder is taken as it is only on a signed word that there is none."""
        try:
            self.run.prepare("artifact_list", {})
        except TreeUnconfirmed as unconfirmed:
            if not (dispatch := unconfirmed.dispatch):
                raise
            await self.client.cancel(*dispatch.key)
            if (await self.run.send(dispatch)).reason in OUTCOME_LOST:
                await self.run.accept_tree()
                self.notes.append("The sandbox's host was interrupted. Check that your last changes are there.")

    async def end_session(self) -> None:
        """Afterwards no program is left, and the folder's hash is signed."""
        if opening := self._opening:
            opening.cancel()
            await asyncio.wait([opening])
            if not (opening.cancelled() or opening.exception()):
                self._session = opening.result()
        if self._session:
            with contextlib.suppress(OperationFailed, WorkerError):  # a result that is lost is fetched below
                await self._session.close()
        if self.is_filled:
            await self._confirm_tree()


async def _call_guest(session: AsyncSession, action: str, request: Mapping[str, object]) -> CallResult:
    # -I keeps the folder's own modules off the import path.
    return await session.exec(["python3", "-I", "-S", "-c", _GUEST, action], json.dumps(request, ensure_ascii=False))
