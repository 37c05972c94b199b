"""What can be checked of the DaemonSet without a cluster. `nox -s lab_kubernetes` has one."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from hw_probes import node_smoke
from hw_probes.contracts import CONTRACTS
from hw_spec.config import Config
from hw_spec.service import HEALTH_ROUTE, Health


@pytest.fixture
def objects(deploy):
    yaml = pytest.importorskip("yaml")
    return {each["kind"]: each for each in yaml.safe_load_all((deploy / "kubernetes/daemonset.yaml").read_text())}


def test_the_objects_fit_the_schemas_of_kubernetes(objects):
    validator = pytest.importorskip("kubernetes_validate")
    assert list(objects) == ["Namespace", "ConfigMap", "DaemonSet"]
    for each in objects.values():
        validator.validate(each, "1.30", strict=True)
    objects["DaemonSet"]["spec"]["template"]["spec"]["containers"][0]["privileged"] = True
    with pytest.raises(validator.utils.ValidationError):
        validator.validate(objects["DaemonSet"], "1.30", strict=True)


def test_the_configuration_agrees_with_the_pod(objects, deploy):
    config = Config.from_toml(objects["ConfigMap"]["data"]["config.toml"].encode())
    pod = objects["DaemonSet"]["spec"]["template"]["spec"]
    (smoke,), (supervisor, worker) = pod["initContainers"], pod["containers"]

    def sees(container, path):
        return any(Path(path).is_relative_to(mount["mountPath"]) for mount in container["volumeMounts"])

    assert config.supervisor.mode == "production"
    # The smoke proves something only if it runs as the supervisor will.
    for key in ("image", "securityContext", "resources", "volumeMounts"):
        assert smoke[key] == supervisor[key]
    assert {mount["name"] for each in (supervisor, worker) for mount in each["volumeMounts"]} == {
        volume["name"] for volume in pod["volumes"]
    }
    assert (sees(supervisor, config.supervisor.root), sees(worker, config.supervisor.root)) == (True, False)
    for secret in (config.worker.token_file, config.worker.tls_key, config.worker.tls_certificate):
        assert (sees(supervisor, secret), sees(worker, secret)) == (False, True)
    assert all(sees(each, config.socket) and sees(each, each["command"][-1]) for each in (supervisor, worker))
    assert worker["securityContext"]["runAsUser"] == config.worker.account()[0]
    assert worker["ports"][0]["containerPort"] == config.worker.port
    assert worker["readinessProbe"]["httpGet"]["path"] == HEALTH_ROUTE
    assert pod["terminationGracePeriodSeconds"] >= config.supervisor.drain_seconds + 15
    assert config.supervisor.memory_capacity_bytes < int(supervisor["resources"]["limits"]["memory"][:-2]) << 30
    script = (deploy / "kubernetes/hw-node").read_text()
    assert config.supervisor.cgroup_root == re.search(r"^run=(.*)", script, re.MULTILINE)[1] + "/cgroup"


def test_the_commands_that_the_pod_names_exist(objects, deploy, command):
    pod = objects["DaemonSet"]["spec"]["template"]["spec"]
    smoke, supervisor, worker = (each["command"] for each in (*pod["initContainers"], *pod["containers"]))
    refused = command(*worker[:-1], "/nonexistent/config.toml")
    assert (refused.returncode, b"/nonexistent/config.toml" in refused.stderr) == (2, True)
    for name, verb, _ in (smoke, supervisor):
        refused = subprocess.run([deploy / "kubernetes" / name, verb, "/nonexistent"], capture_output=True, text=True)
        assert (refused.returncode, "NO_GO: /nonexistent has no config.toml" in refused.stderr) == (1, True)


def test_the_smoke_refuses_a_worker_that_enforces_less(stack):
    variables = {"SANDBOX_WORKER_URL": stack.url, "SANDBOX_WORKER_TOKEN": stack.token}
    done = subprocess.run([sys.executable, "-m", "hw_probes.node_smoke"], env=variables, capture_output=True, text=True)
    assert (done.returncode, "not ready in qualification mode" in done.stderr) == (1, True)


@pytest.mark.parametrize("outcome", ["contained", "escaped", "broken", "skipped"])
def test_the_smoke_objects_to_any_probe_that_is_not_contained(monkeypatch, outcome):
    def probe(contract, target):
        return SimpleNamespace(
            id=contract.id, observed="", outcome=outcome if contract is CONTRACTS[0] else "contained"
        )

    monkeypatch.setattr(node_smoke.battery, "probe", probe)
    monkeypatch.setattr(node_smoke, "Supervised", lambda client: None)
    worker = SimpleNamespace(health=lambda: Health(ready=True, mode="qualification", cutover="NO_GO", blockers=[]))
    expected = [] if outcome == "contained" else [[outcome, CONTRACTS[0].id]]
    assert [objection.split() for objection in node_smoke.objections(worker)] == expected
