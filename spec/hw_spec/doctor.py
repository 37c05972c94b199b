"""What `hw-supervisor doctor --json` prints."""

from typing import ClassVar, Literal

from hw_spec.hashing import Digest
from hw_spec.result import Mode
from hw_spec.wire import ExtendedModel, Version1, WireModel


class Check(WireModel):
    #: The blocker's name, should the check fail.
    name: str
    #: The modes that take no operation while it fails.
    modes: list[Mode]
    requirement: str
    problem: str | None
    fix: str | None
    ok: bool


class ModeStatus(WireModel):
    ready: bool
    blockers: list[str]


class Hashes(WireModel):
    """What a supervisor with this configuration would name in its results. Null for what is missing."""

    supervisor_build_id: Digest
    operation_manifest_hash: Digest
    manifest_overlay_hash: Digest | None
    seccomp_profile_hash: Digest | None
    bwrap_hash: Digest | None
    native_programs: dict[str, Digest]


class DoctorRecord(ExtendedModel):
    added_fields: ClassVar[tuple[str, ...]] = ("runtimes",)

    doctor_version: Version1
    mode: Mode
    ready: bool
    cutover: Literal["GO", "NO_GO"]
    blockers: list[str]
    modes: dict[Mode, ModeStatus]
    checks: list[Check]
    hashes: Hashes
    #: The manifest's own, each with the digest of its image, or null if it binds host folders.
    runtimes: dict[str, Digest | None] | None = None
