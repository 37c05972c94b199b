"""A run that remembers what it wrote, and has every result checked."""

import base64
import io
import os
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hw_client import Client, OperationFailed, Run
from hw_client.exchanges import OnOutput
from hw_probes.soak.tally import Tally
from hw_probes.soak.truth import NO_RESULT_AT_HAND, ending_of
from hw_probes.soak.witness import Sighting
from hw_spec.dispatch import Dispatch, encode_base64
from hw_spec.hashing import digest
from hw_spec.result import Result

RUNTIME = "soak"
PATIENCE_SECONDS = 60


class _CountedRun(Run):
    """Gives each dispatch a wire version, and tells the tally of it."""

    tally: Tally
    versions: Sequence[int]

    def prepare(self, op: str, args: dict[str, Any], /, **fields: Any) -> Dispatch:
        version = 2 if "credentials" in fields else random.choice(self.versions)
        dispatch = super().prepare(op, args, **fields, schemaVersion=version)
        self.tally.expect_result(dispatch)
        return dispatch


class CheckedRun:
    """Each method returns the result whatever its status. What is false in one goes to the tally's findings."""

    def __init__(
        self, client: Client, tally: Tally, org_id: str, versions: Sequence[int], persistent: bool = False
    ) -> None:
        # As a shared run, the client leaves it to us to notice a file that has changed.
        self._run = _CountedRun(client, org_id, shared=True, persistent=persistent)
        self._run.tally, self._run.versions = tally, versions
        self.client, self._tally = client, tally
        self.store = tally.root / "stores" / org_id / self._run.run_id
        #: The hashes that each path may have: several after a write whose result does not say what it did.
        self._hashes: dict[str, set[str]] = {}
        #: The paths for which a write was `ok`.
        self.certain_paths: set[str] = set()
        #: Every dispatch that went through `send`.
        self.answered: list[Dispatch] = []

    def program(self, command: str | list[str], stdin: bytes = b"", **fields: Any) -> Dispatch:
        """Prepares a program that the witness watches."""
        op_id, argv = f"watched-{os.urandom(8).hex()}", command.split() if isinstance(command, str) else command
        args = {"argv": self._tally.witness.watched(op_id, argv), "stdinBase64": encode_base64(stdin)}
        return self._run.prepare("exec_argv", args, opId=op_id, runtime=RUNTIME, **fields)

    def seen(self, dispatch: Dispatch) -> Sighting:
        return self._tally.witness.of(dispatch.op_id) or Sighting()

    def wait_for_start(self, dispatch: Dispatch) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.seen(dispatch).starts and not self._tally.sent[dispatch.op_id].outcome:
            require(time.monotonic() < deadline, f"{dispatch.op_id} neither started nor ended")
            time.sleep(0.01)

    def send(self, dispatch: Dispatch, on_output: OnOutput | None = None) -> Result:
        self._tally.count_copy(dispatch)
        asked_at = time.monotonic()
        result = self._run.send(dispatch, on_output)
        self._check(result, asked_at)
        self.answered.append(dispatch)
        return result

    def _check(self, result: Result, asked_at: float = 0) -> None:
        self._tally.check(result, asked_at)

    def settled(self) -> list[Dispatch]:
        """The dispatches that have a final result. Any other would run if it were sent again."""
        outcomes = [(dispatch, self._tally.sent[dispatch.op_id].outcome) for dispatch in self.answered]
        return [dispatch for dispatch, outcome in outcomes if outcome and outcome.is_final]

    def send_all_again(self) -> None:
        for dispatch in self.settled():
            self.send(dispatch)

    def write(self, path: str, content: bytes) -> Result:
        args = {"path": path, "contentBase64": encode_base64(content)}
        return self._wrote(path, content, self.send(self._run.prepare("artifact_write", args)))

    def upload(self, path: str, content: bytes) -> Result:
        try:
            result = self._run.upload(path, io.BytesIO(content))
        except OperationFailed as failure:
            result = failure.result
        self._tally.check(result)
        return self._wrote(path, content, result)

    def _wrote(self, path: str, content: bytes, result: Result) -> Result:
        if result.status == "ok":
            self._hashes[path] = {digest(content)}
            self.certain_paths.add(path)
            self._compare(result, path, [file.sha256 for file in result.outputs if file.path == path])
        elif result.outputs or ending_of(result) in NO_RESULT_AT_HAND:
            self._hashes.setdefault(path, set()).add(digest(content))
        return result

    def read(self, path: str) -> Result:
        result = self.send(self._run.prepare("artifact_read", {"path": path}))
        if result.status == "ok":
            self._compare(result, path, [digest(base64.b64decode((result.payload or {})["contentBase64"]))])
        return result

    def download(self, path: str) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = self._run.download(path, saved := Path(folder, "file"))
                self._compare(result, path, [digest(saved.read_bytes())])
            except OperationFailed as failure:
                result = failure.result
        self._tally.check(result)
        return result

    def list_file(self, path: str) -> Result:
        result = self.send(self._run.prepare("artifact_list", {"prefix": path}))
        if result.status == "ok":
            listed = (result.payload or {})["files"]
            self._compare(result, path, [file["sha256"] for file in listed if file["path"] == path])
        return result

    def read_by_program(self, path: str) -> Result:
        """Has a program hash the file that it finds in its input."""
        result = self.send(self.program(["sha256sum", f"/workspace/input/{path}"]))
        if result.status == "ok":
            self._compare(result, path, [f"sha256:{result.stdout.partition(' ')[0]}"])
        return result

    def _compare(self, result: Result, path: str, hashes: list[str]) -> None:
        if len(hashes) != 1 or hashes[0] not in self._hashes[path]:
            self._tally.report(result.key, [f"bytes: it is ok, with other bytes for {path} than were written"])

    def close(self) -> Result:
        """Raises OperationFailed unless the run is closed, or never had a store that we were told of."""
        for dispatch in self.answered:
            self._tally.sent[dispatch.op_id].excused |= {"result_expired"}
        had_store = self._run.store_id is not None
        result = self.send(self._run.prepare("run_close", {}))
        if result.status == "ok" and any(path.is_file() for path in self.store.glob("files/**/*")):
            self._tally.report(result.key, ["closing: it is ok, but the run's files are still there"])
        return expect(result, "ok", *(() if had_store else ("run_store_lost", "host_disk_full")))


def expect(result: Result, *endings: str, says: str = "") -> Result:
    """Raises OperationFailed for any other ending. `says` must be in the program's stdout."""
    if ending_of(result) not in endings:
        raise OperationFailed(result)
    require(says in result.stdout, f"{result.op_id} did not say {says!r}")
    return result


def require(condition: bool, finding: str) -> None:
    if not condition:
        raise AssertionError(finding)
