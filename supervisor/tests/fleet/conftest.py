"""The operators' tools, and three real workers behind the shipped HAProxy configuration.

The balancer and the tests share one network namespace, each worker has its own, and none has a link to the outside.
"""

import contextlib
import csv
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from hw_client.stack import DevelopmentStack
from hw_probes import netns
from hw_supervisor import linux

DEPLOY = Path(__file__).parents[2] / "deploy"
TOKEN = "one-token-for-the-whole-fleet"


@pytest.fixture(scope="session")
def deploy():
    return DEPLOY


@pytest.fixture(scope="session")
def tool():
    def find(name):
        path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/var/cache/humanwork-sandbox-tools")
        assert path, f"there is no {name}; ./dev test gets it"
        return path

    return find


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextlib.contextmanager
def network(namespace=None):
    """Moves this thread into that namespace, or into a new one, for a while."""
    with open("/proc/thread-self/ns/net") as home:
        linux.enter_network(namespace.fileno()) if namespace else netns.enter()
        try:
            yield
        finally:
            linux.enter_network(home.fileno())


class Worker(DevelopmentStack):
    """A host with the address that the shipped file gives the worker of this number."""

    def __init__(self, number, **options):
        super().__init__(settings={"poolSize": 1}, **options)
        self.name, self.address, self.token = f"worker-{number}", f"192.0.2.{10 + number}", TOKEN
        self.url = f"http://{self.address}:8787"
        with network():
            self.namespace = open("/proc/thread-self/ns/net")  # noqa: SIM115
        there = f"/proc/{os.getpid()}/fd/{self.namespace.fileno()}"
        ip(f"link add {self.name} up master hub type veth peer name eth0 netns {there}")
        with network(self.namespace):
            ip(f"address add {self.address}/24 dev eth0", "link set eth0 up")

    def start(self, daemon, listen_fd=None):
        with network(self.namespace):
            if daemon == "supervisor":
                return super().start(daemon)
            with socket.create_server((self.address, 8787), backlog=1024) as listener:
                return super().start(daemon, listener.fileno())

    def signal(self, number):
        for process in self.processes.values():
            process.send_signal(number)

    def wait(self):
        return [process.wait(60) for process in self.processes.values()]

    def boot(self):
        for daemon in ("supervisor", "worker"):
            self.processes[daemon].stdin.close()
            self.start(daemon)

    def has(self, run_id):
        return (self.root / "stores/acme" / run_id).exists()

    def __exit__(self, *_):
        super().__exit__()
        ip(f"link delete {self.name}")
        self.namespace.close()


class Balancer:
    url, token = "http://127.0.0.1:8780", TOKEN

    def __init__(self, program, folder, variables):
        self.program, self.folder, self.process = program, folder, None
        self.variables = {"HW_USER": "nobody", "HW_RUN": str(folder), **variables}

    def load(self, config=DEPLOY / "haproxy.cfg"):
        """A second call is a reload: the new process takes over, and the old one finishes its requests."""
        old = self.process
        argv = [self.program, "-db", "-f", config, *(["-sf", str(old.pid)] if old else [])]
        self.process = subprocess.Popen(argv, env=self.variables, stdout=subprocess.DEVNULL)
        if old:
            old.wait(60)

    def ask(self, command):
        with socket.socket(socket.AF_UNIX) as admin:
            admin.connect(str(self.folder / "admin.sock"))
            admin.sendall(f"{command}\n".encode())
            return admin.makefile().read()

    def checks(self):
        """For each worker that has been checked, UP or DOWN."""
        assert self.process.poll() is None
        try:
            rows = list(csv.DictReader(self.ask("show stat workers 4 -1").splitlines()))
        except OSError:
            return {}
        return {row["svname"]: row["status"].split()[0] for row in rows if "INI" not in row["check_status"]}

    def open(self, route, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", 8780, timeout=60)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST", route, data, headers | {"Authorization": f"Bearer {TOKEN}"}
        )
        return connection

    def send(self, route, body=None, **headers):
        """One request, with no run header and no retry."""
        with contextlib.closing(self.open(route, body, **headers)) as connection:
            response = connection.getresponse()
            data = response.read()
        parsed = json.loads(data) if "json" in response.headers["Content-Type"] else None
        return SimpleNamespace(status=response.status, headers=response.headers, data=data, json=parsed)


@pytest.fixture(scope="module")
def hub():
    """Gives the class of a worker that is plugged into it."""
    with network():
        ip("link add hub up type bridge", "address add 192.0.2.1/24 dev hub")
        yield Worker


@pytest.fixture(scope="module")
def _workers(hub):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(hub(number)) for number in (1, 2, 3)]


@pytest.fixture
def workers(_workers):
    for worker in _workers:
        if worker.has_stopped():
            worker.boot()
    for worker in _workers:
        worker.connect()
    return _workers


@pytest.fixture
def balance(hub, tool, eventually):
    """Starts HAProxy with these variables, and waits until it has checked the first worker."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.chmod(folder, 0o711)

        def start(**variables):
            stack.close()
            balancer = Balancer(tool("haproxy"), Path(folder), variables)
            balancer.load()
            stack.callback(lambda: (balancer.process.kill(), balancer.process.wait()))
            eventually(lambda: "worker-1" in balancer.checks())
            return balancer

        yield start
