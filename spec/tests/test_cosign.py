"""The cosign check, against the real ssh-keygen, with throwaway keys and a test ADR."""

import json
import os
import shutil
from pathlib import Path

import pytest

from hw_probes import trial_adr
from hw_spec import adr, cosign
from hw_spec.config import SupervisorConfig
from hw_spec.hashing import digest
from hw_spec.policy import Policy

TRIAL_HASH = digest(trial_adr.TEXT.encode())


@pytest.fixture
def places(tmp_path):
    return cosign.Places.of(SupervisorConfig(**trial_adr.cosigned(tmp_path)))


def check(places):
    return cosign.check(cosign.Papers.read(places))


def edit(places, change):
    file = json.loads(places.cosign_file.read_text())
    change(file["signatures"])
    places.cosign_file.write_text(json.dumps(file))


def sign_again(places, key, adr_hash=TRIAL_HASH, **options):
    signature = trial_adr.sign("signer-c", places.adr.with_name(key), adr_hash, **options).signature
    edit(places, lambda signatures: signatures[2].update(signature=signature))


def one_key_under_two_names(places):
    with places.allowed_signers.open("a") as file:
        file.write(f"signer-c {places.adr.with_name('signer-a.pub').read_text()}")
    sign_again(places, "signer-a")


def unknown_key(places):
    trial_adr.new_key(places.adr.with_name("stranger"))
    sign_again(places, "stranger")


def edited_with_the_digests(places):
    places.adr.write_text(trial_adr.TEXT + " ")
    edit(places, lambda signatures: [each.update(adrHash=digest(places.adr.read_bytes())) for each in signatures])


def expired(places):
    text = places.allowed_signers.read_text()
    places.allowed_signers.write_text(text.replace("signer-b ", 'signer-b valid-before="20200101" '))


def fifo(places):
    places.cosign_file.unlink()
    os.mkfifo(places.cosign_file)


def link_through(places, mode, home):
    """Moves allowed_signers to `home`, and leads there through a second link, in a folder with this mode."""
    way = places.adr.with_name("way")
    way.mkdir()
    way.chmod(mode)
    (way / "link").symlink_to(places.allowed_signers.rename(way.parent / home))
    places.allowed_signers.symlink_to("way/link")


FAULTS = {
    "absent": (lambda p: p.cosign_file.unlink(), "adr.cosign is absent"),
    "empty": (lambda p: p.cosign_file.write_text("\n"), "adr.cosign is empty"),
    "not JSON": (lambda p: p.cosign_file.write_text("signed"), "not valid JSON"),
    "a FIFO": (fifo, "not a regular file"),
    "too large": (lambda p: os.truncate(p.cosign_file, 1 << 30), "is larger than"),
    "no signature": (lambda p: edit(p, list.clear), "signer-a has not signed; signer-b"),
    "a missing signer": (lambda p: edit(p, list.pop), "signer-c has not signed"),
    "one signer twice": (lambda p: edit(p, lambda s: s.append(s[0])), "signer-a has more than one"),
    "an unlisted signer": (lambda p: edit(p, lambda s: s.append(s[0] | {"signer": "d"})), "does not list"),
    "one key under two names": (one_key_under_two_names, "signer-a and signer-c signed with the same key"),
    "an unknown key": (unknown_key, "signer-c signed with an unknown key"),
    "another signer's key": (lambda p: sign_again(p, "signer-b"), "signer-c signed with an unknown key"),
    "an expired key": (expired, "signer-b signed with an unknown key"),
    "another namespace": (lambda p: sign_again(p, "signer-c", namespace="git"), "signature of signer-c is not"),
    "no signature at all": (lambda p: edit(p, lambda s: s[0].update(signature="")), "signature of signer-a is not"),
    "an edited ADR": (lambda p: p.adr.write_text(trial_adr.TEXT + " "), "the ADR was edited since signer-a"),
    "edited digests too": (edited_with_the_digests, "signature of signer-a is not"),
    "an ADR with no signers": (lambda p: p.adr.write_text("Signers:\n"), "needs one line"),
    "a pattern as a signer": (lambda p: p.adr.write_text("Signers: *\n"), "needs one line"),
    "no allowed signers": (lambda p: p.allowed_signers.unlink(), "allowed_signers is absent"),
    "signers that anyone can add": (lambda p: p.allowed_signers.chmod(0o666), "changed by every user"),
    "signers that a group can add": (lambda p: p.allowed_signers.chmod(0o664), "signers can be changed by its group"),
    "signatures that a group can add": (lambda p: p.cosign_file.chmod(0o664), "cosign can be changed by its group"),
    "an open folder": (lambda p: p.adr.parent.chmod(0o777), "changed by every user"),
    "a link into an open folder": (lambda p: link_through(p, 0o777, "way/list"), "way can be changed"),
    "a link by way of an open folder": (lambda p: link_through(p, 0o777, "list"), "way can be changed"),
}


def test_three_signers_with_three_keys_cosign(places):
    status = check(places)
    assert (status.cosigned, status.cause, status.adr_hash) == (True, None, TRIAL_HASH)
    assert list(status.signers) == list(trial_adr.SIGNERS)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_refused_with_its_cause(places, fault):
    cause_it, cause = FAULTS[fault]
    cause_it(places)
    status = check(places)
    assert not status.cosigned
    assert cause in status.cause


@pytest.mark.parametrize("line", ["{}", "  {} signer-b", 'namespaces="humanwork-adr-022" {} b@laptop', "\ufeff{}\r"])
def test_a_key_without_a_name_is_told_from_an_unknown_key(places, line):
    first, second, third = places.allowed_signers.read_text().splitlines()
    bare = line.format(second.removeprefix("signer-b "))
    places.allowed_signers.write_text(f"# {second}\n\n{first}\n{bare}\nssh-rsa AAAAB\n{third}\n")
    (problem,) = check(places).problems
    assert problem.startswith("line 4 of allowed_signers is missing the name (the principal)")
    assert problem.endswith("begin the line with signer-b and a space")


def test_a_misspelt_name_and_utf_16_are_pointed_out(places):
    text = places.allowed_signers.read_text()
    places.allowed_signers.write_text(text.replace("signer-b", "signer-B") + "#" + text.splitlines()[1])
    assert check(places).cause.endswith("that name today (see the name and the options in its line 2)")
    places.allowed_signers.write_text(text, "utf-16")
    assert "save it as UTF-8" in check(places).cause


def test_links_through_closed_folders_work(places):
    link_through(places, 0o755, "list")
    assert check(places).cosigned


@pytest.mark.root
@pytest.mark.parametrize("name", ["list", "way", "way/link"])
def test_nothing_on_the_way_may_be_another_users(places, name):
    link_through(places, 0o1777, "list")
    assert check(places).cosigned
    os.lchown(places.adr.parent / name, 65534, 0)
    assert f"{name} belongs to the user 65534" in check(places).cause


def test_files_from_a_windows_editor_work(places):
    for path in (places.cosign_file, places.allowed_signers):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert check(places).cosigned
    assert adr.Adr.parse(b"\xef\xbb\xbfSigners: a, b\r\n", "adr").signers == ("a", "b")


def test_path_cannot_replace_ssh_keygen(places, tmp_path, monkeypatch):
    shutil.copy("/usr/bin/false", tmp_path / "ssh-keygen")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert check(places).cosigned


def test_the_shipped_adr_is_the_one_in_the_manual_and_a_test_cosign_does_not_cover_it(places):
    written = (Path(__file__).parents[2] / "docs/decisions/022-sandbox-substrate.md").read_bytes()
    assert cosign.shipped_adr_hash() == digest(written)
    assert b"Status" not in written
    status = check(cosign.Places(adr.SHIPPED, places.cosign_file, places.allowed_signers))
    assert (status.cosigned, status.signers) == (False, {"AlexD": None, "Paul": None, "Eusden": None})


def test_adr_022_is_frozen():
    assert adr.shipped_adr_hash() == "sha256:a3aa125ade6419a55b19a6c0dae478c588323d0af83120aa6884000b64c3ded3"


def test_the_shipped_amendment_is_the_one_in_the_manual_and_has_the_same_signers(places):
    written = (Path(__file__).parents[2] / "docs/decisions/022a-amendment.md").read_bytes()
    assert adr.shipped_amendment_hash() == digest(written) == Policy(policy_version=1).amendment_hash
    assert adr.Adr.parse(written, "").signers == adr.Adr.parse(adr.SHIPPED.read_bytes(), "").signers
    settings = trial_adr.amendment_cosigned(places.adr.parent) | {"amendment": None}
    status = check(
        cosign.Places.of_amendment(SupervisorConfig(**settings, allowed_signers=str(places.allowed_signers)))
    )
    assert (status.cosigned, status.adr_hash) == (False, digest(written))


def test_the_amendment_needs_a_cosign_of_its_own(tmp_path):
    config = SupervisorConfig(**trial_adr.cosigned(tmp_path), **trial_adr.amendment_unsigned(tmp_path))
    places = cosign.Places.of_amendment(config)
    assert "amendment.cosign is absent" in check(places).cause
    shutil.copy(config.cosign_file, places.cosign_file)
    assert not check(places).cosigned
    trial_adr.amendment_cosigned(tmp_path)
    assert (check(places).cosigned, check(places).adr_hash) == (True, trial_adr.AMENDMENT_HASH)
    places.adr.write_text(trial_adr.AMENDMENT_TEXT + " ")
    assert "the amendment was edited since signer-a" in check(places).cause
    assert check(cosign.Places.of(config)).cosigned


def test_a_signature_counts_only_in_its_documents_namespace(tmp_path):
    """With the two sets of paths swapped, nothing but the namespace is wrong."""
    one, other = trial_adr.cosigned(tmp_path), trial_adr.amendment_cosigned(tmp_path)
    swapped = SupervisorConfig(
        adr=other["amendment"],
        cosign_file=other["amendment_cosign_file"],
        amendment=one["adr"],
        amendment_cosign_file=one["cosign_file"],
        allowed_signers=one["allowed_signers"],
    )
    assert "in the namespace 'humanwork-adr-022';" in check(cosign.Places.of(swapped)).cause
    assert "in the namespace 'humanwork-adr-022a';" in check(cosign.Places.of_amendment(swapped)).cause
