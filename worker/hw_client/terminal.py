"""`hw-sandbox run` once it has a worker: files in, one program, files out."""

import codecs
import contextlib
import functools
import json
import os
import select
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hw_client import settings
from hw_client.client import Client
from hw_client.errors import OperationFailed, WorkerError
from hw_client.job_files import InputsAndOutputs, LocalFolder
from hw_client.live import STREAMS, Stream, UnverifiedOutput
from hw_client.run import Run
from hw_client.stack import DevelopmentStack
from hw_spec.dispatch import REQUEST_MAX_BYTES, Dispatch
from hw_spec.errors import InputError, refuse
from hw_spec.reasons import Reason
from hw_spec.result import Result
from hw_spec.text import inert

TIMEOUT, FAILURE, DENIED = 124, 125, 126
#: What fits in one request as base64, beside the rest of the dispatch.
STDIN_MAX_BYTES = (REQUEST_MAX_BYTES - 65536) * 3 // 4

#: These have the status `denied`, but nothing is wrong with the request.
_DENIED_BY_A_HOST_FAULT = (Reason.HOST_NOT_READY, Reason.RUN_STORE_DAMAGED)
_RETRY_SECONDS = 10
_FDS: dict[Stream, int] = {"stdout": 1, "stderr": 2}


def say(message: str) -> None:
    print(f"hw-sandbox: {inert(message)}", file=sys.stderr, flush=True)


def connect(stack: DevelopmentStack | None, policy: Path | None, ledger: str | None) -> Client:
    if stack:
        return Client.for_development(stack.url, stack.token, ledger=ledger)
    url, token = os.environ["SANDBOX_WORKER_URL"], os.environ.get("SANDBOX_WORKER_TOKEN", "")
    options = settings.from_environment(os.environ) | {"ledger": ledger, "retry_seconds": _RETRY_SECONDS}
    if policy:
        return Client(url, token, policy, **options)
    client = Client.for_development(url, token, **options)
    if mode := client.health().mode:
        say(f"no --policy or SANDBOX_POLICY, so this trusts the mode ({mode}) and the key that the worker names")
    return client


@dataclass(frozen=True)
class Job:
    argv: Sequence[str]
    fields: dict[str, Any]
    files: InputsAndOutputs | LocalFolder
    dispatch_file: Path | None
    as_json: bool
    org: str

    def perform(self, client: Client) -> int:
        """Sends the files, runs the program, fetches what it left, and returns the command's exit status."""
        run = client.run(self.org, persistent=self.files.is_persistent)
        try:
            run.prepare("exec_argv", {"argv": list(self.argv)}, **self.fields)
        except InputError as error:
            say(str(error))
            return DENIED
        stdin = _read_stdin()
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(run)
            self.files.send(run)
            result = self._execute(run, stdin)
            if run.persistent:  # until it has been fetched, the run has the only copy of the program's work
                on_error.pop_all()
            self.files.fetch(run, result)
            on_error.pop_all()
        try:
            run.close()
        except (WorkerError, OperationFailed) as error:
            say(f"the run's files stay on the worker until they expire: {error}")
        return _exit_status(result)

    def _execute(self, run: Run, stdin: bytes) -> Result:
        execute = functools.partial(run.exec, self.argv, stdin, on_dispatch=self._save, **self.fields)
        if self.as_json:
            result = execute()
            _write("stdout", json.dumps(result.to_wire(), indent=2).encode() + b"\n")
        else:
            screen = _Screen()
            result = execute(on_output=screen.show if screen.decoders else None)
            screen.finish(result)
            _print_warnings(result)
        return result

    def _save(self, dispatch: Dispatch) -> None:
        if self.dispatch_file:
            # It holds the argv, stdin and the nonce that hides the output in the receipt.
            with open(self.dispatch_file, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(dispatch.as_sent() + b"\n")


def _read_stdin() -> bytes:
    """Reads all of stdin, because a dispatch carries it whole. A terminal gives none."""
    if sys.stdin is None or sys.stdin.isatty():
        return b""
    if not select.select([sys.stdin], [], [], 2)[0]:
        say("waiting for stdin to end; add </dev/null if the program needs none")
    data = sys.stdin.buffer.read(STDIN_MAX_BYTES + 1)
    if len(data) > STDIN_MAX_BYTES:
        raise refuse("stdin", f"may have at most {STDIN_MAX_BYTES} bytes; send more as a file, with --input")
    return data


class _Screen:
    """A terminal gets the output live, as text that it will not obey.

    A pipe or a file gets the exact bytes, and only once they are verified, because a program may act on them.
    """

    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self.decoders = {stream: decoder("backslashreplace") for stream in STREAMS if os.isatty(_FDS[stream])}
        self._held = dict.fromkeys(STREAMS, "")

    def show(self, piece: UnverifiedOutput, is_last: bool = False) -> None:
        if decoder := self.decoders.get(piece.stream):
            text = (self._held[piece.stream] + decoder.decode(piece.data, is_last)).replace("\r\n", "\n")
            # Its line feed may be in the next piece.
            held = self._held[piece.stream] = "\r" if text.endswith("\r") and not is_last else ""
            _write(piece.stream, inert(text.removesuffix(held)).encode())

    def finish(self, result: Result) -> None:
        for stream, data in zip(STREAMS, (result.stdout_bytes, result.stderr_bytes), strict=True):
            if stream in self.decoders:
                self.show(UnverifiedOutput(stream, b""), is_last=True)
            else:
                _write(stream, data)


def _write(stream: Stream, data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        while data:
            data = data[os.write(_FDS[stream], data) :]


def _print_warnings(result: Result) -> None:
    for name, truncated in (("stdout", result.stdout_truncated), ("stderr", result.stderr_truncated)):
        if truncated:
            say(f"{name} was cut at stdioMaxBytes; write long output to a file, and use --output-dir or --folder")
    for skipped in result.skipped_outputs:
        say(f"left out {skipped.path!r}: {skipped.reason}")
    if (unlisted := result.skipped_output_count - len(result.skipped_outputs)) > 0:
        say(f"left out {unlisted} more")
    for refused in result.egress.refused if result.egress else ():
        say(f"the egress proxy refused {refused.host}:{refused.port}: {refused.reason}")
    if result.reason not in (None, Reason.EXIT_NONZERO):
        say(f"{result.reason}: {result.message}")


def _exit_status(result: Result) -> int:
    if result.reason in (None, Reason.EXIT_NONZERO, Reason.SIGNALED):
        return 128 + result.signal if result.signal else result.exit_code or 0
    if result.reason in _DENIED_BY_A_HOST_FAULT:
        return FAILURE
    return {"timeout": TIMEOUT, "denied": DENIED}.get(result.status, FAILURE)
