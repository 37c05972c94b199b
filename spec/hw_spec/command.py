"""How our commands end when they fail, are interrupted or lose their reader. None prints a traceback for it.

A command imports this first, so it imports nothing slow itself.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator

#: What a shell reports for a program that the signal killed.
INTERRUPTED, READER_GONE = 128 + signal.SIGINT, 128 + signal.SIGPIPE


def exit_at_once_on_interrupt() -> None:
    """For the time before and after `run`, when there is nothing to clean up. Importing takes most of a second."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))


def run(name: str, body: Callable[[], object], expected: tuple[type[Exception], ...], failure: int = 2) -> None:
    """Runs `body`, and exits with what it returns. An `expected` error or an OSError is a message and `failure`."""
    from cyclopts import CycloptsError

    reported: tuple[type[Exception], ...] = (*expected, OSError)
    _open_missing_streams()
    try:
        with _interruptible():
            try:
                status = body()
            finally:
                sys.stdout.flush()
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:
        status = READER_GONE
    except SystemExit as ending:
        # rich, which prints the help and the usage errors, exits 1 on a closed pipe. That would read as an answer.
        status = READER_GONE if isinstance(ending.__context__, BrokenPipeError) else ending.code
    except CycloptsError:  # it has been printed
        status = failure
    except reported as error:
        _say(name, error)
        status = failure
    _drop_unwritable_output()
    raise SystemExit(status)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Ctrl-C raises KeyboardInterrupt, so that cleanups run. An import can turn that into any other error."""
    handler, hook, interrupted = signal.getsignal(signal.SIGINT), sys.unraisablehook, False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    if handler != signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)
    # Python prints, and does not raise, an interrupt that arrives in a finalizer.
    sys.unraisablehook = lambda lost: None if lost.exc_type is KeyboardInterrupt else hook(lost)
    try:
        yield
    except BaseException as error:
        if interrupted and not isinstance(error, SystemExit):
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, handler)
        sys.unraisablehook = hook


def _open_missing_streams() -> None:
    """Python has None for a stream that was closed at the start, as by `>&-`."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _say(name: str, error: BaseException) -> None:
    from hw_spec.text import inert

    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        path = error.filename2 or error.filename
        text = f"{path}: {error.strerror}" if path else error.strerror
    with contextlib.suppress(OSError):
        print(f"{name}: {inert(text)}", file=sys.stderr)


def _drop_unwritable_output() -> None:
    """Python flushes both streams again at exit. If that fails, it complains and changes the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
