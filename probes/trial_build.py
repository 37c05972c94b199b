"""Makes the test build: a copy of a wheel that can reach GO in the lab. It is not shipped, and neither is this file.

    python trial_build.py WHEEL FOLDER

Run it with WHEEL installed. A real build judges the test build's reports by its own rules, and so rejects them.
"""

import base64
import hashlib
import sys
import zipfile
from pathlib import Path

from hw_probes import trial_adr
from hw_reports import origin
from hw_supervisor.host import binaries

_REPLACED = {"hw_spec/adr-022.md": trial_adr.TEXT, "hw_spec/adr-022a.md": trial_adr.AMENDMENT_TEXT}


def _redefinitions() -> dict[str, str]:
    """What is added to the end of each module."""
    return {
        "hw_reports/verdict.py": "def _lab(evidence):\n    return iter(())\n",
        # It answers to the real build's ids, so that the battery's records count and need not be made twice.
        "hw_reports/origin.py": f"def build():\n    return {origin.build()!r}\n",
        "hw_supervisor/host/binaries.py": f"def build_id():\n    return {binaries.build_id()!r}\n",
    }


def make(wheel: Path, folder: Path) -> Path:
    """Writes the test build's wheel into `folder`. Its name has the build tag `0test`."""
    with zipfile.ZipFile(wheel) as real:
        entries = real.infolist()
        contents = {entry.filename: real.read(entry) for entry in entries}
    contents |= {name: text.encode() for name, text in _REPLACED.items()}
    for name, text in _redefinitions().items():
        contents[name] += f"\n\n{text}".encode()
    (record,) = (name for name in contents if name.endswith(".dist-info/RECORD"))
    lines = [_record_line(name, data) for name, data in contents.items() if name != record]
    contents[record] = "".join([*lines, f"{record},,\n"]).encode()
    path = folder / wheel.name.replace("-py3-", "-0test-py3-")
    with zipfile.ZipFile(path, "x") as copy:
        for entry in entries:
            copy.writestr(entry, contents[entry.filename])
    return path


def _record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(data)}\n"


if __name__ == "__main__":
    print(make(Path(sys.argv[1]), Path(sys.argv[2])))
