"""The manifest and the configuration, as people write them."""

import hashlib

import pytest

from hw_probes import trial_adr
from hw_spec.config import Config
from hw_spec.errors import InputError
from hw_spec.manifest import LoadedManifest
from hw_supervisor.manifests import shipped

MANIFEST = shipped("production")
OVERLAY = b'overlayVersion = 1\n[runtimes.extra]\nprograms = ["x"]\n'


@pytest.mark.parametrize(
    "data", [MANIFEST + b"# a comment\n", MANIFEST.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + MANIFEST], ids=range(3)
)
def test_the_hash_is_of_the_exact_bytes_whatever_an_editor_did(data):
    loaded = LoadedManifest.parse(data, "m.toml")
    assert loaded.manifest == LoadedManifest.parse(MANIFEST, "m.toml").manifest
    assert loaded.hash == f"sha256:{hashlib.sha256(data).hexdigest()}"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("manifestVersion = 1", "manifestVersion = 2", "manifestVersion"),
        ("programs =", "progams =", "runtimes.browser.progams: unknown field; did you mean 'programs'"),
        ('["python3"]', '["/bin/bash"]', "is a shell"),
        ('["python3"]', "[]", "runtimes.browser.programs"),
        ('defaultRuntime = "python"', 'defaultRuntime = "pyton"', "defaultRuntime: .* did you mean 'python'"),
        ("timeoutMs = 30_000", "timeoutMs = 999_000", "limits.timeoutMs: is above its ceiling of 900000"),
        ("stdioMaxBytes = 262_144", "outputMaxBytes = 1", "limits.outputMaxBytes: this legacy name"),
        ('binds = ["/usr"]', 'binds = ["/usr/../root"]', "runtimes.browser.binds.0"),
        ("${cpus}", "${cores}", "unknown placeholder"),
        ("hosts = []", 'hosts = ["https://pypi.org"]', "egress.hosts.0: write a host"),
        ("hosts = []", 'hosts = ["*"]', "egress.hosts.0"),
        ("allowRanges = []", 'allowRanges = ["10.1.2.3/8"]', "egress.allowRanges.0"),
        ("[store]", "[store", r"not valid TOML: .*line \d+"),
    ],
)
def test_a_mistake_is_reported_with_file_and_key(old, new, message):
    with pytest.raises(InputError, match=f"^m.toml: .*{message}"):
        LoadedManifest.parse(MANIFEST.replace(old.encode(), new.encode()), "m.toml")


def test_only_development_ships_with_the_toolbox():
    production, development = (LoadedManifest.parse(shipped(m), "").manifest for m in ("production", "development"))
    assert (production.default_runtime, list(production.runtimes)) == ("python", ["browser", "python"])
    assert production.runtimes["python"].helpers == []
    assert development.default_runtime == "toolbox"


def test_an_overlay_adds_runtimes_and_replaces_none():
    base = LoadedManifest.parse(MANIFEST, "m.toml")
    merged = base.with_overlay(OVERLAY, "o.toml")
    assert set(merged.manifest.runtimes) == {*base.manifest.runtimes, "extra"}
    assert (merged.hash, merged.overlay_hash) == (base.hash, f"sha256:{hashlib.sha256(OVERLAY).hexdigest()}")
    with pytest.raises(InputError, match=r"runtimes\.python: the manifest has this runtime"):
        base.with_overlay(OVERLAY.replace(b"extra", b"python"), "o.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[supervisor]\ncgroupRot = '/x'", "supervisor.cgroupRot: unknown field; did you mean 'cgroupRoot'"),
        ("[supervisor]\nmode = 'none'", "supervisor.mode"),
        ("[supervisor]\nfirstUid = 0", "supervisor.firstUid"),
        ("[supervisor]\nmanifestOverlay = '/o.toml'", "production refuses an overlay"),
        (f"socket = '/{'x' * 200}'", "107 bytes"),
    ],
)
def test_a_bad_configuration_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        Config.from_toml(f"configVersion = 1\n{text}".encode())


def test_a_configuration_that_names_no_mode_gets_production():
    assert Config.from_toml(b"configVersion = 1").supervisor.mode == "production"


def test_only_a_manifest_that_opts_in_needs_the_amendment():
    for mode in ("qualification", "production"):
        manifest = LoadedManifest.parse(shipped(mode), "").manifest
        assert (manifest.needs_amendment, "requireAmendment" in manifest.to_wire()) == (False, False)
    opted_in = LoadedManifest.parse(trial_adr.needing_the_amendment(MANIFEST), "m.toml")
    assert opted_in.manifest.needs_amendment
    assert opted_in.with_overlay(OVERLAY, "o.toml").needs_amendment


@pytest.mark.parametrize(
    "added",
    ["workspacePrograms = true", 'dispatchEnv = ["CI"]', "[folder]\nmaxBytes = 4096\nmaxEntries = 1"],
)
def test_each_new_ability_needs_the_amendment_but_not_in_an_overlay(added):
    runtime = b'[runtimes.added]\nprograms = ["true"]\n'
    plain = LoadedManifest.parse(trial_adr.not_needing_the_amendment(shipped("development")), "")
    assert not LoadedManifest.parse(shipped("production") + runtime, "").needs_amendment
    assert LoadedManifest.parse(shipped("production") + runtime + added.encode(), "").needs_amendment
    assert not plain.with_overlay(b"overlayVersion = 1\n" + runtime + added.encode(), "").needs_amendment
