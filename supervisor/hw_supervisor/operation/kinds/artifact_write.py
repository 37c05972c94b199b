"""Puts a file in the run. The sandbox writes it to its output, and it is exported like any other."""

import base64

from hw_spec.dispatch import ArtifactWrite
from hw_supervisor.operation.kinds.base import Answer, Kind, Remains
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.shell_call import ShellCall


class ArtifactWriteKind(Kind[ArtifactWrite]):
    model = ArtifactWrite

    def call(self, terms: Terms) -> ShellCall:
        return ShellCall("artifact_write", {"path": self.args.path}, base64.b64decode(self.args.content_base64))

    def subject(self) -> str:
        return self.args.path

    def answer(self, remains: Remains) -> Answer:
        return Answer(remains.facts and {"sizeBytes": remains.facts.size_bytes})
