"""A sandbox's profile: bwrap's arguments, with every mount and Landlock rule.

A profile names no operation, which is what allows a sandbox to be started before its operation arrives.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from hw_spec.hashing import canonical_digest
from hw_spec.tree import FOLDER_PATH
from hw_supervisor.policy.caps import CAP_MARGIN_BYTES, whole_blocks
from hw_supervisor.policy.folder import Access

SANDBOX_UID = 1000
HOME = "/workspace/tmp/home"
HOSTNAME = "sandbox"
TMPFS_PATHS = ("/tmp", "/workspace/tmp", "/dev/shm")
#: Descriptor 3 is the control socket, 4 is the gate, and 6 is the filter that sandbox-init attaches.
SECCOMP_FD = 5
#: In a slot, until bwrap has followed it: the link to the run's lasting folder.
FOLDER_LINK = "input/run"
#: A slot's `etc` is a link into its catalog's folder, so this leads bwrap there with no host path in the profile.
CATALOG = "etc/.."

#: The files of /etc that every sandbox has.
ETC_FILES = {
    # No process can be root or nobody. Archives name root, and the kernel shows the host's files as nobody's.
    "passwd": f"sandbox:x:{SANDBOX_UID}:{SANDBOX_UID}:Sandbox:{HOME}:/bin/sh\n"
    "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n",
    "group": f"sandbox:x:{SANDBOX_UID}:\nroot:x:0:\nnogroup:x:65534:\n",
    "nsswitch.conf": "".join(f"{db}: files\n" for db in ("passwd", "group", "hosts", "protocols", "services")),
    "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
    # The run's files in /workspace/input have another owner, which git would distrust.
    "gitconfig": "[user]\nname = Sandbox\nemail = sandbox@localhost\n[safe]\ndirectory = *\n",
}

_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup"),
    *("--disable-userns", "--new-session", "--die-with-parent", "--as-pid-1", "--clearenv"),
    *("--cap-drop", "ALL", "--seccomp", str(SECCOMP_FD)),
    *("--uid", str(SANDBOX_UID), "--gid", str(SANDBOX_UID), "--hostname", HOSTNAME),
)


@dataclass(frozen=True, order=True)
class Bind:
    """`source` is the real host path that was checked; `target` is the name the runtime used."""

    target: str
    source: str


@dataclass(frozen=True)
class RuntimeRoot:
    """A runtime as this host can provide it. The one with no name binds nothing."""

    name: str | None = None
    binds: tuple[Bind, ...] = ()
    links: tuple[Bind, ...] = ()
    copies: tuple[Bind, ...] = ()
    #: Empty ones, which need no mount.
    folders: tuple[str, ...] = ()
    #: The image's digest.
    image: str | None = None
    has_standard_places: bool = False
    #: The runtime whose /etc it shares.
    etc_of: str | None = None
    #: More of /etc, by path: the bytes of a file, or the target of a link.
    settings: Mapping[str, bytes | str] = field(default_factory=dict, compare=False)

    @property
    def etc_name(self) -> str:
        return "etc" if self.name is None else f"etc-{self.etc_of or self.name}"


@dataclass(frozen=True)
class Profile:
    #: bwrap starts in the slot, so relative sources name the slot's folders.
    arguments: tuple[str, ...]
    #: The folder of the catalog that becomes /etc.
    etc_name: str
    hash: str
    #: What it was built from.
    runtime: str | None
    workspace_max_bytes: int
    #: How many its /sys lists. None if it has no /sys.
    processors: int | None
    image: str | None
    tmpfs_count: int


def sys_name(processors: int) -> str:
    """The folder of the catalog that becomes /sys."""
    return f"sys-{processors}"


@lru_cache(maxsize=256)
def build(
    root: RuntimeRoot,
    copies_hash: str | None,
    workspace_max_bytes: int,
    folder: Access | None,
    processors: int | None = None,
) -> Profile:
    """`copies_hash` covers what was copied into this runtime's /etc. It is None if nothing was."""
    tmpfs = (*TMPFS_PATHS, "/var/tmp") if root.has_standard_places else TMPFS_PATHS
    size = str(whole_blocks(workspace_max_bytes) + CAP_MARGIN_BYTES)
    mounts = ["--proc", "/proc", "--dev", "/dev"]
    # An image's /var comes before the tmpfs in it, and a bind from the host's /var/tmp after.
    for bind in root.binds:
        mounts += ["--ro-bind", bind.source, bind.target] if bind.target == "/var" else []
    for path in tmpfs:
        mounts += ["--size", size, "--tmpfs", path]
    mounts += ["--dir", HOME, "--ro-bind", "etc", "/etc", "--ro-bind", "bin", "/runtime/bin"]
    mounts += ["--ro-bind", "input", "/workspace/input"]
    mounts += ["--bind", "output", "/workspace/output", "--bind", "logs", "/workspace/logs"]
    if folder:
        mounts += ["--bind" if folder == "write" else "--ro-bind", FOLDER_LINK, FOLDER_PATH]
    if processors:
        mounts += ["--ro-bind", f"{CATALOG}/{sys_name(processors)}", "/sys"]
    for bind in root.binds:
        mounts += ["--ro-bind", bind.source, bind.target] if bind.target != "/var" else []
    for path in root.folders:
        mounts += ["--dir", path]
    # Last, so that no mount goes through one.
    for link in root.links:
        mounts += ["--symlink", link.source, link.target]
    # bwrap leaves both writable, and without a size.
    mounts += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]

    rules = {
        "--list": ["/"],
        "--read": ["/etc", "/proc", *(["/sys"] if processors else [])],
        "--device": ["/dev"],
        "--run": ["/runtime/bin", "/workspace/input", *(bind.target for bind in root.binds)],
        "--write": ["/workspace/output", "/workspace/logs", *tmpfs],
        "--show": ["/proc/self/ns/net", "/proc", *tmpfs],
    }
    if folder:
        rules["--write" if folder == "write" else "--run"].append(FOLDER_PATH)
    init = [
        "/runtime/bin/sandbox-init",
        *(word for flag, paths in rules.items() for path in paths for word in (flag, path)),
    ]
    arguments = (*_ISOLATION, *mounts, "--", *init, "--", "/runtime/bin/capability-shell", "--protocol=json")
    described = {"bwrap": arguments, "etc": ETC_FILES, "copies": copies_hash}
    shape = root.name, workspace_max_bytes, processors
    return Profile(arguments, root.etc_name, canonical_digest(described), *shape, root.image, len(tmpfs))
