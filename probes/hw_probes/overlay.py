"""The manifest overlay that gives the adversaries a runtime. Production refuses it."""

import json
import shutil
from pathlib import Path

import hw_adversaries
from hw_probes.internet import PORT
from hw_probes.netns import OUTSIDE

RUNTIME = "adversaries"
_OVERLAY = """overlayVersion = 1

[runtimes.{runtime}]
binds = [{place}]
path = [{place}]
programs = ["adversary"]
egress = {{ hosts = ["*.decoy.test"], ports = [{port}], allowRanges = ["{site}/32"] }}
"""


def install(folder: Path) -> Path:
    """Writes the adversary and the overlay into `folder`, and returns the overlay's path."""
    programs = folder.resolve() / "bin"
    programs.mkdir(parents=True, exist_ok=True)
    # The twin is as executable as the adversary, but is not on the allowlist.
    for name in ("adversary", "twin"):
        shutil.copyfile(hw_adversaries.PROGRAM, programs / name)
    overlay = folder / "overlay.toml"
    overlay.write_text(_OVERLAY.format(runtime=RUNTIME, place=json.dumps(str(programs)), port=PORT, site=OUTSIDE))
    for path in (folder, programs, *programs.iterdir()):
        path.chmod(0o755)
    overlay.chmod(0o644)
    return overlay
