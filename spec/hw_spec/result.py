"""What the supervisor answers: the outcome of one operation, and the evidence of its confinement."""

import base64
from typing import Annotated, Any, Literal

from pydantic import Strict

from hw_spec.dispatch import Network, OperationIds
from hw_spec.dsse import Envelope
from hw_spec.egress import EgressReport, ProxyEvidence
from hw_spec.hashing import Digest
from hw_spec.limits import AppliedLimits
from hw_spec.reasons import Reason, Status
from hw_spec.wire import Version1, WireModel

Mode = Literal["development", "qualification", "production"]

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
    reason: Literal["symlink", "special_file", "bad_name", "name_conflict"]


class Result(OperationIds):
    """Evidence about a sandbox is null when the operation ended before there was one to observe."""

    schema_version: Version1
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
    receipt: Envelope

    @property
    def stdout_bytes(self) -> bytes:
        return _exact(self.stdout, self.stdout_base64)

    @property
    def stderr_bytes(self) -> bytes:
        return _exact(self.stderr, self.stderr_base64)


def _exact(text: str, encoded: str | None) -> bytes:
    return text.encode() if encoded is None else base64.b64decode(encoded)
