"""What the models of both APIs share: their hooks, and a source."""

import raystorm as rs


class Model:
    """Makes a random topology, and keeps in plain Python what must be true of it."""

    #: The names that a rebalance may give other numbers of tasks.
    resizable: list[str]

    def __init__(self, chaos):
        self.chaos, self.choose = chaos, chaos.random
        #: What the topology is made of, for counting and for a failure's report.
        self.parts = []

    def __deepcopy__(self, memo):
        return self

    def build(self, space):
        raise NotImplementedError

    def feed(self, space):
        """Add to the input while the topology runs. Most have all of theirs from the start."""

    def on_drained(self, space):
        raise NotImplementedError

    def on_stopped(self, space):
        raise NotImplementedError

    def on_write(self, author, what):
        pass

    def on_send(self, sender, message):
        pass

    def on_power_cut(self):
        pass

    def on_event(self, event):
        pass

    def on_failure(self, error):
        pass

    def tasks(self):
        return self.choose.choice([1, 1, 2, 2, 3])


class Log(rs.Source):
    """Partitions of rows, which come in fits and starts.

    A replay that is `"transactional"` is exact, a `"longer"` one may have further rows, and a
    `"shorter"` one may have fewer or none.
    """

    def __init__(self, chaos, rows, emits, replays, on_commit):
        self.chaos, self.rows, self.emits, self.replays = chaos, rows, emits, replays
        self.replay = "transactional" if replays == "transactional" else "opaque"
        self.commit = on_commit

    def __deepcopy__(self, memo):
        return self

    def partitions(self):
        return list(self.rows)

    def open(self, partition, position):
        return _Reader(self, self.rows[partition], position)


class _Reader(rs.Reader):
    def __init__(self, log, rows, position):
        self.log, self.rows, self.position = log, rows, position

    def read(self, max_rows, until=None):
        choose, start = self.log.chaos.random, self.position or 0
        if self.log.chaos.may_strike("runs a source", "outage"):
            raise rs.TransientError("the broker went away")
        if self.log.replays != "longer" and choose.random() < 0.3:
            return None
        count = choose.randint(1, 6)
        if self.log.replays != "longer":
            count = min(count, max_rows)
        self.position = min(start + count, len(self.rows) if until is None else until)
        self.ended = self.log.bounded and self.position == len(self.rows)
        return self.rows[start : self.position]
