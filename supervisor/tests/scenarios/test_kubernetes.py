"""The shipped DaemonSet and the image of the shipped Dockerfile, on a cluster of one node."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hw_client.client import Client, WorkerError
from hw_probes.contracts import CONTRACTS
from hw_spec.policy import Policy

pytestmark = pytest.mark.scenario("kubernetes")

SHIPPED = Path(__file__).parents[2] / "deploy/kubernetes/daemonset.yaml"
KUBECTL = "kubectl --namespace humanwork-sandbox"
ROOT, TOKEN = "/var/lib/humanwork-sandbox", secrets.token_hex()
#: What an operator fits to the nodes. With no cosign, only qualification mode is ready.
FITTED = {
    'mode = "production"': 'mode = "qualification"',
    'cpu: "4"': "cpu: 500m",
    "26Gi": "3Gi",
    "25_769_803_776": "2_147_483_648",
}


@pytest.fixture
def pod(sh):
    """The pod's name, or what `--output` asks of it."""
    return lambda field="metadata.name": sh(f"{KUBECTL} get pods --output 'jsonpath={{.items[*].{field}}}'; sleep 10")


@pytest.fixture
def worker(sh, pod):
    key = sh(f"{KUBECTL} exec {pod()} --container supervisor -- hw-supervisor key")
    policy = Policy(policy_version=1, mode="qualification", trusted_keys=[key])
    url = f"https://{os.environ['NODE_ADDRESS']}:8787"
    return Client(url, TOKEN, policy, ca_file="/lab/tls.crt", ledger=None, retry_seconds=0)


def test_the_api_server_takes_the_manifests_as_they_are_shipped(sh):
    sh(f"kubectl apply --validate=strict --warnings-as-errors --filename {SHIPPED}")
    apply = "kubectl apply --validate=strict --dry-run=server --filename -"
    assert "unknown field" in sh(f"sed s/shareProcess/shareProces/ {SHIPPED} | {apply}", status=1)


def test_no_worker_starts_on_a_node_without_quotas(sh, pod, eventually):
    text = SHIPPED.read_text()
    for shipped, fitted in FITTED.items():
        assert shipped in text
        text = text.replace(shipped, fitted)
    Path("/lab/fitted.yaml").write_text(text)
    eventually(lambda: " Ready" in sh("kubectl get nodes; sleep 5"), 600)
    sh(f"""
        cd /lab; mkdir {ROOT}; echo {TOKEN} >tokens
        openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt \
            -subj /CN=lab -addext subjectAltName=IP:$NODE_ADDRESS
        kubectl apply --filename fitted.yaml
        {KUBECTL} create secret generic hw-sandbox --from-file=tokens --from-file=tls.crt --from-file=tls.key
        kubectl label node lab humanwork-sandbox=dedicated
        kubectl taint node lab humanwork-sandbox=dedicated:NoSchedule
    """)
    said = eventually(lambda: pod("status.initContainerStatuses[0].*.terminated.message"), 900)
    assert "NO_GO: this node has not proved every primitive" in said
    assert "project_quota_unavailable" in sh("cat /var/log/pods/humanwork-sandbox_*/smoke/*.log")
    assert pod("status.containerStatuses[*].started") == "false false"
    # A restart would take the mark `smoke.passed` for a pass.
    assert sh("find /var/lib/kubelet/pods -name 'smoke.*' -printf '%f '").split() == ["smoke.log"]


def test_the_battery_passes_in_the_pod_and_it_becomes_ready(sh, pod, eventually):
    sh(f"mkfs.xfs -q $DISK; mount -o prjquota,nodev,nosuid $DISK {ROOT}; {KUBECTL} delete pod {pod()}")
    ended = eventually(lambda: pod("status.initContainerStatuses[0].*.terminated.exitCode"), 1500)
    assert set(ended.split()) == {"0"}, pod("status.initContainerStatuses[0].*.terminated.message")
    sh(f"{KUBECTL} wait --for=condition=Ready --timeout=600s pod/{pod()}")
    assert sh(f"{KUBECTL} logs {pod()} --container smoke").count("contained  ") == len(CONTRACTS)
    assert pod("status.containerStatuses[*].restartCount") == "0 0"


def test_an_operation_through_the_nodes_port_is_fully_enforced(worker):
    result = worker.run("acme").exec(["python3", "-c", "print(6 * 7)"])
    assert (result.status, result.stdout, result.unenforced) == ("ok", "42\n", [])
    greedy = worker.run("acme").exec(["python3", "-c", "b'x' * (200 << 20)"], limits={"memoryMaxBytes": 64 << 20})
    assert greedy.reason == "memory_limit"


def test_deleting_the_pod_drains_it(sh, pod, worker, eventually, processes_with):
    run, mark, name = worker.run("acme"), secrets.token_hex(), pod()
    waits = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: exit(0)); open('left', 'w'); time.sleep(100)"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run.exec, ["python3", "-c", waits, mark], limits={"timeoutMs": 100_000})
        eventually(lambda: list(Path(ROOT).glob(f"runs/acme/{run.run_id}/*/output/left")))
        sh(f"{KUBECTL} delete pod {name} --wait=false")
        eventually(lambda: "draining" in worker.health().blockers)
        with pytest.raises(WorkerError, match="503"):
            worker.run("acme").exec(["python3", "-c", "pass"])
        sh(f"kill -USR1 {processes_with(mark)[0]}")
        assert (running.result().status, [output.path for output in running.result().outputs]) == ("ok", ["left"])
    sh(f"{KUBECTL} wait --for=delete --timeout=120s pod/{name}")
    assert Path(ROOT, "stores/acme", run.run_id).exists()
    assert os.listdir(f"{ROOT}/runs") == []
