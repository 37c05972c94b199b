"""What one operation does and reports."""

import hashlib
import json
import os
import secrets
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hw_client.run import Run
from hw_spec.hashing import canonical_digest
from hw_spec.limits import MIB
from hw_supervisor import linux, manifests
from hw_supervisor.host import binaries
from hw_supervisor.policy.profile import ETC_FILES
from hw_supervisor.sandbox.seccomp import compile_filter

#: Describes, from inside a sandbox, all of /etc but what its arguments name, and the folders that lead to a copy.
COPIED_INTO_ETC = """
import hashlib, json, os, sys
found = {}
def look(folder):
    for entry in os.scandir(folder):
        if entry.path in sys.argv or entry.path.removeprefix("/etc/") in sys.argv:
            continue
        if entry.is_symlink():
            found[entry.path] = "link:" + os.readlink(entry.path)
        elif entry.is_dir():
            found[entry.path] = "folder"
            look(entry.path)
        else:
            found[entry.path] = "sha256:" + hashlib.sha256(open(entry.path, "rb").read()).hexdigest()
look("/etc")
found.pop("/etc/ssl", None)
print(json.dumps(found))
"""


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def test_the_evidence_hashes_the_bytes_that_were_used(stack):
    shell = "import hashlib; print(hashlib.sha256(open('/runtime/bin/capability-shell', 'rb').read()).hexdigest())"
    result = Run(stack.connect(), "o").exec(["python3", "-c", shell])
    assert result.capability_shell_hash == f"sha256:{result.stdout.strip()}"
    assert result.operation_manifest_hash == sha256(manifests.shipped("development"))
    assert result.seccomp_profile_hash == sha256(compile_filter().wall + compile_filter().counting)
    assert result.bwrap_hash == sha256(Path(result.bwrap_path).read_bytes())
    assert subprocess.check_output([result.bwrap_path, "--version"], text=True).split()[1] == result.bwrap_version
    assert result.supervisor_build_id == binaries.build_id()
    assert (result.mode, result.sandbox_backend) == ("development", "linux-bwrap-supervisor-dev")
    assert (result.requested_network, result.effective_network) == ("off", "off")
    assert (result.landlock.abi or 0, result.landlock.ruleset_applied) == (abi := linux.landlock_abi(), abi > 0)
    assert result.cleanup.complete
    assert ("hostUid" in result.unenforced) == (os.geteuid() != 0)
    assert {"cpuMax", "ioMax", "memoryMaxBytes", "workspaceQuota"} <= set(result.unenforced)


def test_the_profile_hash_is_of_the_arguments_that_bwrap_was_given(run, eventually, processes_with):
    def parent(pid):
        return linux.read_table(f"/proc/{pid}/status")["PPid"][0]

    mark = f"600.{secrets.randbelow(10**9)}"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run.exec, ["sleep", mark], opId="op")
        (program,) = eventually(lambda: processes_with(mark))
        arguments = Path(f"/proc/{parent(parent(program))}/cmdline").read_text().split("\0")[1:-1]
        assert run.client.cancel(run.org_id, run.run_id, "op")
    seen = json.loads(run.exec(["python3", "-c", COPIED_INTO_ETC, *ETC_FILES, *arguments]).stdout)
    described = {"bwrap": arguments, "etc": ETC_FILES, "copies": canonical_digest(seen)}
    assert running.result().sandbox_profile_hash == canonical_digest(described)
    assert running.result().sandbox_profile_hash == run.exec(["true"]).sandbox_profile_hash


def test_a_denial_has_the_cleanup_and_landlock_objects_and_claims_no_sandbox(run):
    result = run.exec(["dd"])
    assert (result.status, result.reason) == ("denied", "executable_not_allowed")
    assert result.cleanup.complete
    assert not result.landlock.ruleset_applied
    assert result.effective_network is result.limits is result.sandbox_profile_hash is None


def test_bytes_that_are_not_utf8_survive_both_ways(run):
    data = bytes(range(256)) * 900
    result = run.exec(["cat"], stdin=data)
    assert (result.status, result.stdout_bytes) == ("ok", data)
    assert "\ufffd" in result.stdout
    assert run.exec(["cat"], stdin="é".encode()).stdout_base64 is None


def test_a_large_stdin_arrives_whole_and_may_be_ignored(run):
    data, limits = os.urandom(5 * MIB), {"timeoutMs": 120_000}
    assert run.exec(["sha256sum"], stdin=data, limits=limits).stdout.split()[0] == hashlib.sha256(data).hexdigest()
    assert run.exec(["true"], stdin=data).status == "ok"


def test_arguments_arrive_as_they_were_sent(run):
    words = ["", "a b", "$(id)", "é\n😀", '"\\', "x" * 100_000]
    result = run.exec(["python3", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *words])
    assert json.loads(result.stdout) == words


def test_a_failing_program_keeps_its_output_and_files(python):
    result = python("import sys; open('f', 'w').write('x'); print('out'); sys.exit('err')")
    assert (result.status, result.reason, result.exit_code, result.signal) == ("error", "exit_nonzero", 1, None)
    assert (result.stdout, result.stderr, [o.path for o in result.outputs]) == ("out\n", "err\n", ["f"])


def test_a_crash_reports_its_signal_and_exit_137_is_no_crash(python):
    crashed = python("import ctypes; ctypes.string_at(0)")
    assert (crashed.reason, crashed.signal, crashed.exit_code) == ("signaled", signal.SIGSEGV, None)
    assert "SIGSEGV" in crashed.message
    killed, exited = python("import os; os.kill(os.getpid(), 9)"), python("exit(137)")
    assert [(r.signal, r.exit_code) for r in (killed, exited)] == [(9, None), (None, 137)]


def test_the_program_cannot_signal_the_shell_away(python):
    source = "import os\nfor s in range(1, 65):\n try: os.kill(1, s)\n except OSError: pass\nexit(7)"
    assert python(source).exit_code == 7


def test_a_program_starts_with_no_signal_ignored_or_blocked(run):
    lines = run.exec(["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]).stdout.splitlines()
    assert [int(line.split()[1], 16) for line in lines] == [0, 0]


def test_output_past_the_cap_is_drained_and_flagged(python):
    source = "import sys; print('é' * 500_000); sys.stderr.write('short')"
    result = python(source, limits={"stdioMaxBytes": 1001}, schema_version=1)
    assert (result.status, result.stdout, result.stdout_truncated) == ("ok", "é" * 500, True)
    assert (result.stdout_base64, result.stderr, result.stderr_truncated) == (None, "short", False)


def test_a_flood_ends_the_operation(own_stack):
    run = Run(own_stack({"stdioFloodBytes = 268_435_456": "stdioFloodBytes = 1_048_576"}).connect(), "o")
    result = run.exec(["head", "-c", "100M", "/dev/zero"])
    assert (result.reason, result.exit_code, len(result.stdout)) == ("stdio_flood", None, 262_144)


def test_a_timeout_keeps_what_was_printed_and_written(python):
    result = python("import time; print('so far'); open('f', 'w').close(); time.sleep(600)", limits={"timeoutMs": 5000})
    assert (result.status, result.reason, result.stdout) == ("timeout", "timeout", "so far\n")
    assert [output.path for output in result.outputs] == ["f"]
    assert result.cleanup.complete


def test_memory_past_the_limit_ends_the_operation(python):
    result = python("import time; x = b'x' * (200 << 20); time.sleep(20)", limits={"memoryMaxBytes": 64 * MIB})
    assert result.reason == "memory_limit"


def test_memory_that_forks_share_counts_once(python):
    source = "import os, time; x = b'x' * (40 << 20); os.fork(); os.fork(); time.sleep(0.5)"
    assert python(source, limits={"memoryMaxBytes": 96 * MIB}).status == "ok"


def test_development_mode_limits_processes(stack):
    source = "import os, time\nfor n in range(64):\n if os.fork() == 0: time.sleep(20); os._exit(0)\n print(n)"
    result = Run(stack.connect(), "o").exec(["python3", "-c", source], limits={"pidsMax": 16})
    assert "BlockingIOError" in result.stderr
    assert len(result.stdout.split()) == 16 - 3  # bwrap, the shell and the program itself


def test_the_working_folder(run):
    run.write("src/a", b"")
    assert run.exec(["pwd"]).stdout == "/workspace/output\n"
    assert run.exec(["ls"], cwd="/workspace/input/src").stdout == "a\n"
    assert run.exec(["ls"], cwd="/workspace/output/nowhere").reason == "cwd_not_found"


def test_a_program_that_the_kernel_will_not_execute_is_named_with_the_errno(own_stack, open_folder):
    (open_folder / "bin").mkdir()
    for name, text in (("orphan", "#!/no/such/interpreter\n"), ("junk", "junk")):
        (open_folder / "bin" / name).write_text(text)
        (open_folder / "bin" / name).chmod(0o755)
    added = (
        f'[runtimes.mine]\nbinds = ["{open_folder}/bin"]\npath = ["{open_folder}/bin"]\nprograms = ["orphan", "junk"]\n'
    )
    run = Run(own_stack(append=added).connect(), "o")
    for name, errno in (("orphan", "ENOENT"), ("junk", "ENOEXEC")):
        result = run.exec([name], runtime="mine")
        assert (result.reason, result.exit_code, f"({errno})" in result.message) == ("exec_failed", None, True)


def test_the_python_runtime_can_execute_only_python(python):
    if not linux.landlock_abi():
        pytest.skip("this kernel has no Landlock")
    source = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(1)']); subprocess.run(['sh'])"
    result = python(source, runtime="python")
    assert result.stdout == "1\n"
    assert ("FileNotFoundError" if result.runtime_hash else "PermissionError") in result.stderr  # an image has no shell


def test_an_allowed_program_that_the_host_lacks_has_its_own_reason(own_stack):
    run = Run(own_stack({'"true",': '"true", "no-such-tool",'}).connect(), "o")
    assert run.exec(["no-such-tool"]).reason == "executable_not_found"


@pytest.mark.root
def test_each_operation_has_a_host_uid_of_its_own_and_nothing_else(stack, own_stack, eventually, processes_with):
    mark = f"600.{secrets.randbelow(10**9)}"
    runs = [Run(each.connect(), "o") for each in (stack, stack, own_stack(), own_stack())]
    with ThreadPoolExecutor(len(runs)) as pool:
        running = [pool.submit(run.exec, ["sleep", mark], opId="op") for run in runs]
        eventually(lambda: len(processes_with(mark)) == len(runs))
        statuses = [linux.read_table(f"/proc/{pid}/status") for pid in processes_with(mark)]
        slot = (stack.root / "runs/o" / runs[0].run_id / "op").stat()
        for run in runs:
            run.client.cancel("o", run.run_id, "op")
    uids = {each.result().host_uid for each in running}
    assert len(uids) == len(runs)
    assert {int(uid) for status in statuses for uid in status["Uid"] + status["Gid"]} == uids
    assert min(uids) >= 1_900_000_000
    assert (slot.st_uid, slot.st_gid, slot.st_mode & 0o777) == (0, running[0].result().host_uid, 0o710)
    for status in statuses:
        assert status["Groups"] == []
        assert {status[name][0] for name in ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb")} == {"0" * 16}


@pytest.mark.skipif(os.geteuid() == 0, reason="root can build the path")
def test_without_privilege_proxy_only_is_denied_and_never_downgraded(stack):
    result = Run(stack.connect(), "o").exec(["echo", "ran"], network="proxy-only")
    assert (result.status, result.reason, result.stdout) == ("denied", "proxy_only_unavailable", "")
    assert (result.requested_network, result.effective_network) == ("proxy-only", None)
