"""Opens a sandbox that takes calls until it is closed. `operation/session/` serves them."""

from typing import ClassVar

from hw_spec.dispatch import OpenSession
from hw_spec.limits import KIB
from hw_spec.tree import FOLDER_PATH
from hw_supervisor.operation.kinds.base import Kind
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.folder import FolderUse
from hw_supervisor.policy.shell_call import ShellCall

#: The most that the shell buffers of each stream of a started program, between two calls that ask for it.
_BACKLOG_MAX_BYTES = 256 * KIB


class SessionKind(Kind[OpenSession]):
    model = OpenSession
    takes_calls = True
    #: Where its programs start, and its file calls work.
    top: ClassVar[str] = "/workspace/output"

    def call(self, terms: Terms) -> ShellCall:
        kept = min(terms.caps.limits.stdio_max_bytes, _BACKLOG_MAX_BYTES)
        return ShellCall("session", {"path": self.top, "keepBytes": kept, "listChanges": self.args.list_changes})


class FolderSessionKind(SessionKind):
    folder_use = FolderUse.ANYTHING
    top = FOLDER_PATH
