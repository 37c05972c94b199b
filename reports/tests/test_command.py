"""`hw-cutover`, as a release manager and a signer use it."""

import base64
import json
import os
from pathlib import Path

import pytest
from pydantic.alias_generators import to_camel

from hw_probes import trial_adr
from hw_reports import cli, files, gather, page
from hw_reports.evidence import Evidence
from hw_reports.statement import PAYLOAD_TYPE, Statement
from hw_spec import adr, cosign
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


def test_check_exits_0_for_go_1_for_an_old_go_and_2_without_a_trusted_key(
    cutover, signed, evidence, origins, key, tmp_path
):
    (tmp_path / "trusted").write_text(f"\ufeff{SigningKey().public}\r\n{key.public}\r\n")
    status, summary = cutover("check", signed(evidence), "--trusted-key", tmp_path / "trusted")
    assert (status, summary["verdict"], summary["blockers"]) == (0, "GO", [])
    assert summary["signers"] == evidence["cosign"]["signers"]
    assert "other requirements" not in str(summary["notes"])
    status, said = cutover("check", signed(evidence))
    assert (status, "--trusted-key" in said) == (2, True)
    for origin in origins(evidence):
        origin["at"] = "2020-01-01T00:00:00Z"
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
    "a signed GO beside its blockers": (
        lambda path, key: rewrite(path, lambda statement: statement["predicate"].update(verdict="GO"), key),
        "do not follow",
    ),
    "a signed scope that does not follow": (
        lambda path, key: rewrite(path, lambda statement: statement["predicate"].update(scope="Every host."), key),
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
    assert gather.Collector(Path(stack.config))._running().foreign is None
    (tmp_path / "config.toml").write_text(f"configVersion = 1\n[supervisor]\nsigningKey = '{tmp_path}/key.pem'\n")
    elsewhere = gather.Collector(tmp_path / "config.toml")
    assert "this host's key is unknown" in elsewhere._running().foreign
    files.make_key(tmp_path / "key.pem")
    # A balancer may take /health to this host, and the operation to another.
    claimed = stack.connect().health().model_copy(update={"receipt_key": files.read_key(tmp_path / "key.pem").public})
    monkeypatch.setattr(gather.Health, "from_json", lambda data: claimed)
    assert "does not answer with this host's key" in elsewhere._running().foreign


def test_an_unexpected_failure_exits_2_and_writes_no_report(hw_cutover, evidence, monkeypatch, tmp_path):
    monkeypatch.setattr(gather.Collector, "collect", lambda *_, **__: Evidence.from_wire(evidence))
    monkeypatch.setattr(page, "write", lambda *_: 1 / 0)
    status, said = hw_cutover("report", "--out", tmp_path)
    assert (status, "ZeroDivisionError" in said, list(tmp_path.iterdir())) == (2, True, [])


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


def test_the_amendment_is_signed_in_a_file_and_a_namespace_of_its_own(command, tmp_path):
    config = SupervisorConfig(**trial_adr.cosigned(tmp_path), **trial_adr.amendment_unsigned(tmp_path))
    places = cosign.Places.of_amendment(config)

    def sign(signer, *options):
        options = ("--signer", signer, "--key", tmp_path / signer, *options)
        done = command("hw-cutover", "cosign", *options, cwd=tmp_path)
        return done.returncode, (done.stdout + done.stderr).decode()

    for name in trial_adr.SIGNERS:
        assert sign(name, "--amendment", "--adr", places.adr, "--file", places.cosign_file)[0] == 0
    for options, cause in {
        ("--amendment", "--adr", places.adr, "--file", config.cosign_file): "holds signatures over ADR-022",
        ("--adr", config.adr, "--file", places.cosign_file): "holds signatures over the amendment",
        ("--adr", adr.SHIPPED_AMENDMENT): "this is the amendment; to sign it, add --amendment",
        ("--amendment", "--adr", adr.SHIPPED): "this is ADR-022; to sign it, leave out --amendment",
        ("--amendment",): "the amendment does not list 'signer-a'",
    }.items():
        status, said = sign("signer-a", *options)
        assert (status, cause in said) == (2, True), said
    assert all(cosign.check(cosign.Papers.read(each)).cosigned for each in (places, cosign.Places.of(config)))
    for options, name in ((["--amendment"], "adr-022a.cosign"), ([], "adr-022.cosign")):
        assert not (tmp_path / name).exists()
        assert f" in {name}." in sign("signer-a", "--adr", places.adr, *options)[1]


def test_the_amendment_is_checked_and_shown_only_if_doctor_says_that_the_manifest_needs_it(
    cutover, signed, evidence, key, monkeypatch, tmp_path
):
    settings = trial_adr.cosigned(tmp_path) | trial_adr.amendment_unsigned(tmp_path)
    lines = "".join(f"{to_camel(name)} = '{value}'\n" for name, value in settings.items())
    (tmp_path / "config.toml").write_text(f"configVersion = 1\n[supervisor]\n{lines}")
    monkeypatch.setattr(gather, "_run", lambda *_: json.dumps(evidence["doctor"]).encode())
    monkeypatch.setattr(gather.Collector, "_running", lambda _: "no worker is asked in this test")

    def check():
        trials = Evidence.from_wire(evidence).trials
        gathered = gather.Collector(tmp_path / "config.toml").collect(trials, None, one_off_key=False).to_wire()
        path = signed(evidence | {name: gathered[name] for name in gathered.keys() & {"amendment"}})
        summary = cutover("check", path, "--trusted-key", key.public, "--page", tmp_path / "page.html")[1]
        return "amendment" in gathered, summary, (tmp_path / "page.html").read_text()

    recorded, summary, html = check()
    assert (recorded, summary["verdict"], summary["amendmentHash"], "Amendment" in html) == (False, "GO", None, False)

    evidence["doctor"]["checks"].append(evidence["doctor"]["checks"][0] | {"name": "adr_amendment_pending"})
    _, summary, html = check()
    blocker = summary["details"][-1]
    assert (blocker["name"], blocker["owner"]) == ("adr_amendment_pending", "the ADR's signers")
    assert "amendment.cosign is absent" in blocker["causes"][0]
    assert "hw-cutover cosign --amendment" in html

    trial_adr.amendment_cosigned(tmp_path)
    _, summary, html = check()
    assert (summary["blockers"], summary["amendmentHash"]) == (["adr_not_shipped"], trial_adr.AMENDMENT_HASH)
    assert f"<dt>Amendment</dt><dd><code>{trial_adr.AMENDMENT_HASH}" in html
