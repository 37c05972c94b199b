"""A session's file methods. Each is one call or a row of them, which the sandbox carries out in its starting folder."""

import contextlib
import hashlib
import io
import tempfile
from typing import IO, Any

from hw_client import files, folders
from hw_client.arguments import as_bytes
from hw_client.errors import WorkerError
from hw_client.exchanges import OnProgress
from hw_client.session_core import SessionCore, succeeded
from hw_client.settings import Location
from hw_spec.calls import CallResult
from hw_spec.dispatch import encode_base64
from hw_spec.reasons import Reason
from hw_spec.result import Output
from hw_spec.verifier import EvidenceRejected, Violation


class SessionFiles(SessionCore):
    """They take paths, and raise, as the run's own methods do. Each returns the last of its calls."""

    async def _write(self, /, path: str, content: bytes | str, *, timeout_ms: int | None = None) -> CallResult:
        """Puts a file in the session's folder. Text is written as UTF-8."""
        return await self._upload(path, io.BytesIO(as_bytes(content)), timeout_ms=timeout_ms)

    async def _upload(
        self,
        /,
        path: str,
        content: Location | IO[bytes],
        *,
        on_progress: OnProgress | None = None,
        timeout_ms: int | None = None,
    ) -> CallResult:
        args = {"path": path, "executable": files.is_executable(content)}
        return await self._feed("write", args, content, self._run._folder_limits().max_bytes, on_progress, timeout_ms)

    async def _read(self, /, path: str, *, sha256: str | None = None) -> bytes:
        """Returns a whole file. A program that is running may be changing it meanwhile."""
        await self._fetch("read", {"path": path}, sink := io.BytesIO(), sha256=sha256)
        return sink.getvalue()

    async def _download(
        self,
        /,
        path: str,
        destination: Location,
        *,
        sha256: str | None = None,
        dir_fd: int | None = None,
        on_progress: OnProgress | None = None,
        timeout_ms: int | None = None,
    ) -> CallResult:
        with files.replacing(destination, dir_fd) as sink:
            return await self._fetch("read", {"path": path}, sink, on_progress, timeout_ms, sha256)

    async def _list(self, /, prefix: str = "") -> list[Output]:
        await self._fetch("list", {"prefix": prefix}, sink := io.BytesIO())
        found = []
        for record in sink.getvalue().split(b"\0"):
            with contextlib.suppress(ValueError):  # the end, or a name that is not UTF-8
                size, digest, path = record.decode().split(" ", 2)
                found.append(Output(path=path, size_bytes=int(size), sha256=f"sha256:{digest}"))
        return sorted(found, key=lambda output: output.path)

    async def _remove(self, /, path: str, *, timeout_ms: int | None = None) -> CallResult:
        return succeeded(await self._call("remove", {"path": folders.trimmed(path)}, timeout_ms))

    async def _move(self, /, path: str, to: str, *, timeout_ms: int | None = None) -> CallResult:
        return succeeded(
            await self._call("move", {"path": folders.trimmed(path), "to": folders.trimmed(to)}, timeout_ms)
        )

    async def _upload_folder(
        self, /, path: str, source: Location, *, on_progress: OnProgress | None = None, timeout_ms: int | None = None
    ) -> CallResult:
        with tempfile.TemporaryFile() as archive:
            await self._waiter.call(folders.write_archive, source, archive, self._run._folder_limits())
            return await self._feed("import", folders.at(path), archive, self._largest, on_progress, timeout_ms)

    async def _download_folder(
        self,
        /,
        path: str,
        destination: Location,
        *,
        on_progress: OnProgress | None = None,
        timeout_ms: int | None = None,
    ) -> CallResult:
        with tempfile.TemporaryFile() as archive:
            call = await self._fetch("export", folders.at(path), archive, on_progress, timeout_ms)
            await self._waiter.call(folders.unpack, archive, destination)
        return call

    async def _export(
        self, /, destination: Location, *, on_progress: OnProgress | None = None, timeout_ms: int | None = None
    ) -> CallResult:
        with files.replacing(destination) as sink:
            return await self._fetch("export", {}, sink, on_progress, timeout_ms)

    async def _restore(
        self, /, archive: Location | IO[bytes], *, on_progress: OnProgress | None = None, timeout_ms: int | None = None
    ) -> CallResult:
        return await self._feed("import", {"replace": True}, archive, self._largest, on_progress, timeout_ms)

    @property
    def _largest(self) -> int:
        return folders.largest_archive(self._run._folder_limits())

    async def _feed(
        self,
        name: str,
        args: dict[str, Any],
        content: Location | IO[bytes],
        most: int,
        on_progress: OnProgress | None,
        timeout_ms: int | None,
    ) -> CallResult:
        """Sends the content a block a call. Nothing gets its name in the folder before the last block has come."""
        with contextlib.ExitStack() as resources:
            source = await self._waiter.call(files.measure, content, most, resources, "folder.maxBytes")
            size = {"sizeBytes": source.size} if name == "write" else {}
            async with self._turns.take(self._waiter):
                return succeeded(await self._feed_in_turn(name, args | size, source, on_progress, timeout_ms))

    async def _feed_in_turn(
        self,
        name: str,
        args: dict[str, Any],
        source: files.Source,
        on_progress: OnProgress | None,
        timeout_ms: int | None,
    ) -> CallResult:
        sent = 0

        async def next_block(is_first: bool) -> dict[str, Any]:
            nonlocal sent
            sent += len(block := await self._waiter.call(source.block_at, sent))
            if on_progress:
                on_progress(sent, source.size)
            rest = {"more": sent < source.size} if is_first else {"close": sent == source.size}
            return {"stdinBase64": encode_base64(block), **rest}

        call = await self._call_in_turn(name, args | await next_block(is_first=True), timeout_ms)
        process = {"process": call.call_number}
        while call.running and call.status == "ok" and sent < source.size:
            try:
                block = await next_block(is_first=False)
            except Exception:
                with contextlib.suppress(Exception):  # at this early end it gives up, and removes what it has begun
                    await self._call_in_turn("input", process | {"close": True})
                raise
            call = await self._call_in_turn("input", process | block, timeout_ms)
        # If it has stopped reading, it has refused the content, or has found an archive's end.
        if call.running and call.reason in (None, Reason.STDIN_CLOSED):
            return await self._call_in_turn("wait", process, timeout_ms)
        return call

    async def _fetch(
        self,
        name: str,
        args: dict[str, Any],
        sink: IO[bytes],
        on_progress: OnProgress | None = None,
        timeout_ms: int | None = None,
        sha256: str | None = None,
    ) -> CallResult:
        """Takes the content a piece a call. Its size is not known ahead, so `on_progress` gets a total of 0."""
        size, total = 0, hashlib.sha256()
        async with self._turns.take(self._waiter):
            call = succeeded(await self._call_in_turn(name, args, timeout_ms))
            process = {"process": call.call_number}
            while True:
                total.update(piece := call.stdout_bytes)
                if call.stdout_truncated or (size := size + len(piece)) > self._largest:
                    raise WorkerError(f"The content is longer than a folder may be, at {self._largest} bytes.")
                await self._waiter.call(sink.write, piece)
                if on_progress:
                    on_progress(size, 0 if call.running else size)
                if not call.running:
                    break
                call = succeeded(await self._call_in_turn("wait", process, timeout_ms))
        if sha256 not in (None, f"sha256:{total.hexdigest()}"):
            message = "is of a file with another hash than the one that was asked for"
            raise EvidenceRejected([Violation("file_replaced", "output", message)])
        return call
