"""Rows with a key and a time, and a topology that counts them in windows."""

from functools import partial

import raystorm as rs
from raystorm import testing, trident
from raystorm.trident import Count

NOW = 1_700_000_000
ROW = {"key": str, "time": int}
Simulation = partial(testing.Simulation, start_time=NOW)


class Topic(rs.Source):
    """An input that outlasts the tasks, and that the test adds to. It is endless by default."""

    emits, replay, bounded = ROW, "transactional", False

    def __init__(self, *partitions):
        self.rows = {name: [] for name in partitions}

    def __deepcopy__(self, memo):
        return self

    def partitions(self):
        return list(self.rows)

    def open(self, partition, position):
        return TopicReader(self.rows[partition], position, self.bounded)


class TopicReader(rs.Reader):
    def __init__(self, rows, position, bounded):
        self.rows, self.position, self.bounded = rows, position, bounded

    def read(self, max_rows, until=None):
        start = self.position or 0
        self.position = min(start + max_rows, until or len(self.rows)) or None
        self.ended = self.bounded and (self.position or 0) == len(self.rows)
        return self.rows[start : self.position or 0]


def counted(window, source=(), *, emits=ROW, lag_s=0, early_s=None, at_end=None, **limits):
    app = trident.Topology("t", parallelism=2, at_end=at_end)
    events = app.stream(source, name="in", emits=emits).event_time("time", lag_s=lag_s, **limits)
    counts = events.group_by("key").window(window, early_s=early_s).aggregate(n=Count())
    return app, counts, events.late


def drained(app, *streams, **options):
    with Simulation(app, collect=streams, **options) as sim:
        sim.drain()
    return [sorted(sim.output(stream)) for stream in streams]


def at(*times, key="a"):
    return [(key, time) for time in times]
