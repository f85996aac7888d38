"""Row functions give the same results whether their rows pass as Python values or through Arrow."""

import datetime as dt
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raystorm as rs
from raystorm import trident
from raystorm.data.schema import Schema
from raystorm.engine.user_code import value_calls
from raystorm.testing import Simulation

N = {"n": int}
PAIR = {"n": int, "text": str | None}
ZONE = dt.timezone(dt.timedelta(hours=2))


def repeat(row):
    yield from [(row.n + 1, repr(row))] * (row.n % 3)


def spoil(row):
    for value in row:
        if isinstance(value, list):
            value.append(0)


def adding(kind, function):
    return lambda s: s.each(function, emits={f"f{len(s.schema.names)}": kind})


STEPS = {
    "tuple": lambda s: s.map(lambda r: (r.n + 1, repr(r)), emits=PAIR),
    "dict": lambda s: s.map(lambda r: {"n": len(repr(r))}, emits=PAIR),
    "bare": lambda s: s.map(lambda r: rs.Emit(r.n) if r.n % 2 else len(repr(r)), emits=N),
    "generator": lambda s: s.flat_map(repeat, emits=PAIR),
    "list": lambda s: s.flat_map(lambda r: [r.n, r.n + 1] if r.n % 4 else None, emits=N),
    "filter": lambda s: s.filter(lambda r: r.n % 3),
    "peek": lambda s: s.peek(spoil),
    "optional": adding(str | None, lambda r: repr(r) if r.n % 2 else None),
    "several": adding(float, lambda r: [r.n] * (r.n % 3)),
    "time": adding(dt.datetime, lambda r: dt.datetime(2020, 1, 1, tzinfo=ZONE)),
    "mutable": adding(list[int], lambda r: [r.n]),
    "shuffle": lambda s: s.shuffle(),
}


def run(steps, *, collect_all=False, rows=range(12), **keywords):
    """A stream that is collected has to be in Arrow, so `collect_all` breaks every chain."""
    app = trident.Topology("t", **keywords)
    streams = [app.stream(list(rows), emits=N)]
    for step in steps:
        streams.append(step(streams[-1]))
    collect = streams if collect_all else streams[-1:]
    with Simulation(app, collect=collect, raise_errors=False) as simulation:
        simulation.drain()
        return simulation.output(streams[-1])


@settings(max_examples=40)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=5))
def test_a_chain_agrees_with_its_steps_taken_apart(names):
    steps = [STEPS[name] for name in names]
    assert run(steps) == run(steps, collect_all=True)


@pytest.mark.parametrize("parallelism", [1, 2])
def test_only_the_last_function_writes_arrow_though_shuffles_lie_between(monkeypatch, parallelism):
    written, write = Counter(), Schema.packed_to_batch

    def counted(schema, packed):
        written[schema.names] += len(packed)
        return write(schema, packed)

    monkeypatch.setattr(Schema, "packed_to_batch", counted)
    steps = [lambda s, f=f: s.shuffle().map(lambda r: r[0] + 1, emits={f: int}) for f in "abc"]
    assert sorted(run(steps, parallelism=parallelism)) == [(n + 3,) for n in range(12)]
    assert [written[f,] for f in "abc"] == [0, 0, 12]


def test_output_goes_on_in_parts_once_it_is_large(monkeypatch):
    monkeypatch.setattr(value_calls, "MAX_BUFFERED_ROWS", 2)
    steps = [STEPS["several"], STEPS["filter"], STEPS["generator"]]
    assert run(steps) == run(steps, collect_all=True)


def test_a_failed_call_is_made_again_alone():
    calls, failures = [], [ValueError] * 2

    def first(row):
        calls.append(row.n)
        return row.n

    def second(row):
        yield row.n
        if row.n == 1 and failures:
            raise failures.pop()

    steps = [lambda s: s.map(first), lambda s: s.flat_map(second)]
    assert run(steps, rows=range(3)) == [(0,), (1,), (2,)]
    assert calls == [0, 1, 2]


@pytest.mark.parametrize(
    "bad", [lambda: 1 // 0, lambda: "text", lambda: 1 << 63, lambda: None, sys.exit]
)
def test_an_error_names_the_step_and_the_row_that_it_was_given(bad):
    steps = [
        lambda s: s.map(lambda r: r.n + 100),
        lambda s: s.map(lambda r: bad() if r.n == 105 else r.n, name="middle"),
        lambda s: s.map(lambda r: 0),
    ]
    with pytest.raises(rs.TopologyError, match=r"(?s)'middle' gave up.*Row\(n=105\)"):
        run(steps, max_tries=2)


def test_a_dead_letter_leaves_the_other_rows_their_own_fields():
    steps = [
        lambda s: s.each(lambda r: 6 // (r.n - 1), emits={"q": int}, on_error="dead_letter"),
        lambda s: s.filter(lambda r: True),
    ]
    assert run(steps, rows=range(4)) == [(0, -6), (2, 6), (3, 3)]
