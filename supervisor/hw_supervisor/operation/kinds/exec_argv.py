"""Runs one allowlisted program."""

import base64

from hw_spec.dispatch import ExecArgv
from hw_supervisor.operation.kinds.base import Kind
from hw_supervisor.policy import shell_call
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.shell_call import ShellCall


class ExecArgvKind(Kind[ExecArgv]):
    model = ExecArgv

    def program(self) -> str:
        return self.args.program

    def env(self) -> dict[str, str]:
        return self.args.env or {}

    def call(self, terms: Terms) -> ShellCall:
        stdin = base64.b64decode(self.args.stdin_base64)
        return shell_call.launch(terms, self.args.argv, self.args.cwd, stdin, self.env())
