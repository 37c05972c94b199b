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
from hw_reports import cosigning, files, gather
from hw_reports import page as html_page
from hw_reports.evidence import Running, Trials
from hw_reports.statement import Statement
from hw_reports.summary import Summary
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
        knockout: The knock-out matrix's records, for the page.
        allure: The Allure report, for the page to link to.
        as_json: Print JSON.
    """
    collector = gather.Collector(_or_default(config, DEFAULT_CONFIG))
    key = _or_default(key, DEFAULT_KEY)
    signer = files.read_key(key) if key else SigningKey()
    knockouts = html_page.read_knockouts(knockout) if knockout else []
    if collector.settings.mode == "production":
        reuse = _or_default(reuse, out / REPORT)
    earlier = _earlier_trials(reuse, [signer.public] if key else []) if reuse else None
    out.mkdir(parents=True, exist_ok=True)
    if not os.access(out, os.W_OK):
        raise refuse("--out", f"you may not write to {out}; name another folder")
    statement = Statement.of(collector.collect(earlier, wheel, one_off_key=not key), signer.public)
    summary = Summary.of(statement, datetime.now(UTC))
    # The report comes last, so that a failure leaves the earlier one.
    html_page.write(out / PAGE, summary, knockouts, allure)
    if (out / REPORT).is_file():
        files.replace(out / PREVIOUS, (out / REPORT).read_bytes())
    files.replace(out / REPORT, statement.sign(signer))
    return _show(summary, as_json, report=out / REPORT, page=out / PAGE)


@app.command
def check(
    report: Path = DEFAULT_OUT / REPORT,
    /,
    *,
    trusted_key: list[str] | None = None,
    page: Path | None = None,
    knockout: Path | None = None,
    allure: Path | None = None,
    as_json: Annotated[bool, Parameter("--json")] = False,
) -> int:
    """Verify a report's signature, verdict and age. Exit 0 GO, 1 NO_GO, 2 unreadable or tampered.

    Args:
        report: The signed report.
        trusted_key: A public key from `hw-cutover key`, or a file of them. Without one, no report is GO.
        page: Write the verified report's page here.
        knockout: The knock-out matrix's records, for the page.
        allure: The Allure report, for the page to link to.
        as_json: Print JSON.
    """
    trusted = [key for given in trusted_key or () for key in files.public_keys(given)]
    summary = Summary.of(Statement.open(report, trusted), datetime.now(UTC))
    if not page:
        return _show(summary, as_json)
    html_page.write(page, summary, html_page.read_knockouts(knockout) if knockout else [], allure)
    return _show(summary, as_json, page=page)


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
    print(inert(cosigning.add(signer, key, places)))
    return 0


@app.command(name="key")
def show_key(path: Path = DEFAULT_KEY, /) -> int:
    """Print the public half of the key that signs reports, and make the key first if there is none.

    Args:
        path: The private key.
    """
    if not os.path.lexists(path):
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


def _or_default(given: Path | None, default: Path) -> Path | None:
    return given or (default if os.path.lexists(default) else None)


def _show(summary: Summary, as_json: bool, **written: Path) -> int:
    if as_json:
        print(json.dumps(summary.as_json() | {name: str(path) for name, path in written.items()}, indent=2))
    else:
        print(summary.as_text(), *(inert(f"The {name} is {path}") for name, path in written.items()), sep="\n")
    return 0 if summary.verdict == "GO" else 1


def main() -> None:
    try:
        sys.exit(app(exit_on_error=False))
    except CycloptsError:
        sys.exit(2)
    except (InputError, OSError) as error:
        print(f"hw-cutover: {inert(str(error))}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        # Python would exit 1, which means NO_GO.
        print(f"hw-cutover: failed unexpectedly, with no verdict: {inert(repr(error))}", file=sys.stderr)
        sys.exit(2)
