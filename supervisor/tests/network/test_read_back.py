"""A link is handed over only if the kernel shows the rules and the address that were meant.

The hub and the sandbox are new network namespaces with no link to the outside, and no packet is sent.
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_probes import netns
from hw_supervisor.network import firewall, links
from hw_supervisor.network.leases import Leases

pytestmark = pytest.mark.root

LEASE = Leases("169.254.200.4/30").acquire()
CHANGES = [
    ("tables", "flush ruleset"),
    ("tables", "add table inet humanwork { flags dormant; }"),
    ("tables", "add table ip humanwork"),
    ("tables", "add table netdev other"),
    ("chains", "chain inet humanwork CHAIN { policy accept; }"),
    ("chains", "flush chain inet humanwork CHAIN; delete chain inet humanwork CHAIN"),
    ("chains", "add chain inet humanwork other"),
    ("chains", "add chain inet humanwork other { type nat hook output priority 0; }"),
    ("rules", "flush chain inet humanwork CHAIN"),
    ("rules", "add rule inet humanwork CHAIN accept"),
    ("rules", "insert rule inet humanwork CHAIN ct state new counter accept"),
]


def new_namespace():
    netns.enter()
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def inside(namespace, *argv):
    subprocess.run(["nsenter", f"--net=/proc/{os.getpid()}/fd/{namespace}", *argv], check=True)


@pytest.fixture
def sandbox():
    with ThreadPoolExecutor(1) as thread:
        namespace = thread.submit(new_namespace).result()
    yield namespace
    os.close(namespace)


@pytest.fixture
def hub():
    made = links.Hub(3128)
    yield made
    made.disconnect(LEASE)
    os.close(made._namespace)


@pytest.fixture
def after(monkeypatch):
    """Runs a command in the sandbox right after this step of `connect`, as if the kernel had done something else."""

    def patch(module, name, sandbox, *argv):
        step = getattr(module, name)

        async def and_then(*arguments):
            await step(*arguments)
            monkeypatch.setattr(module, name, step)
            inside(sandbox, *argv)

        monkeypatch.setattr(module, name, and_then)

    return patch


def test_an_untouched_link_is_handed_over_with_both_addresses(hub, sandbox):
    connected = hub.connect(sandbox, LEASE)
    with connected.listener as listener:
        assert (listener.getsockname(), connected.sandbox_ip) == (("169.254.200.5", 3128), "169.254.200.6")


@pytest.mark.parametrize(("part", "change"), CHANGES)
def test_a_change_in_the_hub_is_seen(hub, sandbox, part, change):
    inside(hub._namespace, "nft", change.replace("CHAIN", "input"))
    with pytest.raises(OSError, match=f"nftables {part} in the hub"):
        hub.connect(sandbox, LEASE)


@pytest.mark.parametrize(("part", "change"), CHANGES)
def test_a_change_in_the_sandbox_is_seen(hub, sandbox, after, part, change):
    after(firewall, "protect_sandbox", sandbox, "nft", change.replace("CHAIN", "output"))
    with pytest.raises(OSError, match=f"nftables {part} in the sandbox"):
        hub.connect(sandbox, LEASE)


@pytest.mark.parametrize(
    ("hook", "rule", "part"),
    [
        ("forward priority 0", "tcp dport 3128 fib daddr . iif type local accept", None),
        ("forward priority 0", "tcp dport 3128 fib daddr type local accept", "rules"),
        ("forward priority 0", "tcp dport 3129 fib daddr . iif type local accept", "rules"),
        ("forward priority 0", "tcp dport != 3128 fib daddr . iif type local accept", "rules"),
        ("forward priority 0", "tcp sport 3128 fib daddr . iif type local accept", "rules"),
        ("forward priority 0", "tcp dport 3128 fib daddr . iif type local drop", "rules"),
        ("forward priority 1", "tcp dport 3128 fib daddr . iif type local accept", "chains"),
        ("postrouting priority 0", "tcp dport 3128 fib daddr . iif type local accept", "chains"),
    ],
)
def test_the_ruleset_as_nft_writes_it_passes_and_one_wrong_value_does_not(hub, sandbox, hook, rule, part):
    script = f"""flush ruleset
        table inet humanwork {{
            chain input {{ type filter hook input priority 0; policy drop; meta nfproto ipv4 {rule}; }}
            chain forward {{ type filter hook {hook}; policy drop; }}
        }}"""
    inside(hub._namespace, "nft", script)
    if part:
        with pytest.raises(OSError, match=f"nftables {part} in the hub"):
            hub.connect(sandbox, LEASE)
    else:
        hub.connect(sandbox, LEASE).listener.close()


@pytest.mark.parametrize(
    "change",
    [
        "ip address flush eth0",
        "ip address add 192.0.2.77/32 dev eth0",
        "ip address flush eth0; ip address add 169.254.200.5/30 dev eth0",
        "ip address flush eth0; ip address add 169.254.200.6/24 dev eth0",
        "ip address flush eth0; ip address add 169.254.200.7 peer 169.254.200.6/30 dev eth0",
    ],
)
def test_another_address_on_the_sandboxs_link_is_seen(hub, sandbox, after, change):
    after(links, "_bring_up", sandbox, "sh", "-ec", change)
    with pytest.raises(OSError, match=r"169\.254\.200\.6/30 as its only address"):
        hub.connect(sandbox, LEASE)
