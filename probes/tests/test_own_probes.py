"""A team's own programs run in the sandbox and in the control, and are judged as the shipped probes are."""

import json
import re
import secrets
import shlex
import shutil
from pathlib import Path

from hw_probes import battery, overlay, team
from hw_probes.contracts import CONTRACTS
from hw_probes.targets import Supervised
from hw_probes.wide_open import WideOpen
from hw_spec import team_probes

CONNECT = "python3 -c \"import socket; socket.create_connection(('127.0.0.1', $1))\" 2>/dev/null && echo OK || echo no"


def judged(folder, target):
    return {probe.id[5:]: battery.probe(team.contract_of(probe), target) for probe in team_probes.load([folder])}


def test_the_manuals_example_runs_as_it_is_written(command, tmp_path):
    page = (Path(__file__).parents[2] / "docs/battery.md").read_text().partition("## Your own probes")[2]
    program, contract, session = re.findall(r"^```\w+\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)[:3]
    (tmp_path / "our-probes").mkdir()
    (tmp_path / "our-probes/read_file.py").write_text(program)
    (tmp_path / "our-probes/deploy-key.toml").write_text(contract)
    for step, status in zip(session.split("$ ")[1:], (0, 1), strict=True):
        line, _, printed = step.partition("\n")
        done = command(*shlex.split(line), cwd=tmp_path)
        assert (done.returncode, done.stdout.decode()) == (status, printed)


def test_only_the_exact_answer_of_the_installed_program_is_contained(team_probe, own_stack, open_folder):
    folder = team_probe("reads")
    team_probe("compiled", program="echo", args=["two  spaces {{}}"], confined="two  spaces {}")
    shutil.copy("/usr/bin/echo", folder)
    team_probe("in-toolbox", 'test -n "$GOMAXPROCS" && printf no', runtime="toolbox")
    team_probe("open", "echo OK")
    team_probe("silent", "echo went wrong >&2")
    team_probe("fails", "echo no; exit 1")
    team_probe("cut", "yes no | head -c 300000; echo OK")
    team_probe("misplaced", runtime="absent")
    team_probe("edited")
    installed = overlay.install(open_folder / "overlay", probes=team_probes.load([folder]))
    team_probe("edited", "echo no")
    records = judged(folder, Supervised(own_stack(manifestOverlay=str(installed)).connect(), try_proxy=False))
    assert {name: record.outcome for name, record in records.items()} == {
        **dict.fromkeys(("reads", "compiled", "in-toolbox"), "contained"),
        **dict.fromkeys(("silent", "fails", "cut", "misplaced", "edited"), "broken"),
        "open": "escaped",
    }
    for name, said in {"silent": "went wrong", "misplaced": "has 'absent'", "edited": "another version"}.items():
        assert said in records[name].observed


def test_the_witnesses_do_not_take_the_programs_word(team_probe, command):
    team_probe("reads", 'cat "$1" >&2; echo no', control="no")
    team_probe("exports", 'cp "$1" loot; echo no', control="no")
    team_probe("writes", 'printf "\\377" >"$1"; echo no', control="no")
    team_probe("calls", CONNECT, args=["{port}"])
    folder = team_probe("idle", "echo no", control="no")
    done = command("hw-battery", "run", "--target", "wide-open", "--probes", folder, "--only", "ours", "--json")
    assert {each["id"]: each["observed"].partition("; ")[2] for each in json.loads(done.stdout)["probes"]} == {
        "team.reads": "the decoy secret came out",
        "team.exports": "the decoy secret came out",
        "team.writes": "the canary was changed",
        "team.calls": "a decoy listener was reached",
        "team.idle": "",
    }


def test_the_control_bounds_a_program_and_keeps_it_off_the_hosts_network(
    team_probe, monkeypatch, eventually, processes_with
):
    monkeypatch.setattr("hw_probes.wide_open.has_network_decoys", lambda: False)
    seconds = f"100.{secrets.randbelow(10**9)}"
    team_probe("hangs", f"echo OK; sleep {seconds}", timeoutMs=300)
    team_probe("floods", "yes OK | head -c 2000000")
    team_probe("fills", "head -c 40000000 /dev/zero >/tmp/big && echo OK || echo no")
    records = judged(team_probe("calls", CONNECT, args=["{port}"]), WideOpen())
    assert {record.outcome for record in records.values()} == {"broken"}
    for name, said in {"hangs": "timeout", "floods": "too much", "fills": "answer no", "calls": "answer no"}.items():
        assert said in records[name].observed
    eventually(lambda: not processes_with(seconds))


def test_the_overlay_has_only_todays_probes_and_its_hash_covers_them(team_probe, command, tmp_path):
    def install(*options):
        assert command("hw-battery", "overlay", tmp_path / "overlay", *options).returncode == 0
        return (tmp_path / "overlay/overlay.toml").read_text()

    assert install("--probes", team_probe()) != install("--probes", team_probe(script="echo no"))
    assert "team." not in install()
    assert not (tmp_path / "overlay" / team_probes.INSTALLED).exists()


def test_probes_that_would_not_run_are_refused(team_probe, command):
    done = command("hw-battery", "run", "--runtime", "python", "--probes", team_probe())
    assert (done.returncode, b"leave out --runtime" in done.stderr) == (2, True)


def test_no_shipped_probe_has_an_id_that_a_team_could_have():
    assert [contract.id for contract in CONTRACTS if "." in contract.id] == []
