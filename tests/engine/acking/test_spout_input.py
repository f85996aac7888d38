"""What generators and sources of the user's own give, all of which must arrive."""

from dataclasses import dataclass

import pytest

import raystorm as rs
from raystorm.testing import Simulation


@dataclass
class Pair:
    n: int
    tags: list[int]


def output_of(spout, emits):
    rows = rs.Topology("t").spout(spout, emits=emits)
    with Simulation(rows.topology, collect=[rows], raise_errors=False) as simulation:
        simulation.advance(30)
        return simulation.output(rows)


def test_rows_of_every_form_keep_their_order_and_the_values_that_they_were_given():
    def rows():
        tags = []
        for n in range(12):
            tags[:] = [n]
            yield [{"tags": tags, "n": n}, Pair(n, tags), (n, tags), rs.Emit((n, tags))][n % 4]

    assert output_of(rows, Pair) == [(n, [n]) for n in range(12)]


@pytest.mark.parametrize(
    ("bad", "why"), [({"a": 1, "c": 2}, "'c' is not declared"), ({"a": 1, "b": "2"}, "'b' is decl")]
)
def test_a_bad_dict_after_good_ones_is_refused(bad, why):
    def rows():
        yield from [{"a": 1, "b": 2}] * 3
        yield bad

    with pytest.raises(rs.TopologyError, match=f"cannot emit.*field {why}"):
        output_of(rows, {"a": int, "b": int})


class ClosedShard(rs.Source):
    """It is listed only at first, and its reader is not always ready."""

    emits, bounded = {"n": int}, False

    def partitions(self):
        return [] if hasattr(self, "is_open") else ["shard"]

    def open(self, partition, position):
        self.is_open = True
        return Hesitant()


class Hesitant(rs.Reader):
    reads = 0

    def read(self, max_rows, until=None):
        self.reads += 1
        if self.reads % 20 or self.reads > 400:
            return None
        self.position = self.reads
        return [self.reads]


def test_a_partition_that_is_no_longer_listed_is_read_to_its_end():
    assert output_of(ClosedShard(), None) == [(n,) for n in range(20, 401, 20)]
