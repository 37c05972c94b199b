"""Builds the parts of a supervisor. A mode is a choice among them, made here and only here."""

import logging
import os
import resource
import threading
from pathlib import Path

from hw_spec.config import SupervisorConfig
from hw_spec.errors import refuse
from hw_supervisor import linux
from hw_supervisor.host import binaries, signing
from hw_supervisor.host.readiness import Readiness
from hw_supervisor.host.reserve import Reserve
from hw_supervisor.host.root import Root
from hw_supervisor.host.sequence import Sequence
from hw_supervisor.linux.launcher import Launcher
from hw_supervisor.locks import KeyedLocks
from hw_supervisor.network.path import Network, ProxyParts
from hw_supervisor.operation.parts import Parts
from hw_supervisor.resources import Compute, Disk
from hw_supervisor.resources.cgroups import Cgroups
from hw_supervisor.resources.folder_walker import FolderWalker
from hw_supervisor.resources.folders import Folders
from hw_supervisor.resources.helper import Helper
from hw_supervisor.resources.quotas import Quotas
from hw_supervisor.resources.slots import Slots
from hw_supervisor.resources.uids import LeasedUids, OwnUid
from hw_supervisor.resources.watched import WatchedCompute, WatchedDisk
from hw_supervisor.resources.workspace import Workspace
from hw_supervisor.runtimes.catalog import Catalog, CheckedManifest, CurrentCatalog
from hw_supervisor.sandbox import seccomp
from hw_supervisor.store.budget import Budget
from hw_supervisor.store.outbox import Outbox
from hw_supervisor.store.run_store import Shared
from hw_supervisor.store.stores import Stores

log = logging.getLogger(__name__)

#: What a running operation may have open, and what is kept for the queue's connections, the pool and the daemon.
_DESCRIPTORS_EACH, _DESCRIPTORS_SPARE = 21, 512


def wire(config: SupervisorConfig, secrets: tuple[str, ...]) -> Parts:
    """`secrets` are further host paths that no runtime may bind. Raises InputError if it cannot start."""
    checked = CheckedManifest.read(config, secrets)
    config = _within_descriptor_limit(config)
    os.umask(0o022)
    root = Root(Path(config.root))
    reserve = Reserve(root.reserve)
    try:
        with reserve.lend_if_full():
            key = signing.host_key(config)
            sequence = Sequence(root.sequence)
            natives = binaries.stage(root.runtime)
            proxy = binaries.stage_python_program(root.runtime / "proxy", "hw_egress.server", "h11")
            reader = binaries.stage_python_program(root.runtime / "reader", "hw_helpers.browser_report", "rfc8785")
            current = CurrentCatalog(Catalog(checked, root.runtime))
        reserve.refill()
    except OSError as error:
        raise refuse("supervisor.root", f"cannot prepare it: {error}; free some space, or reinstall") from None

    launcher = Launcher(natives["launcher"].path)
    first, count = config.first_uid, config.uid_count
    uids = LeasedUids(range(first, first + count)) if linux.is_privileged() else OwnUid()
    compute: Compute
    disk: Disk
    if config.mode == "development":
        compute, disk = WatchedCompute(), WatchedDisk()
    else:
        compute, disk = Cgroups(config.cgroup_root, root.path), Quotas(root.path, config.first_project_id)

    def make_workspace(slot: int, uid: int | None) -> Workspace:
        return Workspace(Helper(launcher, compute.acquire_for_helper, slot, uid), natives["workspace-helper"].path)

    def make_walker(home: int, uid: int | None) -> FolderWalker:
        return FolderWalker(Helper(launcher, compute.acquire_for_helper, home, uid), natives["workspace-helper"].path)

    folders = Folders(root.folders, uids, disk, make_walker, max(1, count // 2 * config.org_share_percent // 100))
    turns, launches_at_once = KeyedLocks(), 2 * len(os.sched_getaffinity(0))
    budget = Budget(root.stores, config.stores_max_bytes, config.org_share_percent)
    outbox = Outbox(root.stores, budget)
    shared = Shared(lambda: current.catalog.manifest.store, disk.limit_store, budget, turns, folders, outbox)
    proxy_parts = ProxyParts(launcher, proxy, uids.acquire, compute.acquire_for_proxy, seccomp.compile_table)
    return Parts(
        config=config,
        root=root,
        key=key,
        sequence=sequence,
        build_id=binaries.build_id(),
        current=current,
        readiness=Readiness(config.mode),
        reserve=reserve,
        stores=Stores(root.stores, shared),
        launcher=launcher,
        natives=natives,
        helpers={"browser_report": reader},
        seccomp=_compile_seccomp(),
        uids=uids,
        slots=Slots(root.pool, root.runs, make_workspace),
        folders=folders,
        compute=compute,
        disk=disk,
        network=Network(config.proxy_pool, proxy_parts),
        turns=turns,
        launches=KeyedLocks(lambda: threading.Semaphore(launches_at_once)),
    )


def _within_descriptor_limit(config: SupervisorConfig) -> SupervisorConfig:
    """Operations that there are no descriptors for should wait in the queue, and not fail."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    most = max(1, (limit - _DESCRIPTORS_SPARE) // _DESCRIPTORS_EACH)
    if most >= config.max_operations:
        return config
    log.warning("only %d operations run at once, because the limit of open files is %d; raise it", most, limit)
    return config.model_copy(update={"max_operations": most})


def _compile_seccomp() -> seccomp.Filter | str:
    try:
        return seccomp.compile_filter()
    except (RuntimeError, OSError, AttributeError) as error:
        return f"libseccomp: {error}"
