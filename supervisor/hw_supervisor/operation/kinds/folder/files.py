"""Reads, writes, lists, moves and removes the files of a lasting folder. native/folder.zig does the work."""

import base64
from collections.abc import Mapping
from typing import ClassVar, TypeVar

from hw_spec import dispatch
from hw_spec.limits import TIB
from hw_spec.reasons import Reason
from hw_supervisor.operation import streamed
from hw_supervisor.operation.kinds.artifact_upload import ArtifactUploadKind
from hw_supervisor.operation.kinds.base import Answer, Kind, Remains
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.endings import Ending, sandbox_died
from hw_supervisor.policy.folder import FolderUse, Found
from hw_supervisor.policy.shell_call import ShellCall
from hw_supervisor.store.index import Stored

WORDING: dict[str, str] = {
    "artifact_not_found": "The run's folder has no file {subject}. list() shows its files.",
    "artifact_failed XDEV": "{subject} passes through a link that is absolute, or leads out of the run's folder.",
    "artifact_failed ISDIR": "A folder has that name, so {subject} cannot take its place. Remove the folder first.",
    "artifact_failed NOTEMPTY": "A folder with files has that name, so {subject} cannot take its place.",
    "artifact_failed NOTDIR": "A file stands where {subject} needs a folder. Remove that file first.",
    "artifact_failed ACCES": "A mode of {subject}, or of a folder above it, forbids this. Change that mode with a "
    "program, or remove what has it.",
}
Args = TypeVar(
    "Args",
    dispatch.ArtifactRead,
    dispatch.ArtifactDownload,
    dispatch.FolderWrite,
    dispatch.FolderRemove,
    dispatch.FolderMove,
)


class _OnePath(Kind[Args]):
    wording: ClassVar[Mapping[str, str]] = WORDING

    def subject(self) -> str:
        return self.args.path


class ReadKind(_OnePath[dispatch.ArtifactRead]):
    model = dispatch.ArtifactRead
    folder_use = FolderUse.READS

    def call(self, terms: Terms) -> ShellCall:
        part = {"offset": self.args.offset, "length": self.args.length, "maxLength": self.channel_bytes(terms)}
        return ShellCall("folder_read", {"path": self.args.path, **part})

    def channel_bytes(self, terms: Terms) -> int:
        return dispatch.ARTIFACT_READ_MAX_BYTES

    def answer(self, remains: Remains) -> Answer:
        if (facts := remains.facts) is None or facts.eof is None:  # without `eof`, it was too large
            return Answer(facts and {"sizeBytes": facts.size_bytes})
        content = streamed.base64_of(remains.stdout.spool)
        return Answer(streamed.mapping({"sizeBytes": facts.size_bytes, "contentBase64": content, "eof": facts.eof}))


class DownloadKind(_OnePath[dispatch.ArtifactDownload]):
    model = dispatch.ArtifactDownload
    folder_use = FolderUse.READS
    sends = True
    wording: ClassVar[Mapping[str, str]] = WORDING | {
        "artifact_too_large": "{subject} is longer than the folder may be. Read a part of it, or remove it."
    }

    def call(self, terms: Terms) -> ShellCall:
        whole = {"offset": 0, "length": None, "maxLength": self.channel_bytes(terms)}
        return ShellCall("folder_read", {"path": self.args.path, **whole})

    def channel_bytes(self, terms: Terms) -> int:
        return 2 * terms.folder.ceiling.max_bytes if terms.folder else TIB

    def answer(self, remains: Remains) -> Answer:
        if not (remains.facts and remains.facts.eof and remains.parcel):
            return Answer()
        if remains.parcel.size != remains.facts.size_bytes:
            return Answer(objection=sandbox_died())
        return Answer({"sizeBytes": remains.parcel.size, "sha256": remains.parcel.sha256})


class ListKind(Kind[dispatch.ArtifactList]):
    """The page comes from the scan that gave the tree its hash."""

    model = dispatch.ArtifactList
    folder_use = FolderUse.READS

    def call(self, terms: Terms) -> ShellCall:
        return ShellCall("artifact_list", {})

    def fit(self, call: ShellCall, found: Found) -> ShellCall:
        found.require_hash()
        return call

    def answer(self, remains: Remains) -> Answer:
        if remains.facts is None or (visit := remains.visit) is None:
            return Answer()
        prefix, after, limit = self.args.prefix, self.args.after or "", self.args.limit
        files = visit.folder.walker.files(visit.scanner.index, visit.tree_hash, prefix, after, limit + 1)
        page = {path: Stored(path, *files[path], executable=False) for path in list(files)[:limit]}
        return Answer(streamed.mapping({"files": streamed.file_list(page), "more": len(files) > limit}))


class WriteKind(_OnePath[dispatch.FolderWrite]):
    model = dispatch.FolderWrite
    folder_use = FolderUse.STORES

    def call(self, terms: Terms) -> ShellCall:
        request = {"path": self.args.path, "executable": self.args.executable}
        return ShellCall("folder_write", request, base64.b64decode(self.args.content_base64))

    def fit(self, call: ShellCall, found: Found) -> ShellCall:
        found.require_room(len(call.stdin))
        return call

    def answer(self, remains: Remains) -> Answer:
        return Answer(remains.facts and {"sizeBytes": remains.facts.size_bytes})


class UploadKind(ArtifactUploadKind):
    model = dispatch.FolderUpload
    args: dispatch.FolderUpload
    folder_use = FolderUse.STORES
    wording: ClassVar[Mapping[str, str]] = WORDING

    def check(self, terms: Terms) -> None:
        if terms.folder and self.args.size_bytes > (most := terms.folder.limits.max_bytes):
            raise Ending(Reason.LIMIT_ABOVE_CEILING, f"args.sizeBytes: the run's folder may hold {most} bytes.")

    def call(self, terms: Terms) -> ShellCall:
        return ShellCall("folder_write", {"path": self.args.path, "executable": self.args.executable})

    def fit(self, call: ShellCall, found: Found) -> ShellCall:
        found.require_room(self.args.size_bytes)
        return call


class RemoveKind(_OnePath[dispatch.FolderRemove]):
    model = dispatch.FolderRemove
    folder_use = FolderUse.TIDIES

    def call(self, terms: Terms) -> ShellCall:
        return ShellCall("folder_remove", {"path": self.args.path})

    def answer(self, remains: Remains) -> Answer:
        return Answer(remains.facts and {})


class MoveKind(_OnePath[dispatch.FolderMove]):
    """It adds the folders on the way to its new name."""

    model = dispatch.FolderMove
    folder_use = FolderUse.STORES

    def check(self, terms: Terms) -> None:
        if self.args.to.startswith(f"{self.args.path}/"):
            raise Ending(Reason.INVALID_ARGS, "args.to: nothing can be moved into itself; name a place outside it.")

    def call(self, terms: Terms) -> ShellCall:
        return ShellCall("folder_move", {"path": self.args.path, "to": self.args.to})

    def fit(self, call: ShellCall, found: Found) -> ShellCall:
        found.require_room(0)
        return call

    def answer(self, remains: Remains) -> Answer:
        return Answer(remains.facts and {})
