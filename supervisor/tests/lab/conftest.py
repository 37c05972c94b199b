"""A rig for breaking things: a real worker, and supervisors on filesystems and in a cgroup of their own."""

import contextlib
import gc
import logging
import os
import re
import secrets
import signal
import subprocess
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from hw_client.run import Run
from hw_client.stack import DevelopmentStack
from hw_probes import trial_adr
from hw_spec.config import Config
from hw_spec.dispatch import HANDLER_ARGS, Dispatch
from hw_spec.result import Result
from hw_supervisor import manifests
from hw_supervisor.daemon import server
from hw_supervisor.host import binaries
from hw_supervisor.sandbox import seccomp

FORMAT = {"xfs": "mkfs.xfs -q", "ext4": "mkfs.ext4 -q -O quota,project"}


def sh(script):
    return subprocess.run(script, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout


class Rig(DevelopmentStack):
    """Supervisors are forked from the test process: under emulation, each import would take ten seconds."""

    pid = None
    sh = staticmethod(sh)

    def start(self, name, listen_fd=None):
        if name == "worker":
            super().start(name, listen_fd)

    def prepare(self, kind="xfs", options="prjquota", amended=False):
        self.place = Path(tempfile.mkdtemp(dir="/srv"))
        self.place.chmod(0o755)
        self.root, self.cgroup = self.place / "root", Path("/sys/fs/cgroup/rigs", self.place.name, "delegated")
        self.manifest = self.place / "manifest.toml"
        manifest = manifests.shipped("development")
        self.manifest.write_bytes(manifest if amended else trial_adr.not_needing_the_amendment(manifest))
        self.root.mkdir()
        self.cgroup.mkdir(parents=True)
        for parent in reversed(self.cgroup.parents[:3]):
            (parent / "cgroup.subtree_control").write_text("+pids +memory +cpu +io")
        sh(f"cd {self.place} && truncate -s 320M disk && {FORMAT[kind]} disk && mount -o loop,{options} disk root")
        self.first_uid = 1_910_000_000 + 1000 * secrets.randbelow(100_000)
        return self

    def configured(self, **changes):
        settings = {"mode": "qualification", "root": str(self.root), "cgroup_root": str(self.cgroup)}
        settings |= {"manifest": str(self.manifest), "first_uid": self.first_uid, "uid_count": 100}
        # What a pool holds would look like leftovers, and the guest has less memory than the tests are promised.
        settings |= {"pool_size": 0, "memory_capacity_bytes": 1 << 40} | changes
        config = Config.load(self.config)
        return config.model_copy(update={"supervisor": config.supervisor.model_copy(update=settings)})

    def serve(self, before=None, **changes):
        config = self.configured(**changes)
        gc.freeze()  # or the child's collector would touch, and so copy, all of this process's memory
        self.pid = os.fork()
        if self.pid == 0:
            try:
                logging.basicConfig(level=logging.WARNING, force=True)
                if before:
                    before()
                server.serve(config)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        self.client = self.connect()
        return self.client

    def has_stopped(self):
        return bool(self.pid and os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def stop(self, number=signal.SIGTERM):
        """Returns how the supervisor ended."""
        pid, self.pid = self.pid, None
        os.kill(pid, number)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def run(self, run_id=None):
        return Run(self.client, "lab", run_id)

    def limited_projects(self):
        """From xfs_quota, which reads ext4 too, so that the check does not rest on our own code."""
        rows = [line.split() for line in sh(f"xfs_quota -f -x -c 'report -p -n -N' {self.root}").splitlines()]
        return [int(row[0][1:]) for row in rows if row and row[3] != "0"]

    def sandbox_processes(self):
        found = []
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if 0 <= os.stat(f"/proc/{name}").st_uid - self.first_uid < 100:
                    found.append(int(name))
        return found

    def slot_projects(self):
        return [project for project in self.limited_projects() if project < 1_900_016_384]

    def waiting(self):
        """How many sandboxes the supervisor says are in its pool."""
        with build_opener(ProxyHandler({})).open(f"{self.url}/metrics") as response:
            return float(re.search(rb"\nhw_pool_waiting (.*)", response.read())[1])

    def leftovers(self):
        return [
            *self.root.glob("runs/*"),
            *self.root.glob("pool/*"),
            *self.cgroup.glob("*-[0-9]*"),
            *self.slot_projects(),
        ]


@pytest.fixture(scope="session")
def _worker():
    for model in (Dispatch, Result, *HANDLER_ARGS.values()):
        model.model_rebuild()
    with pytest.MonkeyPatch.context() as patch, Rig() as started:
        # Worked out once, and not at each of the hundreds of starts.
        build_id, compiled = binaries.build_id(), seccomp.compile_filter()
        patch.setattr(binaries, "build_id", lambda: build_id)
        patch.setattr(seccomp, "compile_filter", lambda: compiled)
        yield started


@pytest.fixture
def rig(_worker):
    yield _worker
    if _worker.pid:
        _worker.stop(signal.SIGKILL)
    sh(f"umount -l {_worker.root} && rm -r {_worker.place}")


@pytest.fixture
def sleeper(rig, eventually, processes_with):
    """Starts an operation that leaves a file and waits. Gives its slot, and a function that ends it well."""
    with ThreadPoolExecutor() as pool:

        def start():
            run, mark = rig.run(), f"120.{secrets.randbelow(10**9)}"
            recipe = f"all: ; @touch f; sleep {mark}; true"
            running = pool.submit(run.exec, ["make", "--eval", recipe], opId="op", limits={"timeoutMs": 120_000})
            (pid,) = eventually(lambda: processes_with(mark))

            def finish():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
                return running.result()

            return rig.root / "runs/lab" / run.run_id / "op", finish

        yield start
