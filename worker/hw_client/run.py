"""A run: operations that share their files."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import IO, Any, Self

from hw_client import files, retry
from hw_client.arguments import as_bytes, program_args
from hw_client.base_client import BaseAsyncClient, BaseSyncClient
from hw_client.dispatcher import OnDispatch
from hw_client.errors import FileUnconfirmed, TreeUnconfirmed, WorkerError
from hw_client.errors import OperationFailed as OperationFailed
from hw_client.exchanges import DownloadExchange, OnOutput, OnProgress, ReadExchange, UploadExchange, exchange_for
from hw_client.run_core import C, as_result, call_options, succeeded
from hw_client.run_folder import FolderOperations
from hw_client.session import AsyncSession, Session
from hw_client.settings import Location
from hw_client.waiting import blocking, finish
from hw_spec.dispatch import encode_base64
from hw_spec.limits import MIB, LimitOverrides
from hw_spec.reasons import Reason
from hw_spec.result import Output, Result

#: Up to this size a file travels inside the dispatch or the result, which saves a round trip.
_INLINE_MAX_BYTES = MIB
#: The limit on one file in the shipped manifest.
_DEFAULT_OUTPUT_MAX_BYTES = 256 * MIB
_PAGE_FILES = 5000


class BaseRun(FolderOperations[C]):
    """The operations, written once. `fields` are further fields of the dispatch, such as `runtime` and `limits`."""

    async def _exec(
        self,
        /,
        argv: Sequence[str],
        stdin: bytes | str = b"",
        cwd: str | None = None,
        *,
        env: Mapping[str, str] | None = None,
        on_output: OnOutput | None = None,
        on_dispatch: OnDispatch | None = None,
        **fields: Any,
    ) -> Result:
        """Runs a program, and returns the result whatever its status.

        `env` takes the names in the runtime's `dispatchEnv`. `on_output` gets the output as it comes, before it is
        verified. `on_dispatch` gets the dispatch before it is sent, and again if the client changes its version.
        """
        args = program_args(argv, stdin, cwd, env)
        return await self._operate("exec_argv", args, fields, exchange_for(on_output), on_dispatch)

    async def _browse(self, /, *steps: dict[str, Any], keep_cookies: bool = False, **fields: Any) -> Result:
        """Drives the browser, and returns the result whatever its status. `payload["steps"]` has each outcome."""
        return await self._dispatch("browser_action", {"steps": list(steps), "keepCookies": keep_cookies}, **fields)

    async def _write(self, /, path: str, content: bytes | str, **fields: Any) -> Result:
        """Puts a file in the run. Text is written as UTF-8."""
        if session := self._folder_session:
            return await as_result(session._write(path, content, **call_options(fields)))
        if len(data := as_bytes(content)) > _INLINE_MAX_BYTES:
            return await self._upload(path, io.BytesIO(data), **fields)
        args = {"path": path, "contentBase64": encode_base64(data)}
        return succeeded(await self._dispatch("artifact_write", args, **fields))

    async def _read(self, path: str, *, sha256: str | None = None) -> bytes:
        """Returns a whole file. It must have `sha256`, or else the hash that this run's own results gave it."""
        if session := self._folder_session:
            return bytes(await session._read(path, sha256=sha256))
        with self._hashes.reading(path, sha256) as expected:
            args, reading = {"path": path, "length": _INLINE_MAX_BYTES}, ReadExchange(self._hashes, expected)
            succeeded(await self._operate("artifact_read", args, {}, reading))
        if reading.content is not None:
            return reading.content
        sink = io.BytesIO()
        await self._download_into(path, sink, sha256)
        return sink.getvalue()

    async def _upload(
        self, /, path: str, content: Location | IO[bytes], *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Result:
        """Puts a local file, or the rest of an open one, in the run, in constant memory.

        In a lasting folder it keeps its execute bit.
        """
        if session := self._folder_session:
            return await as_result(session._upload(path, content, on_progress=on_progress, **call_options(fields)))
        asked = LimitOverrides.from_wire(fields.get("limits") or {}, "limits").workspace_output_max_bytes
        manifest = self._dispatcher.manifest
        usual = manifest.limits.workspace_output_max_bytes if manifest else _DEFAULT_OUTPUT_MAX_BYTES
        most, named = asked or usual, "workspaceOutputMaxBytes"
        if self.persistent:
            most, named = self._folder_limits().max_bytes, "folder.maxBytes"
        with contextlib.ExitStack() as resources:
            source = await self._dispatcher.waiter.call(files.measure, content, most, resources, named)
            args = {"path": path, "sizeBytes": source.size, "sha256": source.sha256}
            if self.persistent:
                args["executable"] = files.is_executable(content)
            return succeeded(await self._operate("artifact_upload", args, fields, UploadExchange(source, on_progress)))

    async def _download(
        self,
        path: str,
        destination: Location,
        *,
        sha256: str | None = None,
        dir_fd: int | None = None,
        on_progress: OnProgress | None = None,
        **fields: Any,
    ) -> Result:
        """Saves a file of the run, in constant memory. It gets its name only once it has passed `read`'s checks."""
        if session := self._folder_session:
            return await as_result(
                session._download(
                    path, destination, sha256=sha256, dir_fd=dir_fd, on_progress=on_progress, **call_options(fields)
                )
            )
        with files.replacing(destination, dir_fd) as sink:
            return await self._download_into(path, sink, sha256, on_progress, **fields)

    async def _list(self, prefix: str = "") -> list[Output]:
        """Returns the run's files whose paths begin with `prefix`, sorted."""
        if session := self._folder_session:
            return [*await session._list(prefix)]
        found: list[Output] = []
        while True:
            args = {"prefix": prefix, "limit": _PAGE_FILES} | ({"after": found[-1].path} if found else {})
            page = _payload(await self._dispatch("artifact_list", args))
            found += map(Output.from_wire, page["files"])
            if not page["more"]:
                return found

    async def _close(self) -> None:
        """Deletes the run's files and kept results. A run that is closed or has expired needs nothing more."""
        for session in list(self._sessions):
            await session._close()
        if self.store_id or self._may_exist_already or self._unanswered:
            result = await self._dispatch("run_close", {})
            if result.reason != Reason.RUN_STORE_LOST:
                succeeded(result)

    async def _close_after_block(self, error: BaseException | None) -> None:
        """Closes the run at the end of `with`. A failure to close never hides the error that ended the block."""
        if error is None:
            await self._close()
        elif not isinstance(error, GeneratorExit) and not _outlasted_retries(error):
            with contextlib.suppress(Exception):
                await self._close()

    async def _download_into(
        self, path: str, sink: IO[bytes], sha256: str | None, on_progress: OnProgress | None = None, **fields: Any
    ) -> Result:
        with self._hashes.reading(path, sha256) as expected:
            exchange = DownloadExchange(sink, self._hashes, expected, on_progress)
            return succeeded(await self._operate("artifact_download", {"path": path}, fields, exchange))


class Run(BaseRun[BaseSyncClient]):
    """Operations that share their files. Leaving a `with` block closes the run."""

    exec = blocking(BaseRun._exec)
    browse = blocking(BaseRun._browse)
    write = blocking(BaseRun._write)
    read = blocking(BaseRun._read)
    upload = blocking(BaseRun._upload)
    # Its `self` was released as a named parameter, which mypy cannot carry through beside `**fields`.
    download = blocking(BaseRun._download)  # type: ignore[arg-type]
    list = blocking(BaseRun._list)
    close = blocking(BaseRun._close)
    dispatch = blocking(BaseRun._dispatch)
    send = blocking(BaseRun._send)
    remove = blocking(BaseRun._remove)
    move = blocking(BaseRun._move)
    upload_folder = blocking(BaseRun._upload_folder)
    download_folder = blocking(BaseRun._download_folder)
    export = blocking(BaseRun._export)
    restore = blocking(BaseRun._restore)
    accept_tree = blocking(BaseRun._accept_tree)

    def session(
        self, *, idle_ms: int | None = None, python: str | None = None, list_changes: bool = True, **fields: Any
    ) -> Session:
        """Opens one sandbox for many calls. Raises OperationFailed if that is denied.

        `limits["timeoutMs"]` is its longest life, and it also ends after `idle_ms` without a call. `python` names
        the interpreter of its cells. Without `list_changes`, no call looks for changed files.
        """
        session = Session(self, _session_args(idle_ms, python, list_changes), fields)
        finish(session._open())
        return session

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
    remove = BaseRun._remove
    move = BaseRun._move
    upload_folder = BaseRun._upload_folder
    download_folder = BaseRun._download_folder
    export = BaseRun._export
    restore = BaseRun._restore
    accept_tree = BaseRun._accept_tree

    def session(
        self, *, idle_ms: int | None = None, python: str | None = None, list_changes: bool = True, **fields: Any
    ) -> AsyncSession:
        """The same as `Run.session`. It opens with `async with`, or when it is awaited."""
        return AsyncSession(self, _session_args(idle_ms, python, list_changes), fields)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._close_after_block(error)


def _session_args(idle_ms: int | None, python: str | None, list_changes: bool) -> dict[str, Any]:
    given = {"idleMs": idle_ms, "python": python, "listChanges": list_changes}
    return {name: value for name, value in given.items() if value is not None}


def _outlasted_retries(error: BaseException) -> bool:
    """Tells whether the worker stayed away for a whole retry window, so that closing would only wait again."""
    if not isinstance(error, WorkerError) or isinstance(error, FileUnconfirmed | TreeUnconfirmed):
        return False
    return error.problem is None or error.problem.status in retry.STATUSES


def _payload(result: Result) -> dict[str, Any]:
    return succeeded(result).payload or {}
