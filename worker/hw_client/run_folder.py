"""The operations that only a run with a lasting folder has."""

import contextlib
import tempfile
from typing import IO, Any

from hw_client import files, folders
from hw_client.errors import OperationFailed
from hw_client.exchanges import DownloadExchange, Exchange, OnProgress, UploadExchange
from hw_client.file_hashes import Expected
from hw_client.run_core import C, RunCore, as_result, call_options, succeeded
from hw_client.settings import Location
from hw_client.tree_tracker import TreeTracker
from hw_spec.errors import refuse
from hw_spec.result import Result


class FolderOperations(RunCore[C]):
    async def _remove(self, /, path: str, **fields: Any) -> Result:
        """Removes a file, a link, or a folder with all that is in it. "." empties the whole folder."""
        self._require_folder("remove")
        if session := self._folder_session:
            return await as_result(session._remove(path, **call_options(fields)))
        return succeeded(await self._dispatch("folder_remove", {"path": folders.trimmed(path)}, **fields))

    async def _move(self, /, path: str, to: str, **fields: Any) -> Result:
        """Gives a file or a folder another name. A file of that name is replaced."""
        self._require_folder("move")
        if session := self._folder_session:
            return await as_result(session._move(path, to, **call_options(fields)))
        return succeeded(
            await self._dispatch("folder_move", {"path": folders.trimmed(path), "to": folders.trimmed(to)}, **fields)
        )

    async def _upload_folder(
        self, /, path: str, source: Location, *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Result:
        """Adds a local folder's content to `path`, with its modes, times and links. "." is the top."""
        self._require_folder("upload_folder")
        if session := self._folder_session:
            return await as_result(
                session._upload_folder(path, source, on_progress=on_progress, **call_options(fields))
            )
        with tempfile.TemporaryFile() as archive:
            await self._dispatcher.waiter.call(folders.write_archive, source, archive, self._folder_limits())
            return await self._import(archive, folders.at(path), on_progress, fields)

    async def _download_folder(
        self, /, path: str, destination: Location, *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Result:
        """Adds the content of `path` to a local folder, once all of it has been verified. "." is the top."""
        self._require_folder("download_folder")
        if session := self._folder_session:
            return await as_result(
                session._download_folder(path, destination, on_progress=on_progress, **call_options(fields))
            )
        with tempfile.TemporaryFile() as archive:
            result = await self._export_into(archive, folders.at(path), on_progress, fields)
            await self._dispatcher.waiter.call(folders.unpack, archive, destination)
        return result

    async def _export(
        self, /, destination: Location, *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Result:
        """Saves the whole folder as a tar. The file gets its name only once it has been verified."""
        self._require_folder("export")
        if session := self._folder_session:
            return await as_result(session._export(destination, on_progress=on_progress, **call_options(fields)))
        with files.replacing(destination) as sink:
            return await self._export_into(sink, {}, on_progress, fields)

    async def _restore(
        self, /, archive: Location | IO[bytes], *, on_progress: OnProgress | None = None, **fields: Any
    ) -> Result:
        """Makes the folder hold what a plain tar holds, and nothing else. One that is refused changes nothing."""
        self._require_folder("restore")
        if session := self._folder_session:
            return await as_result(session._restore(archive, on_progress=on_progress, **call_options(fields)))
        return await self._import(archive, {"replace": True}, on_progress, fields)

    async def _accept_tree(self) -> str:
        """Takes the folder as it is now, whoever has changed it, and returns its hash."""
        tree = self._require_folder("accept_tree")
        async with self._turn():
            prepared = self._prepare("artifact_list", {"limit": 1}, expect_tree_hash=None)
            result = await self._perform(prepared, Exchange())
            if result.tree_hash_after is None:
                raise OperationFailed(result)
            tree.accept(result.tree_hash_after)
        return result.tree_hash_after

    async def _import(
        self,
        archive: Location | IO[bytes],
        args: dict[str, Any],
        on_progress: OnProgress | None,
        fields: dict[str, Any],
    ) -> Result:
        most = folders.largest_archive(self._folder_limits())
        with contextlib.ExitStack() as resources:
            source = await self._dispatcher.waiter.call(files.measure, archive, most, resources, "folder.maxBytes")
            args = args | {"sizeBytes": source.size, "sha256": source.sha256}
            return succeeded(await self._operate("folder_import", args, fields, UploadExchange(source, on_progress)))

    async def _export_into(
        self, sink: IO[bytes], args: dict[str, Any], on_progress: OnProgress | None, fields: dict[str, Any]
    ) -> Result:
        exchange = DownloadExchange(sink, self._hashes, Expected("", set()), on_progress)
        return succeeded(await self._operate("folder_export", args, fields, exchange))

    def _require_folder(self, method: str) -> TreeTracker:
        if self._tree is None:
            raise refuse("persistent", f"{method}() needs a lasting folder; open the run with persistent=True")
        return self._tree
