"""Made `format_1_encodings.tar.gz` with 0.1.0. Never make it again.

That release counted positions in a file's own bytes, and cut any plain file into segments.
"""

import shutil
import tarfile
from pathlib import Path

import raystorm as rs
from raystorm import trident
from raystorm.testing import Simulation

ARCHIVE = Path(__file__).with_suffix(".tar.gz")
#: The space holds paths that start with this.
HOME = Path("/tmp/raystorm-format-1")
#: In UTF-16, the lines after it are in a file's second segment.
PADDING = "-" * (4 << 20)
#: By file, its encoding and the text that was read.
FILES = {
    "wide.log": ("utf-16", f"één\n{PADDING}\ntwee\n"),
    "latin.log": ("latin-1", "café\nthé\n"),
    "empty.log": ("latin-1", ""),
}


def counting(home):
    app = trident.Topology("count")
    lines = app.stream(rs.TextFiles(home / "in/*.log", encoding="latin-1"), name="lines")
    short = lines.filter(lambda row: row.line != PADDING)
    short.group_by("line").persistent_aggregate("counts", count=trident.Count())
    return app


if __name__ == "__main__":
    (HOME / "in").mkdir(parents=True)
    for name, (encoding, text) in FILES.items():
        (HOME / "in" / name).write_text(text, encoding)
    with Simulation(counting(HOME)) as simulation:
        simulation.drain()
        simulation.space.back_up(HOME / "space")
    with tarfile.open(ARCHIVE, "x:gz") as archive:
        for path in sorted(HOME.iterdir()):
            archive.add(path, path.name)
    shutil.rmtree(HOME)
