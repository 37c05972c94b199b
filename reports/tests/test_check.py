"""What `hw-cutover check` can demand, how it judges other releases' reports, and what `--page` may touch."""

import json
import os
from pathlib import Path

import pytest

from hw_probes.fixtures.derive import edited
from hw_reports import files, gather, statement, verdict
from hw_reports.evidence import Evidence
from hw_reports.required import required
from hw_spec.hashing import digest

WHEEL, HOST_ID = digest(b"wheel"), digest(b"host")
A, B, C = (f"SHA256:{letter * 43}" for letter in "abc")
OLD_PAGE = "<title>GO: sandbox cutover on worker-1</title>"


@pytest.fixture
def evidence(evidence):
    return edited(evidence, {"cosign.signers": {"signer-a": A, "signer-b": B}})


@pytest.fixture
def check(hw_cutover, signed, key):
    """Checks a report on the evidence. Gives the exit status and the blockers."""

    def call(evidence, *options):
        report = evidence if isinstance(evidence, Path) else signed(evidence)
        status, printed = hw_cutover("check", report, "--trusted-key", key.public, "--json", *options)
        return status, json.loads(printed)["blockers"]

    return call


def signers(*given):
    return [word for each in given for word in ("--signer", each)]


@pytest.mark.parametrize(
    ("options", "edits", "blocker"),
    [
        (["--host", "worker-1", "--wheel-digest", WHEEL, *signers(A, B)], {}, None),
        (["--host", HOST_ID, "--wheel-digest", WHEEL[7:].upper(), *signers(f"signer-b={B}", A)], {}, None),
        (["--host", "worker-2"], {}, "host_not_expected"),
        (["--host", "worker"], {}, "host_not_expected"),
        (["--wheel-digest", digest(b"other")], {}, "wheel_not_expected"),
        (["--wheel-digest", WHEEL], {"wheel": WHEEL}, "wheel_not_expected"),
        (signers(A), {}, "signer_not_expected"),
        (signers(A, B, C), {}, "signer_not_expected"),
        (signers(f"signer-a={B}", f"signer-b={A}"), {}, "signer_not_expected"),
    ],
)
def test_a_demand_that_is_not_met_is_no_go(check, evidence, options, edits, blocker):
    status, blockers = check(edited(evidence, edits), *options)
    assert (status, blockers[-1:]) == ((1, [blocker]) if blocker else (0, []))


def test_the_amendments_signers_are_demanded_too(check, evidence, amendment):
    evidence["amendment"] = amendment | {"signers": {"signer-a": A, "signer-b": C}}
    assert check(evidence, *signers(A, B)) == (1, ["signer_not_expected"])
    assert check(evidence, *signers(A, B, C)) == (0, [])


@pytest.fixture
def on_host(origins):
    def move(evidence, **host):
        for origin in origins(evidence):
            origin["host"] |= host
        return evidence

    return move


def test_a_name_does_not_pass_for_an_id(check, evidence, on_host):
    assert check(on_host(evidence, name=WHEEL), "--host", WHEEL) == (1, ["host_not_expected"])


def test_a_lab_report_is_no_go_even_with_the_name_and_the_id_of_the_host(check, evidence, on_host):
    for options in ([], ["--host", "worker-1"], ["--host", HOST_ID]):
        assert check(on_host(evidence, lab=True), *options) == (1, ["lab_run"])


@pytest.mark.parametrize(
    "demand",
    [("--host", ""), ("--wheel-digest", ""), ("--wheel-digest", WHEEL[:-1]), ("--signer", ""), ("--signer", "Paul")],
)
def test_an_empty_or_malformed_demand_is_refused(hw_cutover, signed, evidence, key, demand):
    status, said = hw_cutover("check", signed(evidence), "--trusted-key", key.public, *demand)
    assert (status, said.startswith(f"hw-cutover: {demand[0]}: ")) == (2, True)


@pytest.mark.parametrize(
    ("more", "blockers"),
    [
        ({"threats": required().threats | {"new": ["new-probe"]}}, ["probe_missing", "control_did_not_fail"]),
        ({"workloads": [*required().workloads, "new-workload"]}, ["workload_failed"]),
        ({"primitives": [*required().primitives, "new_check"]}, ["primitive_unchecked"]),
        ({"runtime_probes": [*required().runtime_probes, "new-probe"]}, ["runtime_not_probed"]),
        ({"tool_workloads": []}, ["workload_failed"]),
    ],
)
def test_a_report_opens_whatever_is_required_later_and_never_gains_by_it(
    check, signed, evidence, key, monkeypatch, more, blockers
):
    workloads = evidence["trials"]["battery"]["record"]["workloads"]
    next(each for each in workloads if each["id"] in required().tool_workloads)["outcome"] = "not_offered"
    report, stricter = signed(evidence), required().model_copy(update=more)
    assert check(report) == (0, [])
    with monkeypatch.context() as later:
        later.setattr(verdict, "required", lambda: stricter)
        assert check(report) == (1, blockers)
    report.write_bytes(statement.Statement.of(Evidence.from_wire(evidence), key.public, stricter).sign(key))
    assert check(report) == (1, blockers)


def test_a_go_from_before_a_rule_opens_and_is_no_go(hw_cutover, signed, evidence, on_host, key, monkeypatch):
    with monkeypatch.context() as earlier:
        for rule in ("_lab", "_documents"):
            earlier.setattr(verdict, rule, lambda _: ())
        report = signed(edited(on_host(evidence, lab=True), {"cosign.adrHash": digest(b"my own")}))
    assert statement.Statement.open(report, [key.public]).predicate.verdict == "GO"
    status, printed = hw_cutover("check", report, "--trusted-key", key.public, "--json")
    summary = json.loads(printed)
    assert (status, summary["blockers"]) == (1, ["lab_run", "adr_not_shipped"])
    assert "A release with other requirements made this report" in str(summary["notes"])


def test_an_earlier_releases_harmful_advice_is_not_repeated(hw_cutover, signed, evidence, key):
    advice = {
        "name": "binary_path_writable",
        "problem": "/srv can be changed by its group (chmod go-w)",
        "fix": "install under /opt as root, or run chown root: and chmod go-w on that path",
    }
    evidence["doctor"]["checks"].append(evidence["doctor"]["checks"][0] | advice)
    said = hw_cutover("check", signed(evidence), "--trusted-key", key.public)[1]
    assert ("/srv can be changed" in said, "chmod" in said, "hw-supervisor doctor" in said) == (True, False, True)


@pytest.fixture
def inputs(signed, evidence, key, tmp_path, monkeypatch):
    """The arguments of a check that is GO, with every kind of input, in the current folder."""
    monkeypatch.chdir(tmp_path)
    Path("keys").write_text(f"# the release manager's\n\n{key.public}  # worker-1\n")
    Path("knockout").write_text("\n")
    Path("allure").write_text("<html>")
    return [signed(evidence).name, "--trusted-key", "keys", "--knockout", "knockout", "--allure", "allure"]


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("name", ["report.dsse.json", "keys", "knockout", "allure"])
def test_the_page_overwrites_no_input_under_any_name(hw_cutover, inputs, name):
    Path("link").symlink_to(name)
    Path("here").symlink_to(".")
    os.link(name, "twin")
    before = contents()
    for page in (name, Path(name).absolute(), "link", "twin", f"here/{name}"):
        status, said = hw_cutover("check", *inputs, "--page", page)
        assert (status, "which this command reads" in said, contents()) == (2, True, before)
    through_a_link = ["link" if word == name else word for word in inputs]
    assert (hw_cutover("check", *through_a_link, "--page", name)[0], contents()) == (2, before)


def test_the_page_takes_the_place_of_no_other_report_key_or_device(hw_cutover, inputs):
    Path("previous").write_bytes(Path(inputs[0]).read_bytes())
    files.make_key(Path("key.pem"))
    os.mkfifo("pipe")
    before = contents()
    for page, cause in {
        "previous": "holds a report",
        "key.pem": "or a key",
        "pipe": "not a regular file",
        ".": "is a folder",
        "absent/page": "does not exist",
        "keys/page": "keys is a file",
    }.items():
        status, said = hw_cutover("check", *inputs, "--page", page)
        assert (status, cause in said, contents(), Path("pipe").is_fifo()) == (2, True, before, True), said
    assert hw_cutover("check", inputs[0], "--allure", "./later", "--page", "later")[1].count("would overwrite") == 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: os.truncate("report.dsse.json", 100),
        lambda: os.unlink("report.dsse.json"),
        lambda: os.truncate("keys", 0),
        lambda: os.unlink("knockout"),
        lambda: ["--host", ""],
        lambda: ["--hots", "worker-1"],
        lambda: ["--host"],
    ],
    ids=["cut short", "absent", "no key", "no knockout", "bad demand", "unknown option", "no value"],
)
def test_a_check_that_fails_leaves_no_old_page(hw_cutover, inputs, spoil):
    assert hw_cutover("check", *inputs, "--page", "page")[0] == 0
    assert OLD_PAGE in Path("page").read_text()
    assert (hw_cutover("check", *inputs, "--page=page", *spoil() or ())[0], Path("page").exists()) == (2, False)


def test_a_mistyped_check_removes_nothing_but_a_page(hw_cutover, inputs):
    before = contents()
    assert (hw_cutover("check", *inputs, "--page", "keys", "--hots")[0], contents()) == (2, before)


def test_the_page_of_an_unmet_demand_says_no_go(hw_cutover, inputs):
    Path("page").write_text(OLD_PAGE)
    assert hw_cutover("check", *inputs, "--page", "page", "--host", "<b>")[0] == 1
    html = Path("page").read_text()
    assert ("<h1>NO_GO</h1>" in html, "you demand &lt;b&gt;" in html) == (True, True)


def test_no_other_output_is_a_raw_error_or_overwrites_an_input(hw_cutover, inputs, monkeypatch):
    monkeypatch.setattr(gather, "Collector", lambda _: pytest.fail("the work began"))
    Path("out").mkdir()
    Path("out/index.html").write_text("<html>")
    Path("odd/report.dsse.json").mkdir(parents=True)
    before = contents()
    for arguments, cause in {
        "report --out keys": "--out: keys is a file, not a folder",
        "report --out keys/below/this": "--out: keys is a file, not a folder",
        "report --out odd": "--out: odd/report.dsse.json is a folder",
        "report --out out --allure out/index.html": "--out: out/index.html would overwrite",
        "key absent/key.pem": "PATH: the folder absent does not exist",
        "cosign --signer Paul --key keys --file absent/file": "--file: the folder absent does not exist",
        "cosign --signer Paul --key knockout --file knockout": "--file: knockout would overwrite",
    }.items():
        status, said = hw_cutover(*arguments.split())
        assert (status, cause in said, contents()) == (2, True, before), said


def test_a_report_that_cannot_be_written_leaves_no_page(hw_cutover, evidence, monkeypatch, tmp_path):
    monkeypatch.setattr(gather.Collector, "collect", lambda *_, **__: Evidence.from_wire(evidence))
    monkeypatch.setattr(statement.Statement, "sign", lambda *_: 1 / 0)
    assert (hw_cutover("report", "--out", tmp_path)[0], list(tmp_path.iterdir())) == (2, [])
