"""Each check at the gate, by itself: a process that keeps every promise but one is refused for exactly that one."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from hw_supervisor import linux
from hw_supervisor.policy.endings import Ending
from hw_supervisor.sandbox.gate import Gate

pytestmark = pytest.mark.root

UID = 1_899_999_000
#: Confines itself as a sandbox would be, but for the flaw that it is given. It is pid 1 of new namespaces.
STAND_IN = f"""
import ctypes, os, resource, subprocess, sys
import pyseccomp
flaw, libc, uid = sys.argv[1], ctypes.CDLL(None), {UID}
if flaw == "route":
    subprocess.run("ip link set lo up; ip route add 192.0.2.0/24 dev lo", shell=True, check=True)
if flaw != "core":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.set_attr(pyseccomp.Attr.CTL_NNP, flaw != "privileges")
for _ in range(1 if flaw == "filter" else 2):
    rules.load()
os.setgroups([uid + 1] * (flaw == "groups"))
os.setresgid(uid, uid, uid + (flaw == "gid"))
libc.prctl(8, int(flaw == "capability"), 0, 0, 0)  # PR_SET_KEEPCAPS keeps the permitted set, and not the effective one
os.setresuid(uid, uid, uid)
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def stand_in(flaw):
    argv = ["unshare", "--net", "--pid", "--fork", sys.executable, "-c", STAND_IN, flaw]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        pid = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
        with open(f"/proc/{'self' if flaw == 'network' else pid}/ns/net") as netns:
            yield Gate(pid, UID + (flaw == "uid"), -1, linux.landlock_abi(), netns.fileno(), -1, (), None)


def test_a_process_with_no_flaw_passes_with_its_own_uid_and_never_as_root():
    with stand_in("none") as gate:
        gate.verify(UID)
        with pytest.raises(Ending, match=r"sandbox runs under its own uid\."):
            Gate(**vars(gate) | {"uid": 0}).verify(None)


@pytest.mark.parametrize(
    ("flaw", "promise"),
    [
        ("capability", "has no capability"),
        ("privileges", "cannot gain privileges"),
        ("uid", "runs under its own uid"),
        ("groups", "is in no group"),
        ("gid", "is in no group"),
        ("network", "has its own network"),
        ("route", "has no route"),
        ("core", "cannot dump core"),
    ],
)
def test_one_broken_promise_is_enough(flaw, promise):
    if flaw == "core" and resource.getrlimit(resource.RLIMIT_CORE)[1] in (0, 1):
        pytest.skip("the hard core limit is low already")
    with stand_in(flaw) as gate, pytest.raises(Ending, match=rf"confirm that the sandbox {promise}\.") as refusal:
        gate.verify(UID)
    assert refusal.value.reason == "launch_failed"


def test_one_seccomp_filter_is_not_enough():
    with stand_in("filter") as gate, pytest.raises(Ending, match="lacks a seccomp filter"):
        gate.verify(UID)


def test_a_process_limit_that_was_promised_and_not_set_is_refused():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"P")
        with pytest.raises(Ending, match="pidsMax"):
            Gate(os.getpid(), 0, -1, 0, -1, -1, (), ours).limit_processes(3)
