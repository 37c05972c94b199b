"""A session's browser: one page that stays. It answers each line on descriptor 3 with a line, as the notebook does.

It exits when Chromium or the page is gone, which is how the session learns that its state is lost.
"""

import json
import os
import signal
import sys
from pathlib import Path

from .actions import Action, described
from .devtools import Browser, BrowserGone, Message, StepError
from .steps import Page

_CHANNEL = 3
_USUAL_VIEWPORT = {"width": 1280, "height": 720}
_SETUP_SECONDS = 30


def _answer(action: Action, page: Page, request: Message, is_first: bool) -> bytes:
    outcomes: list[Message] = []
    try:
        page.allow(_SETUP_SECONDS)
        if request["viewport"]:
            page.resize(request["viewport"])
        if is_first:
            page.disable_cache()  # or a page that has just been edited could show as it was
            action.load_cookies()
        outcomes += map(json.loads, action.lines())
        action.finish()
    except (StepError, OSError, ValueError) as error:
        action.failure = error
        print(described(error), file=sys.stderr, flush=True)
    if isinstance(action.failure, BrowserGone):
        raise action.failure
    outcomes += [{"status": "skipped"}] * (len(request["steps"]) - len(outcomes))
    steps = zip(request["steps"], outcomes, strict=True)
    rows = [{"type": step["type"], "value": None, "error": None} | outcome for step, outcome in steps]
    payload = json.dumps({"steps": rows, **page.console.take()}, ensure_ascii=False).encode()
    return (b"1" if action.failure else b"0") + payload + b"\n"


def main() -> None:
    channel = os.dup(_CHANNEL)  # the copy is not inherited by Chromium
    os.close(_CHANNEL)
    browser, page, last = Browser(reaches_loopback=True), None, None
    signal.signal(signal.SIGINT, lambda *_: setattr(browser, "is_interrupted", True))
    with open(channel, "rb") as requests, open(channel, "wb", closefd=False) as answers:
        for line in requests:
            request, browser.is_interrupted = json.loads(line), False
            page = page or Page(browser, _USUAL_VIEWPORT, Path(request["input"]), Path(request["output"]))
            if last and last.failure:
                page.revive()
            action = Action(browser, page, request)
            answers.write(_answer(action, page, request, is_first=last is None))
            answers.flush()
            last = action
            browser.idle_until_readable(channel)


try:
    main()
except StepError as error:
    sys.exit(str(error))
