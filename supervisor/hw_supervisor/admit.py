"""Step 1: a dispatch and the manifest become a policy, or a denial. Pure."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from hw_spec.browser import BrowserAction
from hw_spec.dispatch import HANDLER_ARGS, Args, ArtifactUpload, Dispatch, ExecArgv, Network
from hw_spec.egress import EgressPolicy
from hw_spec.errors import InputError
from hw_spec.limits import LimitOverrides, Limits
from hw_spec.manifest import Manifest, OperationEntry, Runtime
from hw_spec.names import is_shell
from hw_spec.reasons import Reason
from hw_spec.text import quoted, suggest
from hw_supervisor.endings import Ending
from hw_supervisor.workspace import Caps


@dataclass(frozen=True, eq=False)
class Terms:
    """The part of a policy that the arguments do not decide. Most dispatches share one, so it is worked out once."""

    #: Both None for a handler that executes nothing.
    runtime_name: str | None
    runtime: Runtime | None
    #: What argv[0] may be, as the manifest or the dispatch spells it, and as absolute paths.
    programs: list[str]
    allowlist: frozenset[str]
    network: Network
    egress: EgressPolicy
    caps: Caps
    reads_store: bool
    writes_store: bool


class Policy(NamedTuple):
    args: Args
    terms: Terms


class Admitter:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._terms = lru_cache(maxsize=128)(partial(_terms, manifest))

    def admit(self, dispatch: Dispatch) -> Policy:
        args = _args(dispatch, _entry(dispatch.op, self._manifest))
        argv, narrowed = argv_of(args), dispatch.executable_allowlist
        allowed = None if narrowed is None else tuple(narrowed)
        terms = self._terms(dispatch.op, bool(argv), dispatch.runtime, dispatch.network, dispatch.limits, allowed)
        if terms.runtime and terms.allowlist.isdisjoint(terms.runtime.places(argv[:1])):
            raise Ending(Reason.EXECUTABLE_NOT_ALLOWED, _not_allowed(argv[0], terms.programs))
        most = terms.caps.limits.workspace_output_max_bytes
        if isinstance(args, ArtifactUpload) and args.size_bytes > most:
            advice = f"one file may have {most} bytes; split it, or raise limits.workspaceOutputMaxBytes"
            raise Ending(Reason.LIMIT_ABOVE_CEILING, f"args.sizeBytes: {advice}.")
        return Policy(args, terms)


def _terms(
    manifest: Manifest,
    op: str,
    executes: bool,
    runtime_name: str | None,
    network: Network | None,
    limits: LimitOverrides | None,
    narrowed: tuple[str, ...] | None,
) -> Terms:
    entry = manifest.operations[op]
    name = runtime_name or entry.runtime or manifest.default_runtime
    if name not in manifest.runtimes:
        advice = suggest(name, manifest.runtimes)
        raise Ending(Reason.UNKNOWN_RUNTIME, f"runtime: there is no {quoted(name)}; {advice}")
    runtime = manifest.runtimes[name] if executes else None
    programs, allowlist = _allowlist(runtime, narrowed)
    return Terms(
        runtime_name=name if runtime else None,
        runtime=runtime,
        programs=programs,
        allowlist=frozenset(allowlist),
        network=_network(op, network or entry.networks[0], entry),
        egress=(runtime and runtime.egress) or manifest.egress,
        caps=Caps(_limits(limits or LimitOverrides(), manifest, runtime), manifest.workspace),
        reads_store=entry.workspace != "write",
        writes_store=entry.workspace != "read",
    )


def argv_of(args: Args) -> list[str]:
    """The program that the handler launches. Empty if it launches none."""
    if isinstance(args, BrowserAction):
        start = "import sys; sys.path.append('/runtime/bin'); import hw_guest.browser.__main__"
        return ["python3", "-I", "-S", "-c", start]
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


def _network(op: str, network: Network, entry: OperationEntry) -> Network:
    if network not in entry.networks:
        advice = suggest("", entry.networks)
        raise Ending(Reason.NETWORK_NOT_ALLOWED, f"network: {op} may not use {network!r}; {advice}")
    return network


def _limits(asked: LimitOverrides, manifest: Manifest, runtime: Runtime | None) -> Limits:
    limits = (manifest.limits.overridden(runtime.limits) if runtime else manifest.limits).overridden(asked)
    if above := limits.above(manifest.ceilings):
        advice = "; ".join(f"limits.{name}: ask for at most {ceiling}" for name, ceiling in above.items())
        raise Ending(Reason.LIMIT_ABOVE_CEILING, f"{advice}. Only the operator can raise a ceiling.")
    # No part of the workspace can hold more than the whole.
    parts = ("workspace_output_max_bytes", "workspace_logs_max_bytes")
    return limits.model_copy(update={p: min(getattr(limits, p), limits.workspace_max_bytes) for p in parts})


def _allowlist(runtime: Runtime | None, narrowed: tuple[str, ...] | None) -> tuple[list[str], set[str]]:
    programs = runtime.programs if runtime else []

    def places(names: list[str]) -> set[str]:
        return runtime.places(names) if runtime else set()

    allowed = places(programs)
    if narrowed is not None:
        for program in narrowed:
            if not places([program]) & allowed:
                raise Ending(
                    Reason.ALLOWLIST_WIDENED,
                    f"executableAllowlist: it can only narrow the manifest's list, which lacks "
                    f"{quoted(program)}; {suggest(program, programs)}",
                )
        programs = list(narrowed)
        allowed &= places(programs)
    return programs, allowed


def _not_allowed(program: str, programs: list[str]) -> str:
    if is_shell(program) or " " in program:
        advice = 'there is no raw shell, so send each word on its own, as in ["python3", "-c", "print(42)"]'
    else:
        advice = suggest("", programs)
    return f"args.argv: {quoted(program)} is not on the executable allowlist; {advice}"
