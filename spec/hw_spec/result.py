"""What the supervisor answers: the outcome of one operation, and the evidence of its confinement."""

import base64
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import Field, SerializerFunctionWrapHandler, Strict, model_serializer
from pydantic.alias_generators import to_camel, to_snake

from hw_spec.credentials import CredentialUse
from hw_spec.denials import DENIALS_MAX, Denial
from hw_spec.dispatch import Network, OperationIds
from hw_spec.dsse import Envelope
from hw_spec.egress import EgressReport, ProxyEvidence
from hw_spec.hashing import Digest
from hw_spec.limits import AppliedLimits, FolderLimits
from hw_spec.reasons import Reason, Status
from hw_spec.tree import Change, TreeHash
from hw_spec.versions import VERSION_1_FIELDS, SchemaVersion, in_version
from hw_spec.wire import WireModel

Mode = Literal["development", "qualification", "production"]

#: RFC 3339, in UTC, to the millisecond.
Moment = Annotated[str, Field(pattern=r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}\.[0-9]{3}Z$")]

BACKENDS: dict[Mode, str] = {
    "development": "linux-bwrap-supervisor-dev",
    "qualification": "linux-bwrap-supervisor-qualification",
    "production": "linux-bwrap-supervisor",
}


class Landlock(WireModel):
    available: bool
    enabled: bool
    abi: int | None
    ruleset_applied: bool
    reason: Literal["kernel_unsupported", "apply_failed", "not_launched"] | None


class Cleanup(WireModel):
    """Each flag comes from a check that the thing is gone. What was never held counts as released."""

    process_tree_reaped: bool
    cgroup_killed: bool
    cgroup_removed: bool
    workspace_torn_down: bool
    quota_released: bool

    @property
    def complete(self) -> bool:
        return self.process_tree_reaped and self.cgroup_removed and self.workspace_torn_down and self.quota_released


class CleanupRetry(WireModel):
    """A cleanup that failed, and that the supervisor goes on trying for `ttlSeconds`."""

    cause: str
    ttl_seconds: int


class Usage(WireModel):
    """Null where the mode cannot measure it."""

    cpu_time_us: int | None = None
    cpu_throttled_us: int | None = None
    memory_peak_bytes: int | None = None
    pids_peak: int | None = None
    io_read_bytes: int | None = None
    io_write_bytes: int | None = None


class Output(WireModel):
    path: str
    size_bytes: int
    sha256: Digest


class SkippedOutput(WireModel):
    path: str
    reason: Literal["symlink", "special_file", "bad_name", "name_conflict", "not_lasting"]


class SessionEnd(WireModel):
    """Where a session's chain of call receipts ends. Both hashes are null if it took no call."""

    call_count: int
    last_call_hash: Digest | None
    last_receipt_hash: Digest | None


class Result(OperationIds):
    """Evidence about a sandbox is null when the operation ended before there was one to observe."""

    schema_version: SchemaVersion
    mode: Mode
    status: Status
    reason: Annotated[Reason, Strict(False)] | None
    message: str | None
    duration_ms: int

    # From inside the sandbox: reported, and not evidence.
    exit_code: int | None
    signal: int | None
    stdout: str
    stderr: str
    stdout_base64: str | None = None
    stderr_base64: str | None = None
    stdout_truncated: bool
    stderr_truncated: bool
    payload: dict[str, Any] | None

    outputs: list[Output]
    skipped_outputs: list[SkippedOutput]
    skipped_output_count: int
    store_id: str | None
    input_hash: Digest | None
    usage: Usage

    sandbox_backend: str
    supervisor_version: str
    supervisor_build_id: Digest
    bwrap_version: str | None
    bwrap_path: str | None
    bwrap_hash: Digest | None
    capability_shell_hash: Digest
    operation_manifest_hash: Digest
    manifest_overlay_hash: Digest | None
    sandbox_profile_hash: Digest | None
    seccomp_profile_hash: Digest | None
    dispatch_hash: Digest
    requested_network: Network
    effective_network: Network | None
    proxy: ProxyEvidence | None
    egress: EgressReport | None
    host_uid: int | None
    limits: AppliedLimits | None
    unenforced: list[str]
    landlock: Landlock
    cleanup: Cleanup
    cleanup_retry: CleanupRetry | None
    #: The ADR-022 whose cosign opened production. Null in the other modes.
    adr_hash: Digest | None

    # Only in version 2. Each has a default, which is its value in a version 1 result.
    #: The amendment whose cosign opened production. Null in the other modes, and if the manifest does not need it.
    amendment_hash: Digest | None = None
    #: The lasting folder as the operation found it, and as it left it. Each is null if it was not looked at.
    tree_hash_before: TreeHash | None = None
    tree_hash_after: TreeHash | None = None
    #: The first differences between the two, and how many more there are. Null unless both are true hashes.
    changes: list[Change] | None = None
    changes_omitted: int | None = None
    #: What the folder could hold during an operation that was free to add to it.
    folder_limits: FolderLimits | None = None
    #: Only for an operation that was opened as a session.
    session: SessionEnd | None = None
    #: The digest of the image that its program ran in. Null for a runtime that binds host folders, and without one.
    runtime_hash: Digest | None = None
    #: Where the proxy sent the credentials. Null if the dispatch asked for none, or there is no `egress`.
    credentials: list[CredentialUse] | None = None
    #: The system calls that the filter refused. Null if the operation may have run, and they are not known.
    denials: Annotated[list[Denial], Field(max_length=DENIALS_MAX)] | None = None
    #: When the host signed this result, and a number that rises with each result that its key signs.
    finished_at: Moment | None = None
    sequence: Annotated[int, Field(ge=1)] | None = None

    receipt: Envelope

    # With a return type, pydantic would publish that type as the model's JSON Schema.
    @model_serializer(mode="wrap")
    def _without_newer_fields(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        fields = dump(self)
        if self.schema_version == 1:
            for name in NEW_FIELDS:
                fields.pop(name, None)
                fields.pop(to_snake(name), None)
        return fields

    def to_wire(self) -> dict[str, Any]:
        return in_version(super().to_wire(), self.schema_version)

    def to_json(self) -> bytes:
        return pydantic_core.to_json(self.to_wire())

    @property
    def stdout_bytes(self) -> bytes:
        return _exact(self.stdout, self.stdout_base64)

    @property
    def stderr_bytes(self) -> bytes:
        return _exact(self.stderr, self.stderr_base64)


#: The wire names of the fields that version 1 lacks.
NEW_FIELDS = tuple(name for name in map(to_camel, Result.model_fields) if name not in VERSION_1_FIELDS)


def _exact(text: str, encoded: str | None) -> bytes:
    """A stream's bytes. The base64 form is there only if they are not UTF-8."""
    return text.encode() if encoded is None else base64.b64decode(encoded)
