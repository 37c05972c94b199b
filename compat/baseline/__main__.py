"""Makes the released build write compat/samples again."""

import sys
import tempfile
from pathlib import Path

from baseline import ROOT, builds

if not builds.is_in_history():
    sys.exit(f"The git history lacks the released commit {builds.COMMIT}. Use a full clone.")
with tempfile.TemporaryDirectory(prefix="hw-released-", dir="/var/tmp") as folder:
    Path(folder).chmod(0o755)  # the battery's control runs its Python as another user
    builds.released(Path(folder)).output("python", "-m", "baseline.write_samples", cwd=ROOT / "compat")
