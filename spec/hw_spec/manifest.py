"""The operation manifest: which operations exist, in which runtimes, under which limits."""

from dataclasses import dataclass
from string import Template
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from hw_spec.credentials import Credential
from hw_spec.dispatch import Network
from hw_spec.egress import EgressPolicy
from hw_spec.errors import refuse
from hw_spec.hashing import Digest, digest
from hw_spec.limits import MIB, TIB, DiskBytes, FolderLimits, LimitOverrides, Limits, TimeoutMs
from hw_spec.names import AbsolutePath, Argument, Id, Program, is_shell
from hw_spec.names import EnvName as EnvName
from hw_spec.text import quoted, suggest
from hw_spec.wire import ExtendedModel, Version1, WireModel

#: What `${...}` may name in a runtime's environment, to tell programs the operation's limits.
ENV_PLACEHOLDERS = ("cpus", "heapMiB", "memoryMiB")


def _check_not_a_shell(program: str) -> str:
    if is_shell(program):
        raise ValueError(f"{quoted(program)} is a shell, which can be in helpers but never in programs")
    return program


def _check_in_etc(path: str) -> str:
    if not path.startswith("/etc/"):
        raise ValueError("only what lies in /etc can be copied; list this in optionalBinds")
    return path


def _check_template(value: str) -> str:
    template = Template(value)
    if not template.is_valid():
        raise ValueError("write $$ for a dollar sign")
    for name in template.get_identifiers():
        if name not in ENV_PLACEHOLDERS:
            raise ValueError(f"unknown placeholder {quoted(name)}; {suggest(name, ENV_PLACEHOLDERS)}")
    return value


class Runtime(ExtendedModel):
    added_fields: ClassVar[tuple[str, ...]] = (
        *("workspace_programs", "dispatch_env", "image", "broad_etc", "standard_places"),
    )

    #: In place of `binds`: the digest that `hw-supervisor runtime add` printed.
    image: Digest | None = None
    binds: list[AbsolutePath] = Field(default_factory=list)
    optional_binds: list[AbsolutePath] = Field(default_factory=list)
    copies: list[Annotated[AbsolutePath, AfterValidator(_check_in_etc)]] = Field(default_factory=list)
    path: list[AbsolutePath] = Field(default_factory=lambda: ["/usr/local/bin", "/usr/bin", "/bin"])
    programs: list[Annotated[Program, AfterValidator(_check_not_a_shell)]] = Field(min_length=1)
    helpers: list[AbsolutePath] = Field(default_factory=list)
    env: dict[EnvName, Annotated[Argument, AfterValidator(_check_template)]] = Field(default_factory=dict)
    limits: LimitOverrides = Field(default_factory=LimitOverrides)
    #: Takes the place of the manifest's, whole.
    egress: EgressPolicy | None = None
    #: Whether a file in a lasting folder may be launched. `helpers` alone never grants that.
    workspace_programs: bool = False
    #: The variables to which a dispatch may give values.
    dispatch_env: list[EnvName] = Field(default_factory=list)
    #: Whether /etc has all of the image's, or the host's packages' public settings. By default, only for an image.
    broad_etc: bool | None = None
    #: Whether it has /var/tmp and a generated /sys. By default, only for an image.
    standard_places: bool | None = None

    @property
    def has_broad_etc(self) -> bool:
        return self.image is not None if self.broad_etc is None else self.broad_etc

    @property
    def has_standard_places(self) -> bool:
        return self.image is not None if self.standard_places is None else self.standard_places

    @property
    def needs_amendment(self) -> bool:
        return self.workspace_programs or bool(self.dispatch_env) or self.has_broad_etc or self.has_standard_places

    @model_validator(mode="after")
    def _is_image_or_binds(self) -> Self:
        if self.image and (self.binds or self.optional_binds):
            message = "a runtime with an image shows nothing of the host; remove this, and put the files in the image"
            raise refuse("binds" if self.binds else "optionalBinds", message)
        return self

    def places(self, programs: list[str]) -> set[str]:
        """Every absolute path at which one of `programs` may be found: a bare name in each folder of `path`."""
        bare = {f"{folder}/{name}" for name in programs if "/" not in name for folder in self.path}
        return bare | {name for name in programs if "/" in name}


class OperationEntry(WireModel):
    handler: Id
    #: "read" shows the run's files in /workspace/input; "write" keeps what the operation leaves.
    workspace: Literal["read", "write", "read-write"]
    #: The first is the default.
    networks: list[Network] = Field(min_length=1)
    #: The default runtime, where it is not the manifest's.
    runtime: Id | None = None


class WorkspacePolicy(WireModel):
    max_entries: int = Field(default=20_000, ge=1, le=1_000_000)
    max_depth: int = Field(default=64, ge=1, le=255)
    stdio_flood_bytes: int = Field(default=256 * MIB, ge=MIB, le=TIB)


class StorePolicy(WireModel):
    max_bytes: DiskBytes = 1024 * MIB
    max_entries: int = Field(default=100_000, ge=1, le=1_000_000)
    results_max_bytes: int = Field(default=256 * MIB, ge=MIB, le=TIB)
    ttl_seconds: int = Field(default=86_400, ge=1, le=366 * 86_400)


class FolderPolicy(FolderLimits):
    #: The defaults of an operation on a lasting folder that launches no program, such as an upload or a removal.
    limits: LimitOverrides = Field(default_factory=LimitOverrides)


class SessionPolicy(WireModel):
    #: Each is the default, and the most that a dispatch may ask for.
    max_life_ms: TimeoutMs
    max_idle_ms: TimeoutMs
    #: The default for one call. Its ceiling is that of an operation's `timeoutMs`.
    call_timeout_ms: TimeoutMs
    #: The defaults of a session, where its runtime sets none.
    limits: LimitOverrides = Field(default_factory=LimitOverrides)


class Manifest(ExtendedModel):
    added_fields: ClassVar[tuple[str, ...]] = ("require_amendment", "folder", "session", "credentials")

    manifest_version: Version1
    default_runtime: Id
    limits: Limits
    ceilings: Limits
    workspace: WorkspacePolicy = Field(default_factory=WorkspacePolicy)
    store: StorePolicy = Field(default_factory=StorePolicy)
    egress: EgressPolicy = Field(default_factory=EgressPolicy)
    operations: dict[Id, OperationEntry]
    runtimes: dict[Id, Runtime]
    require_amendment: bool = False
    #: Without it, no run gets a lasting folder.
    folder: FolderPolicy | None = None
    #: Without it, no session is opened.
    session: SessionPolicy | None = None
    credentials: dict[Id, Credential] = Field(default_factory=dict)

    @property
    def egress_policies(self) -> dict[str, EgressPolicy]:
        """By the key that each has in the file."""
        own = {f"runtimes.{name}.egress": runtime.egress for name, runtime in self.runtimes.items() if runtime.egress}
        return {"egress": self.egress} | own

    @property
    def needs_amendment(self) -> bool:
        """Whether production may run this manifest only once the amendment to ADR-022 is cosigned."""
        if self.credentials or any(policy.rules for policy in self.egress_policies.values()):
            return True
        in_a_runtime = any(runtime.needs_amendment for runtime in self.runtimes.values())
        return self.require_amendment or self.folder is not None or self.session is not None or in_a_runtime

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        named = {f"operations.{op}.runtime": entry.runtime for op, entry in self.operations.items()}
        for field, name in (named | {"defaultRuntime": self.default_runtime}).items():
            if name is not None and name not in self.runtimes:
                raise refuse(field, f"there is no runtime {quoted(name)}; {suggest(name, self.runtimes)}")
        defaults = {"limits": self.limits} | {
            f"runtimes.{name}.limits": self.limits.overridden(runtime.limits) for name, runtime in self.runtimes.items()
        }
        if self.folder:
            defaults["folder.limits"] = self.limits.overridden(self.folder.limits)
        if self.session:
            defaults["session.limits"] = self.limits.overridden(self.session.limits)
            if self.session.limits.timeout_ms:
                raise refuse("session.limits.timeoutMs", "set session.maxLifeMs or session.callTimeoutMs instead")
            if self.session.call_timeout_ms > (most := self.ceilings.timeout_ms):
                raise refuse("session.callTimeoutMs", f"is above ceilings.timeoutMs of {most}; lower it or raise that")
        for field, limits in defaults.items():
            for name, ceiling in limits.above(self.ceilings).items():
                raise refuse(f"{field}.{name}", f"is above its ceiling of {ceiling}; lower it or raise that")
        return self


class Overlay(ExtendedModel):
    """Adds runtimes to a manifest, for the battery. Production refuses one."""

    added_fields: ClassVar[tuple[str, ...]] = ("folder", "session", "in_every_runtime", "credentials")

    overlay_version: Version1
    runtimes: dict[Id, Runtime]
    #: For a manifest that offers no lasting folder itself, or no session.
    folder: FolderPolicy | None = None
    session: SessionPolicy | None = None
    credentials: dict[Id, Credential] = Field(default_factory=dict)
    #: Those of `runtimes` whose programs are also offered inside each of the manifest's, under the name `inside` gives.
    in_every_runtime: list[Id] = Field(default_factory=list)


def inside(guest: str, runtime: str) -> str:
    """The name of `runtime` with the programs of the overlay's runtime `guest` in place of its own."""
    return f"{guest}--in--{runtime}"


@dataclass(frozen=True)
class LoadedManifest:
    """A manifest, with the hash of the exact bytes that it was read from."""

    manifest: Manifest
    source: str
    hash: str
    overlay_hash: str | None = None
    #: The manifest as its file has it, if an overlay has been added.
    without_overlay: Manifest | None = None
    #: The overlay's `inEveryRuntime`.
    guests: tuple[str, ...] = ()

    @property
    def needs_amendment(self) -> bool:
        """An overlay does not count, because production would run without it."""
        return (self.without_overlay or self.manifest).needs_amendment

    @classmethod
    def parse(cls, data: bytes, source: str) -> Self:
        return cls(Manifest.from_toml(data, source), source, digest(data))

    def with_overlay(self, data: bytes, source: str) -> "LoadedManifest":
        overlay = Overlay.from_toml(data, source)
        for name in overlay.runtimes.keys() & self.manifest.runtimes.keys():
            raise refuse(f"runtimes.{name}", "the manifest has this runtime; choose another name", source)
        for name in set(overlay.in_every_runtime) - overlay.runtimes.keys():
            raise refuse("inEveryRuntime", f"the overlay has no runtime {quoted(name)}; add it, or remove this", source)
        added: dict[str, object] = {
            "runtimes": self.manifest.runtimes | overlay.runtimes,
            "folder": self.manifest.folder or overlay.folder,
            "session": self.manifest.session or overlay.session,
        }
        for name in overlay.credentials.keys() & self.manifest.credentials.keys():
            raise refuse(f"credentials.{name}", "the manifest has this credential; choose another name", source)
        if overlay.credentials:
            added["credentials"] = self.manifest.credentials | overlay.credentials
        if overlay.session:
            entry = OperationEntry(handler="session", workspace="read-write", networks=["off", "proxy-only"])
            added["operations"] = {"session": entry} | self.manifest.operations
        checked = Manifest.from_wire(self.manifest.model_copy(update=added).to_wire(), source)
        guests = tuple(overlay.in_every_runtime)
        return LoadedManifest(checked, f"{self.source} with {source}", self.hash, digest(data), self.manifest, guests)
