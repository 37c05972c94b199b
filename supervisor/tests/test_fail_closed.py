"""When a wall cannot be built, no user code runs. The kernel's refusals here are real."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest

from hw_client.run import Run
from hw_client.stack import DevelopmentStack
from hw_supervisor import linux
from hw_supervisor.host import binaries, kernel
from hw_supervisor.linux.launcher import Launcher
from hw_supervisor.policy.endings import Ending
from hw_supervisor.sandbox.gate import Gate
from hw_supervisor.sandbox.report import ShellReport

#: Stands where bwrap does. It passes the trial launch, then sabotages as a file beside it says.
SABOTEUR = """#!/usr/bin/python3 -I
import ctypes, json, os, sys
order = json.load(open(sys.argv[0] + ".json"))
argv = sys.argv[1:]
for start, count in order.get("drop", []):
    del argv[argv.index(start) : argv.index(start) + count]
if added := order.get("add"):
    argv[argv.index("--") : argv.index("--")] = added
if refused := order.get("refuse"):
    lib = ctypes.CDLL("libseccomp.so.2")
    lib.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(lib.seccomp_init(0x7FFF0000))
    first = (ctypes.c_uint64 * 3)(4 << 32, order.get("first", 0), 0)
    number = lib.seccomp_syscall_resolve_name(refused.encode())
    assert lib.seccomp_rule_add_array(rules, 0x50000 | order["errno"], number, int("first" in order), first) == 0
    assert lib.seccomp_load(rules) == 0
os.execv(BWRAP, [BWRAP, *argv])
"""
PR_SET_SECCOMP = 22


@pytest.fixture
def saboteur(open_folder):
    path = open_folder / "bwrap"
    path.write_text(SABOTEUR.replace("BWRAP", repr(shutil.which("bwrap"))))
    path.chmod(0o755)
    path.with_suffix(".json").write_text("{}")
    return path


@pytest.mark.parametrize(
    ("order", "reason"),
    [
        ({"refuse": "landlock_restrict_self", "errno": errno.E2BIG}, "landlock_failed"),
        ({"refuse": "landlock_add_rule", "errno": errno.ENOMEM}, "landlock_failed"),
        ({"refuse": "landlock_create_ruleset", "errno": errno.EPERM}, "landlock_failed"),
        ({"refuse": "landlock_create_ruleset", "errno": errno.ENOSYS, "drop": [["--seccomp", 2]]}, "landlock_failed"),
        ({"refuse": "prctl", "first": PR_SET_SECCOMP, "errno": errno.EINVAL}, "seccomp_failed"),
        ({"refuse": "seccomp", "errno": errno.EBUSY}, "seccomp_failed"),
        ({"drop": [["--seccomp", 2]]}, "seccomp_failed"),
        ({"drop": [["--unshare-net", 1]]}, "launch_failed"),
        ({"drop": [["--as-pid-1", 1]]}, "launch_failed"),
        ({"add": ["--cap-add", "CAP_NET_RAW"]}, "launch_failed"),
        ({"refuse": "unshare", "errno": errno.ENOSPC}, "launch_failed"),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else value,
)
def test_a_missing_wall_fails_before_user_code(own_stack, saboteur, eventually, order, reason):
    stack = own_stack(bwrapPath=str(saboteur), poolSize=0)
    run = Run(client := stack.connect(), "o")
    assert run.exec(["echo", "ran"]).stdout == "ran\n"

    saboteur.with_suffix(".json").write_text(json.dumps(order))
    result = run.exec(["echo", "ran"])
    assert (result.status, result.reason, result.stdout, result.exit_code) == ("error", reason, "", None)
    assert (result.landlock.reason == "apply_failed") == (reason == "landlock_failed")
    assert ("the kernel allows only one" in result.message) == (order.get("errno") == errno.EBUSY)
    assert result.effective_network is result.seccomp_profile_hash is None
    assert result.cleanup.complete
    eventually(lambda: "sandbox_launch_failed" in client.health().blockers)
    assert run.exec(["true"]).reason == "host_not_ready"

    saboteur.with_suffix(".json").write_text("{}")
    eventually(lambda: client.health().ready)


@pytest.mark.root
def test_the_gate_names_each_promise_that_the_kernel_does_not_confirm():
    """A process of root's stands at the gate, with two filters and a network namespace that leads nowhere."""
    load = "import pyseccomp as s; f = s.SyscallFilter(s.ALLOW); f.set_attr(s.Attr.CTL_NNP, 0); f.load(); f.load()"
    script = 'ip link set lo up; ip route add 192.0.2.0/24 dev lo; exec "$@"'
    argv = ["unshare", "--net", "sh", "-ec", script, "sh", sys.executable, "-uc", f"{load}; print(); input()"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with open("/proc/self/ns/net") as ours, pytest.raises(Ending) as refusal:
            Gate(process.pid, 0, -1, linux.landlock_abi(), ours.fileno(), -1, (), None).verify(1_900_000_000)
        process.communicate(b"\n")
    promises = "is pid 1 of its own namespace, has no capability, cannot gain privileges, runs under its own uid"
    assert f"{promises}, is in no group, has its own network, has no route" in refusal.value.message


def supervisor_after(prelude):
    class Prepared(DevelopmentStack):
        def command(self, daemon):
            argv = super().command(daemon)
            start = f"{prelude}\nfrom hw_supervisor.cli import main; main()"
            return [sys.executable, "-c", start, *argv[argv.index("serve") :]] if daemon == "supervisor" else argv

    return Prepared


@pytest.mark.parametrize("answer", [errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_kernel_without_landlock_is_said_so(own_stack, answer):
    """The newest filter's errno wins, so the sandbox gets the answer that such a kernel gives."""
    prelude = "import pyseccomp as s; f = s.SyscallFilter(s.ALLOW); "
    prelude += f"f.add_rule(s.ERRNO({answer}), 'landlock_create_ruleset'); f.load()"
    result = Run(own_stack(kind=supervisor_after(prelude)).connect(), "o").exec(["true"])
    assert result.status == "ok"
    assert result.landlock.to_wire() == {
        "available": False,
        "enabled": False,
        "abi": None,
        "rulesetApplied": False,
        "reason": "kernel_unsupported",
    }


def test_a_policy_that_does_not_compile_blocks_everything(own_stack):
    prelude = "import hw_supervisor.policy.syscalls as p; p.POLICY += (p.Row(p.DENY, '', 'no_such_call'),)"
    client = own_stack(kind=supervisor_after(prelude)).connect()
    assert "seccomp_unavailable" in client.health().blockers
    assert Run(client, "o").exec(["true"]).reason == "host_not_ready"


def test_a_changed_native_program_is_never_run(own_stack, eventually):
    stack = own_stack()
    client, shell = stack.connect(), stack.root / "runtime/bin/capability-shell"
    shell.chmod(0o755)
    with shell.open("ab") as file:
        file.write(b"\0")
    assert Run(client, "o").exec(["true"]).reason in ("launch_failed", "host_not_ready")
    eventually(lambda: "native_program_changed" in client.health().blockers)


@pytest.mark.parametrize("mode", ["qualification", "production"])
def test_an_ineligible_host_never_falls_back_to_development(own_stack, mode):
    client = own_stack(mode=mode).connect()
    health = client.health()
    assert (health.ready, health.mode, health.cutover) == (False, mode, "NO_GO")
    assert {"cgroup_not_delegated", "adr_cosign_pending"} <= set(health.blockers)
    result = Run(client, "o").exec(["python3", "-c", "print(1)"])
    assert (result.status, result.reason, result.stdout) == ("denied", "host_not_ready", "")
    assert ("adr_cosign_pending" in result.message) == (mode == "production")


def test_the_shell_refuses_to_run_outside_a_sandbox():
    done = subprocess.run([binaries.NATIVE / "capability-shell", "--protocol=json"], capture_output=True)
    assert (done.returncode, b"only as pid 1" in done.stderr) == (2, True)


@pytest.mark.root
def test_the_launcher_never_starts_a_program_as_root(tmp_path):
    folder = os.open(tmp_path, os.O_RDONLY)
    with open(tmp_path / "said", "w+b") as said:
        child = Launcher(binaries.NATIVE / "launcher").start(
            ["/usr/bin/touch", "ran"], [said.fileno()] * 3, folder, None
        )
        child.wait()
    os.close(folder)
    assert os.listdir(tmp_path) == ["said"]
    assert child.exit.code != 0


def test_apparmor_is_blamed_only_where_it_restricts_user_namespaces(tmp_path):
    """The message is the one that bwrap gives on Ubuntu 24.04; this kernel has no such switch to turn."""
    said = "bwrap: setting up uid map: Permission denied"
    (tmp_path / "kernel").mkdir()
    for value, blocker in (("1", "apparmor_blocks_userns"), ("0", "sandbox_launch_failed")):
        (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text(value)
        (failed,) = [f for f in kernel.explain_launch(said, tmp_path) if f.problem]
        assert failed.name == blocker
        assert ("bwrap-userns-restrict" in failed.fix and "apparmor_parser -r" in failed.fix) == (value == "1")
        assert "unconfined" not in failed.fix


def test_a_write_that_met_a_full_disk_says_so_even_if_there_is_room_again():
    reports = [ShellReport(reason="artifact_failed", errno=name) for name in ("NOSPC", "IO")]
    reasons = [report.ending("f", False, {}).reason for report in reports]
    assert reasons == ["host_disk_full", "artifact_failed"]
