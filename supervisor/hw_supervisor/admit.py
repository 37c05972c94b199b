"""Step 1: a dispatch and the manifest become a policy, or a denial. Pure."""

from dataclasses import dataclass

from hw_spec.browser import BrowserAction
from hw_spec.dispatch import HANDLER_ARGS, Args, Dispatch, ExecArgv, Network
from hw_spec.egress import EgressPolicy
from hw_spec.errors import InputError
from hw_spec.limits import LimitOverrides, Limits
from hw_spec.manifest import Manifest, OperationEntry, Runtime, WorkspacePolicy
from hw_spec.names import is_shell
from hw_spec.reasons import Reason
from hw_spec.text import quoted, suggest
from hw_supervisor.endings import Ending


@dataclass(frozen=True)
class Policy:
    args: Args
    #: None for a handler that executes nothing.
    runtime: str | None
    #: The absolute paths that may be launched.
    allowlist: tuple[str, ...]
    network: Network
    egress: EgressPolicy
    limits: Limits
    workspace: WorkspacePolicy
    reads_store: bool
    writes_store: bool


def admit(dispatch: Dispatch, manifest: Manifest) -> Policy:
    entry = _entry(dispatch.op, manifest)
    args = _args(dispatch, entry)
    name = dispatch.runtime or entry.runtime or manifest.default_runtime
    if name not in manifest.runtimes:
        advice = suggest(name, manifest.runtimes)
        raise Ending(Reason.UNKNOWN_RUNTIME, f"runtime: there is no {quoted(name)}; {advice}")
    runtime = manifest.runtimes[name] if argv_of(args) else None
    return Policy(
        args=args,
        runtime=name if runtime else None,
        allowlist=_allowlist(dispatch, args, runtime),
        network=_network(dispatch, manifest, entry),
        egress=(runtime and runtime.egress) or manifest.egress,
        limits=_limits(dispatch.limits or LimitOverrides(), manifest, runtime),
        workspace=manifest.workspace,
        reads_store=entry.workspace != "write",
        writes_store=entry.workspace != "read",
    )


def argv_of(args: Args) -> list[str]:
    """The program that the handler launches. Empty if it launches none."""
    if isinstance(args, BrowserAction):
        return ["python3", "-I", "-S", "-c", "import sys; sys.path.append('/runtime/bin'); import browser.__main__"]
    return args.argv if isinstance(args, ExecArgv) else []


def requested_network(dispatch: Dispatch, manifest: Manifest) -> Network:
    entry = manifest.operations.get(dispatch.op)
    return dispatch.network or (entry.networks[0] if entry else "off")


def _entry(op: str, manifest: Manifest) -> OperationEntry:
    entry = manifest.operations.get(op)
    if entry is None:
        advice = suggest(op, manifest.operations)
        raise Ending(Reason.UNKNOWN_OPERATION, f"op: the manifest has no entry for {quoted(op)}; {advice}")
    if entry.handler not in HANDLER_ARGS:
        raise Ending(
            Reason.HANDLER_MISSING,
            f"op: the manifest maps {quoted(op)} to the handler {quoted(entry.handler)}, which does not "
            f"exist. The operator must correct it; {suggest(entry.handler, HANDLER_ARGS)}",
        )
    return entry


def _args(dispatch: Dispatch, entry: OperationEntry) -> Args:
    try:
        return HANDLER_ARGS[entry.handler].from_wire(dispatch.args, "args")
    except InputError as error:
        raise Ending(Reason.INVALID_ARGS, str(error)) from None


def _network(dispatch: Dispatch, manifest: Manifest, entry: OperationEntry) -> Network:
    network = requested_network(dispatch, manifest)
    if network not in entry.networks:
        advice = suggest("", entry.networks)
        raise Ending(Reason.NETWORK_NOT_ALLOWED, f"network: {dispatch.op} may not use {network!r}; {advice}")
    return network


def _limits(asked: LimitOverrides, manifest: Manifest, runtime: Runtime | None) -> Limits:
    limits = (manifest.limits.overridden(runtime.limits) if runtime else manifest.limits).overridden(asked)
    if above := limits.above(manifest.ceilings):
        advice = "; ".join(f"limits.{name}: ask for at most {ceiling}" for name, ceiling in above.items())
        raise Ending(Reason.LIMIT_ABOVE_CEILING, f"{advice}. Only the operator can raise a ceiling.")
    # No part of the workspace can hold more than the whole.
    parts = ("workspace_output_max_bytes", "workspace_logs_max_bytes")
    return limits.model_copy(update={p: min(getattr(limits, p), limits.workspace_max_bytes) for p in parts})


def _places(programs: list[str], path: list[str]) -> set[str]:
    """Everywhere that these names may be found."""
    bare = {f"{folder}/{name}" for name in programs if "/" not in name for folder in path}
    return bare | {name for name in programs if "/" in name}


def _allowlist(dispatch: Dispatch, args: Args, runtime: Runtime | None) -> tuple[str, ...]:
    programs, path = (runtime.programs, runtime.path) if runtime else ([], [])
    allowed = _places(programs, path)
    if (narrowed := dispatch.executable_allowlist) is not None:
        for program in narrowed:
            if not _places([program], path) & allowed:
                raise Ending(
                    Reason.ALLOWLIST_WIDENED,
                    f"executableAllowlist: it can only narrow the manifest's list, which lacks "
                    f"{quoted(program)}; {suggest(program, programs)}",
                )
        programs = narrowed
        allowed &= _places(narrowed, path)
    if (argv := argv_of(args)) and not _places(argv[:1], path) & allowed:
        raise Ending(Reason.EXECUTABLE_NOT_ALLOWED, _not_allowed(argv[0], programs))
    return tuple(sorted(allowed))


def _not_allowed(program: str, programs: list[str]) -> str:
    if is_shell(program) or " " in program:
        advice = 'there is no raw shell, so send each word on its own, as in ["python3", "-c", "print(42)"]'
    else:
        advice = suggest("", programs)
    return f"args.argv: {quoted(program)} is not on the executable allowlist; {advice}"
