"""Takes the commands out of docs/deploy.md, so that the lab proves the page that operators follow."""

import re
import sys
from pathlib import Path


def write_steps(page: Path, folder: Path) -> None:
    """One script for each section that has commands: `## Prepare the disk` becomes prepare-the-disk.sh."""
    folder.mkdir()
    for section in page.read_text().split("\n## ")[1:]:
        title, _, body = section.partition("\n")
        if blocks := re.findall(r"^```sh\n(.*?)^```$", body, re.DOTALL | re.MULTILINE):
            (folder / f"{title.lower().replace(' ', '-')}.sh").write_text("".join(blocks))


if __name__ == "__main__":
    write_steps(Path(sys.argv[1]), Path(sys.argv[2]))
