"""Adds event time, windows, joins and keyed functions to a topology, and refuses senseless ones."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from raystorm.data.declarations import codec_for
from raystorm.data.folds import Fold
from raystorm.data.nullable import optional
from raystorm.data.schema import Schema, SchemaLike
from raystorm.engine.transactions.shared_watermark import SourceTiming
from raystorm.engine.transactions.watermarks import Span
from raystorm.errors import DefinitionError
from raystorm.operators.aggregate import Combine, Folding
from raystorm.operators.apply import Apply
from raystorm.operators.base import Gathering
from raystorm.operators.reshape import How, Project, Repartition
from raystorm.operators.source import Read
from raystorm.operators.windows.entries import combined, numbers
from raystorm.operators.windows.interval_join import IntervalJoin
from raystorm.operators.windows.keyed_calls import KeyedFunction, PlainKeyedFunction
from raystorm.operators.windows.keyed_functions import Process
from raystorm.operators.windows.kinds import (
    TIME_LIMIT,
    Counted,
    Interval,
    Seconds,
    Session,
    Sliding,
    Window,
)
from raystorm.operators.windows.kinds import duration as micros
from raystorm.operators.windows.panes import CombinePanes
from raystorm.operators.windows.stamping import LATE, HasTime, Readmit, Stamp
from raystorm.operators.windows.summaries import Pairs, Partials, Rows, Summary
from raystorm.operators.windows.timed import FINAL, Timed
from raystorm.operators.windows.times import TimeField, bounds_codec, can_be_time
from raystorm.operators.windows.windowing import (
    CountedWindows,
    Sessions,
    SlidingWindows,
)
from raystorm.plan import clocks
from raystorm.topology.functions import declaration_of, is_async, is_async_callable
from raystorm.topology.naming import blaming
from raystorm.topology.settings import OnError, Options
from raystorm.trident import persisting, schemas
from raystorm.trident.lowering import lowered

if TYPE_CHECKING:
    from raystorm.trident.streams import Stream


class TimedKeywords(TypedDict, total=False):
    #: What its state is stored under.
    name: str
    #: By default event time, which the stream must then have if the step measures time.
    clock: Literal["event", "processing"]
    parallelism: int
    #: How much of its state each task keeps in memory.
    cache_bytes: int
    #: Pass False to accept a source that makes no promise about a replay.
    exactly_once: bool


def stamped(
    stream: "Stream",
    field: str,
    on_error: OnError,
    *,
    lag_s: Seconds,
    idle_s: Seconds,
    max_jump_s: Seconds,
    max_future_s: Seconds,
    close_when_idle: bool,
) -> "Stream":
    """Every row, with a hidden field that says whether it is late."""
    nodes, codec = stream.topology.nodes, stream.schema.fields[field]
    if not can_be_time(codec.arrow):
        raise DefinitionError(
            f"{field!r} is {codec.label}; a time is a datetime, a date, a number of seconds since "
            "the epoch, or ISO 8601 text"
        )
    source = _only_source(stream)
    read = nodes[source].step
    assert isinstance(read, Read)
    if read.idle_s is not None:
        raise DefinitionError(f"source {source!r} has an event time already; branch after that")
    lag = micros("lag_s", lag_s, least=0, endless=True)
    idle = micros("idle_s", idle_s, endless=True)
    step = Stamp(
        time=TimeField(field, frozenset([source])),
        source=source,
        timing=SourceTiming(None if lag == TIME_LIMIT else lag, idle, close_when_idle),
        max_jump=micros("max_jump_s", max_jump_s, endless=True),
        max_future=micros("max_future_s", max_future_s, least=0, endless=True),
        stops=Options(on_error=on_error).on_error == "stop",
    )
    if not step.stops:
        stream = stream.filter(HasTime(field), name=f"{source} time", on_error=on_error)
    read = dataclasses.replace(read, idle_s=idle / 1e6)
    nodes[source] = dataclasses.replace(nodes[source], step=read)
    name, schema = f"{source} late", combined(stream.schema, Schema.of({LATE: bool}))
    return stream.with_reentry(name, is_lazy=True).then(name, step, schema, rename=False)


def readmitted(letters: "Stream", beside: "Stream", step: str) -> "Stream":
    """A step's released dead letters, less those whose windows have closed meanwhile."""
    if (time := clocks.time_of(beside.topology.nodes, beside.label)) is None:
        return letters
    return letters.then("readmit", Readmit(time=time, step=step), letters.schema)


def _only_source(stream: "Stream") -> str:
    nodes = stream.topology.nodes
    sources = clocks.sources_of(nodes, stream.label)
    if len(sources) != 1:
        raise DefinitionError("it is for the rows of one source; call it before any merge or join")
    for node in nodes.upstream_of(stream.label):
        step = node.step
        waits = isinstance(step, Apply) and is_async(step.code)
        if waits or step.commits or isinstance(step, Repartition | Gathering | Folding):
            raise DefinitionError(
                f"after {node.name!r} the rows are no longer in their partition's order; call it "
                "before any repartition, aggregate or async function"
            )
    return min(sources)


@dataclass(frozen=True)
class WindowedStream:
    stream: "Stream"
    keys: tuple[str, ...]
    window: Window
    early_s: Seconds | None
    options: TimedKeywords

    def __post_init__(self) -> None:
        with blaming("window"):
            if not isinstance(self.window, Window):
                raise DefinitionError(
                    f"{self.window!r} is not a trident.Tumbling, Sliding, Session or Counted"
                )
            self._times()

    def aggregate(self, *general: Any, **named: Any) -> "Stream":
        """The key, `start`, `end` and the results, once for each window that has rows."""
        with blaming(f"window {self.options.get('name', 'window')!r}"):
            times, window = self._times(), self.window
            bounds = _bounds(window, self.stream, times)
            stream = self.stream
            fold, reducers = lowered(stream, self.keys, general, named)
            summary: Summary
            if general or reducers:
                summary = Rows(stream.node.schema, fold, reducers, general)
            elif isinstance(window, Counted):
                summary = Partials(fold, is_combined=False)
                stream = _narrowed(stream, {*fold.reads, *(time.name for time in times)})
            else:
                summary = Partials(fold, is_combined=True)
                stream = _combined_by_pane(stream, fold, window, times)
            schema = schemas.extended(schemas.extended(fold.keys, bounds), fold.values)
            for aggregator in general:
                schema = schemas.extended(schema, Schema.of(aggregator.emits))
            early = None if self.early_s is None else micros("early_s", self.early_s)
            if early:
                schema = schemas.extended(schema, Schema.of({FINAL: bool}))
            common = _common([stream], fold.keys, summary, times, self.options)
            step = _windows(window, bounds, early=early, **common)
            return _add([stream], step, schema, "window", self.options)

    def _times(self) -> tuple[TimeField, ...]:
        return _times([self.stream], self.options, measures=not isinstance(self.window, Counted))


def join(
    left: "Stream",
    right: "Stream",
    keys: tuple[str, ...],
    joined: Schema,
    how: How,
    within: Sliding | Session | Interval,
    options: TimedKeywords,
) -> "Stream":
    """Both streams have the key under the same names."""
    if not isinstance(within, Sliding | Session | Interval):
        raise DefinitionError(f"{within!r} is not a trident.Tumbling, Sliding, Session or Interval")
    sides, key = [left, right], joined.select(keys)
    times = _times(sides, options, measures=True)
    ours, theirs = (_without(side.schema, keys) for side in sides)
    common = _common(sides, key, Pairs(ours, theirs, how), times, options)
    if not isinstance(within, Interval):
        bounds = _bounds(within, left, times)
        schema = schemas.extended(schemas.extended(key, bounds), _without(joined, keys))
        return _add(sides, _windows(within, bounds, **common), schema, "join", options)
    span = Span(max(within.before, within.after) + 1)
    step = IntervalJoin(interval=within, span=span, **common)
    if times and how != "outer":
        time, held = (times[1], within.before) if how == "right" else (times[0], within.after)
        delay = max(each.delay for each in times) + max(held, 0)
        step.result_time = dataclasses.replace(time, sources=step.sources, delay=delay)
    return _add(sides, step, joined, "join", options)


def process(
    stream: "Stream",
    keys: tuple[str, ...],
    function: Any,
    name: str,
    declared: tuple[SchemaLike, Any],
    expire_s: Seconds | None,
    calls: Options,
    options: TimedKeywords,
) -> "Stream":
    emits, keeps = declared
    if not isinstance(function, KeyedFunction):
        if not callable(function) or isinstance(function, type):
            raise DefinitionError("it is an instance of a trident.KeyedFunction, or a function")
        emits = emits or declaration_of(function).attributes.get("emits")
    if is_async_callable(getattr(function, "process", function)):
        raise DefinitionError("a keyed function cannot be async")
    if (emits := emits or getattr(function, "emits", None)) is None:
        raise DefinitionError("it declares no fields; give it emits={'name': type, ...}")
    times, given, schema = (
        _times([stream], options, measures=False),
        stream.schema,
        Schema.of(emits),
    )
    if calls.on_error == "dead_letter":
        stream = stream.with_reentry(name)
    summary = Summary()
    summary.payload = _without(given, keys)
    step = Process(
        function=function if isinstance(function, KeyedFunction) else PlainKeyedFunction(function),
        options=calls,
        given=given,
        emits=schema,
        value=optional(codec_for(keeps or getattr(function, "keeps", object))),
        expire=None if expire_s is None else micros("expire_s", expire_s),
        **_common([stream], given.select(keys), summary, times, options),
    )
    step.transient = calls.transient
    for time in times:
        if time.name in schema.fields and can_be_time(schema.fields[time.name].arrow):
            step.result_time = time
    return _add([stream], step, schema, name, options)


def _times(
    streams: list["Stream"], options: TimedKeywords, *, measures: bool
) -> tuple[TimeField, ...]:
    for unknown in options.keys() - TimedKeywords.__annotations__.keys():
        raise DefinitionError(f"there is no option {unknown!r}")
    if (clock := options.get("clock")) not in (None, "event", "processing"):
        raise DefinitionError(f"clock is 'event' or 'processing', not {clock!r}")
    times = []
    for stream in streams:
        persisting.check_guarantee(stream, "opaque", exactly_once=options.get("exactly_once", True))
        nodes = stream.topology.nodes
        was_stamped = clocks.was_stamped(nodes, stream.label)
        if clock == "processing" or not (clock or measures or was_stamped):
            return ()
        if (time := clocks.time_of(nodes, stream.label)) is None:
            fix = "call event_time(field, lag_s=...) on it first"
            if was_stamped:
                fix = "keep the time field, under one name and type, in every step and every input"
            raise DefinitionError(
                f"{stream.label!r} has no event time; {fix}, or pass clock='processing'"
            )
        times.append(time)
    return tuple(times)


def _common(
    streams: list["Stream"],
    keys: Schema,
    summary: Summary,
    times: tuple[TimeField, ...],
    options: TimedKeywords,
) -> dict[str, Any]:
    sources = [clocks.sources_of(stream.topology.nodes, stream.label) for stream in streams]
    return {
        "keys": keys,
        "summary": summary,
        "times": times,
        "sources": frozenset().union(*sources),
        "cache_bytes": options.get("cache_bytes", Timed.cache_bytes),
    }


def _bounds(window: Window, stream: "Stream", times: tuple[TimeField, ...]) -> Schema:
    if isinstance(window, Counted):
        return numbers("start", "end")
    kind = stream.schema.fields[times[0].name].arrow if times else None
    lengths = dataclasses.astuple(window)
    if isinstance(window, Session) and times:
        # A session's bounds are made of its rows' own times, which must then be whole too.
        is_alike = all(time.offset == 0 for time in times) and len(times) == 1
        lengths += () if is_alike else (1,)
    return Schema(dict.fromkeys(("start", "end"), bounds_codec(kind, *lengths)))


def _windows(window: Window, bounds: Schema, **common: Any) -> Timed:
    common["bounds"] = bounds.arrow.types[0]
    if isinstance(window, Counted):
        return CountedWindows(window=window, **common)
    if times := common["times"]:
        delay = max(time.delay for time in times)
        common["result_time"] = TimeField("end", common["sources"], -1, delay)
    if isinstance(window, Session):
        return Sessions(window=window, span=Span(window.gap), **common)
    return SlidingWindows(window=window, span=Span(window.length, window.slide), **common)


def _combined_by_pane(
    stream: "Stream", fold: Fold, window: Sliding | Session, times: tuple[TimeField, ...]
) -> "Stream":
    if times:
        step = CombinePanes(fold, times[0], window)
        return stream.then("combine", step, step.schema, keeps_keys=True)
    # In processing time all rows of a transaction have one time, and so one pane.
    return stream.then("combine", Combine(fold), fold.partial, keeps_keys=True)


def _narrowed(stream: "Stream", names: set[str]) -> "Stream":
    schema = stream.node.schema.select(name for name in stream.node.schema.names if name in names)
    return stream.then("project", Project({name: name for name in schema.names}), schema)


def _without(schema: Schema, names: tuple[str, ...]) -> Schema:
    return schema.select(name for name in schema.names if name not in names)


def _add(
    streams: list["Stream"], step: Timed, schema: Schema, name: str, options: TimedKeywords
) -> "Stream":
    first, *others = (stream.keyed_by(step.keys.names) for stream in streams)
    tasks = options.get("parallelism")
    return first.then(
        options.get("name", name),
        step,
        schema,
        others=others,
        keeps_keys=not isinstance(step, Process),
        rename=False,
        hint=tasks and Options(parallelism=tasks).parallelism,
    )
