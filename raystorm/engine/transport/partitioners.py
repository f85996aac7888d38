"""Groupings at work: each splits a batch into the rows for each task."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data.batches import Indices, split_by
from raystorm.data.keys import hash_keys, owners
from raystorm.errors import EmitError
from raystorm.topology import groupings
from raystorm.topology.graph import Edge

#: Task indices, each with its rows, or with None for all of them.
Shares = Iterable[tuple[int, Indices | None]]
#: Takes the batch and, for a direct grouping, the task of each row.
Partitioner = Callable[[pa.RecordBatch, Indices | None], Shares]


def partitioner_for(edge: Edge, task_count: int) -> Partitioner:
    grouping = edge.grouping
    match grouping:
        case groupings.Custom():
            return lambda batch, _: _custom(edge, grouping, batch, task_count)
        case groupings.Direct():
            return lambda _, tasks: split_by(np.asarray(tasks), task_count)
        case groupings.All():
            return lambda *_: [(index, None) for index in range(task_count)]
        case groupings.Fields() if task_count > 1:
            return lambda batch, _: split_by(
                owners(hash_keys([batch[key] for key in grouping.keys]), task_count), task_count
            )
        case groupings.PartialKey() if task_count > 1:
            return _TwoChoices(grouping.keys, task_count)
        case groupings.RoundRobin():
            return _InTurn(task_count)
    return lambda *_: [(0, None)]


def checked_tasks(tasks: Any, rows: int, task_count: int) -> Indices:
    """One valid task index for each row, from a single index or a column of them."""
    indices = np.array(tasks)
    if indices.ndim == 0:
        indices = np.full(rows, indices)
    if indices.shape != (rows,) or (rows and indices.dtype.kind not in "iu"):
        raise EmitError(f"expected a task index for each of {rows} row(s), but got {tasks!r}")
    if rows and not 0 <= indices.min() <= indices.max() < task_count:
        wrong = indices[(indices < 0) | (indices >= task_count)][0]
        raise EmitError(f"there is no task {wrong}; the indices are 0 to {task_count - 1}")
    return indices.astype(np.intp, copy=False)


def _custom(edge: Edge, grouping: groupings.Custom, batch: pa.RecordBatch, count: int) -> Shares:
    if grouping.batches:
        return split_by(checked_tasks(grouping.choose(batch, count), len(batch), count), count)
    rows: list[int] = []
    tasks: list[Any] = []
    for index, row in enumerate(edge.schema.rows(batch)):
        chosen = grouping.choose(row, count)
        tasks.extend(chosen if isinstance(chosen, Iterable) else [chosen])
        rows.extend([index] * (len(tasks) - len(rows)))
    copies = np.array(rows, np.intp)
    shares = split_by(checked_tasks(tasks, len(tasks), count), count)
    return [(task, copies[chosen]) for task, chosen in shares]


class _InTurn:
    def __init__(self, task_count: int) -> None:
        self._task_count = task_count
        self._next = 0

    def __call__(self, batch: pa.RecordBatch, _: Indices | None) -> Shares:
        first, count = self._next, self._task_count
        self._next = (first + len(batch)) % count
        offsets = range(min(count, len(batch)))
        return [((first + k) % count, np.arange(k, len(batch), count)) for k in offsets]


class _TwoChoices:
    """Each key has two tasks, and each row goes to the one that this sender has used less."""

    def __init__(self, keys: tuple[str, ...], task_count: int) -> None:
        self._keys = keys
        self._sent = [0] * task_count

    def __call__(self, batch: pa.RecordBatch, _: Indices | None) -> Shares:
        sent, count = self._sent, len(self._sent)
        hashes = hash_keys([batch[key] for key in self._keys])
        firsts = ((hashes >> np.uint64(32)) % np.uint64(count)).astype(np.intp)
        steps = (hashes % np.uint64(count - 1)).astype(np.intp) + 1
        tasks = np.empty(len(batch), np.intp)
        # Rows with the same two tasks are dealt together: level the two, then alternate.
        for pair, rows in split_by(firsts * count + (firsts + steps) % count, count * count):
            first, second = divmod(pair, count)
            lead = sent[first] - sent[second]
            tasks[rows[: abs(lead)]] = second if lead > 0 else first
            tasks[rows[abs(lead) :: 2]] = first
            tasks[rows[abs(lead) + 1 :: 2]] = second
            to_first = int(np.count_nonzero(tasks[rows] == first))
            sent[first] += to_first
            sent[second] += len(rows) - to_first
        return split_by(tasks, count)
