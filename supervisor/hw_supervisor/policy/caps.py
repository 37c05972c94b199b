"""The caps on what one operation may leave in its workspace."""

from dataclasses import dataclass
from typing import Literal

from hw_spec.limits import MIB, Limits
from hw_spec.manifest import WorkspacePolicy
from hw_spec.reasons import Reason
from hw_supervisor.linux import BLOCK_BYTES
from hw_supervisor.policy.endings import Ending, over_limit

#: The folders of /workspace that are on the disk, and are exported.
Tree = Literal["output", "logs"]
TREES: tuple[Tree, ...] = ("output", "logs")

#: Hard limits lie this far above the caps. A refused write can leave usage below its limit, so
#: only usage that may pass the cap shows that a program tried to.
CAP_MARGIN_BYTES, INODE_MARGIN = MIB, 16


def whole_blocks(size: int) -> int:
    """Rounded down, because the kernel would round it up."""
    return size - size % BLOCK_BYTES


@dataclass(frozen=True)
class Caps:
    limits: Limits
    workspace: WorkspacePolicy

    def max_bytes(self, tree: Tree) -> int:
        return self.limits.workspace_output_max_bytes if tree == "output" else self.limits.workspace_logs_max_bytes

    def too_large(self, tree: Tree) -> Ending:
        reason = Reason.WORKSPACE_OUTPUT_LIMIT if tree == "output" else Reason.WORKSPACE_LOGS_LIMIT
        return over_limit(reason, self.limits)

    def too_many(self, tree: Tree) -> Ending:
        excess = f"holds more than {self.workspace.max_entries} files and folders"
        return _unwieldy(Reason.WORKSPACE_TOO_MANY_FILES, tree, excess)

    def too_deep(self, tree: Tree) -> Ending:
        return _unwieldy(Reason.WORKSPACE_TOO_DEEP, tree, f"is more than {self.workspace.max_depth} levels deep")


def _unwieldy(reason: Reason, tree: Tree, excess: str) -> Ending:
    return Ending(reason, f"/workspace/{tree} {excess}: work in /tmp, and leave an archive instead.")
