"""Step 2: a policy becomes a shape and a binding. Pure and deterministic.

The shape is fixed when the sandbox is launched, and names no operation. The binding is applied
at the gate. That split is what allows a sandbox to be started before its operation arrives.
"""

import base64
import json
import math
from dataclasses import dataclass
from functools import lru_cache
from string import Template
from typing import Any

from hw_spec.browser import BrowserAction
from hw_spec.dispatch import (
    ARTIFACT_READ_MAX_BYTES,
    ArtifactDownload,
    ArtifactList,
    ArtifactRead,
    ArtifactUpload,
    ArtifactWrite,
    ExecArgv,
    RunClose,
)
from hw_spec.egress import ProxyEvidence
from hw_spec.hashing import canonical_digest
from hw_spec.limits import MIB, Limits, cpu_share
from hw_spec.manifest import Runtime
from hw_supervisor.admit import Policy, Terms, argv_of
from hw_supervisor.linux import BLOCK_BYTES
from hw_supervisor.runtimes import ETC_FILES, HOME, HOSTNAME, SANDBOX_UID, RuntimeRoot

#: Descriptor 3 is the control socket.
SECCOMP_FD = 4
TMPFS_PATHS = ("/tmp", "/workspace/tmp", "/dev/shm")
#: Hard limits lie this far above the caps. A refused write can leave usage below its limit, so
#: only usage that may pass the cap shows that a program tried to.
CAP_MARGIN_BYTES = MIB

#: The kernel opens a program's dynamic loader for execution too.
_LOADERS = ("/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1")
_RLIMITS = {"NOFILE": 8192}
_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_TLS_ROOTS = "/etc/ssl/certs/ca-certificates.crt"

_ISOLATION = (
    *(
        "--unshare-user",
        "--unshare-pid",
        "--unshare-net",
        "--unshare-ipc",
        "--unshare-uts",
        "--unshare-cgroup",
    ),
    *("--disable-userns", "--new-session", "--die-with-parent", "--as-pid-1", "--clearenv"),
    *("--cap-drop", "ALL", "--seccomp", str(SECCOMP_FD)),
    *("--uid", str(SANDBOX_UID), "--gid", str(SANDBOX_UID), "--hostname", HOSTNAME),
)


@dataclass(frozen=True)
class Shape:
    #: bwrap's arguments. It starts in the slot, so relative sources name the slot's folders.
    arguments: tuple[str, ...]
    etc_name: str
    hash: str


@dataclass(frozen=True)
class Binding:
    """What follows `go`: the capability-shell's request, and the program's stdin."""

    request: bytes
    stdin: bytes
    #: False where stdout is the handler's own channel.
    prints: bool


def whole_blocks(size: int) -> int:
    """Rounded down, because the kernel would round it up."""
    return size - size % BLOCK_BYTES


@lru_cache(maxsize=256)
def shape(root: RuntimeRoot, workspace_max_bytes: int) -> Shape:
    size = str(whole_blocks(workspace_max_bytes) + CAP_MARGIN_BYTES)
    mounts = ["--proc", "/proc", "--dev", "/dev"]
    for path in TMPFS_PATHS:
        mounts += ["--size", size, "--tmpfs", path]
    mounts += ["--dir", HOME, "--ro-bind", "etc", "/etc", "--ro-bind", "bin", "/runtime/bin"]
    mounts += ["--ro-bind", "input", "/workspace/input"]
    mounts += ["--bind", "output", "/workspace/output", "--bind", "logs", "/workspace/logs"]
    for bind in root.binds:
        mounts += ["--ro-bind", bind.source, bind.target]
    for link in root.links:
        mounts += ["--symlink", link.source, link.target]
    # bwrap leaves both writable, and without a size.
    mounts += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]

    rules = {
        "--list": ["/"],
        "--read": ["/etc", "/proc"],
        "--device": ["/dev"],
        "--run": ["/runtime/bin", "/workspace/input", *(bind.target for bind in root.binds)],
        "--write": ["/workspace/output", "/workspace/logs", *TMPFS_PATHS],
        "--show": ["/proc/self/ns/net", "/proc", *TMPFS_PATHS],
    }
    init = [
        "/runtime/bin/sandbox-init",
        *(w for flag, paths in rules.items() for p in paths for w in (flag, p)),
    ]
    arguments = (*_ISOLATION, *mounts, "--", *init, "--", "/runtime/bin/capability-shell", "--protocol=json")
    return Shape(arguments, root.etc_name, canonical_digest({"bwrap": arguments, "etc": ETC_FILES}))


def binding(policy: Policy, rlimits: dict[str, int], proxy: ProxyEvidence | None) -> Binding:
    def bound(handler: str, request: dict[str, Any], stdin: bytes = b"") -> Binding:
        return Binding(_JSON.encode({handler: request}).encode(), stdin, prints=False)

    match args := policy.args:
        case ArtifactRead(path=path, offset=offset, length=length):
            read = {"path": path, "offset": offset, "length": length, "maxLength": ARTIFACT_READ_MAX_BYTES}
            return bound("artifact_read", read)
        case ArtifactDownload(path=path):
            return bound("artifact_read", {"path": path, "offset": 0, "length": 0, "maxLength": 0})
        case ArtifactList():
            return bound("artifact_list", {"prefix": args.prefix, "after": args.after or "", "limit": args.limit})
        case RunClose():
            return bound("artifact_list", {"prefix": "", "after": "", "limit": 0})
        case ArtifactUpload():
            return bound("artifact_write", {"path": args.path})
        case ArtifactWrite():
            return bound("artifact_write", {"path": args.path}, base64.b64decode(args.content_base64))
        case ExecArgv():
            cwd, stdin = args.cwd, base64.b64decode(args.stdin_base64)
        case BrowserAction():
            cwd, stdin = (
                "/workspace/output",
                json.dumps(args.to_wire() | {"room": policy.terms.caps.limits.stdio_max_bytes}).encode(),
            )
    terms, argv = policy.terms, argv_of(args)
    assert terms.runtime
    # The shell checks the one file that it finds. It needs the rest only where no helper makes them executable.
    allowlist = sorted(terms.allowlist & terms.runtime.places(argv[:1]) | _beyond_helpers(terms))
    own = _JSON.encode({"argv": argv, "cwd": cwd, "allowlist": allowlist}).encode()
    request = b'{"exec_argv":%b,%b}' % (own[:-1], _setting(policy.terms, tuple(rlimits.items()), proxy)[1:])
    return Binding(request, stdin, isinstance(args, ExecArgv))


@lru_cache(maxsize=64)
def _beyond_helpers(terms: Terms) -> frozenset[str]:
    folders = tuple(f"{helper}/" for helper in terms.runtime.helpers) if terms.runtime else ()
    return frozenset(path for path in terms.allowlist if not path.startswith(folders))


@lru_cache(maxsize=64)
def _setting(terms: Terms, rlimits: tuple[tuple[str, int], ...], proxy: ProxyEvidence | None) -> bytes:
    """The fields of an `exec_argv` request that are the same whatever the program."""
    assert terms.runtime
    fields = {
        "env": [f"{name}={value}" for name, value in _environment(terms.runtime, terms.caps.limits, proxy).items()],
        "search": terms.runtime.path,
        "helpers": [*terms.runtime.helpers, *_LOADERS],
        "rlimits": [{"resource": name, "value": value} for name, value in (*_RLIMITS.items(), *rlimits)],
    }
    return _JSON.encode(fields).encode()


def _environment(runtime: Runtime, limits: Limits, proxy: ProxyEvidence | None) -> dict[str, str]:
    memory = limits.memory_max_bytes // MIB
    values = {"cpus": math.ceil(cpu_share(limits.cpu_max)), "memoryMiB": memory, "heapMiB": memory * 3 // 4}
    base = {
        "HOME": HOME,
        "LANG": "C.UTF-8",
        "PATH": ":".join(runtime.path),
        "TMPDIR": "/tmp",
        "USER": "sandbox",
    }
    environment = base | {name: Template(value).substitute(values) for name, value in runtime.env.items()}
    return _through(proxy, environment) if proxy else environment


def _through(proxy: ProxyEvidence, environment: dict[str, str]) -> dict[str, str]:
    """Tells the usual clients about the proxy, and those that bring their own TLS roots about the host's."""
    url = f"http://{proxy.host_ip}:{proxy.port}"
    common = {"http_proxy": url, "https_proxy": url, "no_proxy": "localhost,127.0.0.1,::1"}
    roots = dict.fromkeys(("NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE"), _TLS_ROOTS)
    java = [f"-D{scheme}.proxyHost={proxy.host_ip} -D{scheme}.proxyPort={proxy.port}" for scheme in ("http", "https")]
    return {
        **roots,
        **environment,
        **common,
        **{name.upper(): value for name, value in common.items()},
        "NODE_USE_ENV_PROXY": "1",
        "JAVA_TOOL_OPTIONS": " ".join([environment.get("JAVA_TOOL_OPTIONS", ""), *java]).strip(),
    }
