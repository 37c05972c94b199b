"""A host's life, by the two releases' own guides. It begins blank, with the package installed."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from hw_client.client import Client
from hw_reports.statement import Statement

pytestmark = pytest.mark.scenario("upgrade")

ETC, ROOT = Path("/etc/humanwork-sandbox"), Path("/var/lib/humanwork-sandbox")
#: All that `hw-host` may touch, but for the runs' files and the report.
STATE = """
find /etc/humanwork-sandbox /etc/systemd/system /etc/fstab /run/systemd/system /run/netns /opt/humanwork-qualification \
    \\( -type f -printf '%p %m %u %g ' -exec sha256sum {} \\; \\) -o -type l -printf '%p %l\\n' 2>/dev/null | sort
ls -d /etc/humanwork-sandbox /opt/*; stat -c '%a %U' /var/lib/humanwork-sandbox; findmnt -n /var/lib/humanwork-sandbox
for unit in hw-supervisor hw-worker; do systemctl is-active $unit; systemctl is-enabled $unit; done
"""


@pytest.fixture
def state(sh):
    return lambda: sh(f"set +e; {STATE}", status=None)


@pytest.fixture(scope="module")
def kept():
    """What one test leaves for the next."""
    return {}


def cut_short(step, number, *arguments, then=lambda: None):
    """Sends `hw-host` this signal once it has begun that step. Returns its status and its last line."""
    with subprocess.Popen(["hw-host", *arguments], stderr=subprocess.PIPE, text=True) as process:
        assert any(step in line for line in process.stderr)
        then()
        process.send_signal(number)
        said = process.stderr.read()
    return process.returncode, said.strip().rpartition("\n")[2]


def connect(eventually):
    client = Client.for_development("http://127.0.0.1:8787", (ETC / "tokens").read_text().strip())
    eventually(lambda: client.health().mode)
    return client


def daemon(sh):
    return sh("tr '\\0' ' ' </proc/$(systemctl show --value -p MainPID hw-supervisor)/cmdline")


def test_the_package_starts_nothing_and_has_its_users_and_completion(sh):
    assert sh("systemctl is-active hw-supervisor hw-worker", status=3).split() == ["inactive"] * 2
    sh("id hw-supervisor; id hw-worker")
    complete = "COMP_WORDS=(hw-host q); COMP_CWORD=1; $(complete -p hw-host | cut -d' ' -f3); echo $COMPREPLY"
    assert sh('bash -c "$SCRIPT"', SCRIPT=f". /usr/share/bash-completion/completions/hw-host; {complete}") == "qualify"
    assert "run `hw-host prepare` first" in sh("hw-host qualify", status=2)


def test_a_dry_run_says_what_it_would_do_and_does_none_of_it(sh, state):
    before = state()
    assert "format the blank disk /dev/vdb" in sh("hw-host prepare --disk $DISK --dry-run")
    assert (state(), sh("blkid -p $DISK", status=2)) == (before, "")


def test_a_prepare_that_fails_late_puts_everything_back(sh, state):
    before = state()
    drop_ins = "/etc/systemd/system/hw-supervisor.service.d"
    said = sh(f"touch {drop_ins}; trap 'rm {drop_ins}' EXIT; hw-host prepare --disk $DISK --proxy", status=2)
    assert "make the key that signs reports" in said.partition("hw-host: add")[2]
    assert "everything has been put back" in said
    assert (state(), sh("blkid -p $DISK", status=2)) == (before, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_prepare_that_is_interrupted_puts_everything_back(sh, state, number):
    before = state()
    ended = cut_short("make an image", number, "prepare", "--disk", os.environ["DISK"])
    assert ended == (130, "hw-host: everything has been put back")
    assert (state(), sh("blkid -p $DISK", status=2)) == (before, "")


def test_a_prepare_that_is_killed_can_be_run_again_and_again(sh, state):
    assert cut_short("write /etc", signal.SIGKILL, "prepare", "--disk", os.environ["DISK"])[0] == -signal.SIGKILL
    assert "format" not in sh("hw-host prepare --disk $DISK")
    before = state()
    assert "There is nothing to change." in sh("hw-host prepare --disk $DISK")
    assert state() == before


def test_a_disk_that_is_only_unmounted_keeps_its_key(sh):
    key = (ROOT / "signing-key.pem").read_bytes()
    assert "format" not in sh(f"umount {ROOT}; hw-host prepare --disk $DISK")
    assert (ROOT / "signing-key.pem").read_bytes() == key


def test_a_purge_leaves_the_keys(sh):
    keys = f"sha256sum {ROOT}/signing-key.pem {ETC}/*"
    before = sh(keys)
    sh("apt-get purge -y humanwork-sandbox")
    assert (sh(keys), os.path.exists("/usr/lib/humanwork-sandbox")) == (before, False)


def test_the_released_build_serves_a_run(sh, eventually, kept):
    sh(f"umount {ROOT}; wipefs -aq $DISK; sed -i /humanwork/d /etc/fstab; rm -r {ETC}")
    steps = ("select-the-release", "prepare-the-disk", "configure", "enable-the-proxy")
    script = "".join(f". /lab/released/steps/{step}.sh\n" for step in steps)
    # Its guide's own qualification leaves the host so.
    script += """
        hw-battery overlay /opt/humanwork-battery
        sed -i 's|^#manifestOverlay|manifestOverlay|' /etc/humanwork-sandbox/config.toml
        systemctl enable --now hw-supervisor hw-worker
    """
    sh(script, RELEASE="0.1.0")
    assert "/0.1.0/" in daemon(sh)
    client = connect(eventually)
    kept["run"] = run = client.run("acme")
    run.write("written", b"by the caller")
    assert run.exec(["python3", "-c", "open('made', 'w').write('by a program')"]).status == "ok"
    kept["key"] = client.health().receipt_key


def test_the_guide_upgrades_a_host_in_production_with_tls(sh, state, kept):
    settings = (ETC / "config.toml").read_text()
    name = "-subj /CN=lab -addext subjectAltName=DNS:localhost"
    sh(f"cd {ETC}; openssl req -x509 -newkey ed25519 -nodes {name} -keyout tls.key -out tls.crt; chmod 644 tls.key")
    sh(f"""printf 'tlsKey = "{ETC}/tls.key"\\ntlsCertificate = "{ETC}/tls.crt"\\n' >>{ETC}/config.toml""")
    sh("echo 127.0.0.1 localhost >/etc/hosts; . /lab/released/steps/go-to-production.sh; systemctl restart hw-worker")
    files = f"sha256sum {ETC}/config.toml {ETC}/manifest.toml {ETC}/tokens {ROOT}/signing-key.pem"
    before = sh(files)
    worker = {"SANDBOX_WORKER_URL": "https://localhost:8787", "SANDBOX_WORKER_CA_FILE": f"{ETC}/tls.crt"}
    said = sh(". /lab/steps/upgrade.sh", **worker)
    assert "This host is qualified. The verdict is NO_GO, for lab_run, adr_cosign_pending." in said
    assert (sh(files), kept["key"] in said) == (before, True)
    assert daemon(sh).endswith(" /usr/lib/humanwork-sandbox/bin/hw-supervisor serve")
    report = Statement.open(Path("/var/lib/humanwork-cutover/report.dsse.json"), [sh("hw-cutover key")])
    assert report.predicate.evidence.running.health.mode == "production"
    (ETC / "config.toml").write_text(settings)
    sh("systemctl restart hw-supervisor hw-worker")


def test_the_run_has_its_files_after_the_upgrade(eventually, kept):
    connect(eventually)
    assert (kept["run"].read("written"), kept["run"].read("made")) == (b"by the caller", b"by a program")
    kept["run"].write("later", b"by the new build")


def test_a_qualify_that_is_interrupted_serves_as_before(sh, state, eventually, kept, processes_with):
    before = state()

    def wait_for_the_attack():
        eventually(lambda: processes_with("wide-open"), 600)
        assert "another hw-host" in sh("hw-host qualify", status=2)

    ended = cut_short("attack the daemons", signal.SIGTERM, "qualify", then=wait_for_the_attack)
    assert (ended, processes_with("hw_probes")) == ((130, "hw-host: everything has been put back"), [])
    assert state() == before
    assert connect(eventually).health().ready


def test_a_host_that_is_not_qualified_is_told_why_and_serves_as_before(sh, state):
    sh("cd /usr/bin; cp -p bwrap /run/bwrap; cp bwrap new; echo >>new; mv new bwrap")
    try:
        before = state()
        assert "pin the installed bwrap" in sh("hw-host qualify --pin-bwrap --dry-run")
        said = sh("hw-host qualify", status=1)
        assert ("\nbwrap_hash_mismatch\n" in said, state()) == (True, before)
    finally:
        sh("mv /run/bwrap /usr/bin/bwrap")


def test_the_guide_rolls_back_and_the_removal_leaves_the_keys_and_the_files(sh, eventually, kept):
    report_key = (ETC / "report-key.pem").read_bytes()
    sh(". /lab/steps/roll-back.sh")
    assert ("/0.1.0/" in daemon(sh), os.path.exists("/usr/lib/humanwork-sandbox")) == (True, False)
    assert (connect(eventually).health().receipt_key, (ETC / "report-key.pem").read_bytes()) == (
        kept["key"],
        report_key,
    )
    run = kept["run"]
    assert [run.read(name) for name in ("made", "later")] == [b"by a program", b"by the new build"]
    assert run.exec(["python3", "-c", "pass"]).status == "ok"
