"""The two ways in which `hw-sandbox run` gives a program files and takes its own: input and output, or one folder."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hw_client import files, folder_sync, folders, progress
from hw_client.errors import OperationFailed, WorkerError
from hw_client.exchanges import OnProgress
from hw_client.run import Run
from hw_spec.errors import refuse
from hw_spec.names import check_relative_path
from hw_spec.reasons import Reason
from hw_spec.result import Output, Result
from hw_spec.tree import Entry

#: Each takes an operation of its own.
_INPUT_FILES_MAX = 20_000
_NAMED = 5

Say = Callable[[str], None]


class InputsAndOutputs:
    is_persistent = False

    def __init__(self, inputs: Sequence[Path], output_dir: Path | None, say: Say, is_quiet: bool) -> None:
        self._inputs, self._output_dir, self._say, self._is_quiet = inputs, output_dir, say, is_quiet

    def send(self, run: Run) -> None:
        named = self._by_name()
        if self._output_dir:
            self._output_dir.mkdir(parents=True, exist_ok=True)
        done, total = 0, sum(path.stat().st_size for path in named.values() if path.is_file())
        with progress.transfer("Sending") as show:
            for name, path in named.items():
                run.upload(name, path, on_progress=_part_of(total, done, show))
                done += path.stat().st_size

    def fetch(self, run: Run, result: Result) -> None:
        if self._output_dir:
            done, total = 0, sum(output.size_bytes for output in result.outputs)
            with progress.transfer("Fetching") as show:
                for output in result.outputs:
                    _download(run, output, self._output_dir, _part_of(total, done, show))
                    done += output.size_bytes
        elif result.outputs and not self._is_quiet:
            self._say(f"the program left {len(result.outputs)} file(s); --output-dir saves them")

    def _by_name(self) -> dict[str, Path]:
        named: dict[str, Path] = {}
        tops = [Path(os.path.abspath(path)).name for path in self._inputs]
        for top, given in zip(tops, self._inputs, strict=True):
            if tops.count(top) > 1:
                raise refuse("--input", f"two files are named {top!r}; rename one")
            for name, path in self._files_in(given, top) if given.is_dir() else [(top, given)]:
                try:
                    named[check_relative_path(name)] = path
                except ValueError as error:
                    raise refuse("--input", f"{name!r}: {error}") from None
                if len(named) > _INPUT_FILES_MAX:
                    raise refuse("--input", f"there are more than {_INPUT_FILES_MAX} files; use --folder")
        return named

    def _files_in(self, folder: Path, name: str) -> Iterator[tuple[str, Path]]:
        for path in sorted(folder.iterdir()):
            if path.is_symlink() or not (path.is_dir() or path.is_file()):
                self._say(f"left out {os.fspath(path)!r}, which is not a plain file; --folder keeps links")
            elif path.is_dir():
                yield from self._files_in(path, f"{name}/{path.name}")
            else:
                yield f"{name}/{path.name}", path


class LocalFolder:
    is_persistent = True

    def __init__(self, folder: Path, say: Say) -> None:
        self._folder, self._say = folder, say
        self._sent: dict[bytes, Entry] = {}

    def send(self, run: Run) -> None:
        with tempfile.TemporaryFile() as archive, progress.transfer("Sending") as show:
            folders.write_archive(self._folder, archive, folders.USUAL_LIMITS)
            self._sent = folders.entries_of(archive)
            run.restore(archive, on_progress=show)

    def fetch(self, run: Run, result: Result) -> None:
        """Also after a failure, as a program that ran here would have left its changes."""
        if result.tree_hash_before == result.tree_hash_after:
            return
        scratch = Path(tempfile.mkdtemp(prefix="hw-folder-"))
        try:
            self._export(run, path := scratch / "folder.tar")
        except BaseException:
            shutil.rmtree(scratch)
            self._say(f"nothing was brought back; the program's work is in the run {run.org_id}/{run.run_id}")
            raise
        synced = None
        try:
            with path.open("rb") as archive:
                synced = folder_sync.bring_back(self._folder, self._sent, archive)
            if synced.conflicts:
                self._say(f"changed here meanwhile, or read-only, and so left as it is: {_some(synced.conflicts)}")
        finally:
            if synced is None or synced.conflicts:
                self._say(f"the program's version is in {path}")
            else:
                shutil.rmtree(scratch)
        self._say(f"brought back {len(synced.changed)} change(s) to {os.fspath(self._folder)!r}")
        if risky := [path for path in synced.changed if _is_obeyed_by_git(self._folder, path)]:
            self._say(f"git here will obey what the program wrote to {_some(risky)}; read that before you run git")

    def _export(self, run: Run, path: Path) -> None:
        with progress.transfer("Fetching") as show:
            try:
                run.export(path, on_progress=show)
            except OperationFailed as failure:
                if failure.result.reason != Reason.FOLDER_UNREADABLE:
                    raise
                self._say("the program took away its own right to read something; giving it back")
                run.exec(["python3", "-I", "-c", folder_sync.MAKE_READABLE])
                run.export(path, on_progress=show)


def _is_obeyed_by_git(folder: Path, path: str) -> bool:
    place = folder / path
    return folder_sync.is_obeyed_by_git(path, "l" if place.is_symlink() else "d" if place.is_dir() else "f")


def _part_of(total: int, before: int, show: OnProgress) -> OnProgress:
    return lambda done, _: show(before + done, total)


def _some(paths: list[str]) -> str:
    return ", ".join(map(repr, paths[:_NAMED])) + (f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else "")


def _download(run: Run, output: Output, folder: Path, on_progress: OnProgress) -> None:
    """Saves one output below `folder`. The sandbox chose its name, so no link there is followed."""
    try:
        *parents, name = check_relative_path(output.path).split("/")
    except ValueError:
        raise WorkerError(f"The worker listed an output named {output.path!r}, which is not a safe path.") from None
    with contextlib.ExitStack() as stack:
        here = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, here)
        for parent in parents:
            with contextlib.suppress(FileExistsError):
                os.mkdir(parent, dir_fd=here)
            try:
                here = os.open(parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=here)
            except NotADirectoryError:
                cause = f"{output.path!r} cannot be saved, since {parent!r} there is a file or a link"
                raise refuse("--output-dir", f"{cause}; name an empty or a new folder") from None
            stack.callback(os.close, here)
        if output.size_bytes:
            run.download(output.path, name, sha256=output.sha256, dir_fd=here, on_progress=on_progress)
        else:
            stack.enter_context(files.replacing(name, here))
