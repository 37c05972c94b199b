"""A run: operations that share their files."""

import contextlib
import functools
import io
import secrets
from collections.abc import Callable, Coroutine, Sequence
from typing import IO, Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from pydantic.alias_generators import to_camel

from hw_client import files, retry
from hw_client.base_client import BaseAsyncClient, BaseClient, BaseSyncClient
from hw_client.dispatcher import OnDispatch
from hw_client.errors import FileUnconfirmed, WorkerError
from hw_client.errors import OperationFailed as OperationFailed
from hw_client.exchanges import (
    DownloadExchange,
    Exchange,
    HashRecordingExchange,
    OnOutput,
    ReadExchange,
    UploadExchange,
    exchange_for,
)
from hw_client.file_hashes import FileHashes
from hw_client.settings import Location
from hw_client.versions import Prepared
from hw_client.waiting import finish
from hw_spec.dispatch import Dispatch, encode_base64
from hw_spec.limits import MIB, LimitOverrides
from hw_spec.reasons import Reason
from hw_spec.result import Output, Result

C = TypeVar("C", bound=BaseClient)
P = ParamSpec("P")
T = TypeVar("T")

#: Up to this size a file travels inside the dispatch or the result, which saves a round trip.
_INLINE_MAX_BYTES = MIB
#: The limit on one file in the shipped manifest.
_DEFAULT_OUTPUT_MAX_BYTES = 256 * MIB
_PAGE_FILES = 5000


class BaseRun(Generic[C]):
    """The operations, written once. `fields` are further fields of the dispatch, such as `runtime` and `limits`."""

    def __init__(
        self,
        client: C,
        org_id: str,
        run_id: str | None = None,
        specialist_id: str | None = None,
        *,
        shared: bool = False,
    ) -> None:
        """`shared` says that others write to this run too, so that its own results do not tell what a file holds."""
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
        self._hashes = FileHashes(shared)

    def prepare(self, op: str, args: dict[str, Any], /, **fields: Any) -> Dispatch:
        """Returns the dispatch exactly as `send` will send it. Whoever stores it can send it again after a crash.

        Unless `schema_version` is given, it has the oldest version that the policy accepts.
        """
        return self._build(op, args, fields).dispatch

    def _prepare(self, op: str, args: dict[str, Any], /, **fields: Any) -> Prepared:
        """Prepares an operation that is sent at once. What a subclass's own `prepare` returns is sent as it is."""
        if type(self).prepare is not BaseRun.prepare:
            return Prepared(self.prepare(op, args, **fields), is_version_open=False)
        return self._build(op, args, fields)

    def _build(self, op: str, args: dict[str, Any], fields: dict[str, Any]) -> Prepared:
        ids = {"orgId": self.org_id, "runId": self.run_id, "opId": f"op-{secrets.token_hex(8)}"}
        owner = {"specialistId": self.specialist_id, "storeId": self.store_id}
        named = {to_camel(name) if "_" in name else name: value for name, value in fields.items()}
        prepared = self.client._prepare({**ids, **owner, "op": op, "args": args, **named})
        if named.get("nonce") is None or "opId" not in named:
            self._hashes.record_new(prepared.dispatch)
        return prepared

    async def _send(self, dispatch: Dispatch, on_output: OnOutput | None = None) -> Result:
        """Sends what `prepare` returned. Returns the result whatever its status."""
        return await self._perform(self.client._prepare(dispatch), exchange_for(on_output))

    async def _dispatch(self, /, op: str, args: dict[str, Any], **fields: Any) -> Result:
        """Runs any operation of the manifest, and returns the result whatever its status."""
        return await self._perform(self._prepare(op, args, **fields), Exchange())

    async def _exec(
        self,
        /,
        argv: Sequence[str],
        stdin: bytes | str = b"",
        cwd: str | None = None,
        *,
        on_output: OnOutput | None = None,
        on_dispatch: OnDispatch | None = None,
        **fields: Any,
    ) -> Result:
        """Runs a program, and returns the result whatever its status.

        `on_output` gets the output as it comes, before it is verified. `on_dispatch` gets the dispatch before it is
        sent, and again if the client changes its version.
        """
        args = {"argv": argv if isinstance(argv, str) else list(argv), "stdinBase64": encode_base64(_bytes(stdin))}
        prepared = self._prepare("exec_argv", args | ({"cwd": cwd} if cwd else {}), **fields)
        return await self._perform(prepared, exchange_for(on_output), on_dispatch)

    async def _browse(self, /, *steps: dict[str, Any], keep_cookies: bool = False, **fields: Any) -> Result:
        """Drives the browser, and returns the result whatever its status. `payload["steps"]` has each outcome."""
        return await self._dispatch("browser_action", {"steps": list(steps), "keepCookies": keep_cookies}, **fields)

    async def _write(self, /, path: str, content: bytes | str, **fields: Any) -> Result:
        """Puts a file in the run. Text is written as UTF-8."""
        if len(data := _bytes(content)) > _INLINE_MAX_BYTES:
            return await self._upload(path, io.BytesIO(data), **fields)
        args = {"path": path, "contentBase64": encode_base64(data)}
        return _succeeded(await self._dispatch("artifact_write", args, **fields))

    async def _read(self, path: str, *, sha256: str | None = None) -> bytes:
        """Returns a whole file. It must have `sha256`, or else the hash that this run's own results gave it."""
        prepared = self._prepare("artifact_read", {"path": path, "length": _INLINE_MAX_BYTES})
        with self._hashes.reading(path, sha256) as expected:
            _succeeded(await self._perform(prepared, reading := ReadExchange(self._hashes, expected)))
        if reading.content is not None:
            return reading.content
        sink = io.BytesIO()
        await self._download_into(path, sink, sha256)
        return sink.getvalue()

    async def _upload(self, /, path: str, content: Location | IO[bytes], **fields: Any) -> Result:
        """Puts a local file, or the rest of an open one, in the run, in constant memory."""
        asked = LimitOverrides.from_wire(fields.get("limits") or {}, "limits").workspace_output_max_bytes
        manifest = self._dispatcher.manifest
        usual = manifest.limits.workspace_output_max_bytes if manifest else _DEFAULT_OUTPUT_MAX_BYTES
        with contextlib.ExitStack() as resources:
            source = await self._dispatcher.waiter.call(files.measure, content, asked or usual, resources)
            args = {"path": path, "sizeBytes": source.size, "sha256": source.sha256}
            prepared = self._prepare("artifact_upload", args, **fields)
            return _succeeded(await self._perform(prepared, UploadExchange(source)))

    async def _download(
        self, path: str, destination: Location, *, sha256: str | None = None, dir_fd: int | None = None
    ) -> Result:
        """Saves a file of the run, in constant memory. It gets its name only once it has passed `read`'s checks."""
        with files.replacing(destination, dir_fd) as sink:
            return await self._download_into(path, sink, sha256)

    async def _list(self, prefix: str = "") -> list[Output]:
        """Returns the run's files whose paths begin with `prefix`, sorted."""
        found: list[Output] = []
        while True:
            args = {"prefix": prefix, "limit": _PAGE_FILES} | ({"after": found[-1].path} if found else {})
            page = _payload(await self._dispatch("artifact_list", args))
            found += map(Output.from_wire, page["files"])
            if not page["more"]:
                return found

    async def _close(self) -> None:
        """Deletes the run's files and kept results. A run that is closed or has expired needs nothing more."""
        if self.store_id or self._may_exist_already or self._unanswered:
            result = await self._dispatch("run_close", {})
            if result.reason != Reason.RUN_STORE_LOST:
                _succeeded(result)

    async def _close_after_block(self, error: BaseException | None) -> None:
        """Closes the run at the end of `with`. A failure to close never hides the error that ended the block."""
        if error is None:
            await self._close()
        elif not isinstance(error, GeneratorExit) and not _outlasted_retries(error):
            with contextlib.suppress(Exception):
                await self._close()

    async def _download_into(self, path: str, sink: IO[bytes], sha256: str | None) -> Result:
        prepared = self._prepare("artifact_download", {"path": path})
        with self._hashes.reading(path, sha256) as expected:
            return _succeeded(await self._perform(prepared, DownloadExchange(sink, self._hashes, expected)))

    async def _perform(self, prepared: Prepared, exchange: Exchange, on_dispatch: OnDispatch | None = None) -> Result:
        dispatch, exchange = prepared.dispatch, HashRecordingExchange(exchange, self._hashes)
        self._unanswered.add(dispatch.op_id)
        with self._hashes.sending(dispatch):
            result = await self._dispatcher.dispatch(prepared, exchange, on_dispatch)
        self.store_id = result.store_id or self.store_id
        self._unanswered.discard(dispatch.op_id)
        return result


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate["Run", P], T]:
    @functools.wraps(method)
    def call(run: "Run", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return finish(method(run, *arguments, **keywords))

    return call


class Run(BaseRun[BaseSyncClient]):
    """Operations that share their files. Leaving a `with` block closes the run."""

    exec = _blocking(BaseRun._exec)
    browse = _blocking(BaseRun._browse)
    write = _blocking(BaseRun._write)
    read = _blocking(BaseRun._read)
    upload = _blocking(BaseRun._upload)
    download = _blocking(BaseRun._download)
    list = _blocking(BaseRun._list)
    close = _blocking(BaseRun._close)
    dispatch = _blocking(BaseRun._dispatch)
    send = _blocking(BaseRun._send)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        finish(self._close_after_block(error))


class AsyncRun(BaseRun[BaseAsyncClient]):
    """A run for asyncio. Leaving an `async with` block closes it."""

    exec = BaseRun._exec
    browse = BaseRun._browse
    write = BaseRun._write
    read = BaseRun._read
    upload = BaseRun._upload
    download = BaseRun._download
    list = BaseRun._list
    close = BaseRun._close
    dispatch = BaseRun._dispatch
    send = BaseRun._send

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._close_after_block(error)


def _outlasted_retries(error: BaseException) -> bool:
    """Tells whether the worker stayed away for a whole retry window, so that closing would only wait again."""
    if not isinstance(error, WorkerError) or isinstance(error, FileUnconfirmed):
        return False
    return error.problem is None or error.problem.status in retry.STATUSES


def _bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _succeeded(result: Result) -> Result:
    if result.status != "ok":
        raise OperationFailed(result)
    return result


def _payload(result: Result) -> dict[str, Any]:
    return _succeeded(result).payload or {}
