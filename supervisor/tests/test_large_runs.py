"""The index and the views of a run of many files, and the budget of closed runs."""

import contextlib
import errno
import hashlib
import json
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hw_spec.dispatch import Dispatch
from hw_spec.limits import MIB
from hw_spec.manifest import StorePolicy
from hw_supervisor.locks import KeyedLocks
from hw_supervisor.policy.endings import Ending
from hw_supervisor.store import index_file, run_store
from hw_supervisor.store.budget import Budget, RunKey
from hw_supervisor.store.index import EMPTY_FOLDER, FEW_ENTRIES
from hw_supervisor.store.index_file import IndexFile
from hw_supervisor.store.outbox import Outbox
from hw_supervisor.store.run_store import Shared
from hw_supervisor.store.stores import Stores


def stores_in(folder, budget=None, **policy):
    budget = budget or Budget(folder, None, 100)
    no_folders = SimpleNamespace(on_disk=list, remove=lambda _: None)
    parts = budget, KeyedLocks(), no_folders, Outbox(folder, budget)
    return Stores(folder, Shared(lambda: StorePolicy(**policy), lambda *_: None, *parts))


def dispatch(run="r", org="o"):
    return Dispatch(schema_version=1, org_id=org, run_id=run, op_id="p", op="run_close", args={})


def write(store, files):
    store.commit(
        {p: EMPTY_FOLDER if p.endswith("/") else store.write_blob([c], len(c), False) for p, c in files.items()}
    )


def make_large(store):
    write(store, {f"many/{n}/": b"" for n in range(2 * FEW_ENTRIES)})


def tree(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


PATHS = st.tuples(st.lists(st.sampled_from(["a", "b", "a.b"]), min_size=1, max_size=3), st.sampled_from(["", "", "/"]))


@settings(max_examples=25)
@given(st.lists(st.tuples(PATHS, st.booleans()), max_size=10))
def test_a_view_and_a_reloaded_index_follow_any_changes(changes):
    with tempfile.TemporaryDirectory() as scratch, stores_in(Path(scratch)).open(dispatch()) as store:
        write(store, {"first": b"x"})
        store.take_back(store.lend(), None)
        for number, ((names, ending), look) in enumerate(changes):
            write(store, {"/".join(names) + ending: b"%d" % number})
            if look:
                store.take_back(store.lend(), None)
        (fresh := store.path / "fresh").mkdir()
        store.link_into(fresh, None)
        assert tree(store.lend().view.home) == tree(fresh)
        assert len(list(store.path.glob("files/views/*"))) == 1
        hashes = {f"sha256:{hashlib.sha256(content).hexdigest()}" for content in tree(fresh).values() if content}
        assert hashes == {file.sha256 for file in store.index.files.values() if file.blob}
        assert len(os.listdir(store.blobs.folder)) == store.index.file_count
        assert IndexFile(store.path).load().files == store.index.files


def test_a_write_to_a_large_run_appends_a_line_until_a_rewrite_is_due(tmp_path):
    with stores_in(tmp_path).open(dispatch()) as store:
        make_large(store)
        path, sizes = store.path / "index.json", []
        whole = path.read_bytes()
        write(store, {"many": b"it takes the folder's name, and the run is small again"})
        assert list(json.loads(path.read_bytes())["files"]) == ["many"]
        make_large(store)
        for number in range(100):
            write(store, {"f": b"%d" % number})
            sizes.append(path.stat().st_size)
            assert IndexFile(store.path).load().files == store.index.files
        assert len(whole) < sizes[0] < sizes[1] < sizes[0] + 200
        assert max(sizes) < 2 * len(whole)


def test_a_line_that_a_crash_cut_short_is_ignored_and_a_damaged_one_is_not(tmp_path):
    with stores_in(tmp_path).open(dispatch()) as store:
        make_large(store)
        write(store, {"kept": b"1"})
        write(store, {"torn": b"2"})
    path = store.path / "index.json"
    path.write_bytes((whole := path.read_bytes())[:-9])
    with stores_in(tmp_path).open(dispatch()) as store:
        write(store, {"later": b"3"})
    assert {name for name in IndexFile(store.path).load().files if "/" not in name} == {"kept", "later"}
    path.write_bytes(whole.replace(b'"kept"', b"\0" * 6))
    with pytest.raises(index_file.Damaged):
        IndexFile(store.path).load()


def test_an_index_that_the_disk_cannot_read_is_damage_and_a_lack_of_descriptors_is_not(tmp_path, monkeypatch):
    for code, expected in ((errno.EIO, index_file.Damaged), (errno.EMFILE, OSError)):
        monkeypatch.setattr(Path, "read_bytes", Mock(side_effect=OSError(code, os.strerror(code))))
        with pytest.raises(expected):
            IndexFile(tmp_path).load()


def test_a_change_that_is_refused_leaves_the_index_as_it_was(tmp_path):
    with stores_in(tmp_path, max_bytes=4096).open(dispatch()) as store:
        write(store, {"a/b": b"x"})
        before = dict(store.index.files), store.index.hash, store.index.overhead_bytes
        with pytest.raises(Ending, match="were not kept"):
            write(store, {"a": bytes(5000)})
        assert (store.index.files, store.index.hash, store.index.overhead_bytes) == before


def test_a_large_run_stays_loaded_beside_any_number_of_small_ones(tmp_path):
    stores = stores_in(tmp_path)
    with stores.open(dispatch("large")) as large:
        make_large(large)
    with stores.open(dispatch("small")) as small:
        pass
    for number in range(200):
        with stores.open(dispatch(str(number))):
            stores.unload_idle()
    with stores.open(dispatch("large")) as again, stores.open(dispatch("small")) as reloaded:
        assert (again is large, reloaded is small) == (True, False)


@pytest.mark.parametrize("is_large", [False, True], ids=["links", "views"])
def test_our_own_links_never_make_a_file_be_hashed_again(tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(run_store, "_SPARE_VIEW_SECONDS", 0)
    with stores_in(tmp_path).open(dispatch()) as store:
        write(store, {"d/big": bytes(2 * MIB)})
        monkeypatch.setattr(store.blobs, "is_intact", lambda *_: pytest.fail("it was hashed"))
        for turn in range(2):
            places = [tmp_path / f".slot-{turn}-{number}" for number in range(2)]
            shown = []
            for place in places:
                time.sleep(0.02)  # so that the ctime moves
                place.mkdir()
                shown.append(store.lend() if is_large else store.link_into(place, None))
                if is_large:
                    shown[-1].view.home.rename(place)
            for snapshot, place in zip(shown, places, strict=True):
                store.require_still_intact(snapshot, place)
                store.take_back(snapshot, place)
            store.drop_spare_views()
        assert os.stat(store.blobs.folder / store.index.files["d/big"].blob).st_nlink == 1 + is_large


def test_spare_views_are_kept_only_for_a_while(tmp_path, monkeypatch):
    stores = stores_in(tmp_path)
    with stores.open(dispatch()) as store:
        make_large(store)
        for view in [store.lend() for _ in range(3)]:
            store.take_back(view, None)
    counts = []
    for seconds in (600, 0):
        monkeypatch.setattr(run_store, "_SPARE_VIEW_SECONDS", seconds)
        stores.unload_idle()
        counts.append(len(list(store.path.glob("files/views/*"))))
    assert counts == [3, 1]


@pytest.mark.parametrize("call", ["fsync", "link", "lstat", "mkdir", "rename", "stat", "unlink"])
def test_an_org_whose_disk_work_hangs_holds_up_no_other(tmp_path, monkeypatch, call):
    stores, hanging, go_on, real = stores_in(tmp_path), threading.Event(), threading.Event(), getattr(os, call)

    def work(org):
        for content in (b"1", b"2"):
            with stores.open(dispatch(org=org)) as store:
                write(store, {"f": content})
                lent = store.lend()
                store.take_back(lent, lent.view.home.rename(store.path / "lent"))
        with contextlib.closing(claim := stores.claim_unopened(dispatch(org=org).key, "sha256:" + "0" * 64)):
            stores.outcomes.keep(claim, 2, lambda: [b"{}"])
        stores.unload_idle()

    def hang(*arguments, **options):
        if threading.current_thread().name.startswith("slow"):
            hanging.set()
            go_on.wait()
        return real(*arguments, **options)

    monkeypatch.setattr(os, call, hang)
    with ThreadPoolExecutor(1, "slow") as slow, ThreadPoolExecutor(1) as other:
        try:
            stuck = slow.submit(work, "slow")
            assert hanging.wait(60)
            other.submit(work, "other").result(60)
        finally:
            go_on.set()
        stuck.result()


def test_closed_runs_past_their_allowance_go_oldest_first_from_the_org_that_has_too_many(tmp_path):
    budget = Budget(tmp_path, MIB, 100)
    runs = [RunKey("modest", "first"), *(RunKey("greedy", str(number)) for number in range(66))]
    for run in runs:
        budget.add(run, MIB)
        budget.close(run)
    assert (budget.used_bytes, budget.surplus_closed_runs()) == (0, runs[1:4])

    stores = stores_in(tmp_path, budget)
    for run in runs:
        tmp_path.joinpath(*run).mkdir(parents=True)
    stores.expire()
    assert [run for run in runs if not tmp_path.joinpath(*run).exists()] == runs[1:4]
    assert budget.surplus_closed_runs() == []
