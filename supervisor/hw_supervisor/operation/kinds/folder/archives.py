"""Turns a lasting folder into a tar, and a tar into files. `hw_guest.archive` does both inside the sandbox."""

from dataclasses import replace

from hw_spec.dispatch import FolderExport, FolderImport
from hw_spec.reasons import Reason
from hw_spec.text import inert
from hw_spec.tree import FOLDER_PATH
from hw_supervisor.operation.kinds.base import Answer, Content, Kind, Remains
from hw_supervisor.policy import shell_call
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.folder import FolderUse, Found, Size
from hw_supervisor.policy.shell_call import ShellCall
from hw_supervisor.sandbox.streams import Capture

ARCHIVER = shell_call.guest_argv("archive")
#: Its exit statuses. With each, it has printed one sentence and changed nothing.
_TOO_MANY = 7
_REASONS = {
    3: Reason.ARCHIVE_REFUSED,
    4: Reason.FOLDER_FULL,
    5: Reason.ARTIFACT_NOT_FOUND,
    6: Reason.FOLDER_UNREADABLE,
    _TOO_MANY: Reason.FOLDER_FULL,
}
_SENTENCE_MAX_BYTES = 1000
#: The most that a tar needs for one entry beside its content: a header, a long name, a long target, and padding.
_ENTRY_BYTES = 10 * 1024


def _largest_archive(terms: Terms) -> int:
    most = Size.of(terms.folder.ceiling).with_margin() if terms.folder else Size(0, 0)
    return most.bytes + most.entries * _ENTRY_BYTES


def refusal(exit_code: int | None, stderr: Capture, found: Found | None) -> Ending | None:
    """What the archiver's exit status means, if it is one of its own."""
    if (reason := _REASONS.get(exit_code or 0)) is None:
        return None
    said = inert(stderr.last(_SENTENCE_MAX_BYTES).decode(errors="replace").strip()) or "The archiver gave no reason."
    if reason == Reason.FOLDER_FULL and found:
        return found.full(found.limits.max_entries + 1 if exit_code == _TOO_MANY else 0).adding(said)
    return Ending(reason, said)


def _objection(remains: Remains) -> Ending | None:
    return refusal(remains.exit_code, remains.stderr, remains.visit.found if remains.visit else None)


class ExportKind(Kind[FolderExport]):
    model = FolderExport
    folder_use = FolderUse.READS
    sends = True

    def program(self) -> str:
        return ARCHIVER[0]

    def call(self, terms: Terms) -> ShellCall:
        return shell_call.launch(terms, [*ARCHIVER, "pack", self.args.path or "."], FOLDER_PATH, b"")

    def fit(self, call: ShellCall, found: Found) -> ShellCall:
        found.require_hash()
        return call

    def channel_bytes(self, terms: Terms) -> int:
        return _largest_archive(terms)

    def answer(self, remains: Remains) -> Answer:
        if remains.exit_code != 0 or remains.parcel is None:
            return Answer(objection=_objection(remains))
        if remains.stdout.truncated:
            return Answer(objection=Ending(Reason.ARTIFACT_TOO_LARGE, "The archive is too large. Export it in parts."))
        return Answer({"sizeBytes": remains.parcel.size, "sha256": remains.parcel.sha256})


class ImportKind(Kind[FolderImport]):
    model = FolderImport
    folder_use = FolderUse.STORES

    def program(self) -> str:
        return ARCHIVER[0]

    def check(self, terms: Terms) -> None:
        if self.args.size_bytes > (most := _largest_archive(terms)):
            message = f"args.sizeBytes: no archive of more than {most} bytes can fit in a folder here."
            raise Ending(Reason.LIMIT_ABOVE_CEILING, message)

    def expected_upload(self) -> Content:
        return Content(self.args.size_bytes, self.args.sha256)

    def call(self, terms: Terms) -> ShellCall:
        action = "replace" if self.args.replace else "merge"
        return shell_call.launch(terms, [*ARCHIVER, action, self.args.path or "."], FOLDER_PATH, b"")

    def fit(self, call: ShellCall, found: Found) -> ShellCall:
        """The new files lie beside the old ones until all of the archive has been accepted."""
        found.require_hash()
        by_length = max(0, found.limits.max_bytes - found.scan.length_bytes)
        room = Size(min(found.room.bytes, by_length), found.room.entries)
        return replace(call, request=call.request | {"argv": [*call.request["argv"], *map(str, room)]})

    def answer(self, remains: Remains) -> Answer:
        return Answer(objection=_objection(remains))
