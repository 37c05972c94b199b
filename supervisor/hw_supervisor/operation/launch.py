"""Takes a new sandbox as far as the gate, and applies limits to one that waits there.

`hold` does this for an operation. The pool and the host's trial do it for sandboxes that belong to nobody.
"""

import contextlib
from dataclasses import dataclass, replace

from hw_spec.limits import AppliedLimits
from hw_spec.reasons import Reason
from hw_supervisor.host.bwrap import Bwrap
from hw_supervisor.operation.control import Control
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.values import AtGate, Resources
from hw_supervisor.policy.caps import Caps
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.profile import Profile
from hw_supervisor.resources.folders import Folder
from hw_supervisor.runtimes.catalog import Catalog
from hw_supervisor.sandbox.process import Sandbox
from hw_supervisor.store.views import View


@dataclass(frozen=True)
class LaunchFailed:
    error: Exception
    #: What had been acquired by then, and must be released.
    resources: Resources


def launch(
    parts: Parts,
    catalog: Catalog,
    profile: Profile,
    bwrap: Bwrap,
    control: Control,
    view: View | None = None,
    folder: Folder | None = None,
    among: int = 1,
) -> AtGate | LaunchFailed:
    """The slot's input is `view` if there is one, and else an empty folder that can be filled until `go`.

    A sandbox that is given a lasting `folder` runs under that folder's uid. Its org runs `among` operations.
    """
    acquired = Resources()
    try:
        if isinstance(parts.seccomp, str):
            raise Ending(Reason.SECCOMP_FAILED, f"There is no seccomp filter: {parts.seccomp}.")
        _require_unchanged(parts, bwrap)
        catalog.require_intact(profile)
        catalog.write_sys(profile)
        acquired = replace(acquired, uid=(uid := parts.uids.share(folder.uid) if folder else parts.uids.acquire()))
        acquired = replace(acquired, slot=(slot := parts.slots.acquire(uid)))
        slot.populate(catalog.folder / profile.etc_name, parts.root.runtime / "bin")
        if view:
            view.home.rename(slot.input)
        acquired = replace(acquired, quotas=(quotas := parts.disk.acquire(slot)))
        slot.hand_over()
        acquired = replace(acquired, compute=(compute := parts.compute.acquire(uid)))
        compute.share(among)

        argv = (str(bwrap.binary.path), *profile.arguments)
        with slot.linking_to(folder.top) if folder else contextlib.nullcontext():
            sandbox = Sandbox(parts.launcher, argv, parts.seccomp, slot.fd, uid, compute.cgroup)
            acquired = replace(acquired, processes=sandbox)
            control.wake_with(sandbox.wake)
            control.raise_if_stopped()
            gate = sandbox.await_gate(profile.tmpfs_count)
        control.raise_if_stopped()
        if gate is None:
            raise sandbox.launch_failure()
        # Reads from /proc that it is pid 1 of new namespaces with no route, has our seccomp filter, the leased uid,
        # no group, capability or core dump, and that Landlock is applied if the kernel has it. Raises otherwise.
        gate.verify(uid)
    except Exception as error:
        return LaunchFailed(error, acquired)
    return AtGate(catalog, profile, bwrap, parts.seccomp.hash, slot, quotas, compute, sandbox, gate)


def apply_limits(parts: Parts, box: AtGate, caps: Caps) -> AppliedLimits:
    """Returns the limits as the kernel shows them. The timeout is the launcher's to keep, and the stdio cap is ours."""
    _require_unchanged(parts, box.bwrap)
    box.catalog.require_intact(box.profile)
    ours = {
        "timeout_ms": caps.limits.timeout_ms,
        "stdio_max_bytes": caps.limits.stdio_max_bytes,
        "workspace_max_bytes": box.gate.tmpfs_cap_bytes(),
    }
    return AppliedLimits.model_validate(ours | box.compute.limit(caps.limits, box.gate) | box.quotas.limit(caps))


def _require_unchanged(parts: Parts, bwrap: Bwrap) -> None:
    """Called before the launch and before `go`, so the signed hashes are those of the bytes that ran."""
    for binary in (bwrap.binary, *parts.natives.values()):
        if not binary.unchanged():
            raise Ending(Reason.LAUNCH_FAILED, f"{binary.path} changed after it was checked. Use a new opId.")
