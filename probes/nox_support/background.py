"""Commands that one session starts and a later one waits for, so that neither core stays idle meanwhile."""

import atexit
import shutil
import subprocess
import sys
from collections.abc import Sequence

#: The command waits once it has printed this much, until someone reads it.
_PIPE_BYTES = 1 << 20


class Background:
    def __init__(self, argv: Sequence[str]) -> None:
        self._process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pipesize=_PIPE_BYTES,
            bufsize=0,
        )
        atexit.register(self.finish)

    def finish(self) -> int:
        """Shows what the command has printed and goes on printing, and returns its status."""
        assert self._process.stdout
        with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as terminal:
            shutil.copyfileobj(self._process.stdout, terminal)
        return self._process.wait()
