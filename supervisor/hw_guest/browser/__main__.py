import contextlib
import json
import os
import sys
from pathlib import Path

from .devtools import Browser, StepError
from .steps import Page

_COOKIES = ".browser/cookies.json"
_COOKIE_SECONDS = 10
#: Kept free for the line of a step that fails.
_ERROR_BYTES = 3100


def _line(value: object, room: int) -> bytes:
    """A value that cannot be delivered fails its step here, so that no later step runs unreported."""
    try:
        line = json.dumps({"status": "ok", "value": value}, ensure_ascii=False).encode()
    except UnicodeError:
        raise StepError("its value is not valid Unicode") from None
    if len(line) >= room:
        raise StepError("the steps' results would pass stdioMaxBytes; read less, or raise that limit")
    return line


def main() -> int:
    request = json.load(sys.stdin)
    files, output = Path(request["input"]), Path(request["output"])
    browser = Browser(os.environ["HW_BROWSER"], os.environ.get("HW_BROWSER_FLAGS", "").split())
    page = Page(browser, request["viewport"], output)
    if request["keepCookies"] and (files / _COOKIES).exists():
        browser.call("Storage.setCookies", cookies=json.loads((files / _COOKIES).read_bytes()))
    failed, room = False, request["room"] - _ERROR_BYTES
    for step in request["steps"]:
        try:
            line = _line(page.perform(step), room)
        except (StepError, OSError) as error:
            said = str(error).encode(errors="replace")[:500].decode(errors="ignore")
            line, failed = json.dumps({"status": "error", "error": said}).encode(), True
        room -= sys.stdout.buffer.write(line + b"\n")
        sys.stdout.buffer.flush()
        if failed:
            break
    with contextlib.suppress(StepError) if failed else contextlib.nullcontext():
        if request["keepCookies"]:
            page.allow(_COOKIE_SECONDS)
            (output / _COOKIES).parent.mkdir(exist_ok=True)
            (output / _COOKIES).write_text(json.dumps(browser.call("Storage.getCookies")["cookies"]))
        page.finish_downloads()
    return int(failed)


try:
    status = main()
except StepError as error:
    print(error, file=sys.stderr, flush=True)
    status = 2
os._exit(status)  # Chromium ends with the sandbox, which is far quicker than asking it to
