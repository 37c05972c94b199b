"""One list of steps, with the cookies before it and after it. An operation performs one, and a session many."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from .devtools import Browser, Message, StepError
from .steps import Page

_COOKIES = ".browser/cookies.json"
_COOKIE_SECONDS = 10
#: Kept free for the line of a step that fails.
_ERROR_BYTES = 3100


class Action:
    def __init__(self, browser: Browser, page: Page, request: Message) -> None:
        self._browser, self._page, self._request = browser, page, request
        self.failure: Exception | None = None

    def load_cookies(self) -> None:
        if self._request["keepCookies"] and (kept := Path(self._request["input"], _COOKIES)).exists():
            self._browser.call("Storage.setCookies", cookies=json.loads(kept.read_bytes()))

    def lines(self) -> Iterator[bytes]:
        """The JSON of each step's outcome, up to the first that fails."""
        room = self._request["room"] - _ERROR_BYTES
        for step in self._request["steps"]:
            try:
                line = _line(self._page.perform(step), room)
            except (StepError, OSError) as error:
                self.failure = error
                yield json.dumps({"status": "error", "error": described(error)}).encode()
                return
            room -= len(line) + 1
            yield line

    def finish(self) -> None:
        """Raises StepError only if no step has failed."""
        with contextlib.suppress(StepError) if self.failure else contextlib.nullcontext():
            if self._request["keepCookies"]:
                self._page.allow(_COOKIE_SECONDS)
                (kept := Path(self._request["output"], _COOKIES)).parent.mkdir(exist_ok=True)
                kept.write_text(json.dumps(self._browser.call("Storage.getCookies")["cookies"]))
            self._page.finish_downloads()


def described(error: Exception) -> str:
    return str(error).encode(errors="replace")[:500].decode(errors="ignore")


def _line(value: object, room: int) -> bytes:
    """A value that cannot be delivered fails its step here, so that no later step runs unreported."""
    try:
        line = json.dumps({"status": "ok", "value": value}, ensure_ascii=False).encode()
    except UnicodeError:
        raise StepError("its value is not valid Unicode") from None
    if len(line) >= room:
        raise StepError("the steps' results would pass stdioMaxBytes; read less, or raise that limit")
    return line
