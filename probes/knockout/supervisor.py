"""`python -m knockout.supervisor WALL SCRATCH serve ...`: hw-supervisor with that wall taken away."""

import sys
from pathlib import Path

from hw_supervisor.cli import main
from knockout.walls import WALLS

wall, scratch = sys.argv[1:3]
del sys.argv[1:3]
WALLS[wall](Path(scratch))
main()
