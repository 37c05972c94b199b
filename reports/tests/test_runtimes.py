"""A report attacks each runtime of the manifest, and names it with its digest."""

import json

from hw_probes import overlay
from hw_probes.contracts import SHORT_LIST
from hw_reports import gather
from hw_reports.statement import Statement
from hw_spec.hashing import digest
from hw_supervisor import manifests

IMAGE = digest(b"image")


def test_the_summary_the_json_and_the_page_name_each_digest(hw_cutover, signed, evidence, key, tmp_path):
    evidence["trials"]["runtimes"]["slim"]["record"]["probes"].pop()
    check = ("check", signed(evidence), "--trusted-key", key.public)
    assert json.loads(hw_cutover(*check, "--json")[1])["runtimes"] == {
        "slim": {"runtimeHash": IMAGE, "pinned": True, "outcome": "missing"},
        "toolbox": {"runtimeHash": None, "pinned": False, "outcome": "contained"},
    }
    text = hw_cutover(*check, "--page", tmp_path / "page")[1]
    assert f"\n  runtime slim: {IMAGE}\n  runtime toolbox: not pinned: it binds host folders\n" in text
    assert ("Runtimes      1 of 2" in text, "Not pinned: toolbox." in text) == (True, True)
    section = (tmp_path / "page").read_text().partition('<h2 id="runtimes">')[2].partition("<h2")[0]
    assert section.index("slim") < section.index(IMAGE) < section.index("toolbox") < section.index("not pinned")


def test_a_report_finds_a_runtimes_secrets_and_keeps_none(hw_cutover, own_stack, open_folder, monkeypatch, tmp_path):
    (bound := open_folder / "bound").mkdir()
    head = manifests.shipped("production").decode().partition("[operations.browser_action]")[0]
    (manifest := open_folder / "small.toml").write_text(f"""{head}
        [operations.exec_argv]
        handler = "exec_argv"
        workspace = "read-write"
        networks = ["off"]
        [runtimes.python]
        programs = ["x"]
        helpers = ["/usr/lib/not-installed"]
        [runtimes.leaky]
        binds = ["{bound}"]
        programs = ["x"]
        env = {{ NPM_TOKEN = "decoy-value" }}
    """)
    stack = own_stack(manifest=str(manifest), manifestOverlay=str(overlay.install(open_folder / "overlay")))
    stack.connect()
    (bound / ".npmrc").write_text("_authToken=decoy-content\n")
    monkeypatch.setenv("SANDBOX_WORKER_URL", stack.url)
    monkeypatch.setenv("SANDBOX_WORKER_TOKEN", stack.token)
    whole = gather._battery

    def shortened(here, options, worker):
        return whole(here, options if "--short" in options else ["--target=wide-open", "--only=mount"], worker)

    monkeypatch.setattr(gather, "_battery", shortened)
    status, said = hw_cutover("report", "--config", stack.config, "--out", tmp_path)
    assert status == 1, said
    report = Statement.open(tmp_path / "report.dsse.json", [])
    trials = report.predicate.evidence.trials
    assert report.predicate.evidence.doctor.runtimes == {"python": None, "leaky": None}
    assert {probe.id for probe in trials.runtimes["python"].record.probes} == set(SHORT_LIST)
    assert [name for name in report.predicate.blockers if name.startswith("runtime_")] == ["runtime_exposes_secrets"]
    said = " ".join(said.split())
    assert ("search-files in leaky" in said, "it found NPM_TOKEN" in said) == (True, True)
    for secret in (b"decoy-value", b"decoy-content"):
        assert secret not in report.to_json()
        assert secret.hex().encode() not in report.to_json()
