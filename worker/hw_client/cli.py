"""The `hw-sandbox` command. It starts a private stack first, and loads the rest while that starts."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, CycloptsError, Parameter

import hw_spec
from hw_client.stack import DevelopmentStack, StackError
from hw_spec.errors import InputError
from hw_spec.text import inert

app = App(
    name="hw-sandbox",
    help="Runs programs in supervised sandboxes.",
    version=hw_spec.__version__,
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
)

_FAILURE, _DENIED = 125, 126


def _settings(**paths: Path | None) -> dict[str, str]:
    return {key: os.path.abspath(path) for key, path in paths.items() if path}


@app.command(usage="Usage: hw-sandbox run [OPTIONS] -- PROGRAM [ARGUMENT]...")
def run(
    *argv: str,
    runtime: str | None = None,
    network: Literal["off", "proxy-only"] | None = None,
    inputs: Annotated[list[Path] | None, Parameter("--input", consume_multiple=False)] = None,
    output_dir: Path | None = None,
    timeout_ms: int | None = None,
    manifest: Path | None = None,
    as_json: Annotated[bool, Parameter("--json")] = False,
) -> int:
    """Run one program in a sandbox, and exit as it did: or 124 timeout, 125 sandbox failure, 126 denied.

    Uses the worker at SANDBOX_WORKER_URL with SANDBOX_WORKER_TOKEN, or else a private development stack.

    Parameters
    ----------
    argv: The program and its arguments, after --.
    runtime: A runtime from the manifest.
    network: With proxy-only, the program can reach the hosts in the manifest's [egress].
    inputs: A file to show, read-only, in /workspace/input. Repeat it for more.
    output_dir: Where to save what the program leaves in /workspace/output, its starting folder.
    timeout_ms: How long the program may run.
    manifest: The manifest for the private stack.
    as_json: Print the whole result, with its evidence, instead of the program's output.
    """
    if not argv:
        raise StackError("Name a program, as in: hw-sandbox run -- python3 -c 'print(6 * 7)'")
    remote = bool(os.environ.get("SANDBOX_WORKER_URL"))
    if remote and manifest:
        raise StackError("--manifest is for a private stack; unset SANDBOX_WORKER_URL, or leave it out.")
    with contextlib.nullcontext() if remote else DevelopmentStack(settings=_settings(manifest=manifest)) as stack:
        from hw_client import terminal
        from hw_client.client import Client, WorkerError
        from hw_client.run import OperationFailed, Run

        if stack:
            terminal.say("SANDBOX_WORKER_URL is not set, so this uses a private stack in development mode")
        files, stdin = terminal.read_inputs(inputs or []), terminal.read_stdin()
        if output_dir:
            output_dir.mkdir(parents=True, exist_ok=True)
        client = stack.connect() if stack else Client.from_environment(os.environ)
        assert client
        work = Run(client, "local")
        try:
            for name, content in files.items():
                work.write(name, content)
            try:
                fields = {"runtime": runtime, "network": network, "limits": {"timeoutMs": timeout_ms}}
                result = terminal.execute(work, argv, stdin, fields)
            except InputError as error:
                terminal.say(str(error))
                return _DENIED
            terminal.show(result, as_json)
            if output_dir:
                for output in result.outputs:
                    terminal.download(work, output, output_dir)
            elif result.outputs and not as_json:
                terminal.say(f"the program left {len(result.outputs)} file(s); --output-dir saves them")
        except (WorkerError, OperationFailed) as error:
            raise StackError(str(error)) from None
        return terminal.exit_status(result)


@app.command
def up(*, root: Path | None = None, port: int = 8787, manifest: Path | None = None) -> int:
    """Run a development supervisor and worker until SIGTERM, and print how to reach them.

    Parameters
    ----------
    root: The sandbox root, which keeps runs' files. By default HUMANWORK_SANDBOX_ROOT, or a temporary one.
    port: The worker's port on 127.0.0.1. 0 picks a free one.
    manifest: A manifest to use instead of the shipped one.
    """
    if not root and (named := os.environ.get("HUMANWORK_SANDBOX_ROOT")):
        root = Path(named)
    with (
        contextlib.suppress(KeyboardInterrupt),
        DevelopmentStack(root, port, _settings(manifest=manifest), show_logs=True) as stack,
    ):
        if not stack.connect().health().ready:
            raise StackError("This host cannot run sandboxes yet; the lines above say why.")
        print(f"SANDBOX_WORKER_URL={stack.url}\nSANDBOX_WORKER_TOKEN={stack.token}", flush=True)
        while not stack.has_stopped():
            time.sleep(0.2)
        raise StackError("A daemon stopped; the lines above say why.")
    return 0


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(app(exit_on_error=False))
    except CycloptsError:
        sys.exit(_FAILURE)
    except KeyboardInterrupt:
        sys.exit(130)
    except (InputError, StackError, OSError) as error:
        print(f"hw-sandbox: {inert(str(error))}", file=sys.stderr)
        sys.exit(_FAILURE)
