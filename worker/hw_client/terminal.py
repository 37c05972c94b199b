"""`hw-sandbox run` once it has a worker: files in, one program, files out."""

import codecs
import contextlib
import hashlib
import json
import os
import secrets
import select
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from hw_client.client import WorkerError
from hw_client.run import Run
from hw_spec.dispatch import REQUEST_MAX_BYTES
from hw_spec.errors import refuse
from hw_spec.names import check_relative_path
from hw_spec.reasons import Reason
from hw_spec.result import Output, Result
from hw_spec.text import inert
from hw_spec.wire import read_file

TIMEOUT, FAILURE, DENIED = 124, 125, 126
#: What fits in one request as base64, beside the rest of the dispatch.
UPLOAD_MAX_BYTES = (REQUEST_MAX_BYTES - 65536) * 3 // 4


def say(message: str) -> None:
    print(f"hw-sandbox: {inert(message)}", file=sys.stderr, flush=True)


def read_inputs(paths: Sequence[Path]) -> dict[str, bytes]:
    inputs = {}
    for path in paths:
        content = read_file(path, UPLOAD_MAX_BYTES)
        if path.name in inputs:
            raise refuse("--input", f"two files are named {path.name!r}; rename one")
        try:
            inputs[check_relative_path(path.name)] = content
        except ValueError as error:
            raise refuse("--input", f"{path.name!r}: {error}") from None
    return inputs


def read_stdin() -> bytes:
    """All of it, because a dispatch carries its stdin. A terminal gives none."""
    if sys.stdin is None or sys.stdin.isatty():
        return b""
    if not select.select([sys.stdin], [], [], 2)[0]:
        say("waiting for stdin to end; add </dev/null if the program needs none")
    data = sys.stdin.buffer.read(UPLOAD_MAX_BYTES + 1)
    if len(data) > UPLOAD_MAX_BYTES:
        raise refuse("stdin", f"may have at most {UPLOAD_MAX_BYTES} bytes; send less")
    return data


def execute(run: Run, argv: Sequence[str], stdin: bytes, fields: dict[str, Any]) -> Result:
    op_id = f"op-{secrets.token_hex(8)}"
    try:
        return run.exec(argv, stdin, opId=op_id, **fields)
    except KeyboardInterrupt:
        with contextlib.suppress(WorkerError):
            run.client.cancel(run.org_id, run.run_id, op_id)
        raise


def show(result: Result, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_wire(), indent=2))
        return
    _write(sys.stdout, result.stdout_bytes)
    _write(sys.stderr, result.stderr_bytes)
    for name, truncated in (("stdout", result.stdout_truncated), ("stderr", result.stderr_truncated)):
        if truncated:
            say(f"{name} was cut at stdioMaxBytes; write long output to a file and use --output-dir")
    for skipped in result.skipped_outputs:
        say(f"left out {skipped.path!r}: {skipped.reason}")
    if (unlisted := result.skipped_output_count - len(result.skipped_outputs)) > 0:
        say(f"left out {unlisted} more")
    for refused in result.egress.refused if result.egress else ():
        say(f"the egress proxy refused {refused.host}:{refused.port}: {refused.reason}")
    if result.reason not in (None, Reason.EXIT_NONZERO):
        say(f"{result.reason}: {result.message}")


def _write(stream: TextIO, data: bytes) -> None:
    """A pipe or a file gets the exact bytes. A terminal gets text that it will not obey."""
    if stream.isatty():
        data = inert(codecs.decode(data, errors="backslashreplace").replace("\r\n", "\n")).encode()
    with contextlib.suppress(BrokenPipeError):
        while data:
            data = data[os.write(stream.fileno(), data) :]


def exit_status(result: Result) -> int:
    if result.reason in (None, Reason.EXIT_NONZERO, Reason.SIGNALED):
        return 128 + result.signal if result.signal else result.exit_code or 0
    if result.reason == Reason.HOST_NOT_READY:
        return FAILURE
    return {"timeout": TIMEOUT, "denied": DENIED}.get(result.status, FAILURE)


def download(run: Run, output: Output, folder: Path) -> None:
    """The sandbox chose the name, so no link below `folder` is followed; and no file is half written."""
    try:
        *parents, name = check_relative_path(output.path).split("/")
    except ValueError:
        raise WorkerError(f"The worker listed an output named {output.path!r}, which is not a safe path.") from None
    with contextlib.ExitStack() as stack:
        here = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, here)
        for parent in parents:
            with contextlib.suppress(FileExistsError):
                os.mkdir(parent, dir_fd=here)
            here = os.open(parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=here)
            stack.callback(os.close, here)
        draft, total = f".hw-{secrets.token_hex(8)}", hashlib.sha256()
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=here)
        try:
            with open(fd, "wb") as file:
                for chunk in run.read_chunks(output.path) if output.size_bytes else ():
                    total.update(chunk)
                    file.write(chunk)
            if f"sha256:{total.hexdigest()}" != output.sha256:
                raise WorkerError(f"{output.path!r} arrived with another hash than the result lists.")
            os.rename(draft, name, src_dir_fd=here, dst_dir_fd=here)
        except BaseException:
            os.unlink(draft, dir_fd=here)
            raise
