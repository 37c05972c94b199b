"""Copies what an operation left in output and logs into its run's store."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from hw_spec.limits import MIB
from hw_spec.names import check_relative_path
from hw_spec.result import Output, SkippedOutput
from hw_spec.text import inert
from hw_supervisor import workspace
from hw_supervisor.endings import Ending
from hw_supervisor.resources.slots import Slot
from hw_supervisor.store.index import EMPTY_FOLDER, Stored, folders, parents
from hw_supervisor.store.run_store import RunStore
from hw_supervisor.workspace import TREES, Caps, Record, Tree

_SKIPPED_LISTED = 100
_PREFIX: dict[Tree, str] = {"output": "", "logs": "logs/"}


@dataclass
class Export:
    outputs: list[Output] = field(default_factory=list)
    skipped: list[SkippedOutput] = field(default_factory=list)
    skipped_count: int = 0

    def skip(self, path: str, reason: str) -> None:
        self.skipped_count += 1
        if len(self.skipped) < _SKIPPED_LISTED:
            self.skipped.append(SkippedOutput.from_wire({"path": inert(path[:256]), "reason": reason}))

    def run(self, slot: Slot, store: RunStore, caps: Caps, before_commit: Callable[[], None]) -> None:
        """Call it only after the last process is gone. A tree that passes a cap is left out whole."""
        new: dict[str, Stored] = {}
        passed = None
        try:
            for tree in TREES:
                try:
                    if not slot.remove_if_empty(tree):
                        self._add(self._read(slot, store, tree, caps), new, store)
                except Ending as ending:
                    passed = passed or ending
            if new:
                before_commit()
        except BaseException:
            store.discard(new.values())
            raise
        if new:
            store.commit(new)
        self.outputs = [Output(path=p, size_bytes=f.size, sha256=f.sha256) for p, f in sorted(new.items()) if f.blob]
        if passed:
            raise passed

    def _add(self, files: dict[str, Stored], new: dict[str, Stored], store: RunStore) -> None:
        """/workspace/logs wins over /workspace/output/logs."""
        taken = folders(files) | files.keys()
        for path in [p for p in new if p in taken or any(parent in files for parent in parents(p))]:
            self.skip(path, "name_conflict")
            store.discard([new.pop(path)])
        new |= files

    def _read(self, slot: Slot, store: RunStore, tree: Tree, caps: Caps) -> dict[str, Stored]:
        files: dict[str, Stored] = {}
        try:
            with slot.helper.walk("export", slot.fd, slot.uid, tree, caps) as stream:
                for record in _bounded(stream, tree, caps):
                    path = _PREFIX[tree] + record.path.decode(errors="surrogateescape")
                    content = _content(stream, record.size)
                    if reason := _unfit(record, path):
                        self.skip(path, reason)
                        for _ in content:
                            pass
                    elif record.kind == workspace.FOLDER:
                        files[f"{path}/"] = EMPTY_FOLDER
                    else:
                        files[path] = store.write_blob(content, record.size, record.kind == workspace.EXECUTABLE)
        except BaseException:
            store.discard(files.values())
            raise
        implied = folders(path.removesuffix("/") for path in files)
        return {path: file for path, file in files.items() if file.blob or path[:-1] not in implied}


def _bounded(stream: BinaryIO, tree: Tree, caps: Caps) -> Iterator[Record]:
    """The helper applies the caps too, but it ran with the operation's uid."""
    size = 0
    for _ in range(caps.policy.max_entries + 1):
        record = workspace.read_record(stream)
        if record.kind == workspace.COMPLETE:
            return
        if record.kind in (workspace.TOO_LARGE, workspace.TOO_MANY, workspace.TOO_DEEP):
            raise caps.passed(tree, record.kind)
        if (size := size + record.size) > caps.max_bytes(tree):
            raise caps.passed(tree, workspace.TOO_LARGE)
        yield record
    raise caps.passed(tree, workspace.TOO_MANY)


def _content(stream: BinaryIO, size: int) -> Iterator[bytes]:
    for start in range(0, size, MIB):
        yield workspace.read_exactly(stream, min(MIB, size - start))


def _unfit(record: Record, path: str) -> str | None:
    if record.kind not in (workspace.FILE, workspace.EXECUTABLE, workspace.FOLDER):
        return "symlink" if record.kind == workspace.LINK else "special_file"
    try:
        check_relative_path(path)
    except ValueError:
        return "bad_name"
    return None
