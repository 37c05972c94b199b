"""One operation, from dispatch to result."""

import asyncio

from hw_spec.dispatch import OperationKey
from hw_spec.reasons import Reason
from hw_spec.result import Result
from hw_supervisor import plan, run
from hw_supervisor.admit import Policy, admit
from hw_supervisor.attest import attest, noting_failure, settle
from hw_supervisor.endings import Ending
from hw_supervisor.gate import Gate
from hw_supervisor.hold import Holdings
from hw_supervisor.host.readiness import Readiness
from hw_supervisor.network.path import ProxyPath
from hw_supervisor.record import Record
from hw_supervisor.seccomp import Filter
from hw_supervisor.workspace import Caps

#: No id begins with a dot, so no dispatch can name this slot.
_TRIAL = OperationKey(".host", "trial", "sandbox")


async def perform(held: Holdings, record: Record, readiness: Readiness) -> Result:
    """Whatever touches a disk or waits for the kernel runs on a thread, so health stays quick."""
    parts, policy = held.parts, None
    with noting_failure(record):
        readiness.require()
        policy = admit(record.dispatch, parts.manifest)
        shape = plan.shape(parts.runtime_roots[policy.runtime], policy.limits.workspace_max_bytes)
        record.bwrap = readiness.bwrap
        await asyncio.to_thread(_hold_and_launch, held, record, policy, shape)
        await _run(held, record, policy, shape)
    await run.halt(held, by_force=record.ending is not None)
    cleanup = await asyncio.to_thread(settle, held, record, policy)
    return attest(held, record, cleanup)


def _hold_and_launch(held: Holdings, record: Record, policy: Policy, shape: plan.Shape) -> None:
    assert record.bwrap
    record.store = held.parts.stores.open(record.dispatch)
    place = held.acquire(record.dispatch.key, shape).path / "input"
    if policy.reads_store:
        snapshot, record.view = record.store.lend(place)
        record.input_hash = snapshot.hash
    else:
        place.mkdir()
    run.launch(held, shape, record.bwrap)


async def _run(held: Holdings, record: Record, policy: Policy, shape: plan.Shape) -> None:
    caps = Caps(policy.limits, policy.workspace)
    gate = await run.arrive(held, record.interrupt)
    binding = await asyncio.to_thread(_bind, held, record, policy, shape, gate)
    if not record.interrupt.done():
        await run.supervise(held, record, binding, caps)


def _bind(held: Holdings, record: Record, policy: Policy, shape: plan.Shape, gate: Gate) -> plan.Binding:
    """The record gets its evidence only once every wall has been seen to stand."""
    parts = held.parts
    assert record.bwrap and held.compute and isinstance(parts.seccomp, Filter)
    limits = run.confine(held, gate, record.bwrap, Caps(policy.limits, policy.workspace))
    if policy.network == "proxy-only":
        held.path = ProxyPath(parts.network)
        record.proxy = held.path.build(gate, policy.egress)
    record.limits, record.profile_hash, record.seccomp_hash = limits, shape.hash, parts.seccomp.hash
    record.landlock_abi, record.host_uid, record.network = gate.landlock_abi, gate.uid, policy.network
    runtime = parts.manifest.runtimes[policy.runtime] if policy.runtime else None
    return plan.binding(policy, runtime, held.compute.rlimits(policy.limits), record.proxy)


async def try_launch(held: Holdings, readiness: Readiness) -> str | None:
    """Takes a sandbox as far as the gate, and never opens it. Returns what went wrong."""
    parts, manifest, bwrap = held.parts, held.parts.manifest, readiness.bwrap
    assert bwrap
    shape = plan.shape(parts.runtime_roots[manifest.default_runtime], manifest.limits.workspace_max_bytes)

    def start() -> None:
        (held.acquire(_TRIAL, shape).path / "input").mkdir()
        run.launch(held, shape, bwrap)

    try:
        await asyncio.to_thread(start)
        gate = await run.arrive(held, asyncio.Future())
        await asyncio.to_thread(run.confine, held, gate, bwrap, Caps(manifest.limits, manifest.workspace))
    except (Ending, OSError, ValueError) as error:
        return str(error)
    finally:
        await run.halt(held, by_force=False)
        await asyncio.to_thread(held.release)
    return None


#: After one of these, the host is tried again.
HOST_FAILURES = (Reason.LAUNCH_FAILED, Reason.SECCOMP_FAILED, Reason.LANDLOCK_FAILED)
