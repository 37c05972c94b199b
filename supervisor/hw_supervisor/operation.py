"""One operation, from dispatch to signed result."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from hw_spec.dispatch import ArtifactUpload, RunClose
from hw_spec.reasons import NOT_KEPT, Reason
from hw_supervisor import plan, run, upload
from hw_supervisor.admit import Policy
from hw_supervisor.attest import attest, rehearse
from hw_supervisor.capacity import Capacity
from hw_supervisor.endings import Ending, Refusal
from hw_supervisor.gate import Gate
from hw_supervisor.hold import Holdings
from hw_supervisor.host.readiness import Readiness
from hw_supervisor.network.path import ProxyPath
from hw_supervisor.parts import Parts
from hw_supervisor.pool import Pool
from hw_supervisor.record import Record
from hw_supervisor.seccomp import Filter
from hw_supervisor.settle import noting_failure, settle
from hw_supervisor.store import budget
from hw_supervisor.workspace import Caps

#: Up to this many files are linked into a waiting sandbox. Beyond it, a launch with the whole tree is quicker.
_LINKED_MAX = 200
#: After one of these, the host is tried again.
_HOST_FAILURES = (Reason.LAUNCH_FAILED, Reason.SECCOMP_FAILED, Reason.LANDLOCK_FAILED)


@dataclass(frozen=True)
class Services:
    parts: Parts
    readiness: Readiness
    capacity: Capacity
    pool: Pool
    #: Takes over a cleanup that failed.
    adopt: Callable[[Holdings], None]


class Operation:
    def __init__(self, services: Services, record: Record) -> None:
        self._services = services
        self._parts = services.parts
        self._record = record
        self._key = record.dispatch.key
        self._held = Holdings(
            services.parts, str(self._key), services.parts.catalog, services.readiness.bwrap, self._key
        )
        self._policy: Policy | None = None
        self._promised: int | None = None

    def perform(self) -> bytes:
        """Raises Refusal, before anything has run or been recorded, or returns a result."""
        record = self._record
        try:
            with noting_failure(record, but=Refusal):
                policy = self._admit()
                gate = self._hold(policy)
                self._run(policy, self._bind(policy, gate))
            run.halt(self._held, by_force=record.ending is not None)
            record.control.wake_with(None)
            upload.discard(record, self._parts.stores.budget)
            record.passed("run")
            result = attest(self._held, record, settle(self._held, record, self._policy))
            self._keep(result)
        finally:
            self._leave()
        record.passed("attest")
        return result

    def _admit(self) -> Policy:
        record, services, stores = self._record, self._services, self._parts.stores
        record.adr_hash = services.readiness.require()
        policy = self._policy = self._held.catalog.admitter.admit(record.dispatch)
        upload.check_route(record, policy)
        if stores.budget.room(self._key.org) <= 0 and not self._may_overdraw(policy):
            raise budget.spent()
        record.passed("admit")
        memory = policy.terms.caps.limits.memory_max_bytes
        services.capacity.enter(self._key.org, memory, record.request_bytes, record.control)
        self._promised = memory
        record.passed("queue")
        if isinstance(policy.args, ArtifactUpload):
            upload.receive(record, policy.args, self._parts.root.stores, stores.budget)
        record.obey()
        record.adr_hash = services.readiness.require()  # it may have waited for long
        return policy

    def _may_overdraw(self, policy: Policy) -> bool:
        """When the stores are full, a run's files can still be read, and the run closed."""
        stores = self._parts.stores
        if policy.terms.writes_store or not stores.has(self._key):
            return False
        return isinstance(policy.args, RunClose) or not stores.budget.is_overdrawn(self._key.org)

    def _hold(self, policy: Policy) -> Gate:
        record, stores, terms = self._record, self._parts.stores, policy.terms
        store = record.store = stores.open(record.dispatch)
        kind = terms.runtime_name, terms.caps.limits.workspace_max_bytes
        is_large = terms.reads_store and len(store.index.files) > _LINKED_MAX
        waiting = None if is_large else self._services.pool.claim(kind, self._held)
        held = self._held = waiting or self._held
        held.name, held.key = str(self._key), self._key
        record.pooled, record.bwrap, record.holds = bool(waiting), held.bwrap, held.describe
        with contextlib.nullcontext() if waiting else run.LAUNCHES.take():
            slot = held.slot or held.acquire(plan.shape(held.catalog.roots[kind[0]], kind[1]))
            if is_large:
                record.snapshot, record.view = store.lend(slot.path / "input")
            elif not waiting:
                (slot.path / "input").mkdir()
            if not waiting:
                record.obey()
                run.launch(held)  # the rest is done while bwrap works
            record.claim = stores.outcomes.claim(self._key, record.dispatch_hash)
            if terms.reads_store and not is_large:
                index = store.index
                record.snapshot = store.link_into(slot.path / "input") if index.files else index
            gate = run.arrive(held, record.control)
        record.passed("hold")
        return gate

    def _bind(self, policy: Policy, gate: Gate) -> plan.Binding:
        """The record gets its evidence only once every wall has been seen to stand."""
        held, record, parts = self._held, self._record, self._parts
        assert held.shape and held.compute and record.claim and isinstance(parts.seccomp, Filter)
        limits = run.confine(held, gate, policy.terms.caps)
        if policy.terms.network == "proxy-only":
            record.claim.flush()
            held.path = ProxyPath(parts.network)
            record.proxy = held.path.build(gate, policy.terms.egress)
        record.limits, record.profile_hash, record.seccomp_hash = limits, held.shape.hash, parts.seccomp.hash
        record.landlock_abi, record.host_uid, record.network = gate.landlock_abi, gate.uid, policy.terms.network
        return plan.binding(policy, held.compute.rlimits(policy.terms.caps.limits), record.proxy)

    def _run(self, policy: Policy, binding: plan.Binding) -> None:
        held, record, caps = self._held, self._record, policy.terms.caps
        record.obey()
        record.passed("bind")
        deadline = run.open_gate(held, record, binding, caps)
        held.assign(self._key)  # while the program starts
        if self._services.capacity.running == 1:
            rehearse(held, record)
        run.supervise(held, record, caps, deadline, lingers=self._services.pool.refill)

    def _keep(self, result: bytes) -> None:
        record, stores = self._record, self._parts.stores
        claim, record.claim, reason = record.claim, None, record.ending and record.ending.reason
        if (
            not claim
            and reason not in NOT_KEPT
            and (reason == Reason.CANCELLED or stores.budget.room(self._key.org) > 0)
        ):
            with contextlib.suppress(OSError):
                claim = stores.claim_unopened(self._key, record.dispatch_hash)
        if claim:
            stores.keep(claim, result, record.store, closes=record.closed_store)

    def _leave(self) -> None:
        """Also after a fault of our own, which leaves the dispatch `interrupted`."""
        record, services, held = self._record, self._services, self._held
        record.control.wake_with(None)
        if record.claim:
            os.close(record.claim.fd)
        upload.discard(record, self._parts.stores.budget)
        if record.store:
            self._parts.stores.close(record.store)
        if self._promised is not None:
            services.capacity.leave(self._key.org, self._promised)
        if held.failure or held.slot:
            services.adopt(held)
        if record.ending and record.ending.reason in _HOST_FAILURES:
            services.readiness.needs_trial = True


def try_launch(held: Holdings) -> str | None:
    """Takes a sandbox as far as the gate, and never opens it. Returns what went wrong."""
    manifest = held.catalog.manifest
    try:
        gate = run.start_unclaimed(held, manifest.default_runtime, manifest.limits.workspace_max_bytes)
        run.confine(held, gate, Caps(manifest.limits, manifest.workspace))
    except (Ending, OSError, ValueError) as error:
        return str(error)
    finally:
        run.halt(held, by_force=False)
        held.release()
    return None
