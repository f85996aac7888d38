"""What a death, a rebalance and being watched cost, and how far one coordinator goes."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from raystorm_apps.wordcount import exactly_once

import raystorm as rs
from benchmarks.corpus import Corpus
from benchmarks.frame import Bench, Function, Report, Result, case, cpu_s, process_tree
from raystorm import trident
from raystorm.space.transaction_log import TopologyRecords

_KEYS = 1000
_POLL_S = 0.005
_WATCH_S = 1.0
_LOOKS = 30


class EveryKey(trident.BatchSpout):
    """Each partition puts every key into every transaction, so all tasks have work in each."""

    emits = {"key": int}
    replay = "transactional"

    def __init__(self, partitions: int) -> None:
        self._partitions = partitions

    def partitions(self) -> list[str]:
        return list(map(str, range(self._partitions)))

    def emit(self, txid: int, partition: str) -> Any:
        return {"key": np.arange(_KEYS)}


class Counting:
    """So many tasks that read, and two that count, committing as fast as they can."""

    def __init__(self, tasks: int) -> None:
        topology = trident.Topology("counting")
        keys = topology.stream(EveryKey(tasks), name="keys", parallelism=tasks)
        keys.group_by("key").persistent_aggregate("counts", parallelism=2, n=trident.Count())
        self._tasks = tasks
        self.running = rs.run(topology, space="space")
        self._records = TopologyRecords(self.running.space.records, "counting")
        self.await_commits(5)

    def await_commits(self, count: int) -> None:
        goal = self._records.committed_txid() + count
        while self._records.committed_txid() < goal:
            self.running.wait(_POLL_S)

    def longest_pause_s(self, upset: Callable[[], None]) -> float:
        """The longest time between two commits, from before the upset until well after it."""

        def upset_and_recover() -> None:
            upset()
            self.await_commits(10)

        txid, since, longest_s = self._records.committed_txid(), time.perf_counter(), 0.0
        with ThreadPoolExecutor(1) as thread:
            under_way = thread.submit(upset_and_recover)
            while not under_way.done():
                time.sleep(_POLL_S)
                longest_s = max(longest_s, time.perf_counter() - since)
                if (latest := self._records.committed_txid()) != txid:
                    txid, since = latest, time.perf_counter()
            under_way.result()
        return longest_s

    def stop_and_check(self) -> bool:
        self.running.stop()
        expected = dict.fromkeys(range(_KEYS), self._tasks * self._records.committed_txid())
        return self.running.state("counts").to_dict() == expected


def upsets() -> Report:
    counting, started = Counting(2), time.perf_counter()
    running, pauses = counting.running, {}
    for name, task in (("task", ("keys", 1)), ("coordinator", ("__coordinator", 0))):
        pids: Any = running.pids()
        pauses[name] = counting.longest_pause_s(psutil.Process(pids[task]).kill)
    for tasks in 5, 1:
        pauses[f"to {tasks}"] = counting.longest_pause_s(partial(running.rebalance, counts=tasks))
    return Report(counting.stop_and_check(), time.perf_counter() - started, pauses)


@case
def pauses(bench: Bench) -> Iterator[Result]:
    """The longest gap between commits when a task dies, and during a rebalance."""
    (run,) = bench.race({"raystorm": Function(upsets)}, answer=True).values()
    yield Result("Commits pause: a task is killed", "s", run.figures["task"], at_most=2)
    yield Result("Commits pause: the coordinator is killed", "s", run.figures["coordinator"])
    yield Result("Commits pause: rebalance from 2 to 5 tasks", "s", run.figures["to 5"], at_most=3)
    yield Result("Commits pause: rebalance from 5 to 1 task", "s", run.figures["to 1"], at_most=3)


@contextmanager
def _watching(running: "rs.Running", interval_s: float | None) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        while not done.wait(interval_s):
            running.describe()

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch)
        try:
            yield
        finally:
            done.set()
        watcher.result()


def _cpu_of_a_look(running: "rs.Running") -> float:
    """Over every process, and with all of the input still to be weighed for its lag."""
    running.describe()
    processes = process_tree()
    before_s = cpu_s(processes)
    for _ in range(_LOOKS):
        running.describe()
    return (cpu_s(processes) - before_s) / _LOOKS


def count_words(folder: Path, watch_s: float | None) -> Report:
    topology = exactly_once.build(rs.TextFiles(folder), parallelism=2)
    with rs.run(topology, space="space", active=False) as running:
        figures = {"look_cpu_s": _cpu_of_a_look(running)}
        with _watching(running, watch_s):
            started = time.perf_counter()
            running.activate()
            running.wait()
            seconds = time.perf_counter() - started
        return Report(running.state(exactly_once.STATE).table(), seconds, figures)


@case
def metrics(bench: Bench) -> Iterator[Result]:
    """Word count with every metric fetched each second, beside one that nobody watches."""
    corpus = Corpus.zipf(20_000_000).repeated(bench.size(quick=2, full=15))
    watched, alone = bench.race(
        {
            "watched": Function(count_words, corpus.folder, _WATCH_S),
            "unwatched": Function(count_words, corpus.folder, None),
        },
        check=lambda _, answer: corpus.check(answer),
    ).values()
    ours, theirs = corpus.words / watched.steady_s, corpus.words / alone.steady_s
    yield Result("Word count, watched", "words/s", ours, "unwatched", theirs, at_least=0.97)
    # Runs differ by more than 3% from noise alone, so the cost is also measured by itself.
    share = watched.figures["look_cpu_s"] / _WATCH_S / (os.cpu_count() or 1)
    yield Result("Watching each second: its CPU time", "% of the cores", 100 * share, at_most=3)


def coordinate(tasks: int, transactions: int) -> Report:
    counting = Counting(tasks - 2)

    def totals() -> Any:
        described = counting.running.describe()
        calls, spent_s = described["coordinator"]["calls"], described["coordinator"]["cpu_s"]
        commits = described["commits"]["count"]
        return np.array([commits, described["time"], calls["sent"] + calls["received"], spent_s])

    before = totals()
    counting.await_commits(transactions)
    commits, seconds, calls, spent_s = totals() - before
    figures = {"calls": calls / commits, "cpu_ms": 1000 * spent_s / commits}
    return Report(counting.stop_and_check(), seconds, figures)


@case
def coordinator(bench: Bench) -> Iterator[Result]:
    """The coordinator's calls and CPU time for each transaction, as the tasks grow in number."""
    sizes = bench.size(quick={4: 100, 16: 20}, full={4: 300, 16: 60, 64: 10})
    contenders = {f"{n} tasks": Function(coordinate, n, count) for n, count in sizes.items()}
    for name, run in bench.race(contenders, answer=True).items():
        yield Result(f"Coordinator, {name}: calls a transaction", "calls", run.figures["calls"])
        yield Result(f"Coordinator, {name}: CPU a transaction", "ms", run.figures["cpu_ms"])
