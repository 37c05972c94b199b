"""A very short soak with cgroups and quotas."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.lab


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
