"""Builds what the checks install: wheels, the Debian package, images, and the lab's payload. It is not shipped."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"
DIST = ROOT / "dist"
