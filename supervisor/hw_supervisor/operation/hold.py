"""Step 3: record the dispatch, get a sandbox to the gate, and give it this operation's files, limits and network."""

from contextlib import ExitStack
from dataclasses import replace

from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.network.order import ProxyOrder
from hw_supervisor.network.path import ProxyPath
from hw_supervisor.operation import visit as visits
from hw_supervisor.operation.failures import as_ending
from hw_supervisor.operation.launch import LaunchFailed, apply_limits, launch
from hw_supervisor.operation.parts import Parts, Scheduler, SpareOrder
from hw_supervisor.operation.values import AtGate, Claimed, Confinement, Held, NeverRan, Planned, Resources
from hw_supervisor.operation.visit import Visit
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.folder import FolderUse, tree_changed
from hw_supervisor.policy.shell_call import ShellCall
from hw_supervisor.store.views import View

#: After one of these, a trial sandbox shows whether the host can launch at all.
_HOST_FAILURES = (Reason.LAUNCH_FAILED, Reason.SECCOMP_FAILED, Reason.LANDLOCK_FAILED)


def hold(parts: Parts, scheduler: Scheduler, planned: Planned, scope: ExitStack) -> Held | NeverRan:
    admitted = planned.admitted
    request, terms, selection = admitted.request, admitted.terms, admitted.kind.selection()
    claimed, visit, snapshot, resources = None, None, None, Resources()  # as far as it has come, for an early ending
    reads_store = terms.reads_store and not request.dispatch.persistent
    try:
        claimed = _claim(parts, planned, scope)
        visit = _visit_folder(parts, scheduler, planned, claimed, scope)
        call = _fit_to_folder(planned, claimed, visit) if visit else planned.call

        # All of a large run is shown through a view, which must be in the slot before the launch. Fewer files are
        # linked in afterwards, so the sandbox can come from the pool. Both ways check the files for damage.
        if reads_store and selection is None and claimed.store.is_large:
            snapshot = claimed.store.lend()
        box = _get_sandbox(parts, scheduler, planned, snapshot.view if snapshot else None, visit, scope)
        resources = box.resources
        if isinstance(box, LaunchFailed):
            raise box.error
        box.compute.share(among=scheduler.running_for(request.dispatch.org_id))
        if reads_store and snapshot is None:
            snapshot = claimed.store.link_into(box.slot.input, selection)
        request.control.report_progress("hold", uid=box.slot.uid, pid=box.gate.pid, cgroup=box.compute.name)

        limits, proxy = apply_limits(parts, box, terms.caps), None
        if terms.network == "proxy-only":
            claimed.claim.flush()  # what it does on the network outlasts a power cut, so the claim must too
            order = ProxyOrder(terms.egress, terms.credentials, admitted.catalog.checked.proxy_files, limits.timeout_ms)
            resources = replace(resources, proxy_path=(path := ProxyPath(parts.network, order)))
            proxy = path.build(box.gate, box.bwrap.binary.path)
    except Exception as error:
        ending = as_ending(error, request.dispatch.key)
        parts.readiness.needs_trial |= ending.reason in _HOST_FAILURES
        return NeverRan(request, admitted.catalog, ending, admitted.clearance, claimed, snapshot, resources, visit)

    confinement = Confinement(
        bwrap=box.bwrap,
        profile_hash=box.profile.hash,
        seccomp_hash=box.seccomp_hash,
        image=box.profile.image,
        landlock_abi=box.gate.landlock_abi,
        host_uid=box.gate.uid,
        limits=limits,
        network="proxy-only" if proxy else "off",
        proxy=proxy.evidence if proxy else None,
    )
    parcel = scope.enter_context(parts.stores.outbox.filling(request.dispatch.key)) if admitted.kind.sends else None
    return Held(planned, claimed, snapshot, box, confinement, resources, call, visit, parcel, proxy)


def _claim(parts: Parts, planned: Planned, scope: ExitStack) -> Claimed:
    request = planned.admitted.request
    store = scope.enter_context(parts.stores.open(request.dispatch, to_close=planned.admitted.kind.closes_run))
    if planned.admitted.kind.closes_run and parts.reserve.is_low and linux.disk_is_full(parts.root.path):
        store.delete_content()  # something else has taken the reserve, so the closing must make its own room first
    claim = parts.stores.outcomes.claim(request.dispatch.key, request.dispatch_hash)
    scope.callback(claim.close)
    return Claimed(store, claim)


def _visit_folder(
    parts: Parts, scheduler: Scheduler, planned: Planned, claimed: Claimed, scope: ExitStack
) -> Visit | None:
    use, caps, store = planned.admitted.kind.folder_use, planned.admitted.terms.folder, claimed.store
    # One of its processes may still be writing, and could race a scan, or the removal by a closing.
    if store.index.has_folder and not scheduler.is_clean(planned.admitted.request.dispatch.key):
        message = "An earlier operation that may have had this folder is still being cleaned up. Try again shortly."
        raise Ending(Reason.HOST_NOT_READY, message)
    if use is FolderUse.NONE or caps is None:
        scheduler.take_spare(planned.admitted.request.dispatch.key, None)  # a closing leaves none behind
        return None
    parts.stores.outbox.drop_sent(store.key)
    folder = scope.enter_context(parts.folders.open(store.key))
    return visits.begin(folder, store, parts.stores.budget, use, caps, scope)


def _fit_to_folder(planned: Planned, claimed: Claimed, visit: Visit) -> ShellCall:
    if planned.admitted.request.dispatch.expect_tree_hash not in (None, visit.tree_hash):
        raise tree_changed()
    call = planned.admitted.kind.fit(planned.call, visit.found)
    if visit.use is not FolderUse.READS:
        claimed.claim.flush()
    return call


def _get_sandbox(
    parts: Parts, scheduler: Scheduler, planned: Planned, view: View | None, visit: Visit | None, scope: ExitStack
) -> AtGate | LaunchFailed:
    admitted = planned.admitted
    catalog, bwrap, request = admitted.catalog, admitted.clearance.bwrap, admitted.request
    among = scheduler.running_for(request.dispatch.org_id)
    if visit:
        order = SpareOrder(catalog, planned.profile, bwrap, visit.folder.top.lstat().st_ino)
        waiting = scheduler.take_spare(request.dispatch.key, order)
        if visit.use is FolderUse.ANYTHING:
            scope.callback(scheduler.order_spare, request.dispatch.key, order)
    else:
        waiting = None if view else scheduler.take_from_pool(catalog, planned.profile, bwrap, among > 1)
    if waiting:
        return waiting
    with parts.launches[request.dispatch.org_id]:
        folder = visit.folder if visit else None
        return launch(parts, catalog, planned.profile, bwrap, request.control, view, folder, among)
