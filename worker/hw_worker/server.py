"""Starts the worker: takes its socket and its tokens, gives up root, and serves."""

import asyncio
import contextlib
import encodings.idna
import encodings.utf_8_sig  # noqa: F401
import logging
import os
import signal
import socket

from aiohttp import web

from hw_spec.config import Config, WorkerConfig
from hw_spec.dispatch import HANDLER_ARGS, Dispatch, OperationIds
from hw_spec.errors import refuse
from hw_spec.service import Health, Problem
from hw_worker.routes import application
from hw_worker.tokens import Tokens

log = logging.getLogger(__name__)


def _listen(config: WorkerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family, backlog=1024)
    except OSError as error:
        message = f"cannot listen on {config.host} port {config.port}: {error.strerror}; choose another"
        raise refuse("worker.port", message) from None


def _give_up_root(config: WorkerConfig) -> None:
    if 0 not in os.getresuid():
        return
    account = config.account()
    if account is None:
        raise refuse("worker.user", "the worker never serves as root; name a user, or start it as one")
    # The interpreter may lie where only root can read, so nothing may be left to import. That is
    # the reason for this, and for the codecs that are imported above.
    for model in (Dispatch, OperationIds, Health, Problem, *HANDLER_ARGS.values()):
        model.model_rebuild()
    uid, gid = account
    try:
        os.setgroups([])
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
    except OSError as error:
        raise refuse("worker.user", f"cannot become uid {uid}: {error.strerror}; start the worker as it") from None


async def serve(config: Config, listen_fd: int | None = None, stop_with_stdin: bool = False) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if stop_with_stdin:
        loop.add_reader(0, stop.set)
    tokens = Tokens(config.worker.token_file, os.environ)
    app = application(config.socket, tokens, config.worker.request_max_bytes)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, auto_decompress=False, shutdown_timeout=10)
    await runner.setup()
    with _listen(config.worker) if listen_fd is None else socket.socket(fileno=listen_fd) as listener:
        _give_up_root(config.worker)
        await web.SockSite(runner, listener, backlog=1024).start()
        log.info("serving on %s port %d", *listener.getsockname()[:2])
        _notify_systemd("READY=1")
        await stop.wait()
        loop.remove_reader(0)
        await runner.cleanup()


def _notify_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, contextlib.suppress(OSError):
            channel.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
