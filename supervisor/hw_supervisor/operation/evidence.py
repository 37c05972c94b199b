"""The fields of a result, and of a session's opening, that say which build ran a sandbox and how it was confined."""

import contextlib
from typing import Any

import hw_spec
from hw_spec.reasons import Reason
from hw_spec.result import BACKENDS
from hw_supervisor import linux
from hw_supervisor.host.readiness import Clearance
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.values import Confinement
from hw_supervisor.policy.endings import Ending
from hw_supervisor.runtimes.catalog import Catalog


def unenforced(parts: Parts, has_folder: bool) -> list[str]:
    return sorted([*parts.unenforced, *(parts.disk.unenforced_on_folder if has_folder else ())])


def build(parts: Parts, catalog: Catalog, clearance: Clearance | None) -> dict[str, Any]:
    loaded = catalog.checked.loaded
    return {
        "sandboxBackend": BACKENDS[parts.config.mode],
        "supervisorVersion": hw_spec.__version__,
        "supervisorBuildId": parts.build_id,
        "capabilityShellHash": parts.natives["capability-shell"].hash,
        "operationManifestHash": loaded.hash,
        "manifestOverlayHash": loaded.overlay_hash,
        "adrHash": clearance.adr_hash if clearance else None,
        "amendmentHash": clearance.amendment_hash if clearance else None,
    }


def confinement(seen: Confinement | None) -> dict[str, Any]:
    """All null for an operation whose sandbox was never let go."""
    return {
        "bwrapVersion": seen and seen.bwrap.version,
        "bwrapPath": seen and str(seen.bwrap.binary.path),
        "bwrapHash": seen and seen.bwrap.binary.hash,
        "sandboxProfileHash": seen and seen.profile_hash,
        "seccompProfileHash": seen and seen.seccomp_hash,
        "runtimeHash": seen and seen.image,
        "effectiveNetwork": seen and seen.network,
        "proxy": seen and seen.proxy and seen.proxy.to_wire(),
        "hostUid": seen and seen.host_uid,
        "limits": seen and seen.limits.to_wire(),
    }


def landlock(seen: Confinement | None, ending: Ending | None) -> dict[str, Any]:
    """The gate refuses a sandbox without Landlock on a kernel that has it, so the rest describes what never ran."""
    if seen and (abi := seen.landlock_abi):
        return {"available": True, "enabled": True, "abi": abi, "rulesetApplied": True, "reason": None}
    absent = {"available": True, "enabled": False, "abi": None, "rulesetApplied": False, "reason": "apply_failed"}
    with contextlib.suppress(OSError):
        if not (offered := linux.landlock_abi()):
            return absent | {"available": False, "reason": "kernel_unsupported"}
        failed = ending is not None and ending.reason == Reason.LANDLOCK_FAILED
        return absent | {"abi": offered, "reason": "apply_failed" if failed else "not_launched"}
    return absent  # the kernel has the call, and refused it
