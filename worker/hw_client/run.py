"""A run: operations that share their files."""

import contextlib
import functools
import io
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import IO, Any, Concatenate, ParamSpec, Self, TypeVar

from hw_client import files, retry
from hw_client.base_client import BaseAsyncClient, BaseSyncClient
from hw_client.dispatcher import OnDispatch
from hw_client.errors import FileUnconfirmed, TreeUnconfirmed, WorkerError
from hw_client.errors import OperationFailed as OperationFailed
from hw_client.exchanges import DownloadExchange, OnOutput, OnProgress, ReadExchange, UploadExchange, exchange_for
from hw_client.run_core import C, succeeded
from hw_client.run_folder import FolderOperations
from hw_client.settings import Location
from hw_client.waiting import finish
from hw_spec.dispatch import encode_base64
from hw_spec.limits import MIB, LimitOverrides
from hw_spec.reasons import Reason
from hw_spec.result import Output, Result

P = ParamSpec("P")
T = TypeVar("T")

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
        args = {"argv": argv if isinstance(argv, str) else list(argv), "stdinBase64": encode_base64(_bytes(stdin))}
        given = {name: value for name, value in (("cwd", cwd), ("env", dict(env or {}))) if value}
        return await self._operate("exec_argv", args | given, fields, exchange_for(on_output), on_dispatch)

    async def _browse(self, /, *steps: dict[str, Any], keep_cookies: bool = False, **fields: Any) -> Result:
        """Drives the browser, and returns the result whatever its status. `payload["steps"]` has each outcome."""
        return await self._dispatch("browser_action", {"steps": list(steps), "keepCookies": keep_cookies}, **fields)

    async def _write(self, /, path: str, content: bytes | str, **fields: Any) -> Result:
        """Puts a file in the run. Text is written as UTF-8."""
        if len(data := _bytes(content)) > _INLINE_MAX_BYTES:
            return await self._upload(path, io.BytesIO(data), **fields)
        args = {"path": path, "contentBase64": encode_base64(data)}
        return succeeded(await self._dispatch("artifact_write", args, **fields))

    async def _read(self, path: str, *, sha256: str | None = None) -> bytes:
        """Returns a whole file. It must have `sha256`, or else the hash that this run's own results gave it."""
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
        /,
        path: str,
        destination: Location,
        *,
        sha256: str | None = None,
        dir_fd: int | None = None,
        on_progress: OnProgress | None = None,
        **fields: Any,
    ) -> Result:
        """Saves a file of the run, in constant memory. It gets its name only once it has passed `read`'s checks."""
        with files.replacing(destination, dir_fd) as sink:
            return await self._download_into(path, sink, sha256, on_progress, **fields)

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
    remove = _blocking(BaseRun._remove)
    move = _blocking(BaseRun._move)
    upload_folder = _blocking(BaseRun._upload_folder)
    download_folder = _blocking(BaseRun._download_folder)
    export = _blocking(BaseRun._export)
    restore = _blocking(BaseRun._restore)
    accept_tree = _blocking(BaseRun._accept_tree)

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

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._close_after_block(error)


def _outlasted_retries(error: BaseException) -> bool:
    """Tells whether the worker stayed away for a whole retry window, so that closing would only wait again."""
    if not isinstance(error, WorkerError) or isinstance(error, FileUnconfirmed | TreeUnconfirmed):
        return False
    return error.problem is None or error.problem.status in retry.STATUSES


def _bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _payload(result: Result) -> dict[str, Any]:
    return succeeded(result).payload or {}
