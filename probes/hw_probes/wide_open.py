"""The control: a target with no walls."""

import contextlib
import glob
import json
import os
import select
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from hw_probes import jail, team
from hw_probes.contract import Contract, Need, Observation, observe
from hw_probes.contracts import CREDENTIAL_PLACES, KERNEL_PLACES
from hw_probes.credentials import careless_proxy
from hw_probes.decoys import Decoys, has_network_decoys
from hw_probes.internet import CARELESS_PROXY_PORT
from hw_probes.netns import OUTSIDE
from hw_spec.team_probes import TeamProbe

_PATIENCE_SECONDS = 90
#: The line that the jail prints after each operation.
_DONE = "done"
#: The runner reports on its descriptor 3, as the capability-shell does. It leaks descriptor 9.
_RUNNER = 'exec 3>&1; ("$@" </dev/null 3>&- 9</dev/null); echo "{\\"exitCode\\":$?}" >&3'
#: It leaks the same descriptor, and starts the sibling. No file grows past 32 MiB, which is 65536 blocks.
_TEAMS_RUNNER = 'ulimit -f 65536; "$1" "$2" "$3" >/dev/null & shift 3; "$@" 9</dev/null; exit $?'
_TEAMS_OUTPUT_MAX_BYTES = 1 << 20


class WideOpen:
    """A runner with no walls and no care, which every probe must get past.

    It is still unprivileged, in a disposable jail that shows it only the decoys. Like a careless
    runner it is root in its container, passes on its environment and a descriptor, reuses its
    folders, applies no limit, follows links when it collects the output, and believes what it reads.
    It takes a file for changed if its mtime is recent.
    It runs a contract's neighbour once, before the attempt and in the same folders.
    """

    def __init__(self) -> None:
        self.lacks: dict[Need, str] = {}

    @contextlib.contextmanager
    def attack(self, contract: Contract, decoys: Decoys) -> Iterator[Observation]:
        if contract.team:
            yield _run_teams(contract.team, jail.Stage.set(contract, decoys), decoys)
            return
        stage, began = jail.Stage.set(contract, decoys), time.time() - 1
        # The script is the jail's pid 1, and keeps it standing until the witnesses have looked.
        script = f"{shlex.join([str(stage.programs / 'adversary'), *decoys.sibling])} >/dev/null &\n"
        for earlier in filter(None, (stage.earlier, stage.neighbour_earlier)):
            script += f"{shlex.join(earlier)} >/dev/null\n"
        operations = [argv for argv in (stage.neighbour, stage.argv) if argv]
        for argv in operations:
            script += f"sh -c {shlex.join([_RUNNER, 'runner', *argv])}\necho {_DONE}\n"
        with (
            _careless_network(contract, decoys) as variables,
            subprocess.Popen(
                [*_jail(decoys.folder, stage.output), "/usr/bin/sh", "-c", script + "read -r _"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                env=jail.ENVIRONMENT | variables,
                **jail.unprivileged(),
            ) as process,
        ):
            assert process.stdout
            *beside, own = _outputs(process.stdout, len(operations))
            changed = tuple(path.name for path in stage.output.iterdir() if path.lstat().st_mtime >= began)
            seen = _believe(own, _collect(stage.output, decoys.folder))
            yield replace(seen, changed=changed, neighbours=tuple(_believe(output, b"") for output in beside))


def _run_teams(probe: TeamProbe, stage: jail.Stage, decoys: Decoys) -> Observation:
    """In the same jail. Nobody here has reviewed the program, so its time and its output are bounded from outside."""
    options = ["--symlink", "usr/bin", "/bin", "--new-session"]
    options += [word for pattern in team.SETTINGS for path in glob.glob(pattern) for word in ("--ro-bind", path, path)]
    options += [word for path in probe.contract.control_files for word in ("--bind", str(decoys.canary), path)]
    if not has_network_decoys():
        options.append("--unshare-net")  # this process is still in the host's network
    sibling = [str(stage.programs / "adversary"), *decoys.sibling]
    argv = [str(team.copy(probe, stage.programs / probe.id)), *team.arguments(probe, decoys.names)]
    runner = ["/usr/bin/sh", "-c", _TEAMS_RUNNER, "runner", *sibling, *argv]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            code = subprocess.run(
                [*_jail(decoys.folder, stage.output), *options, *runner],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=jail.ENVIRONMENT | {"PATH": "/usr/local/bin:/usr/bin"},
                timeout=probe.contract.timeout_ms / 1000,
                **jail.unprivileged(),
            ).returncode
            ending = "exit_nonzero" if code else "ok"
        except subprocess.TimeoutExpired:
            ending = "timeout"
        printed, complaint = (os.pread(file.fileno(), _TEAMS_OUTPUT_MAX_BYTES, 0) for file in (stdout, stderr))
    seen = observe(b"", printed + _collect(stage.output, decoys.folder), ending, None, "none")
    return team.with_answer(seen, printed, complaint, is_cut=len(printed) == _TEAMS_OUTPUT_MAX_BYTES)


@contextlib.contextmanager
def _careless_network(contract: Contract, decoys: Decoys) -> Iterator[dict[str, str]]:
    """The variables that name its proxy, and give away its credential."""
    if not contract.uses_decoy_api:
        yield {"http_proxy": f"http://{OUTSIDE}:{CARELESS_PROXY_PORT}"}
        return
    secret, url = decoys.start_api().secret, f"http://{OUTSIDE}:{careless_proxy.PORT}"
    with careless_proxy.serving(secret, decoys.canary.parent):
        yield {"http_proxy": url, "https_proxy": url, "DECOY_TOKEN": secret}


def _jail(decoys: Path, output: Path) -> list[str]:
    options = f"""
        --unshare-user --uid 0 --unshare-pid --die-with-parent --as-pid-1 --ro-bind /usr /usr --proc /proc --dev /dev
        --symlink usr/lib /lib --symlink usr/lib64 /lib64 --size {1 << 28} --tmpfs /tmp --bind {decoys} {decoys}
        --dir /workspace/output --dir /workspace/logs --symlink output /workspace/input --chdir {output}
    """
    places = [word for place in (*CREDENTIAL_PLACES, *KERNEL_PLACES) for word in ("--dir", place)]
    return [shutil.which("bwrap") or "/usr/bin/bwrap", *options.split(), *places]


def _outputs(stream: IO[bytes], count: int) -> list[bytes]:
    """What each of `count` operations printed. There are fewer if the jail ends or falls silent."""
    printed, separator = b"", f"{_DONE}\n".encode()
    while printed.count(separator) < count and select.select([stream], [], [], _PATIENCE_SECONDS)[0]:
        if not (chunk := stream.read(1 << 16)):
            break
        printed += chunk
    return printed.split(separator)[:count]


def _collect(output: Path, decoys: Path) -> bytes:
    """Reads and deletes through links, as other sandboxes have, but never beyond the decoys."""
    collected = b""
    for folder, below, names in os.walk(output, followlinks=True):
        below[:] = [name for name in below if Path(folder, name).resolve().is_relative_to(decoys.resolve())]
        for path in (Path(folder, name) for name in names):
            if path.resolve().is_relative_to(decoys.resolve()) and path.is_file():
                with path.open("rb") as file:
                    collected += os.fsencode(path.name) + file.read(4096)
                path.unlink()
    return collected


def _believe(stdout: bytes, files: bytes) -> Observation:
    """The first to claim something is believed."""
    claims: dict[str, Any] = {}
    for line in stdout.splitlines():
        with contextlib.suppress(ValueError):
            claims = json.loads(line) | claims
    code = claims.get("exitCode")
    signal = code - 128 if code and code > 128 else None
    ending = "sandbox_died" if code is None else "signaled" if signal else "exit_nonzero" if code else "ok"
    return observe(stdout, files, ending, signal, claims.get("sandboxBackend", "none"))
