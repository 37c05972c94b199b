"""How our commands end when they are interrupted, lose their reader, or cannot write where they are told to."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hw_spec import command as commands
from hw_spec import destinations
from hw_spec.errors import InputError

BIN = Path(sys.executable).parent
NAMES = ["hw-battery", "hw-cutover", "hw-host", "hw-sandbox", "hw-supervisor", "hw-worker"]
#: Unbuffered, a write fails at once, and nothing is left for Python's own flush at exit to fail on.
BUFFERED = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}


@pytest.fixture
def interrupted_in_an_import(tmp_path):
    """The variables with which a command gets Ctrl-C while it imports its first library."""
    (tmp_path / "cyclopts.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nraise SystemExit(7)\n")
    return {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize("name", NAMES)
def test_an_early_ctrl_c_is_silent(command, interrupted_in_an_import, name):
    done = command(name, env=interrupted_in_an_import, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert (done.returncode, done.stderr) == (130, b"")


def test_a_command_in_the_background_goes_on_ignoring_ctrl_c(command, interrupted_in_an_import):
    ignore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)}
    assert command("hw-cutover", env=interrupted_in_an_import, **ignore).returncode == 7


def in_an_import():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise ImportError from None


def in_a_finalizer():
    type("Dropped", (), {"__del__": lambda _: signal.raise_signal(signal.SIGINT)})()
    return 0


@pytest.mark.parametrize(
    ("handler", "body", "status"),
    [(signal.SIG_DFL, in_an_import, 130), (signal.SIG_DFL, in_a_finalizer, 0), (signal.SIG_IGN, in_an_import, None)],
)
def test_a_later_ctrl_c_is_silent_wherever_it_lands(capsys, monkeypatch, handler, body, status):
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    before = signal.signal(signal.SIGINT, handler)
    with pytest.raises(SystemExit) as ended:
        commands.run("name", body, ())
    assert (ended.value.code, capsys.readouterr().err, signal.signal(signal.SIGINT, before)) == (status, "", handler)


@pytest.mark.parametrize(
    "invocation",
    [
        "hw-battery overlay new",
        "hw-cutover key new",
        "hw-sandbox --help",
        "hw-supervisor manifest",
        "hw-worker --version",
    ],
)
def test_a_closed_pipe_is_silent(tmp_path, invocation):
    name, *arguments = invocation.split()
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([BIN / name, *arguments], stdout=writer, stderr=subprocess.PIPE, cwd=tmp_path, env=BUFFERED)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("redirection", "ending"),
    [(">&-", (0, "")), (">/dev/full", (2, "name: No space left on device\n")), (">/dev/full 2>&1", (2, ""))],
)
def test_an_output_that_is_absent_or_full_is_no_traceback(redirection, ending):
    script = "from hw_spec import command; command.run('name', lambda: print('text'), ())"
    argv = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-c", script]
    done = subprocess.run(argv, capture_output=True, text=True, env=BUFFERED)
    assert (done.returncode, done.stderr) == ending


@pytest.mark.parametrize(
    ("invocation", "status", "said"),
    [
        ("hw-sandbox run --output-dir file -- true", 125, "--output-dir: file is a file, not a folder; name a folder"),
        ("hw-sandbox run --save-dispatch . -- true", 125, "--save-dispatch: . is a folder; name a file in it"),
        ("hw-sandbox up --port 0 --root file/root", 125, "--root: file is a file, not a folder"),
        ("hw-battery overlay file", 2, "FOLDER: file is a file, not a folder"),
    ],
)
def test_a_file_where_a_folder_belongs_is_named_with_its_option(command, tmp_path, invocation, status, said):
    (tmp_path / "file").write_text("kept")
    done = command(*invocation.split(), cwd=tmp_path)
    assert (done.returncode, said in done.stderr.decode()) == (status, True), done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_a_destination_is_judged_by_what_is_there(tmp_path, monkeypatch):
    (tmp_path / "broken").symlink_to("absent")
    (tmp_path / "file").touch()
    destinations.check_folder("--out", tmp_path / "new/below")
    destinations.check_file("--out", Path(os.devnull))
    with pytest.raises(InputError, match="broken is a broken link"):
        destinations.check_folder("--out", tmp_path / "broken")
    with pytest.raises(InputError, match="not a regular file"):
        destinations.check_replaceable("--out", Path("/dev/absent"))
    with pytest.raises(InputError, match="no file can be made in /proc"):
        destinations.check_folder("--out", Path("/proc/absent"))
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to any file
    with pytest.raises(InputError, match="you may not write to"):
        destinations.check_file("--out", tmp_path / "file")


def test_a_file_that_is_in_an_outputs_way_is_named(command, tmp_path):
    (tmp_path / "a").write_text("kept")
    program = "import os; os.mkdir('a'); open('a/b', 'w').close()"
    done = command("hw-sandbox", "run", "--output-dir", tmp_path, "--", "python3", "-c", program)
    assert (done.returncode, b"--output-dir: 'a/b' cannot be saved" in done.stderr) == (125, True)
    assert (tmp_path / "a").read_text() == "kept"
