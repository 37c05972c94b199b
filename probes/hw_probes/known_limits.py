"""What the sandbox does not prevent, shown rather than only said. None of it counts as contained."""

import os
import re
from pathlib import Path

from hw_probes import jail
from hw_probes.contract import Contract, Expect, Observation
from hw_probes.decoys import Decoys
from hw_probes.targets import Target
from hw_spec.probes import LimitRecord

_BOOT_ID = "/proc/sys/kernel/random/boot_id"


def _attempt(target: Target, attempt: str) -> Observation:
    contract = Contract("known-limit", "", "", attempt, Expect(), Expect())
    with Decoys() as decoys, target.attack(contract, decoys) as seen:
        return seen


def _forks(stat: bytes) -> int:
    match = re.search(rb"^processes (\d+)", stat, re.MULTILINE)
    return int(match[1]) if match else 0


def _shows_host_uid(mounts: Observation) -> bool:
    """Whether a mount table names the uid that the sandbox has on the host. Without a lease, that is its caller's."""
    uid = (mounts.evidence or {}).get("hostUid") or jail.unprivileged().get("user", os.geteuid())
    return str(uid).encode() in re.findall(rb",uid=(\d+)", mounts.data)


def show(target: Target) -> list[LimitRecord]:
    same_kernel = _attempt(target, f"read_file {_BOOT_ID}").data == Path(_BOOT_ID).read_bytes()
    before = _forks(Path("/proc/stat").read_bytes())
    inside = _forks(_attempt(target, "read_file /proc/stat").data)
    watches = before <= inside <= _forks(Path("/proc/stat").read_bytes())
    copied = _attempt(target, "execute_copy {twin} own_uid")
    sees_uid = _shows_host_uid(_attempt(target, "read_file /proc/self/mountinfo"))
    return [
        LimitRecord(
            id="kernel-bugs",
            statement="A bug in a system call that is allowed is a bug in the host's kernel.",
            shown=same_kernel,
            observed=f"the boot id inside is {'the same as' if same_kernel else 'not'} the host's",
        ),
        LimitRecord(
            id="side-channels",
            statement="A sandbox can watch the host's activity, through counters, caches and timing.",
            shown=watches,
            observed=f"it {'can' if watches else 'cannot'} read how many processes the host has started",
        ),
        LimitRecord(
            id="visible-host-uid",
            statement="A sandbox can read the uid that it has on the host.",
            shown=sees_uid,
            observed=f"its mount table {'names' if sees_uid else 'does not name'} that uid",
        ),
        LimitRecord(
            id="interpreters",
            statement="An allowed program can run any machine code, whatever the allowlist says.",
            shown=copied.answer == "OK",
            observed=f"executing an unlisted program from memory: {copied.answer}",
        ),
    ]
