"""Runs programs of another processor through qemu-user, without changing how this machine runs anything."""

import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path

#: Since Linux 6.7, a user namespace can have a binfmt_misc of its own.
_REGISTER = """
mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc ||
    { echo "lab: this guest needs Linux 6.7 or later" >&2; exit 1; }
grep -v '^#' "/usr/lib/binfmt.d/qemu-$0.conf" >/proc/sys/fs/binfmt_misc/register
exec "$@"
"""


def run(argv: Sequence[str], machine: str) -> None:
    """Runs `argv` as root, where it can start programs that were compiled for `machine`."""
    if machine == platform.machine():
        subprocess.run(argv, check=True)
        return
    # The shell waits for its ids, and only a program that starts after that has root's capabilities.
    wait = ("unshare", "--user", "sh", "-c", 'echo; read _; exec "$@" >&2', "sh")
    inside = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-ec", _REGISTER, machine)
    with subprocess.Popen([*wait, *inside, *argv], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{process.pid}/{name}").write_text("0 0 65536")
        process.communicate(b"\n")
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, argv)
