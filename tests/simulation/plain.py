"""Random spouts and bolts. The model keeps every tuple tree, row by row."""

from collections import Counter, defaultdict, deque
from functools import partial
from itertools import count

import numpy as np

import raystorm as rs
from raystorm.data import batches
from raystorm.data.keys import HashRange
from raystorm.engine.messages import Output
from raystorm.space import dead_letters
from raystorm.state.bolts import BoltStore

from .chaos import require
from .model import Log, Model

#: `id` is a spout's, and `path` names that spout and the bolts passed. `serial` counts all emits,
#: and `life` the instances that make them. Both are 0 in a source's rows.
FIELDS = {"id": int, "key": int, "path": str, "serial": int, "life": int}
SCHEMA = rs.Schema.of(FIELDS)
KEYS = 3
GROUPINGS = {
    "shuffle": lambda stream: stream.shuffle(),
    "round robin": lambda stream: stream.shuffle(load_aware=False),
    "fields": lambda stream: stream.fields("key"),
    "partial key": lambda stream: stream.partial_key("key"),
    "global": lambda stream: stream.global_(),
    "all": lambda stream: stream.all(),
}
# After any other fault, a tree may fail though none of its rows did.
_HARMLESS = {"deactivate", "fail", "error", "forget"}


class PlainModel(Model):
    def __init__(self, chaos):
        super().__init__(chaos)
        self.serials = count(1)
        #: For each component, the grouping of each bolt that subscribes to it.
        self.readers = defaultdict(dict)
        #: For each spout: its ids, and every path that they must take.
        self.ids, self.paths = {}, defaultdict(set)
        self.unacked, self.passed = set(), defaultdict(set)
        #: The trees of each row, and the (row, bolt, task) that each tree still waits for.
        self.trees, self.waiting = defaultdict(frozenset), defaultdict(set)
        self.blamed = set()
        self.owners = {}
        self.collected = set()
        #: Once the poison is mended, the dead letters that have come back.
        self.re_entered = None
        self.has_poison = self.choose.random() < 0.15

    def build(self, space):
        choose = self.choose
        # A row that fails on its last try must be one that can become a dead letter.
        limits = {"max_tries": 2} if self.has_poison else {"max_tries": 100, "timeout_s": 1.0}
        topology = rs.Topology("plain", max_pending=choose.choice([None, 3, 8]), **limits)
        streams, routes = {}, {}
        for name in "XY"[: choose.choice([1, 1, 2])]:
            first = 100 * len(streams)
            self.ids[name] = range(first, first + choose.randint(1, 10))
            self.unacked.update(self.ids[name])
            code = choose.choice([self._broker, self._broker, self._source])(name)
            streams[name] = topology.spout(code, name=name, parallelism=choose.randint(1, 2))
            routes[name] = [name]
            self.parts.append(type(code).__name__)
        bolts = [choose.choice([Rows, Batches, Holding]) for _ in range(choose.randint(1, 3))]
        if self.has_poison or choose.random() < 0.25:
            bolts[-1] = Picky if self.has_poison else Tally
        for name, kind in zip("abc", bolts, strict=False):
            inputs = choose.sample(list(streams), min(len(streams), choose.randint(1, 2)))
            for each in inputs:
                grouping = "fields" if kind is Tally else choose.choice(list(GROUPINGS))
                self.readers[each][name] = grouping
            grouped = [GROUPINGS[self.readers[each][name]](streams[each]) for each in inputs]
            streams[name] = topology.bolt(kind(self), *grouped, name=name, parallelism=self.tasks())
            routes[name] = [route + name for each in inputs for route in routes[each]]
            for route in routes[name]:
                self.paths[route[0]].add(route)
            self.parts += [kind.__name__, *["fan-in"] * (len(inputs) > 1)]
        self.resizable = list(streams)
        self.last_bolt, self.last_kind = name, kind
        self.watched = (streams[name],) if kind is not Picky and choose.random() < 0.2 else ()
        self.parts += ["collected"] * len(self.watched)
        return topology.build(space=space, collect=self.watched)

    def stamp(self, part, id, path, trees=None):
        """A new row, which starts a tree unless it is given some."""
        serial, context = next(self.serials), part.context
        self.trees[serial] = trees = frozenset([serial] if trees is None else trees)
        for bolt, grouping in self.readers[context.component].items():
            tasks = range(context.task_counts[bolt]) if grouping == "all" else [None]
            for tree in trees:
                self.waiting[tree].update((serial, bolt, task) for task in tasks)
        return id, id % KEYS, path, serial, part.life

    def finish(self, part, row):
        bolt, task = part.context.component, part.context.task_index
        self.passed[row.id].add(row.path + bolt)
        for tree in self.trees[row.serial]:
            self.waiting[tree] -= {(row.serial, bolt, None), (row.serial, bolt, task)}

    def blame(self, *rows):
        self.blamed.update(*(self.trees[row.serial] for row in rows))

    def acked(self, spout, id):
        missed = self.paths[spout] - self.passed[id]
        require(not missed, "an ack comes after the whole tree", id, sorted(missed))
        self.unacked.discard(id)

    def check_failure(self, tree):
        is_disturbed = any(fault not in _HARMLESS for fault, _, _ in self.chaos.fired)
        require(is_disturbed or tree in self.blamed, "a row fails only its own trees", tree)

    def on_event(self, event):
        if isinstance(event, Output):
            for payload in event.payloads:
                rows = SCHEMA.rows(batches.decode(payload, SCHEMA.arrow))
                self.collected.update((row.id, row.path) for row in rows)

    def on_drained(self, space):
        for spout, ids in self.ids.items():
            for id in ids:
                missed = self.paths[spout] - self.passed[id]
                require(not missed, "no row is lost", id, sorted(missed))
        if self.last_kind is Picky:
            names = dead_letters.streams_of(space, "plain", self.last_bolt)
            letters = {(row.id, row.path) for name in names for row in space.stream(name).rows()}
            poison = {(id, path) for id, path in self._reached(self.last_bolt) if is_poison(id)}
            require(letters == poison, "dead letters are kept", sorted(letters ^ poison))
            self.re_entered = set()
            for name in names:
                dead_letters.release(space, name)
            self.chaos.run_until(lambda: self.re_entered == letters, "take its dead letters back")

    def on_stopped(self, space):
        bolt = self.last_bolt
        if self.last_kind is Tally:
            records = BoltStore(space.records, "plain", bolt, HashRange(), is_listed=False)
            groups = records.take_over("a key of 1 field(s)", space.location).values()
            saved = {each for group in groups for _, seen in group for each in seen}
            lost = self._reached(bolt) - saved
            require(not lost, "state is saved before the ack", sorted(lost))
        if self.watched:
            lost = {(id, path + bolt) for id, path in self._reached(bolt)} - self.collected
            require(not lost, "no collected row is lost", sorted(lost))

    def _reached(self, bolt):
        """The id and path of each row that came to it."""
        return {(id, p[:-1]) for id, paths in self.passed.items() for p in paths if p[-1] == bolt}

    def _broker(self, name):
        return Broker(self)

    def _source(self, name):
        rows = defaultdict(list)
        for id in self.ids[name]:
            rows[self.choose.choice("pq")].append((id, id % KEYS, name, 0, 0))
        return Log(
            self.chaos, dict(rows), FIELDS, "transactional", partial(self._commit, name, rows)
        )

    def _commit(self, name, rows, positions):
        for partition, position in positions.items():
            for id, *_ in rows[partition][:position]:
                self.acked(name, id)


def is_poison(id):
    return id % 4 == 1


class Part:
    emits = FIELDS

    def __init__(self, model):
        self.model, self.chaos = model, model.chaos


class Broker(Part, rs.Spout):
    """Offers what is not acked, as a queue does."""

    def open(self, context):
        self.life, self.pending, self.failed = next(self.model.serials), {}, set()
        own = self.model.ids[context.component][context.task_index :: context.task_count]
        self.queue = deque(id for id in own if id in self.model.unacked)

    def next_tuple(self):
        if not self.queue:
            self.end()
        elif self.chaos.random.random() < 0.8:
            self.chaos.may_strike("runs a spout")
            id = self.queue.popleft()
            row = self.model.stamp(self, id, self.context.component)
            self.pending[id] = row[3]
            # A replay need not keep its order.
            self.emit(*row[:4], 0 if id in self.failed else self.life, id=id)

    def ack(self, id):
        self.chaos.may_strike("runs ack")
        waiting = self.model.waiting[self._settle(id)]
        require(not waiting, "an ack comes after the whole tree", id, sorted(waiting, key=str))
        self.model.acked(self.context.component, id)

    def fail(self, id):
        self.chaos.may_strike("runs fail")
        self.model.check_failure(self._settle(id))
        self.failed.add(id)
        self.queue.append(id)

    def close(self):
        require(not self.pending, "one ack or fail for each id", "none for", self.pending)

    def _settle(self, id):
        require(id in self.pending, "one ack or fail for each id", "a second for", id)
        return self.pending.pop(id)


class Rows(Part, rs.Bolt):
    def prepare(self, context):
        self.life, self.last_seen = next(self.model.serials), Counter()

    def mishap(self, rows, *faults):
        """Raises, or says whether to do what else was offered."""
        offered = () if self.model.has_poison else ("error", *faults)
        fault = self.chaos.may_strike("runs a bolt", "outage", *offered)
        if fault == "outage":
            raise rs.TransientError("a service went away")
        if fault:
            self.model.blame(*rows)
        if fault == "error":
            raise ValueError("just this once")
        return fault

    def check_arrival(self, row):
        model, context = self.model, self.context
        if row.life:
            require(row.serial > self.last_seen[row.life], "rows keep their order", row)
            self.last_seen[row.life] = row.serial
        if model.readers[row.path[-1]][context.component] == "fields":
            place = context.component, context.task_count, row.key
            owner = model.owners.setdefault(place, context.task_index)
            require(owner == context.task_index, "equal keys go to one task", row)

    def derive(self, row, anchors):
        trees = frozenset().union(*(self.model.trees[anchor.serial] for anchor in anchors))
        made = self.model.stamp(self, row.id, row.path + self.context.component, trees)
        self.model.finish(self, row)
        return made

    def execute(self, row):
        if self.mishap([row], "fail"):
            return self.fail(row)
        self.check_arrival(row)
        return self.derive(row, [row])


class Batches(Rows, rs.BatchBolt):
    def execute(self, batch):
        rows = list(SCHEMA.rows(batch))
        good = np.ones(len(rows), bool)
        if self.mishap(rows, "fail"):
            good[self.chaos.random.randrange(len(rows))] = False
            self.fail(batch, ~good)
        gives_parents = self.chaos.random.random() < 0.5
        made = []
        for row in (row for row, is_good in zip(rows, good, strict=True) if is_good):
            self.check_arrival(row)
            made.append(self.derive(row, [row] if gives_parents else rows))
        columns = {name: [row[k] for row in made] for k, name in enumerate(FIELDS)}
        return rs.Emit(columns, parents=np.flatnonzero(good) if gives_parents else None)


class Holding(Rows):
    """Acks by hand and later, and anchors each row to two."""

    auto_ack = False
    tick_s = 0.1
    held = ()

    def execute(self, row):
        fault = self.mishap([row], "fail", "forget")
        self.check_arrival(row)
        if fault == "fail":
            self.fail(row)
        elif not fault:
            self.held += (row,)

    def tick(self):
        self._release(len(self.held) // 2 + 1)

    def flush(self):
        self._release(len(self.held))

    def _release(self, count):
        rows, self.held = self.held[:count], self.held[count:]
        for index, row in enumerate(rows):
            anchors = rows[index : index + 2]
            self.emit(*self.derive(row, anchors), anchors=anchors)
            self.ack(row)


class Tally(Rows, rs.StatefulBolt):
    def execute(self, row):
        made = super().execute(row)
        if made:
            self.state.setdefault(row.key, set()).add((row.id, row.path))
        return made


class Picky(Rows):
    on_error = "dead_letter"

    def execute(self, row):
        if not is_poison(row.id):
            return super().execute(row)
        self.model.finish(self, row)
        if self.model.re_entered is None:
            self.model.blame(row)
            raise ValueError("poison")
        self.model.re_entered.add((row.id, row.path))
        return None
