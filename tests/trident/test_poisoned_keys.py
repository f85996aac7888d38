"""One key whose value cannot be worked out harms no other."""

from decimal import Decimal
from unittest.mock import patch

import pytest

import raystorm as rs
from raystorm import trident
from raystorm.data import overflow
from raystorm.testing import Simulation


class Capped(trident.Combiner):
    returns = int

    def init(self, row):
        return row.n

    def combine(self, left, right):
        if left + right >= 2**63:
            raise OverflowError("over the cap")
        return left + right


def run(space, kind, aggregator, *transactions):
    app = trident.Topology("t")
    fields = {"k": int, "n": kind}
    inlet = rs.Space(space).stream("in", fields)
    stream = app.stream(rs.SpaceStream("in", fields, follow=True), name="in")
    state = stream.group_by("k").persistent_aggregate("s", total=aggregator, rows=trident.Count())
    app.drpc("get", k=int).state_query(state, "k")
    with Simulation(app, space=space, raise_errors=False) as sim:
        for rows in transactions:
            inlet.write(rows)
            sim.advance(1)
        sim.advance(20)
        return sim.call_together("get", [0, 1])


@pytest.mark.parametrize(
    ("kind", "aggregator", "half"),
    [
        (int, trident.Sum("n"), 2**62),
        (int, trident.Sum("n"), -(2**62) - 1),
        (Decimal, trident.Sum("n"), Decimal(6 * 10**19)),
        (int, Capped(), 2**62),
    ],
)
def test_what_would_overflow_a_stored_value_is_not_committed(tmp_path, kind, aggregator, half):
    run(tmp_path, kind, aggregator, [(0, half), (1, half)])
    with pytest.raises(rs.TopologyError, match=r"does not fit.*'k': 0|over the cap"):
        run(tmp_path, kind, aggregator, [(2, 1), (0, half)])
    assert rs.Space(tmp_path).state("t", "s").to_dict() == {0: (half, 1), 1: (half, 1)}


def test_a_sum_that_has_overflowed_reads_as_none_until_it_fits_again(tmp_path, caplog):
    total = trident.Sum("n")
    with patch.object(overflow, "peak", return_value=0.0):
        run(tmp_path, int, total, [(0, 2**62)], [(0, 2**62)])
    others = [(k, 1) for k in range(1, 400)]
    answers = run(tmp_path, int, total, *[others] * 20, [(0, 1)])
    assert answers == [[(0, None, 3)], [(1, 20, 20)]]
    state = rs.Space(tmp_path).state("t", "s")
    assert state.to_dict() == {0: (None, 3)} | dict.fromkeys(range(1, 400), (20, 20))
    assert "'total' does not fit its type, and reads as None, for [{'k': 0}]" in caplog.text
    run(tmp_path, int, total, [(0, -2)])
    assert state.get(0) == (0, 2**63 - 1, 4)
