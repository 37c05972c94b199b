"""The versions of the wire format, and the one place where a version 1 result is derived from the newest.

A released verifier rejects any field or reason that it does not know, so version 1 never changes. A field that
`Result` gains belongs to version 2, because it is not in `VERSION_1_FIELDS`. A new reason names its version 1
equivalent in its row of `Reason`, and a new egress reason has a row in `NEW_EGRESS_REASONS`.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from hw_spec.egress import NEW_EGRESS_REASONS
from hw_spec.reasons import NEW_REASONS

NEWEST = 2
# Not Literal[1, 2], which `true` and `1.0` would satisfy.
SchemaVersion = Annotated[int, Field(ge=1, le=NEWEST)]

# fmt: off
VERSION_1_FIELDS = frozenset({
    "orgId", "runId", "opId", "schemaVersion", "mode", "status", "reason", "message", "durationMs", "exitCode",
    "signal", "stdout", "stderr", "stdoutBase64", "stderrBase64", "stdoutTruncated", "stderrTruncated", "payload",
    "outputs", "skippedOutputs", "skippedOutputCount", "storeId", "inputHash", "usage", "sandboxBackend",
    "supervisorVersion", "supervisorBuildId", "bwrapVersion", "bwrapPath", "bwrapHash", "capabilityShellHash",
    "operationManifestHash", "manifestOverlayHash", "sandboxProfileHash", "seccompProfileHash", "dispatchHash",
    "requestedNetwork", "effectiveNetwork", "proxy", "egress", "hostUid", "limits", "unenforced", "landlock",
    "cleanup", "cleanupRetry", "adrHash", "receipt",
})
# fmt: on
#: The lists in a result's `egress` whose items have a reason.
EGRESS_LISTS = ("allowed", "refused")


def in_version(result: Mapping[str, Any], version: int) -> dict[str, Any]:
    """A copy of `result`, which is in the newest wire form, as `version` says it. Sign the copy, not the original.

    In version 1, a new reason becomes its released equivalent, and `message` names the new one. A success can have no
    message, so there the name of a new egress reason is lost. Every other value is passed on without being read.
    """
    if version not in range(1, NEWEST + 1):
        raise ValueError(f"there is no schemaVersion {version}; use 1 to {NEWEST}")
    if version == NEWEST:
        return {**result, "schemaVersion": version}
    old = {name: value for name, value in result.items() if name in VERSION_1_FIELDS}
    old["schemaVersion"] = version
    if equivalent := NEW_REASONS.get(old["reason"]):
        old |= {"status": equivalent.status, "reason": equivalent.value}
        old["message"] = f"{result['reason']}: {result['message']}"
    if egress := old["egress"]:
        old["egress"] = egress | {name: [_host_in_version_1(host) for host in egress[name]] for name in EGRESS_LISTS}
        new = {host["reason"] for name in EGRESS_LISTS for host in egress[name]} & NEW_EGRESS_REASONS.keys()
        if new and old["message"]:
            old["message"] += f" (the proxy's exact reasons: {', '.join(sorted(new))})"
    return old


def _host_in_version_1(host: dict[str, Any]) -> dict[str, Any]:
    return host | {"reason": NEW_EGRESS_REASONS.get(host["reason"], host["reason"])}
