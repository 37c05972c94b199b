"""One manifest, with its runtimes prepared. An operation keeps the catalog that admitted it, also across a reload."""

import shutil
import tempfile
import weakref
from pathlib import Path

from hw_spec.config import SupervisorConfig
from hw_supervisor import manifests, runtimes
from hw_supervisor.admit import Admitter
from hw_supervisor.mounts import MountPolicy


class Catalog:
    etc: Path

    def __init__(self, config: SupervisorConfig, secrets: tuple[str, ...]) -> None:
        """Only reads. Raises InputError for a manifest that cannot be used."""
        self.loaded = manifests.load(config)
        self.manifest = self.loaded.manifest
        self.admitter = Admitter(self.manifest)
        name = self.manifest.default_runtime
        self.default_kind = (
            name,
            self.manifest.limits.overridden(self.manifest.runtimes[name].limits).workspace_max_bytes,
        )
        self.roots = runtimes.resolve(self.loaded, MountPolicy(config.root, secrets))
        self.bound_paths = sorted({Path(bind.source) for root in self.roots.values() for bind in root.binds})

    def stage(self, runtime: Path) -> None:
        """Writes each runtime's /etc. The folder goes when the last sandbox of this catalog has."""
        self.etc = Path(tempfile.mkdtemp(prefix="manifest-", dir=runtime))
        weakref.finalize(self, shutil.rmtree, self.etc, ignore_errors=True).atexit = False
        self.etc.chmod(0o711)
        for root in self.roots.values():
            runtimes.write_etc(self.etc / root.etc_name, root)
