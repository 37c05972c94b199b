"""Step 6: give back everything that the sandbox held, and check that each thing is gone.

This module alone makes a `Released`, and it takes each cleanup flag from such a check.
"""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from hw_spec.reasons import Reason
from hw_spec.result import Cleanup
from hw_supervisor import linux
from hw_supervisor.host.readiness import Clearance
from hw_supervisor.operation.parts import Parts, Scheduler
from hw_supervisor.operation.values import Claimed, Confinement, Finished, Held, NeverRan, Output, Request, Resources
from hw_supervisor.operation.visit import TreeEvidence
from hw_supervisor.policy.endings import Ending
from hw_supervisor.resources import Lease
from hw_supervisor.runtimes.catalog import Catalog
from hw_supervisor.store.run_store import Snapshot

L = TypeVar("L", bound=Lease)


@dataclass(frozen=True)
class Released:
    """Everything that a result says. What the operation never reached is None."""

    request: Request
    catalog: Catalog
    ending: Ending | None
    cleanup: Cleanup
    #: Why something is still there, if anything is. It is being retried.
    cleanup_failure: str | None
    clearance: Clearance | None = None
    claimed: Claimed | None = None
    snapshot: Snapshot | None = None
    confinement: Confinement | None = None
    output: Output = field(default_factory=Output)
    tree: TreeEvidence | None = None


def release(parts: Parts, scheduler: Scheduler, over: Finished | NeverRan) -> Released:
    """An operation whose cleanup fails is never `ok`."""
    if isinstance(over, NeverRan):
        cleanup, failure = _give_back(parts, scheduler, over.request, over)
        observed = over.clearance, over.claimed
        tree = over.visit.untouched if over.visit else None
        output = Output(denials=Counter())
        return Released(over.request, over.catalog, over.ending, cleanup, failure, *observed, output=output, tree=tree)

    held, admitted, ending = over.held, over.held.planned.admitted, over.ending
    cleanup, failure = _give_back(parts, scheduler, admitted.request, held)
    if failure and not ending:
        message = "The operation ran, but its cleanup failed, so it cannot count as a success. Use a new opId."
        ending = Ending(Reason.CLEANUP_FAILED, message)
    return Released(
        request=admitted.request,
        catalog=admitted.catalog,
        ending=ending,
        cleanup=cleanup,
        cleanup_failure=failure,
        clearance=admitted.clearance,
        claimed=held.claimed,
        snapshot=held.snapshot,
        confinement=held.confinement,
        output=over.output,
        tree=over.output.tree or (TreeEvidence(held.visit.tree_hash) if held.visit else None),
    )


def _give_back(
    parts: Parts, scheduler: Scheduler, request: Request, state: Held | NeverRan
) -> tuple[Cleanup, str | None]:
    request.control.wake_with(None)  # the sandbox's descriptors are about to be closed
    _return_files(state)
    resources = state.resources
    left, failure = free(parts, resources)
    if failure:
        scheduler.retry_cleanup(request.dispatch.key, left, failure)
    return _flags([left], cgroup_killed=bool(resources.compute and resources.compute.killed)), failure


def _return_files(state: Held | NeverRan) -> None:
    """The store takes its files out of the slot, but only if no process can be looking at them."""
    resources = state.resources
    if state.claimed and state.snapshot:
        with contextlib.suppress(OSError):
            if resources.processes:
                resources.processes.release()
            state.claimed.store.take_back(state.snapshot, resources.slot.input if resources.slot else None)


def free(parts: Parts, resources: Resources) -> tuple[Resources, str | None]:
    """Releases what it can, in the only safe order. Returns what is left and why, and can be called again with that."""
    failures: list[str] = []
    processes = _try_release("processes", resources.processes, failures)
    proxy_path = _try_release("path", resources.proxy_path, failures)
    compute, slot, quotas, uid = resources.compute, resources.slot, resources.quotas, resources.uid
    if processes is None:
        compute = _try_release("cgroup", compute, failures)
        slot = _try_release("files", slot, failures)
        if slot is None:
            quotas = _try_release("quota", quotas, failures)
    elif compute:
        with contextlib.suppress(OSError):
            compute.kill()  # so that the next try finds them gone
    if uid is not None and not failures:  # last, so that nobody gets the uid while it still owns anything
        parts.uids.release(uid)
        uid = None
    return Resources(uid, slot, quotas, compute, processes, proxy_path), "; ".join(failures) or None


def released_earlier(parts: Parts, request: Request, ending: Ending, left: Sequence[Resources]) -> Released:
    """For a dispatch that was begun before and is not run again, such as one that a crash interrupted.

    `left` is whatever `free` has not yet seen gone and that may be this dispatch's. The sweep at the start gives
    `free` every slot, cgroup and quota that it finds on the host.
    """
    cleanup = _flags(left, cgroup_killed=False)
    if not linux.is_gone(parts.root.runs.joinpath(*request.dispatch.key)):
        cleanup = cleanup.model_copy(update={"workspace_torn_down": False})
    failure = None if cleanup.complete and not left else "something that may be its own is still there"
    return Released(request, parts.current.catalog, ending, cleanup, failure)


def _try_release(name: str, lease: L | None, failures: list[str]) -> L | None:
    """Returns the lease if it is still held. Each `release` raises unless it has seen that its thing is gone."""
    try:
        if lease:
            lease.release()
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error  # with no file's name
        failures.append(f"{name}: {cause}")
        return lease
    return None


def _flags(left: Sequence[Resources], cgroup_killed: bool) -> Cleanup:
    """The proxy path has no flag. If it is left, the result is still not `ok`, and its `cleanupRetry` says why."""
    return Cleanup(
        process_tree_reaped=all(each.processes is None for each in left),
        cgroup_killed=cgroup_killed,
        cgroup_removed=all(each.compute is None for each in left),
        workspace_torn_down=all(each.slot is None for each in left),
        quota_released=all(each.quotas is None for each in left),
    )
