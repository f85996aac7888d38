"""A space in memory, which can lose what was not synced, and the faulty way to it."""

from itertools import accumulate

from raystorm.space import state_layout as layout
from raystorm.space.backend import FORMAT, Append, Span, Trim
from raystorm.space.errors import SpaceUnavailableError
from raystorm.space.records import Clear, Delete, GuardError, Put

_LOGS = ":simulated logs"


class MemoryStore:
    """As much of a back end as the engine uses."""

    def __init__(self):
        #: The contents as last synced, and after each write since.
        self._versions = [{}]

    def stored_format(self):
        return FORMAT

    def get(self, bucket, keys):
        return list(map(self._bucket(bucket).get, keys))

    def scan(self, bucket, start="", stop=None):
        records = sorted(self._bucket(bucket).items())
        return [(k, value) for k, value in records if start <= k and (stop is None or k < stop)]

    def sizes(self, bucket):
        return {key: len(value) for key, value in self.scan(bucket)}

    def spans(self, log):
        start, segments = self._bucket(_LOGS).get(log, (0, ()))
        return {0: Span(start, sum(segment.rows for segment in segments))}

    def segments(self, log, partition, offset, max_rows, max_bytes):
        span = self.spans(log)[partition]
        if not span.start <= offset < span.end:
            return span, offset, []
        _, segments = self._bucket(_LOGS)[log]
        ends = accumulate(segment.rows for segment in segments)
        end, segment = next(each for each in zip(ends, segments, strict=True) if each[0] > offset)
        return span, end - segment.rows, [segment]

    def write(self, changes, *, guard=None, durable=True):
        if guard and self._bucket(guard.bucket).get(guard.key) != guard.value:
            raise GuardError(f"record {guard.key!r} of {guard.bucket!r} has changed")
        buckets = {name: dict(records) for name, records in self._versions[-1].items()}
        logs = buckets.setdefault(_LOGS, {})
        for change in changes:
            match change:
                case Put(bucket, key, value):
                    buckets.setdefault(bucket, {})[key] = bytes(value)
                case Delete(bucket, key):
                    buckets.get(bucket, {}).pop(key, None)
                case Clear(bucket, start, stop):
                    records = buckets.get(bucket, {})
                    for key in [k for k in records if start <= k and (stop is None or k < stop)]:
                        del records[key]
                case Append(log, added):
                    start, segments = logs.get(log, (0, ()))
                    logs[log] = start, (*segments, *(segment for _, segment in added))
                case Trim(log, _, before):
                    start, segments = logs[log]
                    logs[log] = max(start, before), segments
                case _:
                    raise TypeError(f"{change!r} is not simulated")
        self._versions = [buckets] if durable else [*self._versions, buckets]

    def lose_power(self, random):
        self._versions = [random.choice(self._versions)]

    def _bucket(self, name):
        return self._versions[-1].get(name, {})


class FaultyStore:
    """What the engine reaches. Each call is a moment at which a fault can strike."""

    def __init__(self, chaos):
        self._chaos = chaos

    def stored_format(self):
        return FORMAT

    def __getattr__(self, name):
        method = getattr(self._chaos.store, name)

        def read(bucket, *arguments):
            self._chaos.reach_store("polls the space" if bucket == ":released" else "reads")
            return method(bucket, *arguments)

        return read

    def write(self, changes, *, guard=None, durable=True):
        chaos, author, what = self._chaos, self._chaos.current, _kind_of(changes)

        def land():
            chaos.store.write(changes, guard=guard, durable=durable)
            chaos.model.on_write(author, what)

        if chaos.reach_store(f"will write {what}", "late write"):
            chaos.land_late(land)
            raise SpaceUnavailableError("the write timed out")
        land()
        chaos.reach_store(f"has written {what}")


def _kind_of(changes):
    puts = [change for change in changes if isinstance(change, Put)]
    for kind, matches in _KINDS.items():
        if any(map(matches, puts)):
            return kind
    return "dead letters" if any(isinstance(change, Append) for change in changes) else "a reader"


_KINDS = {
    "a commit": lambda put: put.key == layout.COMMITTED,
    "a fence": lambda put: put.key == layout.FENCE,
    "ranges": lambda put: put.key.startswith(layout.RANGES),
    "an undo": lambda put: put.key.startswith(layout.STATES),
    "state": lambda put: f"/{layout.STATES}" in put.bucket or "/blocks/" in put.bucket,
    "a map": lambda put: put.bucket.startswith(":map/"),
    "bolt state": lambda put: put.bucket.endswith("/bolts"),
    "positions": lambda put: put.bucket.endswith("/positions"),
}
