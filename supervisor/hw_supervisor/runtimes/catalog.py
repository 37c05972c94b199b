"""One manifest, with its runtimes prepared. An operation keeps the catalog that admitted it, also across a reload."""

import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

from hw_spec.config import SupervisorConfig
from hw_spec.manifest import LoadedManifest, Manifest
from hw_supervisor import manifests
from hw_supervisor.manifests import secrets as proxy_secrets
from hw_supervisor.policy import profile
from hw_supervisor.policy.folder import Access
from hw_supervisor.policy.profile import Profile, RuntimeRoot
from hw_supervisor.runtimes import roots
from hw_supervisor.runtimes.binds import MountPolicy


@dataclass(frozen=True)
class CheckedManifest:
    """A manifest whose binds have been judged on this host. Nothing has been written yet."""

    loaded: LoadedManifest
    roots: dict[str | None, RuntimeRoot]
    proxy_files: proxy_secrets.ProxyFiles

    @classmethod
    def read(cls, config: SupervisorConfig, secrets: tuple[str, ...] = ()) -> "CheckedManifest":
        """`secrets` are further host paths that no runtime may bind. Raises InputError for a bad manifest."""
        loaded = manifests.load(config)
        files = proxy_secrets.read(loaded, config.root)
        secrets += proxy_secrets.secret_paths(loaded.manifest)
        return cls(loaded, roots.resolve(loaded, MountPolicy(config.root, secrets)), files)

    @property
    def bound_paths(self) -> list[Path]:
        return sorted({Path(bind.source) for root in self.roots.values() for bind in root.binds})


class Catalog:
    def __init__(self, checked: CheckedManifest, runtime_folder: Path) -> None:
        """Writes each runtime's /etc. That folder is removed when the last sandbox of this catalog has gone."""
        self.checked = checked
        self.loaded = checked.loaded
        self.manifest: Manifest = checked.loaded.manifest
        self.folder = Path(tempfile.mkdtemp(prefix="manifest-", dir=runtime_folder))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True).atexit = False
        self.folder.chmod(0o711)
        self._copies = {name: roots.write_etc(self.folder / r.etc_name, r) for name, r in checked.roots.items()}
        name = self.manifest.default_runtime
        self.default_limits = self.manifest.limits.overridden(self.manifest.runtimes[name].limits)
        self.default_profile = self.profile(name, self.default_limits.workspace_max_bytes)

    def profile(self, runtime: str | None, workspace_max_bytes: int, folder: Access | None = None) -> Profile:
        """These values are all that an operation can choose about its sandbox before the gate."""
        return profile.build(self.checked.roots[runtime], self._copies[runtime], workspace_max_bytes, folder)


@dataclass
class CurrentCatalog:
    """The catalog that admits new operations. A reload replaces it."""

    catalog: Catalog
