import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hw_spec.doctor import Hashes
from hw_spec.hashing import digest
from hw_supervisor.daemon.doctor import Examination, as_json


def doctor(command, *options, **env):
    done = command("hw-supervisor", "doctor", "--json", *options, env=env)
    report = json.loads(done.stdout)
    return done.returncode, report, {check["name"]: check for check in report["checks"] if not check["ok"]}


def test_this_host_is_fit_for_development_and_no_go_for_production(command):
    status, report, failed = doctor(command, "--mode", "development")
    assert (status, report["modes"]["development"], report["cutover"]) == (0, {"ready": True, "blockers": []}, "NO_GO")
    assert (
        set(report["modes"]["production"]["blockers"])
        == failed.keys() - {"proxy_only_unavailable"}
        >= {"adr_cosign_pending"}
    )
    assert all(check["fix"] for check in failed.values())
    done = command("hw-supervisor", "doctor", "--mode", "production")
    assert (done.returncode, b"FAIL  adr_cosign_pending" in done.stdout) == (1, True)


def test_development_mode_is_no_go_even_where_nothing_is_missing():
    hashes = {field.alias: digest(b"") for field in Hashes.model_fields.values()} | {"nativePrograms": {}}
    records = [as_json(Examination([], Hashes.from_wire(hashes)), mode) for mode in ("development", "production")]
    assert [(each["ready"], each["cutover"], each["blockers"]) for each in records] == [
        (True, "NO_GO", ["development_mode"]),
        (True, "GO", []),
    ]


def old(path):
    path.write_text("#!/bin/sh\necho bubblewrap 0.6.1\n")
    path.chmod(0o755)


def setuid(path):
    """The copy has no execute bit for anyone else, so it gives nobody anything."""
    shutil.copy(shutil.which("bwrap"), path)
    path.chmod(0o4700)


@pytest.mark.parametrize(
    ("make", "setting", "blocker", "fix"),
    [
        (lambda path: None, "", "bwrap_missing", "apt-get install bubblewrap"),
        (old, "", "bwrap_too_old", "Debian 12"),
        (setuid, "", "bwrap_setuid", "chmod u-s"),
        (lambda p: p.symlink_to(shutil.which("bwrap")), "bwrapVersion = '9.9.9'", "bwrap_version_mismatch", "pinned"),
        (old, f"bwrapHash = 'sha256:{'0' * 64}'", "bwrap_hash_mismatch", "pinned"),
    ],
)
def test_a_bad_bwrap_is_named_with_its_fix(command, open_folder, make, setting, blocker, fix):
    make(open_folder / "bwrap")
    config = open_folder / "config.toml"
    config.write_text(
        f"configVersion = 1\n[supervisor]\nmode = 'development'\nbwrapPath = '{open_folder}/bwrap'\n{setting}"
    )
    status, report, failed = doctor(command, "--config", config)
    assert (status, report["modes"]["development"]["blockers"]) == (1, [blocker])
    assert fix in failed[blocker]["fix"]


def test_a_failed_run_prints_the_doctors_advice(command, open_folder):
    old(open_folder / "bwrap")
    path = {"PATH": f"{open_folder}:{os.environ['PATH']}"}
    done = command("hw-sandbox", "run", "--", "true", env=path)
    assert done.returncode == 125
    assert doctor(command, **path)[2]["bwrap_too_old"]["fix"].encode() in done.stderr


@pytest.mark.parametrize(("kind", "blocker"), [("user", "user_namespaces_disabled"), ("net", "namespace_disabled")])
def test_namespaces_that_are_turned_off_are_named(kind, blocker):
    """The limit is set in a user namespace of the test's own, and so changes nothing on the host."""
    script = f'echo 0 >/proc/sys/user/max_{kind}_namespaces && exec setpriv --inh-caps=-all --ambient-caps=-all "$@"'
    unshare = ["unshare", "--user", "--map-user=1000", "--map-group=1000", "--keep-caps", "sh", "-c", script, "sh"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this host gives user namespaces to bwrap alone")
    argv = [*unshare, Path(sys.executable).parent / "hw-sandbox", "run", "--", "true"]
    done = subprocess.run(argv, capture_output=True, text=True, input="")
    assert done.returncode == 125
    assert f"{blocker}: user.max_{kind}_namespaces is 0. Fix: echo user.max_{kind}_namespaces=" in done.stderr


def test_doctor_says_which_runtimes_are_not_pinned(command):
    assert re.search(rb"\nruntimes:\n.*\n  toolbox +not pinned", command("hw-supervisor", "doctor").stdout, re.DOTALL)
