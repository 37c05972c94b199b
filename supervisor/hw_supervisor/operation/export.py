"""Copies what an operation left in output and logs into its run's store. Only after its last process is gone."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hw_spec.names import check_relative_path
from hw_spec.text import inert
from hw_supervisor.policy.caps import TREES, Caps, Tree
from hw_supervisor.policy.endings import Ending
from hw_supervisor.resources.slots import Slot
from hw_supervisor.resources.workspace import Entry
from hw_supervisor.store.index import EMPTY_FOLDER, Files, Stored, folders, parents
from hw_supervisor.store.run_store import RunStore

_SKIPPED_LISTED = 100
_PREFIX: dict[Tree, str] = {"output": "", "logs": "logs/"}

#: A path that was left out, and the reason.
Skipped = tuple[str, str]


@dataclass(frozen=True)
class Exported:
    #: What is now in the store, with sizes and hashes that were taken from the bytes as they were written there.
    files: Files = field(default_factory=dict)
    #: The first of those that were left out, and how many were.
    skipped: tuple[Skipped, ...] = ()
    skipped_count: int = 0


def export(
    slot: Slot, store: RunStore, caps: Caps, before_commit: Callable[[], None]
) -> tuple[Exported, Ending | None]:
    """A tree that passes a cap is left out whole, and its ending is returned. After an exception, nothing was kept."""
    new: dict[str, Stored] = {}
    skipped: list[Skipped] = []
    cap_passed = None
    try:
        for tree in TREES:
            if slot.remove_if_empty(tree):
                continue
            try:
                files = _copy_tree(slot, store, tree, caps, skipped)
            except Ending as ending:
                cap_passed = cap_passed or Ending(ending.reason, ending.message)
                continue
            # /workspace/logs wins over /workspace/output/logs.
            taken = folders(files) | files.keys()
            for path in [p for p in new if p in taken or any(parent in files for parent in parents(p))]:
                skipped.append((path[:256], "name_conflict"))
                store.blobs.discard([new.pop(path)])
            new |= files
        if new:
            before_commit()
            store.commit(new)
    except BaseException:
        store.blobs.discard(new.values())
        raise
    listed = tuple((inert(path), reason) for path, reason in skipped[:_SKIPPED_LISTED])
    return Exported(new, listed, len(skipped)), cap_passed


def _copy_tree(slot: Slot, store: RunStore, tree: Tree, caps: Caps, skipped: list[Skipped]) -> dict[str, Stored]:
    files: dict[str, Stored] = {}
    try:
        with slot.workspace.export(tree, caps) as entries:
            for entry in entries:
                path = _PREFIX[tree] + entry.path.decode(errors="surrogateescape")
                if reason := _why_unfit(entry, path):
                    skipped.append((path[:256], reason))
                elif entry.type == "folder":
                    files[f"{path}/"] = EMPTY_FOLDER
                else:
                    files[path] = store.write_blob(entry.content, entry.size, entry.type == "executable")
    except BaseException:
        store.blobs.discard(files.values())
        raise
    # A folder needs an entry of its own only if nothing is in it.
    implied = folders(path.removesuffix("/") for path in files)
    return {path: file for path, file in files.items() if file.blob or path[:-1] not in implied}


def _why_unfit(entry: Entry, path: str) -> str | None:
    if entry.type in ("symlink", "special_file"):
        return entry.type
    try:
        check_relative_path(path)
    except ValueError:
        return "bad_name"
    return None
