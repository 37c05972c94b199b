import contextlib
import json
import os
import sys
from pathlib import Path

from .devtools import Browser, StepError
from .steps import Page

_COOKIES = ".browser/cookies.json"
_INPUT, _OUTPUT = Path("/workspace/input"), Path("/workspace/output")


def main() -> int:
    request = json.load(sys.stdin)
    browser = Browser(os.environ["HW_BROWSER"], os.environ.get("HW_BROWSER_FLAGS", "").split())
    page = Page(browser, request["viewport"], _OUTPUT)
    if request["keepCookies"] and (_INPUT / _COOKIES).exists():
        browser.call("Storage.setCookies", cookies=json.loads((_INPUT / _COOKIES).read_bytes()))
    failed = False
    for step in request["steps"]:
        try:
            outcome = {"status": "ok", "value": page.perform(step)}
        except (StepError, OSError) as error:
            outcome, failed = {"status": "error", "error": str(error)[:2000]}, True
        print(json.dumps(outcome), flush=True)
        if failed:
            break
    with contextlib.suppress(StepError) if failed else contextlib.nullcontext():
        page.finish_downloads()
        if request["keepCookies"]:
            (_OUTPUT / _COOKIES).parent.mkdir(exist_ok=True)
            (_OUTPUT / _COOKIES).write_text(json.dumps(browser.call("Storage.getCookies")["cookies"]))
    return int(failed)


try:
    status = main()
except StepError as error:
    print(error, file=sys.stderr, flush=True)
    status = 2
os._exit(status)  # Chromium ends with the sandbox, which is far quicker than asking it to
