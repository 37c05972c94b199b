"""Damages and deletes what a supervisor has stored, behind its back, and then asks for it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from hw_probes.soak.checked_run import CheckedRun, expect, require
from hw_probes.soak.scene import Scene
from hw_probes.soak.tally import Fault
from hw_probes.soak.truth import NO_RESULT_AT_HAND
from hw_spec.result import Result

#: Only this org's runs are damaged, so the daemons may log errors about it.
ORG = "damaged-org"
_DAMAGED = {1: "run_store_lost", 2: "run_store_damaged"}
#: A run of more files than this is lent to a sandbox in another way than a small one.
_MANY_FILES = "for n in range(210): open(str(n), 'w').close()"
_PATH = "in/precious"

#: Takes the path of a file, and a piece of text that is in it.
Harm = Callable[[Path, bytes], object]


def _change_a_byte(path: Path, mark: bytes) -> None:
    with path.open("r+b") as file:
        if (place := file.read().find(mark)) >= 0:  # another link to it may have been changed already
            file.seek(place)
            file.write(b"X")


def _change_a_byte_silently(path: Path, mark: bytes) -> None:
    """Keeps the file's size and its mtime, as a restore from a backup may."""
    before = path.stat()
    _change_a_byte(path, mark)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _cut_in_half(path: Path, _: bytes) -> None:
    os.truncate(path, path.stat().st_size // 2)


def _zero(path: Path, _: bytes) -> None:
    path.write_bytes(bytes(path.stat().st_size))


def _zero_the_result(path: Path, _: bytes) -> None:
    claim, _, result = path.read_bytes().partition(b"\n")
    path.write_bytes(b"%b\n%b\n" % (claim, bytes(len(result) - 1)))


def _delete_the_result(path: Path, _: bytes) -> None:
    os.truncate(path, path.read_bytes().index(b"\n") + 1)


class _FileHarm(NamedTuple):
    fault: Fault
    do: Harm
    among_many: bool = False


_FILE_HARMS = {
    "a silent change": _FileHarm(Fault.CHANGED_FILE, _change_a_byte_silently),
    "a change among many files": _FileHarm(Fault.CHANGED_FILE, _change_a_byte, among_many=True),
    "a silent change among many files": _FileHarm(Fault.CHANGED_FILE, _change_a_byte_silently, among_many=True),
    "a file cut in half": _FileHarm(Fault.CHANGED_FILE, _cut_in_half),
    "a deleted file": _FileHarm(Fault.DELETED_FILE, lambda path, _: path.unlink()),
}
#: For a kept result, which is the second line of a file whose first line records that the dispatch was taken.
_RESULT_HARMS: dict[str, tuple[Fault, Harm]] = {
    "a changed byte in a result": (Fault.DAMAGED_RESULT, _change_a_byte_silently),
    "a result cut in half": (Fault.DAMAGED_RESULT, _cut_in_half),
    "a zeroed result": (Fault.DAMAGED_RESULT, _zero_the_result),
    "a zeroed outcome file": (Fault.DAMAGED_RESULT, _zero),
    "a deleted result": (Fault.DELETED_RESULT, _delete_the_result),
    "an emptied outcome file": (Fault.DELETED_RESULT, lambda path, _: os.truncate(path, 0)),
}


def files(scene: Scene, version: int) -> None:
    """Every way to read a damaged file must be denied. Writing it again repairs it, and a damaged run closes."""
    for what, harm in _FILE_HARMS.items():
        with scene.open_run(ORG, version, what) as run:
            if harm.among_many:
                expect(run.send(run.program(["python3", "-Sc", _MANY_FILES])), "ok")
            # The damage is new for each way to read, or the first would find it for all the others.
            for ask in (run.read, run.download, run.list_file, run.read_by_program):
                with scene.noting("endings", f"{what}, {ask.__name__}"):
                    _write_and_harm(run, harm.do)
                    result = expect(_met(scene, harm.fault, ask(_PATH)), _DAMAGED[version])
                    require(_PATH in (result.message or ""), f"{result.op_id} does not name the damaged file")


def _write_and_harm(run: CheckedRun, harm: Harm) -> None:
    """The file is read once in between, so that whatever the supervisor remembers of it says that it is sound."""
    content = os.urandom(2000).hex().encode()
    expect(run.write(_PATH, content), "ok")
    expect(run.read_by_program(_PATH), "ok")
    copies = [path for path in run.store.glob("files/**/*") if path.is_file() and path.read_bytes() == content]
    require(bool(copies), f"the stored file is not in {run.store}")
    for path in copies:
        harm(path, content[:32])


def results(scene: Scene, version: int) -> None:
    """A resend whose kept result is damaged must be told so, and must not run again."""
    with scene.open_run(ORG, version, "damaged results") as run:
        for what, (fault, harm) in _RESULT_HARMS.items():
            with scene.noting("endings", what):
                mark = os.urandom(16).hex()
                expect(run.send(dispatch := run.program(f"echo {mark}")), "ok", says=mark)
                harm(run.store / "ops" / dispatch.op_id, mark.encode())
                sent = scene.tally.sent[dispatch.op_id]
                sent.excused = NO_RESULT_AT_HAND
                sent.met.add(fault)
                expect(run.send(dispatch), *NO_RESULT_AT_HAND)
        # With its whole file gone, no supervisor can know of a dispatch. Its run must still close.
        (run.store / "ops" / expect(run.send(run.program("true")), "ok").op_id).unlink()


@contextlib.contextmanager
def indexes(scene: Scene, is_wanted: bool) -> Iterator[Callable[[], None]]:
    """Yields a function that damages the index of a run, to call while the supervisor is down.

    After the block, that run must be lost, and must still close.
    """
    with contextlib.ExitStack() as closing:
        versions = scene.versions if is_wanted else ()
        runs = [closing.enter_context(scene.open_run(ORG, version, "a damaged index")) for version in versions]
        for run in runs:
            expect(run.write(_PATH, b"listed in the index"), "ok")

        def spoil() -> None:
            for run in runs:
                _zero(run.store / "index.json", b"")

        yield spoil
        for run in runs:
            expect(_met(scene, Fault.DAMAGED_INDEX, run.read(_PATH)), "run_store_lost")


def _met(scene: Scene, fault: Fault, result: Result) -> Result:
    scene.tally.sent[result.op_id].met.add(fault)
    return result
