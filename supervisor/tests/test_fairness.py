"""Who may overtake an operation that does not fit in the free memory. The clock moves only when a test moves it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from hw_spec.config import SupervisorConfig
from hw_spec.limits import GIB
from hw_supervisor.operation.control import Control
from hw_supervisor.policy.endings import Ending, cancelled
from hw_supervisor.scheduling import capacity


@pytest.fixture
def host(monkeypatch, eventually):
    """It has 8 GiB, of which the org `holder` has three times 2, and a wait of 60 s."""
    host = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(capacity, "time", SimpleNamespace(monotonic=lambda: host.now))
    config = SupervisorConfig(memory_capacity_bytes=8 * GIB, queue_wait_ms=60_000, org_share_percent=100)
    host.capacity = capacity.Capacity(config)

    def ask(org, gib):
        """Returns once it runs or waits."""
        control, before = Control(60), host.capacity.running + host.capacity.queued
        control.callers.append(SimpleNamespace(is_gone=lambda: False))
        future = pool.submit(host.capacity.enter, org, gib * GIB, 0, control)
        eventually(lambda: host.capacity.running + host.capacity.queued > before)

        def give_up():
            control.stop(cancelled("it was asked to"))
            with contextlib.suppress(Ending):
                future.result()

        return SimpleNamespace(give_up=give_up, result=future.result)

    with ThreadPoolExecutor(8) as pool:
        host.ask = ask
        for _ in range(3):
            ask("holder", 2)
        yield host
        host.capacity.close()


def test_a_large_operation_keeps_small_ones_waiting_for_half_of_its_wait(host):
    host.ask("large", 4)
    small = host.ask("small", 1)
    assert host.capacity.queued == 2
    host.now += 31
    small.result(60)
    assert host.capacity.queued == 1


def test_an_org_that_has_waited_in_vain_keeps_no_smaller_org_waiting_for_a_minute(host):
    host.ask("large", 4).give_up()
    again = host.ask("large", 4)
    host.ask("small", 1).result(60)
    again.give_up()
    host.now += 61
    host.ask("large", 4)
    host.ask("small", 1)
    assert host.capacity.queued == 2


def test_a_flood_of_small_operations_cannot_starve_an_org_that_has_waited_in_vain(host):
    host.ask("large", 4).give_up()
    large = host.ask("large", 4)
    host.ask("holder", 2)
    assert host.capacity.queued == 2
    host.capacity.leave("holder", 2 * GIB)
    large.result(60)
