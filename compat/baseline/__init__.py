"""The released build, and what it offered and stored. docs/compatibility.md says how later code is held to it."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "compat" / "samples"
