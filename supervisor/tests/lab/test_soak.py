"""What needs cgroups and quotas: a very short soak, and the Kubernetes node's smoke."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from hw_probes.contracts import CONTRACTS

pytestmark = pytest.mark.lab

KUBERNETES = Path(__file__).parents[2] / "deploy/kubernetes"


@pytest.mark.by_name("soak")
def test_a_soak_leaves_no_cgroup_and_no_quota(rig):
    rig.prepare()
    settings = {"mode": "qualification", "root": rig.root, "cgroupRoot": rig.cgroup, "manifest": rig.manifest}
    settings |= {"firstUid": rig.first_uid, "uidCount": 100, "poolSize": 1}
    argv = [sys.executable, "-m", "hw_probes.soak", "--operations=10", "--kills=1", "--callers=2", "--parent=/srv"]
    argv += ["--rounds=0"]  # the other faults take many minutes under emulation
    argv += [f"--setting={key}={value}" for key, value in settings.items()]
    done = subprocess.run(argv, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    report = json.loads(done.stdout)
    assert (report["findings"], report["mode"]) == ([], "qualification")
    assert {"pids_limit", "memory_limit", "workspace_output_limit"} < report["endings"].keys()
    assert (rig.leftovers(), rig.sandbox_processes()) == ([], [])


@pytest.mark.by_name("smoke")
def test_the_node_smoke_passes_and_then_the_supervisor_serves(rig):
    """As near to a privileged container as this guest gets: a cgroup and mounts of its own."""
    rig.prepare()
    block = (KUBERNETES / "daemonset.yaml").read_text().partition("config.toml: |\n")[2].partition("---")[0]
    (config := rig.place / "config").mkdir()
    own_uids = f"[supervisor]\nfirstUid = {rig.first_uid}\nuidCount = 100"
    (config / "config.toml").write_text(textwrap.dedent(block).replace("[supervisor]", own_uids))

    def container(name, root, *command):
        (cgroup := rig.cgroup.with_name(name)).mkdir()
        script = f"""
            echo $$ >{cgroup}/cgroup.procs
            mount -t tmpfs none /etc/humanwork-sandbox
            mount -t tmpfs none /run/humanwork-sandbox
            mount --bind {root} /var/lib/humanwork-sandbox
            exec "$@"
        """
        argv = ["unshare", "--mount", "sh", "-ec", script, "sh", KUBERNETES / "hw-node", *command, config]
        return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    (no_quotas := rig.place / "plain").mkdir()
    with container("bad-node", no_quotas, "smoke") as refused:
        said = refused.stdout.read()
    assert (refused.returncode, "project_quota_unavailable" in said, "NO_GO" in said) == (1, True, True), said

    with container("smoke", rig.root, "smoke") as smoke:
        said = smoke.stdout.read()
    assert (smoke.returncode, said.count("contained  ")) == (0, len(CONTRACTS)), said

    with container("serve", rig.root, "serve") as serving:
        try:
            assert any("serving in production mode" in line for line in serving.stdout)
            status = rig.sh(f"nsenter -t {serving.pid} -m hw-supervisor status --json")
            assert json.loads(status)["blockers"] == ["adr_cosign_pending"]
        finally:
            serving.terminate()
            serving.stdout.read()
    assert serving.returncode == 0
