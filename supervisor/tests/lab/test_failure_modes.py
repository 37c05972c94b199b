"""Failures of the host, caused for real. docs/testing.md maps the design's failure modes to their tests."""

import json
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hw_probes import trial_adr
from hw_spec.limits import MIB
from hw_supervisor import linux
from hw_supervisor.resources import helper

pytestmark = pytest.mark.lab


def assert_blocked_by(rig, eventually, *blockers, perhaps=()):
    eventually(lambda: set(rig.client.health().blockers).difference(perhaps) == {*blockers, "adr_cosign_pending"})
    health, result = rig.client.health(), rig.run().exec(["echo", "ran"])
    assert (health.ready, health.cutover) == (False, "NO_GO")
    assert (result.status, result.reason, result.stdout) == ("denied", "host_not_ready", "")
    assert all(blocker in result.message for blocker in blockers)


@pytest.mark.parametrize("controller", ["pids", "memory", "cpu", "io"])
def test_a_missing_controller_is_its_own_blocker(rig, eventually, controller):
    switch = rig.prepare().cgroup.parent / "cgroup.subtree_control"
    switch.write_text(f"-{controller}")
    rig.serve()
    assert_blocked_by(rig, eventually, f"cgroup_{controller}_unavailable")
    switch.write_text(f"+{controller}")
    eventually(lambda: rig.client.health().ready)
    assert rig.run().exec(["true"]).status == "ok"


@pytest.mark.parametrize(("kind", "options"), [("xfs", "rw"), ("xfs", "pqnoenforce"), ("ext4", "rw")])
def test_quotas_that_are_absent_or_only_counted_are_a_blocker(rig, eventually, kind, options):
    rig.prepare(kind, options).serve()
    assert_blocked_by(rig, eventually, "project_quota_unavailable")


def test_quotas_that_are_switched_off_under_a_running_supervisor_are_noticed(rig, eventually):
    rig.prepare().serve(pool_size=1)
    eventually(rig.waiting)  # its quotas were still enforced when it was started
    rig.sh(f"xfs_quota -x -c 'disable -p' {rig.root}")
    assert rig.run().exec(["echo", "ran"]).stdout == ""
    # If that operation came before the next check of the host, its failure has set off a trial.
    assert_blocked_by(rig, eventually, "project_quota_unavailable", perhaps=["sandbox_launch_failed"])
    eventually(lambda: not rig.waiting())


def test_a_sandbox_that_has_left_its_cgroup_is_not_released(rig, eventually):
    rig.prepare().serve(pool_size=1)
    eventually(rig.waiting)
    (cgroup,) = rig.cgroup.glob("op-*")
    (elsewhere := rig.cgroup.with_name("elsewhere")).mkdir()
    for pid in (cgroup / "cgroup.procs").read_text().split():
        (elsewhere / "cgroup.procs").write_text(pid)
    result = rig.run().exec(["echo", "ran"])
    assert (result.reason, result.stdout, "not in its cgroup" in result.message) == ("launch_failed", "", True)


def test_bwrap_that_is_swapped_removed_or_writable_is_a_blocker(rig, eventually):
    bwrap = Path(shutil.copy("/usr/bin/bwrap", rig.prepare().place))
    rig.serve(bwrap_path=str(bwrap), bwrap_hash="sha256:" + rig.sh(f"sha256sum {bwrap}")[:64])
    assert rig.run().exec(["true"]).bwrap_path == str(bwrap)
    rig.place.chmod(0o777)
    assert_blocked_by(rig, eventually, "binary_path_writable")
    rig.place.chmod(0o755)
    with bwrap.open("ab") as file:
        file.write(b"\0")
    assert rig.run().exec(["echo", "ran"]).stdout == ""
    assert_blocked_by(rig, eventually, "bwrap_hash_mismatch")
    bwrap.unlink()
    assert_blocked_by(rig, eventually, "bwrap_missing")


def test_a_cleanup_that_fails_is_not_ok_holds_its_ids_and_is_retried(rig, sleeper, eventually):
    rig.prepare().serve(uid_count=2)
    slot, finish = sleeper()
    rig.sh(f"cd {slot}/output && mkdir stuck && chown --reference . stuck && mount -t tmpfs none stuck")
    result = finish()
    assert (result.status, result.exit_code) == ("error", 0)
    assert (result.cleanup.workspace_torn_down, result.cleanup.quota_released) == (False, False)
    assert (result.cleanup.cgroup_removed, result.cleanup_retry.ttl_seconds) == (True, 3600)
    assert (rig.client.health().cleanups_pending, len(rig.slot_projects())) == (1, 2)
    assert result.host_uid not in {rig.run().exec(["true"]).host_uid for _ in range(3)}

    rig.stop()
    assert rig.serve(uid_count=2).health().cleanups_pending == 1
    assert result.host_uid not in {rig.run().exec(["true"]).host_uid for _ in range(3)}
    rig.sh(f"umount {slot}/output/stuck")
    eventually(lambda: rig.client.health().cleanups_pending == 0)
    assert rig.leftovers() == []
    assert result.host_uid in {rig.run().exec(["true"]).host_uid for _ in range(3)}


def test_a_cleanup_that_outlasts_its_ttl_becomes_a_blocker(rig, sleeper, eventually):
    rig.prepare().serve(cleanup_ttl_seconds=1)
    _, finish = sleeper()
    (cgroup,) = rig.cgroup.glob("op-*")
    (cgroup / "obstacle").mkdir()
    result = finish()
    assert (result.reason, result.exit_code, result.cleanup.cgroup_removed) == ("cleanup_failed", 0, False)
    assert "busy" in result.cleanup_retry.cause
    assert_blocked_by(rig, eventually, "cleanup_abandoned")
    (cgroup / "obstacle").rmdir()
    rig.stop()
    assert rig.serve().health().ready
    assert rig.leftovers() == []


def test_a_filesystem_that_dies_leaves_the_quota_unreleased_and_the_operation_not_ok(rig, sleeper):
    rig.prepare().serve()
    _, finish = sleeper()
    rig.sh(f"xfs_io -x -c shutdown {rig.root}")
    result = finish()
    assert (result.status, result.cleanup.quota_released, result.cleanup.process_tree_reaped) == ("error", False, True)
    assert rig.client.health().cleanups_pending >= 1


@pytest.mark.parametrize("kind", ["xfs", "ext4"])
def test_a_full_disk_is_a_named_error_and_loses_nothing(rig, kind):
    rig.prepare(kind).serve()
    run = rig.run()
    run.write("kept", b"x")
    rig.sh(f"cd {rig.root} && fallocate -l $(($(df --output=avail -k . | tail -1) - 8192))K filler")
    by_the_program = run.exec(["make", "--eval", "all: ; @head -c 32M /dev/zero >f"])
    by_the_export = run.exec(["make", "--eval", "all: ; @truncate -s 100M f"])
    rig.sh(f"cd {rig.root}; cat /dev/zero >>filler 2>/dev/null; true")
    before_the_launch = rig.run().exec(["touch", "f"])
    for result in (by_the_program, by_the_export, before_the_launch):
        assert (result.reason, result.cleanup.complete) == ("host_disk_full", True), result.message
    (rig.root / "filler").write_bytes(b"")
    assert run.read("kept") == b"x"
    assert rig.leftovers() == []


@pytest.mark.parametrize("kind", ["xfs", "ext4"])
def test_a_run_closes_on_a_disk_with_no_room_at_all(rig, eventually, kind):
    rig.prepare(kind).serve()
    runs = [rig.run() for _ in range(2)]
    for run in runs:
        run.write("f", b"x")
    for run in runs:
        rig.sh(f"cd {rig.root}; fallocate -l $(($(df --output=avail -k . | tail -1) - 1024))K {run.run_id} || true")
        rig.sh(f"cd {rig.root}; cat /dev/zero >>{run.run_id} 2>/dev/null; true")
        eventually(lambda: "disk_full" in rig.client.health().blockers)
        closing = run.prepare("run_close", {})
        closed = rig.client.dispatch(closing)
        assert (closed.status, rig.client.dispatch(closing)) == ("ok", closed), closed.message
    assert list(rig.root.glob("stores/*/*/files")) == []


def test_a_host_that_runs_out_of_memory_is_not_blamed_on_the_tenant(rig):
    """The cgroup above the operations stands in for the host: the kernel counts the two kinds of kill alike."""
    rig.prepare().serve()
    hog = ["python3", "-c", f"b'x' * {200 * MIB}"]
    assert rig.run().exec(hog, limits={"memoryMaxBytes": 64 * MIB}).reason == "memory_limit"
    (rig.cgroup / "memory.max").write_text(str(64 * MIB))
    new, old = (rig.run().exec(hog, schemaVersion=version) for version in (2, 1))
    assert (new.reason, old.reason, "host_out_of_memory" in old.message) == ("host_out_of_memory", "sandbox_died", True)


def test_the_workspace_helper_has_a_cgroup_of_its_own(rig):
    def noting_its_cgroup():
        release = helper.Helper.release

        def note_and_release(self):
            for cgroup in rig.cgroup.glob("helper-*"):
                used = linux.read_table(f"{cgroup}/cpu.stat")["usage_usec"][0]
                limits = [(cgroup / name).read_text().strip() for name in ("pids.max", "memory.max", "cpu.max")]
                (rig.place / "seen").write_text(repr([int(used) > 0, *limits]))
            release(self)

        helper.Helper.release = note_and_release

    rig.prepare().serve(noting_its_cgroup)
    rig.run().write("f", b"x")
    assert (rig.place / "seen").read_text() == repr([True, "4", str(512 * MIB), "100000 100000"])
    assert rig.leftovers() == []


def test_the_operations_of_one_org_share_a_cpu_weight(rig, sleeper):
    rig.prepare().serve()
    running = [sleeper() for _ in range(3)]
    weights = [(rig.cgroup / f"op-{slot.stat().st_gid}/cpu.weight").read_text() for slot, _ in running]
    assert weights == ["100\n", "50\n", "33\n"]
    assert [finish().status for _, finish in running] == ["ok"] * 3


@pytest.mark.usefixtures("shipping_the_test_adr")
def test_production_needs_the_amendment_only_for_a_manifest_that_opts_in(rig, eventually):
    papers = rig.prepare().place / "papers"
    settings = trial_adr.cosigned(papers) | trial_adr.amendment_unsigned(papers)

    def operate():
        body = {"schemaVersion": 2, "orgId": "o", "runId": "r", "opId": secrets.token_hex(), "op": "exec_argv"}
        options = [
            "--header",
            f"Authorization: Bearer {rig.token}",
            "--json",
            json.dumps(body | {"args": {"argv": ["true"]}}),
        ]
        result = json.loads(subprocess.check_output(["curl", "-sS", *options, f"{rig.url}/v1/sandbox/ops"]))
        return result["reason"], result["amendmentHash"]

    rig.serve(mode="production", **settings)
    assert operate() == (None, None)
    rig.stop()
    rig.manifest.write_bytes(trial_adr.needing_the_amendment(rig.manifest.read_bytes()))
    assert rig.serve(mode="production", **settings).health().blockers == ["adr_amendment_pending"]
    assert operate() == ("host_not_ready", None)
    trial_adr.amendment_cosigned(papers)
    eventually(lambda: rig.client.health().cutover == "GO")
    assert operate() == (None, trial_adr.AMENDMENT_HASH)


def test_a_folder_is_left_alone_while_a_cleanup_of_its_run_is_pending(rig, eventually, processes_with):
    run, mark = rig.prepare(amended=True).serve().run("lab", persistent=True), f"120.{secrets.randbelow(10**9)}"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run.exec, ["sleep", mark], op_id="op", limits={"timeoutMs": 120_000})
        eventually(lambda: processes_with(mark))
        (cgroup,) = rig.cgroup.glob("op-*")
        (cgroup / "obstacle").mkdir()
        rig.client.cancel("lab", run.run_id, "op")
        assert running.result().cleanup_retry
    assert [run.exec(["true"]).reason, run.dispatch("run_close", {}).reason] == ["host_not_ready"] * 2
    (cgroup / "obstacle").rmdir()
    eventually(lambda: rig.client.health().cleanups_pending == 0)
    assert run.exec(["true"]).status == "ok"

    rig.stop()
    rig.serve(mode="development").run("lab", "other", persistent=True).write("f", "")
    rig.stop()
    assert "made in another mode" in rig.serve().run("lab", "other", persistent=True).exec(["true"]).message
