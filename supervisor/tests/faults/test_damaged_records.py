"""A damaged index, a damaged kept result or a stray file affects its own run at most, and that run still closes."""

import json
import os
import shutil
import signal

import pytest

from hw_client.stack import DevelopmentStack
from hw_spec.service import CANCEL_ROUTE, DOWNLOAD_ROUTE

LEAVE_A_FILE = "import os; open(os.urandom(8).hex(), 'w'); print('x' * 100 + 'MIDDLE' + 'x' * 100)"


def with_value(place, value):
    def edit(path):
        holder = index = json.loads(path.read_bytes())
        for step in place[:-1]:
            holder = holder[step]
        holder[place[-1]] = value
        path.write_text(json.dumps(index))

    return edit


def with_bytes(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


#: The values that each place in an index cannot have. A file's entry is [blob, size, sha256, executable].
WRONG_VALUES = {
    ("storeVersion",): [None, "1", 0, [1]],
    ("storeId",): [None, 7, "", {}],
    ("specialistId",): [7, False, []],
    ("closed",): [None, "no", 1],
    ("files",): [None, [], "f"],
    ("files", "f"): [None, 7, [], "four"],
    ("files", "f", 0): [None, 7, "", "../../../../../../decoy"],
    ("files", "f", 1): [None, "7", -1, 7.5],
    ("files", "f", 2): [None, 7, "md5:0"],
    ("files", "f", 3): [None, "no"],
}
INDEX_DAMAGE = {
    f"{'.'.join(map(str, place))}={json.dumps(value)}": with_value(place, value)
    for place, values in WRONG_VALUES.items()
    for value in values
} | {
    "null": with_bytes(lambda _: b"null"),
    "no fields": with_bytes(lambda _: b"{}"),
    "zeroed": with_bytes(lambda data: bytes(len(data))),
    "truncated": with_bytes(lambda data: data[: len(data) // 2]),
    "emptied": with_bytes(lambda _: b""),
    "not UTF-8": with_bytes(lambda data: data.replace(b'"f"', b'"\xff"')),
    "a name that climbs": with_bytes(lambda data: data.replace(b'"f"', b'"../f"')),
    "a lone surrogate": with_bytes(lambda data: data.replace(b'"f"', b'"\\ud800"')),
    "deeply nested": with_bytes(lambda _: b"[" * 100_000),
    "deleted": lambda path: path.unlink(),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.fixture(scope="module")
def runs_with_a_damaged_index(plain_run, down):
    """One run for each kind of damage, and a sound one, all under a supervisor that started after the damage."""
    with DevelopmentStack() as stack:
        runs = {how: plain_run(stack, 1 + number % 2) for number, how in enumerate([*INDEX_DAMAGE, "sound"])}
        for run in runs.values():
            run.write("f", b"content")
        (stack.folder / "decoy").write_text("a file of the host")
        with down(stack):
            for how, damage in INDEX_DAMAGE.items():
                damage(runs[how].folder / "index.json")
        yield runs


@pytest.mark.xdist_group("damaged-index")
@pytest.mark.parametrize("how", INDEX_DAMAGE)
def test_a_damaged_index_is_a_lost_run_that_closes(runs_with_a_damaged_index, how):
    run = runs_with_a_damaged_index[how]
    dispatches = [run.prepare("artifact_read", {"path": "f"}), run.prepare("artifact_list", {}, storeId=None)]
    dispatches += [run.program("pass"), run.program("pass", storeId=None)]
    assert [run.send(dispatch).reason for dispatch in dispatches] == ["run_store_lost"] * 4
    closed = run.do("run_close")
    assert closed.status == "ok", closed.message
    assert (closed.store_id, closed.input_hash, closed.payload) == (None, None, {"fileCount": None})
    assert [path for path in run.folder.glob("files/**/*") if not path.is_dir()] == []
    assert run.python("pass", storeId=None).reason == "run_store_lost"
    assert (run.stack.folder / "decoy").read_text() == "a file of the host"
    assert runs_with_a_damaged_index["sound"].read("f") == b"content"


@pytest.mark.parametrize("how", ["null", "deleted", "a folder"])
def test_an_index_that_is_damaged_under_a_running_supervisor_never_hides_a_file(module_stack, plain_run, how):
    run = plain_run(module_stack, 2)
    run.write("f", b"content")
    INDEX_DAMAGE[how](run.folder / "index.json")
    result = run.python("import os; print(os.listdir('../input'))")
    assert (result.reason, result.stdout) in ((None, "['f']\n"), ("run_store_lost", ""))
    closed = run.do("run_close")
    assert closed.status == "ok", closed.message


@pytest.mark.parametrize("how", ["zeroed", "cut in a change", "cut after a change"])
def test_a_large_runs_index_that_loses_its_end_never_gives_stale_files(own_stack, plain_run, down, how):
    run = plain_run(stack := own_stack(), 2)
    run.grow_large()
    run.write("f", b"stale")
    earlier = (index := run.folder / "index.json").stat().st_size
    run.write("f", b"fresh")
    with down(stack, signal.SIGKILL):
        data = index.read_bytes()
        shortened = data[: min(earlier, len(data) - 1)]
        index.write_bytes({"zeroed": data[:-60] + bytes(60), "cut in a change": data[:-60]}.get(how, shortened))
    result = run.python("print(open('../input/f').read())")
    assert (result.reason, result.stdout) in ((None, "fresh\n"), ("run_store_lost", ""), ("run_store_damaged", ""))
    assert run.do("run_close").status == "ok"


def test_a_closing_that_cannot_be_recorded_is_refused_and_hangs_nothing(own_stack, plain_run, down):
    run = plain_run(stack := own_stack(), 2)
    run.write("f", b"content")
    with down(stack):
        (run.folder / "index.json").write_text("null")
        (run.folder / "ops").rename(run.folder / "elsewhere")
        (run.folder / "ops").touch()
    assert run.post(closing := run.prepare("run_close", {}))[0] == 503
    (run.folder / "ops").unlink()
    assert run.send(closing).status == "ok"


def zeroed(start, end):
    return lambda data: data[:start] + bytes(len(data[start:end])) + (data[end:] if end else b"")


OUTCOME_DAMAGE = {
    "head zeroed": zeroed(0, 40),
    "start of the result zeroed": zeroed(80, 600),
    "middle zeroed": zeroed(2000, 2512),
    "end zeroed": zeroed(-512, None),
    "all but the line ends zeroed": lambda data: bytes(byte if byte == 10 else 0 for byte in data),
    "result zeroed": lambda data: zeroed(data.index(b"\n") + 1, -1)(data),
    "whole zeroed": zeroed(0, None),
    "cut": lambda data: data[:2000],
    "cut at a line end": lambda data: data[:2000] + b"\n",
    "emptied": lambda _: b"",
    "one letter changed": lambda data: data.replace(b"MIDDLE", b"MUDDLE"),
    "longer": lambda data: data + b"{}\n",
}


@pytest.mark.parametrize("how", OUTCOME_DAMAGE)
def test_a_damaged_kept_result_is_not_served_and_does_not_run_again(module_stack, plain_run, version, how):
    run = plain_run(module_stack, version)
    dispatch = run.program(LEAVE_A_FILE)
    assert run.send(dispatch).status == "ok"
    with_bytes(OUTCOME_DAMAGE[how])(run.folder / "ops" / dispatch["opId"])
    first, second = run.send(dispatch), run.send(dispatch)
    has_checksum = bool(os.listxattr(run.folder / "ops" / dispatch["opId"]))
    assert first.reason == "result_expired" or (first.reason == "interrupted" and not has_checksum)
    assert (second.reason, first.stdout, len(run.paths())) == (first.reason, "", 1)
    assert run.do("run_close").status == "ok"


def test_a_zeroed_result_that_has_no_checksum_is_not_served(module_stack, plain_run, version):
    """The released build wrote no checksum, and some file systems cannot keep one."""
    run = plain_run(module_stack, version)
    dispatch = run.program(LEAVE_A_FILE)
    assert run.send(dispatch).status == "ok"
    for name in os.listxattr(outcome := run.folder / "ops" / dispatch["opId"]):
        if name.startswith("user."):
            os.removexattr(outcome, name)
    assert run.send(dispatch).status == "ok"
    with_bytes(OUTCOME_DAMAGE["middle zeroed"])(outcome)
    assert (run.send(dispatch).reason, len(run.paths())) == ("result_expired", 1)


@pytest.mark.parametrize("how", ["middle zeroed", "result zeroed", "whole zeroed"])
def test_a_download_whose_kept_result_is_damaged_is_refused(module_stack, plain_run, how):
    run = plain_run(module_stack, 2)
    run.write("f", b"content")
    dispatch = run.prepare("artifact_download", {"path": "f"})
    assert run.send(dispatch).status == "ok"
    with_bytes(OUTCOME_DAMAGE[how])(run.folder / "ops" / dispatch["opId"])
    assert run.post(dispatch, DOWNLOAD_ROUTE)[0] == 409


def test_a_barred_dispatch_does_not_run_when_its_record_is_zeroed(module_stack, plain_run):
    run = plain_run(module_stack, 2)
    dispatch = run.program(LEAVE_A_FILE)
    answer = run.post({name: dispatch[name] for name in ("orgId", "runId", "opId")}, CANCEL_ROUTE)
    assert json.loads(answer[1])["barred"]
    with_bytes(zeroed(0, None))(run.folder / "ops" / dispatch["opId"])
    assert (run.send(dispatch).reason in ("cancelled", "interrupted"), run.paths()) == (True, [])


#: Paths below stores/, where RUN is a run that is in use. One that ends in a slash is a folder with a file in it.
STRAYS = {
    "beside the orgs": ["notes.txt", "lost+found/", "bad-\udcff-name/"],
    "beside the runs": ["acme/notes.txt", "acme/.hidden", "acme/no-index/", "acme/bad-\udcff-name/"],
    "in a run": ["RUN/notes.txt", "RUN/index.draft", "RUN/folder/", "RUN/files/notes.txt"],
    "among the results": ["RUN/ops/folder/", "RUN/ops/.swap"],
    "among the files": ["RUN/files/blobs/folder/", "RUN/files/blobs/.swap", "RUN/files/views/notes.txt"],
    "among the expired runs": [".expired/notes.txt"],
}


def leave_strays(run, names):
    for name in names:
        path = run.stack.root / "stores" / name.replace("RUN", f"acme/{run.run_id}")
        path = path / "inside" if name.endswith("/") else path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("stray " * 100)


@pytest.mark.parametrize("where", STRAYS)
def test_stray_files_stop_neither_the_start_nor_a_run(own_stack, plain_run, down, where):
    run = plain_run(stack := own_stack(), 2)
    run.write("f", b"content")
    with down(stack):
        leave_strays(run, STRAYS[where])
    assert run.python("open('g', 'w').write(open('../input/f').read())").reason is None
    assert (run.paths(), run.read("g")) == (["f", "g"], b"content")
    closed = run.do("run_close")
    assert closed.status == "ok", closed.message
    with down(stack):
        pass
    assert run.python("pass").reason == "run_store_lost"


def test_runs_expire_beside_strays_and_no_link_is_followed(own_stack, plain_run, down, open_folder, eventually):
    run = plain_run(stack := own_stack({"ttlSeconds = 86_400": "ttlSeconds = 2"}), 2)
    run.write("f", b"the run's content")
    stores, decoy = stack.root / "stores", open_folder / "decoy"
    shutil.copytree(run.folder, decoy / "run")
    before = sorted(decoy.rglob("*"))
    with down(stack):
        leave_strays(run, [name for names in STRAYS.values() for name in names])
        for name, target in {"acme/linked": decoy / "run", "acme/dangling": "absent", "acme/loop": "loop"}.items():
            (stores / name).symlink_to(target)
        (run.folder / "ops/dangling").symlink_to("absent")

    def is_kept():
        return any(os.path.basename(folder) == "blobs" for folder, _, _ in os.walk(stores))

    eventually(lambda: not is_kept(), 20)
    assert sorted(decoy.rglob("*")) == before
