"""Drives a headless Chromium. `hw_guest.browser` does that inside the sandbox, and prints a line for each step.

Those lines are hostile JSON, so they are not parsed here. `hw_helpers.browser_report` turns them into the payload, as
the operation's uid, and its bytes go into the result unread. Were they not one JSON value, no verifier would accept it.
"""

import json
import os
from typing import BinaryIO, ClassVar

from hw_spec.browser import BrowserAction
from hw_spec.reasons import Reason
from hw_spec.wire import WireModel
from hw_supervisor.linux.spool import PIECE_BYTES, Spool
from hw_supervisor.operation.kinds.base import Answer, Kind, Remains
from hw_supervisor.operation.streamed import Streamed
from hw_supervisor.policy import shell_call
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.shell_call import ShellCall
from hw_supervisor.resources.helper import HelperFailed

_ADAPTER = shell_call.guest_argv("browser")
_HEAD_MAX_BYTES = 8192
#: A payload can be this many times as long as the lines, where `1e20` is written out in full, and this much longer.
_GROWTH, _ROWS_MAX_BYTES = 6, 1 << 20


class _Head(WireModel):
    """The first line from the helper. The payload follows twice: in RFC 8785 form, and as it is to be sent."""

    failure: str | None
    canonical_bytes: int


class BrowserActionKind(Kind[BrowserAction]):
    model = BrowserAction
    #: Where it finds the run's files, and where it leaves its own.
    places: ClassVar[dict[str, str]] = {"input": "/workspace/input", "output": "/workspace/output"}

    def program(self) -> str:
        return _ADAPTER[0]

    def call(self, terms: Terms) -> ShellCall:
        stdin = json.dumps(self.args.to_wire() | self.places | {"room": self.channel_bytes(terms)}).encode()
        return shell_call.launch(terms, _ADAPTER, "/workspace/output", stdin)

    def channel_bytes(self, terms: Terms) -> int:
        return terms.caps.limits.stdio_max_bytes

    def answer(self, remains: Remains) -> Answer:
        printed, types = remains.stdout, [step["type"] for step in self.args.steps]
        order = json.dumps({"types": types, "truncated": printed.truncated, "wireForm": True})
        most = _GROWTH * printed.spool.size + _ROWS_MAX_BYTES
        canonical, wire, stdin = Spool(remains.spools), Spool(remains.spools), printed.spool.open()
        try:
            with remains.slot.workspace.helper.run([*remains.helpers["browser_report"], order], stdin) as stream:
                if not (line := stream.readline(_HEAD_MAX_BYTES)):
                    raise EOFError
                head = _Head.from_json(line)
                _copy(stream, canonical, min(head.canonical_bytes, most))
                _copy(stream, wire, most)
        except HelperFailed:
            message = "The browser's answers could not be read within the time and memory allowed. Read less."
            return Answer(objection=Ending(Reason.BROWSER_STEP_FAILED, message))
        finally:
            os.close(stdin)
        objection = Ending(Reason.BROWSER_STEP_FAILED, head.failure) if head.failure else None
        return Answer(Streamed(canonical.pieces, wire.pieces), objection)


def _copy(stream: BinaryIO, spool: Spool, most: int) -> None:
    while piece := stream.read(max(0, min(PIECE_BYTES, most - spool.size))):
        spool.append(piece)
