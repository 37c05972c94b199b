"""The shipped units, installed by docs/deploy.md. These tests restart them, so the lab runs them alone."""

import os
import re
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hw_client.client import WorkerError
from hw_client.run import Run
from hw_supervisor import linux

pytestmark = [pytest.mark.lab, pytest.mark.alone]


def sh(script, **variables):
    return subprocess.check_output(["sh", "-ec", script], text=True, env=os.environ | variables).strip()


def main_pid(unit):
    return sh(f"systemctl show --value -p MainPID {unit}")


def capabilities(unit):
    status = linux.read_table(f"/proc/{main_pid(unit)}/status")
    assert status["CapEff"] == status["CapBnd"]
    return int(status["CapEff"][0], 16)


def mask(*names):
    return sum(1 << linux.CAPABILITIES[f"CAP_{name}"] for name in ("CHOWN", "SETGID", "SETUID", "SYS_ADMIN", *names))


@pytest.mark.parametrize("cgroup", ["hw-supervisor.service/daemon", "hw-worker.service"])
def test_each_daemon_outweighs_a_sandbox(cgroup):
    assert Path("/sys/fs/cgroup/system.slice", cgroup, "cpu.weight").read_text() == "1000\n"


def test_cap_net_admin_comes_only_with_the_proxy(python):
    assert python("pass", network="proxy-only").effective_network == "proxy-only"
    restart = "systemctl daemon-reload; systemctl restart hw-supervisor"
    sh(f"mv /etc/systemd/system/hw-supervisor.service.d /run/drop-ins; {restart}")
    try:
        assert capabilities("hw-supervisor") == mask()
        result = python("pass", network="proxy-only")
        assert (result.status, result.reason, result.effective_network) == ("denied", "proxy_only_unavailable", None)
        assert python("pass").status == "ok"
    finally:
        sh(f"mv /run/drop-ins /etc/systemd/system/hw-supervisor.service.d; {restart}")


def test_each_daemon_has_its_own_user_and_the_fewest_capabilities():
    users = [sh(f"ps -o user:20= -p {main_pid(unit)}") for unit in ("hw-supervisor", "hw-worker")]
    assert users == ["hw-supervisor", "hw-worker"]
    assert capabilities("hw-supervisor") == mask("NET_ADMIN")
    assert capabilities("hw-worker") == 0
    assert float(re.findall(r"(\d+\.\d+) [A-Z]+", sh("systemd-analyze security hw-worker"))[-1]) < 1.5


def test_systemctl_reload_reaches_both_daemons_and_restarts_neither(eventually):
    def status(token):
        request = f"-H 'Authorization: Bearer {token}' --json {{}} $SANDBOX_WORKER_URL/v1/sandbox/ops"
        return sh(f"curl -s -o /dev/null -w '%{{http_code}}' {request}")

    tokens, added = Path("/etc/humanwork-sandbox/tokens"), secrets.token_hex(16)
    before, pids = tokens.read_text(), [main_pid("hw-supervisor"), main_pid("hw-worker")]
    assert status(added) == "401"
    try:
        tokens.write_text(f"{before}{added}\n")
        sh("systemctl reload hw-supervisor hw-worker")
        eventually(lambda: status(added) == "400")
        eventually(lambda: 'hw_reloads_total{outcome="loaded"} 1' in sh("curl -s $SANDBOX_WORKER_URL/metrics"))
    finally:
        tokens.write_text(before)
        sh("systemctl reload hw-worker")
    assert [main_pid("hw-supervisor"), main_pid("hw-worker")] == pids


def test_systemd_brings_a_killed_supervisor_back_clean(client, eventually, processes_with):
    mark, worker = f"120.{secrets.randbelow(10**9)}", main_pid("hw-worker")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(Run(client, "o").exec, ["sleep", mark], runtime="toolbox")
        eventually(lambda: processes_with(mark))
        sh("systemctl kill --kill-whom=main --signal=KILL hw-supervisor")
        with pytest.raises(WorkerError, match="503"):
            running.result()
    assert client.health().blockers == ["supervisor_unavailable"]
    eventually(lambda: client.health().ready, 300)
    assert (processes_with(mark), os.listdir("/var/lib/humanwork-sandbox/runs")) == ([], [])
    assert main_pid("hw-worker") == worker


def test_changing_the_release_and_back_keeps_a_runs_files(run):
    run.write("kept", b"x")
    for release in (Path(os.environ["FROM_WHEEL"]), Path("/usr/lib/humanwork-sandbox/bin")):
        sh(f"{release}/hw-host prepare")
        assert linux.read_text(f"/proc/{main_pid('hw-supervisor')}/cmdline").startswith(f"{release}/python")
        assert run.read("kept") == b"x"
