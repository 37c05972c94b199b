"""A session: one sandbox that takes many calls, and keeps its interpreter, programs and browser between them."""

import signal as signals
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

from hw_client import gate
from hw_client.arguments import as_bytes, program_args
from hw_client.exchanges import OnOutput
from hw_client.session_core import succeeded
from hw_client.session_files import SessionFiles
from hw_client.waiting import blocking, finish
from hw_spec.calls import CallResult
from hw_spec.dispatch import encode_base64


class BaseSession(SessionFiles):
    """The calls, written once. `on_output` gets the output as it comes, before it is verified."""

    async def _python(
        self, /, code: str, *, timeout_ms: int | None = None, on_output: OnOutput | None = None
    ) -> CallResult:
        """Runs code as a notebook runs a cell, and returns the answer whatever its status."""
        return await self._call("python", {"code": code}, timeout_ms, on_output)

    async def _exec(
        self,
        /,
        argv: Sequence[str],
        stdin: bytes | str = b"",
        cwd: str | None = None,
        *,
        env: Mapping[str, str] | None = None,
        timeout_ms: int | None = None,
        on_output: OnOutput | None = None,
    ) -> CallResult:
        """Runs a program to its end, and returns the answer whatever its status."""
        args = await self._gated("exec", program_args(argv, stdin, cwd, env))
        return await self._call("exec", args, timeout_ms, on_output)

    async def _browse(
        self,
        /,
        *steps: dict[str, Any],
        keep_cookies: bool = False,
        viewport: Mapping[str, int] | None = None,
        timeout_ms: int | None = None,
    ) -> CallResult:
        """Drives the session's page. `payload` has each step's outcome, and what the console has shown since."""
        args = {"steps": list(steps), "keepCookies": keep_cookies} | ({"viewport": dict(viewport)} if viewport else {})
        return await self._call("browse", args, timeout_ms)

    async def _launch(self, argv: Sequence[str], cwd: str | None, env: Mapping[str, str] | None) -> CallResult:
        return succeeded(await self._call("start", await self._gated("start", program_args(argv, b"", cwd, env))))

    async def _gated(self, call: str, args: dict[str, Any]) -> dict[str, Any]:
        """Returns a program's arguments, unless they are a command line."""
        ids = {"orgId": self._run.org_id, "runId": self._run.run_id, "specialistId": self._run.specialist_id}
        op_id = self.dispatch.op_id if hasattr(self, "dispatch") else None
        async with self._dispatcher.refusals.waiting():
            with gate.refusing(ids | {"opId": op_id, "op": f"session.{call}", "args": args}):
                gate.refuse_command_lines({"args": args})
        return args


class BaseProcess:
    """A program that a session has left running. A call about it is `ok` while it runs, and if it has exited 0."""

    def __init__(self, session: BaseSession, started: CallResult) -> None:
        #: The call that started it.
        self.started = started
        self._session, self._id = session, {"process": started.call_number}

    async def _output(self, /) -> CallResult:
        """Returns at once, with what it has printed since it was last asked, and whether it is still `running`."""
        return await self._session._call("output", self._id)

    async def _write(
        self, /, data: bytes | str = b"", *, close: bool = False, timeout_ms: int | None = None
    ) -> CallResult:
        """Writes to its stdin, and with `close` then closes that. Raises CallFailed unless it has taken all."""
        args = self._id | {"stdinBase64": encode_base64(as_bytes(data)), "close": close}
        return succeeded(await self._session._call("input", args, timeout_ms))

    async def _signal(self, /, signal: int = signals.SIGTERM) -> CallResult:
        """Signals it, and what it has started."""
        return await self._session._call("signal", self._id | {"signal": int(signal)})

    async def _wait(self, /, timeout_ms: int | None = None, *, on_output: OnOutput | None = None) -> CallResult:
        """Waits for its end, and returns the rest of its output. After a `timeout` it is still running."""
        return await self._session._call("wait", self._id, timeout_ms, on_output)


class Process(BaseProcess):
    output = blocking(BaseProcess._output)
    write = blocking(BaseProcess._write)
    signal = blocking(BaseProcess._signal)
    wait = blocking(BaseProcess._wait)


class AsyncProcess(BaseProcess):
    output = BaseProcess._output
    write = BaseProcess._write
    signal = BaseProcess._signal
    wait = BaseProcess._wait


class Session(BaseSession):
    """An open session. Leaving a `with` block closes it."""

    python = blocking(BaseSession._python)
    exec = blocking(BaseSession._exec)
    browse = blocking(BaseSession._browse)
    write = blocking(BaseSession._write)
    read = blocking(BaseSession._read)
    upload = blocking(BaseSession._upload)
    download = blocking(BaseSession._download)
    list = blocking(BaseSession._list)
    remove = blocking(BaseSession._remove)
    move = blocking(BaseSession._move)
    upload_folder = blocking(BaseSession._upload_folder)
    download_folder = blocking(BaseSession._download_folder)
    export = blocking(BaseSession._export)
    restore = blocking(BaseSession._restore)
    resend = blocking(BaseSession._resend)
    close = blocking(BaseSession._close)
    cancel = blocking(BaseSession._cancel)

    def start(self, argv: Sequence[str], cwd: str | None = None, *, env: Mapping[str, str] | None = None) -> Process:
        """Leaves a program running. Raises CallFailed if it cannot be started."""
        return Process(self, finish(self._launch(argv, cwd, env)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        finish(self._close_after_block(error))


class AsyncSession(BaseSession):
    """A session for asyncio, which opens when it is awaited or entered. Cancelling a task interrupts only its call."""

    python = BaseSession._python
    exec = BaseSession._exec
    browse = BaseSession._browse
    write = BaseSession._write
    read = BaseSession._read
    upload = BaseSession._upload
    download = BaseSession._download
    list = BaseSession._list
    remove = BaseSession._remove
    move = BaseSession._move
    upload_folder = BaseSession._upload_folder
    download_folder = BaseSession._download_folder
    export = BaseSession._export
    restore = BaseSession._restore
    resend = BaseSession._resend
    close = BaseSession._close
    cancel = BaseSession._cancel

    async def start(
        self, argv: Sequence[str], cwd: str | None = None, *, env: Mapping[str, str] | None = None
    ) -> AsyncProcess:
        """Leaves a program running. Raises CallFailed if it cannot be started."""
        return AsyncProcess(self, await self._launch(argv, cwd, env))

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not hasattr(self, "dispatch"):
            await self._open()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._close_after_block(error)
