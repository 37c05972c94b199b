"""Starts the worker: takes its socket and its tokens, gives up root, and serves."""

import asyncio
import encodings.idna
import encodings.utf_8_sig  # noqa: F401
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import ssl
import time
from collections.abc import Callable

from aiohttp import web

from hw_spec.config import Config, WorkerConfig
from hw_spec.dispatch import HANDLER_ARGS, Dispatch, OperationIds
from hw_spec.errors import InputError, refuse
from hw_spec.service import Health, LiveOutput, Problem, ResultHead
from hw_spec.systemd import notify
from hw_worker import tls
from hw_worker.connections import Connections
from hw_worker.routes import Routes
from hw_worker.tokens import Tokens

log = logging.getLogger(__name__)

_CANCEL_SECONDS = 30
_LAST_ANSWERS_SECONDS = 5


def _listen(config: WorkerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family, backlog=1024)
    except OSError as error:
        message = f"cannot listen on {config.host} port {config.port}: {error.strerror}; choose another"
        raise refuse("worker.port", message) from None


def _drop_root(config: WorkerConfig) -> None:
    if 0 not in os.getresuid():
        return
    account = config.account()
    if account is None:
        raise refuse("worker.user", "the worker never serves as root; name a user, or start it as one")
    # The interpreter may lie where only root can read, so nothing may be left to import. That is
    # the reason for this, and for the codecs that are imported above.
    for model in (Dispatch, OperationIds, Health, LiveOutput, Problem, ResultHead, *HANDLER_ARGS.values()):
        model.model_rebuild()
    uid, gid = account
    try:
        os.setgroups([])
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
    except OSError as error:
        raise refuse("worker.user", f"cannot become uid {uid}: {error.strerror}; start the worker as it") from None


def _reload(config: WorkerConfig, routes: Routes, serving: ssl.SSLContext | None) -> None:
    """Loads the tokens and the certificate again. If either is bad, both stay as they were."""
    try:
        tokens, certificate = Tokens(config.token_file, os.environ), tls.load(config)
    except InputError as error:
        log.error("the reload is refused, and the old tokens and certificate stay: %s", error)
        return
    routes.tokens = tokens
    if serving and certificate:
        tls.replace(serving, certificate)
    log.info("reloaded the tokens%s", " and the certificate" if certificate else "")


async def _wait_until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)


async def serve(config: Config, listen_fd: int | None = None, stop_with_stdin: bool = False) -> None:
    """SIGHUP reloads the tokens and the certificate, SIGTERM drains, and SIGINT cancels at once."""
    loop, stop, skip_drain = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def stop_now() -> None:
        loop.remove_reader(0)
        skip_drain.set()
        stop.set()

    settings = config.worker
    routes, certificate = Routes(config, Tokens(settings.token_file, os.environ)), tls.load(settings)
    loop.add_signal_handler(signal.SIGHUP, _reload, settings, routes, certificate)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, stop_now)
    if stop_with_stdin:
        loop.add_reader(0, stop_now)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < hard:  # the shipped unit sets both, and forbids the call
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    http = web.Server(routes, handler_cancellation=True, access_log=None, auto_decompress=False)
    connections = Connections(settings, http)
    with _listen(settings) if listen_fd is None else socket.socket(fileno=listen_fd) as listener:
        _drop_root(settings)
        background = [asyncio.create_task(connections.drop_overdue())]
        if certificate:
            background.append(asyncio.create_task(connections.accept_tls(listener, certificate)))
        else:
            await loop.create_server(connections, sock=listener, backlog=1024)
        host, port = listener.getsockname()[:2]
        if not certificate and not ipaddress.ip_address(host).is_loopback:
            keys = "worker.tlsCertificate and worker.tlsKey"
            log.warning("%s is beyond loopback and there is no TLS: tokens travel in the clear. Set %s.", host, keys)
        gc.freeze()  # what exists now stays, and a collection that walked it would hold up a request
        log.info("serving on %s port %d", host, port)
        notify("READY=1")
        await stop.wait()
        notify("STOPPING=1")
        log.info("draining")
        await routes.begin_drain()
        await _wait_until(lambda: skip_drain.is_set() or not routes.in_flight, config.supervisor.drain_seconds)
        await routes.cancel_in_flight(_CANCEL_SECONDS)
        await _wait_until(lambda: not routes.in_flight, _LAST_ANSWERS_SECONDS)
        last = set(connections.open)
        connections.close()
        await _wait_until(lambda: last.isdisjoint(connections.open), _LAST_ANSWERS_SECONDS)
        routes.auth_failures.end_window()
        for task in background:
            task.cancel()
        await asyncio.wait(background)
