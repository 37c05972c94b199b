"""`hw-cutover diff`."""

import base64
import json

import pytest

from hw_probes.contracts import CONTRACTS
from hw_probes.fixtures.cases import GONE
from hw_probes.fixtures.derive import edited
from hw_probes.workloads import WORKLOADS
from hw_spec.dsse import SigningKey
from hw_spec.hashing import digest

OTHER = digest(b"other")
BATTERY = "trials.battery.record"
PROBE, WORKLOAD = CONTRACTS[7].id, next(iter(WORKLOADS))


@pytest.fixture
def reports(signed, evidence, tmp_path):
    """A report on the evidence, and one with these edits."""
    return lambda edits: (signed(evidence).rename(tmp_path / "old"), signed(edited(evidence, edits)))


@pytest.mark.parametrize(
    ("path", "value", "change"),
    [
        ("origin.build", OTHER, ("build", "installed files", digest(b"build"), OTHER)),
        ("wheel", "it is gone", ("build", "wheel", f"humanwork_sandbox.whl {digest(b'wheel')}", None)),
        ("doctor.hashes.nativePrograms.launcher", OTHER, ("build", "bin/launcher", None, OTHER)),
        ("origin.manifestHash", OTHER, ("manifest", "manifest", digest(b"manifest"), OTHER)),
        (
            f"{BATTERY}.workloads.0.evidence.sandboxProfileHash",
            OTHER,
            ("runtimes", "profile of the workloads", None, OTHER),
        ),
        (f"{BATTERY}.workloads.0.outcome", "not_offered", ("runtimes", "no tools for", None, WORKLOAD)),
        ("doctor.runtimes.slim", OTHER, ("runtimes", "slim", digest(b"image"), OTHER)),
        ("doctor.runtimes.toolbox", OTHER, ("runtimes", "toolbox", "not pinned: it binds host folders", OTHER)),
        (
            "trials.runtimes.slim.record.probes.0.outcome",
            "escaped",
            ("runtimes", "host-file-read in slim", None, "escaped"),
        ),
        ("origin.host.kernel", "6.12.0", ("kernel", "release", "6.1.0", "6.12.0")),
        ("origin.host.name", "worker-2", ("host", "name", "worker-1", "worker-2")),
        ("cosign.signers.signer-b", "3", ("cosigns", "ADR, signer-b", "2", "3")),
        (f"{BATTERY}.probes.7.outcome", "escaped", ("probes", PROBE, "contained", "escaped")),
        (f"{BATTERY}.probes.7", GONE, ("probes", PROBE, "contained", None)),
        ("trials.control.record.probes.7.outcome", "broken", ("control", PROBE, "escaped", "broken")),
        (f"{BATTERY}.workloads.0.outcome", "failed", ("workloads", WORKLOAD, "passed", "failed")),
        ("trials.fixtures.record.1.observed", [], ("fixtures", "bad", "judged right", "misjudged")),
        (BATTERY, None, ("blockers", "probe_missing", None, "blocks")),
        ("wheel", "it is gone", ("report", "verdict", "GO", "NO_GO")),
    ],
)
def test_each_change_is_named_with_both_values(hw_cutover, reports, path, value, change):
    status, printed = hw_cutover("diff", *reports({path: value}), "--json")
    assert status == 1
    assert dict(zip(("section", "name", "old", "new"), change, strict=True)) in json.loads(printed)["changes"]


def test_age_and_a_probes_words_are_no_change(hw_cutover, reports, key):
    trials = ("battery", "control", "fixtures", "runtimes.slim", "runtimes.toolbox")
    origins = ("origin", *(f"trials.{name}.origin" for name in trials))
    edits = {f"{origin}.at": "2020-01-01T00:00:00Z" for origin in origins} | {f"{BATTERY}.probes.7.observed": "3 ms"}
    assert hw_cutover("diff", *reports(edits), "--trusted-key", key.public) == (0, "Nothing changed.\n")


def test_recorded_text_stays_on_its_line_and_a_second_record_hides_nothing(hw_cutover, reports, evidence):
    probes = evidence["trials"]["battery"]["record"]["probes"]
    twice = [probes[7] | {"outcome": "escaped"}, *probes]
    edits = {"origin.host.kernel": "6\x1b[2J\nNothing changed.", f"{BATTERY}.probes": twice}
    printed = hw_cutover("diff", *reports(edits))[1]
    assert "\nkernel\n  release: 6.1.0 -> 6\\x1b[2J Nothing changed.\n" in printed
    assert f"\nprobes\n  {PROBE}: contained -> contained, escaped\n" in printed


def test_it_says_whether_the_signer_was_verified_and_refuses_tampering_either_way(hw_cutover, reports, key):
    old, new = reports({})
    assert "Anyone could have made these reports" in hw_cutover("diff", old, new)[1]
    for options, authentic in (((), False), (("--trusted-key", key.public), True)):
        assert json.loads(hw_cutover("diff", old, new, "--json", *options)[1])["authentic"] is authentic
    assert hw_cutover("diff", old, new, "--trusted-key", SigningKey().public)[0] == 2
    envelope = json.loads(new.read_text())
    payload = base64.b64decode(envelope["payload"]).replace(b"6.1.0", b"6.2.0")
    for spoilt in (base64.b64encode(payload).decode(), "?"):
        new.write_text(json.dumps(envelope | {"payload": spoilt}))
        status, said = hw_cutover("diff", old, new)
        assert (status, f"{new}: is not authentic" in said) == (2, True)
