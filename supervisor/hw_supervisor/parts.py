"""The parts that a supervisor is made of. A mode is a choice among them, made here and only here."""

import os
import resource
from pathlib import Path

from hw_spec.config import SupervisorConfig
from hw_spec.errors import refuse
from hw_supervisor import binaries, linux, seccomp, signing
from hw_supervisor.catalog import Catalog
from hw_supervisor.host.approval import Approval
from hw_supervisor.launcher import Launcher
from hw_supervisor.network.path import Network
from hw_supervisor.resources import Compute, Disk
from hw_supervisor.resources.cgroups import Cgroups
from hw_supervisor.resources.quotas import Quotas
from hw_supervisor.resources.slots import Slots
from hw_supervisor.resources.uids import LeasedUids, OwnUid
from hw_supervisor.resources.watched import WatchedCompute, WatchedDisk
from hw_supervisor.root import Root
from hw_supervisor.store.budget import Budget
from hw_supervisor.store.stores import Stores
from hw_supervisor.workspace import WorkspaceHelper


class Parts:
    def __init__(self, config: SupervisorConfig, secrets: tuple[str, ...] = ()) -> None:
        """`secrets` are further host paths that no runtime may bind."""
        self.config = config
        self._secrets = secrets
        self.catalog = self.read_catalog()
        self.build_id = binaries.build_id()
        self.approval = Approval(config)
        self.seccomp = _compile_seccomp()

        os.umask(0o022)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.root = Root(Path(config.root))
        try:
            self.key = signing.host_key(config)
            self.natives = binaries.stage(self.root.runtime)
            self.catalog.stage(self.root.runtime)
        except OSError as error:
            raise refuse("supervisor.root", f"cannot prepare it: {error}; free some space, or reinstall") from None
        self.launcher = Launcher(self.natives["launcher"].path)
        self.slots = Slots(self.root, WorkspaceHelper(self.launcher, self.natives["workspace-helper"].path))

        uids = range(config.first_uid, config.first_uid + config.uid_count)
        self.uids = LeasedUids(uids) if linux.is_privileged() else OwnUid()
        self.compute: Compute
        self.disk: Disk
        if config.mode == "development":
            self.compute, self.disk = WatchedCompute(), WatchedDisk()
        else:
            self.compute = Cgroups(config.cgroup_root, self.root.path)
            self.disk = Quotas(self.root.path, config.first_project_id)
        self.network = Network(config.proxy_pool, self.launcher, self.root.runtime, self.uids)
        budget = Budget(self.root.stores, config.stores_max_bytes, config.org_share_percent)
        self.stores = Stores(self.root.stores, self.catalog.manifest.store, self.disk, budget)
        self.unenforced = sorted((*self.uids.unenforced, *self.compute.unenforced, *self.disk.unenforced))

    def read_catalog(self) -> Catalog:
        return Catalog(self.config, self._secrets)

    def use(self, catalog: Catalog) -> None:
        self.catalog, self.stores.rules.policy = catalog, catalog.manifest.store


def _compile_seccomp() -> seccomp.Filter | str:
    """The filter, or why there is none."""
    try:
        return seccomp.compile_filter()
    except (RuntimeError, OSError, AttributeError) as error:
        return f"libseccomp: {error}"
