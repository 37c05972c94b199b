"""Serves a supervisor on a Unix socket that only the worker's user may use."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import struct
from pathlib import Path

from hw_spec.config import REQUEST_CEILING_BYTES, Config
from hw_spec.dispatch import Dispatch, OperationIds
from hw_spec.errors import InputError, refuse
from hw_spec.service import FRAME, CancelAnswer, Problem, Verb
from hw_spec.wire import WireModel
from hw_supervisor import linux
from hw_supervisor.registry import Refusal
from hw_supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("iII")
_REQUEST_SECONDS = 30
_PARSE_INLINE_BYTES = 8192


class Daemon:
    def __init__(self, supervisor: Supervisor, worker_uid: int) -> None:
        self._supervisor = supervisor
        self._worker_uid = worker_uid
        self.connections: set[asyncio.Task[object]] = set()

    async def connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        self.connections.add(task)
        try:
            with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError, TimeoutError):
                await self._converse(reader, writer)
        finally:
            writer.close()
            self.connections.discard(task)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if (uid := _CREDENTIALS.unpack(peer)[1]) != self._worker_uid:
            log.warning("refused a connection from uid %d; the worker is uid %d", uid, self._worker_uid)
            return
        async with asyncio.timeout(_REQUEST_SECONDS):
            verb, length = FRAME.unpack(await reader.readexactly(FRAME.size))
            if length > REQUEST_CEILING_BYTES:
                return
            body = await reader.readexactly(length)
        answering = asyncio.create_task(self._answer(verb, body))
        hang_up = asyncio.create_task(_closed(reader))
        await asyncio.wait((answering, hang_up), return_when=asyncio.FIRST_COMPLETED)
        hang_up.cancel()
        if not answering.cancel():
            status, answer = answering.result()
            data = answer.to_json()
            writer.write(FRAME.pack(status, len(data)) + data)
            writer.close()
            await writer.wait_closed()

    async def _answer(self, verb: int, body: bytes) -> tuple[int, WireModel]:
        """The worker has checked the body already, but the supervisor does not trust the worker."""
        registry = self._supervisor.registry
        try:
            match verb:
                case Verb.DISPATCH:
                    return 200, await registry.submit(*await _parse(body))
                case Verb.CANCEL:
                    return 200, CancelAnswer(cancelled=await registry.cancel(OperationIds.from_json(body).key))
                case Verb.HEALTH:
                    health = self._supervisor.health()
                    return 200 if health.ready else 503, health
            raise Refusal(400, "The supervisor does not know this request. Run one release of both daemons.")
        except InputError as error:
            return 400, Problem.of_input(error)
        except Refusal as refusal:
            return refusal.status, Problem.of(refusal.status, str(refusal))


async def _parse(body: bytes) -> tuple[Dispatch, str]:
    """Hashing a large dispatch takes long enough to hold up other operations."""
    if len(body) > _PARSE_INLINE_BYTES:
        return await asyncio.to_thread(Dispatch.with_hash, body)
    return Dispatch.with_hash(body)


async def _closed(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(ConnectionError):
        await reader.read(1)


def _worker_uid(config: Config) -> int:
    account = config.worker.account()
    if account is None and linux.is_privileged():
        raise refuse("worker.user", "is required for a privileged supervisor; name the user that runs the worker")
    uid = account[0] if account else os.geteuid()
    if 0 <= uid - config.supervisor.first_uid < config.supervisor.uid_count:
        raise refuse("worker.user", "is among the uids that sandboxes lease; move supervisor.firstUid")
    return uid


def _bind(path: Path, owner: int) -> socket.socket:
    """Nobody can connect before `listen`, by which time the mode and the owner are set."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(exist_ok=True)
        if path.is_socket():
            path.unlink()
        listener.bind(str(path))
        path.chmod(0o600)
        os.chown(path, owner, -1)
    except OSError as error:
        listener.close()
        raise refuse("socket", f"cannot make {path}: {error.strerror}; choose a folder that is yours") from None
    return listener


def _notify_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, contextlib.suppress(OSError):
            channel.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)


async def serve(config: Config, stop_with_stdin: bool = False) -> None:
    """Until SIGTERM or SIGINT. Operations that are running then are cancelled, with evidence."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if stop_with_stdin:
        loop.add_reader(0, stop.set)
    path, worker_uid = Path(config.socket), _worker_uid(config)
    secrets = tuple(filter(None, (config.socket, config.worker.token_file)))
    async with Supervisor(config.supervisor, secrets) as supervisor:
        daemon = Daemon(supervisor, worker_uid)
        server = await asyncio.start_unix_server(daemon.connected, sock=_bind(path, worker_uid), backlog=4096)
        log.info("serving in %s mode on %s", config.supervisor.mode, path)
        _notify_systemd("READY=1")
        await stop.wait()
        loop.remove_reader(0)
        _notify_systemd("STOPPING=1")
        server.close()
        path.unlink(missing_ok=True)
    if daemon.connections:
        await asyncio.wait(daemon.connections, timeout=5)
