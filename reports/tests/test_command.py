"""`hw-cutover`, as a release manager and a signer use it."""

import base64
import json
import os
from functools import partial
from pathlib import Path

import pytest

from hw_probes import trial_adr
from hw_reports import cli, files, gather, page
from hw_reports.evidence import Evidence
from hw_reports.statement import PAYLOAD_TYPE, Statement
from hw_spec import cosign
from hw_spec.config import SupervisorConfig
from hw_spec.dsse import SigningKey
from hw_spec.errors import InputError
from hw_spec.hashing import digest


@pytest.fixture
def cutover(command):
    def call(*arguments):
        done = command("hw-cutover", *arguments, "--json")
        return done.returncode, json.loads(done.stdout) if done.stdout else done.stderr.decode()

    return call


def rewrite(path, change, key=None):
    """Changes the statement, and signs it again only if given a key."""
    envelope = json.loads(path.read_text())
    statement = json.loads(base64.b64decode(envelope["payload"]))
    change(statement)
    payload = json.dumps(statement).encode()
    envelope["payload"] = base64.b64encode(payload).decode()
    path.write_text(json.dumps(key.sign_to_wire(PAYLOAD_TYPE, payload) if key else envelope))


def claim_go(statement):
    statement["predicate"] |= {"verdict": "GO", "blockers": []}


def test_check_exits_0_for_go_1_for_an_old_go_and_2_without_a_trusted_key(cutover, signed, evidence, key, tmp_path):
    (tmp_path / "trusted").write_text(f"\ufeff{SigningKey().public}\r\n{key.public}\r\n")
    status, summary = cutover("check", signed(evidence), "--trusted-key", tmp_path / "trusted")
    assert (status, summary["verdict"], summary["blockers"]) == (0, "GO", [])
    assert any("not the shipped one" in note for note in summary["notes"])
    status, said = cutover("check", signed(evidence))
    assert (status, "--trusted-key" in said) == (2, True)
    for record in (evidence, *evidence["trials"].values()):
        record["origin"]["at"] = "2020-01-01T00:00:00Z"
    status, summary = cutover("check", signed(evidence), "--trusted-key", key.public)
    assert Statement.open(signed(evidence), [key.public]).predicate.verdict == "GO"
    assert (status, summary["verdict"], summary["blockers"]) == (1, "NO_GO", ["evidence_stale"])


TAMPERING = {
    "another verdict": (lambda path, key: rewrite(path, claim_go), "signature does not match"),
    "another key": (lambda path, key: rewrite(path, claim_go, SigningKey()), "not among the trusted"),
    "a signed verdict that does not follow": (lambda path, key: rewrite(path, claim_go, key), "do not follow"),
    "a signed subject that does not follow": (
        lambda path, key: rewrite(path, lambda statement: statement["subject"].pop(), key),
        "do not follow",
    ),
    "a later version": (
        lambda path, key: rewrite(path, lambda statement: statement["predicate"].update(reportVersion=2), key),
        "reportVersion",
    ),
    "an unknown key in a union": (
        lambda path, key: rewrite(path, lambda s: s["predicate"]["evidence"].update(wheel={"hush": 1}), key),
        "hush: unknown field.*'hash'",
    ),
    "a receipt": (lambda path, key: path.write_text(json.dumps(key.sign_to_wire("receipt", b"{}"))), "payloadType"),
    "cut short": (lambda path, key: os.truncate(path, 1000), "not valid JSON"),
    "huge": (lambda path, key: os.truncate(path, 1 << 32), "is larger than"),
    "absent": (lambda path, key: path.unlink(), "cannot be read"),
}


@pytest.mark.parametrize("name", TAMPERING)
def test_a_tampered_report_does_not_open(signed, evidence, key, name):
    evidence["wheel"] = "it is gone"
    tamper, cause = TAMPERING[name]
    tamper(path := signed(evidence), key)
    with pytest.raises(InputError, match=cause):
        Statement.open(path, [key.public])


def test_a_one_off_key_is_never_go_even_if_it_is_trusted(command, signed, evidence, key):
    path = signed(evidence | {"signedWithOneOffKey": True})
    for options in ((), ("--trusted-key", key.public)):
        done = command("hw-cutover", "check", path, *options)
        assert (done.returncode, done.stdout[:6], b"one-off key" in done.stdout) == (1, b"NO_GO:", True)
    rewrite(path, claim_go, key)
    assert command("hw-cutover", "check", path).returncode == 2


def test_securesystemslib_verifies_the_report(signed, evidence, key):
    dsse, signer, errors = (pytest.importorskip(f"securesystemslib.{n}") for n in ("dsse", "signer", "exceptions"))
    raw = base64.b64decode(key.public.removeprefix("ed25519:"))
    public = signer.SSlibKey(digest(raw), "ed25519", "ed25519", {"public": raw.hex()})
    path = signed(evidence)
    envelope = dsse.Envelope.from_dict(json.loads(path.read_text()))
    assert list(envelope.verify([public], 1)) == [public.keyid]
    statement = json.loads(envelope.payload)
    assert (envelope.payload_type, statement["_type"]) == (PAYLOAD_TYPE, "https://in-toto.io/Statement/v1")
    names = ["humanwork_sandbox.whl", "bin/capability-shell", "manifest.toml", "seccomp.bpf"]
    assert [subject["name"] for subject in statement["subject"]] == names
    rewrite(path, lambda statement: statement["subject"].pop())
    with pytest.raises(errors.VerificationError):
        dsse.Envelope.from_dict(json.loads(path.read_text())).verify([public], 1)


def test_production_reuses_only_records_that_its_own_key_signed(
    cutover, command, own_stack, signed, evidence, tmp_path
):
    stack = own_stack()
    stack.connect()
    config, own_key = tmp_path / "config.toml", tmp_path / "key.pem"
    (tmp_path / "tokens").write_text(f"\ufeff{stack.token}\r\n")
    port = stack.url.rpartition(":")[2]
    config.write_text(f"configVersion = 1\n[worker]\nport = {port}\ntokenFile = '{tmp_path}/tokens'\n")
    public = command("hw-cutover", "key", own_key).stdout.decode().strip()
    options = ("report", "--config", config, "--key", own_key, "--out", tmp_path)

    earlier = signed(evidence).read_bytes()
    status, said = cutover(*options)
    assert (status, "cannot be reused" in said, (tmp_path / "report.dsse.json").read_bytes()) == (2, True, earlier)

    signer = SigningKey.from_pem(own_key.read_bytes(), "")
    rewrite(tmp_path / "report.dsse.json", lambda statement: statement["predicate"].update(signedBy=public), signer)
    earlier = (tmp_path / "report.dsse.json").read_bytes()
    status, summary = cutover(*options)
    assert (tmp_path / "previous.dsse.json").read_bytes() == earlier
    foreign = {f"evidence_from_another_{what}" for what in ("build", "manifest", "host")}
    assert (status, summary["signedBy"]) == (1, public)
    assert foreign | {"adr_cosign_pending", "development_mode"} <= set(summary["blockers"])
    assert "the supervisor that runs now has" in str(summary["details"])
    assert not {"probe_missing", "signing_key_missing", "supervisor_unavailable"} & set(summary["blockers"])


def test_records_of_an_attack_on_another_supervisor_are_not_reused(signed, evidence, key):
    assert cli._earlier_trials(signed(evidence), [key.public]).battery.record
    evidence["running"]["foreign"] = "it does not answer with this host's key"
    with pytest.raises(InputError, match="cannot be reused: it does not answer"):
        cli._earlier_trials(signed(evidence), [key.public])


def test_a_key_that_others_can_read_signs_nothing(cutover, tmp_path):
    (tmp_path / "key.pem").write_bytes(SigningKey().to_pem())
    (tmp_path / "key.pem").chmod(0o644)
    status, said = cutover("report", "--key", tmp_path / "key.pem", "--out", tmp_path / "out")
    assert (status, "chmod 600" in said, (tmp_path / "out").exists()) == (2, True, False)


def test_only_a_supervisor_with_this_hosts_key_is_this_hosts(own_stack, monkeypatch, tmp_path):
    stack = own_stack()
    stack.connect()
    monkeypatch.setenv("SANDBOX_WORKER_URL", stack.url)
    monkeypatch.setenv("SANDBOX_WORKER_TOKEN", stack.token)
    assert gather.Site(Path(stack.config))._running().foreign is None
    (tmp_path / "config.toml").write_text(f"configVersion = 1\n[supervisor]\nsigningKey = '{tmp_path}/key.pem'\n")
    elsewhere = gather.Site(tmp_path / "config.toml")
    assert "this host's key is unknown" in elsewhere._running().foreign
    files.make_key(tmp_path / "key.pem")
    # A balancer may take /health to this host, and the operation to another.
    claimed = stack.connect().health().model_copy(update={"receipt_key": files.read_key(tmp_path / "key.pem").public})
    monkeypatch.setattr(gather.Health, "from_json", lambda data: claimed)
    assert "does not answer with this host's key" in elsewhere._running().foreign


def test_an_unexpected_failure_exits_2_and_writes_no_report(evidence, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(gather.Site, "examine", lambda *_, **__: Evidence.from_wire(evidence))
    monkeypatch.setattr(page, "write", lambda *_: 1 / 0)
    for default in ("DEFAULT_CONFIG", "DEFAULT_KEY"):
        monkeypatch.setattr(cli, default, tmp_path / "absent")
    monkeypatch.setattr(cli, "app", partial(cli.app, ["report", "--out", str(tmp_path)]))
    with pytest.raises(SystemExit) as ended:
        cli.main()
    assert (ended.value.code, "ZeroDivisionError" in capsys.readouterr().err, list(tmp_path.iterdir())) == (2, True, [])


def test_each_signer_adds_a_signature_with_their_own_key(command, tmp_path):
    places = cosign.Places.of(SupervisorConfig(**trial_adr.unsigned(tmp_path)))

    def sign(signer, key, adr=places.adr):
        options = ("--signer", signer, "--key", tmp_path / key, "--adr", adr, "--file", places.cosign_file)
        done = command("hw-cutover", "cosign", *options)
        return done.returncode, (done.stdout + done.stderr).decode()

    assert "Still to sign: signer-b, signer-c" in sign("signer-a", "signer-a")[1]
    so_far = places.cosign_file.read_bytes()
    other = tmp_path / "other.md"
    other.write_text("Signers: signer-b\n")
    for arguments, cause in {
        ("signer-b", "signer-a"): "each signer needs their own",
        ("signer-d", "signer-b"): "does not list 'signer-d'",
        ("signer-b", "adr.md"): "did not sign",
        ("signer-b", "signer-b", other): "use a new file",
    }.items():
        status, said = sign(*arguments)
        assert (status, cause in said, places.cosign_file.read_bytes()) == (2, True, so_far)
    lines = [sign(name, name)[1].splitlines()[-1] for name in trial_adr.SIGNERS]
    assert lines == places.allowed_signers.read_text().splitlines()
    assert cosign.check(cosign.Papers.read(places)).cosigned
