"""What all the operations of a run share: its ids, what it knows of its files, and the way a dispatch is sent."""

import contextlib
import secrets
from collections.abc import Awaitable, Mapping
from typing import Any, Generic, TypeVar, cast

from pydantic.alias_generators import to_camel

from hw_client import folders
from hw_client.base_client import BaseClient
from hw_client.dispatcher import OnDispatch
from hw_client.errors import OperationFailed
from hw_client.exchanges import Exchange, HashRecordingExchange, OnOutput, exchange_for
from hw_client.file_hashes import FileHashes
from hw_client.tree_tracker import TreeTracker
from hw_client.versions import Prepared
from hw_spec.calls import CallResult
from hw_spec.dispatch import Dispatch
from hw_spec.errors import refuse
from hw_spec.limits import FolderLimits
from hw_spec.result import Result
from hw_spec.tree import EMPTY_TREE

C = TypeVar("C", bound=BaseClient)


class RunCore(Generic[C]):
    """Wherever a method takes `fields`, they are further fields of the dispatch, such as `runtime` and `limits`."""

    def __init__(
        self,
        client: C,
        org_id: str,
        run_id: str | None = None,
        specialist_id: str | None = None,
        *,
        shared: bool = False,
        persistent: bool = False,
    ) -> None:
        """`shared` says that others write to this run too, so that its own results do not tell what a file holds.

        `persistent` gives the run a working folder that lasts from one operation to the next.
        """
        self.client = client
        self.org_id = org_id
        self.run_id = run_id or f"run-{secrets.token_hex(8)}"
        self.specialist_id = specialist_id
        #: Echoed in every dispatch, so that lost files are an error and never an empty folder.
        self.store_id: str | None = None
        self._dispatcher = client._dispatcher
        self._may_exist_already = run_id is not None
        #: The operations without a result, which may have left files.
        self._unanswered: set[str] = set()
        self._hashes = FileHashes(shared or persistent)  # a tree's hash covers all its files
        self._tree = TreeTracker(None if run_id else EMPTY_TREE, shared) if persistent else None
        #: Those that are open. The class is `session.BaseSession`, which is built on this one.
        self._sessions: set[Any] = set()

    @property
    def persistent(self) -> bool:
        return self._tree is not None

    @property
    def tree_hash(self) -> str | None:
        """The lasting folder as this run's last result showed it."""
        return self._tree.hash if self._tree else None

    @property
    def _folder_session(self) -> Any:
        """The session that holds the lasting folder, if one does."""
        return next(iter(list(self._sessions)), None) if self._tree else None

    def _folder_limits(self) -> FolderLimits:
        manifest = self._dispatcher.manifest
        return (manifest and manifest.folder) or folders.USUAL_LIMITS

    def prepare(self, op: str, args: dict[str, Any], /, **fields: Any) -> Dispatch:
        """Returns the dispatch exactly as `send` will send it. Whoever stores it can send it again after a crash.

        Unless `schema_version` is given, it has the oldest version that the policy accepts.
        """
        with self._dispatcher.refusals.blocking():
            return self._build(op, args, fields).dispatch

    def _prepare(self, op: str, args: dict[str, Any], /, **fields: Any) -> Prepared:
        """Prepares an operation that is sent at once. What a subclass's own `prepare` returns is sent as it is."""
        if type(self).prepare is not RunCore.prepare:
            return Prepared(self.prepare(op, args, **fields), is_version_open=False)
        return self._build(op, args, fields)

    def _build(self, op: str, args: dict[str, Any], fields: dict[str, Any]) -> Prepared:
        ids = {"orgId": self.org_id, "runId": self.run_id, "opId": f"op-{secrets.token_hex(8)}"}
        owner = {"specialistId": self.specialist_id, "storeId": self.store_id}
        named = {to_camel(name) if "_" in name else name: value for name, value in fields.items()}
        prepared = self.client._prepare(
            {**ids, **owner, **self._folder_fields(op, named), "op": op, "args": args, **named}
        )
        if named.get("nonce") is None or "opId" not in named:
            self._hashes.record_new(prepared.dispatch)
        return prepared

    def _folder_fields(self, op: str, named: Mapping[str, Any]) -> dict[str, Any]:
        if self._tree is None:
            return {}
        if op == "run_close" or "expectTreeHash" in named:
            return {"persistent": True}
        session = self._folder_session
        return {"persistent": True, "expectTreeHash": self._tree.expected(session and session.dispatch.op_id)}

    def _turn(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._tree.turns.take(self._dispatcher.waiter) if self._tree else contextlib.nullcontext()

    async def _send(self, dispatch: Dispatch, on_output: OnOutput | None = None) -> Result:
        """Sends what `prepare` returned. Returns the result whatever its status."""
        async with self._dispatcher.refusals.waiting(), self._turn():
            return await self._perform(self.client._prepare(dispatch), exchange_for(on_output))

    async def _dispatch(self, /, op: str, args: dict[str, Any], **fields: Any) -> Result:
        """Runs any operation of the manifest, and returns the result whatever its status."""
        return await self._operate(op, args, fields, Exchange())

    async def _operate(
        self,
        op: str,
        args: dict[str, Any],
        fields: Mapping[str, Any],
        exchange: Exchange,
        on_dispatch: OnDispatch | None = None,
    ) -> Result:
        async with self._dispatcher.refusals.waiting(), self._turn():
            return await self._perform(self._prepare(op, args, **fields), exchange, on_dispatch)

    async def _perform(self, prepared: Prepared, exchange: Exchange, on_dispatch: OnDispatch | None = None) -> Result:
        dispatch, recording = prepared.dispatch, HashRecordingExchange(exchange, self._tree or self._hashes)
        self._unanswered.add(dispatch.op_id)
        was_sent_before = self._tree and self._tree.record_sending(dispatch)
        try:
            with self._hashes.sending(dispatch):
                result = await self._dispatcher.dispatch(prepared, recording, on_dispatch)
        finally:
            if self._tree and not (was_sent_before or recording.may_have_run):
                self._tree.record_not_run(dispatch)
        self.store_id = result.store_id or self.store_id
        self._unanswered.discard(dispatch.op_id)
        return result


def succeeded(result: Result) -> Result:
    if result.status != "ok":
        raise OperationFailed(result)
    return result


async def as_result(call: Awaitable[CallResult]) -> Result:
    """While a session holds the folder, a file method returns its last call, which has the same `status` and ids.

    The method is still declared to return a Result, so that typed programs that open no session need not change.
    """
    return cast(Result, await call)


def call_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """What a file method's fields mean for the call that takes its place. Only a timeout means anything."""
    limits = dict(fields.get("limits") or {})
    timeout_ms = fields.get("timeout_ms", limits.pop("timeoutMs", None))
    for name in [*(f"limits.{limit}" for limit in limits), *(fields.keys() - {"limits", "timeout_ms"})]:
        raise refuse(name, "cannot be set while a session holds the folder, since this is then a call; leave it out")
    return {"timeout_ms": timeout_ms}
