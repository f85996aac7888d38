"""Gathers what user code emits, and turns it into checked batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, pairwise
from operator import attrgetter
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data.batches import Indices
from raystorm.data.codecs import ListOf, Pickled
from raystorm.data.schema import MAX_ROW_TYPES, Schema
from raystorm.engine.transport.partitioners import checked_tasks
from raystorm.errors import EmitError, unknown_name
from raystorm.topology.components import DEFAULT_STREAM, Emit, row_of

#: A *parent* is the index of an input row, or one of these, or a lower code from `name_anchors`.
WHOLE_INPUT = -1
NO_PARENT = -2
#: A row loop stops to send its output on once it has this much.
MAX_BUFFERED_ROWS = 1 << 18
# An Emit holds more than a row, and the others may stand for several rows or none.
_NOT_JUST_A_ROW = Emit, list, Iterator, NoneType


@lru_cache(maxsize=MAX_ROW_TYPES)
def _is_iterator(kind: Any) -> bool:
    """Cached, since it is asked of each row and `isinstance` on an abstract class is slow."""
    return issubclass(kind, Iterator)


@dataclass(slots=True)
class Emission:
    stream: str
    batch: pa.RecordBatch
    #: One parent for each row, or one for all.
    parents: Indices | int
    tasks: Indices | None
    #: Where streams keep their order among each other: when its first row was emitted.
    stamp: int = 0

    def runs(self, stamps: list[int]) -> Iterator["Emission"]:
        """Cut it wherever something else was emitted between two of its rows."""
        assert not isinstance(self.parents, int)
        cuts = [0, *(np.flatnonzero(np.diff(stamps) != 1) + 1).tolist(), len(stamps)]
        for start, stop in pairwise(cuts):
            tasks = None if self.tasks is None else self.tasks[start:stop]
            parents = self.parents[start:stop]
            yield Emission(self.stream, self.batch[start:stop], parents, tasks, stamps[start])


class Outlets:
    """A component's streams, and the checks on what is emitted to them."""

    def __init__(
        self,
        component: str,
        streams: Mapping[str, Schema],
        direct_task_count: Callable[[str], int | None] = lambda _: None,
        *,
        are_ordered_streams: bool = False,
        one_for_one: bool = False,
        returns_nulls: bool = False,
    ) -> None:
        """With `one_for_one`, whatever a call returns is one row, even None or a list.

        With `returns_nulls`, None is a row where it can be: if the one field allows it.
        """
        #: Numbers each emit, if the streams keep their order among each other.
        self.stamps = count() if are_ordered_streams else None
        self.component = component
        self.streams = streams
        self.direct = {name: tasks for name in streams if (tasks := direct_task_count(name))}
        default = streams.get(DEFAULT_STREAM)
        #: Values of exactly this type can go straight to the default stream, to be checked later.
        self.packed_type = None
        self._is_packed: Callable[[tuple[Any, ...]], bool] = lambda _: False
        if default is not None and DEFAULT_STREAM not in self.direct:
            self.packed_type, self._is_packed = default.packed_type, default.quick_test()
        if are_ordered_streams:
            self.packed_type = None
        #: For each other type of result that is one row of the default stream, what packs it.
        self.packers: dict[type, Callable[[Any], Any]] = {}
        self._may_pack = default is not None and not (
            are_ordered_streams or DEFAULT_STREAM in self.direct
        )
        self.one_for_one = one_for_one
        fields = list(default.fields.values()) if default else []
        self._has_one_field = len(fields) == 1
        may_be_null = self._has_one_field and fields[0].nullable
        self.none_is_row = returns_nulls and may_be_null and DEFAULT_STREAM not in self.direct
        self._lists_are_values = len(fields) == 1 and isinstance(fields[0], ListOf | Pickled)

    def items_of(self, result: Any) -> Iterable[Any]:
        """What a call returned, as rows or batches: nothing, an iterator, a list, or just one."""
        kind: Any = type(result)
        if _is_iterator(kind):
            return result
        if self.one_for_one:
            return (result,)
        if result is None:
            return ()
        return result if kind is list and not self._lists_are_values else (result,)

    def learn(self, row: Any) -> None:
        """Have later rows of its type skip the general path."""
        is_one_row = not isinstance(row, _NOT_JUST_A_ROW)
        if self._may_pack and is_one_row and len(self.packers) < MAX_ROW_TYPES:
            schema = self.streams[DEFAULT_STREAM]
            # Plain tuples are checked later, a column at a time.
            check_all = self.packed_type is not tuple
            self.packers[type(row)] = schema.packer(row, check_all=check_all)

    def packed_values(self, values: tuple[Any, ...]) -> Any:
        """The checked row that the arguments of an emit to the default stream stand for."""
        if self._is_packed(values):
            return values[0] if self._has_one_field else values
        return self._checked(Emit(row_of(values)))

    def packed(self, emit: Emit) -> Any:
        if emit.stream is not DEFAULT_STREAM or emit.task is not None:
            return self._checked(emit)
        spread = type(emit.value) is tuple and len(emit.value) > 1
        return self.packed_values(emit.value if spread else (emit.value,))

    def _checked(self, emit: Emit) -> Any:
        try:
            row = self._schema(emit).pack(emit.value, check_all=True)
            task = emit.task
            is_valid = type(task) is int and 0 <= task < self.direct.get(emit.stream, 0)
            if (task is not None or self.direct) and not is_valid:
                self._tasks(emit, 1)
        except EmitError as error:
            raise self.blamed(emit.stream, error) from None
        return row

    def batch(self, emit: Emit) -> tuple[pa.RecordBatch, Indices | None]:
        try:
            batch = self._schema(emit).conform(emit.value)
            return batch, self._tasks(emit, batch.num_rows)
        except EmitError as error:
            raise self.blamed(emit.stream, error) from None

    def blamed(self, stream: str, error: EmitError) -> EmitError:
        where = "" if stream == DEFAULT_STREAM else f" on stream {stream!r}"
        return EmitError(f"{self.component!r} cannot emit{where}: {error}")

    def _schema(self, emit: Emit) -> Schema:
        if not self.streams:
            raise EmitError("it declares no output; give it emits=..., or return None")
        if emit.stream not in self.streams:
            raise EmitError(f"its streams are: {unknown_name(emit.stream, self.streams)}")
        return self.streams[emit.stream]

    def _tasks(self, emit: Emit, rows: int) -> Indices | None:
        task_count = self.direct.get(emit.stream)
        if task_count is None and emit.task is not None:
            raise EmitError("it names a task, but no bolt subscribes to the stream with .direct()")
        if task_count is not None and emit.task is None:
            raise EmitError("the stream is direct, so each emit needs task=")
        return None if task_count is None else checked_tasks(emit.task, rows, task_count)


@dataclass(slots=True)
class _Buffer:
    rows: list[Any] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    tasks: list[int] = field(default_factory=list)
    stamps: list[int] = field(default_factory=list)
    #: Each with the number of rows emitted before it, so that the two keep their order.
    batches: list[tuple[int, Emission]] = field(default_factory=list)


class Collector:
    """A bolt's output, until it is drained."""

    def __init__(
        self, outlets: Outlets, name_anchors: Callable[[Iterable[Any]], int] | None = None
    ) -> None:
        self.outlets = outlets
        self._name_anchors = name_anchors
        self._buffers = {stream: _Buffer() for stream in outlets.streams}
        #: The row loop appends here itself.
        self.default = self._buffers.get(DEFAULT_STREAM, _Buffer())
        #: The parent of whatever is emitted now, and the number of rows in the current input.
        self.parent = NO_PARENT
        self.input_rows = 0

    def add(self, item: Any, *, is_batch: bool) -> None:
        emit = item if type(item) is Emit else Emit(item)
        if is_batch:
            self.add_batch(emit)
        else:
            self.add_row(emit)

    def add_returned_none(self) -> None:
        """A call returned None, which stands for a null unless the call has emitted by itself."""
        is_on_row = self.outlets.none_is_row and self.parent >= 0
        if is_on_row and self.default.parents[-1:] != [self.parent]:
            self.add_values((None,), None, None)

    def add_values(self, values: tuple[Any, ...], id: Any, anchors: Iterable[Any] | None) -> None:
        buffer, row = self.default, self.outlets.packed_values(values)
        buffer.parents.append(self.parent if anchors is None else self._named(anchors))
        buffer.rows.append(row)
        if self.outlets.stamps:
            buffer.stamps.append(next(self.outlets.stamps))

    def add_row(self, emit: Emit) -> None:
        row, parent = self.outlets.packed(emit), self._parent_of(emit)
        buffer = self._buffers[emit.stream]
        buffer.rows.append(row)
        if self.outlets.stamps:
            buffer.stamps.append(next(self.outlets.stamps))
        buffer.parents.append(parent)
        if (task := emit.task) is not None:
            buffer.tasks.append(task if type(task) is int else int(np.ravel(task)[0]))

    def add_batch(self, emit: Emit) -> None:
        batch, tasks = self.outlets.batch(emit)
        parents = self._parent_of(emit) if emit.parents is None else self._checked(emit, len(batch))
        buffer = self._buffers[emit.stream]
        stamp = next(self.outlets.stamps) if self.outlets.stamps else 0
        emission = Emission(emit.stream, batch, parents, tasks, stamp)
        buffer.batches.append((len(buffer.rows), emission))

    def discard_current(self) -> None:
        """Forget what the call that just raised emitted from its own input."""
        for buffer in self._buffers.values():
            while buffer.parents and buffer.parents[-1] == self.parent:
                del buffer.rows[-1], buffer.parents[-1], buffer.tasks[-1:], buffer.stamps[-1:]
            buffer.batches = [
                (min(before, len(buffer.rows)), emission)
                for before, emission in buffer.batches
                if isinstance(emission.parents, int) and emission.parents != self.parent
            ]

    def absorb(self, other: "Collector") -> None:
        for buffer, theirs in zip(self._buffers.values(), other._buffers.values(), strict=True):
            buffer.batches += [(len(buffer.rows) + n, emission) for n, emission in theirs.batches]
            buffer.rows += theirs.rows
            buffer.parents += theirs.parents
            buffer.tasks += theirs.tasks
            buffer.stamps += theirs.stamps

    def drain(self) -> list[Emission]:
        """Raises `EmitError`, and keeps everything, if a row is bad. See `remove_bad_rows`."""
        drained: list[Emission] = []
        for stream, buffer in self._buffers.items():
            start = 0
            for stop, emission in [*buffer.batches, (len(buffer.rows), None)]:
                if start < stop:
                    rows = self._rows(stream, buffer, slice(start, stop))
                    drained += rows.runs(buffer.stamps[start:stop]) if buffer.stamps else [rows]
                if emission is not None:
                    drained.append(emission)
                start = stop
        for buffer in self._buffers.values():
            del buffer.rows[:], buffer.parents[:], buffer.tasks[:], buffer.stamps[:]
            buffer.batches.clear()
        return sorted(drained, key=attrgetter("stamp")) if self.outlets.stamps else drained

    def remove_bad_rows(self) -> dict[int, EmitError]:
        """Remove all default-stream rows of each parent that yielded a bad one."""
        buffer, schema = self.default, self.outlets.streams[DEFAULT_STREAM]
        errors: dict[int, EmitError] = {}
        for row, parent in zip(buffer.rows, buffer.parents, strict=True):
            try:
                if type(row) is self.outlets.packed_type:
                    schema.pack(row, check_all=True)
            except EmitError as error:
                errors.setdefault(parent, self.outlets.blamed(DEFAULT_STREAM, error))
        good = [index for index, parent in enumerate(buffer.parents) if parent not in errors]
        buffer.batches = [(int(np.searchsorted(good, n)), e) for n, e in buffer.batches]
        buffer.rows[:] = [buffer.rows[index] for index in good]
        buffer.parents[:] = [buffer.parents[index] for index in good]
        return errors

    def _rows(self, stream: str, buffer: _Buffer, part: slice) -> Emission:
        whole = part == slice(0, len(buffer.rows))
        rows = buffer.rows if whole else buffer.rows[part]
        parents = buffer.parents if whole else buffer.parents[part]
        batch = self.outlets.streams[stream].packed_to_batch(rows)
        tasks = np.array(buffer.tasks[part], np.intp) if buffer.tasks else None
        return Emission(stream, batch, pa.array(parents, pa.int64()).to_numpy(), tasks)

    def _parent_of(self, emit: Emit) -> int:
        if emit.id is not None or emit.ids is not None:
            raise self.outlets.blamed(emit.stream, EmitError("only a spout gives ids"))
        return self.parent if emit.anchors is None else self._named(emit.anchors)

    def _named(self, anchors: Iterable[Any]) -> int:
        if self._name_anchors is None:
            return self.parent if list(anchors) else NO_PARENT
        return self._name_anchors(anchors)

    def _checked(self, emit: Emit, rows: int) -> Indices:
        parents = np.array(emit.parents)
        fits = parents.shape == (rows,) and self.parent == WHOLE_INPUT and emit.anchors is None
        if fits and rows:
            fits = (
                parents.dtype.kind in "iu" and 0 <= parents.min() <= parents.max() < self.input_rows
            )
        if not fits:
            problem = (
                f"parents must give, for each of {rows} rows, a row of the current input batch"
            )
            raise self.outlets.blamed(emit.stream, EmitError(problem))
        return parents.astype(np.intp, copy=False)
