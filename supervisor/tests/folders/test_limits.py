"""A folder that is full, or cannot be hashed, is a named error. Nothing in it is lost, and `remove` still works."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client import OperationFailed
from hw_spec.limits import MIB
from hw_spec.tree import EMPTY_TREE

SMALL = {"maxBytes = 4_294_967_296": f"maxBytes = {4 * MIB}", "maxEntries = 300_000": "maxEntries = 100"}
FAULTS = {
    "bytes": ("head -c 6M /dev/zero >bad", "folder_full"),
    "bytes without end": ("while :; do head -c 100K /dev/zero >>bad; sleep 0.01; done", "folder_full"),
    "entries": ("mkdir bad; cd bad; touch $(seq 300)", "folder_full"),
    "a sparse file": ("truncate -s 1T bad", "folder_file_too_large"),
    "hard links": ("mkdir bad; head -c 1M /dev/zero >bad/0; for n in 1 2 3 4 5; do ln bad/0 bad/$n; done", None),
    "an unreadable folder": ("mkdir -p bad/inner; touch bad/inner/f; chmod 0 bad/inner bad", "folder_unreadable"),
}


@pytest.fixture
def small(own_stack, folder_run):
    return folder_run(own_stack(SMALL, poolSize=0))


def test_each_fault_is_named_loses_nothing_and_can_be_removed(small):
    before = small.write("kept", "all of it").tree_hash_after
    for name, (script, reason) in FAULTS.items():
        result = small.shell(script)
        assert (result.reason, "remove()" in result.message) == (reason or "folder_file_too_large", True), name
        assert (result.cleanup.complete, small.read("kept")) == (True, b"all of it"), name
        assert small.exec(["true"]).reason == result.reason, name
        assert small.remove("bad").tree_hash_after == before, name
        assert small.exec(["true"]).status == "ok", name


def test_a_path_that_is_too_deep_can_be_removed(run):
    result = run.python("import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')")
    assert (result.reason, "'d'" in result.message) == ("folder_too_deep", True)
    assert run.remove("d").tree_hash_after == result.tree_hash_before


def test_a_program_can_mend_the_folder_too(small):
    for script, cure in (("mkdir d; chmod 0 d", "chmod 700 d"), ("head -c 6M /dev/zero >f", "sleep 0.3; rm f")):
        assert small.shell(script).status == "error"
        assert small.must(cure).tree_hash_after == small.hash_on_disk()


def test_a_write_that_does_not_fit_leaves_the_old_file(small):
    small.write("f", old := bytes(3 * MIB))
    with pytest.raises(OperationFailed, match="folder_full"):
        small.write("f", b"x" * (2 * MIB))
    assert small.read("f") == old


def test_a_dispatch_may_lower_the_caps_and_the_result_says_what_held(run):
    result = run.exec(["true"])
    assert (result.folder_limits.max_entries, "folderQuota" in result.unenforced) == (300_000, True)
    assert "folderQuota" not in run.client.run("acme").exec(["true"]).unenforced
    lowered = run.shell("touch a b c", folder_limits={"maxEntries": 2})
    assert (lowered.reason, lowered.folder_limits.max_entries) == ("folder_full", 2)
    assert run.exec(["true"], folder_limits={"maxEntries": 300_001}).reason == "limit_above_ceiling"


def test_folders_count_towards_the_orgs_share_also_after_a_restart(own_stack, folder_run):
    stack = own_stack(storesMaxBytes=32 * MIB, orgSharePercent=50, poolSize=0)
    first, second, other_org = folder_run(stack), folder_run(stack), folder_run(stack, org="other")
    first.must("head -c 12M /dev/zero >f")
    with stack.processes["supervisor"] as supervisor:
        supervisor.terminate()
    stack.start("supervisor")
    stack.connect()
    assert second.shell("head -c 8M /dev/zero >f").reason == "host_disk_full"
    assert stack.connect().run("acme").exec(["true"]).reason == "host_disk_full"
    other_org.must("head -c 8M /dev/zero >f")
    second.remove("f")
    first.close()
    second.must("head -c 8M /dev/zero >f")


def test_a_lowered_cap_holds_for_a_sparse_file_too(run):
    limits = {"folder_limits": {"maxBytes": MIB}}
    assert run.shell("truncate -s 50M f", **limits).reason == "folder_file_too_large"
    run.must("truncate -s 900K f", **limits)
    with pytest.raises(OperationFailed, match="folder_file_too_large"):
        run.write("g", bytes(MIB // 2), **limits)
    assert os.listdir(run.top) == ["f"]


def test_a_write_or_a_move_that_fails_on_a_folder_without_a_hash_has_done_nothing(run):
    run.python("import os; open('f', 'w'); os.mkdir(b'\\xff', 0)")
    for call in (lambda: run.write("g", ""), lambda: run.write("g", bytes(2 * MIB)), lambda: run.move("f", "g")):
        with pytest.raises(OperationFailed, match="folder_unreadable"):
            call()
    assert sorted(os.listdir(os.fsencode(run.top))) == [b"f", b"\xff"]
    assert run.remove(".").tree_hash_after == EMPTY_TREE


def test_a_cancel_also_names_what_is_wrong_with_the_folder(run, eventually):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run.shell, "mkdir -m 0 shut; touch ready; sleep 60", op_id="op")
        eventually((run.top / "ready").exists)
        run.client.cancel(run.org_id, run.run_id, "op")
    assert (running.result().reason, "Also: The mode of 'shut/'" in running.result().message) == ("cancelled", True)


def test_an_upload_may_be_as_large_as_the_folder(small):
    small.write("f", bytes(3 * MIB), limits={"workspaceOutputMaxBytes": 4096})
    with pytest.raises(OperationFailed, match="limit_above_ceiling"):
        small.write("f", bytes(5 * MIB))


def test_one_org_cannot_take_every_folder(own_stack, folder_run, first_uid):
    stack = own_stack(firstUid=first_uid, uidCount=8, orgSharePercent=50, poolSize=0)
    runs = [folder_run(stack) for _ in range(3)]
    assert [run.exec(["true"]).reason for run in runs] == [None, None, "host_disk_full"]
    folder_run(stack, org="other").must("true")
    runs[0].close()
    runs[2].must("true")


def test_an_operation_on_files_has_the_folders_own_defaults(run):
    assert (run.remove(".").limits.timeout_ms, run.exec(["true"]).limits.timeout_ms) == (900_000, 30_000)


def test_a_small_budget_is_blamed_for_bytes_and_never_for_entries(own_stack, folder_run, tmp_path):
    run, few = folder_run(own_stack(storesMaxBytes=32 * MIB, poolSize=0)), {"folder_limits": {"maxEntries": 2}}
    for name in "abc":
        (tmp_path / name).touch()
    with pytest.raises(OperationFailed, match="folder_full"):
        run.upload_folder(".", tmp_path, **few)
    assert [run.shell(script, **few).reason for script in ("touch a b c", "touch d; sleep 60")] == ["folder_full"] * 2
    with pytest.raises(OperationFailed, match="folder_full"):
        run.write("e", "", **few)
    assert run.shell("head -c 27M /dev/zero >a").reason == "host_disk_full"
