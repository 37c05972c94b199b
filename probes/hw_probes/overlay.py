"""The manifest overlay that gives the adversaries a runtime. Production refuses it."""

import json
import shutil
from pathlib import Path

import hw_adversaries

RUNTIME = "adversaries"


def install(folder: Path) -> Path:
    """Writes the adversary and the overlay into `folder`, and returns the overlay's path."""
    programs = folder.resolve() / "bin"
    programs.mkdir(parents=True, exist_ok=True)
    # The twin is as executable as the adversary, but is not on the allowlist.
    for name in ("adversary", "twin"):
        shutil.copyfile(hw_adversaries.PROGRAM, programs / name)
    overlay = folder / "overlay.toml"
    place = json.dumps([str(programs)])
    overlay.write_text(
        f'overlayVersion = 1\n\n[runtimes.{RUNTIME}]\nbinds = {place}\npath = {place}\nprograms = ["adversary"]\n'
    )
    for path in (folder, programs, *programs.iterdir()):
        path.chmod(0o755)
    return overlay
