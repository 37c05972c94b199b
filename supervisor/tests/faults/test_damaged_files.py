"""A stored file that has changed on the disk is named, and never given out as the run's."""

import base64
import mmap
import os
import secrets
import signal

import pytest

from hw_spec.service import DOWNLOAD_ROUTE

PATH = "data/victim.bin"
DAMAGED = {1: "run_store_lost", 2: "run_store_damaged"}
SHOW = f"print(open('/workspace/input/{PATH}').read(64))"


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(40)
        file.write(b"!")


def overwrite_and_restore_the_time(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    before = path.stat()
    (draft := path.with_name("draft")).write_bytes(b"!" * before.st_size)
    os.utime(draft, ns=(before.st_atime_ns, before.st_mtime_ns))
    draft.replace(path)


def in_its_place(make):
    return lambda path: (path.unlink(), make(path))


DAMAGE = {
    "one-byte": overwrite,
    "one-byte-with-its-mtime": overwrite_and_restore_the_time,
    "truncated": lambda path: os.truncate(path, 50),
    "emptied": lambda path: os.truncate(path, 0),
    "longer": lambda path: os.truncate(path, path.stat().st_size + 1),
    "replaced": replace,
    "deleted": lambda path: path.unlink(),
    "link": in_its_place(lambda path: path.symlink_to("absent")),
    "folder": in_its_place(os.mkdir),
    "fifo": in_its_place(os.mkfifo),
}


@pytest.fixture
def content():
    return secrets.token_hex(3000).encode()


@pytest.fixture
def used_run(module_stack, plain_run, content):
    """A run whose file has been read and shown to a program, so that whatever is cached says that it is sound."""

    def make(version, size="small"):
        run = plain_run(module_stack, version)
        if size == "large":
            run.grow_large()
        run.write("sound", b"sound")
        run.write(PATH, content)
        assert (run.read(PATH), run.python(SHOW).status) == (content, "ok")
        return run

    return make


def copies(run, content):
    """Every name under which the run's folder holds this content."""
    found = [path for path in run.folder.rglob("*") if path.is_file() and path.read_bytes() == content]
    assert found
    return found


def damage(run, content, how):
    for path in copies(run, content):
        DAMAGE[how](path)


def uses(run):
    """Every way to use the file."""
    brief = {"limits": {"timeoutMs": 5000}}
    return {
        "read": run.prepare("artifact_read", {"path": PATH}, **brief),
        "read of a sound range": run.prepare("artifact_read", {"path": PATH, "offset": 2, "length": 8}, **brief),
        "read past the end": run.prepare("artifact_read", {"path": PATH, "offset": 10**6}, **brief),
        "download": run.prepare("artifact_download", {"path": PATH}, **brief),
        "list": run.prepare("artifact_list", {}, **brief),
        "program that reads it": run.program(SHOW, **brief),
        "program that does not": run.program("print('ran')", **brief),
    }


def assert_named(run, dispatches):
    results = {use: run.send(dispatch) for use, dispatch in dispatches.items()}
    assert {use: result.reason for use, result in results.items()} == dict.fromkeys(results, DAMAGED[run.version])
    for result in results.values():
        assert (result.status, result.payload, result.stdout, PATH in result.message) == ("denied", None, "", True)


@pytest.mark.parametrize(("version", "size"), [(1, "small"), (2, "small"), (2, "large")])
@pytest.mark.parametrize("how", DAMAGE)
def test_every_use_names_the_damage_until_the_file_is_written_again(used_run, content, version, size, how):
    damage(run := used_run(version, size), content, how)
    assert_named(run, uses(run))
    assert run.read("sound") == b"sound"
    assert [file["path"] for file in run.do("artifact_list", prefix="s").payload["files"]] == ["sound"]
    run.write(PATH, content)
    assert (run.read(PATH), run.python(SHOW).stdout) == (content, f"{content[:64].decode()}\n")


@pytest.mark.parametrize("first", ["read of a sound range", "download", "list", "program that does not"])
@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("how", ["one-byte", "one-byte-with-its-mtime"])
def test_each_use_finds_the_damage_by_itself(used_run, content, first, size, how):
    damage(run := used_run(2, size), content, how)
    assert_named(run, {first: uses(run)[first]})


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_run_closes_and_leaves_no_file(used_run, content, size, how):
    damage(run := used_run(1 if size == "small" else 2, size), content, how)
    closed = run.do("run_close")
    assert (closed.status, closed.cleanup.complete) == ("ok", True), closed.message
    assert [path for path in run.folder.glob("files/**/*") if not path.is_dir()] == []
    assert run.python("pass").reason == "run_store_lost"


@pytest.mark.parametrize("how", ["one-byte-with-its-mtime", "deleted"])
def test_damage_while_the_supervisor_is_down_is_found(used_run, content, down, module_stack, how):
    runs = [used_run(1), used_run(2, "large")]
    with down(module_stack, signal.SIGKILL):
        for run in runs:
            damage(run, content, how)
    for run in runs:
        assert_named(run, uses(run))


@pytest.mark.parametrize("how", ["one-byte-with-its-mtime", "truncated", "deleted", "fifo"])
def test_damage_after_a_downloads_result_withholds_the_content(used_run, content, how):
    run = used_run(2)
    assert run.send(dispatch := uses(run)["download"]).status == "ok"
    if how == "fifo":  # a writer keeps a supervisor that opens it from waiting for ever
        (path,) = copies(run, content)
        DAMAGE[how](path)
        with path.open("r+b", buffering=0):
            assert run.post(dispatch, DOWNLOAD_ROUTE)[0] == 409
    else:
        damage(run, content, how)
        assert run.post(dispatch, DOWNLOAD_ROUTE)[0] == 409


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("how", ["one-byte", "one-byte-with-its-mtime"])
def test_a_program_whose_input_was_damaged_under_it_is_not_ok(used_run, content, paused_program, size, how):
    dispatch, answer, pid = paused_program(run := used_run(2, size), SHOW)
    damage(run, content, how)
    os.kill(pid, signal.SIGUSR1)
    result = run.verified(dispatch, answer.result())
    assert (result.reason, PATH in (result.message or "")) == ("input_damaged", True), result.stdout
    assert (result.status, result.exit_code) == ("error", 0)  # not a denial, since the program ran


@pytest.mark.parametrize("how", ["deleted", "replaced"])
def test_a_large_runs_program_sees_the_true_file_if_only_one_of_its_names_is_damaged(used_run, content, how):
    for name in range(2):
        run = used_run(2, "large")
        DAMAGE[how](sorted(copies(run, content))[-name])
        result = run.python(SHOW)
        assert (result.reason, result.stdout) in ((None, f"{content[:64].decode()}\n"), ("run_store_damaged", ""))


def test_the_answer_about_damage_is_the_dispatchs_one_outcome(used_run, content, version):
    damage(run := used_run(version), content, "one-byte")
    first = run.post(dispatch := run.program("open('ran', 'w')"))
    assert run.verified(dispatch, first).reason == DAMAGED[version]
    run.write(PATH, content)
    assert (run.post(dispatch), "ran" in run.paths()) == (first, False)


def test_a_file_whose_times_alone_changed_is_sound(used_run, content):
    for path in copies(run := used_run(2), content):
        os.utime(path, (1, 1))
    results = {use: run.send(dispatch) for use, dispatch in uses(run).items()}
    assert {result.status for result in results.values()} == {"ok"}
    assert base64.b64decode(results["read"].payload["contentBase64"]) == content


@pytest.mark.parametrize("use", ["read", "read of a sound range", "download"])
def test_a_large_runs_file_is_hashed_when_it_is_given_out_although_its_times_have_not_moved(used_run, content, use):
    """Only the first write to a mapped page moves the file's times, so the second is like a bit that flips."""
    run = used_run(2, "large")
    with copies(run, content)[0].open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[40] = content[40]
        assert run.read(PATH) == content
        mapped[40] = ord("!")
        assert_named(run, {use: uses(run)[use]})
