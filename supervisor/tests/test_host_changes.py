"""`hw-host` takes its changes back. The lab tries the commands on a real host."""

import os
import signal
from pathlib import Path

import pytest

from hw_host import cli, programs, settings
from hw_host.changes import Step, perform
from hw_host.programs import HostError
from hw_host.qualification import NotQualified, Report, _configuration
from hw_spec.config import Config

pytestmark = pytest.mark.root


@pytest.fixture(autouse=True)
def no_signal_is_ignored():
    """As some are when the tests run in the background, or under nohup."""
    ignored = [number for number in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, signal.SIG_DFL)
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


def described(folder):
    def describe(path):
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        return content, path.lstat().st_mode, path.lstat().st_uid, path.lstat().st_gid

    return {path: describe(path) for path in folder.rglob("*")}


def change_everything(folder, changes):
    changes.write(folder / "new/deep/file", b"new", 0o600, 1, 1)
    changes.edit(folder / "link", b"edited")
    changes.edit(folder / "file", b"edited again")
    changes.link(folder / "link", "elsewhere")
    changes.remove(folder / "file")
    changes.will_create(folder / "made")
    (folder / "made/by/another").mkdir(parents=True)


def fail(_):
    raise HostError("it broke")


def write_below_a_file(changes):
    changes.write(Path("/dev/null/file"), b"")


def interrupt_with(number):
    return lambda _: signal.raise_signal(number)


@pytest.mark.parametrize(
    "ending", [fail, write_below_a_file, *map(interrupt_with, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))]
)
def test_every_change_is_taken_back_even_under_a_second_signal(tmp_path, ending):
    (tmp_path / "file").write_text("old")
    os.chown(tmp_path / "file", 2, 3)
    (tmp_path / "link").symlink_to("file")
    before = described(tmp_path)
    steps = [
        Step("change", lambda changes: change_everything(tmp_path, changes)),
        Step("be impatient", lambda changes: changes.on_undo(lambda: signal.raise_signal(signal.SIGINT))),
        Step("end", ending),
    ]
    with pytest.raises({fail: HostError, write_below_a_file: NotADirectoryError}.get(ending, KeyboardInterrupt)):
        perform(steps)
    assert described(tmp_path) == before


def test_what_cannot_be_taken_back_is_named_and_stops_nothing_else(tmp_path, capsys):
    def change(changes):
        changes.write(tmp_path / "file", b"")
        changes.on_undo(lambda: programs.run("sh", "-c", "echo it is busy >&2; exit 3"))

    with pytest.raises(HostError, match=r"it broke\nAlso, not everything could be put back: .* status 3. it is busy"):
        perform([Step("change", change), Step("end", fail)])
    assert (described(tmp_path), "has been put back" in capsys.readouterr().err) == ({}, False)


def test_an_interrupt_ends_the_program_of_the_step_and_its_children(processes_with, eventually):
    mark = f"50.{os.getpid()}"
    script = f"sleep {mark} >/dev/null 2>&1 & sleep 0.2; kill -TERM {os.getpid()}; wait"
    with pytest.raises(KeyboardInterrupt):
        perform([Step("run", lambda _: programs.run("sh", "-c", script))])
    eventually(lambda: not processes_with(mark), 10)


@pytest.mark.parametrize("saved", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_qualifying_and_pinning_change_only_their_own_keys(tmp_path, monkeypatch, saved):
    text = 'configVersion = 1\n\n[supervisor] # ours\nmode = "production"\npoolSize = 1\n'
    text += '[worker]\nhost = "0.0.0.0"\nport = 1\ntlsKey = "/k"\ntlsCertificate = "/c"\n'
    (path := tmp_path / "config.toml").write_bytes(saved(text).encode())
    monkeypatch.setattr(settings, "DEFAULT_CONFIG", path)
    used = Config.from_toml(_configuration())
    assert (used.supervisor.mode, used.supervisor.pool_size) == ("qualification", 1)
    assert (used.worker.host, used.worker.port, used.worker.tls_key) == ("127.0.0.1", 1, None)

    before = settings.load()
    perform(list(settings.pin_steps(before)))
    assert (list(settings.pin_steps(settings.load())), "# ours" in path.read_text()) == ([], True)
    assert settings.load().supervisor.model_copy(update={"bwrap_hash": None}).to_wire() == before.supervisor.to_wire()


@pytest.mark.parametrize("blocker", ["probe_escaped", "probe_skipped", "adr_not_shipped"])
def test_only_the_cosigns_may_be_missing_on_a_qualified_host(blocker):
    def report(*names):
        return Report({"page": "p", "details": [{"name": name, "causes": ["a\nb"], "remedy": "c"} for name in names]})

    report("adr_cosign_pending", "adr_amendment_pending").require_qualified()
    with pytest.raises(NotQualified, match=f"\n{blocker}\n  why: a b\n  fix: c$"):
        report("adr_cosign_pending", blocker).require_qualified()


def test_an_ordinary_user_is_told_to_use_sudo(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(HostError, match="run it with sudo"):
        cli.prepare(dry_run=True)
