"""A short soak passes, and each of its checks can fail."""

import contextlib
import dataclasses
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client.client import Client
from hw_client.run import Run
from hw_client.stack import DevelopmentStack
from hw_probes import sleepers
from hw_probes.soak import books, census
from hw_probes.soak.load import RUNTIME
from hw_probes.soak.programs import PROGRAMS
from hw_probes.soak.trial import install_runtime
from hw_probes.soak.witness import Witness


def kinds(faults):
    return {fault.partition(":")[0] for fault in faults}


def test_a_short_soak_leaves_nothing_behind():
    argv = [sys.executable, "-m", "hw_probes.soak", "--operations=300", "--kills=3", "--setting=poolSize=1"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert (report["faults"], done.returncode) == ([], 0)
    assert report["operations"] >= 300
    assert report["memoryKiB"].keys() >= {"supervisor", "worker"}
    assert report["kills"] == {"supervisor": 2, "worker": 2}
    assert {program.ending for program in PROGRAMS.values() if not program.need} < report["endings"].keys()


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
    expected = {"processes", "folders", "files of closed runs", "mounts", "links", "places"}
    assert kinds(now.leftovers()) == expected | {"leases of uids", "leases of blocks"}
    assert kinds(now.growth(before)) >= {"descriptors", "memory"}


def test_the_books_show_a_second_start_and_a_missing_open_or_altered_row(own_stack, open_folder):
    with contextlib.closing(Witness(open_folder / "witness")) as witness:
        stack = own_stack(manifestOverlay=str(install_runtime(open_folder)), poolSize=0)
        keys = [stack.connect().health().receipt_key]
        client = Client.for_development(stack.url, stack.token, ledger=open_folder / "ledger")
        argv, sent = witness.watched("op", ["true"]), {"op": "ok"}
        assert Run(client, "soak").exec(argv, opId="op", runtime=RUNTIME).status == "ok"
        (row,) = client.ledger.rows()

        def faults(sent=sent, rows=(row,)):
            return list(books.discrepancies(sent, rows, witness.look().starts, keys))

        assert faults() == []
        assert faults(rows=[]) == ["ledger: op has 0 rows"]
        assert faults(rows=[row, row]) == ["ledger: op has 2 rows"]
        assert faults(sent={}) == ["ledger: op has 1 rows"]
        assert kinds(faults(sent={"op": "cancelled"})) == {"ledger"}
        for changes in ({"outcome": "pending", "receipt": None}, {"exit_code": 1}):
            assert kinds(faults(rows=[dataclasses.replace(row, **changes)])) == {"ledger"}
        assert list(books.discrepancies(sent, [row], {}, keys)) == ["starts: op started 0 times"]
        assert Run(client, "soak").exec(argv, runtime=RUNTIME).status == "ok"
        assert faults() == ["starts: op started 2 times"]


def test_256_operations_run_at_once_on_a_default_stack(own_stack):
    measured = sleepers.measure(own_stack(), hold_seconds=0)
    assert (measured.at_once, measured.endings) == (256, ["cancelled"] * 256)
