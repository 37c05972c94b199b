"""A progress bar on the terminal, for a transfer that turns out to be long."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from hw_client.exchanges import OnProgress

_SHOWN_AFTER_SECONDS = 0.5


@contextlib.contextmanager
def transfer(label: str) -> Iterator[OnProgress]:
    """Until the first bytes move, as while an archive is being packed, the bar only pulses."""
    columns = TextColumn(label), BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task, timer = bar.add_task(label, total=None), threading.Timer(_SHOWN_AFTER_SECONDS, bar.start)
    if sys.stderr.isatty():
        timer.start()
    try:
        yield lambda done, total: bar.update(task, completed=done, total=total)
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
        if bar.live.is_started:
            bar.stop()
