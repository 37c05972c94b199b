"""The `hw-cutover` command."""

import dataclasses
import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

import hw_spec
from hw_reports import changes, cosigning, files, gather, outputs
from hw_reports import page as html_page
from hw_reports.demands import Demands
from hw_reports.evidence import Running, Trials
from hw_reports.statement import Statement
from hw_reports.summary import Summary
from hw_spec import command, destinations
from hw_spec.config import DEFAULT_CONFIG, SupervisorConfig
from hw_spec.cosign import Places
from hw_spec.dsse import SigningKey
from hw_spec.errors import InputError, refuse
from hw_spec.text import inert

DEFAULT_KEY = DEFAULT_CONFIG.with_name("report-key.pem")
DEFAULT_OUT = Path("reports/out/cutover")
REPORT, PREVIOUS, PAGE = "report.dsse.json", "previous.dsse.json", "index.html"

app = App(
    name="hw-cutover",
    help="Says whether this build may take production traffic on this host.",
    version=hw_spec.__version__,
    default_parameter=Parameter(negative=()),
)


@app.command
def report(
    *,
    config: Path | None = None,
    key: Path | None = None,
    out: Path = DEFAULT_OUT,
    reuse: Path | None = None,
    wheel: Path | None = None,
    probes: list[str] | None = None,
    knockout: Path | None = None,
    allure: Path | None = None,
    as_json: Annotated[bool, Parameter("--json")] = False,
) -> int:
    """Gather the evidence, judge it, and write a signed report and its page. Exit 0 GO, 1 NO_GO, 2 bad input.

    Args:
        config: By default /etc/humanwork-sandbox/config.toml. Without one, a development stack is probed.
        key: The key to sign with. By default /etc/humanwork-sandbox/report-key.pem, or else a one-off key.
        out: The folder for report.dsse.json and index.html. The report that was there becomes previous.dsse.json.
        reuse: Take the battery's records from this earlier report. In production mode, by default the one in --out.
        wheel: The wheel that is installed, if it is no longer where pip took it from.
        probes: A folder of your own probes, or package:NAME, to require as well as /etc/humanwork-sandbox/probes.
        knockout: The knock-out matrix's records, for the page.
        allure: The Allure report, for the page to link to.
        as_json: Print JSON.
    """
    config, key = _or_default(config, DEFAULT_CONFIG), _or_default(key, DEFAULT_KEY)
    destinations.check_folder("--out", out)
    inputs = [config, key, wheel, knockout, allure]
    if out.is_dir():
        outputs.check_page("--out", out / PAGE, [*inputs, reuse])
        for name in (REPORT, PREVIOUS):
            outputs.check("--out", out / name, inputs)
    collector = gather.Collector(config, probes or ())
    signer = files.read_key(key) if key else SigningKey()
    knockouts = html_page.read_knockouts(knockout) if knockout else []
    if collector.settings.mode == "production":
        reuse = _or_default(reuse, out / REPORT)
    earlier = _earlier_trials(reuse, [signer.public] if key else []) if reuse else None
    statement = Statement.of(collector.collect(earlier, wheel, one_off_key=not key), signer.public)
    summary = Summary.of(statement, datetime.now(UTC))
    out.mkdir(parents=True, exist_ok=True)
    # The report comes last, so that a failure leaves the earlier one.
    html_page.write(out / PAGE, summary, knockouts, allure)
    try:
        if (out / REPORT).is_file():
            files.replace(out / PREVIOUS, (out / REPORT).read_bytes())
        files.replace(out / REPORT, statement.sign(signer))
    except BaseException:
        (out / PAGE).unlink()  # it would speak for a report that is not there
        raise
    return _show(summary, as_json, report=out / REPORT, page=out / PAGE)


@app.command
def check(
    report: Path = DEFAULT_OUT / REPORT,
    /,
    *,
    trusted_key: list[str] | None = None,
    host: str | None = None,
    wheel_digest: str | None = None,
    signer: list[str] | None = None,
    probes: list[str] | None = None,
    page: Path | None = None,
    knockout: Path | None = None,
    allure: Path | None = None,
    as_json: Annotated[bool, Parameter("--json")] = False,
) -> int:
    """Verify a report's signature, verdict and age. Exit 0 GO, 1 NO_GO, 2 unreadable or tampered.

    Args:
        report: The signed report.
        trusted_key: A public key from `hw-cutover key`, or a file of them. Without one, no report is GO.
        host: Demand this host, by its name or its id.
        wheel_digest: Demand the wheel with this SHA-256.
        signer: Demand that these keys, and no others, cosigned. Give SHA256:... or NAME=SHA256:... for each signer.
        probes: Demand the probes in this folder, or package:NAME, as they are now.
        page: Write the verified report's page here. The old page is removed, even if the check fails.
        knockout: The knock-out matrix's records, for the page.
        allure: The Allure report, for the page to link to.
        as_json: Print JSON.
    """
    if page:
        outputs.check_page("--page", page, [report, knockout, allure, *map(Path, trusted_key or ())])
        # First, so that no failure, and not even a kill, leaves an old GO.
        page.unlink(missing_ok=True)
    demands = Demands.parse(host, wheel_digest, signer or [], probes or [])
    summary = Summary.of(Statement.open(report, _public_keys(trusted_key)), datetime.now(UTC), demands)
    if not page:
        return _show(summary, as_json)
    html_page.write(page, summary, html_page.read_knockouts(knockout) if knockout else [], allure)
    return _show(summary, as_json, page=page)


@app.command
def diff(
    old: Path,
    new: Path,
    /,
    *,
    trusted_key: list[str] | None = None,
    as_json: Annotated[bool, Parameter("--json")] = False,
) -> int:
    """Say what changed between two reports. Exit 0 nothing, 1 something, 2 unreadable or tampered.

    Args:
        old: The earlier report, such as previous.dsse.json.
        new: The later one.
        trusted_key: A public key from `hw-cutover key`, or a file of them. Without one, anyone may have signed.
        as_json: Print JSON.
    """
    keys = _public_keys(trusted_key)
    before, after = (Statement.open(path, keys) if keys else Statement.open_from_anyone(path) for path in (old, new))
    found = changes.between(before, after)
    if as_json:
        print(json.dumps({"authentic": bool(keys), "changes": [change.to_wire() for change in found]}, indent=2))
    else:
        print(changes.as_text(found))
        if not keys:
            print("\nAnyone could have made these reports. To verify who did, give --trusted-key.")
    return 1 if found else 0


@app.command
def cosign(
    *,
    signer: str,
    key: Path,
    file: Annotated[Path | None, Parameter(show_default="adr-022.cosign")] = None,
    adr: Path | None = None,
    amendment: bool = False,
) -> int:
    """Add your signature over ADR-022, or its amendment, to a cosign file. Read the document first: this approves it.

    Args:
        signer: Your name, as the document lists it.
        key: Your OpenSSH private key, or its public half if ssh-agent holds it.
        file: The cosign file, which is made if it is not there. With --amendment, by default adr-022a.cosign.
        adr: The document. By default the one that ships with this release.
        amendment: Sign the amendment, ADR-022a, which has a cosign file of its own.
    """
    defaults = Places.of_amendment(SupervisorConfig()) if amendment else Places.of(SupervisorConfig())
    places = dataclasses.replace(defaults, adr=adr or defaults.adr, cosign_file=file or Path(defaults.cosign_file.name))
    outputs.check("--file", places.cosign_file, [key, places.adr])
    print(inert(cosigning.add(signer, key, places)))
    return 0


@app.command(name="key")
def show_key(path: Path = DEFAULT_KEY, /) -> int:
    """Print the public half of the key that signs reports, and make the key first if there is none.

    Args:
        path: The private key.
    """
    if not os.path.lexists(path):
        destinations.check_file("PATH", path)
        files.make_key(path)
    print(files.read_key(path).public)
    return 0


def _earlier_trials(path: Path, own_key: list[str]) -> Trials:
    """The slow checks' records from an earlier report. We will sign them again, so our own key must have signed it."""
    try:
        evidence = Statement.open(path, own_key).predicate.evidence
    except InputError as error:
        advice = "Sign with the key that signed it, or move it away and qualify again"
        raise refuse("", f"the earlier records cannot be reused: {error}. {advice}") from None
    attacked = evidence.running if evidence.trials.battery.origin.at == evidence.origin.at else None
    if isinstance(attacked, Running) and attacked.foreign:
        raise refuse("", f"the earlier records cannot be reused: {attacked.foreign}. Qualify again", str(path))
    return evidence.trials


def _public_keys(given: list[str] | None) -> list[str]:
    return [key for each in given or () for key in files.public_keys(each)]


def _or_default(given: Path | None, default: Path) -> Path | None:
    return given or (default if os.path.lexists(default) else None)


def _show(summary: Summary, as_json: bool, **written: Path) -> int:
    if as_json:
        print(json.dumps(summary.as_json() | {name: str(path) for name, path in written.items()}, indent=2))
    else:
        print(summary.as_text(), *(inert(f"The {name} is {path}") for name, path in written.items()), sep="\n")
    return 0 if summary.verdict == "GO" else 1


def _answer() -> object:
    try:
        return app(exit_on_error=False)
    except CycloptsError:
        outputs.remove_page_named_in(sys.argv[1:])
        raise
    except (InputError, OSError):
        raise
    except Exception as error:
        # Python would exit 1, which means NO_GO.
        raise refuse("", f"failed unexpectedly, with no verdict: {error!r}") from None


def main() -> None:
    command.run("hw-cutover", _answer, (InputError,))
