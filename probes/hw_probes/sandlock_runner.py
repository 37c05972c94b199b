"""Runs programs under sandlock, which is a library, from a process as small as its callers' would be.

    sandlock_runner.py run PROGRAMS OUTPUT ARG...   runs one program, and passes on its stdout and its exit status
    sandlock_runner.py time ARG...                  runs it once for each line of stdin, and prints the seconds

The paths that may be read are those of its quick start. It imports nothing of ours, so any user can run it.
"""

import sys
import time

from sandlock import Sandbox

_READABLE = ["/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev"]


def _run(programs: str, output: str, *argv: str) -> int:
    result = Sandbox(fs_readable=[*_READABLE, programs], fs_writable=["/tmp", output]).run(list(argv))
    sys.stdout.buffer.write(result.stdout)
    return int(not result.success)


def _time(*argv: str) -> int:
    for _ in sys.stdin:
        start = time.perf_counter()
        if not Sandbox(fs_readable=_READABLE, fs_writable=["/tmp"]).run(list(argv)).success:
            return 1
        print(time.perf_counter() - start, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit((_run if sys.argv[1] == "run" else _time)(*sys.argv[2:]))
