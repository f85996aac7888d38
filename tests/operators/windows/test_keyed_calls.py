"""A failed call of a keyed function is undone, and made again where it stands."""

from dataclasses import dataclass

import pytest

import raystorm as rs
from raystorm import trident
from raystorm.testing import Simulation


def run(function, **options):
    """The function's output, and how often the step before it was called."""
    app, earlier = trident.Topology("t"), []
    rows = app.stream([("k", n) for n in range(4)], emits={"key": str, "n": int})
    rows = rows.peek(lambda row: earlier.append(row))
    result = rows.group_by("key").process(function, emits={"seen": list[int]}, **options)
    with Simulation(app, collect=[result], raise_errors=False) as simulation:
        simulation.drain()
        return [row.seen for row in simulation.output(result)], len(earlier)


@pytest.mark.parametrize(("padding", "upstream_calls"), [(0, 4), (5_000_000, 8)])
def test_a_change_in_place_is_undone(padding, upstream_calls):
    @dataclass
    class Seen:
        numbers: list
        padding: bytes

    failures = [ValueError] * 3

    def remember(row, state):
        state.value = state.value or Seen([], bytes(padding))
        state.value.numbers.append(row.n)
        yield (list(state.value.numbers),)
        if row.n == 2 and failures:
            raise failures.pop()

    assert run(remember) == ([[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]], upstream_calls)


def test_a_bad_row_stops_the_topology_after_its_own_tries():
    calls = []

    def divide(row, state):
        calls.append(row.n)
        state.value = 1 // (2 - row.n)

    with pytest.raises(rs.TopologyError, match=r"(?s)'divide' gave up on a row after 5.*n=2"):
        run(divide)
    assert calls == [0, 1, 2, 2, 2, 2, 2]


def test_the_row_that_leaves_a_value_of_the_wrong_type_is_named():
    def spoil(row, state):
        state.value = [*(state.value or []), "text" if row.n == 1 else row.n]

    with pytest.raises(rs.TopologyError, match=r"(?s)'spoil' gave up on a row.*n=1"):
        run(spoil, keeps=list[int])


def test_a_timer_is_tried_again_too():
    failures = [ValueError] * 2

    class Report(trident.KeyedFunction):
        def process(self, row, state):
            state.value = [row.n]
            state.set_timer(1)

        def on_timer(self, name, state):
            state.value.append(-1)
            if failures:
                raise failures.pop()
            yield (state.value,)

    assert run(Report(), clock="processing") == ([[3, -1]], 4)
