"""Signs a file's size and hash. The same dispatch then gets the content from the download route."""

from hw_spec.dispatch import ArtifactDownload
from hw_supervisor.operation.kinds.base import Answer, Kind, Remains
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.shell_call import ShellCall
from hw_supervisor.store.blobs import damaged
from hw_supervisor.store.run_store import Selection


class ArtifactDownloadKind(Kind[ArtifactDownload]):
    model = ArtifactDownload

    def call(self, terms: Terms) -> ShellCall:
        return ShellCall("artifact_read", {"path": self.args.path, "offset": 0, "length": 0, "maxLength": 0})

    def selection(self) -> Selection:
        return lambda index: [self.args.path] if self.args.path in index.files else []

    def subject(self) -> str:
        return self.args.path

    def answer(self, remains: Remains) -> Answer:
        if remains.facts is None:
            return Answer()
        file = remains.shown[self.args.path]
        if not remains.store.blobs.is_intact(f"{remains.slot.input}/{self.args.path}", file):
            return Answer(objection=damaged([self.args.path]))
        return Answer({"sizeBytes": file.size, "sha256": file.sha256})
