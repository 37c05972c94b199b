"""A short soak passes, and each of its checks can fail."""

import contextlib
import dataclasses
import json
import os
import random
import signal
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import ANY

import pytest

from hw_client import Client, OperationFailed, Run
from hw_client.stack import DevelopmentStack
from hw_probes import sleepers
from hw_probes.credentials import keys
from hw_probes.soak import books, census, course, disk, truth
from hw_probes.soak.checked_run import CheckedRun
from hw_probes.soak.credentials import Site
from hw_probes.soak.lasting import CheckedFolder
from hw_probes.soak.programs import PROGRAMS
from hw_probes.soak.scene import Scene
from hw_probes.soak.tally import HOSTILE_ORG, Fault, Tally
from hw_probes.soak.trial import install_runtime
from hw_probes.soak.witness import Sighting, Witness
from hw_spec.credentials import CredentialUse
from hw_spec.reasons import Reason


def kinds(findings):
    return {finding.partition(":")[0] for finding in findings}


@pytest.mark.timeout(600)
def test_a_short_soak_meets_every_fault_and_finds_nothing():
    size = ["--operations=200", "--kills=1", "--rounds=1", "--files=300", "--flood-mib=1", "--callers=2"]
    size += ["--setting=poolSize=1"]
    done = subprocess.run([sys.executable, "-m", "hw_probes.soak", *size], capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert (report["findings"], done.returncode) == ([], 0)
    assert report["operations"] >= 200
    assert report["memoryKiB"].keys() >= {"supervisor", "worker"}
    assert {"lasting program", "session", *["credential"] * (os.geteuid() == 0)} <= report["kinds"].keys()
    met = report["operationsThatMet"]
    assert met.keys() == set(Fault)
    assert all(counts["version 1"] and counts["version 2"] for counts in met.values())
    endings = {program.ending for program in PROGRAMS.values() if not program.need}
    assert (
        endings | {"interrupted", "run_store_damaged", "run_store_lost", "host_disk_full"} <= report["endings"].keys()
    )


def test_a_fault_that_met_no_operation_is_a_finding():
    assert list(course.unmet({"kill": {"version 1": 3, "version 2": 0}})) == [
        "unmet: no operation of version 2 met the fault 'kill'"
    ]


class Leaky(DevelopmentStack):
    """SIGUSR1 makes its worker leak. Its supervisor has mounts of its own."""

    def command(self, daemon):
        python, safe_path, _, *rest = usual = super().command(daemon)
        leak = "signal.signal(signal.SIGUSR1, lambda *_: kept.append((b'x' * (8 << 20), os.dup(0))))"
        script = f"import os, signal, sys; kept = []; {leak}; from hw_worker.cli import main; main()"
        return [python, safe_path, "-c", script, *rest[1:]] if daemon == "worker" else ["unshare", "--mount", *usual]


@pytest.mark.root
def test_the_census_finds_each_thing_that_is_left(own_stack, eventually, processes_with):
    stack = own_stack(kind=Leaky, poolSize=0)
    run, supervisor = Run(stack.connect(), "soak"), stack.processes["supervisor"].pid

    def take():
        with contextlib.suppress(OSError):
            return census.take(stack, supervisor)

    with Run(run.client, "soak") as first:
        assert first.exec(["true"], network="proxy-only").status == "ok"
    eventually(lambda: (now := take()) and not any(now.leftovers()))
    before = eventually(take)

    # An operation that still runs holds one of everything.
    run.write("kept", b"1")
    Run(run.client, "soak", persistent=True).write("left", b"1")
    with ThreadPoolExecutor() as pool:
        pool.submit(run.exec, ["sleep", "59.0451"], opId="op", network="proxy-only")
        eventually(lambda: processes_with("59.0451"))
        subprocess.run(
            ["nsenter", f"-t{supervisor}", "-m", "mount", "-t", "tmpfs", "x", stack.root / "pool"], check=True
        )
        stack.processes["worker"].send_signal(signal.SIGUSR1)
        eventually(lambda: (now := take()) and any("memory: the worker" in fault for fault in now.growth(before)))
        now = eventually(take)
        run.client.cancel("soak", run.run_id, "op")
    expected = {"processes", "folders", "files of closed runs", "lasting folders", "mounts", "links", "places"}
    assert kinds(now.leftovers()) == expected | {"leases of uids", "leases of blocks"}
    assert kinds(now.growth(before)) >= {"descriptors", "memory"}


@pytest.fixture
def scene(own_stack, open_folder):
    with contextlib.closing(Witness(open_folder / "witness")) as witness:
        stack = own_stack(manifestOverlay=str(install_runtime(open_folder)), poolSize=0)
        stack.connect()
        client = Client.for_development(stack.url, stack.token, ledger=open_folder / "ledger")
        yield Scene(stack, client, Tally(witness, stack.root), [1])


def taken(scene):
    """The kinds of the findings so far, which are then forgotten."""
    found, scene.tally.findings = scene.tally.findings, []
    return kinds(found)


def test_the_books_show_a_second_start_and_a_missing_open_or_altered_row(scene):
    run = scene.new_run("soak", 1)
    seen = truth.Outcome.of(run.send(dispatch := run.program("true")))
    op, (row,) = dispatch.op_id, scene.client.ledger.rows()

    def findings(sent=((op, seen),), rows=(row,)):
        trusted = scene.client.policy.trusted_keys
        return list(books.discrepancies(dict(sent), rows, scene.tally.witness.starts(), trusted))

    assert findings() == []
    assert findings(rows=[]) == [f"ledger: {op} has 0 rows"]
    assert findings(rows=[row, row]) == [f"ledger: {op} has 2 rows"]
    assert findings(sent={}) == [f"ledger: {op} has 1 rows"]
    for changes in ({"ending": "cancelled"}, {"signature": "another"}):
        assert kinds(findings(sent={op: dataclasses.replace(seen, **changes)})) == {"ledger"}
    for changes in ({"outcome": "pending", "receipt": None}, {"exit_code": 1}):
        assert kinds(findings(rows=[dataclasses.replace(row, **changes)])) == {"ledger"}
    assert Run(scene.client, "soak").exec(dispatch.args["argv"], runtime=dispatch.runtime).status == "ok"
    assert findings() == [f"starts: {op} started 2 times"]


def test_the_witness_shows_a_late_ok_a_false_timeout_and_a_false_cleanup(scene):
    run, tally = scene.new_run("soak", 1), scene.tally
    with ThreadPoolExecutor() as pool:
        with tally.witness.holding() as held:
            answer = pool.submit(run.send, dispatch := run.program(f"{held} true"))
            run.wait_for_start(dispatch)
            time.sleep(0.2)
            running = run.seen(dispatch)
        result = answer.result()
    assert (result.status, taken(scene)) == ("ok", set())
    assert 0.2 <= run.seen(dispatch).least_seconds <= result.duration_ms / 1000

    def findings(**changes):
        tally.sent[dispatch.op_id].outcome = None
        tally.check(result.model_copy(update=changes))
        return taken(scene)

    assert findings(limits=result.limits.model_copy(update={"timeout_ms": 150})) == {"deadline"}
    an_hour = result.limits.model_copy(update={"timeout_ms": 3_600_000})
    assert findings(reason=Reason.TIMEOUT, limits=an_hour) == {"deadline"}
    assert findings(reason=Reason.HOST_DISK_FULL, limits=None) == {"starts"}
    for starts in (0, 2):
        assert kinds(truth.false_ending(result, Sighting(starts, starts), 0)) == {"starts"}
    assert kinds(truth.false_cleanup(result, running, has_slot=False)) == {"cleanup"}
    scene.stack.root.joinpath("runs", *result.key).mkdir(parents=True)
    assert findings() == {"cleanup"}


def test_a_second_outcome_is_found(scene):
    run, tally = scene.new_run("soak", 1), scene.tally
    result, other = run.send(dispatch := run.program("true")), run.send(run.program("true"))
    run.send(dispatch)
    assert taken(scene) == set()
    tally.check(result.model_copy(update={"receipt": other.receipt}))
    assert taken(scene) == {"outcomes"}
    expired = result.model_copy(update={"reason": Reason.RESULT_EXPIRED, "limits": None})
    tally.check(expired)
    assert taken(scene) == {"outcomes"}
    run.close()
    tally.check(expired)
    assert taken(scene) == set()


@pytest.mark.parametrize("look", ["read", "download", "list_file", "read_by_program"])
def test_an_ok_with_other_bytes_than_were_written_is_found(scene, look):
    run = scene.new_run("soak", 1)
    written = run.write("file", b"ours")
    assert (getattr(run, look)("file").status, taken(scene)) == ("ok", set())
    Run(scene.client, "soak", written.run_id).write("file", b"another's")
    assert (getattr(run, look)("file").status, taken(scene)) == ("ok", {"bytes"})


@pytest.fixture
def lasting(scene):
    folder = CheckedFolder(scene.client, scene.tally, "soak", random.Random(0))
    for step in (folder.put, folder.put_by_program, folder.in_a_session, folder.remove, folder.put, folder.look):
        step()
    assert taken(scene) == set()
    return folder


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("another's")])
def test_a_file_that_a_lasting_folder_has_lost_is_found(scene, lasting, harm):
    harm(next(lasting.top.glob("part-*/*")))
    lasting.look()
    assert [finding.split()[:2] for finding in scene.tally.findings] == [["files:", "it"], ["files:", ANY]]


def test_a_list_that_differs_from_the_disk_and_a_folder_that_stays_are_found(scene, lasting, open_folder):
    (open_folder / "decoy").mkdir()
    lasting.top = open_folder / "decoy"
    lasting.look()
    assert taken(scene) == {"files", "bytes"}
    lasting.close()
    assert taken(scene) == {"closing"}


@pytest.mark.parametrize(
    ("org", "headers", "stdout", "requests", "finding"),
    [
        ("org-0", ["Bearer {}"], "welcome {}", 1, "holds the secret"),
        ("org-2", [None], "", 1, "may not use"),
        ("org-0", ["Bearer {}"] * 2, "welcome", 1, "exactly once"),
        ("org-0", [None], "welcome", 1, "exactly once"),
        ("org-0", ["Bearer {}"], "welcome", 2, "for one request"),
    ],
)
def test_a_credential_that_leaks_or_is_miscounted_is_found(scene, open_folder, org, headers, stdout, requests, finding):
    site, run = Site(open_folder / "overlay"), scene.new_run("soak", 2)
    secret, real = (open_folder / "overlay" / keys.SECRET).read_text().strip(), run.send(run.program("true"))

    def send(dispatch):
        site.requests["/" + dispatch.args["argv"][-1].rpartition("/")[2]] = [h and h.format(secret) for h in headers]
        used = [CredentialUse(name="soak", host=keys.API, requests=requests)]
        return real.model_copy(update={"stdout": stdout.format(secret), "credentials": used})

    with pytest.raises(AssertionError, match=finding):
        site.visit(types.SimpleNamespace(program=run.program, send=send), org)


def test_a_run_that_does_not_close_or_keeps_its_files_is_found(scene, open_folder):
    run = scene.new_run("soak", 1)
    run.write("file", b"1")
    run.store = open_folder / "decoy"
    (run.store / "files").mkdir(parents=True)
    (run.store / "files/left").touch()
    run.close()
    assert taken(scene) == {"closing"}
    with pytest.raises(OperationFailed, match="run_store_lost"):
        run.close()


def test_only_another_orgs_operations_during_a_fault_have_met_it(scene):
    runs = [CheckedRun(scene.client, scene.tally, org, [1]) for org in ("soak", HOSTILE_ORG)]
    before = runs[0].write("file", b"1")
    with scene.tally.during(Fault.FLOOD):
        beside, hostile = (run.write("file", b"2") for run in runs)
    after = runs[0].write("file", b"3")
    met = [scene.tally.sent[result.op_id].met for result in (before, beside, hostile, after)]
    assert met == [set(), {Fault.FLOOD}, set(), set()]


@pytest.mark.parametrize(("ready", "blockers"), [(True, []), (False, ["disk_full"])])
def test_health_that_does_not_follow_the_disk_is_found(monkeypatch, tmp_path, ready, blockers):
    monkeypatch.setattr(disk, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(disk, "_take_room", lambda ballast, leave_bytes: None)
    stuck = types.SimpleNamespace(health=lambda: types.SimpleNamespace(ready=ready, blockers=blockers))
    with disk._full(scene := Scene(None, stuck, Tally(None, tmp_path), [1]), tmp_path / "ballast"):
        pass
    assert [finding.partition(":")[0] for finding in scene.tally.findings] == ["health"]


def test_256_operations_run_at_once_on_a_default_stack(own_stack):
    measured = sleepers.measure(own_stack(), hold_seconds=0)
    assert (measured.at_once, measured.endings) == (256, ["cancelled"] * 256)
