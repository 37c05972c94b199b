"""Attacks the host's own daemons in a network with no way out, and makes the cutover report.

The daemons get a copy of the configuration for that time, through drop-ins that a reboot removes.
"""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hw_host import apparmor, release, settings, units
from hw_host.changes import Changes, Step, delete, say
from hw_host.programs import HostError, ours, run
from hw_spec.config import Config
from hw_spec.text import inert

#: The overlay, the configuration and the token. A sandbox runs the adversary from here, and /run is noexec.
_FOLDER = Path("/opt/humanwork-qualification")
#: The overlay's decoys.conf names it.
_NAMESPACE = Path("/run/netns/hw-battery")
#: What only the ADR's signers can clear, and the lab's mark. None of them is a fault of the host.
_NOT_THE_HOSTS = ("adr_cosign_pending", "adr_amendment_pending", "lab_run")
_CAUSES_SHOWN = 5


class NotQualified(HostError):
    """The report has a blocker that is this host's."""


@dataclass(frozen=True)
class Report:
    """What `hw-cutover report --json` printed."""

    summary: dict[str, Any]

    @classmethod
    def make(cls, *argv: str | Path, variables: Mapping[str, str]) -> Self:
        return cls(json.loads(run(*argv, "--json", accepted=(0, 1), variables=variables, quiet=False)))

    def require_qualified(self) -> None:
        if faults := [each for each in self.summary["details"] if each["name"] not in _NOT_THE_HOSTS]:
            lines = [f"this host is not qualified. The whole report is {self.summary['page']}"]
            for fault in faults:
                causes = [f"  why: {_one_line(cause)}" for cause in fault["causes"][:_CAUSES_SHOWN]]
                lines += [fault["name"], *causes, f"  fix: {_one_line(fault['remedy'])}"]
            raise NotQualified("\n".join(lines))

    def __str__(self) -> str:
        blockers = ", ".join(self.summary["blockers"])
        verdict = f"{self.summary['verdict']}, for {blockers}" if blockers else self.summary["verdict"]
        return inert(f"The verdict is {verdict}. The report is {self.summary['report']}")


class Qualification:
    def __init__(self, out: Path) -> None:
        self._out = out.absolute()
        self.report: Report | None = None

    def steps(self) -> Iterator[Step]:
        description = f"attack the daemons in a network with no way out, and write the report to {self._out}"
        yield Step(description, self._attack)
        yield Step("start the daemons as they are configured, now and at each boot", _serve)

    def report_on_production(self) -> None:
        """Carries the battery's records over to the daemons as they now run."""
        say("report on the daemons in production mode")
        variables = {name: value for name, value in os.environ.items() if name.startswith("SANDBOX_WORKER_")}
        self.report = Report.make(*ours("hw_reports"), "report", "--out", self._out, variables=variables)
        self.report.require_qualified()

    def _attack(self, changes: Changes) -> None:
        with changes.for_a_while() as temporary:
            variables = _isolate(temporary, settings.load())
            units.start(temporary, *units.NAMES)
            # If this process is killed, the report must not go on, and overwrite the next attempt's.
            inside = ("nsenter", f"--net={_NAMESPACE}", *apparmor.prefix(), "setpriv", "--pdeathsig=KILL")
            options = ("--config", _FOLDER / "config.toml", "--out", self._out)
            self.report = Report.make(*inside, *ours("hw_reports"), "report", *options, variables=variables)
            self.report.require_qualified()


def _serve(changes: Changes) -> None:
    units.enable(changes)
    units.start(changes, *units.NAMES)


def _isolate(changes: Changes, config: Config) -> dict[str, str]:
    """Readies the units for the battery. Returns the variables that aim it at them."""
    _remove_leftovers()
    changes.on_undo(_remove_leftovers)
    run(*ours("hw_probes"), "overlay", _FOLDER, "--sandbox-root", config.supervisor.root)
    token = settings.write_token(_FOLDER / "token", config, changes)
    changes.write(_FOLDER / "config.toml", _configuration())
    run("ip", "netns", "add", _NAMESPACE.name)
    run("ip", "-netns", _NAMESPACE.name, "-batch", _FOLDER / "decoys.ip")
    for unit in units.NAMES:
        text = (_FOLDER / "decoys.conf").read_text()
        text += f"ExecStart=\nExecStart={release.PREFIX / 'bin' / unit} serve --config {_FOLDER / 'config.toml'}\n"
        if unit == units.SUPERVISOR:  # no report is GO without the proxy's probes
            text += (release.SHARE / "proxy.conf").read_text()
        changes.write(_drop_in(unit), text.encode())
    run("systemctl", "daemon-reload")
    return {"SANDBOX_WORKER_URL": f"http://127.0.0.1:{config.worker.port}", "SANDBOX_WORKER_TOKEN": token}


def _configuration() -> bytes:
    """The host's own, but for the mode, the overlay, the token, and plain HTTP on the namespace's loopback."""
    edited = settings.document()
    edited.setdefault("supervisor", {}).update(mode="qualification", manifestOverlay=str(_FOLDER / "overlay.toml"))
    worker = edited.setdefault("worker", {})
    for key in ("host", "tlsCertificate", "tlsKey"):
        worker.pop(key, None)
    worker["tokenFile"] = str(_FOLDER / "token")
    return edited.as_string().encode()


def _drop_in(unit: str) -> Path:
    return units.drop_in(units.TEMPORARY, unit, "zz-qualification")  # the last one to be read wins


def _remove_leftovers() -> None:
    """Also what an attempt that was killed has left."""
    for path in (_FOLDER, *map(_drop_in, units.NAMES)):
        delete(path)
    if _NAMESPACE.exists():
        run("ip", "netns", "delete", _NAMESPACE.name)
    run("systemctl", "daemon-reload")


def _one_line(text: str) -> str:
    return " ".join(text.split())
