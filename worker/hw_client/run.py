"""A run: operations that share their files."""

import contextlib
import functools
import io
import secrets
from collections.abc import Callable, Coroutine, Sequence
from typing import IO, TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from pydantic.alias_generators import to_camel

from hw_client import files, retry
from hw_client.errors import FileUnconfirmed, WorkerError
from hw_client.errors import OperationFailed as OperationFailed
from hw_client.exchanges import Downloading, Exchange, Learning, Live, OnOutput, Reading, Uploading
from hw_client.settings import Location
from hw_client.waiting import finish
from hw_client.written import Written
from hw_spec.dispatch import Dispatch, encode_base64
from hw_spec.limits import MIB, LimitOverrides
from hw_spec.reasons import Reason
from hw_spec.result import Output, Result

if TYPE_CHECKING:
    from hw_client.client import AsyncClient, BaseClient, Client  # noqa: F401 - named in the bases below

C = TypeVar("C", bound="BaseClient")
P = ParamSpec("P")
T = TypeVar("T")

#: Up to this size a file travels inside the dispatch or the result, which saves a round trip.
_INLINE_MAX_BYTES = MIB
#: The shipped manifest's.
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
        self._core = client._core
        self._may_be_older = run_id is not None
        #: These may have left files that no result has told of.
        self._unanswered: set[str] = set()
        self._written = Written(shared)

    def prepare(self, op: str, args: dict[str, Any], /, **fields: Any) -> Dispatch:
        """The dispatch exactly as `send` will send it. Whoever stores it can send it again after a crash."""
        ids = {"orgId": self.org_id, "runId": self.run_id, "opId": f"op-{secrets.token_hex(8)}"}
        owner = {"specialistId": self.specialist_id, "storeId": self.store_id}
        named = {to_camel(name) if "_" in name else name: value for name, value in fields.items()}
        dispatch = self.client.prepare({"schemaVersion": 1, **ids, **owner, "op": op, "args": args, **named})
        if named.get("nonce") is None or "opId" not in named:
            self._written.made(dispatch)
        return dispatch

    async def _send(self, dispatch: Dispatch, on_output: OnOutput | None = None) -> Result:
        """Sends what `prepare` returned. Returns the result whatever its status."""
        return await self._perform(self.client.prepare(dispatch), Live(on_output) if on_output else Exchange())

    async def _dispatch(self, /, op: str, args: dict[str, Any], **fields: Any) -> Result:
        """Any operation of the manifest. Returns the result whatever its status."""
        return await self._perform(self.prepare(op, args, **fields), Exchange())

    async def _exec(
        self,
        /,
        argv: Sequence[str],
        stdin: bytes | str = b"",
        cwd: str | None = None,
        *,
        on_output: OnOutput | None = None,
        **fields: Any,
    ) -> Result:
        """Returns the result whatever its status. `on_output` gets the output as it comes, before it is verified."""
        args = {"argv": argv if isinstance(argv, str) else list(argv), "stdinBase64": encode_base64(_bytes(stdin))}
        dispatch = self.prepare("exec_argv", args | ({"cwd": cwd} if cwd else {}), **fields)
        return await self._perform(dispatch, Live(on_output) if on_output else Exchange())

    async def _browse(self, /, *steps: dict[str, Any], keep_cookies: bool = False, **fields: Any) -> Result:
        """Returns the result whatever its status. `payload["steps"]` has each step's outcome."""
        return await self._dispatch("browser_action", {"steps": list(steps), "keepCookies": keep_cookies}, **fields)

    async def _write(self, /, path: str, content: bytes | str, **fields: Any) -> Result:
        """Puts a file in the run. Text is written as UTF-8."""
        if len(data := _bytes(content)) > _INLINE_MAX_BYTES:
            return await self._upload(path, io.BytesIO(data), **fields)
        args = {"path": path, "contentBase64": encode_base64(data)}
        return _succeeded(await self._dispatch("artifact_write", args, **fields))

    async def _read(self, path: str, *, sha256: str | None = None) -> bytes:
        """A whole file of the run. It must have `sha256`, or else the hash that this run's own results gave it."""
        dispatch = self.prepare("artifact_read", {"path": path, "length": _INLINE_MAX_BYTES})
        with self._written.reading(path, sha256) as expected:
            _succeeded(await self._perform(dispatch, reading := Reading(self._written, expected)))
        if reading.content is not None:
            return reading.content
        sink = io.BytesIO()
        await self._download_into(path, sink, sha256)
        return sink.getvalue()

    async def _upload(self, /, path: str, content: Location | IO[bytes], **fields: Any) -> Result:
        """Puts a local file, or the rest of an open one, in the run, in constant memory."""
        asked = LimitOverrides.from_wire(fields.get("limits") or {}, "limits").workspace_output_max_bytes
        usual = (
            self._core.manifest.limits.workspace_output_max_bytes if self._core.manifest else _DEFAULT_OUTPUT_MAX_BYTES
        )
        with contextlib.ExitStack() as resources:
            source = await self._core.waiter.call(files.measure, content, asked or usual, resources)
            args = {"path": path, "sizeBytes": source.size, "sha256": source.sha256}
            return _succeeded(await self._perform(self.prepare("artifact_upload", args, **fields), Uploading(source)))

    async def _download(
        self, path: str, destination: Location, *, sha256: str | None = None, dir_fd: int | None = None
    ) -> Result:
        """Saves a file of the run, in constant memory. It gets its name only once it has passed `read`'s checks."""
        with files.replacing(destination, dir_fd) as sink:
            return await self._download_into(path, sink, sha256)

    async def _list(self, prefix: str = "") -> list[Output]:
        """The run's files whose paths begin with `prefix`, sorted."""
        found: list[Output] = []
        while True:
            args = {"prefix": prefix, "limit": _PAGE_FILES} | ({"after": found[-1].path} if found else {})
            page = _payload(await self._dispatch("artifact_list", args))
            found += map(Output.from_wire, page["files"])
            if not page["more"]:
                return found

    async def _close(self) -> None:
        """Deletes the run's files and kept results. A run that is closed or has expired needs nothing more."""
        if self.store_id or self._may_be_older or self._unanswered:
            result = await self._dispatch("run_close", {})
            if result.reason != Reason.RUN_STORE_LOST:
                _succeeded(result)

    async def _leave(self, error: BaseException | None) -> None:
        """A failure to close never hides the error that ended the block. The files then expire by themselves."""
        if error is None:
            await self._close()
        elif not isinstance(error, GeneratorExit) and not _outlasted_retries(error):
            with contextlib.suppress(Exception):
                await self._close()

    async def _download_into(self, path: str, sink: IO[bytes], sha256: str | None) -> Result:
        dispatch = self.prepare("artifact_download", {"path": path})
        with self._written.reading(path, sha256) as expected:
            return _succeeded(await self._perform(dispatch, Downloading(sink, self._written, expected)))

    async def _perform(self, dispatch: Dispatch, exchange: Exchange) -> Result:
        self._unanswered.add(dispatch.op_id)
        with self._written.sending(dispatch):
            result = await self._core.dispatch(dispatch, Learning(exchange, self._written))
        self.store_id = result.store_id or self.store_id
        self._unanswered.discard(dispatch.op_id)
        return result


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate["Run", P], T]:
    @functools.wraps(method)
    def call(run: "Run", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return finish(method(run, *arguments, **keywords))

    return call


class Run(BaseRun["Client"]):
    """Leaving a `with` block closes it."""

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
        finish(self._leave(error))


class AsyncRun(BaseRun["AsyncClient"]):
    """Run, for asyncio. Leaving an `async with` block closes it."""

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
        await self._leave(error)


def _outlasted_retries(error: BaseException) -> bool:
    """Closing would only wait as long again."""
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
