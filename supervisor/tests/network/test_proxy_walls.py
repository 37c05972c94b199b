"""What a proxy that has been taken over could do, and what the supervisor believes of one."""

import errno
import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hw_spec.egress import EgressPolicy
from hw_supervisor.manifests.secrets import ProxyFiles
from hw_supervisor.network import proxy
from hw_supervisor.network.order import DIALER, PROXY, ProxyOrder
from hw_supervisor.network.path import Network, ProxyPath
from hw_supervisor.policy import proxy_syscalls
from hw_supervisor.sandbox.seccomp import compile_table

pytestmark = pytest.mark.root

UID = 65534
#: Each is harmless, and has another outcome without the filter.
ATTEMPTS = {
    "open": "os.open('/missing', 0)",
    "tcp": "socket.socket()",
    "connect": "held.connect(('127.0.0.1', 1))",
    "fast open": "held.sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', 1))",
    "unix": "socket.socket(socket.AF_UNIX)",
    "execute": "os.execv('/missing', ['x'])",
    "fork": "os.fork() or os._exit(0)",
    "signal": "os.kill(os.getpid(), 0)",
    "signal by descriptor": "fcntl.fcntl(held, fcntl.F_SETOWN, 0)",
    "executable memory": "mmap.mmap(-1, 1, prot=mmap.PROT_EXEC)",
}
CONFINED = f"""import fcntl, json, mmap, os, socket, sys
from hw_egress import confine
held, errors = socket.socket(), {{}}
os.setgroups([]); os.setgid({UID}); os.setuid({UID})
confine._call("prctl", 4, 1, 0, 0, 0)  # dumpable and with no new privileges, as under bwrap
confine._call("prctl", 38, 1, 0, 0, 0)
real = confine._call
confine._call = lambda name, *rest: 0 if sys.argv[2] in (name, f"{{name}} {{rest[0]}}") else real(name, *rest)
confine.enter({{}}, bytes.fromhex(sys.argv[1]))
for name, attempt in json.loads(sys.argv[3]).items():
    try: eval(attempt)
    except OSError as error: errors[name] = error.errno
print(json.dumps(errors), flush=True)
sys.stdin.read()"""


def confined(table, without="", attempts=None):
    """In a network namespace with no link. `without` names a call of its confinement that it leaves out."""
    argv = [sys.executable, "-c", CONFINED, compile_table(table).hex(), without, json.dumps(attempts or {})]
    return subprocess.Popen(["unshare", "--net", *argv], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


@pytest.mark.parametrize(
    ("table", "allowed"),
    [(proxy_syscalls.PROXY, set()), (proxy_syscalls.DIALER, {"open", "tcp", "connect", "fast open"})],
    ids=[PROXY, DIALER],
)
def test_the_filter_answers_all_that_the_process_does_not_need(table, allowed):
    def absent(without):
        with confined(table, without, ATTEMPTS) as process:
            return {name for name, number in json.loads(process.stdout.readline()).items() if number == errno.ENOSYS}

    assert (absent(""), absent("prctl 22")) == (ATTEMPTS.keys() - allowed, set())
    assert compile_table(table, "aarch64") != compile_table(table, "x86_64")


@pytest.mark.parametrize(
    ("without", "uid", "said"),
    [
        ("prctl 22", UID, "has its seccomp filter"),
        ("umount2", UID, "has a read-only tmpfs as its only mount"),
        ("capset", UID, "has no capability"),
        ("", UID - 1, "runs under the proxies' uid"),
    ],
)
def test_a_missing_wall_is_seen_from_outside(without, uid, said):
    with confined(proxy_syscalls.PROXY, without) as process:
        assert process.stdout.readline() == b"{}\n"
        with pytest.raises(OSError, match=f"the egress proxy {said}$"):
            proxy.require_confined(PROXY, process.pid, uid)


def test_no_other_process_of_its_uid_can_read_its_memory():
    def can_read(without):
        with confined(proxy_syscalls.PROXY, without) as process:
            process.stdout.readline()
            return os.stat(f"/proc/{process.pid}/mem").st_uid == UID

    assert (can_read(""), can_read("prctl 4")) == (False, True)


@pytest.fixture
def impostor():
    """A Proxy whose two processes are this one."""
    admitted, ends = [], []
    made = proxy.Proxy(SimpleNamespace(admit=admitted.append))
    made.start(SimpleNamespace(fork=lambda theirs: ends.extend(end.dup() for end in theirs)), {DIALER: 0, PROXY: 0})
    for end in ends:
        assert end.recv(99) == b"0\n"
    yield SimpleNamespace(proxy=made, ends=ends, admitted=admitted)
    for each in (*ends, *made._channels.values()):
        each.close()
    for pidfd in made._pidfds:  # its own `stop` would kill this process
        os.close(pidfd)


def test_the_listener_goes_only_to_processes_that_are_confined_and_in_their_cgroup(impostor, monkeypatch):
    def serve():
        for end in impostor.ends:
            end.send(b"ready")
        with socket.socket() as listener:
            impostor.proxy.serve(listener, UID)

    with pytest.raises(OSError, match="the kernel did not confirm that the egress dialer"):
        serve()
    with pytest.raises(BlockingIOError):
        impostor.ends[1].recv(1, socket.MSG_DONTWAIT)
    assert impostor.proxy._channels[PROXY].recv(99) == b"ready"
    monkeypatch.setattr(proxy, "require_confined", lambda *_: None)
    serve()
    assert (impostor.admitted, impostor.ends[1].recv(1)) == ([os.getpid()] * 2, b"+")


@pytest.mark.parametrize(("name", "is_believed"), [("granted", True), ("other", False), ("\0", False)])
def test_a_report_that_is_malformed_or_names_another_credential_is_not_signed(impostor, name, is_believed):
    egress = {"allowed": [], "refused": [], "unlistedConnections": 0, "bytesSent": 0, "bytesReceived": 0}
    uses = [{"name": name, "host": "api.test", "requests": 1}]
    impostor.ends[1].sendall(json.dumps({"egress": egress, "credentials": uses}).encode())
    impostor.ends[1].shutdown(socket.SHUT_WR)
    path = ProxyPath(Network("169.254.200.4/30", None), ProxyOrder(EgressPolicy(), {"granted": None}, ProxyFiles(), 1))
    path._proxy = impostor.proxy
    assert (path.report() != (None, None)) == is_believed
