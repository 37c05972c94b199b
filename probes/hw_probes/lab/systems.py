"""The guests that the lab can boot. All are Debian 12."""

from dataclasses import dataclass

_COMMON = (
    # The system.
    *("systemd-sysv", "udev", "dbus", "kmod", "e2fsprogs", "procps", "curl"),
    # What docs/deploy.md asks apt for. The guest has no network, so they must be there already.
    *("bubblewrap", "ca-certificates", "iproute2", "libseccomp2", "openssh-client", "python3-venv", "xfsprogs"),
)
#: What the ordinary workloads run, but for Java: emulated, it would not start within the default timeout.
_TOOLS = ("gcc", "libc6-dev", "git", "make", "nodejs", "netbase")
_CLUSTER = ("containerd", "containernetworking-plugins", "etcd-server", "iptables")


@dataclass(frozen=True)
class Processor:
    #: As `uname -m` and as Debian call it.
    machine: str
    architecture: str
    qemu_options: tuple[str, ...]
    console: str


X86_64 = Processor("x86_64", "amd64", ("-cpu", "qemu64"), "ttyS0")
AARCH64 = Processor("aarch64", "arm64", ("-machine", "virt", "-cpu", "neoverse-n1"), "ttyAMA0")


@dataclass(frozen=True)
class System:
    name: str
    processor: Processor
    packages: tuple[str, ...]
    memory_mib: int = 3072


SYSTEMS = {
    system.name: system
    for system in (
        System("linux-6.1", X86_64, (*_COMMON, *_TOOLS, "linux-image-cloud-amd64")),
        System("linux-6.12", X86_64, (*_COMMON, *_TOOLS, "linux-image-6.12-cloud-amd64")),
        System("aarch64", AARCH64, (*_COMMON, *_TOOLS, "linux-image-cloud-arm64")),
        System("kubernetes", X86_64, (*_COMMON, *_CLUSTER, "linux-image-cloud-amd64"), memory_mib=6144),
    )
}
