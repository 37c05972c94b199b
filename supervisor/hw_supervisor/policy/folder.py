"""What a lasting folder may hold, and what an operation is told when it holds something else."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal, NamedTuple

from hw_spec.limits import FolderLimits
from hw_spec.reasons import Reason
from hw_spec.text import quoted
from hw_spec.tree import Change
from hw_supervisor.policy.caps import CAP_MARGIN_BYTES, INODE_MARGIN
from hw_supervisor.policy.endings import Ending

Fault = Literal["too_large", "too_many", "too_deep", "unreadable"]
#: How a sandbox has the folder mounted.
Access = Literal["read", "write"]


class FolderUse(Enum):
    """What a kind of operation does with its run's lasting folder."""

    NONE = auto()
    #: It gets the folder read-only.
    READS = auto()
    #: It adds nothing, so it succeeds on a folder that is full or cannot be hashed.
    TIDIES = auto()
    #: Our own code adds to it, and stays within the room that it was told of.
    STORES = auto()
    #: A program may do anything in it, so its size is watched.
    ANYTHING = auto()

    @property
    def adds(self) -> bool:
        return self in (FolderUse.STORES, FolderUse.ANYTHING)

    def access(self, may_write: bool) -> Access | None:
        """`may_write` is what the manifest grants the operation."""
        if self is FolderUse.NONE:
            return None
        return "write" if may_write and self is not FolderUse.READS else "read"


class FolderCaps(NamedTuple):
    #: The manifest's, and the same as this dispatch has narrowed them.
    ceiling: FolderLimits
    limits: FolderLimits


class Size(NamedTuple):
    bytes: int
    entries: int

    @classmethod
    def of(cls, limits: FolderLimits) -> "Size":
        return cls(limits.max_bytes, limits.max_entries)

    def exceeds(self, other: "Size") -> bool:
        return self.bytes > other.bytes or self.entries > other.entries

    def at_least(self, other: "Size") -> "Size":
        return Size(max(self.bytes, other.bytes), max(self.entries, other.entries))

    def with_margin(self) -> "Size":
        """Where the kernel refuses. A folder that has been filled that far can still be hashed."""
        return Size(self.bytes + CAP_MARGIN_BYTES, self.entries + INODE_MARGIN)


@dataclass(frozen=True)
class Scan:
    """One look at every entry of a folder."""

    #: The room that it takes on the disk, and the length of all its files.
    size: Size
    length_bytes: int
    #: None if there is a fault. `subject` is then the path that is to blame.
    hash: str | None
    fault: Fault | None
    subject: str
    #: The tree of the last scan that had no fault, if that is known, and the first changes since then.
    previous_hash: str | None
    changes: tuple[Change, ...]
    change_count: int


@dataclass(frozen=True)
class Found:
    """The folder as an operation finds it."""

    scan: Scan
    limits: FolderLimits
    #: True if the stores' budget, and not the folder's own cap, sets `limits`.
    is_short_of_budget: bool

    @property
    def room(self) -> Size:
        size = self.scan.size
        return Size(max(0, self.limits.max_bytes - size.bytes), max(0, self.limits.max_entries - size.entries))

    def full(self, entries: int) -> Ending:
        """`entries` is how many the folder has, or would have. The budget is never to blame for too many."""
        if self.is_short_of_budget and entries <= self.limits.max_entries:
            advice = "Remove files from this run's folder, close runs that are done, or use another worker."
            return Ending(
                Reason.HOST_DISK_FULL, f"This worker's runs, or this org's, keep all that it allows. {advice}"
            )
        return Ending(
            Reason.FOLDER_FULL,
            f"The run's folder may hold {self.limits.max_bytes} bytes in {self.limits.max_entries} files and folders. "
            "Nothing that was in it is lost. Make room with remove().",
        )

    def require_room(self, size_bytes: int) -> None:
        """For one new file, which exists for a moment beside the one that it replaces."""
        self.require_hash()
        if size_bytes > self.room.bytes or not self.room.entries:
            raise self.full(self.scan.size.entries + 1)
        if ending := self.objection(replace(self.scan, length_bytes=self.scan.length_bytes + size_bytes)):
            raise ending

    def require_hash(self) -> None:
        if ending := self.unhashable(self.scan):
            raise ending

    def objection(self, scan: Scan) -> Ending | None:
        """Why an operation that adds to the folder may not leave it like this, if it may not."""
        if scan.fault is None and scan.size.exceeds(Size.of(self.limits)):
            return self.full(scan.size.entries)
        if scan.fault is None and scan.length_bytes > self.limits.max_bytes:
            return self.unhashable(replace(scan, fault="too_large"))
        return self.unhashable(scan)

    def unhashable(self, scan: Scan) -> Ending | None:
        """Why a scan of this folder has no hash, if it has none."""
        subject, most = quoted(scan.subject), self.limits.max_bytes
        match scan.fault:
            case "too_large" if scan.size.bytes <= most:
                cause = f"The folder's files are longer than {most} bytes together, and {subject} is the longest"
                rule = "a sparse file, and each hard link, counts at its full length"
                return Ending(Reason.FOLDER_FILE_TOO_LARGE, f"{cause}; {rule}. Remove it with remove().")
            case "too_large" | "too_many":
                return self.full(scan.size.entries)
            case "too_deep":
                top = quoted(scan.subject.partition("/")[0])
                cause = f"A path in {top} has more than 128 levels or 4000 bytes, so the folder cannot be hashed"
                return Ending(Reason.FOLDER_TOO_DEEP, f"{cause}. Remove it with remove().")
            case "unreadable":
                cause = f"The mode of {subject} keeps its owner out, so the folder cannot be hashed"
                return Ending(Reason.FOLDER_UNREADABLE, f"{cause}. Give it u+rx, or remove() it or a folder above it.")
        return None


def tree_changed() -> Ending:
    return Ending(
        Reason.TREE_CHANGED,
        "expectTreeHash: the folder has changed since the result that gave this hash, so nothing ran. Fetch the result "
        "of the operation that changed it, or take the folder as it is with accept_tree().",
    )
