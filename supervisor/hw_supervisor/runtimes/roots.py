"""Works out each runtime as this host provides it: its part of the sandbox's root, its PATH and its environment."""

import glob
import os
from dataclasses import replace
from pathlib import Path

from hw_spec.errors import refuse
from hw_spec.limits import LimitOverrides, Limits
from hw_spec.manifest import Runtime
from hw_supervisor.policy import proxy_settings, shell_call
from hw_supervisor.policy.profile import CATALOG, ETC_FILES, Bind, RuntimeRoot
from hw_supervisor.runtimes import package_settings
from hw_supervisor.runtimes.binds import ALWAYS_BOUND, ALWAYS_COPIED, MountPolicy
from hw_supervisor.runtimes.images import Image

#: On a merged-/usr host these are links into /usr.
_TOP_LINKS = ("/bin", "/lib", "/lib32", "/lib64", "/sbin")
_STANDARD_SETTINGS: dict[str, bytes | str] = {
    "/etc/localtime": "/usr/share/zoneinfo/Etc/UTC",
    "/etc/mtab": "/proc/self/mounts",
    "/etc/timezone": b"Etc/UTC\n",
}
#: A container engine puts its own in place of these, so an image's are those of the machine that built it.
_NOT_FROM_AN_IMAGE = {"hostname", "resolv.conf", *ETC_FILES}
#: An image's lines are added to these generated files.
_EXTENDED = ("gitconfig", "group", "passwd")
_OWN_VARIABLES = ("HOME", "HOSTNAME", "PATH", "TMPDIR", "USER")
#: Where a guest's binds appear, since an image may have no room for them at their own place.
_GUEST = "/runtime/guest"


def of_binds(name: str, runtime: Runtime, policy: MountPolicy, source: str) -> RuntimeRoot:
    binds = set(policy.binds(name, runtime, source))
    if runtime.has_standard_places and any(bind.target == "/var/tmp" for bind in binds):
        raise refuse(f"runtimes.{name}", "with standardPlaces the sandbox makes /var/tmp; bind another folder", source)
    links = []
    if "/usr" in runtime.binds:
        for path in _TOP_LINKS:
            if os.path.islink(path):
                links.append(Bind(path, os.readlink(path)))
                binds = {bind for bind in binds if bind.target != path}
            elif os.path.isdir(path):
                binds.add(Bind(path, path))
    root = RuntimeRoot(name, tuple(sorted(binds)), tuple(links), policy.copies(name, runtime, source))
    settings = package_settings.read(policy.forbids) if runtime.has_broad_etc else {}
    return _with_places(replace(root, settings=settings), runtime)


def of_image(name: str, runtime: Runtime, image: Image) -> RuntimeRoot:
    """The image's /etc is copied and not bound, because the sandbox's user must be added to it."""
    binds, links, folders = [], [], []
    for path in sorted(image.tree.iterdir()):
        if path.is_symlink():
            links.append(Bind(f"/{path.name}", os.readlink(path)))
        elif path.name == "etc":
            continue
        elif path.is_dir() and not os.listdir(path):
            folders.append(f"/{path.name}")
        else:
            binds.append(Bind(f"/{path.name}", f"{CATALOG}/{image.link_name}/{path.name}"))
    patterns = ["/etc/*", "/etc/.*"] if runtime.has_broad_etc else [*runtime.copies, *ALWAYS_BOUND, *ALWAYS_COPIED]
    found = {f"/{path}" for pattern in patterns for path in glob.glob(pattern[1:], root_dir=image.tree)}
    wanted = {path for path in found if path.removeprefix("/etc/") not in _NOT_FROM_AN_IMAGE}
    # A link in the image must not be followed here, where it would lead to the host's files.
    copies = [Bind(path, f"{image.tree}{path}") for path in sorted(wanted) if _is_real(f"{image.tree}{path}/..")]
    settings: dict[str, bytes | str] = {
        f"/etc/{file}": _extended(file, path)
        for file in (_EXTENDED if runtime.has_broad_etc else ())
        if not (path := image.tree / "etc" / file).is_symlink() and path.is_file()
    }
    root = RuntimeRoot(name, tuple(binds), tuple(links), tuple(copies), tuple(folders), image.digest, settings=settings)
    return _with_places(root, runtime)


def _is_real(path: str) -> bool:
    return os.path.realpath(normal := os.path.normpath(path)) == normal


def _extended(name: str, own: Path) -> bytes:
    """A lookup finds the first line for a uid, so the sandbox's user wins over the image's with the same number."""
    generated = ETC_FILES[name].encode().splitlines(keepends=True)
    taken = () if name == "gitconfig" else tuple(line.partition(b":")[0] + b":" for line in generated)
    return b"".join([*generated, *(line for line in own.read_bytes().splitlines(True) if not line.startswith(taken))])


def _with_places(root: RuntimeRoot, runtime: Runtime) -> RuntimeRoot:
    if not runtime.has_standard_places:
        return root
    return replace(root, has_standard_places=True, settings={**root.settings, **_STANDARD_SETTINGS})


def with_environment_of(image: Image, runtime: Runtime) -> Runtime:
    """The manifest's `path` and `env` win over the image's."""
    env = {name: value.replace("$", "$$") for name, value in image.env.items() if name not in _OWN_VARIABLES}
    if not os.path.lexists(f"{image.tree}{proxy_settings.TLS_ROOTS}"):
        env = dict.fromkeys(proxy_settings.TLS_VARIABLES, "") | env  # so that clients use the roots that they bring
    folders = [os.path.normpath(each) for each in image.env.get("PATH", "").split(":") if each.startswith("/")]
    path = folders if folders and "path" not in runtime.model_fields_set else runtime.path
    return runtime.model_copy(update={"env": env | runtime.env, "path": path})


def with_guest(runtime: Runtime, guest: Runtime, ceilings: Limits) -> Runtime:
    """For the battery: `runtime` with the programs and hosts of the overlay's `guest`, and time to search all of it."""
    declared = " ".join(shell_call.for_tools(runtime) | runtime.env)
    limits = LimitOverrides(timeout_ms=ceilings.timeout_ms, cpu_max=ceilings.cpu_max, io_max=ceilings.io_max)
    path, env = [*(_GUEST + folder for folder in guest.path), *runtime.path], runtime.env | {"HW_DECLARED": declared}
    changes = {"path": path, "env": env, "programs": guest.programs, "egress": guest.egress, "limits": limits}
    return runtime.model_copy(update=changes)


def root_with_guest(name: str, root: RuntimeRoot, guest: Runtime, guest_root: RuntimeRoot) -> RuntimeRoot:
    added = (Bind(_GUEST + bind.target, bind.source) for bind in guest_root.binds if bind.target in guest.binds)
    return replace(root, name=name, binds=(*root.binds, *added), etc_of=root.name)
