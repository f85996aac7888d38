"""Made `format_2.tar.gz`, a space that every later release must open. Never make it again.

It holds what `format_1.py` stores, as this format stores it.
"""

import tarfile
import tempfile
from pathlib import Path

import format_1

ARCHIVE = Path(__file__).with_suffix(".tar.gz")

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "x:gz") as archive:
        format_1.make(Path(scratch))
        archive.add(Path(scratch, "space"), "space")
