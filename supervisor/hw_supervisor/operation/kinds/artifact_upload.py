"""Puts a large file in the run. It is `artifact_write` with the content sent apart from the dispatch."""

from hw_spec.dispatch import ArtifactUpload
from hw_spec.reasons import Reason
from hw_supervisor.operation.kinds.base import Answer, Content, Kind, Remains
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.shell_call import ShellCall


class ArtifactUploadKind(Kind[ArtifactUpload]):
    model = ArtifactUpload

    def check(self, terms: Terms) -> None:
        if self.args.size_bytes > (most := terms.caps.limits.workspace_output_max_bytes):
            advice = f"one file may have {most} bytes; split it, or raise limits.workspaceOutputMaxBytes"
            raise Ending(Reason.LIMIT_ABOVE_CEILING, f"args.sizeBytes: {advice}.")

    def expected_upload(self) -> Content:
        return Content(self.args.size_bytes, self.args.sha256)

    def call(self, terms: Terms) -> ShellCall:
        return ShellCall("artifact_write", {"path": self.args.path})

    def subject(self) -> str:
        return self.args.path

    def answer(self, remains: Remains) -> Answer:
        return Answer(remains.facts and {"sizeBytes": remains.facts.size_bytes})
