"""`python -m hw_probes.lab PAYLOAD RESULTS`, as root. `nox -s lab` prepares the payload.

Without arguments, it only builds the guest's base system.
"""

import os
import sys
import tempfile
from pathlib import Path

from hw_probes.lab import image, machine

CACHE = Path("/var/cache/humanwork-sandbox-lab")
_SECONDS = 60 * 60


def main(payload: Path, results: Path) -> int:
    base = image.base_system(CACHE)
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        print("lab: installing this build into the guest", flush=True)
        built = image.assemble(base, payload, Path(work))
        print("lab: booting", flush=True)
        machine.boot(built, Path(work), results, _SECONDS)
    owner = results.stat()
    for path in results.rglob("*"):
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
    if not (results / "status").exists():
        print(f"lab: the guest did not finish; see {results}/console.log")
        return 1
    return int((results / "status").read_text())


os.umask(0o022)
if sys.argv[1:]:
    sys.exit(main(*map(Path, sys.argv[1:])))
image.base_system(CACHE)
