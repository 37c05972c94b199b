"""Observes a build's five commands from outside: the flags in their help, and how they exit."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from baseline import SAMPLES
from baseline.builds import Build, Worker

COMMANDS = ("hw-battery", "hw-cutover", "hw-sandbox", "hw-supervisor", "hw-worker")

#: Each runs in the folder that `prepare` fills, with the variables of a running worker and a dispatch on stdin.
INVOCATIONS = (
    "hw-battery overlay overlay",
    "hw-battery run --only no-such-probe",
    "hw-cutover check samples/report-key.txt",
    "hw-cutover cosign --signer nobody --key absent --adr samples/cosign/adr.md --file new.cosign",
    "hw-cutover key report-key.pem",
    "hw-cutover report --config absent",
    "hw-sandbox ledger list --ledger absent",
    "hw-sandbox ledger show 1 --ledger samples/ledger.sqlite3",
    "hw-sandbox ledger verify --ledger samples/ledger.sqlite3",
    "hw-sandbox run --no-such-flag -- true",
    "hw-sandbox run -- dd",
    "hw-sandbox run -- python3 -c 'exit(7)'",
    "hw-sandbox run -- python3 -c 'import os; os.kill(os.getpid(), 9)'",
    "hw-sandbox run --timeout-ms 100 -- sleep 30",
    "hw-sandbox up --port 0 --manifest absent",
    "hw-sandbox verify absent --dispatch dispatch.json",
    "hw-sandbox verify result.json --dispatch dispatch.json",
    "hw-sandbox verify result.json --dispatch dispatch.json --policy samples/policy.toml",
    "hw-supervisor --run-json",
    "hw-supervisor --run-json --config production.toml",
    "hw-supervisor doctor --config production.toml",
    "hw-supervisor doctor --mode development",
    "hw-supervisor serve --config absent",
    "hw-supervisor status --config production.toml",
    "hw-worker serve --config absent",
)
_IDS = {"schemaVersion": 1, "orgId": "o", "runId": "r", "opId": "p"}
_DISPATCH = json.dumps(_IDS | {"op": "exec_argv", "args": {"argv": ["true"]}})


def read_help(build: Build, command: str) -> tuple[list[str], dict[str, Any]]:
    """The subcommands of `command`, and each flag and positional argument with its choices and default."""
    text = build.output(*command.split(), "--help", env={"COLUMNS": "1000", "NO_COLOR": "1", "PYTHONUTF8": "1"})
    flags: dict[str, Any] = {}
    subcommands, panel = [], ""
    for line in text.splitlines():
        if line.startswith("╭"):
            panel = line.split()[1]
        elif line.startswith("│") and (spellings := re.split(" {2,}", line.strip("│* "))[0].split()):
            if panel == "Commands" and spellings[0][0] != "-":
                subcommands.append(f"{command} {spellings[0]}")
                continue
            # A default file that depends on something else is named in the description.
            notes = dict(re.findall(r"By (default) ([\w/-]+\.\w+)", line))
            notes |= dict(re.findall(r"\[(choices|default): ([^]]*)]", line))
            facts: dict[str, Any] = {"required": "[required]" in line, **notes}
            if "choices" in notes:
                facts["choices"] = notes["choices"].split(", ")
            flags |= dict.fromkeys([spellings[0], *(each for each in spellings if each.startswith("--"))], facts)
    return subcommands, flags


def all_flags(build: Build) -> dict[str, dict[str, Any]]:
    found, waiting = {}, list(COMMANDS)
    while waiting:
        command = waiting.pop(0)
        subcommands, found[command] = read_help(build, command)
        waiting += subcommands
    return found


def prepare(build: Build, worker: Worker, folder: Path) -> None:
    """Writes the files that the invocations name."""
    for name in ("report-key.txt", "cosign/adr.md", "ledger.sqlite3", "policy.toml"):
        (folder / "samples" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "samples" / name).write_bytes((SAMPLES / name).read_bytes())
    socket, root = (json.dumps(str(folder / name)) for name in ("socket", "root"))
    (folder / "production.toml").write_text(f"configVersion = 1\nsocket = {socket}\n[supervisor]\nroot = {root}\n")
    run = ("run", "--json", "--save-dispatch", "dispatch.json", "--", "true")
    (folder / "result.json").write_text(build.output("hw-sandbox", *run, env=worker.variables, cwd=folder))


def exit_code(build: Build, worker: Worker, folder: Path, invocation: str) -> int:
    done = build.run(*shlex.split(invocation), env=worker.variables, stdin=_DISPATCH, cwd=folder)
    if "Traceback" in done.stderr:
        raise RuntimeError(f"{invocation} crashed:\n{done.stderr}")
    return done.returncode
