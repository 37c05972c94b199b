"""Fills the disk under a stack. That disk is a small tmpfs, in a mount namespace of this process's own."""

import contextlib
import ctypes
import errno
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from hw_probes.soak.checked_run import expect
from hw_probes.soak.scene import Scene
from hw_probes.soak.tally import Fault
from hw_spec.limits import KIB
from hw_spec.service import Health

_CLONE_NEWNS, _MS_REC, _MS_PRIVATE, _MNT_DETACH = 0x20000, 0x4000, 0x40000, 2
_LIBC = ctypes.CDLL(None, use_errno=True)
_ORG = "org-0"
#: How long /health may take to follow the disk, and a run to close. The supervisor looks every second.
_PATIENCE_SECONDS = 20
#: Less than the 4 MiB that a supervisor wants free, and more than the reserve that it frees while it closes a run.
_STILL_FULL_BYTES = 3584 * KIB


def enter_mount_namespace() -> None:
    """Moves this process, which must have one thread, into a namespace whose mounts the host does not see."""
    if _LIBC.unshare(_CLONE_NEWNS) or _LIBC.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None):
        raise OSError(ctypes.get_errno(), "this host gives the soak no mount namespace of its own; run it as root")


@contextlib.contextmanager
def small_disk(folder: Path, size_bytes: int) -> Iterator[Path]:
    """Call `enter_mount_namespace` first."""
    folder.mkdir()
    if _LIBC.mount(b"soak", bytes(folder), b"tmpfs", ctypes.c_ulong(0), b"size=%d,mode=755" % size_bytes):
        raise OSError(ctypes.get_errno(), "cannot mount a tmpfs", str(folder))
    try:
        yield folder
    finally:
        _LIBC.umount2(bytes(folder), _MNT_DETACH)


def _take_room(ballast: Path, leave_bytes: int) -> None:
    """Grows the ballast by what is free now. It never takes room that is made while it works."""
    with ballast.open("ab") as file:
        while (room := shutil.disk_usage(ballast.parent).free - leave_bytes) > 0:
            try:
                os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, room)
                return
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise


@contextlib.contextmanager
def _taking_all_room(ballast: Path) -> Iterator[None]:
    """Like a runaway log, this takes all the room that is made during the block."""
    done = threading.Event()

    def take() -> None:
        while not done.wait(0.001):
            _take_room(ballast, 0)

    with ThreadPoolExecutor(1) as pool:
        taking = pool.submit(take)
        try:
            yield
        finally:
            done.set()
    taking.result()


def fill(scene: Scene, disk: Path, keep_filling: bool) -> None:
    """Fills the disk under running programs. Health must say so, runs must close, and no outcome may change."""
    # Whatever is sent meanwhile has a thread of its own, because after a 503 the client tries until there is room.
    with contextlib.ExitStack() as closing, ThreadPoolExecutor(16) as pool, contextlib.ExitStack() as hold:
        runs = [closing.enter_context(scene.open_run(_ORG, version, "full disk")) for version in scene.versions]
        to_close = [scene.new_run(_ORG, version) for version in scene.versions]
        for run in (*runs, *to_close):
            expect(run.write("kept", os.urandom(64 * KIB)), "ok")
        held = hold.enter_context(scene.tally.witness.holding())
        running = {run: run.program(f"{held} seq 3000", limits={"timeoutMs": 120_000}) for run in runs}
        programs = [pool.submit(run.send, dispatch) for run, dispatch in running.items()]
        for run, dispatch in running.items():
            run.wait_for_start(dispatch)
        ballast = disk / "ballast"
        with _full(scene, ballast), _taking_all_room(ballast) if keep_filling else contextlib.nullcontext():
            hold.close()
            writes = [pool.submit(run.write, "kept", os.urandom(64 * KIB)) for run in runs]
            resends = [pool.submit(run.send, run.answered[0]) for run in runs]
            wait([*programs, *writes, *resends], 1)
            closes = []
            for run in to_close:
                _take_room(ballast, _STILL_FULL_BYTES)
                closes.append(pool.submit(run.close))
                if wait(closes, _PATIENCE_SECONDS).not_done:
                    scene.tally.findings.append("closing: a run got no answer while the disk was full")
        for close in closes:
            with scene.noting("closing", "full disk"):
                close.result()
        for answer in (*programs, *writes, *resends):
            expect(answer.result(), "ok", "host_disk_full", "interrupted")
        for run in (*runs, *to_close):
            run.send_all_again()
        for run in runs:
            expect(run.read("kept"), "ok")


@contextlib.contextmanager
def _full(scene: Scene, ballast: Path) -> Iterator[None]:
    """The block begins once /health has seen the full disk, and it ends once /health is ready again."""
    with scene.tally.during(Fault.FULL_DISK):
        try:
            _take_room(ballast, 0)
            if not _health_comes(scene, lambda health: not health.ready and "disk_full" in health.blockers, ballast):
                scene.tally.findings.append("health: on a full disk it stays ready, or lacks the blocker disk_full")
            yield
        finally:
            ballast.unlink(missing_ok=True)
            if not _health_comes(scene, lambda health: health.ready):
                scene.tally.findings.append("health: it stays not ready once there is room again")


def _health_comes(scene: Scene, is_wanted: Callable[[Health], bool], ballast: Path | None = None) -> bool:
    """With `ballast`, the disk is kept full although the other callers close their runs."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not is_wanted(scene.client.health()):
        if time.monotonic() > deadline:
            return False
        if ballast:
            _take_room(ballast, _STILL_FULL_BYTES)
        time.sleep(0.05)
    return True
