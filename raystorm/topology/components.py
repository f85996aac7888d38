"""Spouts and bolts: the classes that users derive from.

Each task gets its own copy of the instance that was added to the topology, and a fresh copy after
a restart. So keep settings in `__init__`, and make connections in `open` or `prepare`.
"""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from raystorm.data.schema import SchemaLike
from raystorm.errors import EmitError
from raystorm.topology.context import Context

DEFAULT_STREAM = "default"


@dataclass(slots=True)
class Emit:
    """Yield or return this, in place of a plain row or batch, to say more about it."""

    value: Any
    stream: str = DEFAULT_STREAM
    #: The receiving task's index on a direct stream; for a batch, one index or one per row.
    task: Any = None
    #: Bolts: the held inputs that this derives from. None is the current input; `[]` is none.
    anchors: Iterable[Any] | None = None
    #: Batch bolts: for each row, the index of the input row that it derives from.
    parents: Any = None
    #: Spouts: the id that `ack` or `fail` will be given. For a batch, it stands for all rows.
    id: Any = None
    #: Spouts: one id for each row of a batch.
    ids: Sequence[Any] | None = None


def row_of(values: tuple[Any, ...]) -> Any:
    """The row that the arguments of `emit` stand for: its fields, or one value that is the row."""
    return values[0] if len(values) == 1 else values


class Collector(Protocol):
    """The engine's end of `emit`."""

    def add_values(self, values: tuple[Any, ...], id: Any, anchors: Iterable[Any] | None) -> None:
        """The commonest emit: one row for the default stream, with no task named."""

    def add_row(self, emit: Emit) -> None: ...
    def add_batch(self, emit: Emit) -> None: ...


class Holder(Protocol):
    """The engine's end of manual acking."""

    def ack(self, held: Any, rows: Any) -> None: ...
    def fail(self, held: Any, rows: Any, error: Exception | None) -> None: ...
    def reset_timeout(self, held: Any) -> None: ...


class Emitter:
    """What spouts and bolts have in common.

    Any member of `Options`, such as `tick_s` or `parallelism`, can also be a class attribute.
    """

    #: The fields of the default stream.
    emits: SchemaLike = None
    #: The fields of each further stream, by its name.
    streams: Mapping[str, SchemaLike] = {}
    #: Set before `open` or `prepare` is called.
    context: Context
    _collector: Collector | None = None

    def close(self) -> None:
        """Called on an orderly stop. Not called after a crash or an error."""

    def _running(self) -> Collector:
        if self._collector is None:
            raise EmitError("emit works only in a running topology; see raystorm.testing")
        return self._collector


class Spout(Emitter):
    """A source of rows that hears what became of them.

    Callbacks run one at a time, on one thread. There is one exception, so that a blocking spout
    cannot hold up its own acks: once `next_tuple` has kept them waiting for a quarter of a second,
    `ack`, `fail`, `deactivate` and `close` are called from a second thread. Set `single_threaded`
    to have them wait instead.
    """

    single_threaded = False
    #: True if an ack removes the row from its input, so that no later run can read it.
    consumes_input = False
    _ended = False

    def open(self, context: Context) -> None:
        """Called once, before anything else."""

    def activate(self) -> None:
        """Called before the first `next_tuple`, and again after each `deactivate`."""

    def deactivate(self) -> None:
        """Called when the topology pauses or starts to stop. Acks and fails still arrive."""

    def next_tuple(self) -> Any:
        """Emit, return or yield any number of rows. Called over and over; it may block.

        An exception stops the topology, unless it is transient: then the call is made again.
        """
        raise NotImplementedError

    def ack(self, id: Any) -> None:
        """Everything derived from the row with this id has been processed."""

    def fail(self, id: Any) -> None:
        """Something derived from it failed. Emit it again, here or later, to replay it."""

    def emit(
        self, *values: Any, id: Any = None, stream: str = DEFAULT_STREAM, task: int | None = None
    ) -> None:
        """Emit one row. Without an `id` it is not tracked."""
        collector = self._collector or self._running()
        if stream is DEFAULT_STREAM and task is None:
            collector.add_values(values, id, None)
        else:
            collector.add_row(Emit(row_of(values), stream, task, id=id))

    def emit_batch(
        self,
        batch: Any,
        *,
        id: Any = None,
        ids: Sequence[Any] | None = None,
        stream: str = DEFAULT_STREAM,
        task: Any = None,
    ) -> None:
        """Emit columns, tracked as a whole by `id` or row by row by `ids`."""
        self._running().add_batch(Emit(batch, stream, task, id=id, ids=ids))

    def end(self) -> None:
        """Say that the input has run out. `next_tuple` is called again only after a `fail`."""
        self._ended = True


class Bolt(Emitter):
    """Code that is given one row at a time. Its callbacks all run on one thread.

    `execute`, `tick`, `flush` and `finish` emit by returning a row, yielding rows or calling
    `emit`. With an `async def execute`, any of the others may be async too.
    """

    #: The input fields that it reads. They are checked at build time, and only they are sent.
    expects: SchemaLike = None
    #: Ack each input when `execute` returns. Turn it off to hold inputs and ack them later.
    auto_ack = True
    #: Whether a call leaves nothing behind, so that a bad row can be found by calling on halves.
    stateless = False
    _holder: Holder | None = None

    def prepare(self, context: Context) -> Any:
        """Called once, before anything else. No timeout applies."""

    def execute(self, row: Any, /) -> Any:
        """Process one input. Raising fails it, and a replay may bring it again."""
        raise NotImplementedError

    def tick(self) -> Any:
        """Called every `tick_s` seconds, ahead of any queued input."""

    def flush(self) -> Any:
        """Pass on what you hold: the spouts are waiting for it, or the topology is ending."""

    def finish(self) -> Any:
        """Called once, after `flush`, at the real end of the input. Not called on a stop."""

    def emit(
        self,
        *values: Any,
        stream: str = DEFAULT_STREAM,
        anchors: Iterable[Any] | None = None,
        task: int | None = None,
    ) -> None:
        """Emit one row, anchored to the current input unless `anchors` names others."""
        collector = self._collector or self._running()
        if stream is DEFAULT_STREAM and task is None:
            collector.add_values(values, None, anchors)
        else:
            collector.add_row(Emit(row_of(values), stream, task, anchors))

    def emit_batch(
        self,
        batch: Any,
        *,
        stream: str = DEFAULT_STREAM,
        anchors: Iterable[Any] | None = None,
        parents: Any = None,
        task: Any = None,
    ) -> None:
        """Emit columns. `parents` gives the input row behind each, so that it fails alone."""
        self._running().add_batch(Emit(batch, stream, task, anchors, parents))

    def ack(self, held: Any, rows: Any = None) -> None:
        """Ack a held row or batch, or some `rows` of a batch. Emit from it first."""
        (self._holder or self._holding()).ack(held, rows)

    def fail(self, held: Any, rows: Any = None, *, error: Exception | None = None) -> None:
        """Fail the current input or a held one, or some `rows` of a batch.

        If that was its last try, `error` is what stops the topology or goes into the dead letter.
        """
        self._holding().fail(held, rows, error)

    def reset_timeout(self, held: Any) -> None:
        """Start a held input's timeout afresh."""
        self._holding().reset_timeout(held)

    def _holding(self) -> Holder:
        if self._holder is None:
            raise EmitError("ack and fail work only in a running topology of spouts and bolts")
        return self._holder


class BatchBolt(Bolt):
    """A bolt that is given a `pyarrow.RecordBatch`, and returns or yields batches.

    A batch is a dict of columns, an Arrow batch or table, or a pandas or Polars frame.
    """


class StatefulBolt(Bolt):
    """A bolt with a `state` that is saved in the space before its inputs are acked.

    A replay is applied again, so a row counts at least once. For batches, derive from `BatchBolt`
    as well.
    """

    #: Restored before `prepare`. A key is the value of the field that the bolt is grouped by, or a
    #: tuple of several; with one task and no such grouping it is free. Values are pickled.
    state: MutableMapping[Any, Any]
