"""The `hw-sandbox` command. Each subcommand imports what it needs when it runs."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter, validators

import hw_spec
from hw_client import audit_commands, chain_commands, settings
from hw_client.errors import LedgerError, OperationFailed, WorkerError
from hw_client.stack import DevelopmentStack, StackError
from hw_spec import command, destinations
from hw_spec.errors import InputError, refuse

app = App(
    name="hw-sandbox",
    help="Runs programs in supervised sandboxes.",
    version=hw_spec.__version__,
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
)

_UNREADABLE, _FAILURE = 2, 125
_DRAIN_SECONDS = 10
_POLICY = 'policyVersion = 1\nmode = "development"\ntrustedKeys = ["{}"]\n#v2 allowSessions = true\n'


def _settings(manifest: Path | None, **numbers: int | None) -> dict[str, str | int]:
    keys = {"manifest": os.path.abspath(manifest) if manifest else None, **numbers}
    return {key: value for key, value in keys.items() if value is not None}


def _check_worker_options(url: str, manifest: Path | None, root: Path | None, policy: Path | None) -> None:
    if url and (manifest or root):
        option = "--manifest" if manifest else "--root"
        raise StackError(f"{option} is for a private stack; unset SANDBOX_WORKER_URL, or leave it out.")
    if policy and not url:
        raise StackError("No policy can trust a private stack's new key; set SANDBOX_WORKER_URL, or name no policy.")


@app.command(usage="Usage: hw-sandbox run [OPTIONS] -- PROGRAM [ARGUMENT]...")
def run(
    *argv: str,
    runtime: str | None = None,
    network: Literal["off", "proxy-only"] | None = None,
    credentials: Annotated[list[str] | None, Parameter("--credential", consume_multiple=False)] = None,
    org: str = "local",
    inputs: Annotated[list[Path] | None, Parameter("--input", consume_multiple=False)] = None,
    output_dir: Path | None = None,
    folder: Path | None = None,
    timeout_ms: int | None = None,
    manifest: Path | None = None,
    root: Path | None = None,
    policy: Path | None = None,
    ledger: str | None = None,
    save_dispatch: Path | None = None,
    as_json: Annotated[bool, Parameter("--json")] = False,
) -> int:
    """Run one program in a sandbox, and exit as it did: or 124 timeout, 125 sandbox failure, 126 denied.

    Uses the worker at SANDBOX_WORKER_URL with SANDBOX_WORKER_TOKEN, or else a private development stack.

    Args:
        argv: The program and its arguments, after --.
        runtime: A runtime from the manifest.
        network: With proxy-only, the program can reach the hosts in the manifest's [egress].
        credentials: One of the manifest's, which the proxy adds. Needs --network proxy-only. Repeat it for more.
        org: The org to run as, which decides the credentials that it may ask for.
        inputs: A file or a folder to show, read-only, in /workspace/input. Repeat it for more.
        output_dir: Where to save what the program leaves in /workspace/output, its starting folder.
        folder: Run the program in a copy of this folder, and bring its changes back.
        timeout_ms: How long the program may run.
        manifest: The manifest for the private stack.
        root: The sandbox root of the private stack, which holds its images. By default a temporary one.
        policy: The mode, keys and pins to demand. By default SANDBOX_POLICY, or else whatever the worker names.
        ledger: Record the operations in this SQLite file or PostgreSQL URL. By default SANDBOX_LEDGER, or else nowhere.
        save_dispatch: Write the dispatch to this file, for `hw-sandbox verify`.
        as_json: Print the whole result, with its evidence, instead of the program's output.
    """
    if not argv:
        raise StackError("Name a program, as in: hw-sandbox run -- python3 -c 'print(6 * 7)'")
    url = os.environ.get("SANDBOX_WORKER_URL", "")
    policy = policy or settings.policy_file(os.environ)
    if folder and (inputs or output_dir):
        raise StackError("With --folder, the program has only that folder; leave out --input and --output-dir.")
    _check_worker_options(url, manifest, root, policy)
    if output_dir:
        destinations.check_folder("--output-dir", output_dir)
    # --output-dir is made first, so the dispatch may be saved in it.
    if save_dispatch and not (output_dir and save_dispatch.parent in (output_dir, *output_dir.parents)):
        destinations.check_file("--save-dispatch", save_dispatch)
    # A pool would only make the one operation wait for its siblings.
    with contextlib.nullcontext() if url else DevelopmentStack(root, settings=_settings(manifest, poolSize=0)) as stack:
        from hw_client import job_files, terminal
        from hw_spec.verifier import EvidenceRejected

        if stack:
            terminal.say("SANDBOX_WORKER_URL is not set, so this uses a private stack in development mode, and its key")
            stack.connect().close()
        fields: dict[str, object] = {"runtime": runtime, "network": network, "limits": {"timeoutMs": timeout_ms}}
        fields |= {"credentials": credentials} if credentials else {}
        plain = job_files.InputsAndOutputs(inputs or [], output_dir, terminal.say, is_quiet=as_json)
        files = job_files.LocalFolder(folder, terminal.say) if folder else plain
        job = terminal.Job(argv, fields, files, save_dispatch, as_json, org)
        try:
            with terminal.connect(stack, policy, ledger or os.environ.get("SANDBOX_LEDGER") or None) as client:
                return job.perform(client)
        except EvidenceRejected as error:
            raise StackError(f"{error}. Treat the operation as unsandboxed, and any output above as forged.") from None


@app.command
def up(
    *,
    root: Path | None = None,
    port: int = 8787,
    manifest: Path | None = None,
    pool_size: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=64))] = None,
) -> int:
    """Run a development supervisor and worker, and print how to reach them.

    SIGTERM or Ctrl-C gives running operations 10 seconds to finish. SIGHUP reads the manifest again.

    Args:
        root: The sandbox root, with runs' files and the key. By default HUMANWORK_SANDBOX_ROOT, or a temporary one.
        port: The worker's port on 127.0.0.1. 0 picks a free one.
        manifest: A manifest to use instead of the shipped one.
        pool_size: How many sandboxes wait, started ahead of time. 0 starts each on demand.
    """
    if not root and (named := os.environ.get("HUMANWORK_SANDBOX_ROOT")):
        root = Path(named)
    if root:
        destinations.check_folder("--root", root)
    keys = _settings(manifest, poolSize=pool_size, drainSeconds=_DRAIN_SECONDS)
    with contextlib.suppress(KeyboardInterrupt), DevelopmentStack(root, port, keys, show_logs=True) as stack:
        client = stack.connect()
        if not client.health().ready:
            raise StackError("This host cannot run sandboxes yet; the lines above say why.")
        policy = stack.folder / "policy.toml"
        policy.write_text(_POLICY.format(*client.policy.trusted_keys))
        client.close()
        signal.signal(signal.SIGHUP, lambda *_: stack.reload())
        try:
            print(
                f"SANDBOX_WORKER_URL={stack.url}\nSANDBOX_WORKER_TOKEN={stack.token}\nSANDBOX_POLICY={policy}",
                flush=True,
            )
            while not stack.has_stopped():
                time.sleep(0.2)
        except KeyboardInterrupt:
            stack.drain()
        else:
            raise StackError("A daemon stopped; the lines above say why.")
    return 0


@app.command
def mcp(
    *,
    folder: Path | None = None,
    output_dir: Path | None = None,
    runtime: str | None = None,
    network: Literal["off", "proxy-only"] = "off",
    credentials: Annotated[list[str] | None, Parameter("--credential", consume_multiple=False)] = None,
    org: str = "local",
    manifest: Path | None = None,
    root: Path | None = None,
    policy: Path | None = None,
    ledger: str | None = None,
) -> int:
    """Give an agent a sandbox: serve the Model Context Protocol on stdin and stdout.

    Uses the worker at SANDBOX_WORKER_URL with SANDBOX_WORKER_TOKEN and a policy, or else a private development stack.

    Args:
        folder: Start with a copy of this folder. It is only read.
        output_dir: Save the agent's changes here. Name the same as --folder to change that in place.
        runtime: A runtime from the manifest.
        network: With proxy-only, programs can reach the hosts in the manifest's [egress].
        credentials: One of the manifest's, which the proxy adds. Needs --network proxy-only. Repeat it for more.
        org: The org to run as, which decides the credentials that it may ask for.
        manifest: The manifest for the private stack.
        root: The sandbox root of the private stack, which holds its images. By default a temporary one.
        policy: The mode, keys and pins to demand of the worker. By default SANDBOX_POLICY.
        ledger: An SQLite file or a PostgreSQL URL. By default SANDBOX_LEDGER, or else for a worker the client's own.
    """
    from hw_client.mcp_server import extra, front

    extra.require()
    url = os.environ.get("SANDBOX_WORKER_URL", "")
    policy = policy or settings.policy_file(os.environ)
    _check_worker_options(url, manifest, root, policy)
    if url and not policy:
        fix = "set SANDBOX_POLICY or --policy. `hw-sandbox up` prints one for development"
        raise StackError(f"Without a policy, no result of the worker at SANDBOX_WORKER_URL can be verified; {fix}.")
    if folder and not folder.is_dir():
        raise refuse("--folder", f"{os.path.abspath(folder)} is not a folder; name one that exists")
    if output_dir:
        destinations.check_folder("--output-dir", output_dir)
    if (status := front.fork_server()) is not None:
        return status
    with contextlib.nullcontext() if url else DevelopmentStack(root, settings=_settings(manifest, poolSize=0)) as stack:
        from hw_client import terminal
        from hw_client.mcp_server import server
        from hw_client.mcp_server.local_folders import LocalFolders
        from hw_client.mcp_server.workspace import Workspace, connect

        if stack:
            terminal.say("SANDBOX_WORKER_URL is not set, so this uses a private stack in development mode, and its key")
        fields = {"runtime": runtime, "network": network, "credentials": credentials}
        client = connect(stack, policy, ledger or os.environ.get("SANDBOX_LEDGER"))
        return server.serve(Workspace(client, org, fields, LocalFolders(folder, output_dir)))


app.command(audit_commands.verify)
app.command(audit_commands.ledger_app)
audit_commands.ledger_app.command(chain_commands.verify)
audit_commands.ledger_app.command(chain_commands.checkpoint)
audit_commands.ledger_app.command(chain_commands.prune)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    failure = _FAILURE
    if sys.argv[1:2] in (["verify"], ["ledger"]):
        failure = _UNREADABLE
    expected = (InputError, StackError, WorkerError, OperationFailed, LedgerError)
    command.run("hw-sandbox", lambda: app(exit_on_error=False), expected, failure)
