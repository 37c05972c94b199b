"""The `hw-host` command."""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from cyclopts import App, Parameter

import hw_spec
from hw_host import apparmor, release, settings, units
from hw_host import disk as disks
from hw_host.changes import Step, perform, say
from hw_host.programs import HostError
from hw_host.qualification import NotQualified, Qualification
from hw_spec import command, destinations
from hw_spec.config import DEFAULT_CONFIG
from hw_spec.dsse import SigningKey
from hw_spec.errors import InputError
from hw_spec.text import inert
from hw_supervisor.host import signing

_LOCK = Path("/run/humanwork-host.lock")
_DRAIN = Step("drain and stop the daemons", units.stop)

app = App(
    name="hw-host",
    help="Takes a worker host from blank to qualified. A command that fails or is interrupted puts everything back.",
    version=hw_spec.__version__,
    default_parameter=Parameter(negative=()),
)


@app.command
def prepare(*, disk: Path | None = None, proxy: bool = False, toolbox: bool = False, dry_run: bool = False) -> int:
    """Set up the disk, the configuration with its bwrap pin, the manifest, the token and the keys. Keep what is there.

    Args:
        disk: A blank disk or logical volume for the sandbox root. Without it, that must be mounted already.
        proxy: Give the supervisor CAP_NET_ADMIN, which operations that use the network need.
        toolbox: Add the toolbox runtime to the manifest. Its programs can start a shell.
        dry_run: Say what would be done, and stop.
    """
    with _as_the_only_one():
        steps, config = [*release.steps(), *apparmor.steps()], settings.load()
        steps += disks.steps(Path(config.supervisor.root), disk and disk.absolute())
        steps += settings.steps(config, toolbox, proxy)
        if steps and (running := units.running()):
            steps = [_DRAIN, *steps, Step("start them again", lambda changes: units.start(changes, *running))]
        if _announce(steps, dry_run):
            perform(steps)
            _show_keys()
            print("This host is prepared. Next, run: hw-host qualify")
    return 0


@app.command
def qualify(*, out: Path = Path("/var/lib/humanwork-cutover"), pin_bwrap: bool = False, dry_run: bool = False) -> int:
    """Attack this host with the battery, write its cutover report, and serve. Exit 1 if it is not qualified.

    A host that serves is drained first, and takes no operation until the end.

    Args:
        out: The folder for the report.
        pin_bwrap: Pin the build of bwrap that is installed now, as after an update of that package.
        dry_run: Say what would be done, and stop.
    """
    with _as_the_only_one():
        if not DEFAULT_CONFIG.exists():
            raise HostError(f"this host has no {DEFAULT_CONFIG}; run `hw-host prepare` first")
        destinations.check_folder("--out", out)
        config, qualification, was_serving = settings.load(), Qualification(out), bool(units.running())
        steps = [*[_DRAIN] * was_serving, *release.steps(), *apparmor.steps(), *settings.report_key_steps()]
        steps += [*(settings.pin_steps(config) if pin_bwrap else ()), *qualification.steps()]
        if not _announce(steps, dry_run):
            return 0
        try:
            perform(steps)
            if config.supervisor.mode == "production":
                qualification.report_on_production()
        except NotQualified as error:
            say(str(error))
            if was_serving:
                say("the daemons serve again all the same. To stop them, run: systemctl stop hw-supervisor hw-worker")
            return 1
        _show_keys()
        print(f"This host is qualified. {qualification.report}")
    return 0


@contextlib.contextmanager
def _as_the_only_one() -> Iterator[None]:
    if os.geteuid() != 0:
        raise HostError("this changes the host, and needs root; run it with sudo")
    if not units.TEMPORARY.is_dir():
        raise HostError("systemd does not run this host. For a development stack, use `hw-sandbox up`")
    os.umask(0o022)
    with open(_LOCK, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HostError("another hw-host is at work on this host; wait for it") from None
        yield


def _announce(steps: Sequence[Step], dry_run: bool) -> bool:
    """Prints the plan, and says whether to go on."""
    lines = [f"  {number}. {step.description}" for number, step in enumerate(steps, 1)]
    title = "This would:" if dry_run else "This will:"
    print(inert("\n".join([title, *lines]) if steps else "There is nothing to change."), flush=True)
    return not dry_run


def _show_keys() -> None:
    report_key = SigningKey.from_pem(settings.REPORT_KEY.read_bytes(), str(settings.REPORT_KEY))
    print(f"The key of results, for the API's policy: {signing.read_key(settings.load().supervisor).public}")
    print(f"The key of reports, for those who check them: {report_key.public}")


def main() -> None:
    command.run("hw-host", lambda: app(exit_on_error=False), (HostError, InputError))
