"""A source for the tests of sinks."""

import random

import raystorm as rs


class Fickle(rs.Source):
    """Opaque: a replay has other rows, and often none."""

    emits = {"n": int, "key": int}
    replay = "opaque"
    chance = random.Random()

    def partitions(self):
        return ["0", "1"]

    def open(self, partition, position):
        return FickleReader(int(partition), position)


class FickleReader(rs.Reader):
    def __init__(self, partition, position):
        self.partition, self.position = partition, position or 0

    def read(self, max_rows, until=None):
        if Fickle.chance.random() < 0.6:
            return None
        start, self.position = self.position, min(self.position + min(max_rows, 3), 100)
        self.ended = self.position == 100
        return [(2 * n + self.partition, n % 2) for n in range(start, self.position)]
