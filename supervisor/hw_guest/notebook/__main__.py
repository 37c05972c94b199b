import contextlib
import json
import os
import signal
import sys
from types import FrameType

from .bundles import Shown
from .cells import Notebook

_CHANNEL = 3
_LIBC = None
with contextlib.suppress(ImportError, OSError):  # not every Python has ctypes
    import ctypes

    _LIBC = ctypes.CDLL(None)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # the code may have closed or replaced it
            stream.flush()  # type: ignore[union-attr]
    if _LIBC:
        _LIBC.fflush(None)


def main() -> None:
    channel, own_pid = os.dup(_CHANNEL), os.getpid()  # the copy is not inherited by programs that the code starts
    os.close(_CHANNEL)
    notebook, dumps, loads = Notebook(), json.dumps, json.loads

    def interrupt(_: int, __: FrameType | None) -> None:
        if notebook.is_running:
            raise KeyboardInterrupt

    with open(channel, "rb") as requests, open(channel, "wb", closefd=False) as answers:
        for line in requests:
            signal.signal(signal.SIGINT, interrupt)  # again, in case the last cell has replaced it
            request = loads(line)
            error = notebook.run(request["code"], shown := Shown(request["resultsMaxBytes"]))
            _flush()
            if os.getpid() != own_pid:  # a child that the cell has forked
                os._exit(1 if error else 0)
            answer = {"results": shown.bundles, "resultsOmitted": shown.omitted, "error": error}
            answers.write((b"1" if error else b"0") + dumps(answer).encode() + b"\n")
            answers.flush()


main()
