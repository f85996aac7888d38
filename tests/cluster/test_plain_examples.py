"""The examples of spouts and bolts run as they are printed."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("example", "start"),
    [("word_count.py", "the 4\ncow 1\n"), ("reliable_sink.py", "1000 250000\n")],
)
def test_an_example_prints_its_answer(example, start, capsys):
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    assert capsys.readouterr().out.startswith(start)
