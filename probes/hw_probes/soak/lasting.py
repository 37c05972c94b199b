"""The soak's work in lasting folders: programs, file operations and sessions, and what the folder must then hold."""

import contextlib
import os
import random
import time
from collections.abc import Iterator

from hw_client import Client, OperationFailed, Session
from hw_probes.soak.checked_run import PATIENCE_SECONDS, RUNTIME, CheckedRun, expect, require
from hw_probes.soak.programs import SLEEP
from hw_probes.soak.tally import Tally
from hw_spec.calls import CallResult
from hw_spec.dispatch import encode_base64
from hw_spec.hashing import digest
from hw_spec.limits import KIB
from hw_spec.result import Result
from hw_spec.tree import EMPTY_TREE

_PATHS = [f"part-{number % 2}/{number}" for number in range(6)]
_CELLS = 5


class CheckedFolder(CheckedRun):
    """Each step raises OperationFailed unless it ends `ok`. One that was cut short may have had its effect, or not."""

    def __init__(self, client: Client, tally: Tally, org_id: str, chance: random.Random) -> None:
        super().__init__(client, tally, org_id, [2], persistent=True)
        self._chance = chance
        self.top = tally.root / "folders" / org_id / self._run.run_id / "run"
        #: The hashes that each path may have. None stands for no file.
        self._contents: dict[str, set[str | None]] = {path: {None} for path in _PATHS}
        #: What the last result signed, or None if that did not say what it left.
        self._tree_hash: str | None = EMPTY_TREE

    def _check(self, result: Result, asked_at: float = 0) -> None:
        super()._check(result, asked_at)
        if result.tree_hash_before and self._tree_hash not in (None, result.tree_hash_before):
            self._tally.report(result.key, ["files: it began on another tree than the operation before it had left"])
        self._tree_hash = result.tree_hash_after

    @contextlib.contextmanager
    def _changing(self, path: str, content: bytes | None) -> Iterator[None]:
        self._contents[path].add(new := None if content is None else digest(content))
        yield
        self._contents[path] = {new}

    def _new_file(self) -> tuple[str, bytes]:
        return self._chance.choice(_PATHS), self._chance.randbytes(self._chance.randrange(16 * KIB))

    def put(self) -> None:
        path, content = self._new_file()
        with self._changing(path, content):
            args = {"path": path, "contentBase64": encode_base64(content)}
            expect(self.send(self._run.prepare("artifact_write", args)), "ok")

    def put_by_program(self) -> None:
        """The file gets its name last, so a program that is killed leaves the old one or the new."""
        path, content = self._new_file()
        command = ["sh", "-c", 'cat >new && mkdir -p "${0%/*}" && mv new "$0"', path]
        with self._changing(path, content):
            expect(self.send(self.program(command, content)), "ok")

    def remove(self) -> None:
        with self._changing(path := self._chance.choice(_PATHS), None):
            expect(self.send(self.program(["rm", "-f", path])), "ok")

    def look(self) -> None:
        """Holds the signed list, and the disk itself, against everything that was written."""
        result = expect(self.send(self._run.prepare("artifact_list", {})), "ok")
        listed = {file["path"]: file["sha256"] for file in (result.payload or {})["files"]}
        for path, possible in self._contents.items():
            on_disk = digest((self.top / path).read_bytes()) if (self.top / path).exists() else None
            if on_disk not in possible:
                self._tally.report(result.key, [f"files: {path} is lost, or is not what was last written"])
            if on_disk != listed.get(path):
                self._tally.report(result.key, [f"bytes: it is ok, and lists another {path} than the disk has"])
            self._contents[path] = {on_disk}

    def in_a_session(self) -> None:
        """Each cell must run once. The session's end must take the program that it leaves running."""
        op_id, self._tree_hash = f"watched-{os.urandom(8).hex()}", None
        argv = self._tally.witness.watched(op_id, SLEEP.split())
        try:
            session = self._run.session(opId=op_id, runtime=RUNTIME)
        except OperationFailed as failure:
            if isinstance(failure.result, Result):
                self._check(failure.result)
            raise
        try:
            self._use(session, argv)
        except OperationFailed as failure:
            if isinstance(failure.result, CallResult):
                expect(session.close(), "ok")  # which says why, if the session has ended under the call
            raise
        finally:
            self._check(result := session.close())
        expect(result, "ok")

    def _use(self, session: Session, argv: list[str]) -> None:
        session.start(argv)
        for count in range(1, _CELLS + 1):
            self._tally.count_cell()
            cell = session.python("count = globals().get('count', 0) + 1; count")
            if cell.status != "ok":
                raise OperationFailed(cell)  # type: ignore[arg-type]
            require(cell.results == [{"text/plain": str(count)}], f"cell {count} of {cell.op_id} gave {cell.results}")
        path, content = self._new_file()
        with self._changing(path, content):
            session.write(path, content)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (self.seen(session.dispatch).starts or session.has_ended):
            require(time.monotonic() < deadline, f"the program of {session.dispatch.op_id} never started")
            time.sleep(0.01)

    def close(self) -> Result:
        result = super().close()
        if result.status == "ok" and self.top.exists():
            self._tally.report(result.key, ["closing: it is ok, but the lasting folder is still there"])
        return result
