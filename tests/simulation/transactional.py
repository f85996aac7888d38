"""Random Trident streams. At each commit the model works out what that transaction must do."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import pyarrow.compute as pc

import raystorm as rs
from raystorm import trident
from raystorm.data import batches
from raystorm.engine.drpc.protocol import Request, encode_arguments
from raystorm.engine.host import NEVER
from raystorm.engine.messages import Output, Status
from raystorm.engine.transactions.protocol import Begin, Open
from raystorm.plan.clocks import sources_of
from raystorm.space import dead_letters
from raystorm.space.transaction_log import TopologyRecords
from raystorm.state.committed import CommittedState
from raystorm.trident import Count, Sum

from .chaos import Killed, require
from .model import Log, Model

FIELDS = {"k": int, "v": int}
KEYS = range(3)
_LETTERS, _RELEASED = "trident.picky.dead", "picky dead letters"
_WINDOW_S, _LAG_S = 10, 4
# From the strongest promise about a replay's rows to the weakest.
_REPLAYS = ["transactional", "longer", "shorter"]


@dataclass
class Flow:
    """A stream of (k, v), and its model."""

    stream: trident.Stream
    #: Gives its rows in a transaction, once the flows before it have theirs.
    compute: Callable[[], list]
    replays: str
    rows: list = field(default_factory=list)


class TridentModel(Model):
    def __init__(self, chaos):
        super().__init__(chaos)
        self.flows, self.resizable = [], []
        #: By source and partition: a list of rows or, for a batch spout, of each txid's rows.
        self.inputs = {}
        self.exact_sources = set()
        self.log = TopologyRecords(chaos.store, "trident")
        self.progress = self.log.progress()
        #: For each state, its totals after each commit. Those outside the space have a reader.
        self.history, self.outside, self.readers = {}, {}, {}
        self.expected, self.collected = {}, {}
        self.letters, self.is_mended, self.has_picky = Counter(), False, False
        self.fenced = set()
        self.queried = self.windows = None
        self.calls = []
        self.errors = 0

    # The topology

    def build(self, space):
        choose = self.choose
        self.max_pending = choose.randint(1, 3)
        self.app = trident.Topology("trident", max_pending=self.max_pending, max_tries=3)
        for name in "XY"[: choose.choice([1, 1, 2])]:
            self._add_source(name)
        steps = [self._function, self._move, self._merge, self._aggregate, self._join]
        steps += [self._function, self._merge, self._picky, self._persist]
        for _ in range(choose.randint(0, 3)):
            choose.choice(steps)(self._recent())
        for _ in range(choose.choice([1, 1, 2])):
            self._persist(self._recent())
        collect = []
        if choose.random() < 0.4:
            self.parts.append("collected")
            self.watched = self._recent()
            collect.append(self.watched.stream)
            self.expected[self.watched.stream.label] = Counter()
        if self.windows:
            collect.append(self.windows[0])
        self.collected = {stream.label: Counter() for stream in collect}
        self.graph = self.app.build(space=space, collect=tuple(collect))
        return self.graph

    def _recent(self):
        return self.choose.choice(self.flows[-2:])

    def _add(self, part, stream, compute, *inputs, is_monotone=True):
        replays = max((flow.replays for flow in inputs), key=_REPLAYS.index)
        if replays == "longer" and not is_monotone:
            replays = "shorter"
        self.parts.append(part)
        self.flows.append(Flow(stream, compute, replays))

    def _add_source(self, name):
        choose = self.choose
        replays = choose.choice([*_REPLAYS, "transactional", "by txid"])
        partitions = "pqr"[: choose.randint(1, 3)]

        def rows(count):
            return [(choose.choice(KEYS), 3 * n + choose.randint(0, _LAG_S)) for n in range(count)]

        if replays == "by txid":
            txids = range(choose.randint(1, 4))
            self.inputs[name] = {p: [rows(choose.randint(0, 2)) for _ in txids] for p in partitions}
            source, replays, part = Scripted(self, name), "transactional", "batch spout"
        else:
            self.inputs[name] = {p: rows(choose.randint(1, 6)) for p in partitions}
            on_commit = partial(self.check_committed, name)
            source = Log(self.chaos, self.inputs[name], FIELDS, replays, on_commit)
            part = f"{source.replay} source"
        stream = self.app.stream(
            source,
            name=name,
            parallelism=choose.randint(1, 2),
            transaction_rows=choose.choice([None, 3, 5]),
        )
        if replays == "transactional":
            self.exact_sources.add(name)
        self.resizable.append(name)
        self.parts.append(part)
        self.flows.append(Flow(stream, lambda: self.cut[name], replays))
        if isinstance(source, Log) and not self.windows and choose.random() < 0.1:
            self._window(stream, name)

    def _window(self, stream, source):
        timed = stream.event_time("v", lag_s=_LAG_S, idle_s=1e6).group_by("k")
        counted = timed.window(trident.Tumbling(_WINDOW_S), parallelism=self.tasks())
        rows = [row for part in self.inputs[source].values() for row in part]
        counts = Counter((k, v // _WINDOW_S * _WINDOW_S) for k, v in rows)
        results = Counter((k, start, start + _WINDOW_S, n) for (k, start), n in counts.items())
        self.windows = counted.aggregate(n=Count()), results
        self.parts.append("window")

    def _function(self, flow):
        def change(k, v):
            return [((k + v) % len(KEYS), v + 1)] * (v % 3)

        def by_row(row):
            self.mishap()
            return change(*row)

        @rs.batch_bolt()
        def by_batch(batch):
            self.mishap()
            return pc.greater(batch["v"], 7)

        if self.choose.random() < 0.6:
            stream = flow.stream.flat_map(by_row, emits=FIELDS)
            self._add(
                "flat_map", stream, lambda: [r for row in flow.rows for r in change(*row)], flow
            )
        else:
            stream = flow.stream.filter(by_batch)
            self._add("filter", stream, lambda: [(k, v) for k, v in flow.rows if v > 7], flow)

    def _move(self, flow):
        stream = flow.stream
        moves = [stream.shuffle, stream.batch_global, partial(stream.partition_by, "k")]
        moved = self.choose.choice(moves)().project(*FIELDS).parallelism(self.choose.randint(2, 3))
        self._add("repartition", moved, lambda: flow.rows, flow)

    def _merge(self, flow):
        other = self.choose.choice(self.flows)
        merged = flow.stream.merge(other.stream.shuffle())
        shares_a_source = self._sources_of(flow) & self._sources_of(other)
        part = "diamond" if shares_a_source else "fan-in"
        self._add(part, merged, lambda: flow.rows + other.rows, flow, other)

    def _aggregate(self, flow):
        def total():
            return [(0, sum(v for _, v in flow.rows))]

        stream = flow.stream.aggregate(v=Sum("v")).map(lambda row: (0, row.v), emits=FIELDS)
        self._add("aggregate", stream, total, flow, is_monotone=False)

    def _join(self, flow):
        def pairs():
            totals = _totals(other.rows)
            return [(k, v + totals[k]) for k, v in flow.rows if k in totals]

        # A join of two sources would make the whole run one transaction.
        alike = [each for each in self.flows if self._origins(each) == self._origins(flow)]
        other = self.choose.choice(alike)
        sums = other.stream.group_by("k").aggregate(w=Sum("v"))
        joined = flow.stream.join(sums, "k", parallelism=self.tasks())
        stream = joined.map(lambda row: (row.k, row.v + row.w), emits=FIELDS)
        self._add("join", stream, pairs, flow, other, is_monotone=False)

    def _picky(self, flow):
        def is_refused(v):
            return v % 5 == 0 and not self.is_mended

        def picky(row):
            if is_refused(row.v):
                raise ValueError("poison")
            return row

        def passed():
            self.letters.update(row for row in flow.rows if is_refused(row[1]))
            return [row for row in flow.rows if not is_refused(row[1])] + self.cut[_RELEASED]

        if not self.has_picky:
            self.has_picky, self.inputs[_RELEASED] = True, {"0": []}
            stream = flow.stream.map(picky, name="picky", on_error="dead_letter")
            self._add("dead letters", stream, passed, flow)

    def _persist(self, flow):
        choose, name = self.choose, f"state{len(self.history)}"
        history = self.history[name] = [{}]
        # Outside the space, a key that only a failed attempt wrote keeps what it was given.
        places = (
            ["space"]
            if flow.replays == "shorter"
            else ["space", "space", "map", "own", "space map"]
        )
        place = choose.choice(places)
        kind = choose.choice(["opaque", "transactional"][: 1 + (flow.replays == "transactional")])
        options = {"v": choose.choice([Sum("v"), Sum("v"), Adding()]), "parallelism": self.tasks()}
        if place == "own":
            state = Shards(self, kind, choose.randint(1, 2))
            # In a stage of its own, since its number of tasks is fixed.
            moved = flow.stream.partition_by("k")
            handle = moved.partition_persist(name, state, Shards.add, emits=FIELDS)
            self.outside[name] = state.totals
        else:
            if place != "space":
                backing = OutsideMap(self) if place == "map" else trident.SpaceMap()
                options |= {"backing": backing, "kind": kind, "cache_keys": choose.choice([1, 9])}
                self.outside[name] = partial(self._map_totals, name, backing)
            handle = flow.stream.group_by("k").persistent_aggregate(name, **options)
            self.resizable.append(name)
        if place == "space" and not self.queried and choose.random() < 0.4:
            self.queried = name
            self.app.drpc("ask", k=int).state_query(handle, "k").parallelism(choose.randint(1, 2))
            self.parts.append("drpc")

        def new_values():
            added = _totals(flow.rows)
            fresh = {k: history[-1].get(k, 0) + v for k, v in added.items()}
            history.append(history[-1] | fresh)
            return list(fresh.items())

        part = "state in the space" if place == "space" else f"{kind} {place}"
        stream = handle.new_values.shuffle() if place == "own" else handle.new_values
        self._add(part, stream, new_values, flow, is_monotone=False)

    def _sources_of(self, flow):
        return {node.name for node in self.app.lowering.steps.upstream_of(flow.stream.label)} & {
            "X",
            "Y",
        }

    def _origins(self, flow):
        return sources_of(self.app.lowering.steps, flow.stream.label)

    # What user code calls

    def mishap(self):
        # One more error would rightly stop the topology.
        fault = self.chaos.may_strike("runs a function", "outage", *["fail"] * (self.errors < 2))
        self.errors += fault == "fail"
        if fault:
            raise rs.Fail if fault == "fail" else rs.TransientError("a service went away")

    def check_committed(self, source, positions):
        committed = self.progress.positions.get(source, {})
        is_behind = all(at <= committed.get(partition, 0) for partition, at in positions.items())
        require(is_behind, "a source hears only of commits", positions, committed)

    def write_outside(self, txid, write):
        chaos = self.chaos
        chaos.reach_store("will write outside")
        if self.is_fenced(chaos.current):
            # Such a store has no fence, and counts on a replaced task's being dead.
            chaos.current.die()
            raise Killed
        require(txid == self.progress.committed_txid + 1, "commits are in order", txid)
        require(self.progress.logged, "ranges are stored before state", txid)
        write()
        chaos.reach_store("has written outside")

    # What the world calls

    def is_fenced(self, process):
        return process in self.fenced or process.overseer in self.fenced

    def on_send(self, sender, message):
        if sender.is_superseded:
            return
        if isinstance(message, Begin):
            self.fenced.update(each for each in self.chaos.processes if each.is_superseded)
        elif isinstance(message, Open):
            ahead = message.transaction.txid - self.progress.committed_txid
            require(ahead <= self.max_pending, "queues are bounded", f"{ahead} transactions")

    def on_write(self, author, what):
        if author is None or what == "a reader":
            return
        require(not self.is_fenced(author), "the superseded cannot write", author, what)
        before, now = self.progress, self.log.progress()
        self.progress = now
        if what == "a commit":
            self._on_commit(before, now)
        elif what == "ranges":
            self._check_replays(before, now)
        elif what in ("state", "a map"):
            require(now.logged, "ranges are stored before state", author)
        if what in ("state", "a commit", "an undo") and self.choose.random() < 0.2:
            self._check_states()
        if self.queried and self.choose.random() < 0.2:
            self._call()

    def on_power_cut(self):
        self.progress = self.log.progress()

    def on_event(self, event):
        if isinstance(event, Output):
            schema, got = self.graph.collected[event.label], self.collected[event.label]
            for payload in event.payloads:
                got.update(map(tuple, schema.rows(batches.decode(payload, schema.arrow))))
            early = got - self._expected_output(event.label)
            require(not early, "collected rows come once, after their commit", early)

    def on_drained(self, space):
        self._check_all_is_read()
        if self.has_picky:
            letters = [(row.k, row.v) for row in space.stream(_LETTERS).rows()]
            require(Counter(letters) == self.letters, "dead letters come once", letters)
            self.is_mended, self.inputs[_RELEASED]["0"] = True, letters
            dead_letters.release(space, _LETTERS)
            self.chaos.run_until(
                lambda: self.progress.positions.get(_RELEASED, {}).get("0", 0) == len(letters),
                "take its dead letters back",
            )
        if self.queried:
            self._call()
            self.chaos.run_until(
                lambda: all(p.is_superseded or not p.alive for p in self.calls), "answer a call"
            )

    def on_stopped(self, space):
        self._check_states()
        for label, got in self.collected.items():
            lost = self._expected_output(label) - got
            require(not lost, "no collected row is lost", lost)

    # Checks

    def _on_commit(self, before, now):
        txid = now.committed_txid
        require(txid == before.committed_txid + 1, "commits are in order", txid)
        self.cut = {source: [] for source in self.inputs}
        for source, partitions in now.positions.items():
            for partition, end in partitions.items():
                start = before.positions.get(source, {}).get(partition, 0)
                require(start <= end, "positions never go back", source, partition)
                rows = self.inputs[source][partition][start:end]
                if rows and isinstance(rows[-1], list):
                    require(end == txid, "a batch spout's rows have their txid", source, end)
                    require(len(rows) == 1 or len(self.inputs) > 1, "txids have no gaps", txid)
                    rows = rows[-1]
                self.cut[source] += rows
        if not any(self.cut.values()):
            self.parts.append("empty transaction")
        for flow in self.flows:
            flow.rows = flow.compute()
        for expected in self.expected.values():
            expected.update(self.watched.rows)
        for name, read in self.outside.items():
            self._check_state(name, read())

    def _check_replays(self, before, now):
        for first, again in zip(before.logged, now.logged, strict=False):
            for source in self.exact_sources:
                is_same = first.get(source) == again.get(source)
                require(is_same, "a transactional source replays the same rows", first, again)

    def _check_states(self):
        for name in self.history:
            if name not in self.outside:
                if name not in self.readers:
                    self.readers[name] = CommittedState(self.chaos.store, "trident", name)
                rows = self.readers[name].get_many(KEYS)
                self._check_state(name, dict(filter(None, rows)))

    def _check_state(self, name, totals):
        expected = self.history[name][-1]
        require(totals == expected, "state is exactly what is committed", name, totals, expected)

    def _check_all_is_read(self):
        for source in self.inputs.keys() - {_RELEASED}:
            for partition, rows in self.inputs[source].items():
                at = self.progress.positions.get(source, {}).get(partition, 0)
                may_skip = isinstance(rows[0], list) and len(self.inputs) > 1
                require(at == len(rows) or may_skip, "no row is lost", source, partition, at)

    def _expected_output(self, label):
        return self.expected[label] if label in self.expected else self.windows[1]

    def _map_totals(self, name, backing):
        if isinstance(backing, OutsideMap):
            return {k: record[1] for (k,), record in backing.stored.items()}
        reader, space = trident.SpaceMap(), SimpleNamespace(records=self.chaos.store)
        reader.prepare(SimpleNamespace(space=space, topology="trident", component=name))
        records = reader.get_many([(k,) for k in KEYS])
        return {k: record[1] for k, record in zip(KEYS, records, strict=True) if record}

    def _call(self):
        chaos, history = self.chaos, self.history[self.queried]
        process, since = chaos.overseer.node.handle_of("ask"), len(history) - 1
        function = self.graph.functions["ask"]

        def check(answers):
            self.calls.remove(process)
            if answers.interrupted:
                return
            for k, outcome in zip(KEYS, answers.outcomes(function), strict=True):
                if isinstance(outcome, list):
                    committed = [[(k, totals.get(k))] for totals in history[since:]]
                    require(outcome in committed, "a query sees only commits", outcome, committed)
                    self.parts.append("answered call")
                else:
                    had_outage = any(fault == "outage" for fault, _, _ in chaos.fired)
                    require(had_outage, "a call fails only with cause", outcome)

        if process and chaos.overseer.node.status in (Status.RUNNING, Status.DRAINED):
            self.calls.append(process)
            request = Request("ask", encode_arguments(function, list(KEYS)), NEVER, check)
            process.at(chaos.now, lambda: (process.node.request(request), process.wake()))


def _totals(rows):
    totals = {}
    for k, v in rows:
        totals[k] = totals.get(k, 0) + v
    return totals


class Adding(trident.Reducer):
    """Unlike `Sum`, it reads the stored value."""

    returns = int

    def init(self):
        return 0

    def reduce(self, value, row):
        return value + row.v


class Scripted(trident.BatchSpout):
    emits = FIELDS
    replay = "transactional"

    def __init__(self, model, name):
        self.model, self.name = model, name

    def partitions(self):
        return list(self.model.inputs[self.name])

    def emit(self, txid, partition):
        self.model.chaos.may_strike("runs a source")
        script = self.model.inputs[self.name][partition]
        return script[txid - 1] if txid <= len(script) else trident.END

    def ack(self, txid):
        require(txid <= self.model.progress.committed_txid, "a source hears only of commits", txid)


class OutsideMap(trident.BackingMap):
    def __init__(self, model):
        self.model, self.stored = model, {}

    def __deepcopy__(self, memo):
        return self

    def get_many(self, keys):
        self.model.chaos.reach_store("reads outside")
        return copy.deepcopy([self.stored.get(key) for key in keys])

    def put_many(self, keys, values):
        for key, value in zip(keys, copy.deepcopy(values), strict=True):
            self.model.write_outside(value[0], partial(self.stored.__setitem__, key, value))


class Shards(trident.State):
    """A user's own state, which stores (txid, totals, the totals before) for each shard."""

    def __init__(self, model, kind, parallelism):
        self.model, self.kind, self.parallelism, self.stored = model, kind, parallelism, {}

    def __deepcopy__(self, memo):
        return copy.copy(self)

    def open(self, context, shard):
        self.shard = shard

    def begin_commit(self, txid):
        last, totals, before = self.stored.get(self.shard, (0, {}, {}))
        self.is_done = last == txid and self.kind == "transactional"
        self.before = before if last == txid and not self.is_done else totals

    def add(self, rows):
        added = _totals(rows)
        fresh = {k: self.before.get(k, 0) + (0 if self.is_done else v) for k, v in added.items()}
        self.after = self.before | fresh
        return list(fresh.items())

    def commit(self, txid):
        record = txid, self.after, self.before
        self.model.write_outside(txid, partial(self.stored.__setitem__, self.shard, record))

    def totals(self):
        return {k: v for _, totals, _ in self.stored.values() for k, v in totals.items()}
