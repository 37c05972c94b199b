"""Which workers the shipped haproxy.cfg accepts, and TLS on both of its sides."""

import contextlib
import json
import os
import ssl
import subprocess
import urllib.request

import pytest

from hw_probes import internet
from hw_spec.service import HEALTH_ROUTE, OPS_ROUTE, Health, Problem

pytestmark = [pytest.mark.root, pytest.mark.xdist_group("haproxy")]


@pytest.mark.parametrize(
    ("ready", "mode", "cutover", "accepted_by"),
    [
        (True, "production", "GO", "default"),
        (True, "production", "NO_GO", None),
        (False, "production", "GO", None),
        (True, "qualification", "GO", "qualification"),
        (True, "qualification", "NO_GO", "qualification"),
        (True, "development", "NO_GO", "development"),
    ],
)
def test_only_production_with_go_is_accepted_unless_another_mode_is_named(balance, ready, mode, cutover, accepted_by):
    """A stand-in gives the answers, because no host here can be GO."""

    class StandIn(internet.QuietHandler):
        def do_GET(self):
            assert self.path == HEALTH_ROUTE
            self.answer(200 if ready else 503, Health(ready=ready, mode=mode, cutover=cutover, blockers=[]).to_json())

    subprocess.run(["ip", "address", "replace", "192.0.2.11/32", "dev", "lo"], check=True)
    try:
        with internet.serving(internet.Server(("192.0.2.11", 8787), StandIn)):
            for choice in ("default", "qualification", "development"):
                balancer = balance(**({} if choice == "default" else {"HW_ACCEPT_MODE": choice}))
                assert balancer.checks()["worker-1"] == ("UP" if choice == accepted_by else "DOWN"), choice
    finally:
        subprocess.run(["ip", "address", "delete", "192.0.2.11/32", "dev", "lo"], check=True)


def test_a_worker_with_a_full_disk_gets_no_new_run_and_still_gets_the_closes_of_its_own(balance, eventually):
    """Stand-ins give the answers, and each names itself in them."""
    first, second, full = "192.0.2.11", "192.0.2.12", set()

    class StandIn(internet.QuietHandler):
        def do_GET(self):
            blockers = ["disk_full"] if self.server.server_address[0] in full else []
            health = Health(
                ready=not blockers, mode="production", cutover="NO_GO" if blockers else "GO", blockers=blockers
            )
            self.answer(503 if blockers else 200, health.to_json())

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(200, json.dumps(self.server.server_address[0]).encode(), Content_Type="application/json")

    def worker_of(run_id, op):
        return balancer.send(OPS_ROUTE, {"orgId": "acme", "runId": run_id, "op": op}).json

    with contextlib.ExitStack() as stack:
        for address in (first, second):
            subprocess.run(["ip", "address", "replace", f"{address}/32", "dev", "lo"], check=True)
            stack.callback(subprocess.run, ["ip", "address", "delete", f"{address}/32", "dev", "lo"], check=True)
            stack.enter_context(internet.serving(internet.Server((address, 8787), StandIn)))
        balancer = balance(HW_WAIT_SECONDS="0")
        eventually(lambda: list(balancer.checks().values()) == ["UP", "UP", "DOWN"])
        homes = {f"old-{n}": worker_of(f"old-{n}", "artifact_write") for n in range(16)}
        assert set(homes.values()) == {first, second}

        full.add(first)
        eventually(lambda: balancer.checks()["worker-1"] == "DOWN")
        assert {worker_of(f"new-{n}", "artifact_write") for n in range(16)} == {second}
        assert {run_id: worker_of(run_id, "run_close") for run_id in homes} == homes

        full.add(second)
        eventually(lambda: balancer.checks()["worker-2"] == "DOWN")
        assert {run_id: worker_of(run_id, "run_close") for run_id in homes} == homes


def test_tls_runs_from_the_api_to_the_worker_and_a_strange_certificate_is_refused(
    hub, balance, open_folder, eventually
):
    for name, subject in (("worker", "DNS:hw-worker"), ("front", "IP:127.0.0.1")):
        script = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
            -addext subjectAltName={subject} -keyout {name}.key -out {name}.crt
            cat {name}.crt {name}.key >{name}.pem"""
        subprocess.run(["sh", "-ec", script], cwd=open_folder, check=True, capture_output=True)
    os.chmod(open_folder / "worker.key", 0o644)
    files = {"tlsCertificate": str(open_folder / "worker.crt"), "tlsKey": str(open_folder / "worker.key")}
    body = {"schemaVersion": 1, "orgId": "a", "runId": "b", "opId": "c", "op": "exec_argv", "args": {"argv": ["true"]}}
    development = {"HW_ACCEPT_MODE": "development"}
    with hub(1, worker=files) as worker:
        secure = {"HW_WORKER_CA": files["tlsCertificate"], "HW_CERTIFICATE": str(open_folder / "front.pem")}
        balancer = balance(**development, **secure)
        eventually(lambda: balancer.checks() == {"worker-1": "UP", "worker-2": "DOWN", "worker-3": "DOWN"})
        trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=open_folder / "front.crt"))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
        opener.addheaders = [("Authorization", f"Bearer {worker.token}")]
        with opener.open(f"https://127.0.0.1:8780{OPS_ROUTE}", json.dumps(body).encode()) as response:
            assert json.load(response)["status"] == "ok"

        for wrong in ({"HW_WORKER_CA": str(open_folder / "front.crt")}, {"HW_WORKER_NAME": "another"}):
            balancer = balance(**development, **{"HW_WORKER_CA": files["tlsCertificate"]} | wrong)
            assert balancer.checks()["worker-1"] == "DOWN"
        assert Problem.from_json(balancer.send(OPS_ROUTE, body).data).status == 503
