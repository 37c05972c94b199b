"""Serves a supervisor on a Unix socket that only the worker's user may use, and handles signals."""

import contextlib
import gc
import logging
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from pathlib import Path

from hw_spec import systemd
from hw_spec.config import Config
from hw_spec.errors import refuse
from hw_spec.service import Problem
from hw_supervisor import linux
from hw_supervisor.daemon.connection import Connection
from hw_supervisor.daemon.requests import Requests
from hw_supervisor.daemon.supervisor import Supervisor

log = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("iII")
#: Connections beyond those that run and queue: callers that join, follow, cancel or download.
_SPARE_CONNECTIONS = 1024
_LAST_ANSWERS_SECONDS = 5
_BUSY = Problem.of(429, "This worker has too many requests open. Nothing ran; send it again shortly.")


class Acceptor:
    """Gives each connection a thread."""

    def __init__(self, listener: socket.socket, requests: Requests, worker_uid: int, most: int) -> None:
        self._listener = listener
        self._requests = requests
        self._worker_uid = worker_uid
        self._room = threading.Semaphore(most)
        threading.Thread(target=self._accept, name="acceptor", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                self._admit_peer(self._listener.accept()[0])
            except (OSError, RuntimeError):  # out of descriptors or threads, or closed
                if self._listener.fileno() < 0:
                    return
                time.sleep(0.05)

    def _admit_peer(self, peer: socket.socket) -> None:
        with contextlib.ExitStack() as refused:
            refused.enter_context(peer)
            uid = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1]
            if uid not in (self._worker_uid, 0, os.geteuid()):
                log.warning("refused a connection from uid %d; the worker is uid %d", uid, self._worker_uid)
            elif not self._room.acquire(blocking=False):
                Connection(peer).send(_BUSY.status, _BUSY.to_json())
            else:
                refused.callback(self._room.release)
                threading.Thread(target=self._serve, args=(peer, uid), daemon=True).start()
                refused.pop_all()

    def _serve(self, peer: socket.socket, uid: int) -> None:
        try:
            with peer:
                self._requests.serve(Connection(peer), uid == self._worker_uid)
        finally:
            self._room.release()


class Signals:
    """Hands the main thread each signal in turn. The end of stdin, if it is watched, is a SIGINT."""

    def __init__(self, watch_stdin: bool) -> None:
        self._read, write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        self._watch = select.poll()
        for fd in (self._read, 0) if watch_stdin else (self._read,):
            self._watch.register(fd, select.POLLIN)

    def next(self, seconds: float | None = None) -> int | None:
        ready = dict(self._watch.poll(None if seconds is None else seconds * 1000))
        return signal.SIGINT if 0 in ready else os.read(self._read, 1)[0] if ready else None


def _worker_uid(config: Config) -> int:
    account = config.worker.account()
    if account is None and linux.is_privileged():
        raise refuse("worker.user", "is required for a privileged supervisor; name the user that runs the worker")
    uid = account[0] if account else os.geteuid()
    if 0 <= uid - config.supervisor.first_uid < config.supervisor.uid_count:
        raise refuse("worker.user", "is among the uids that sandboxes lease; move supervisor.firstUid")
    return uid


def _listen(path: Path, owner: int) -> socket.socket:
    """Nobody can connect before `listen`, by which time the mode and the owner are set."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(exist_ok=True)
        if path.is_socket():
            path.unlink()
        listener.bind(str(path))
        path.chmod(0o600)
        os.chown(path, owner, -1)
        listener.listen(4096)
    except OSError as error:
        listener.close()
        raise refuse("socket", f"cannot make {path}: {error.strerror}; choose a folder that is yours") from None
    return listener


def serve(config: Config, stop_with_stdin: bool = False) -> None:
    """SIGHUP reloads the manifest, SIGTERM drains, and SIGINT cancels at once. Every operation gets its result."""
    signals, settings = Signals(stop_with_stdin), config.supervisor
    path, worker_uid = Path(config.socket), _worker_uid(config)
    secrets = config.socket, config.worker.token_file, config.worker.tls_key, settings.signing_key
    linux.share_one_heap()
    sys.setswitchinterval(0.001)  # how long a thread that computes may keep another waiting
    with Supervisor(settings, tuple(filter(None, secrets))) as supervisor:
        requests = Requests(supervisor)
        gc.freeze()  # what exists now lives as long as the daemon, so the garbage collector need not walk it
        most = supervisor.parts.config.max_operations + settings.max_queued + _SPARE_CONNECTIONS
        Acceptor(_listen(path, worker_uid), requests, worker_uid, most)
        log.info("serving in %s mode on %s", settings.mode, path)
        systemd.notify("READY=1")
        while (number := signals.next()) == signal.SIGHUP:
            supervisor.reload_soon()
        systemd.notify("STOPPING=1")
        supervisor.begin_drain()
        log.info("draining")
        deadline = time.monotonic() + settings.drain_seconds
        while number != signal.SIGINT and time.monotonic() < deadline:
            if not supervisor.registry.in_flight() and not requests.answering:
                break
            number = signals.next(0.02)
        supervisor.registry.close()
        path.unlink(missing_ok=True)
        deadline = time.monotonic() + _LAST_ANSWERS_SECONDS
        while requests.answering and time.monotonic() < deadline:
            time.sleep(0.01)
