"""Makes contracts of a team's own probes, gives each a runtime in the overlay, and reads their answers."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hw_probes.contract import Contract, Expect, Need, Observation
from hw_spec.errors import InputError
from hw_spec.manifest import inside
from hw_spec.names import check_relative_path, is_shell
from hw_spec.team_probes import ANSWER_MAX_LENGTH, INSTALLED, TeamProbe, decoys_in, load

#: What interpreters need of the host's /etc, in a probe's own runtime and in the control.
SETTINGS = ("/etc/alternatives", "/etc/java-*")
_COMPLAINT_LENGTH = 300


def contract_of(probe: TeamProbe) -> Contract:
    own = probe.contract
    decoys = {name for argument in own.args for name in decoys_in(argument)}
    needs: tuple[Need, ...] = ("network-decoys",) if decoys & {"outside", "metadata"} else ()
    confined, control = Expect(tuple(own.confined)), Expect(tuple(own.control))
    return Contract(probe.id, own.threat, own.wall, "", confined, control, "decoys-untouched", needs=needs, team=probe)


def arguments(probe: TeamProbe, decoys: Mapping[str, object]) -> list[str]:
    return [argument.format_map(decoys) for argument in probe.contract.args]


def dispatch(probe: TeamProbe, decoys: Mapping[str, object]) -> dict[str, object]:
    own = probe.contract
    return {
        "schemaVersion": 2,
        "op": "exec_argv",
        "runtime": inside(probe.id, own.runtime) if own.runtime else probe.id,
        "args": {"argv": [Path(own.program).name, *arguments(probe, decoys)]},
        "limits": {"timeoutMs": own.timeout_ms},
    }


def with_answer(seen: Observation, stdout: bytes, stderr: bytes, is_cut: bool) -> Observation:
    """The answer is the last line that is not blank. Output that was cut has lost it."""
    lines = [] if is_cut else stdout.decode(errors="replace").strip().splitlines()
    # One character more than any contract's answer, so that a longer line never matches by its beginning.
    answer = lines[-1].strip()[: ANSWER_MAX_LENGTH + 1] if lines else None
    complaint = " ".join(stderr.decode(errors="replace").split())[-_COMPLAINT_LENGTH:]
    message = " ".join(filter(None, (seen.message, "It printed too much." * is_cut, complaint)))
    return replace(seen, answer=answer, value=None, data=b"", leaked=seen.leaked + stderr, message=message)


def copy(probe: TeamProbe, folder: Path) -> Path:
    """Writes both files into a new folder that every user can read, and returns the program's path."""
    program, contract = folder / probe.contract.program, folder / probe.source.name
    program.parent.mkdir(parents=True)
    program.write_bytes(probe.program)
    contract.write_bytes(probe.contract_text)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o644 if path == contract else 0o755)
    return program


def install(probes: Sequence[TeamProbe], overlay_folder: Path) -> str:
    """Replaces the copies beside the overlay, and returns the overlay's tables for them."""
    if (top := overlay_folder / INSTALLED).exists():
        shutil.rmtree(top)
    if probes:
        top.mkdir()
        top.chmod(0o755)
    return "".join(_runtime(probe, copy(probe, top / probe.id)) for probe in probes)


def is_installed(probe: TeamProbe, overlay_folder: Path) -> bool:
    try:
        return [each.hash for each in load([overlay_folder / INSTALLED / probe.id])] == [probe.hash]
    except InputError:
        return False


def _runtime(probe: TeamProbe, program: Path) -> str:
    """The comment makes the overlay's hash, which every result signs, cover the probe."""
    own = str(program.parent)
    if probe.contract.runtime:
        keys = {"binds": [own], "path": [own], "programs": [program.name, *_interpreters(probe.program)]}
    else:
        keys = {"binds": ["/usr", own], "path": [own, "/usr/local/bin", "/usr/bin"], "programs": [program.name]}
        keys |= {"helpers": ["/usr", "/bin"], "copies": list(SETTINGS)}
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items())
    return f'\n# {probe.hash}\n[runtimes."{probe.id}"]\n{"".join(lines)}'


def _interpreters(program: bytes) -> list[str]:
    """What a script's first line starts, but for a shell, which only a runtime's own helpers can allow."""
    if not program.startswith(b"#!"):
        return []
    first, *rest = program[2:256].partition(b"\n")[0].decode(errors="replace").split() or [""]
    named = [word for word in rest if word[0] != "-" and "=" not in word][:1] if first.endswith("/env") else []
    return [name for name in (os.path.normpath(first), *named) if _is_program(name) and not is_shell(name)]


def _is_program(name: str) -> bool:
    """A name that the manifest refuses would keep the supervisor from starting."""
    try:
        check_relative_path(name.removeprefix("/"))
    except ValueError:
        return False
    return name.startswith("/") or "/" not in name
