"""Runs a program, or the browser, in the lasting folder."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from hw_spec.allowlist import is_in_folder
from hw_spec.dispatch import FolderExecArgv
from hw_spec.reasons import Reason
from hw_spec.tree import FOLDER_PATH
from hw_supervisor.operation.kinds.browser_action import BrowserActionKind
from hw_supervisor.operation.kinds.exec_argv import ExecArgvKind
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.folder import FolderUse
from hw_supervisor.policy.shell_call import ShellCall


class ExecKind(ExecArgvKind):
    model = FolderExecArgv
    folder_use = FolderUse.ANYTHING
    wording: ClassVar[Mapping[str, str]] = {
        "cwd_not_found": "args.cwd is not a folder ({errno}). A relative one starts at /workspace/run.",
        "executable_not_found": "There is no executable file {subject}. If it is one of the run's, check its path "
        "from args.cwd and its execute bit; if not, ask the operator to install it.",
    }

    def check(self, terms: Terms) -> None:
        if ".." in self.args.argv[0].split("/") and is_in_folder(self.program()) and self.program() in terms.allowlist:
            message = "args.argv: after a link, '..' may lead to a file that executableAllowlist lacks; leave it out."
            raise Ending(Reason.EXECUTABLE_NOT_ALLOWED, message)

    def call(self, terms: Terms) -> ShellCall:
        """Admission has seen that the runtime may launch the workspace's files. The kernel resolves each `..`."""
        call = super().call(terms)
        if is_in_folder(self.program()):
            as_given = posixpath.join(self.args.cwd, self.args.argv[0])
            return replace(call, request=call.request | {"workspaceFile": as_given})
        return call


class BrowseKind(BrowserActionKind):
    folder_use = FolderUse.ANYTHING
    places: ClassVar[dict[str, str]] = {"input": FOLDER_PATH, "output": FOLDER_PATH}
