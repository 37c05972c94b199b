"""Writes compat/samples. It runs under the released build's Python, so every import of ours is the released one."""

import json
import lzma
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import hw_spec
from baseline import SAMPLES, checkout, commands, python_api, service, write_state
from baseline.builds import SOURCE, Build
from hw_probes import trial_adr
from hw_spec.config import Config
from hw_spec.manifest import Manifest
from hw_spec.policy import Policy

RELEASED = Build(Path(sys.executable).parent)
_HASH = "sha256:" + "0" * 64


def main() -> None:
    if not Path(hw_spec.__file__).is_relative_to(SOURCE):
        sys.exit("Only the released build may write the samples. Run: ./dev test -s compat_samples")
    for step in (_manifests_and_configurations, write_state.write, _ledger_rows, _settings, _cosign, _report, _surface):
        with tempfile.TemporaryDirectory(prefix="hw-samples-", dir="/var/tmp") as scratch:
            Path(scratch).chmod(0o711)  # a sandbox's uid must reach the root inside
            step(Path(scratch))


def _manifests_and_configurations(scratch: Path) -> None:
    for mode in ("development", "production"):
        (SAMPLES / f"manifest-{mode}.toml").write_text(RELEASED.output("hw-supervisor", "manifest", "--mode", mode))
    shipped = (SOURCE / "supervisor/deploy/config.toml").read_text()
    (SAMPLES / "config.toml").write_text(shipped)
    uncommented = re.sub(r"^#(?=\w)", "", shipped, flags=re.MULTILINE).replace("sha256:...", _HASH)
    (SAMPLES / "config-every-key.toml").write_text(re.sub(r"(?m)^(#.*)?\n", "", uncommented))


def _ledger_rows(scratch: Path) -> None:
    """The receipts are left out, because `ledger verify` shows that they are whole."""
    ledger = shutil.copy(SAMPLES / "ledger.sqlite3", scratch)
    listed = RELEASED.output("hw-sandbox", "ledger", "list", "--json", "--limit", 0, "--ledger", ledger)
    rows = [row | {"receipt": bool(row["receipt"])} for row in map(json.loads, listed.splitlines())]
    (SAMPLES / "ledger-rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _settings(scratch: Path) -> None:
    """Records what each manifest, configuration and policy means, with its defaults."""
    policy = Policy.load(SAMPLES / "policy.toml").to_wire()
    policy |= {"mode": "production", "pins": {name: [_HASH] for name in policy["pins"]}, "networks": ["off"]}
    policy |= {"ceilings": {"timeoutMs": 60_000, "cpuMax": "100000 100000"}, "requireLandlock": True}
    (SAMPLES / "policy-every-key.json").write_bytes(Policy.from_wire(policy).to_json() + b"\n")
    meanings = {path.name: Manifest.from_toml(path.read_bytes()).to_wire() for path in SAMPLES.glob("manifest-*")}
    meanings |= {path.name: Config.load(path).to_wire() for path in SAMPLES.glob("config*")}
    meanings |= {path.name: Policy.load(path).to_wire() for path in SAMPLES.glob("policy*")}
    _write_table("settings.json", meanings)


def _cosign(scratch: Path) -> None:
    """The keys are throwaway ones, and the ADR is a test's, which decides nothing."""
    places = trial_adr.unsigned(scratch)
    for signer in trial_adr.SIGNERS:
        options = ("--key", scratch / signer, "--adr", places["adr"], "--file", places["cosign_file"])
        RELEASED.output("hw-cutover", "cosign", "--signer", signer, *options)
    (SAMPLES / "cosign").mkdir(exist_ok=True)
    for path in map(Path, places.values()):
        shutil.copyfile(path, SAMPLES / "cosign" / path.name)


def _report(scratch: Path) -> None:
    (SAMPLES / "report-key.txt").write_text(RELEASED.output("hw-cutover", "key", scratch / "key.pem"))
    done = RELEASED.run("hw-cutover", "report", "--key", scratch / "key.pem", "--out", scratch)
    if done.returncode != 1:
        raise RuntimeError(f"the report is not the expected NO_GO:\n{done.stdout}{done.stderr}")
    (SAMPLES / "report.dsse.json.xz").write_bytes(lzma.compress((scratch / "report.dsse.json").read_bytes()))


def _surface(scratch: Path) -> None:
    _write_table("offered-python.json", python_api.offered())
    _write_table("offered-flags.json", commands.all_flags(RELEASED))
    _write_table("offered-fixtures.json", checkout.fixture_hashes(SOURCE))
    openapi = json.loads((SOURCE / "spec/hw_spec/schema/openapi.json").read_text())
    schemas = [f"/schemas/{path.name}" for path in SOURCE.glob("spec/hw_spec/schema/*") if path.stem != "openapi"]
    routes = sorted({"/openapi.json", *schemas, *(route for route in openapi["paths"] if "{" not in route)})
    with RELEASED.up() as worker:
        commands.prepare(RELEASED, worker, scratch)
        offered = {
            "routes": {route: service.statuses(worker.url, worker.token, route) for route in routes},
            "healthFields": service.health_fields(worker.url),
            "metrics": service.metric_series(worker.url),
            "exitCodes": {each: commands.exit_code(RELEASED, worker, scratch, each) for each in commands.INVOCATIONS},
            "documentedNames": checkout.documented_names(SOURCE),
            "deployFiles": sorted(path.name for path in (SOURCE / "supervisor/deploy").iterdir()),
        }
    (SAMPLES / "offered.json").write_text(json.dumps(offered, indent=1) + "\n")


def _write_table(name: str, table: dict[str, Any]) -> None:
    """A JSON object with one entry a line."""
    lines = [f"{json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table)]
    (SAMPLES / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
