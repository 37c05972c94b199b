"""The parts that a supervisor is made of. A mode is a choice among them, made here and only here."""

import os
import resource
from pathlib import Path

from hw_spec.config import SupervisorConfig
from hw_spec.errors import refuse
from hw_supervisor import binaries, linux, manifests, runtimes, seccomp
from hw_supervisor.launcher import Launcher
from hw_supervisor.mounts import MountPolicy
from hw_supervisor.network.path import Network
from hw_supervisor.resources import Compute, Disk
from hw_supervisor.resources.cgroups import Cgroups
from hw_supervisor.resources.quotas import Quotas
from hw_supervisor.resources.slots import Slots
from hw_supervisor.resources.uids import LeasedUids, OwnUid
from hw_supervisor.resources.watched import WatchedCompute, WatchedDisk
from hw_supervisor.root import Root
from hw_supervisor.store.stores import Stores
from hw_supervisor.workspace import WorkspaceHelper


class Parts:
    def __init__(self, config: SupervisorConfig, secrets: tuple[str, ...] = ()) -> None:
        """`secrets` are further host paths that no runtime may bind."""
        self.config = config
        self.loaded = manifests.load(config)
        self.manifest = self.loaded.manifest
        self.runtime_roots = runtimes.resolve(self.loaded, MountPolicy(config.root, secrets))
        self.bound_paths = sorted({Path(b.source) for root in self.runtime_roots.values() for b in root.binds})
        self.build_id = binaries.build_id()
        self.seccomp = _compile_seccomp()

        os.umask(0o022)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.root = Root(Path(config.root))
        try:
            self.natives = binaries.stage(self.root.runtime)
            for root in self.runtime_roots.values():
                runtimes.write_etc(self.root.runtime / root.etc_name, root)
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
        self.stores = Stores(self.root.stores, self.manifest.store, self.disk)
        self.unenforced = sorted((*self.uids.unenforced, *self.compute.unenforced, *self.disk.unenforced))


def _compile_seccomp() -> seccomp.Filter | str:
    """The filter, or why there is none."""
    try:
        return seccomp.compile_filter()
    except (RuntimeError, OSError, AttributeError) as error:
        return f"libseccomp: {error}"
