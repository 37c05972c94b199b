"""Holds a dispatch to the manifest. Each function returns what the manifest grants, or raises the denial."""

from collections.abc import Collection
from dataclasses import dataclass

from hw_spec import allowlist
from hw_spec.allowlist import Allowlist
from hw_spec.credentials import Credential
from hw_spec.dispatch import Dispatch, Network
from hw_spec.egress import EgressPolicy
from hw_spec.errors import InputError
from hw_spec.limits import FolderLimitOverrides, FolderLimits, LimitOverrides, Limits
from hw_spec.manifest import FolderPolicy, Manifest, OperationEntry, Runtime, SessionPolicy
from hw_spec.reasons import Reason
from hw_spec.text import quoted, suggest
from hw_supervisor.policy import credentials
from hw_supervisor.policy.caps import Caps
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.folder import FolderCaps, FolderUse


@dataclass(frozen=True)
class Terms:
    """What the manifest grants one dispatch."""

    #: Both None for an operation that launches no program.
    runtime_name: str | None
    runtime: Runtime | None
    #: The absolute paths that may be launched.
    allowlist: frozenset[str]
    network: Network
    egress: EgressPolicy
    credentials: dict[str, Credential]
    caps: Caps
    reads_store: bool
    writes_store: bool
    #: What the run's lasting folder may hold. None for a run without one, and if the manifest offers none.
    folder: FolderCaps | None
    #: For the programs that a session's calls name later.
    programs: Allowlist


def handler_of(op: str, manifest: Manifest, handlers: Collection[str]) -> str:
    entry = manifest.operations.get(op)
    if entry is None:
        advice = suggest(op, manifest.operations)
        raise Ending(Reason.UNKNOWN_OPERATION, f"op: the manifest has no entry for {quoted(op)}; {advice}")
    if entry.handler not in handlers:
        raise Ending(
            Reason.HANDLER_MISSING,
            f"op: the manifest maps {quoted(op)} to the handler {quoted(entry.handler)}, which does not "
            f"exist. The operator must correct it; {suggest(entry.handler, handlers)}",
        )
    return entry.handler


def terms(dispatch: Dispatch, manifest: Manifest, program: str | None, is_session: bool = False) -> Terms:
    """`program` is the argv[0] that the operation launches, if it launches one."""
    session = session_policy(dispatch, manifest) if is_session else None
    entry = manifest.operations[dispatch.op]
    name = dispatch.runtime or entry.runtime or manifest.default_runtime
    if name not in manifest.runtimes:
        advice = suggest(name, manifest.runtimes)
        raise Ending(Reason.UNKNOWN_RUNTIME, f"runtime: there is no {quoted(name)}; {advice}")
    runtime = manifest.runtimes[name] if program is not None or session else None
    try:
        allowed = allowlist.narrow(runtime, dispatch.executable_allowlist, dispatch.persistent)
    except InputError as error:
        raise Ending(Reason.ALLOWLIST_WIDENED, str(error)) from None
    folder = manifest.folder if dispatch.persistent else None
    network = _network(dispatch.op, requested_network(dispatch, manifest), entry)
    own_limits = runtime.limits if runtime else folder.limits if folder else LimitOverrides()
    limits = _limits(dispatch.limits or LimitOverrides(), manifest, own_limits, session)
    if program is not None:
        require_program(program, allowed)
    egress = (runtime and runtime.egress) or manifest.egress
    return Terms(
        runtime_name=name if runtime else None,
        runtime=runtime,
        allowlist=allowed.paths,
        network=network,
        egress=egress,
        credentials=credentials.granted(dispatch, manifest, network, egress),
        caps=Caps(limits, manifest.workspace),
        reads_store=entry.workspace != "write",
        writes_store=entry.workspace != "read",
        folder=_folder(dispatch.folder_limits, folder) if folder else None,
        programs=allowed,
    )


def session_policy(dispatch: Dispatch, manifest: Manifest) -> SessionPolicy:
    if dispatch.schema_version == 1:
        raise Ending(Reason.INVALID_ARGS, "op: a session needs schemaVersion 2.")
    if manifest.session is None:
        advice = "the operator can add a [session] table, as in `hw-supervisor manifest --mode development`"
        raise Ending(Reason.INVALID_ARGS, f"op: this worker's manifest offers no sessions; {advice}.")
    if (dispatch.args.get("idleMs") or 0) > manifest.session.max_idle_ms:
        raise above_ceiling("args.idleMs", manifest.session.max_idle_ms)
    return manifest.session


def above_ceiling(field: str, ceiling: int) -> Ending:
    advice = f"ask for at most {ceiling}. Only the operator can raise a ceiling."
    return Ending(Reason.LIMIT_ABOVE_CEILING, f"{field}: {advice}")


def require_program(program: str, allowed: Allowlist) -> None:
    try:
        allowed.require(program)
    except InputError as error:
        raise Ending(Reason.EXECUTABLE_NOT_ALLOWED, str(error)) from None


def require_folder(use: FolderUse, terms: Terms) -> None:
    if use is not FolderUse.NONE and terms.folder is None:
        advice = "the operator can add a [folder] table, as in `hw-supervisor manifest --mode development`"
        raise Ending(Reason.INVALID_ARGS, f"persistent: this worker's manifest offers no lasting folder; {advice}.")
    if use in (FolderUse.READS, FolderUse.ANYTHING) and not terms.reads_store:
        raise Ending(Reason.INVALID_ARGS, "op: the manifest does not let this operation read the run's files.")


def require_env(names: Collection[str], dispatch: Dispatch, terms: Terms) -> None:
    if names and dispatch.schema_version == 1:
        raise Ending(Reason.INVALID_ARGS, "args.env: no environment is passed through in schemaVersion 1.")
    offered = terms.runtime.dispatch_env if terms.runtime else []
    for name in names:
        if name not in offered:
            advice = suggest(name, offered) if offered else "it has none, and only the operator can add them"
            raise Ending(Reason.ENV_NOT_ALLOWED, f"args.env: the runtime's dispatchEnv lacks {quoted(name)}; {advice}")


def requested_network(dispatch: Dispatch, manifest: Manifest) -> Network:
    entry = manifest.operations.get(dispatch.op)
    return dispatch.network or (entry.networks[0] if entry else "off")


def _network(op: str, network: Network, entry: OperationEntry) -> Network:
    if network not in entry.networks:
        advice = suggest("", entry.networks)
        raise Ending(Reason.NETWORK_NOT_ALLOWED, f"network: {op} may not use {network!r}; {advice}")
    return network


def _limits(asked: LimitOverrides, manifest: Manifest, own: LimitOverrides, session: SessionPolicy | None) -> Limits:
    defaults, ceilings = manifest.limits.overridden(own), manifest.ceilings
    if session:  # its timeoutMs is its longest life
        life = LimitOverrides(timeout_ms=session.max_life_ms)
        defaults = manifest.limits.overridden(session.limits).overridden(own).overridden(life)
        ceilings = ceilings.overridden(life)
    limits = defaults.overridden(asked)
    if above := limits.above(ceilings):
        advice = "; ".join(f"limits.{name}: ask for at most {ceiling}" for name, ceiling in above.items())
        raise Ending(Reason.LIMIT_ABOVE_CEILING, f"{advice}. Only the operator can raise a ceiling.")
    # No part of the workspace can hold more than the whole.
    parts = ("workspace_output_max_bytes", "workspace_logs_max_bytes")
    return limits.model_copy(update={p: min(getattr(limits, p), limits.workspace_max_bytes) for p in parts})


def _folder(asked: FolderLimitOverrides | None, policy: FolderPolicy) -> FolderCaps:
    ceilings = FolderLimits(max_bytes=policy.max_bytes, max_entries=policy.max_entries)
    limits = ceilings.model_copy(update=asked.model_dump(by_alias=False, exclude_none=True) if asked else None)
    for name, ceiling in ceilings.to_wire().items():
        if limits.to_wire()[name] > ceiling:
            raise above_ceiling(f"folderLimits.{name}", ceiling)
    return FolderCaps(ceilings, limits)
