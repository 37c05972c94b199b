"""The `hw-worker` command."""

import asyncio
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

import hw_spec
from hw_spec import command
from hw_spec.config import DEFAULT_CONFIG, Config
from hw_spec.errors import InputError
from hw_spec.logs import start_logging
from hw_worker import server

app = App(
    name="hw-worker",
    help="The HTTP service in front of the sandbox supervisor.",
    version=hw_spec.__version__,
    default_parameter=Parameter(negative=()),
)


@app.command
def serve(
    *,
    config: Path = DEFAULT_CONFIG,
    listen_fd: Annotated[int | None, Parameter(show=False)] = None,
    stop_with_stdin: Annotated[bool, Parameter(show=False)] = False,
) -> int:
    """Serve. SIGHUP reloads the tokens and the certificate, and SIGTERM drains.

    Tokens come from worker.tokenFile, or else from SANDBOX_WORKER_TOKEN.

    Args:
        config: The configuration file.
    """
    start_logging("hw-worker")
    asyncio.run(server.serve(Config.load(config), listen_fd, stop_with_stdin))
    return 0


def main() -> None:
    command.run("hw-worker", lambda: app(exit_on_error=False), (InputError,))
