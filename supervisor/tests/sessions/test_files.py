"""The run's file methods while a session holds its folder."""

import io
import os
import tarfile

import pytest

from hw_client import CallResult, EvidenceRejected, InputError, OperationFailed
from hw_client.waiting import finish
from hw_spec.hashing import digest
from hw_spec.limits import MIB


def changed(done):
    return {change.path: change.kind for change in done.changes}


def test_they_are_calls_and_only_the_closing_result_signs_the_tree(folder_run, text):
    run = folder_run
    before = run.write("old", "1").tree_hash_after
    with run.session() as s:
        call = run.write("a/b", "two")
        assert (isinstance(call, CallResult), changed(call)) == (True, {"a/": "added", "a/b": "added"})
        assert text(s.python("open('a/b').read()")) == "'two'"
        assert changed(s.python("open('old', 'w').write('longer')")) == {"old": "modified"}
        assert changed(run.move("a/b", "c")) == {"a/b": "deleted", "c": "added"}
        run.remove("a/")
        listed = run.list()
        assert (run.read("c"), run.list("o"), run.tree_hash) == (b"two", listed[1:], before)
    assert (s.opening.tree_hash_before, s.result.tree_hash_before) == (before, before)
    assert changed(s.result) == {"c": "added", "old": "modified"}
    assert (run.list(), run.tree_hash) == (listed, s.result.tree_hash_after)


def test_other_operations_on_the_folder_are_refused_by_name(folder_run, stack):
    stranger = stack.connect().run("acme", folder_run.run_id, persistent=True)
    with folder_run.session(op_id="mine") as s:
        waiting = stranger.prepare("exec_argv", {"argv": ["true"]})
        for result in (folder_run.exec(["true"]), stranger.send(waiting), stranger.dispatch("run_close", {})):
            assert (result.status, result.reason, "mine" in result.message) == ("denied", "folder_in_session", True)
        with pytest.raises(OperationFailed, match="folder_in_session"):
            folder_run.session()
        assert s.exec(["true"]).status == "ok"
    assert stranger.send(waiting).status == folder_run.exec(["true"]).status == "ok"


@pytest.mark.parametrize("size", [0, MIB, MIB + 1, 7 * MIB])
def test_a_file_of_any_size_goes_in_and_comes_back_with_its_execute_bit(folder_run, tmp_path, size):
    (source := tmp_path / "in").write_bytes(content := os.urandom(size))
    source.chmod(0o755)
    with folder_run.session(limits={"stdioMaxBytes": 100}) as s:
        folder_run.upload("big", source)
        folder_run.download("big", tmp_path / "out", sha256=digest(content))
        assert s.exec(["find", "big", "-executable"]).stdout == "big\n"
        with pytest.raises(EvidenceRejected, match="file_replaced"):
            folder_run.read("big", sha256=digest(b"other"))
    assert (tmp_path / "out").read_bytes() == content == folder_run.read("big")


class Interrupted(BaseException):
    """Unlike an Exception, it leaves the client no time to end the transfer."""


@pytest.mark.parametrize("error", [RuntimeError, Interrupted])
@pytest.mark.parametrize("method", ["upload", "restore"])
@pytest.mark.parametrize("ending", ["close", "list"])
def test_a_transfer_that_breaks_off_leaves_nothing(folder_run, error, method, ending):
    def fail(sent, _):
        if sent > 2 * MIB:
            raise error

    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo("f")).size = 4 * MIB
        tar.addfile(member, io.BytesIO(bytes(member.size)))
    folder_run.write("f", "old")
    with folder_run.session() as s:
        with pytest.raises(error):
            getattr(s, method)(*["f"] * (method == "upload"), io.BytesIO(archive.getvalue()), on_progress=fail)
        getattr(s, ending)()
    assert (s.result.status, s.result.changes) == ("ok", [])


def test_content_that_ends_early_is_not_written(session):
    """That is also what the handler sees when its session is killed."""
    session.write("f", "old")
    call = finish(session._call("write", {"path": "f", "sizeBytes": 4, "stdinBase64": "bmV3"}))
    assert (call.reason, "nothing was written" in call.message, session.read("f")) == ("artifact_failed", True, b"old")


def test_a_file_method_takes_a_timeout_and_no_other_field(folder_run):
    with folder_run.session():
        assert folder_run.write("f", "", limits={"timeoutMs": 54_321}).timeout_ms == 54_321
        with pytest.raises(InputError, match="op_id: cannot be set while a session"):
            folder_run.remove("f", op_id="mine")


def test_folders_and_snapshots(folder_run, tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    (tmp_path / "in/sub/big").write_bytes(content := os.urandom(5 * MIB))
    (tmp_path / "in/link").symlink_to("sub/big")
    with folder_run.session():
        folder_run.upload_folder("project", tmp_path / "in")
        folder_run.export(tmp_path / "all.tar")
        folder_run.write("later", "")
        folder_run.restore(tmp_path / "all.tar")
        folder_run.download_folder(".", tmp_path / "out")
    assert (os.listdir(tmp_path / "out"), (tmp_path / "out/project/link").read_bytes()) == (["project"], content)


@pytest.mark.parametrize("padding", [0, 4 * MIB])
def test_a_hostile_archive_is_refused_and_changes_nothing(session, padding):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo("../out")).size = padding
        tar.addfile(member, io.BytesIO(bytes(padding)))
    session.write("f", "")
    with pytest.raises(OperationFailed, match="archive_refused"):
        session.restore(io.BytesIO(archive.getvalue()))
    assert session.exec(["ls", "-A"]).stdout == "f\n"


def test_no_link_leads_a_file_call_out_of_the_folder(session):
    session.python("import os; os.symlink('/etc', 'etc'); os.symlink('/proc/1/fd/1', 'answers'); os.mkfifo('pipe')")
    for attempt in (
        lambda: session.read("etc/passwd"),
        lambda: session.write("etc/x", ""),
        lambda: session.read("answers"),
    ):
        with pytest.raises(OperationFailed, match="leads out"):
            attempt()
    for path in ("pipe", "none"):
        with pytest.raises(OperationFailed, match="artifact_not_found"):
            session.read(path)
    assert session.list() == []


def test_the_list_of_changes_is_bounded_and_can_be_turned_off(run):
    with run.session() as s:
        call = s.python("for n in range(250): open(str(n), 'w').close()")
        assert (len(call.changes), call.changes_omitted, s.python("1").changes) == (200, 50, [])
    with run.session(list_changes=False) as s:
        assert s.write("f", "").changes is None
