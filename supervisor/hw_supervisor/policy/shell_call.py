"""What the capability-shell is asked to do once the gate opens. native/protocol.zig reads it."""

import json
import math
from dataclasses import dataclass
from string import Template
from typing import Any

from hw_spec.limits import MIB, Limits, cpu_share
from hw_spec.manifest import Runtime
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.profile import HOME
from hw_supervisor.policy.proxy_settings import ProxySettings

#: The kernel opens a program's dynamic loader for execution too.
_LOADERS = (
    *("/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"),
    *("/lib/ld-musl-x86_64.so.1", "/lib/ld-musl-aarch64.so.1"),
)
_RLIMITS = [{"resource": "NOFILE", "value": 8192}]
#: Tells tools what cannot work in a sandbox. A runtime gets these if it has an image or helpers.
_FOR_TOOLS = {
    "ASAN_OPTIONS": "detect_leaks=0",  # the leak check needs ptrace
    "LSAN_OPTIONS": "detect_leaks=0",
    "FAKEROOTDONTTRYCHOWN": "1",  # it expects EPERM, and an unmapped uid gives EINVAL
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # Open MPI would use process_vm_readv
    "UV_USE_IO_URING": "0",
}


@dataclass(frozen=True)
class ShellCall:
    #: One of the shell's own handlers, and the fields of its request.
    handler: str
    request: dict[str, Any]
    stdin: bytes = b""
    #: For the handler that launches a program.
    environment: dict[str, str] | None = None

    def to_json(self, proxy: ProxySettings | None) -> bytes:
        return json.dumps(self.to_wire(proxy), ensure_ascii=False).encode()

    def to_wire(self, proxy: ProxySettings | None) -> dict[str, Any]:
        """The proxy's address is known only once a sandbox is held, so it joins the environment here."""
        request = self.request
        if self.environment is not None:
            environment = proxy.environment(self.environment) if proxy else self.environment
            request = request | {"env": [f"{name}={value}" for name, value in environment.items()]}
            request |= proxy.request(self.environment) if proxy else {}
        return {self.handler: request}


def launch(terms: Terms, argv: list[str], cwd: str, stdin: bytes, env: dict[str, str] | None = None) -> ShellCall:
    """The call that runs a program. Without a runtime, its allowlist is empty and the shell refuses it."""
    runtime = terms.runtime
    request = {
        "argv": argv,
        "cwd": cwd,
        "search": runtime.path if runtime else [],
        "allowlist": sorted(terms.allowlist),
        "helpers": [*runtime.helpers, *_LOADERS] if runtime else [],
        "rlimits": _RLIMITS,
    }
    environment = _environment(runtime, terms.caps.limits) | (env or {}) if runtime else {}
    return ShellCall("exec_argv", request, stdin, environment)


def guest_argv(package: str, module: str = "__main__") -> list[str]:
    """Runs a module of `hw_guest`. Nothing in the workspace or the environment can change what it imports."""
    code = f"import sys; sys.path.append('/runtime/bin'); import hw_guest.{package}.{module}"
    return ["python3", "-I", "-S", "-c", code]


def for_tools(runtime: Runtime) -> dict[str, str]:
    return _FOR_TOOLS if runtime.image or runtime.helpers else {}


def _environment(runtime: Runtime, limits: Limits) -> dict[str, str]:
    memory = limits.memory_max_bytes // MIB
    values = {"cpus": math.ceil(cpu_share(limits.cpu_max)), "memoryMiB": memory, "heapMiB": memory * 3 // 4}
    base = {"HOME": HOME, "LANG": "C.UTF-8", "PATH": ":".join(runtime.path), "TMPDIR": "/tmp", "USER": "sandbox"}
    own = {name: Template(value).substitute(values) for name, value in runtime.env.items()}
    return base | for_tools(runtime) | own
