"""The sandbox root is a small tmpfs, in a mount namespace of the test's own, which runs out of bytes or of inodes."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hw_client.stack import DevelopmentStack
from hw_spec.service import CANCEL_ROUTE

pytestmark = pytest.mark.root

MEGABYTES, INODES = 64, 6000


class Disk:
    def __init__(self, stack, seen_from_outside, lacks):
        self.stack = stack
        self.root = seen_from_outside / "root"
        self._filler = seen_from_outside / "filler"
        self._lacks = lacks
        self._names = itertools.count()

    def fill(self):
        """Takes every free byte, or every free inode."""
        self._filler.mkdir(exist_ok=True)
        with (self._filler / "bytes").open("ab", buffering=0) as file, pytest.raises(OSError) as refused:  # noqa: PT011, PT012
            for _ in range(MEGABYTES + INODES):
                if self._lacks == "bytes":
                    file.write(bytes(1 << 20))
                else:
                    (self._filler / str(next(self._names))).touch()
        assert refused.value.errno == errno.ENOSPC

    def empty(self):
        shutil.rmtree(self._filler)

    def health(self):
        with self.stack.connect() as client:
            return client.health()


@pytest.fixture
def settings():
    return {}


@pytest.fixture(params=["bytes", "inodes"])
def disk(request, open_folder, settings):
    script = f'mount -t tmpfs -o size={MEGABYTES}m,nr_inodes={INODES},mode=755 full "$0" && echo && exec cat'
    argv = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script, open_folder]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()

        class OnTheSmallDisk(DevelopmentStack):
            def command(self, daemon):
                return ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt", *super().command(daemon)]

        with OnTheSmallDisk(open_folder / "root", settings=settings) as stack:
            yield Disk(stack, Path(f"/proc/{holder.pid}/root{open_folder}"), request.param)


def test_a_full_disk_is_a_blocker_until_there_is_room(disk, eventually):
    assert disk.health().ready
    disk.fill()
    eventually(lambda: "disk_full" in disk.health().blockers, 15)
    assert not disk.health().ready
    disk.empty()
    eventually(lambda: disk.health().ready, 15)
    assert "disk_full" not in disk.health().blockers


def test_each_operation_names_the_full_disk_and_runs_once_there_is_room(disk, plain_run, version, eventually):
    run, new_run = plain_run(disk.stack, version), plain_run(disk.stack, version)
    run.write("f", b"content")
    sent = [
        (run, run.program("open('made', 'w')")),
        (run, run.prepare("artifact_write", {"path": "written", "contentBase64": "eA=="})),
        (run, run.prepare("artifact_read", {"path": "f"})),
        (run, run.prepare("artifact_download", {"path": "f"})),
        (run, run.prepare("artifact_list", {})),
        (new_run, new_run.program("pass")),
    ]
    disk.fill()
    eventually(lambda: "disk_full" in disk.health().blockers, 15)
    assert [each.send(dispatch).reason for each, dispatch in sent] == ["host_disk_full"] * len(sent)
    disk.empty()
    eventually(lambda: disk.health().ready, 15)
    assert [each.send(dispatch).reason for each, dispatch in sent] == [None] * len(sent)
    assert (run.paths(), run.read("f")) == (["f", "made", "written"], b"content")


def test_runs_close_one_after_another_while_something_takes_all_that_they_free(disk, plain_run, version):
    runs = [plain_run(disk.stack, version) for _ in range(8)]
    runs[0].grow_large()
    for run in runs[1:6]:
        run.write("f", b"content")
    for run in runs[6:]:
        assert run.paths() == []
    closings = []
    for run in reversed(runs):
        disk.fill()
        answer = run.post(dispatch := run.prepare("run_close", {}))
        result = run.verified(dispatch, answer)
        assert (result.status, result.cleanup.complete) == ("ok", True), result.message
        closings.append((run, dispatch, answer))
    assert [run.post(dispatch) == answer for run, dispatch, answer in closings] == [True] * len(runs)


def test_closings_that_free_nothing_cannot_use_up_the_reserve(disk, plain_run):
    """Each leaves a record. Here the reserve has been cut short, as some hundreds of them would leave it."""
    empty, wanted = [plain_run(disk.stack, 2) for _ in range(40)], plain_run(disk.stack, 2)
    for run in (*empty, wanted):
        assert run.paths() == []
    for run in empty[:8]:
        assert run.do("run_close").status == "ok"
    for number in range(20, 64):
        (disk.root / "reserve" / str(number)).unlink()
    disk.fill()
    assert plain_run(disk.stack, 2).do("run_close").reason == "host_disk_full"  # there is no such run
    for run in (*empty[8:], wanted):
        disk.fill()
        assert run.do("run_close").status == "ok"
    assert len(list(disk.root.glob("stores/*/*"))) < len(empty)


def test_a_run_makes_its_own_room_once_something_has_taken_the_reserve(disk, plain_run, down):
    run = plain_run(disk.stack, 2)
    assert run.python("[open(str(n), 'wb').write(bytes(4000)) for n in range(60)]").status == "ok"
    with down(disk.stack):
        shutil.rmtree(disk.root / "reserve")
        (disk.root / "reserve").touch()  # so that it cannot be made again
    disk.fill()
    closed = run.do("run_close")
    assert (closed.status, closed.payload) == ("ok", {"fileCount": 60}), closed.message


def test_many_runs_close_at_once(disk, plain_run, in_background):
    runs = [plain_run(disk.stack, 1 + number % 2) for number in range(24)]
    for run in runs:
        run.write("f", b"content")
    disk.fill()
    closings = [in_background(run.do, "run_close") for run in runs]
    assert [closing.result().reason for closing in closings] == [None] * len(runs)


@pytest.mark.parametrize("restart", [None, signal.SIGTERM, signal.SIGKILL], ids=["running", "restarted", "crashed"])
def test_closing_makes_the_host_ready_again(disk, plain_run, down, eventually, restart):
    bulky, other = plain_run(disk.stack, 2), plain_run(disk.stack, 2)
    assert bulky.python("[open(str(n), 'wb').write(bytes(40_000)) for n in range(400)]").status == "ok"
    other.write("f", b"content")
    disk.fill()
    if restart:
        with down(disk.stack, restart):
            disk.fill()
    closed = bulky.do("run_close")
    assert closed.status == "ok", closed.message
    eventually(lambda: disk.health().ready, 15)
    assert other.read("f") == b"content"


@pytest.mark.parametrize(
    "source", ["print('x' * 20_000)", "open('f', 'w').write('x' * 20_000)"], ids=["prints", "writes"]
)
def test_a_result_that_was_given_as_the_disk_filled_is_given_again(disk, plain_run, paused_program, eventually, source):
    run = plain_run(disk.stack, 1)
    earlier = run.program("print('earlier')")
    before = run.post(earlier)
    dispatch, answer, pid = paused_program(run, source)
    disk.fill()
    os.kill(pid, signal.SIGUSR1)
    first = answer.result()
    assert run.post(earlier) == before
    disk.empty()
    eventually(lambda: disk.health().ready, 15)
    again = run.send(dispatch)
    if first[0] == 200:
        assert again == run.verified(dispatch, first)
    else:
        assert (first[0], again.reason in ("interrupted", "result_expired")) == (503, True)
    assert run.paths() == [output.path for output in again.outputs]


def test_a_cancel_still_stops_a_program_and_a_bar_is_kept_if_it_was_promised(
    disk, plain_run, paused_program, eventually
):
    run = plain_run(disk.stack, 2)
    running, answer, pid = paused_program(run, "pass")
    late = run.program("open('ran', 'w')")
    disk.fill()
    cancels = [run.post({n: each[n] for n in ("orgId", "runId", "opId")}, CANCEL_ROUTE) for each in (running, late)]
    assert (cancels[0][0], os.path.exists(f"/proc/{pid}")) == (200, False)
    disk.empty()
    eventually(lambda: disk.health().ready, 15)
    if answer.result()[0] == 200:
        assert run.post(running) == answer.result()
    if cancels[1][0] == 200:
        assert (json.loads(cancels[1][1])["barred"], run.send(late).status) == (True, "cancelled")
    else:
        assert cancels[1][0] in (429, 503)


class TestADiskThatFillsDuringAClosing:
    @pytest.fixture
    def settings(self):
        """Each launch waits for as long as there is a file beside this bwrap."""
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            script = f'#!/bin/sh\nwhile [ -e "$0.wait" ]; do sleep 0.05; done\nexec {shutil.which("bwrap")} "$@"\n'
            (bwrap := Path(folder, "bwrap")).write_text(script)
            for path in (bwrap, bwrap.parent):
                path.chmod(0o755)
            yield {"bwrapPath": str(bwrap), "poolSize": 0}

    def test_the_run_still_closes(self, disk, settings, eventually, processes_with):
        run, wait = disk.stack.connect().run("o"), Path(settings["bwrapPath"] + ".wait")
        run.write("f", "content")
        wait.touch()
        with ThreadPoolExecutor(1) as pool:
            closing = pool.submit(run.dispatch, "run_close", {})
            eventually(lambda: processes_with(settings["bwrapPath"]))
            disk.fill()
            wait.unlink()
            assert closing.result().status == "ok", closing.result().message
        assert not (disk.root / "stores/o" / run.run_id / "files").exists()
