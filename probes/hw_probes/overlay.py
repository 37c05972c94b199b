"""The manifest overlay that gives the adversaries a runtime, a lasting folder and sessions. Production refuses it."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import hw_adversaries
from hw_probes import team
from hw_probes.credentials import keys
from hw_probes.internet import DISGUISES, PORT
from hw_probes.netns import METADATA, OUTSIDE, OUTSIDE6, RESOLVER_FILES
from hw_spec.errors import refuse
from hw_spec.manifest import inside
from hw_spec.team_probes import TeamProbe

RUNTIME = "adversaries"
RUNTIME_WITHOUT_HOSTS = "adversaries-without-hosts"
RUNTIME_WITH_PLACES = "adversaries-with-places"


def _overlay(programs: Path, guests: list[str]) -> str:
    """The forbidden addresses are listed as hosts, so that the check of addresses is what refuses them."""
    place, text = (
        json.dumps([str(programs)]),
        "overlayVersion = 1\nfolder = { maxBytes = 268_435_456, maxEntries = 10_000 }\n",
    )
    text += f"inEveryRuntime = {json.dumps([RUNTIME, RUNTIME_WITHOUT_HOSTS, *guests])}\n"
    text += "session = { maxLifeMs = 300_000, maxIdleMs = 120_000, callTimeoutMs = 30_000 }\n"
    # Only root can probe the proxy. In another user's namespace the folders above the secret seem to be a stranger's.
    has_credential = os.geteuid() == 0
    ports = [PORT, keys.TLS_PORT, keys.PLAIN_PORT]
    decoys = ["*.decoy.test", METADATA, *DISGUISES.values()]
    for name, hosts in ((RUNTIME, decoys), (RUNTIME_WITHOUT_HOSTS, []), (RUNTIME_WITH_PLACES, [])):
        text += f'\n[runtimes.{name}]\nbinds = {place}\npath = {place}\nprograms = ["adversary"]\n'
        text += f'egress = {{ hosts = {json.dumps(hosts)}, ports = {ports}, allowRanges = ["{OUTSIDE}/32"]'
        text += f", rules = {keys.rules(programs.parent)} }}\n" if hosts and has_credential else " }\n"
    return text + "standardPlaces = true\n" + (keys.table(programs.parent) if has_credential else "")


def within(runtime: str | None, own: str = RUNTIME) -> str:
    """What a dispatch names to get one of the runtimes above, inside `runtime` of the manifest if that is given."""
    return own if runtime is None else inside(RUNTIME if own == RUNTIME_WITH_PLACES else own, runtime)


def _decoy_network(folder: Path) -> dict[str, str]:
    """For docs/deploy.md: what puts the shipped units in a network namespace that holds only the decoys."""
    binds = "".join(f"BindReadOnlyPaths={json.dumps(str(folder / name))}:/etc/{name}\n" for name in RESOLVER_FILES)
    addresses = (f"{OUTSIDE}/32 dev lo", f"{METADATA}/32 dev lo", f"{OUTSIDE6}/128 dev lo nodad")
    return RESOLVER_FILES | {
        "decoys.ip": "link set lo up\n" + "".join(f"address add {address}\n" for address in addresses),
        "decoys.conf": f"[Service]\nNetworkNamespacePath=/run/netns/hw-battery\n{binds}",
    }


def install(folder: Path, supervisor_uid: int = -1, probes: Sequence[TeamProbe] = ()) -> Path:
    """Writes the adversary, the team's `probes` and the overlay into `folder`, and returns the overlay's path.

    The decoy secret is given to `supervisor_uid`, or else stays this user's.
    """
    overlay, programs = folder / "overlay.toml", folder.resolve() / "bin"
    if folder.exists() and any(folder.iterdir()) and not overlay.exists():
        raise refuse("", "holds other files; name a new folder, such as /opt/humanwork-battery", str(folder))
    programs.mkdir(parents=True, exist_ok=True)
    guests = [probe.id for probe in probes if probe.contract.runtime]
    tables = _overlay(programs, guests) + team.install(probes, folder.resolve())
    for name, text in {overlay.name: tables, **_decoy_network(folder.resolve())}.items():
        (folder / name).write_text(text, "utf-8")
        (folder / name).chmod(0o644)
    keys.make(folder, supervisor_uid)
    # The twin is as executable as the adversary, but is not on the allowlist.
    copies = [shutil.copyfile(hw_adversaries.PROGRAM, programs / name) for name in ("adversary", "twin")]
    for path in (programs, *copies):
        path.chmod(0o755)
    folder.chmod(folder.stat().st_mode | 0o011)  # a leased uid must pass through it
    return overlay
