"""What a checkout offers in its files: the names that its manual gives, and its evidence fixtures."""

import hashlib
import re
from pathlib import Path

#: The pages whose tables begin each row with a blocker, a violation's code or an alert.
_PAGES_WITH_NAMES = ("blockers.md", "cutover.md", "evidence.md", "operations.md")
_PRODUCT = ("spec/hw_*", "supervisor/hw_*", "worker/hw_*", "reports/hw_*", "probes/hw_probes", "supervisor/deploy")


def documented_names(root: Path) -> list[str]:
    """The variables, headers, blockers, violations, alerts and probes that the manual and the code share."""
    pages = {path.name: path.read_text() for path in root.glob("docs/*.md")}
    names = set(re.findall(r"\b(?:SANDBOX_|HUMANWORK_|HW_|X-Humanwork-)\w+", "".join(pages.values())))
    cells = [cell for page in _PAGES_WITH_NAMES for cell in re.findall(r"^\|([^|]*)\|", pages[page], re.MULTILINE)]
    cells += re.findall(r"([^|]*)\|$", pages["guarantees.md"], re.MULTILINE)
    names |= set(re.findall(r"`([\w-]+)`", "".join(cells)))
    return sorted(names & words_in_the_product(root))


def words_in_the_product(root: Path) -> set[str]:
    paths = [path for pattern in _PRODUCT for path in root.glob(f"{pattern}/**/*") if path.is_file()]
    sources = [path for path in paths if path.suffix not in (".md", ".pyc") and path.parent.name != "bin"]
    text = "\n".join(path.read_text(errors="replace") for path in sources)
    return {*re.findall(r"[\w-]+", text), *re.findall(r"\w+", text)}


def fixture_hashes(root: Path) -> dict[str, str]:
    """One hash for each case. A checkout may have converted the line ends."""
    return {
        case.name: hashlib.sha256("".join(path.read_text() for path in sorted(case.iterdir())).encode()).hexdigest()[
            :16
        ]
        for case in sorted((root / "evidence-fixtures").iterdir())
        if case.is_dir()
    }
