"""The signed hashes and changes are true, and an operation runs only on the tree that its client last saw."""

import os
import re
import subprocess
import sys

import pytest

from hw_client import OperationFailed
from hw_spec.tree import EMPTY_TREE

ODD = r"mkdir a a.b 'a b'; touch a/x a0 a- é; ln -s a l; mkfifo p; chmod 1750 a; printf x >$(printf '\377')"
MAPPED = """
import mmap, os
before = os.stat("f")
with open("f", "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
    view[0] = view[0] + 1
os.utime("f", ns=(before.st_atime_ns, before.st_mtime_ns))
"""
DISGUISES = {
    "an old time": "cp -p f /tmp/f; printf 2 >f; touch -r /tmp/f f",
    "another inode": "printf 2 >g; touch -r f g; mv g f",
    "a hard link": "ln f g; cp -p f /tmp/f; printf 2 >g; rm g; touch -r /tmp/f f",
    "a mode": "chmod +x f",
    "a link of the same content": "rm f; ln -s 1 f",
}


def test_the_hash_is_the_documented_one(run, page, tmp_path):
    result = run.must(ODD)
    assert (result.tree_hash_before, result.tree_hash_after) == (EMPTY_TREE, run.hash_on_disk())
    run.export(tmp_path / "snapshot.tar")
    (source,) = (text for text in re.findall("```python\n(.*?)```", page, re.DOTALL) if "hashlib" in text)
    assert subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path, text=True).strip() == run.tree_hash
    assert EMPTY_TREE in page


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguised_change_is_reported(run, changes, disguise):
    run.write("f", "1")
    result = run.must(DISGUISES[disguise])
    assert (changes(result), result.tree_hash_after) == ({"f": "modified"}, run.hash_on_disk())


@pytest.mark.parametrize("parent", ["/var/tmp", "/dev/shm"])
def test_a_write_through_a_mapping_is_reported_on_any_file_system(own_stack, folder_run, changes, parent, request):
    root = f"{parent}/hw-test-{os.urandom(6).hex()}"
    request.addfinalizer(lambda: subprocess.run(["rm", "-rf", root], check=True))
    if os.statvfs(parent).f_flag & os.ST_NOEXEC:
        pytest.skip(f"{parent} is mounted noexec, so it cannot hold a sandbox root")
    with folder_run(own_stack(root=root)) as run:
        run.write("f", "1")
        for _ in range(3):
            assert changes(run.python(MAPPED)) == {"f": "modified"}
        assert (run.read("f"), run.tree_hash) == (b"4", run.hash_on_disk())


def test_times_alone_change_nothing(run):
    run.write("f", "1")
    result = run.must("printf 1 >f; touch -d @1 f .")
    assert (result.changes, result.changes_omitted, result.tree_hash_after) == ([], 0, result.tree_hash_before)


@pytest.mark.parametrize("mode", [644, 200])
def test_an_unchanged_file_is_not_read_again(run, changes, mode):
    run.must(f"echo 1 >f; chmod {mode} f")
    run.exec(["true"])
    watcher = subprocess.Popen([sys.executable, "-c", WATCH, run.top], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with watcher:
        assert watcher.stdout.readline() == b"watching\n"
        run.write("new", "2")
        run.exec(["true"])
        opened = watcher.communicate()[0].split()
    assert (b"new" in opened, b"f" in opened) == (True, False)
    assert changes(run.must("echo 2 >f")) == {"f": "modified"}


#: Prints the names in a folder that were opened while its stdin was.
WATCH = """
import ctypes, os, struct, sys
libc = ctypes.CDLL(None)
fd = libc.inotify_init()
assert libc.inotify_add_watch(fd, os.fsencode(sys.argv[1]), 0x20) > 0  # IN_OPEN
print("watching", flush=True)
sys.stdin.read()
events = os.read(fd, 1 << 20)
while events:
    end = 16 + struct.unpack_from("I", events, 12)[0]
    print(events[16:end].rstrip(b"\\0").decode())
    events = events[end:]
"""


def test_many_changes_are_counted(run):
    result = run.python("[open(f'{n:04}', 'w').close() for n in range(1200)]")
    assert ([change.path for change in result.changes], result.changes_omitted) == (
        [f"{n:04}" for n in range(1000)],
        200,
    )
    long_names = run.python("[open(f'{n:0250}', 'w').close() for n in range(600)]")
    assert len(long_names.changes) + long_names.changes_omitted == 600 > len(long_names.changes) > 200


def test_a_change_by_somebody_else_stops_every_operation_until_it_is_accepted(run, folder_run, tmp_path):
    run.write("f", "mine")
    folder_run(run.stack, run.run_id).write("f", "planted")
    result = run.shell("touch ran")
    assert (result.status, result.reason, result.host_uid) == ("denied", "tree_changed", None)
    calls = (run.list, lambda: run.read("f"), lambda: run.remove("f"), lambda: run.export(tmp_path / "tar"))
    for call in calls:
        with pytest.raises(OperationFailed, match="tree_changed"):
            call()
    assert (os.listdir(run.top), os.listdir(tmp_path)) == (["f"], [])
    assert run.accept_tree() == run.hash_on_disk()
    assert run.read("f") == b"planted"


def test_a_folder_that_was_planted_before_the_first_operation_is_noticed(run, folder_run):
    folder_run(run.stack, run.run_id).write("planted", "")
    assert run.exec(["true"]).reason == "tree_changed"


def test_a_change_on_the_hosts_disk_is_noticed(run):
    run.write("f", "1")
    (run.top / "f").write_text("2")
    assert run.exec(["true"]).reason == "tree_changed"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1] + b"?", lambda data: data[:100]])
def test_a_damaged_index_costs_only_time(run, changes, damage):
    run.write("f", "1")
    (index,) = run.stack.root.glob(f"stores/acme/{run.run_id}/files/tree")
    index.write_bytes(damage(index.read_bytes()))
    assert changes(run.must("touch g")) == {"g": "added"}
    assert run.tree_hash == run.hash_on_disk()


def test_a_tree_without_a_hash_has_a_name_that_no_change_survives(run, folder_run):
    result = run.shell("mkdir shut; chmod 0 shut")
    assert (result.reason, result.changes) == ("folder_unreadable", None)
    assert run.tree_hash.startswith("unhashed:")
    assert folder_run(run.stack, run.run_id).shell("touch planted").tree_hash_after != run.tree_hash
    assert run.exec(["true"]).reason == "tree_changed"
