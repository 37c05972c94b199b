"""Captures the results that a fresh set of evidence fixtures is made from, as docs/evidence.md describes."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hw_probes import trial_adr
from hw_probes.fixtures.capture import Recorder
from hw_spec.hashing import digest
from hw_spec.policy import Policy
from hw_spec.verifier import verify

pytestmark = pytest.mark.lab

CAPTURES = Path("/lab/results/captures.json")
#: The other captures are successes.
REASONS = {
    "cancelled-first": "cancelled",
    "cleanup-retried": "cancelled",
    "cosign-pending": "host_not_ready",
    "denied": "executable_not_allowed",
    "exit-nonzero": "exit_nonzero",
    "timeout": "timeout",
}


def cancel_with_an_obstacle(rig, recorder, eventually, processes_with):
    mark = f"120.{secrets.randbelow(10**9)}"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(recorder.exec, "cleanup-retried", "sleep", mark, limits={"timeoutMs": 120_000})
        (pid,) = eventually(lambda: processes_with(mark))
        obstacle = Path("/sys/fs/cgroup" + Path(f"/proc/{pid}/cgroup").read_text().strip()[3:], "obstacle")
        obstacle.mkdir()
        rig.client.cancel("acme", "run-42", "cleanup-retried")
        running.result()
    obstacle.rmdir()


@pytest.mark.usefixtures("shipping_the_test_adr")
def test_capture_the_evidence_fixtures(rig, eventually, processes_with):
    recorder = Recorder(rig.prepare().url, rig.token)
    approval = trial_adr.cosigned(rig.place / "approval")
    cosign = Path(approval["cosign_file"])
    withheld = cosign.rename(cosign.with_suffix(".withheld"))
    rig.serve(mode="production", pool_size=0, **approval)
    recorder.success("cosign-pending")
    withheld.rename(cosign)
    eventually(lambda: rig.client.health().ready)

    store = recorder.record("write", "artifact_write", {"path": "données.csv", "contentBase64": "NDIK"})["storeId"]
    recorder.success("success", storeId=store)
    recorder.exec("bytes", "make", "--eval", r"all: ; @printf '\377\000'", nonce=None)
    recorder.exec("proxy", "true", network="proxy-only")
    recorder.exec("exit-nonzero", "false")
    recorder.exec("timeout", "sleep", "60", limits={"timeoutMs": 100})
    recorder.exec("denied", "sh", "-c", "true")
    recorder.record("read", "artifact_read", {"path": "answer.txt"})
    recorder.record("upload", "artifact_upload", {"path": "a.bin", "sizeBytes": 1, "sha256": digest(b"a")}, b"a")
    recorder.record("download", "artifact_download", {"path": "a.bin"})
    recorder.record("list", "artifact_list", {})
    rig.client.cancel("acme", "run-42", "cancelled-first")
    recorder.exec("cancelled-first", "true")
    cancel_with_an_obstacle(rig, recorder, eventually, processes_with)
    recorder.record("close", "run_close", {})
    for mode in ("qualification", "development"):
        rig.stop()
        rig.serve(mode=mode, pool_size=0)
        recorder.success(mode, runId=mode)
    CAPTURES.write_text(json.dumps(recorder.captures))

    adr_hash = digest(trial_adr.TEXT.encode())
    for name, capture in recorder.captures.items():
        mode = capture["result"]["mode"]
        policy = Policy(policy_version=1, mode=mode, trusted_keys=[capture["key"]], adr_hash=adr_hash)
        assert verify(capture["result"], capture["dispatch"], policy).reason == REASONS.get(name), name
