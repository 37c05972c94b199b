"""What a manifest may say of credentials, and the files that it names for them."""

import os
import re
from pathlib import Path

import pytest

from hw_probes.credentials import keys
from hw_spec.config import SupervisorConfig
from hw_spec.errors import InputError
from hw_spec.manifest import Manifest
from hw_supervisor import manifests
from hw_supervisor.manifests import secrets
from hw_supervisor.network.order import DIALER, PROXY, ProxyOrder
from hw_supervisor.runtimes.catalog import CheckedManifest

SECRET = "decoy-0123456789"
SHIPPED = manifests.shipped("development").decode().replace("hosts = []", 'hosts = ["*.api.test"]')
TABLE = '\n[credentials.{name}]\nhosts = ["a.api.test"]\norgs = ["o"]\nsecretFile = "{path}"\n'


@pytest.fixture
def secret(open_folder):
    (open_folder / "files").mkdir(0o755)
    (path := open_folder / "files/value").touch(0o600)
    path.write_text(SECRET)
    return path


@pytest.fixture
def configure(open_folder, secret):
    def write(more=""):
        (path := open_folder / "manifest.toml").write_text(SHIPPED + TABLE.format(name="api", path=secret) + more)
        return SupervisorConfig(mode="development", root=str(open_folder / "root"), manifest=str(path))

    return write


@pytest.fixture
def order(configure):
    def load(more=""):
        loaded = manifests.load(config := configure(more))
        granted = {"api": loaded.manifest.credentials["api"]}
        return ProxyOrder(loaded.manifest.egress, granted, secrets.read(loaded, config.root), 1000)

    return load


@pytest.mark.parametrize("text", ["{}", "{}\n", "\ufeff{}\r\n", "\n\n  {} \r\n\r\n"])
def test_a_secret_is_the_same_however_an_editor_saved_it(secret, order, text):
    secret.write_bytes(text.format(SECRET).encode())
    assert order().secrets() == {DIALER: None, PROXY: {"api": SECRET}}


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda path: path.chmod(0o604), "with mode 600"),
        (lambda path: path.chmod(0o640), "with mode 600"),
        (lambda path: path.parent.chmod(0o777), "replaced by others"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: (path.unlink(), os.mkfifo(path, 0o600)), "not a regular file"),
        (lambda path: path.write_text(" \n"), "is empty"),
        (lambda path: path.write_text("decoy"), "fewer than 8"),
        (lambda path: path.write_text(f"# a comment\n{SECRET}"), "more than one line"),
        (lambda path: path.write_text(f"{SECRET}\rX-Other: 1"), "control character"),
        (lambda path: path.write_text(SECRET, "utf-16"), "not as UTF-16"),
        (lambda path: path.write_text(SECRET * 600), "larger than"),
        pytest.param(lambda path: os.chown(path, 4242, -1), "belongs to the user 4242", marks=pytest.mark.root),
    ],
)
def test_a_bad_secret_file_is_refused_by_name_and_never_quoted(secret, order, spoil, said):
    spoil(secret)
    with pytest.raises(InputError, match=rf"credentials\.api\.secretFile: .*{said}") as refused:
        order()
    assert "decoy" not in str(refused.value)


def test_no_runtime_may_bind_a_secret(secret, configure):
    binding = f'[runtimes.own]\nbinds = ["{secret.parent}"]\npath = ["/usr/bin"]\nprograms = ["true"]\n'
    with pytest.raises(InputError, match=r"runtimes\.own\.binds"):
        CheckedManifest.read(configure(binding))


def test_only_the_certificates_of_a_ca_file_are_passed_on(open_folder, secret, order):
    certificate = keys.self_signed(path := open_folder / "both.pem")
    assert order(f'caFile = "{path}"').plans(None)[PROXY]["credentials"]["api"]["authority"] == certificate.decode()
    with pytest.raises(InputError, match=r"caFile: .* no certificate"):
        order(f'caFile = "{secret}"')


def test_each_process_gets_only_its_own_secrets(open_folder, order):
    (other := open_folder / "other").touch(0o600)
    other.write_text("decoy-other")
    upstream = f'[egress.upstream]\nurl = "http://proxy.test:3128"\nuser = "u"\npasswordFile = "{other}"\n'
    made = order(TABLE.format(name="unasked", path=other) + upstream)
    assert made.secrets() == {DIALER: "decoy-other", PROXY: {"api": SECRET}}
    assert "decoy" not in f"{made!r} {made.plans(None)}"
    assert "leaf-key" not in str(made.plans("leaf-key")[DIALER])


def test_a_running_operation_takes_a_new_secret_only_from_the_very_same_table(secret, order):
    running = order()
    secret.write_text("decoy-second")
    running = running.rotated(order().files)
    secret.write_text("decoy-for-reading")
    assert running.rotated(order('methods = ["GET"]').files).secrets()[PROXY] == {"api": "decoy-second"}


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ('secret = "decoy"', "file of its own"),
        ('header = "Host"', "only the server reads"),
        ('header = "X: y"', "only the server reads"),
        ('format = "Bearer"', "one line of ASCII"),
        ('format = "${secret}\\r\\nX: y"', "one line of ASCII"),
        ('methods = ["get"]', "in capitals"),
        ("methods = []", "methods"),
        ('paths = ["/a/../b"]', "dot segment"),
        ('[[egress.rules]]\nhosts = ["a.apo.test"]', "rules.0.hosts: 'a.apo.test' is not in this policy's hosts"),
        ('[egress.upstream]\nurl = "http://u:decoy@proxy.test:1"', "password in passwordFile"),
        ('[egress.upstream]\nurl = "http://proxy.test:1"\nuser = "u"', "needs both keys"),
    ],
)
def test_a_bad_table_is_refused_with_its_fix(order, more, said):
    with pytest.raises(InputError, match=said) as refused:
        order(more)
    assert "decoy" not in str(refused.value)


@pytest.mark.parametrize("more", [TABLE.format(name="api", path="/s"), '\n[[egress.rules]]\nhosts = ["a.api.test"]'])
def test_opening_tls_needs_the_amendment(more):
    plain = manifests.shipped("production").decode().replace("hosts = []", 'hosts = ["*.api.test"]')
    assert [Manifest.from_toml(text.encode()).needs_amendment for text in (plain, plain + more)] == [False, True]


def test_the_manuals_tables_make_one_manifest():
    pages = "".join((Path(__file__).parents[2] / f"docs/{name}.md").read_text() for name in ("credentials", "network"))
    listed = SHIPPED.replace('"*.api.test"', '"api.github.com", "mirror.example.com", "mirror.internal"')
    manifest = Manifest.from_toml("\n".join([listed, *re.findall("```toml\n(.*?)```", pages, re.DOTALL)]).encode())
    assert (list(manifest.credentials), len(manifest.egress.rules)) == (["github"], 1)
    assert manifest.egress.upstream.user == "sandbox"
