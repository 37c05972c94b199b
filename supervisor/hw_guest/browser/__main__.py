import json
import os
import sys
from pathlib import Path

from .actions import Action
from .devtools import Browser, StepError
from .steps import Page


def main() -> int:
    request = json.load(sys.stdin)
    browser = Browser()
    action = Action(
        browser, Page(browser, request["viewport"], Path(request["input"]), Path(request["output"])), request
    )
    action.load_cookies()
    for line in action.lines():
        sys.stdout.buffer.write(line + b"\n")
        sys.stdout.buffer.flush()
    action.finish()
    return int(action.failure is not None)


try:
    status = main()
except StepError as error:
    print(error, file=sys.stderr, flush=True)
    status = 2
os._exit(status)  # Chromium ends with the sandbox, which is far quicker than asking it to
