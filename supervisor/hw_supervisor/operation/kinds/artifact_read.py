"""Returns a file of the run, or a part of one."""

from hw_spec.dispatch import ARTIFACT_READ_MAX_BYTES, ArtifactRead
from hw_supervisor.operation import streamed
from hw_supervisor.operation.kinds.base import Answer, Kind, Remains
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.shell_call import ShellCall
from hw_supervisor.store.blobs import damaged
from hw_supervisor.store.run_store import Selection


class ArtifactReadKind(Kind[ArtifactRead]):
    model = ArtifactRead

    def call(self, terms: Terms) -> ShellCall:
        part = {"offset": self.args.offset, "length": self.args.length, "maxLength": ARTIFACT_READ_MAX_BYTES}
        return ShellCall("artifact_read", {"path": self.args.path, **part})

    def selection(self) -> Selection:
        return lambda index: [self.args.path] if self.args.path in index.files else []

    def channel_bytes(self, terms: Terms) -> int:
        return ARTIFACT_READ_MAX_BYTES

    def subject(self) -> str:
        return self.args.path

    def answer(self, remains: Remains) -> Answer:
        """The bytes that are returned are hashed, together with the rest of the file, and must give its stored hash."""
        path, facts, content = self.args.path, remains.facts, remains.stdout.spool
        if facts is None:
            return Answer()
        file = remains.shown[path]
        if facts.eof is None:  # it was too large, and nothing was read
            return Answer({"sizeBytes": file.size})
        offset = min(self.args.offset, file.size)
        if not remains.store.blobs.is_intact(f"{remains.slot.input}/{path}", file, content, offset):
            return Answer(objection=damaged([path]))
        is_last = offset + content.size == file.size
        return Answer(
            streamed.mapping({"sizeBytes": file.size, "contentBase64": streamed.base64_of(content), "eof": is_last})
        )
