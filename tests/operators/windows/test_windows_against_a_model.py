"""Every kind of window and join gives what brute force gives, whatever happens on the way."""

import math
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

import raystorm as rs
from raystorm import trident
from raystorm.operators.windows import spreading, summaries, timed
from raystorm.space.transaction_log import TopologyRecords
from raystorm.state import blocks, timeline
from raystorm.testing import Faults, Simulation
from raystorm.trident import Counted, Interval, Session, Sliding, Tumbling

LAG = 6
SEEDS = range(4)


class Log(rs.Source):
    replay = "transactional"

    def __init__(self, partitions, most):
        self.emits = {"key": str | None, "time": int, "v": int}
        self.rows, self.most = partitions, most

    def partitions(self):
        return list(self.rows)

    def open(self, partition, position):
        return LogReader(self.rows[partition], position, self.most)


class LogReader(rs.Reader):
    def __init__(self, rows, position, most):
        self.rows, self.position, self.most = rows, position, most

    def read(self, max_rows, until=None):
        start = self.position or 0
        self.position = min(start + min(max_rows, self.most), until or len(self.rows))
        self.ended = self.position == len(self.rows)
        return self.rows[start : self.position]


@pytest.fixture
def chance(seed, monkeypatch):
    """Odd seeds have tiny limits and clashing hashes, as a very large state would."""
    if seed % 2:
        hashes = timed.key_hashes
        clashing = lambda *a: hashes(*a) >> np.uint64(57) << np.uint64(57)  # noqa: E731
        monkeypatch.setattr(timed, "key_hashes", clashing)
        monkeypatch.setattr(timed, "_PIECE_BYTES", 400)
        monkeypatch.setattr(blocks, "PAGE_BYTES", 200)
        monkeypatch.setattr(blocks, "BLOCK_BYTES", 800)
        monkeypatch.setattr(blocks, "_UNWRITTEN_BYTES", 4000)
        monkeypatch.setattr(timeline, "CHUNK_BYTES", 600)
        monkeypatch.setattr(timeline, "_FRESH_BYTES", 1500)
        monkeypatch.setattr(spreading, "_MAX_COPIES", 20)
        monkeypatch.setattr(summaries, "_MAX_PAIRS", 10)
    return random.Random(seed)


def disordered(chance, partitions=None):
    """Partitions of (key, time, value), with some rows further out of order than the lag."""
    keys = [None, "a", "b", *CLASHING]
    made = {}
    for index in range(partitions or chance.randint(1, 3)):
        time, made[f"p{index}"] = chance.randint(-40, 0), []
        for _ in range(chance.randint(20, 60)):
            time += chance.choice([0, 0, 1, 1, 2, 3, 11])
            row = chance.choice(keys), time - chance.randint(0, LAG + 2), chance.randrange(1000)
            made[f"p{index}"].append(row)
    return made


def clashing_keys():
    """Two keys of one key group."""
    names = [f"k{number}" for number in range(60)]
    batch = rs.Schema.of({"key": str}).rows_to_batch(names)
    groups = (timed.key_hashes(batch.columns, len(batch)) >> np.uint64(57)).tolist()
    shared = Counter(groups).most_common(1)[0][0]
    return [name for name, group in zip(names, groups, strict=True) if group == shared][:2]


CLASHING = clashing_keys()


def judged(partitions):
    on_time, late = [], []
    for rows in partitions.values():
        newest = -math.inf
        for row in rows:
            (late if row[1] < newest - LAG else on_time).append(row)
            newest = max(newest, row[1])
    return sorted(on_time, key=lambda row: row[1]), late


def by_key(rows):
    found = defaultdict(list)
    for row in rows:
        found[row[0]].append(row)
    return found


def windows_of(window, rows):
    """(key, start, end, rows) for rows in order of time."""
    for key, own in by_key(rows).items():
        if isinstance(window, Sliding):
            length, slide = window.length / 1e6, window.slide / 1e6
            for n in range(int((own[0][1] - length) // slide), int(own[-1][1] // slide) + 1):
                if inside := [row for row in own if n * slide <= row[1] < n * slide + length]:
                    yield key, n * slide, n * slide + length, inside
        elif isinstance(window, Session):
            for spell in spells(own, window.gap / 1e6):
                yield key, spell[0][1], spell[-1][1] + window.gap / 1e6, spell
        else:
            for spell in spells(own, (window.expire or math.inf) / 1e6):
                for end in range(window.slide, len(spell) + window.slide, window.slide):
                    if inside := spell[(start := max(end - window.length, 0)) : end]:
                        yield key, start, min(end, len(spell)), inside


def spells(rows, gap):
    found = [[rows[0]]]
    for row in rows[1:]:
        if row[1] - found[-1][-1][1] >= gap:
            found.append([])
        found[-1].append(row)
    return found


def through_trouble(chance, space, build):
    """Run three times, each with its own tasks and batches, deaths and lost messages."""
    collected = defaultdict(Counter)
    for is_last in (False, False, True):
        at_end = "close_all" if is_last else chance.choice(["close_past", "keep_open"])
        app = trident.Topology("t", max_pending=chance.randint(1, 3), at_end=at_end)

        def read(partitions, name="log", app=app):
            source = Log(partitions, chance.randint(1, 12))
            options = {
                "parallelism": chance.randint(1, 2),
                "transaction_rows": chance.randint(4, 25),
            }
            return app.stream(source, name=name, **options).event_time("time", lag_s=LAG)

        streams = build(
            read, {"parallelism": chance.randint(1, 3), "name": "w", "cache_bytes": 3000}
        )
        faults = Faults(loss=0.002, repeat=0.02, delay_s=0.01)
        sim = Simulation(app, space=space, collect=streams, seed=chance.random(), faults=faults)
        for _ in range(chance.randint(1, 2)):
            sim.advance(chance.random() * 0.15)
            if chance.random() < 0.2:
                sim.kill_coordinator()
            elif tasks := [task for task in sim.counters().tasks if task[0] != "__coordinator"]:
                sim.advance(0)
                sim.kill(*chance.choice(tasks))
        if is_last:
            sim.drain()
        if is_last or chance.random() < 0.5:
            sim.stop()
        for index, stream in enumerate(streams):
            collected[index].update(map(tuple, sim.output(stream)))
    bucket = TopologyRecords(sim.space.records, "t").blocks_bucket("w")
    return list(collected.values()), sim.space.records.sizes(bucket)


class Xor(trident.Combiner):
    returns = int

    def init(self, row):
        return row.v

    def combine(self, left, right):
        return left ^ right


class Times(trident.Reducer):
    returns = str

    def init(self):
        return ""

    def reduce(self, value, row):
        return f"{value}{row.time},"


class Halves(trident.Aggregator):
    emits = {"half": int}

    def init(self, txid):
        return []

    def aggregate(self, state, row):
        state.append(row.v)

    def complete(self, state):
        yield from sorted(state)[: len(state) // 2]


WINDOWS = {
    "tumbling": lambda chance: Tumbling(chance.choice([1, 2.5, 10, 60])),
    "sliding": lambda chance: Sliding(chance.choice([5.5, 16, 30]), chance.choice([3, 5, 7])),
    "long sliding": lambda chance: Sliding(chance.randint(20, 90), chance.choice([0.5, 1, 2])),
    "session": lambda chance: Session(chance.choice([1, 4, 7.5, 20])),
    "counted": lambda chance: Counted(
        chance.choice([1, 3, 5, 12]),
        chance.choice([None, 1, 2, 4]),
        expire_s=chance.choice([None, 15]),
    ),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", WINDOWS)
def test_windows(kind, seed, chance, tmp_path):
    window = WINDOWS[kind](chance)
    # Rows of one time have an order only within a partition.
    partitions = disordered(chance, 1 if kind == "counted" else None)
    is_global, keeps_rows = seed % 4 == 2, seed % 4 == 3 or seed % 8 == 4

    def build(read, options):
        events = read(partitions)
        if is_global:
            windows = events.window(window, **options | {"parallelism": 1})
        else:
            windows = events.group_by("key").window(window, **options)
        if keeps_rows:
            return windows.aggregate(Halves(), n=trident.Count(), times=Times()), events.late
        sums = {"mean": trident.Mean("v"), "top": trident.Max("v"), "xor": Xor()}
        return windows.aggregate(times=trident.DistinctCount("time"), **sums), events.late

    (results, set_aside), left = through_trouble(chance, tmp_path, build)
    on_time, late = judged(partitions)
    expected = Counter()
    merged = [(None, *row[1:]) for row in on_time] if is_global else on_time
    for key, start, end, rows in windows_of(window, merged):
        head, (_, times, values) = (key, start, end)[is_global:], zip(*rows, strict=True)
        if keeps_rows:
            listed = "".join(f"{time}," for time in times)
            expected.update((*head, len(rows), listed, v) for v in sorted(values)[: len(rows) // 2])
        else:
            xor = int(np.bitwise_xor.reduce(values))
            expected[*head, len(set(times)), sum(values) / len(rows), max(values), xor] += 1
    assert results == expected
    assert set_aside == Counter(late)
    assert not left


def pairs_of(lefts, rights, how, is_near):
    def matches(left, right):
        return left[0] is not None and left[0] == right[0] and is_near(left, right)

    for left in lefts:
        partners = [right[1:] for right in rights if matches(left, right)]
        yield from (
            (*left, *right) for right in partners or [(None, None)] * (how in ("left", "outer"))
        )
    for right in rights if how in ("right", "outer") else ():
        if not any(matches(left, right) for left in lefts):
            yield right[0], None, None, *right[1:]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["window", "interval"])
def test_joins(kind, seed, chance, tmp_path):
    how = ["inner", "left", "right", "outer"][(seed + seed // 4) % 4]
    before, after = chance.choice([(0, 0), (3, 9), (20, 0), (-2, 12), (8, -1)])
    within = Interval(before_s=before, after_s=after)
    if kind == "window":
        within = [Tumbling(10), Sliding(12, 5), Session(5)][seed % 3]
    sides = disordered(chance), disordered(chance)

    def build(read, options):
        right = read(sides[1], "right").project(k="key", at="time", w="v")
        return [read(sides[0]).join(right, "key", right_on="k", how=how, within=within, **options)]

    [results], left = through_trouble(chance, tmp_path, build)
    lefts, rights = (judged(side)[0] for side in sides)
    if kind == "interval":
        expected = pairs_of(lefts, rights, how, lambda a, b: -before <= b[1] - a[1] <= after)
    else:
        both = [(*row, side) for side, rows in enumerate((lefts, rights)) for row in rows]
        expected = [
            (key, start, end, *pair[1:])
            for key, start, end, rows in windows_of(within, sorted(both, key=lambda row: row[1]))
            for pair in pairs_of(
                *([row[:3] for row in rows if row[3] == side] for side in (0, 1)),
                how,
                lambda *_: True,
            )
        ]
    assert results == Counter(expected)
    assert not left


class Bursts(trident.KeyedFunction):
    """Sums a key's values from one row until five seconds later."""

    emits = {"key": str | None, "at": float, "total": int}
    keeps = list[int]

    def process(self, row, state):
        if state.value is None:
            state.value = []
            state.set_timer(5)
        state.value.append(row.v)

    def on_timer(self, name, state):
        yield state.key, state.time, sum(state.value)
        state.clear()


def running_count(row, state):
    state.value = (state.value or 0) + 1
    return row.key, row.time, state.value


@pytest.mark.parametrize("seed", SEEDS)
def test_keyed_functions(seed, chance, tmp_path):
    partitions = disordered(chance)

    def build(read, options):
        keyed, emits = read(partitions).group_by("key"), {"key": str | None, "time": int, "n": int}
        counts = keyed.process(running_count, emits=emits, expire_s=9, **options | {"name": "n"})
        return keyed.process(Bursts(), **options), counts

    (bursts, counts), left = through_trouble(chance, tmp_path, build)
    expected, numbered = Counter(), Counter()
    for key, rows in by_key(judged(partitions)[0]).items():
        numbered.update((key, r[1], n) for s in spells(rows, 9) for n, r in enumerate(s, 1))
        rest = rows
        while rest:
            end = rest[0][1] + 5
            expected[key, end, sum(v for _, time, v in rest if time < end)] += 1
            rest = [row for row in rest if row[1] >= end]
    assert (bursts, counts) == (expected, numbered)
    assert not left


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_windows_of_joined_rows_and_of_windows(seed, chance, tmp_path):
    sides = disordered(chance), disordered(chance)

    def build(read, options):
        right = read(sides[1], "right").project("key", at="time")
        joined = read(sides[0]).join(right, "key", within=Interval(after_s=25), **options)
        tens = joined.group_by("key").window(Tumbling(10), name="tens").aggregate(n=trident.Count())
        thirties = tens.project("n", last="end").window(Tumbling(30), name="thirties")
        return [thirties.aggregate(total=trident.Sum("n"))]

    [results], _ = through_trouble(chance, tmp_path, build)
    pairs = pairs_of(
        *(judged(side)[0] for side in sides), "inner", lambda a, b: 0 <= b[1] - a[1] <= 25
    )
    totals = Counter(time // 30 * 30 for _, time, *_ in pairs)
    assert results == Counter((start, start + 30, total) for start, total in totals.items())
