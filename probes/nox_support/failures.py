"""Says again what failed, in the last lines of a run. nox's own summary names only the sessions."""

import atexit
import logging
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

from hw_spec.text import inert

_TESTS_SHOWN = 20


class _Errors(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage()[:300])


def failed_tests(results: Path, since: float) -> list[str]:
    """From the JUnit files below `results` that were written after that time."""
    found = []
    for path in (path for path in sorted(results.glob("*/*.xml")) if path.stat().st_mtime >= since):
        for case in ElementTree.parse(path).iter("testcase"):
            for fault in (*case.findall("failure"), *case.findall("error")):
                message = fault.get("message", "").strip().partition("\n")[0]
                found.append(f"{case.get('classname')}::{case.get('name')}: {message}"[:300])
    return found


def list_at_exit(results: Path) -> None:
    errors, began = _Errors(), time.time()
    logging.getLogger("nox").addHandler(errors)

    def show() -> None:
        if errors.lines:
            tests = failed_tests(results, began)
            more = [f"and {len(tests) - _TESTS_SHOWN} more tests"] * (len(tests) > _TESTS_SHOWN)
            print(inert("\n  ".join(["What failed:", *errors.lines, *tests[:_TESTS_SHOWN], *more])), file=sys.stderr)

    atexit.register(show)
