"""The `hw-supervisor` command."""

import contextlib
import json
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

import hw_spec
from hw_spec import command
from hw_spec.config import DEFAULT_CONFIG, Config, SupervisorConfig
from hw_spec.dispatch import REQUEST_MAX_BYTES, Dispatch
from hw_spec.errors import InputError, refuse
from hw_spec.logs import start_logging
from hw_spec.result import Mode
from hw_supervisor import manifests
from hw_supervisor.daemon import doctor as checks
from hw_supervisor.daemon import server, status
from hw_supervisor.daemon.supervisor import Supervisor
from hw_supervisor.host import signing
from hw_supervisor.operation.values import Request, SignedResult
from hw_supervisor.policy.endings import Refusal

app = App(name="hw-supervisor", version=hw_spec.__version__, default_parameter=Parameter(negative=()))
# By name, so that the daemon never loads that code.
app.command("hw_images.cli:app", name="runtime")


def _load(path: Path | None, mode: Mode | None = None) -> Config:
    """With no file at all, only development mode is on offer."""
    if path or DEFAULT_CONFIG.exists():
        config = Config.load(path or DEFAULT_CONFIG)
    else:
        config = Config(config_version=1, supervisor=SupervisorConfig(mode="development"))
    changes = {"mode": mode} if mode else {}
    if root := os.environ.get("HUMANWORK_SANDBOX_ROOT"):
        changes["root"] = os.path.abspath(root)  # type: ignore[assignment]
    return config.model_copy(update={"supervisor": config.supervisor.model_copy(update=changes)})


@app.command
def serve(*, config: Path = DEFAULT_CONFIG, stop_with_stdin: Annotated[bool, Parameter(show=False)] = False) -> int:
    """Run the daemon. SIGHUP reloads the manifest, and SIGTERM drains.

    Args:
        config: The configuration file. HUMANWORK_SANDBOX_ROOT overrides its sandbox root.
    """
    start_logging("hw-supervisor")
    server.serve(_load(config), stop_with_stdin)
    return 0


@app.command
def doctor(
    *,
    config: Path | None = None,
    mode: Mode | None = None,
    as_json: Annotated[bool, Parameter("--json")] = False,
) -> int:
    """Check this host for each mode, and say how to fix what is missing. Exit 1 if the mode is blocked.

    Args:
        config: The configuration file. By default /etc/humanwork-sandbox/config.toml, if there is one.
        mode: The mode that decides the exit status. By default the configured one, or development.
        as_json: Print JSON.
    """
    logging.disable()
    settings = _load(config, mode).supervisor
    findings = checks.examine(settings)
    summary = checks.as_json(findings, settings.mode)
    print(json.dumps(summary, indent=2) if as_json else checks.as_text(findings, settings.mode))
    return 0 if summary["ready"] else 1


@app.command
def manifest(*, mode: Mode = "production", python_image: str | None = None) -> int:
    """Print the shipped manifest, as the start of your own.

    Args:
        mode: The development manifest adds the toolbox runtime.
        python_image: The digest from `hw-supervisor runtime python`, for the runtimes that need only Python.
    """
    text = manifests.shipped(mode)
    sys.stdout.buffer.write(text if python_image is None else manifests.with_python_image(text, python_image))
    return 0


@app.command
def key(*, config: Path = DEFAULT_CONFIG) -> int:
    """Print the public key of this host's receipts, for the trustedKeys of an API's policy.

    Args:
        config: The configuration file.
    """
    print(signing.read_key(_load(config).supervisor).public)
    return 0


@app.command(name="status")
def show_status(*, config: Path = DEFAULT_CONFIG, as_json: Annotated[bool, Parameter("--json")] = False) -> int:
    """List the operations in flight, and what each holds.

    Args:
        config: The configuration file.
        as_json: Print JSON.
    """
    answer = status.ask(_load(config).socket)
    print(json.dumps(answer, indent=2) if as_json else status.as_text(answer))
    return 0


@app.default
def smoke(*, run_json: bool = False, config: Path | None = None) -> int:
    """Runs each operation in a fresh, supervised bubblewrap sandbox.

    Args:
        run_json: For smoke tests only. Run the dispatch on stdin and print its result. Production refuses it.
        config: The configuration for --run-json. Without it, development mode in a temporary root.
    """
    if not run_json:
        app.help_print()
        return 2
    settings = _load(config).supervisor if config else SupervisorConfig(mode="development")
    if settings.mode == "production":
        raise refuse("--run-json", "is for smoke tests; production takes operations only through the worker")
    data = sys.stdin.buffer.read(REQUEST_MAX_BYTES + 1)
    if len(data) > REQUEST_MAX_BYTES:
        raise refuse("", f"a dispatch may have at most {REQUEST_MAX_BYTES} bytes", "stdin")
    dispatch, dispatch_hash = Dispatch.with_hash(data, "stdin")

    with contextlib.ExitStack() as stack:
        changes: dict[str, object] = {"pool_size": 0}
        if not config:
            root = os.environ.get("HUMANWORK_SANDBOX_ROOT") or stack.enter_context(tempfile.TemporaryDirectory())
            changes["root"] = os.path.abspath(root)
        results: list[SignedResult] = []
        with Supervisor(settings.model_copy(update=changes)) as supervisor:
            try:
                supervisor.registry.submit(Request(dispatch, dispatch_hash), _Terminal(), results.append)
            except Refusal as refusal:
                raise refuse("", str(refusal), "stdin") from None
    result = json.loads(b"".join(results[0].pieces()))
    print(json.dumps(result))
    return 0 if result["status"] == "ok" else 1


class _Terminal:
    def is_gone(self) -> bool:
        return False


def main() -> None:
    command.run("hw-supervisor", lambda: app(exit_on_error=False), (InputError,))
