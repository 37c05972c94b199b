"""`python -m hw_probes.lab SYSTEM PAYLOAD RESULTS`, as root. The lab's nox sessions prepare the payload.

With SYSTEM alone, it only builds that guest's base system.
"""

import os
import sys
import tempfile
from pathlib import Path

from hw_probes.lab import image, machine
from hw_probes.lab.systems import SYSTEMS, System

CACHE = Path("/var/cache/humanwork-sandbox-lab")
_SECONDS = 60 * 60


def main(system: System, payload: Path, results: Path) -> int:
    base = image.base_system(system, CACHE)
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        print("lab: installing this build into the guest", flush=True)
        built = image.assemble(system, base, payload, Path(work))
        print("lab: booting", flush=True)
        machine.boot(system, built, Path(work), results, _SECONDS)
    owner = results.stat()
    for path in results.rglob("*"):
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
    if not (results / "status").exists():
        print(f"lab: the guest did not finish; see {results}/console.log")
        return 1
    return int((results / "status").read_text())


os.umask(0o022)
if sys.argv[2:]:
    sys.exit(main(SYSTEMS[sys.argv[1]], *map(Path, sys.argv[2:])))
image.base_system(SYSTEMS[sys.argv[1]], CACHE)
