"""A development supervisor and worker, started as processes and stopped with their owner.

This module imports nothing heavy, so that the daemons can load while their owner does.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

from hw_client import stack_folder
from hw_spec.errors import refuse

if TYPE_CHECKING:
    from hw_client.client import Client

#: Under root the worker becomes this uid, which no account and no sandbox has.
_WORKER_UID = 1_899_999_999
_START_SECONDS = 120
_STOP_SECONDS = 30


class StackError(Exception):
    """A daemon did not start. The message has what it said."""


class DevelopmentStack:
    """Entering it starts the two daemons. Leaving it stops them, and removes its temporary `folder`."""

    def __init__(
        self,
        root: Path | None = None,
        port: int = 0,
        settings: Mapping[str, str | int] | None = None,
        show_logs: bool = False,
        worker: Mapping[str, str | int] | None = None,
    ) -> None:
        """`settings` are further keys of the configuration's [supervisor] table, and `worker` of its [worker] table."""
        self.token = secrets.token_urlsafe()
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._show_logs = show_logs
        try:
            self._listener = socket.create_server(("127.0.0.1", port), backlog=1024)
        except (OSError, OverflowError) as error:
            raise refuse("--port", f"cannot listen on {port} ({error}); choose another, or 0 for any") from None
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        stack_folder.sweep()
        self._folder = stack_folder.StackFolder()
        self.folder = self._folder.path
        self.root = Path(os.path.abspath(root or self.folder / "root"))
        self.socket = self.folder / "supervisor.sock"
        self.config = self.folder / "config.toml"
        self.log = self.folder / stack_folder.LOG
        self._settings = {"mode": "development", "root": str(self.root), **(settings or {})}
        self._worker = {"user": str(_WORKER_UID), **(worker or {})} if os.geteuid() == 0 else worker or {}

    def __enter__(self) -> Self:
        try:
            lines = ["configVersion = 1", _setting("socket", str(self.socket)), "[supervisor]"]
            lines += [_setting(key, value) for key, value in self._settings.items()]
            lines += ["[worker]", *(_setting(key, value) for key, value in self._worker.items())]
            self.config.write_text("\n".join(lines), errors="replace")
            with self._listener:
                self.start("worker", self._listener.fileno())
            self.start("supervisor")
        except BaseException:
            self.__exit__()
            raise
        return self

    def command(self, daemon: str) -> list[str]:
        # -P keeps the current folder, which may hold the code to be sandboxed, off the import path.
        return [sys.executable, "-P", "-m", f"hw_{daemon}", "serve", "--config", str(self.config)]

    def start(self, daemon: str, listen_fd: int | None = None) -> None:
        """Starts one daemon. It stops when its stdin closes, so it does not outlive an owner that is killed."""
        dropped = ("SANDBOX_WORKER_", "HUMANWORK_SANDBOX_ROOT", "NOTIFY_SOCKET")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        options = ["--stop-with-stdin"]
        if listen_fd is not None:
            options += ["--listen-fd", str(listen_fd)]
            environment["SANDBOX_WORKER_TOKEN"] = self.token
        with self._folder.open_log() as log:
            self.processes[daemon] = subprocess.Popen(
                [*self.command(daemon), *options],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=None if self._show_logs else log,
                env=environment,
                pass_fds=() if listen_fd is None else (listen_fd,),
                start_new_session=True,
            )

    def connect(self) -> "Client":
        """Waits until the supervisor answers through the worker. It may answer that it is not ready."""
        from hw_client.client import Client, WorkerError

        client = Client.for_development(self.url, self.token)
        deadline = time.monotonic() + _START_SECONDS
        cause = "the supervisor does not answer"
        try:
            # The port was open before the worker began, so a request waits for it and never fails early.
            while time.monotonic() < deadline and not self.has_stopped():
                if client.health().mode:
                    return client
                time.sleep(0.01)
        except WorkerError as error:
            cause = str(error)
            time.sleep(0.5)  # lets a worker that is exiting log why
        said = [_message(line) for line in self.log.read_text(errors="replace").splitlines() if '"info"' not in line]
        raise StackError("\n".join(["The development stack did not start:", *(said[-10:] or [cause])]))

    def reload(self) -> None:
        for process in self.processes.values():
            process.send_signal(signal.SIGHUP)

    def drain(self) -> None:
        """Returns once the running operations have ended, by themselves or at `drainSeconds`."""
        for daemon in ("worker", "supervisor"):  # the worker needs the supervisor to the last
            self.processes[daemon].terminate()
            self.processes[daemon].wait()

    def has_stopped(self) -> bool:
        return any(process.poll() is not None for process in self.processes.values())

    def __exit__(self, *_: object) -> None:
        self._listener.close()
        for process in self.processes.values():
            assert process.stdin
            process.stdin.close()
        for process in self.processes.values():
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._folder.remove()


def _setting(key: str, value: str | int) -> str:
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"


def _message(line: str) -> str:
    try:
        return str(json.loads(line)["message"])
    except (ValueError, KeyError, TypeError):
        return line
