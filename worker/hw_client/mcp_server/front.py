"""Lets the server finish its cleanup, whatever its client does to the process that it started.

Clients close stdin, and kill the process group a few seconds later. Saving a large folder takes longer. So the process
that they know only passes stdin on, and the server is its child, in a session of its own. However this front ends,
the server sees the end of its input, which is its one way to stop.
"""

import contextlib
import os
import select
import signal

_PIECE_BYTES = 1 << 16


def fork_server() -> int | None:
    """Returns None in the server. Returns the server's exit status in the front, once it has ended."""
    front = os.getpid()

    def end_the_front(*_: object) -> None:
        if os.getppid() == front:
            os.kill(front, signal.SIGTERM)

    server_end, front_end = os.pipe()
    if (server := os.fork()) == 0:
        os.setsid()
        os.dup2(server_end, 0)
        os.close(server_end)
        os.close(front_end)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, end_the_front)
        return None
    os.close(server_end)
    with contextlib.suppress(KeyboardInterrupt, OSError):
        _pass_stdin_on(front_end)
    os.close(front_end)
    status = os.waitstatus_to_exitcode(os.waitpid(server, 0)[1])
    return status if status >= 0 else 128 - status


def _pass_stdin_on(pipe: int) -> None:
    """Until stdin or the server ends."""
    events = select.poll()
    events.register(0, select.POLLIN)
    events.register(pipe, 0)  # it still reports that its reader is gone
    while pipe not in dict(events.poll()) and (data := os.read(0, _PIECE_BYTES)):
        while data:
            data = data[os.write(pipe, data) :]
