import os
import subprocess
import sys
import tempfile

import raystorm as rs

KILLED = """
import os, raystorm as rs
space = rs.temporary_space()
space.stream("s", {"n": int}).write(1)
os._exit(9)
"""


def test_a_temporary_space_is_removed_once_its_owner_is_dead_and_no_sooner(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    mine = rs.temporary_space()
    mine.stream("s", {"n": int}).write(1)
    named = rs.Space(tmp_path / "raystorm-space-named")
    named.stream("s", {"n": int}).write(1)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", KILLED], env=environment, check=False)
    assert len(list(tmp_path.iterdir())) == 3
    new = rs.temporary_space()
    assert set(map(str, tmp_path.iterdir())) == {each.location for each in (mine, named, new)}
    assert list(mine.stream("s").rows()) == [(1,)]
