"""Chromium, and the DevTools protocol over its pipe: JSON messages that each end with a NUL."""

import fcntl
import json
import os
import select
import time
from collections import deque
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]

_START_SECONDS = 30
_INTERRUPT_SECONDS = 0.1
_PROGRAM = "/usr/lib/chromium/chromium-headless-shell"
_LOG = "/tmp/chromium.log"
_TRUSTED_KEYS = "--ignore-certificate-errors-spki-list="
_FLAGS = (
    *("--headless", "--remote-debugging-pipe", "--user-data-dir=/tmp/profile", "--hide-scrollbars", "--mute-audio"),
    # Chromium's own sandbox needs namespaces, which ours forbids. Ours is the boundary.
    *("--no-sandbox", "--no-zygote", "--disable-gpu", "--in-process-gpu"),
    *("--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-quic"),
    # Every frame is then in its page's process, and can be reached through that page.
    "--disable-site-isolation-trials",
)


class StepError(Exception):
    pass


class ProtocolError(StepError):
    """Chromium refused a command, as it does while a page is being replaced."""


class TimedOut(StepError):
    pass


class BrowserGone(StepError):
    """Chromium has stopped, or its page has crashed."""


def _stopped() -> BrowserGone:
    with open(_LOG, errors="replace") as log:
        return BrowserGone(f"Chromium stopped: {log.read()[-1000:]}")


def _trusting_the_proxy(flags: list[str]) -> list[str]:
    """Chromium reads no file of roots, so it is told the key that the proxy shows. Only its last such flag counts."""
    hashes = [flag.removeprefix(_TRUSTED_KEYS) for flag in flags if flag.startswith(_TRUSTED_KEYS)]
    own = os.environ.get("HW_PROXY_KEY_HASH")
    return [*flags, _TRUSTED_KEYS + ",".join([*hashes, own])] if own else flags


class Browser:
    def __init__(self, reaches_loopback: bool = False) -> None:
        """Without `reaches_loopback`, even a request for this sandbox's own loopback goes to the proxy."""
        program, flags = os.environ.get("HW_BROWSER", _PROGRAM), os.environ.get("HW_BROWSER_FLAGS", "").split()
        commands, self._out = os.pipe()
        self._in, answers = os.pipe()
        theirs = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 5) for fd in (commands, answers)]
        actions: list[Any] = [(os.POSIX_SPAWN_OPEN, 2, _LOG, os.O_WRONLY | os.O_CREAT, 0o600)]
        actions += [(os.POSIX_SPAWN_DUP2, fd, to) for fd, to in zip((2, *theirs), (1, 3, 4), strict=True)]
        argv = [program, *_FLAGS, f"--proxy-server={os.environ.get('http_proxy', '')}"]
        bypassed = os.environ.get("no_proxy", "").replace(",::1", "") if reaches_loopback else "<-loopback>"
        argv += [f"--proxy-bypass-list={bypassed}", *_trusting_the_proxy(flags)]
        try:
            os.posix_spawn(program, argv, os.environ, file_actions=actions, setpgroup=0)  # an interrupt spares it
        except OSError as error:
            advice = "The operator must install chromium-headless-shell and a font."
            raise StepError(f"{program} could not be started: {error.strerror}. {advice}") from None
        for fd in (commands, answers, *theirs):
            os.close(fd)
        self._partial = bytearray()
        self._messages: deque[Message] = deque()
        self._last_id = 0
        self.deadline = time.monotonic() + _START_SECONDS
        self.on_event: Callable[[str, Message], None] = lambda method, params: None
        #: A signal handler may set it. Every wait then ends as if its time were up.
        self.is_interrupted = False

    def has_time(self) -> bool:
        return time.monotonic() < self.deadline and not self.is_interrupted

    def idle_until_readable(self, fd: int) -> None:
        """Goes on handling events meanwhile, so that a dialog or a full pipe does not stop the page."""
        while True:
            while self._messages:
                self._take()
            if fd in select.select([fd, self._in], [], [])[0]:
                return
            self._read()

    def send(self, method: str, session: str | None = None, /, **params: Any) -> int:
        self._last_id += 1
        message = {"id": self._last_id, "method": method, "params": params} | (
            {"sessionId": session} if session else {}
        )
        data = json.dumps(message).encode() + b"\0"
        try:
            while data:
                data = data[os.write(self._out, data) :]
        except BrokenPipeError:
            raise _stopped() from None
        return self._last_id

    def call(self, method: str, session: str | None = None, /, **params: Any) -> Message:
        number = self.send(method, session, **params)
        while (message := self._receive(self.deadline)) is not None:
            if message.get("id") == number:
                if "error" in message:
                    raise ProtocolError(message["error"]["message"])
                return dict(message["result"])
        raise TimedOut("the page did not answer")

    def wait(self, condition: Callable[[], object], what: str) -> None:
        while not condition():
            if self._receive(self.deadline) is None:
                raise TimedOut(f"waiting for {what}")

    def pause(self, seconds: float) -> None:
        until = min(time.monotonic() + seconds, self.deadline)
        while self._receive(until) is not None:
            pass

    def _receive(self, deadline: float) -> Message | None:
        """The next message, which has been given to `on_event` if it is an event. None at the deadline."""
        while (left := deadline - time.monotonic()) > 0 and not self.is_interrupted:
            if self._messages:
                return self._take()
            if select.select([self._in], [], [], min(left, _INTERRUPT_SECONDS))[0]:
                self._read()
        return None

    def _take(self) -> Message:
        message = self._messages.popleft()
        if "method" in message:
            self.on_event(message["method"], message.get("params", {}))
        return message

    def _read(self) -> None:
        if not (data := os.read(self._in, 1 << 20)):
            raise _stopped()
        self._partial += data
        if b"\0" in data:
            *whole, self._partial = self._partial.split(b"\0")
            self._messages.extend(json.loads(each.decode(errors="replace")) for each in whole)
