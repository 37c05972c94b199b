"""What a program leaves is there for the next one, and the methods for files work on it."""

import os
import signal
import subprocess

import pytest

from hw_client import InputError, OperationFailed
from hw_spec.tree import EMPTY_TREE
from hw_supervisor import manifests

EVERYTHING = (
    "mkdir -p a/b empty; echo one >a/b/f; echo two >x; chmod 751 x; chmod 700 empty; ln -s a/b/f link; "
    "ln -s /nowhere dangling; ln x hard; mkfifo pipe; touch -d @1234567890.123456789 a/b/f; touch gone"
)
DESCRIBE = ["find", ".", "-mindepth", "1", "-printf", "%p %y %m %n %T@ %l\n"]


def reason_of(call, *arguments):
    with pytest.raises(OperationFailed) as failure:
        call(*arguments)
    return failure.value.result.reason


def test_contents_times_modes_links_empty_folders_and_deletions_last(run):
    run.must(EVERYTHING)
    left = run.must("rm gone; find . -mindepth 1 -printf '%p %y %m %n %T@ %l\\n'").stdout
    assert run.exec(DESCRIBE).stdout == left
    for line in ("./a/b/f f 644 1 1234567890.1234567890 ", "./hard f 751 2 ", "./empty d 700 ", "./pipe p "):
        assert line in left
    assert ("./gone" in left, run.exec(["cat", "link"]).stdout) == (False, "one\n")
    assert run.exec(["pwd"]).stdout == "/workspace/run\n"


def test_make_builds_what_has_changed_and_nothing_else(run):
    run.write("Makefile", "a.out: a.c ; cc a.c")
    for number in range(5):
        run.write("a.c", f"int main(void) {{ return {number}; }}")
        assert run.exec(["make"]).stdout == "cc a.c\n"
        assert "up to date" in run.exec(["make"]).stdout
        assert run.exec(["./a.out"]).exit_code == number


@pytest.mark.parametrize(
    ("ending", "reason"), [("exit(3)", "exit_nonzero"), ("os.abort()", "signaled"), ("time.sleep(60)", "timeout")]
)
def test_what_a_program_did_before_it_failed_is_kept_and_signed(run, changes, ending, reason):
    run.write("old", "")
    source = f"import os, time; os.remove('old'); open('new', 'w').close(); {ending}"
    result = run.python(source, limits={"timeoutMs": 3000})
    assert (result.reason, changes(result)) == (reason, {"new": "added", "old": "deleted"})
    assert (result.tree_hash_after, result.cleanup.complete) == (run.hash_on_disk(), True)


def test_nothing_else_lasts_and_the_result_says_what_was_dropped(run):
    result = run.must("touch /tmp/f /dev/shm/f $HOME/f /workspace/output/f; sleep 600 >/dev/null 2>&1 &")
    assert [(each.path, each.reason) for each in result.skipped_outputs] == [("/workspace/output", "not_lasting")]
    assert (result.outputs, result.tree_hash_after, result.cleanup.complete) == ([], EMPTY_TREE, True)
    assert run.exec(["find", "/tmp", "/dev/shm", "/workspace", "-type", "f"]).stdout == ""
    assert list(run.stack.root.glob(f"runs/acme/{run.run_id}/*")) == []


def test_write_read_list_move_and_remove(run, changes):
    assert changes(run.write("d/e/f", "one")) == {"d/": "added", "d/e/": "added", "d/e/f": "added"}
    run.write("big", big := os.urandom(3 << 20))
    assert (run.read("d/e/f"), run.read("big")) == (b"one", big)
    assert [(file.path, file.size_bytes) for file in run.list("d/")] == [("d/e/f", 3)]
    assert changes(run.move("d/e/f", "n/g")) == {"d/e/f": "deleted", "n/": "added", "n/g": "added"}
    assert changes(run.remove("d/")) == {"d/": "deleted", "d/e/": "deleted"}
    assert [file.path for file in run.list()] == ["big", "n/g"]
    for call, arguments in ((run.read, ["no"]), (run.remove, ["no"]), (run.move, ["no", "x"])):
        assert reason_of(call, *arguments) == "artifact_not_found"
    assert reason_of(run.write, "n", "") == reason_of(run.move, "big", "n") == "artifact_failed"
    assert run.tree_hash == run.hash_on_disk()


def test_a_move_always_takes_the_old_name_away(run):
    run.must("touch a; ln a b; mkdir d; ln -s . here")
    run.move("a", "b")
    run.move("b", "b"), run.move("b", "here/b")
    assert reason_of(run.move, "d", "d/x/y") == "invalid_args"
    assert sorted(path.name for path in run.top.rglob("*")) == ["b", "d", "here"]


def test_a_long_list_comes_in_pages(run):
    run.python("[open(f'{n:05}', 'w').close() for n in range(5003)]")
    assert [file.path for file in run.list()] == [f"{n:05}" for n in range(5003)]


def test_an_upload_keeps_the_execute_bit_and_a_write_keeps_the_mode(run, tmp_path):
    (script := tmp_path / "script").write_text("#!/usr/bin/python3\nprint(1)")
    script.chmod(0o755)
    run.upload("script", script)
    assert run.exec(["./script"]).stdout == "1\n"
    run.write("script", "#!/usr/bin/python3\nprint(2)")
    assert run.exec(["./script"]).stdout == "2\n"
    script.chmod(0o644)
    run.upload("script", script)
    assert run.exec(["./script"]).reason == "executable_not_found"


def test_a_download_is_the_file_as_its_result_saw_it(run, tmp_path):
    run.write("f", content := os.urandom(2 << 20))
    run.download("f", tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == content


def test_a_folder_goes_up_and_comes_back_as_it_was(run, tmp_path):
    (sent := tmp_path / "sent").mkdir()
    subprocess.run(EVERYTHING.replace("ln x hard; ", ""), shell=True, check=True, cwd=sent)
    (sent / os.fsdecode(b"odd \xff\n name")).touch()
    run.write("project/kept", "")
    run.upload_folder("project", sent)
    run.remove("project/kept")
    run.download_folder("project", back := tmp_path / "back/again")
    before, after = (sorted(subprocess.check_output(DESCRIBE, cwd=each).splitlines()) for each in (sent, back))
    assert before == after
    assert (back / "link").read_text() == "one\n"


def test_no_method_follows_a_link_out_of_the_folder(run, open_folder):
    (open_folder / "canary").write_text("secret")
    run.must(f"ln -s {open_folder} host; ln -s /etc etc; ln -s .. up; mkdir d; ln -s d inner; mkfifo pipe")
    for link, name in (("host", "canary"), ("etc", "passwd"), ("up", "output")):
        assert reason_of(run.read, f"{link}/{name}") == "artifact_failed"
        assert reason_of(run.write, f"{link}/{name}", "") == "artifact_failed"
        assert reason_of(run.remove, f"{link}/{name}") == "artifact_failed"
        assert reason_of(run.move, f"{link}/{name}", "loot") == "artifact_failed"
        assert reason_of(run.download_folder, link, open_folder / "loot") == "artifact_not_found"
    assert reason_of(run.read, "pipe") == "artifact_not_found"
    run.write("inner/f", "through a link that stays inside")
    run.remove("host")
    assert [path.name for path in open_folder.iterdir()] == ["canary"]
    assert (open_folder / "canary").read_text() == "secret"


@pytest.mark.root
def test_a_folder_has_one_uid_for_life_that_no_other_run_gets(folder_run, own_stack, first_uid):
    stack = own_stack(
        firstUid=first_uid,
        uidCount=8,
        orgSharePercent=100,
        poolSize=0,
        maxOperations=2,
    )
    one, other, plain = folder_run(stack), folder_run(stack), stack.connect().run("acme")
    uids = {one.must("touch f").host_uid for _ in range(3)}, {other.must("touch f").host_uid}
    assert uids == ({(one.top / "f").stat().st_uid}, {(other.top / "f").stat().st_uid})
    assert len(uids[0] | uids[1]) == 2
    changed_at = (one.top / "f").stat().st_ctime_ns
    with stack.processes["supervisor"] as supervisor:
        supervisor.send_signal(signal.SIGKILL)
    stack.start("supervisor")
    stack.connect()
    assert {plain.exec(["true"]).host_uid for _ in range(16)}.isdisjoint(uids[0] | uids[1])
    assert ({one.exec(["true"]).host_uid}, (one.top / "f").stat().st_ctime_ns) == (uids[0], changed_at)

    folder_run(stack).must("true"), folder_run(stack).must("true")
    refused = folder_run(stack, org="other").exec(["true"])
    assert (refused.reason, "no uid" in refused.message) == ("host_disk_full", True)
    other.close()
    folder_run(stack).must("true")


@pytest.mark.root
def test_a_folder_whose_uid_another_supervisor_has_taken_is_not_used(folder_run, own_stack, first_uid):
    uids = {"firstUid": first_uid, "uidCount": 3, "poolSize": 0}
    run = folder_run(stack := own_stack(**uids))
    uid = run.must("true").host_uid
    with stack.processes["supervisor"] as supervisor:
        supervisor.terminate()
    (intruder := folder_run(own_stack(**uids))).must("true")
    assert intruder.top.stat().st_uid == uid
    stack.start("supervisor")
    stack.connect()
    result = run.exec(["true"])
    assert (result.reason, "another supervisor" in result.message) == ("host_not_ready", True)


def test_a_run_keeps_the_kind_that_it_began_with(run):
    run.write("f", "")
    plain = run.client.run("acme", run.run_id)
    for version in (1, 2):
        result = plain.exec(["true"], schema_version=version)
        assert (result.reason, "has a lasting folder" in result.message) == ("invalid_args", True)
    (other := run.client.run("acme")).write("f", "")
    assert "began without" in run.client.run("acme", other.run_id, persistent=True).exec(["true"]).message
    with pytest.raises(InputError, match="persistent=True"):
        other.remove("f")
    assert "needs persistent=True" in other.dispatch("folder_remove", {"path": "f"}).message


def test_a_manifest_without_the_table_offers_no_folder(folder_run, own_stack):
    text = manifests.shipped("development").decode()
    stack = own_stack({text[text.index("[folder]") : text.index("[operations.folder_export]")]: ""})
    result = folder_run(stack).exec(["true"])
    assert (result.reason, "[folder]" in result.message) == ("invalid_args", True)
    assert list(stack.root.glob("folders/*")) == []


def test_closing_removes_the_folder_whatever_is_in_it(folder_run, folder_stack):
    run = folder_run(folder_stack, org="closing")
    run.shell("mkdir -p a/b; touch a/b/f; chmod 0 a/b a .")
    run.close()
    assert not (folder_stack.root / "folders/closing").exists()
    assert run.exec(["true"]).reason == "run_store_lost"


def test_a_folder_expires_with_its_run(folder_run, own_stack, eventually):
    run = folder_run(own_stack({"ttlSeconds = 86_400": "ttlSeconds = 1"}))
    run.write("f", "")
    eventually(lambda: not run.top.parent.exists())
    assert run.exec(["true"]).reason == "run_store_lost"
