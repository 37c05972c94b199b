"""The supervisor's view of the cosign."""

import json
import subprocess
import time
from pathlib import Path

import pytest
from pydantic.alias_generators import to_camel

from hw_probes import trial_adr
from hw_spec import cosign
from hw_spec.config import SupervisorConfig
from hw_spec.manifest import LoadedManifest
from hw_supervisor import manifests
from hw_supervisor.daemon.supervisor import Supervisor
from hw_supervisor.host import approval, binaries
from hw_supervisor.host.readiness import Readiness, Survey
from hw_supervisor.policy.endings import Ending


@pytest.fixture
def settings(tmp_path):
    return trial_adr.cosigned(tmp_path)


def test_health_and_doctor_notice_a_change_without_a_restart(own_stack, settings, command, eventually):
    adr = Path(settings["adr"])
    stack = own_stack(adr=str(adr), cosignFile=settings["cosign_file"], allowedSigners=settings["allowed_signers"])
    client = stack.connect()

    def doctor():
        checks = json.loads(command("hw-supervisor", "doctor", "--json", "--config", stack.config).stdout)["checks"]
        return next(check["problem"] for check in checks if check["name"] == cosign.BLOCKER)

    assert (cosign.BLOCKER in client.health().blockers, doctor()) == (False, None)
    assert "adr_not_shipped" in client.health().blockers
    adr.write_text(trial_adr.TEXT + " ")
    eventually(lambda: cosign.BLOCKER in client.health().blockers)
    assert "the ADR was edited" in doctor()
    adr.write_text(trial_adr.TEXT)
    eventually(lambda: cosign.BLOCKER not in client.health().blockers)


def test_the_amendment_is_a_blocker_only_for_a_manifest_that_needs_it(
    own_stack, settings, open_folder, tmp_path, command, eventually
):
    places = settings | trial_adr.amendment_unsigned(tmp_path)
    (manifest := open_folder / "manifest.toml").write_bytes(manifests.shipped("production"))
    stack = own_stack(manifest=str(manifest), **{to_camel(name): path for name, path in places.items()})
    client = stack.connect()

    def doctor():
        checks = json.loads(command("hw-supervisor", "doctor", "--json", "--config", stack.config).stdout)["checks"]
        return [check["ok"] for check in checks if check["name"] == cosign.AMENDMENT_BLOCKER]

    assert (cosign.AMENDMENT_BLOCKER in client.health().blockers, doctor()) == (False, [])
    manifest.write_bytes(trial_adr.needing_the_amendment(manifest.read_bytes()))
    stack.reload()
    eventually(lambda: cosign.AMENDMENT_BLOCKER in client.health().blockers)
    assert (client.health().ready, doctor()) == (True, [False])  # it blocks production alone
    trial_adr.amendment_cosigned(tmp_path)
    eventually(lambda: cosign.AMENDMENT_BLOCKER not in client.health().blockers)
    assert doctor() == [True]


@pytest.mark.usefixtures("shipping_the_test_adr")
@pytest.mark.parametrize(
    ("edited", "mode", "blocks"),
    [("adr", "production", True), ("amendment", "development", True), ("amendment", "production", False)],
)
def test_any_document_but_the_shipped_one_blocks_production(settings, tmp_path, edited, mode, blocks):
    """`mode` chooses the manifest, and only development's needs the amendment."""
    places = settings | trial_adr.amendment_cosigned(tmp_path)
    config, manifest = SupervisorConfig(**places), LoadedManifest.parse(manifests.shipped(mode), "")

    def blockers():
        readiness = Readiness("production")
        documents = (of(config).check() for of in (approval.Approval.of_adr, approval.Approval.of_amendment))
        readiness.publish(Survey(time.monotonic(), (), None, *documents))
        return [finding.name for finding in readiness.blockers(manifest)]

    assert blockers() == []
    Path(places[edited]).write_text(trial_adr.TEXT + "It is my own.")
    assert blockers()[:1] == ["adr_not_shipped"] * blocks


def test_ssh_keygen_runs_again_only_when_a_key_could_have_expired(settings, monkeypatch):
    watcher, runs, run = approval.Approval.of_adr(SupervisorConfig(**settings)), [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda argv, **options: runs.append(argv) or run(argv, **options))
    assert ([watcher.check().finding.problem for _ in range(5)], len(runs)) == ([None] * 5, 3)
    monkeypatch.setattr(approval.time, "monotonic", lambda: 1e12)
    assert (watcher.check().finding.problem, len(runs)) == (None, 6)


def test_go_does_not_survive_an_error(settings, monkeypatch):
    watcher = approval.Approval.of_adr(SupervisorConfig(**settings))
    assert (watcher.check().finding.problem, bool(watcher.check().hash)) == (None, True)
    with monkeypatch.context() as broken:
        broken.setattr(cosign.Papers, "read", lambda places: 1 / 0)
        assert ("ZeroDivisionError" in watcher.check().finding.problem, watcher.check().hash) == (True, None)
    assert watcher.check().finding.problem is None


def test_a_check_that_raises_blocks_the_host_and_hides_no_withdrawal(settings, open_folder, monkeypatch, eventually):
    config = SupervisorConfig(mode="development", root=str(open_folder), pool_size=0, **settings)
    with Supervisor(config) as supervisor:
        assert (supervisor.health().ready, cosign.BLOCKER in supervisor.health().blockers) == (True, False)
        with monkeypatch.context() as removed:
            removed.setattr(binaries, "NATIVE", open_folder / "removed")
            Path(settings["cosign_file"]).unlink()
            eventually(lambda: {"host_check_failed", cosign.BLOCKER} <= set(supervisor.health().blockers), seconds=20)
            assert not supervisor.health().ready
            with pytest.raises(Ending, match="host_check_failed: FileNotFoundError"):
                supervisor.parts.readiness.require(supervisor.parts.current.catalog.loaded)
        eventually(lambda: supervisor.health().ready)
