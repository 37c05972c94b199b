"""When the sandbox's changes go to --output-dir: those that a call lists at once, and all of them at the end."""

import io
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from hw_client import folder_sync
from hw_client.errors import OperationFailed
from hw_client.mcp_server import text
from hw_client.mcp_server.local_folders import Saved
from hw_client.mcp_server.workspace import Workspace, in_thread
from hw_spec.limits import KIB
from hw_spec.reasons import Reason

#: What fits in a call's stdout under the shipped manifest. More takes an export of the whole folder.
_SMALL_BYTES = 200 * KIB


async def after_call(workspace: Workspace, paths: Sequence[str] | None) -> list[str]:
    """Saves `paths`, or with None everything. Returns what the model must know."""
    if paths is not None:
        wanted = sorted({str(each) for path in map(PurePosixPath, paths) for each in (path, *path.parents[:-1])})
        call = await workspace.guest("pack", paths=wanted, max_bytes=_SMALL_BYTES)
        if call.status == "ok" and not call.stdout_truncated:
            return _notes(await in_thread(workspace.local.save, io.BytesIO(call.stdout_bytes), wanted))
    with tempfile.TemporaryDirectory(prefix="hw-folder-") as scratch:
        await (await workspace.session()).export(path := Path(scratch, "folder.tar"))
        with path.open("rb") as archive:
            return _notes(await in_thread(workspace.local.save, archive))


async def at_end(workspace: Workspace, say: Callable[[str], None]) -> bool:
    """Once the session has ended. False if some of the work is only in a tar, which it names."""
    if not (workspace.is_filled and workspace.local.lacks(workspace.run.tree_hash)):
        return True
    scratch = Path(tempfile.mkdtemp(prefix="hw-folder-"))
    path, is_saved = scratch / "folder.tar", False
    try:
        await _export(workspace, path)
        with path.open("rb") as archive:
            saved = await in_thread(workspace.local.save, archive)
        for note in _notes(saved):
            say(note)
        is_saved = not saved.conflicts
    finally:
        if is_saved or not path.exists():
            shutil.rmtree(scratch)
        else:
            say(f"the sandbox's version is in {path}")
    return is_saved


async def _export(workspace: Workspace, path: Path) -> None:
    run = workspace.run
    try:
        await run.export(path)
    except OperationFailed as failure:
        if failure.result.reason != Reason.FOLDER_UNREADABLE:
            raise
        await run.exec(["python3", "-I", "-c", folder_sync.MAKE_READABLE], runtime=workspace.fields.get("runtime"))
        await run.export(path)


def _notes(saved: Saved) -> list[str]:
    causes = (
        (saved.conflicts, "which has another version of its own or is read-only there"),
        (saved.withheld, "which takes no link that leads out of it, and no hook or configuration of git"),
    )
    return [f"Not saved to the user's folder, {cause}: {text.names(paths)}" for paths, cause in causes if paths]
