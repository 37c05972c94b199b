"""The one configuration file that both daemons read."""

import pwd
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, Field, model_validator

from hw_spec.dispatch import REQUEST_MAX_BYTES
from hw_spec.errors import refuse
from hw_spec.hashing import Digest
from hw_spec.limits import KIB, MIB
from hw_spec.names import AbsolutePath
from hw_spec.result import Mode
from hw_spec.text import quoted
from hw_spec.wire import ExtendedModel, Version1, WireModel, read_file

DEFAULT_CONFIG = Path("/etc/humanwork-sandbox/config.toml")
REQUEST_CEILING_BYTES = 64 * MIB
_PROXY_POOL = "169.254.128.0/17"


def _check_socket_path(path: str) -> str:
    if len(path.encode()) > 107:
        raise ValueError("the kernel limits a socket's path to 107 bytes; choose a shorter one")
    return path


def _check_pool(pool: str) -> str:
    network = IPv4Network(pool)
    if network.prefixlen > 30 or not network.subnet_of(IPv4Network(_PROXY_POOL)):
        raise ValueError(f"use {_PROXY_POOL}, or a part of it down to a /30")
    return pool


class SupervisorConfig(ExtendedModel):
    added_fields: ClassVar[tuple[str, ...]] = ("amendment", "amendment_cosign_file", "session_share_percent")

    mode: Mode = "production"
    root: AbsolutePath = "/var/lib/humanwork-sandbox"
    manifest: AbsolutePath | None = None
    manifest_overlay: AbsolutePath | None = None
    bwrap_path: AbsolutePath | None = None
    bwrap_version: str | None = None
    bwrap_hash: Digest | None = None
    cgroup_root: AbsolutePath | None = None
    signing_key: AbsolutePath | None = None
    adr: AbsolutePath | None = None
    cosign_file: AbsolutePath | None = None
    allowed_signers: AbsolutePath | None = None
    amendment: AbsolutePath | None = None
    amendment_cosign_file: AbsolutePath | None = None
    max_operations: int = Field(default=320, ge=1, le=2048)
    memory_capacity_bytes: Annotated[int, Field(ge=16 * MIB)] | None = None
    org_share_percent: int = Field(default=80, ge=1, le=100)
    session_share_percent: int = Field(default=75, ge=1, le=100)
    max_queued: int = Field(default=256, ge=0, le=4096)
    queue_wait_ms: int = Field(default=10_000, ge=0, le=600_000)
    stores_max_bytes: Annotated[int, Field(ge=MIB)] | None = None
    pool_size: int = Field(default=4, ge=0, le=64)
    drain_seconds: int = Field(default=30, ge=0, le=86_400)
    # systemd leaves the uids from 1879048192 to 2147352575 to others.
    first_uid: int = Field(default=1_900_000_000, ge=1000, le=2_147_000_000)
    uid_count: int = Field(default=4096, ge=1, le=65536)
    first_project_id: int = Field(default=1_900_000_000, ge=1, le=2_146_000_000)
    proxy_pool: Annotated[str, AfterValidator(_check_pool)] = _PROXY_POOL
    hangup_grace_ms: int = Field(default=2000, ge=0, le=600_000)
    cleanup_ttl_seconds: int = Field(default=3600, ge=1, le=604_800)

    @model_validator(mode="after")
    def _production_has_no_overlay(self) -> Self:
        if self.mode == "production" and self.manifest_overlay:
            raise refuse("manifestOverlay", "production refuses an overlay; remove it, or use qualification")
        return self


class WorkerConfig(WireModel):
    user: str | None = None
    host: str = "127.0.0.1"
    port: int = Field(default=8787, ge=1, le=65535)
    token_file: AbsolutePath | None = None
    request_max_bytes: int = Field(default=REQUEST_MAX_BYTES, ge=KIB, le=REQUEST_CEILING_BYTES)
    request_seconds: int = Field(default=10, ge=1, le=600)
    idle_seconds: int = Field(default=60, ge=1, le=3600)
    max_connections: int = Field(default=4096, ge=1, le=65536)
    tls_certificate: AbsolutePath | None = None
    tls_key: AbsolutePath | None = None

    @model_validator(mode="after")
    def _tls_has_both_halves(self) -> Self:
        if bool(self.tls_certificate) != bool(self.tls_key):
            raise refuse("tlsKey" if self.tls_certificate else "tlsCertificate", "TLS needs both keys; add this one")
        return self

    def account(self) -> tuple[int, int] | None:
        """The uid and gid of `user`, which is a name or a number."""
        if self.user is None:
            return None
        try:
            if self.user.isascii() and self.user.isdigit() and int(self.user) < 2**31:
                ids = int(self.user), int(self.user)
            else:
                ids = pwd.getpwnam(self.user)[2:4]
        except (KeyError, ValueError):
            raise refuse("worker.user", f"there is no user {quoted(self.user)}; create it") from None
        if 0 in ids:
            raise refuse("worker.user", "the worker never serves as root; name an unprivileged user")
        return ids


class Config(WireModel):
    config_version: Version1
    socket: Annotated[AbsolutePath, AfterValidator(_check_socket_path)] = "/run/humanwork-sandbox/supervisor.sock"
    supervisor: SupervisorConfig = Field(default_factory=SupervisorConfig)
    worker: WorkerConfig = Field(default_factory=WorkerConfig)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.from_toml(read_file(path), str(path))
