"""Our AppArmor profile beside Ubuntu's for bwrap. It needs Linux 6.7 and AppArmor 4: `nox -s lab_kernel`.

Debian's kernel lacks Ubuntu's restriction. A profile that allows everything but user namespaces stands in for it.
"""

import os
import subprocess
from pathlib import Path

import pytest

from hw_host import apparmor, release
from hw_host.changes import Changes

ARCHIVE, TREE = Path("/lab/apparmor-4.tar"), Path("/srv/apparmor-4")

pytestmark = pytest.mark.scenario("kernel")

UNCONFINED = "setpriv --reuid 65534 --regid 65534 --clear-groups"
AS_A_USER = f"aa-exec --profile restricted -- {UNCONFINED}"
USES_A_CAPABILITY = "bwrap --unshare-user --uid 0 --cap-add ALL --ro-bind / / unshare --net true"
WITHDRAWN = "abi <abi/4.0>, profile humanwork-bwrap /usr/bin/bwrap flags=(unconfined) { userns, }"


def passes(script):
    return subprocess.run(["sh", "-ec", script]).returncode == 0


@pytest.fixture(scope="module", autouse=True)
def _apparmor_4():
    assert passes(f"mkdir -p {TREE} /etc/apparmor.d; tar -xf {ARCHIVE} -C {TREE}")
    libraries = TREE / "usr/lib/x86_64-linux-gnu"
    parser = f"usr/sbin/apparmor_parser --config-file=/dev/null --skip-cache --base={TREE}/etc/apparmor.d"
    for name, program in {"apparmor_parser": parser, "aa-exec": "usr/bin/aa-exec"}.items():
        script = f'#!/bin/sh\nexec {libraries}/ld-linux-x86-64.so.2 --library-path {libraries} {TREE}/{program} "$@"\n'
        Path("/usr/local/bin", name).write_text(script)
        Path("/usr/local/bin", name).chmod(0o755)
    ours = (release.SHARE / "apparmor/humanwork-sandbox").read_text()
    stand_in = ours.replace("  userns,", "").replace("humanwork-sandbox", "restricted").replace("rwlkmix", "rwlkmpix")
    subprocess.run(["apparmor_parser", "--replace"], input=stand_in, text=True, check=True)


@pytest.fixture
def changes(monkeypatch, tmp_path):
    (tmp_path / "restriction").write_text("1\n")
    monkeypatch.setattr(apparmor, "RESTRICTION", tmp_path / "restriction")
    yield (made := Changes())
    made.undo()
    assert passes("systemctl restart hw-supervisor")


def test_only_the_supervisor_gets_user_namespaces_and_the_battery_holds_under_the_profile(changes, python):
    assert not passes(f"{AS_A_USER} unshare --user true")
    Path("/etc/apparmor.d/humanwork-bwrap").write_text(WITHDRAWN)
    assert passes(f"apparmor_parser --replace /etc/apparmor.d/humanwork-bwrap; {AS_A_USER} {USES_A_CAPABILITY}")

    for step in apparmor.steps():
        step.apply(changes)
    assert list(apparmor.steps()) == []
    assert not passes(f"{AS_A_USER} bwrap --unshare-user --ro-bind / / true")

    ubuntus = TREE / "usr/share/apparmor/extra-profiles/bwrap-userns-restrict"
    changes.on_undo(lambda: passes(f"apparmor_parser --remove {ubuntus}"))
    assert passes(f"apparmor_parser --replace {ubuntus}; {AS_A_USER} bwrap --unshare-user --ro-bind / / true")
    assert not passes(f"{AS_A_USER} {USES_A_CAPABILITY}")
    # An ordinary user's stack works under Ubuntu's profile. Such a user is unconfined, and the stand-in would not do:
    # after no_new_privs, the kernel lets only an unconfined process enter another profile.
    in_a_sandbox = "hw-sandbox run -- grep unpriv_bwrap /proc/self/attr/current"
    assert passes(f"cd /; {UNCONFINED} env -i PATH=/usr/bin HOME=/tmp {in_a_sandbox}")

    assert passes("systemctl restart hw-supervisor")
    label = python("print(open('/proc/self/attr/current').read())", network="proxy-only")
    assert (label.status, label.stdout.strip()) == ("ok", "humanwork-sandbox (enforce)")
    worker = {name: value for name, value in os.environ.items() if name.startswith("SANDBOX_WORKER_")}
    for target, outcome in (("supervisor", b" contained"), ("wide-open", b" escaped")):
        argv = [*apparmor.prefix(), "hw-battery", "run", "--target", target]
        summary = subprocess.run(argv, env=os.environ | worker, stdout=subprocess.PIPE).stdout
        assert b"," not in summary.splitlines()[-1], summary.decode()
        assert summary.strip().endswith(outcome)
