"""Windows of the present, over reruns and idle writers.

No row is out of order by more than the lag, so each must be counted, however long it is held back.
"""

import dataclasses
import math
from collections import Counter

import raystorm as rs
from raystorm import trident
from raystorm.data import batches
from raystorm.engine.messages import Output
from raystorm.space.transaction_log import TopologyRecords
from raystorm.trident import Count, Sliding, Sum, Tumbling

from .chaos import require
from .model import Log, Model

IN_ORDER = "no row that is in order is late"
# Longer than a stall, which would make one writer seem slower than the others.
_IDLE_S = 2
# Times are multiples of this, so that floats hold them exactly.
_TICK_S = 0.25


class TimedModel(Model):
    def __init__(self, chaos):
        super().__init__(chaos)
        choose = self.choose
        self.resizable = ["log", "window"]
        self.rows = {writer: [] for writer in "pqr"[: choose.randint(1, 3)]}
        self.flushed_at = dict.fromkeys(self.rows, self.wall_time - 2)
        self.replays = choose.choice(["transactional", "longer", "shorter"])
        self.lag_s = choose.choice([0, 0, 1])
        self.windows = [choose.choice([(1, 1), (4, 4), (3, 1), (3, 2)])]
        if choose.random() < 0.4:
            self.windows.append((5, 5))
            self.parts.append("window of windows")
        self.follows = choose.random() < 0.5
        self.log = TopologyRecords(chaos.store, "timed")
        self.results, self.positions = Counter(), {}

    @property
    def wall_time(self):
        return self.chaos.start_time + self.chaos.now

    def build(self, space):
        """Each run has its own numbers of tasks."""
        if not self.follows:
            self._flush(*self.rows)
        app = trident.Topology("timed", max_pending=self.choose.randint(1, 3))
        source = Log(self.chaos, self.rows, {"k": int, "time": float}, self.replays, lambda _: None)
        source.bounded = not self.follows
        rows = app.stream(source, name="log", parallelism=self.choose.randint(1, 2))
        events = rows.event_time("time", lag_s=self.lag_s, idle_s=_IDLE_S)
        window = events.group_by("k").window(Sliding(*self.windows[0]), parallelism=self.tasks())
        counts = window.aggregate(n=Count())
        for length, _ in self.windows[1:]:
            ends = counts.project("k", "n", last="end").group_by("k")
            counts = ends.window(Tumbling(length), name="outer").aggregate(n=Sum("n"))
        self.late = events.late.label
        self.graph = app.build(space=space, collect=(counts, events.late))
        return dataclasses.replace(self.graph, started_at=self.wall_time)

    def feed(self, space):
        if self.follows:
            self.parts.append("idle writers")
            for writer in list(self.rows) * 2:
                self.chaos.wait(_IDLE_S + 1)
                self.chaos.aim_anew()
                self._flush(writer)
                self.chaos.run_until(self._has_read_all, "read what was flushed")
            self._rerun(space, after_s=0)

    def on_drained(self, space):
        for _ in range(self.choose.randint(1, 3)):
            self._rerun(space, after_s=self.choose.choice([0, 1, 3]))
            self.chaos.run_until(lambda: self.chaos.has_reached(rs.Status.DRAINED), "drain")
        # The writers are done, and in the last run all their windows lie in the past.
        self.flushed_at = dict.fromkeys(self.rows, math.inf)
        self._rerun(space, after_s=60)
        self.chaos.run_until(lambda: self.chaos.has_reached(rs.Status.DRAINED), "drain")

    def on_stopped(self, space):
        expected = self._expected()
        require(self.results == expected, "each window has its rows", self.results, expected)

    def on_write(self, author, what):
        if what == "a commit":
            self.positions = self.log.progress().positions.get("log", {})

    def on_event(self, event):
        if isinstance(event, Output):
            schema = self.graph.collected[event.label]
            for payload in event.payloads:
                rows = list(map(tuple, schema.rows(batches.decode(payload, schema.arrow))))
                require(event.label != self.late or not rows, IN_ORDER, rows)
                self.results.update(rows)

    def on_failure(self, error):
        require("an earlier run closed" not in str(error), IN_ORDER, error)

    def _rerun(self, space, after_s):
        chaos = self.chaos
        chaos.end_run()
        if not self.follows:
            past = chaos.graph.started_at - self.lag_s
            missing = [each for each in self._expected() - self.results if each[2] <= past]
            require(not missing, "an end closes the past", missing)
        chaos.start_time += after_s
        self.follows = False
        self.parts.append("rerun")
        chaos.aim_anew()
        chaos.start_run(self.build(space))

    def _flush(self, *writers):
        """Add the rows that each has made since it last did so."""
        for writer in writers:
            while self.flushed_at[writer] < self.wall_time:
                if self.choose.random() < 0.3:
                    time = self.flushed_at[writer] - self.choose.choice([0, self.lag_s])
                    self.rows[writer].append((self.choose.randrange(2), time))
                self.flushed_at[writer] += _TICK_S

    def _has_read_all(self):
        return all(self.positions.get(name, 0) == len(rows) for name, rows in self.rows.items())

    def _expected(self):
        timed = [(k, time, 1) for rows in self.rows.values() for k, time in rows]
        for length, slide in self.windows:
            counts = Counter()
            for k, time, n in timed:
                for start in range(int(time // slide * slide), int(time - length), -slide):
                    counts[k, start, start + length] += n
            timed = [(k, end - _TICK_S, n) for (k, _, end), n in counts.items()]
        return Counter((*window, n) for window, n in counts.items())
