"""A run's files, from one operation to the next."""

import base64
import hashlib
import io
import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hw_client.run import Run
from hw_spec.config import SupervisorConfig
from hw_spec.hashing import canonical_digest
from hw_spec.limits import MIB
from hw_supervisor import manifests
from hw_supervisor.policy.caps import Caps
from hw_supervisor.policy.endings import Ending
from hw_supervisor.resources import workspace
from hw_supervisor.store.index import Index, Stored, folders

SUM = "import csv; print(sum(int(r['n']) for r in csv.DictReader(open('../input/d/in.csv'))), file=open('sum', 'w'))"


def listing(run):
    return sorted(run.exec(["find", "-type", "f", "-printf", "%P\\n"], cwd="input", runtime="toolbox").stdout.split())


def test_write_a_csv_run_a_script_and_read_its_file(run, python):
    run.write("d/in.csv", b"n\n40\n2\n")
    (output,) = python(SUM).outputs
    digest = hashlib.sha256(b"42\n").hexdigest()
    assert output.to_wire() == {"path": "sum", "sizeBytes": 3, "sha256": f"sha256:{digest}"}
    assert run.read("sum") == b"42\n"


def test_reading_a_part_a_missing_file_and_a_folder(run):
    run.write("d/f", b"0123456789")
    part = run.dispatch("artifact_read", {"path": "d/f", "offset": 2, "length": 3}).payload
    assert (base64.b64decode(part["contentBase64"]), part["sizeBytes"], part["eof"]) == (b"234", 10, False)
    assert run.dispatch("artifact_read", {"path": "d/f", "offset": 99}).payload["contentBase64"] == ""
    for path in ("nope", "d", "d/f/x"):
        assert run.dispatch("artifact_read", {"path": path}).reason == "artifact_not_found"


def test_a_file_too_large_for_one_answer_is_never_cut_silently(run, python):
    (output,) = python("import os; open('big', 'wb').write(os.urandom(9 << 20))").outputs
    assert run.dispatch("artifact_read", {"path": "big"}).reason == "artifact_too_large"
    assert f"sha256:{hashlib.sha256(run.read('big')).hexdigest()}" == output.sha256


def test_the_last_writer_wins_between_files_and_folders(run):
    for path, files in (("a/b", ["a/b"]), ("a", ["a"]), ("a/c/d", ["a/c/d"]), ("a/e", ["a/c/d", "a/e"])):
        run.write(path, path.encode())
        assert listing(run) == files
    run.write("a/e", b"again")
    assert run.read("a/e") == b"again"


def test_logs_are_kept_under_their_own_name(run, python):
    result = python("open('logs', 'w').write('output'); open('/workspace/logs/x', 'w').write('log')")
    assert [(s.path, s.reason) for s in result.skipped_outputs] == [("logs", "name_conflict")]
    assert run.read("logs/x") == b"log"


def test_a_program_built_in_one_operation_runs_in_the_next(python):
    python("import shutil; shutil.copy('/usr/bin/echo', 'tool'); import os; os.chmod('tool', 0o4755)")
    source = "import os; print(oct(os.stat('../input/tool').st_mode)); os.execv('../input/tool', ['tool', 'hi'])"
    assert python(source).stdout == "0o100755\nhi\n"


def test_a_copy_of_an_input_can_be_edited_and_the_input_cannot(run, python):
    python("import os; open('a', 'w').write('x'); os.link('a', 'b')")
    result = python("import os, shutil; open(shutil.copy('../input/a', '.'), 'a').write('y'); open('../input/b', 'a')")
    assert result.stderr.endswith("'../input/b'\n")
    assert (run.read("a"), run.read("b")) == (b"xy", b"x")
    assert run.exec(["find", "-type", "f", "-perm", "-100"], cwd="input").stdout == ""


def test_empty_folders_are_kept_so_a_packed_repository_still_opens(run, python):
    steps = ("init -q r", "-C r commit -q --allow-empty -m first", "-C r gc -q")
    python(f"import subprocess\nfor step in {steps}: subprocess.run(['git', *step.split()], check=True)")
    assert run.exec(["git", "log", "--format=%s"], cwd="input/r").stdout == "first\n"
    run.write("r", b"a file takes the folder's name")
    assert run.exec(["mkdir", "-p", "r/empty"]).outputs == []
    assert run.exec(["find"], cwd="input").stdout.split() == [".", "./r", "./r/empty"]


def test_export_reports_what_it_left_out_and_keeps_the_rest(run, python):
    result = python(
        "import os, socket\n"
        "os.symlink('/etc/passwd', 'link'); os.mkfifo('fifo'); socket.socket(socket.AF_UNIX).bind('socket')\n"
        "for name in (b'\\xff', b'\\x1b[2J', 'é ok'.encode()): open(name, 'w').write('x')\n"
        "os.mkdir('locked'); open('locked/f', 'w').write('y'); os.link('locked/f', 'twin')\n"
        "for path in ('locked/f', 'locked', '.'): os.chmod(path, 0)"
    )
    assert (result.status, result.cleanup.complete) == ("ok", True)
    assert [output.path for output in result.outputs] == ["locked/f", "twin", "é ok"]
    assert {skipped.path: skipped.reason for skipped in result.skipped_outputs} == {
        "link": "symlink",
        "fifo": "special_file",
        "socket": "special_file",
        "\\udcff": "bad_name",
        "\\x1b[2J": "bad_name",
    }
    assert run.read("locked/f") == b"y"


def test_the_list_of_what_was_left_out_is_bounded(python):
    result = python("import os\nfor i in range(300): os.symlink('x', str(i))")
    assert (len(result.skipped_outputs), result.skipped_output_count) == (100, 300)


@pytest.mark.parametrize(
    ("source", "limits", "reason"),
    [
        ("for _ in range(2500): os.mkdir('d'); os.chdir('d')", {}, "workspace_too_deep"),
        ("open('f', 'w').close()\nfor i in range(21_000): os.link('f', str(i))", {}, "workspace_too_many_files"),
        ("open('sparse', 'w').truncate(1 << 40)", {}, "workspace_output_limit"),
        ("open('f', 'w').write('x' * 70_000)", {"workspaceOutputMaxBytes": 65536}, "workspace_output_limit"),
        ("open('../logs/f', 'w').write('x' * 70_000)", {"workspaceLogsMaxBytes": 65536}, "workspace_logs_limit"),
        (
            "for d in ('/tmp', '/dev/shm', '/workspace/tmp'): open(d + '/f', 'w').write('x' * 400_000)",
            {"workspaceMaxBytes": MIB},
            "workspace_limit",
        ),
    ],
    ids=["deep", "many", "sparse", "output", "logs", "together"],
)
def test_a_tree_past_a_cap_has_a_named_reason_and_is_still_removed(python, source, limits, reason, in_lab):
    if in_lab and reason == "workspace_too_many_files":
        pytest.skip("takes minutes under emulation; the lab's quota tests pass a smaller cap")
    result = python(f"import os\n{source}", limits=limits | {"timeoutMs": 300_000, "cpuMax": "100000 100000"})
    assert (result.status, result.reason, result.outputs) == ("error", reason, [])
    assert result.cleanup.complete


@pytest.mark.parametrize(
    ("count", "size", "reason"), [(4, 0, "workspace_too_many_files"), (2, 40_000, "workspace_output_limit")]
)
def test_the_daemon_counts_again_what_the_helper_hands_over(count, size, reason):
    shipped = manifests.load(SupervisorConfig(mode="development")).manifest
    limits = shipped.limits.model_copy(update={"workspace_output_max_bytes": 65536})
    caps = Caps(limits, shipped.workspace.model_copy(update={"max_entries": 3}))
    records = (struct.pack("<cHQc", b"f", 1, size, b"n") + bytes(size)) * count + struct.pack("<cHQ", b".", 0, 0)
    with pytest.raises(Ending) as passed:
        list(workspace.entries(io.BytesIO(records), "output", caps))
    assert passed.value.reason == reason


def test_passing_a_cap_kills_a_program_that_goes_on(python):
    source = "import time; open('f', 'w').write('x' * 70_000); open('../logs/why', 'w').close(); time.sleep(600)"
    result = python(source, limits={"workspaceOutputMaxBytes": 65536})
    assert (result.reason, result.exit_code) == ("workspace_output_limit", None)


def test_a_file_of_exactly_the_cap_is_kept(python):
    result = python("open('f', 'w').write('x' * 65536)", limits={"workspaceOutputMaxBytes": 65536})
    assert (result.status, result.outputs[0].size_bytes) == ("ok", 65536)


def test_no_other_run_specialist_or_org_sees_the_files(client):
    owner = Run(client, "acme", specialist_id="alice")
    owner.write("secret", b"x")
    for other in (Run(client, "other", owner.run_id, "alice"), Run(client, "acme", None, "alice")):
        assert listing(other) == []
        assert other.dispatch("artifact_read", {"path": "secret"}, storeId=owner.store_id).reason == "run_store_lost"
    for specialist in ("bob", None):
        result = Run(client, "acme", owner.run_id, specialist).exec(["python3", "-V"])
        assert (result.reason, result.store_id, result.stdout) == ("specialist_mismatch", None, "")
    assert listing(owner) == ["secret"]


def test_an_operation_keeps_its_snapshot_while_the_store_changes(run, eventually, processes_with):
    run.write("f", b"old")
    mark = os.urandom(8).hex()
    show = "print(open('../input/f').read())"
    source = f"import signal; signal.signal(10, lambda *_: 0); {show}; signal.pause(); {show}"
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(run.exec, ["python3", "-c", source, mark])
        (pid,) = eventually(lambda: processes_with(mark))
        eventually(lambda: "pause" in Path(f"/proc/{pid}/wchan").read_text())
        run.write("f", b"new")
        assert run.read("f") == b"new"
        os.kill(pid, 10)
    assert reading.result().stdout == "old\nold\n"
    assert reading.result().input_hash != run.exec(["true"]).input_hash
    assert run.read("f") == b"new"


def test_a_large_runs_input_is_not_built_again_for_each_operation(run, python):
    python("[open(str(n), 'w').close() for n in range(300)]")
    linked = "import os; print(os.stat('../input/0').st_ctime_ns, len(os.listdir('../input')))"
    (printed,) = {python(linked).stdout for _ in range(3)}
    assert printed.endswith(" 300\n")


def test_concurrent_writers_lose_nothing(run):
    run.exec(["true"])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: run.exec(["touch", f"f{i:02}"]), range(16)))
    assert listing(run) == [f"f{i:02}" for i in range(16)]


def test_a_full_store_keeps_what_it_had(own_stack):
    stack = own_stack({"maxBytes = 1_073_741_824": "maxBytes = 10_000"})
    run = Run(stack.connect(), "o")
    run.write("a", b"x" * 6000)
    run.write("a", b"y" * 6000)
    result = run.exec(["cp", "../input/a", "b"])
    assert (result.reason, result.outputs, listing(run)) == ("run_store_full", [], ["a"])
    assert len(list(stack.root.glob("stores/*/*/files/blobs/*"))) == 1
    source = "open('c', 'w').write('x' * 6000); [print('x' * 10**6) for _ in range(400)]"
    late = run.exec(["python3", "-c", source])
    assert (late.reason, "were not kept" in late.message) == ("stdio_flood", True)


def test_an_expired_store_is_removed_and_is_lost_not_empty(own_stack, eventually):
    stack = own_stack({"ttlSeconds = 86_400": "ttlSeconds = 1"})
    run = Run(stack.connect(), "o")
    run.write("a", b"x")
    eventually(lambda: not any(files for _, _, files in os.walk(stack.root / "stores")))
    assert run.exec(["true"]).reason == "run_store_lost"


def test_a_version_1_store_opens(own_stack, open_folder):
    """These are the bytes that the first release writes. Every later release must read them."""
    store = open_folder / "root/stores/o/r"
    (store / "files/blobs").mkdir(parents=True)
    (open_folder / "root/layout-version").write_text("1\n")
    (store / "files/blobs/0a").write_text("kept")
    (store / "files/blobs/left-by-a-crash").write_text("")
    files = {"d/f": ["0a", 4, f"sha256:{hashlib.sha256(b'kept').hexdigest()}", False]}
    index = {"storeVersion": 1, "storeId": "s1", "specialistId": None, "files": files}
    (store / "index.json").write_text(json.dumps(index))
    (store.parent / "newer").mkdir()
    (store.parent / "newer/index.json").write_text(json.dumps(index | {"storeVersion": 99}))
    client = own_stack(root=open_folder / "root").connect()
    run = Run(client, "o", "r")
    assert (run.read("d/f"), run.store_id) == (b"kept", "s1")
    assert os.listdir(store / "files/blobs") == ["0a"]
    assert "newer release" in Run(client, "o", "newer").exec(["true"]).message


PATHS = st.lists(st.sampled_from(["a", "b", 'é"\\😀', "\u2028"]), min_size=1, max_size=3).map("/".join)


@given(st.lists(PATHS, min_size=1, max_size=8))
def test_merging_keeps_a_tree_and_its_hash_is_canonical(paths):
    index = Index("s", None)
    for size, path in enumerate(paths):
        index.apply(index.adding({path: Stored("b", size, "sha256:0", False)}))
        assert index.files[path].size == size
    assert not folders(index.files) & index.files.keys()
    rows = [{"path": path, "sizeBytes": f.size, "sha256": f.sha256} for path, f in sorted(index.files.items())]
    assert index.hash == canonical_digest(rows)
