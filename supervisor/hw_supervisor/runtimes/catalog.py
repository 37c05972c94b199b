"""One manifest, with its runtimes prepared. An operation keeps the catalog that admitted it, also across a reload."""

import shutil
import tempfile
import threading
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

from hw_spec.config import SupervisorConfig
from hw_spec.errors import InputError, refuse
from hw_spec.limits import Limits
from hw_spec.manifest import LoadedManifest, Manifest, inside
from hw_spec.reasons import Reason
from hw_supervisor import manifests
from hw_supervisor.manifests import secrets as proxy_secrets
from hw_supervisor.policy import profile
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.folder import Access
from hw_supervisor.policy.profile import CATALOG, Profile, RuntimeRoot
from hw_supervisor.policy.terms_cache import TermsCache
from hw_supervisor.runtimes import processors, roots
from hw_supervisor.runtimes.binds import MountPolicy
from hw_supervisor.runtimes.etc import write_etc
from hw_supervisor.runtimes.images import Image, open_image


@dataclass(frozen=True)
class CheckedManifest:
    """A manifest whose binds have been judged on this host, and whose images hashed. Nothing has been written yet."""

    #: Its runtimes have their images' PATH and environment.
    loaded: LoadedManifest
    roots: dict[str | None, RuntimeRoot]
    #: By digest.
    images: dict[str, Image]
    proxy_files: proxy_secrets.ProxyFiles

    @classmethod
    def read(cls, config: SupervisorConfig, secrets: tuple[str, ...] = ()) -> "CheckedManifest":
        """`secrets` are further host paths that no runtime may bind. Raises InputError for a bad manifest."""
        loaded = manifests.load(config)
        proxy_files = proxy_secrets.read(loaded, config.root)
        policy = MountPolicy(config.root, (*secrets, *proxy_secrets.secret_paths(loaded.manifest)))
        runtimes, images = dict(loaded.manifest.runtimes), {}
        found: dict[str | None, RuntimeRoot] = {None: RuntimeRoot()}
        for name, runtime in loaded.manifest.runtimes.items():
            if not runtime.image:
                found[name] = roots.of_binds(name, runtime, policy, loaded.source)
                continue
            try:
                image = images[runtime.image] = open_image(Path(config.root).resolve(), runtime.image)
            except InputError as error:
                raise refuse(f"runtimes.{name}.image", str(error), loaded.source) from None
            found[name], runtimes[name] = (
                roots.of_image(name, runtime, image),
                roots.with_environment_of(image, runtime),
            )
        for guest in loaded.guests:
            for name in (loaded.without_overlay or loaded.manifest).runtimes:
                both = inside(guest, name)
                runtimes[both] = roots.with_guest(runtimes[name], runtimes[guest], loaded.manifest.ceilings)
                found[both] = roots.root_with_guest(both, found[name], runtimes[guest], found[guest])
        loaded = replace(loaded, manifest=loaded.manifest.model_copy(update={"runtimes": runtimes}))
        return cls(loaded, found, images, proxy_files)

    @property
    def bound_paths(self) -> list[Path]:
        """Those of the host."""
        sources = {bind.source for root in self.roots.values() for bind in root.binds}
        return sorted(Path(source) for source in sources if not source.startswith(CATALOG))


class Catalog:
    def __init__(self, checked: CheckedManifest, runtime_folder: Path) -> None:
        """Writes each runtime's /etc. That folder is removed when the last sandbox of this catalog has gone."""
        self.checked = checked
        self.loaded = checked.loaded
        self.manifest: Manifest = checked.loaded.manifest
        self.granted = TermsCache()
        self.folder = Path(tempfile.mkdtemp(prefix="manifest-", dir=runtime_folder))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True).atexit = False
        self.folder.chmod(0o711)
        with_own_etc = [root for root in checked.roots.values() if not root.etc_of]
        self._copies = {root.etc_name: write_etc(self.folder / root.etc_name, root) for root in with_own_etc}
        for image in checked.images.values():
            (self.folder / image.link_name).symlink_to(image.tree)
        self._writing_sys = threading.Lock()
        name = self.manifest.default_runtime
        self.default_limits = self.manifest.limits.overridden(self.manifest.runtimes[name].limits)
        self.default_profile = self.profile_for(name, self.default_limits)

    def profile(
        self, runtime: str | None, workspace_max_bytes: int, in_sys: int | None = None, folder: Access | None = None
    ) -> Profile:
        """These values are all that an operation can choose about its sandbox before the gate."""
        root = self.checked.roots[runtime]
        return profile.build(root, self._copies[root.etc_name], workspace_max_bytes, folder, in_sys)

    def profile_for(self, runtime: str | None, limits: Limits, folder: Access | None = None) -> Profile:
        in_sys = processors.count(limits) if self.checked.roots[runtime].has_standard_places else None
        return self.profile(runtime, limits.workspace_max_bytes, in_sys, folder)

    def write_sys(self, wanted: Profile) -> None:
        """Once for each number of processors that a sandbox is launched with."""
        if wanted.processors:
            with self._writing_sys:
                if not (folder := self.folder / profile.sys_name(wanted.processors)).exists():
                    processors.write_sys(folder, wanted.processors)

    def require_intact(self, used: Profile) -> None:
        """Asked before the launch, before `go` and after the end, so `runtimeHash` is that of the bytes that ran."""
        if used.image and not self.checked.images[used.image].is_intact():
            advice = "The operator must run `hw-supervisor runtime verify`, and reload the supervisor."
            raise Ending(Reason.IMAGE_CHANGED, f"The image {used.image} changed after it was hashed. {advice}")


@dataclass
class CurrentCatalog:
    """The catalog that admits new operations. A reload replaces it."""

    catalog: Catalog
