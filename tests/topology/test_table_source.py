"""Rows in memory, over several runs on one space."""

import hashlib
import shlex
from unittest.mock import patch

import pyarrow as pa
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import raystorm as rs
from raystorm import trident
from raystorm.cli.main import main
from raystorm.space.positions import StoredPositions
from raystorm.testing import Simulation
from raystorm.topology import table_source
from raystorm.topology.table_source import TableSource


def total(space, numbers, check=lambda row: True):
    app = trident.Topology("t", max_tries=1)
    checked = app.stream(numbers, name="in", emits={"n": int}).filter(check, name="check")
    state = checked.persistent_aggregate("total", n=trident.Sum("n"))
    with Simulation(app, space=space) as simulation:
        simulation.drain()
        return simulation.state(state).rows()[0].n


def emitted(space, numbers):
    topology = rs.Topology("t")
    stream = topology.spout(numbers, name="in", emits={"n": int})
    with Simulation(topology, space=space) as simulation:
        simulation.drain()
        return [row.n for row in simulation.output(stream)]


@pytest.mark.parametrize("partition_bytes", [20, 1000])
def test_rows_added_at_the_end_count_once(tmp_path, partition_bytes):
    with patch.object(table_source, "_PARTITION_BYTES", partition_bytes):
        totals = [total(tmp_path / "a", range(n)) for n in (3, 3, 10, 11)]
        runs = [emitted(tmp_path / "b", range(n)) for n in (0, 3, 3, 10)]
    assert totals == [3, 3, 45, 55]
    assert runs == [[], [0, 1, 2], [], [3, 4, 5, 6, 7, 8, 9]]


@pytest.mark.parametrize("changed", [[1, 2], [1, 5, 3], [0, 1, 2, 3], [7, 8, 9]])
def test_any_other_change_is_refused_until_the_source_is_reset(tmp_path, changed):
    total(tmp_path, [1, 2, 3])
    with pytest.raises(rs.SpaceError, match="rows 1 to 3 are not those") as refusal:
        total(tmp_path, changed)
    reset = shlex.split(str(refusal.value).rpartition(": raystorm ")[2])
    assert CliRunner().invoke(main, reset, "y\n").exit_code == 0
    assert total(tmp_path, changed) == 6 + sum(changed)


def test_rows_that_never_committed_can_be_mended(tmp_path):
    total(tmp_path, [1])
    with pytest.raises(ZeroDivisionError):
        total(tmp_path, [1, 0, 3], lambda row: bool(1 / row.n))
    assert total(tmp_path, [1, 2, 3]) == 6


@pytest.mark.parametrize(("read", "now", "rest"), [(2, 3, [2]), (3, 5, [3, 4])])
def test_a_position_of_the_first_release_resumes(tmp_path, read, now, rest):
    batch = pa.record_batch({"n": [0, 1, 2]})
    name = f"{hashlib.sha1(batch.serialize()).hexdigest()[:16]}#0"
    StoredPositions(rs.Space(tmp_path).records, "t", resumes=True).store("in", {name: read})
    with pytest.raises(rs.SpaceError, match="do not start with"):
        emitted(tmp_path, [9, 1, 2, 3])
    assert emitted(tmp_path, range(now)) == rest
    assert emitted(tmp_path, range(now + 1)) == [now]


FIELDS = {"n": int | None, "ok": bool | None, "text": str | None, "tags": list[bool | None] | None}
VALUES = st.integers(0, 9), st.booleans(), st.text(max_size=3), st.lists(st.none() | st.booleans())
ROWS = st.lists(st.tuples(*(st.none() | values for values in VALUES)), min_size=1, max_size=12)


@settings(max_examples=40)
@given(ROWS, ROWS, st.integers(1, 20))
def test_a_partitions_name_depends_on_its_rows_alone(first, added, chunk_rows):
    [name] = TableSource(first, FIELDS).partitions()
    whole = pa.table(rs.Schema.of(FIELDS).rows_to_batch(first + added))
    chunked = pa.Table.from_batches(whole.to_batches(chunk_rows))
    assert TableSource(chunked, FIELDS).partitions_after({name: 1})[0] == name
