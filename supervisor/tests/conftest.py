import json
import os
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hw_probes import trial_adr
from hw_spec import adr
from hw_spec.hashing import digest


class Held:
    """An operation that leaves a file and then sleeps, until `release` lets it end well."""

    def __init__(self, pool, run, find, eventually, **fields):
        self.mark = f"60.{secrets.randbelow(10**9)}"
        recipe = f"all: ; @touch f; sleep {self.mark}; true"
        self.dispatch = run.prepare("exec_argv", {"argv": ["make", "--eval", recipe]}, **fields)
        self.future = pool.submit(run.client.dispatch, self.dispatch)
        self._find, self._eventually = find, eventually

    def is_running(self):
        return bool(self._find(self.mark))

    def started(self):
        self._eventually(self.is_running)
        return self

    def release(self):
        os.kill(self._eventually(lambda: self._find(self.mark))[0], signal.SIGTERM)
        return self.future.result()


@pytest.fixture
def hold(own_stack, eventually, processes_with):
    """Sends such an operation, and does not wait for it. Whatever is left is cancelled."""
    sent = []
    with ThreadPoolExecutor(32) as pool:

        def send(run, **fields):
            sent.append((run.client, held := Held(pool, run, processes_with, eventually, **fields)))
            return held

        yield send
        for client, held in reversed(sent):
            if not held.future.done():
                client.cancel(*held.dispatch.key)


@pytest.fixture
def status(command):
    return lambda stack: json.loads(command("hw-supervisor", "status", "--json", "--config", stack.config).stdout)


@pytest.fixture(scope="session")
def metrics():
    def scrape(stack):
        """By name and label values, as in ("hw_leases", "uid")."""
        with build_opener(ProxyHandler({})).open(f"{stack.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
        return {(s.name, *dict(sorted(s.labels.items())).values()) if s.labels else s.name: s.value for s in samples}

    return scrape


@pytest.fixture
def shipping_the_test_adr(monkeypatch):
    """A supervisor in this process, or forked from it, takes the test ADR and amendment for the shipped ones."""
    monkeypatch.setattr(adr, "shipped_adr_hash", lambda: digest(trial_adr.TEXT.encode()))
    monkeypatch.setattr(adr, "shipped_amendment_hash", lambda: trial_adr.AMENDMENT_HASH)
