"""The operations on a Trident stream. Each returns a new stream, and leaves this one usable."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from raystorm.data.codecs import ListOf
from raystorm.data.schema import Schema, SchemaLike
from raystorm.errors import DefinitionError
from raystorm.operators.apply import Apply, Mode
from raystorm.operators.base import Step, visible
from raystorm.operators.reshape import Explode, How, Join, Pass, Project, Repartition
from raystorm.operators.scopes import CALL
from raystorm.operators.source import Read
from raystorm.operators.windows.kinds import Interval, Seconds, Session, Sliding, Window
from raystorm.operators.windows.stamping import Pick
from raystorm.plan.logical import Node
from raystorm.space import dead_letters
from raystorm.state.custom import State
from raystorm.state.lookups import Lookup
from raystorm.topology import checks, groupings
from raystorm.topology.declaring import check_bolt, options_of, streams_of
from raystorm.topology.functions import as_bolt, default_name
from raystorm.topology.naming import blaming
from raystorm.topology.reentry import Reentry
from raystorm.topology.settings import OnError, OptionKeywords, Options
from raystorm.trident import aggregating, persisting, schemas, windowing
from raystorm.trident.aggregating import GroupedStream
from raystorm.trident.persisting import PersistKeywords, StateHandle
from raystorm.trident.windowing import TimedKeywords, WindowedStream

if TYPE_CHECKING:
    from raystorm.connectors.database.upsert import Upsert
    from raystorm.connectors.files.sink import FileSink
    from raystorm.trident.topology import Topology


@dataclass(frozen=True)
class Stream:
    """Rows in transactions or, from `drpc`, in calls. Aggregates and joins range over one of those.

    A function is row code or batch code, a plain or async function or an `rs.Bolt`, as in a plain
    topology. Its `emits` and options come from its declaration or from keywords.
    """

    topology: "Topology" = field(repr=False)
    #: The name of the step that produces it.
    label: str
    #: The fields by which its rows are known to be partitioned.
    keys: tuple[str, ...] = ()

    @property
    def node(self) -> Node:
        return self.topology.nodes[self.label]

    @property
    def schema(self) -> Schema:
        return visible(self.node.schema)

    # Functions

    def each(
        self,
        function: Any,
        *,
        emits: SchemaLike = None,
        name: str | None = None,
        **options: Unpack[OptionKeywords],
    ) -> "Stream":
        """Add fields: a copy of the row for each row that the function emits.

        If it adds one field, which allows None, a returned None is that field's value.
        """
        return self._apply("each", function, emits, name, options)

    def map(
        self,
        function: Any,
        *,
        emits: SchemaLike = None,
        name: str | None = None,
        **options: Unpack[OptionKeywords],
    ) -> "Stream":
        """Replace each row with one other, by default of the same fields."""
        return self._apply("map", function, emits, name, options)

    def flat_map(
        self,
        function: Any,
        *,
        emits: SchemaLike = None,
        name: str | None = None,
        **options: Unpack[OptionKeywords],
    ) -> "Stream":
        """Replace each row with any number of others."""
        return self._apply("flat_map", function, emits, name, options)

    def filter(
        self, function: Any, *, name: str | None = None, **options: Unpack[OptionKeywords]
    ) -> "Stream":
        """Keep the rows for which it returns true. Batch code returns a column of booleans."""
        return self._apply("filter", function, None, name, options)

    def peek(
        self, function: Any, *, name: str | None = None, **options: Unpack[OptionKeywords]
    ) -> "Stream":
        """Show it each row, and again on a replay."""
        return self._apply("peek", function, None, name, options)

    # Fields

    def project(self, *fields: str, **renamed: str) -> "Stream":
        """Keep these fields, then those given as `new_name="old_name"`."""
        sources = {**{name: name for name in fields}, **renamed}
        self.check_fields("project", list(sources.values()))
        schema = Schema({new: self.schema.fields[old] for new, old in sources.items()})
        kept = all(sources.get(key) == key for key in self.keys)
        return self.then("project", Project({**sources, CALL: CALL}), schema, keeps_keys=kept)

    def explode(self, field: str, *, into: str | None = None) -> "Stream":
        """A copy of the row for each item of a list field, which is replaced by the item."""
        self.check_fields("explode", [field])
        codec = self.schema.fields[field]
        if not isinstance(codec, ListOf):
            raise DefinitionError(f"explode: {field!r} is {codec.label}, not a list")
        schema = Schema(self.schema.fields | {field: codec._item})
        items = self.then("explode", Explode(field), schema, keeps_keys=field not in self.keys)
        others = [name for name in schema.names if name != field]
        return items.project(*others, **{into: field}) if into else items

    # Partitioning

    def parallelism(self, tasks: int) -> "Stream":
        """Run this step's stage, which is all between two repartitions, as that many tasks."""
        self.topology.nodes[self.label] = replace(
            self.node, hint=Options(parallelism=tasks).parallelism
        )
        return self

    def shuffle(self) -> "Stream":
        return self.repartition(groupings.Shuffle(), "shuffle")

    def partition_by(self, key: str, *keys: str) -> "Stream":
        """Rows with equal keys go to the same task."""
        keys = (key, *keys)
        with blaming("partition_by"):
            checks.check_keys(keys, self.node.schema, self.label)
        moved = self.repartition(groupings.Fields(keys), f"partition by {', '.join(keys)}")
        return replace(moved, keys=keys)

    def global_(self) -> "Stream":
        """All rows go to one task."""
        return self.repartition(groupings.Global(), "global", fixed=1)

    def batch_global(self) -> "Stream":
        """All rows of one transaction go to one task, and those of the next to another."""
        return self.repartition(groupings.Direct(), "batch global")

    def broadcast(self) -> "Stream":
        """Every task gets every row."""
        return self.repartition(groupings.All(), "broadcast")

    # Several streams

    def merge(self, *others: "Stream") -> "Stream":
        """The rows of all. Fields are matched by name if the names agree, else by position."""
        with blaming("merge"):
            aligned = [self, *(self._alike(other) for other in others)]
            schema = schemas.merged([stream.schema for stream in aligned])
        return self.then("merge", Pass(), schema, others=aligned[1:])

    def join(
        self,
        other: "Stream",
        on: str | Sequence[str],
        *,
        right_on: str | Sequence[str] | None = None,
        how: How = "inner",
        within: Sliding | Session | Interval | None = None,
        **options: Unpack[TimedKeywords],
    ) -> "Stream":
        """Pair the rows that have equal keys. A key with a null in it matches nothing.

        They are those `within` one window or interval. With none, they are the whole input of two
        sources that end, or else those of one transaction or call. The result has the key, any
        window's `start` and `end`, this stream's other fields, then the other's.
        """
        keys = schemas.names(on)
        theirs = schemas.names(right_on or on)
        with blaming("join"):
            self._check_same_scope(other)
            checks.check_keys(keys, self.schema, self.label)
            checks.check_keys(theirs, other.schema, other.label)
            schema = schemas.joined(self.schema, keys, other.schema, theirs, how)
        if theirs != keys:
            rest = [name for name in other.schema.names if name not in theirs]
            other = other.project(*rest, **dict(zip(keys, theirs, strict=True)))
        if within is not None:
            with blaming("join"):
                return windowing.join(self, other, keys, schema, how, within, options)
        for name in options.keys() - {"parallelism"}:
            raise DefinitionError(f"join: with no within=..., there is no option {name!r}")
        left, right = self.keyed_by(keys), other.keyed_by(keys)
        parallelism = options.get("parallelism")
        step = Join(self.scope_keys + keys, how)
        return left.then("join", step, schema, others=[right], keeps_keys=True, hint=parallelism)

    # Aggregates

    def group_by(self, key: str, *keys: str) -> GroupedStream:
        with blaming("group_by"):
            checks.check_keys((key, *keys), self.schema, self.label)
        return GroupedStream(self, (key, *keys))

    def aggregate(self, *general: Any, **named: Any) -> "Stream":
        """One result for each transaction or call, even one with no rows.

        Built-in aggregators, combiners and reducers are given as `field=aggregator`. A general
        `Aggregator` names its own fields, which come last.
        """
        return aggregating.aggregate(self, (), general, named, moves_rows=True)

    def partition_aggregate(self, *general: Any, **named: Any) -> "Stream":
        """`aggregate`, by each task for its own rows."""
        return aggregating.aggregate(self, (), general, named, moves_rows=False)

    def first_n(
        self, count: int, by: str | Sequence[str] = (), *, reverse: bool = False
    ) -> "Stream":
        """The first rows of each transaction or call, in ascending order of `by`; nulls last."""
        return GroupedStream(self, ()).first_n(count, by, reverse=reverse)

    # Time

    def event_time(
        self,
        field: str,
        *,
        lag_s: Seconds,
        idle_s: Seconds = 30.0,
        max_jump_s: Seconds = 3600.0,
        max_future_s: Seconds = 3600.0,
        close_when_idle: bool = False,
        on_error: OnError = "stop",
    ) -> "TimedStream":
        """The rows that are on time, by this field. The others are `late`, or else dead letters.

        A row may be `lag_s` older than the newest before it in its partition, and `max_future_s`
        ahead of the clock. One that is `max_jump_s` ahead of both its neighbours moves no
        watermark. A partition that is silent for `idle_s` holds none back once others go on without
        it. When all are silent time stands still or, with `close_when_idle`, goes on by the clock.
        """
        self.check_fields("event_time", [field])
        with blaming("event_time"):
            judged = windowing.stamped(
                self,
                field,
                on_error,
                lag_s=lag_s,
                idle_s=idle_s,
                max_jump_s=max_jump_s,
                max_future_s=max_future_s,
                close_when_idle=close_when_idle,
            )
        return TimedStream(self.topology, judged.then("on time", Pick(False), self.schema).label)

    def window(
        self, window: Window, *, early_s: Seconds | None = None, **options: Unpack[TimedKeywords]
    ) -> WindowedStream:
        """Windows of all rows. See `GroupedStream.window`."""
        return GroupedStream(self, ()).window(window, early_s=early_s, **options)

    # State

    def persistent_aggregate(self, name: str, /, **named: Any) -> StateHandle:
        """One running aggregate of all rows. See `GroupedStream.persistent_aggregate`."""
        return GroupedStream(self, ()).persistent_aggregate(name, **named)

    def partition_persist(
        self,
        name: str,
        state: State,
        updater: Callable[[Any, Any], Any],
        *,
        key: str | Sequence[str] | None = None,
        emits: SchemaLike = None,
        **options: Unpack[PersistKeywords],
    ) -> StateHandle:
        """Update a `State` of your own with each transaction, in order.

        `updater(state, rows)` is given one shard and its rows: a list, or a batch if it is declared
        with `@rs.batch_bolt`. What it returns or yields are the new values. `key` defaults to the
        fields that the stream is partitioned by.
        """
        keys = self.keys if key is None else schemas.names(key)
        with blaming(f"state {name!r}"):
            return persisting.partition_persist(self, name, state, updater, keys, emits, options)

    def write_to(
        self, sink: "FileSink | Upsert", *, name: str | None = None, exactly_once: bool = True
    ) -> None:
        """Write each transaction's rows. `name` is that of the sink's state in the space."""
        # Not at the top, or every task would load the sinks' libraries.
        from raystorm.trident import sinks

        sinks.write_to(self, sink, name=name, exactly_once=exactly_once)

    def state_query(
        self,
        state: StateHandle | Lookup,
        *keys: str,
        function: Callable[[Any, Any], Any] | None = None,
        emits: SchemaLike = None,
    ) -> "Stream":
        """Add what a state holds for these key fields, or nulls.

        A state of your own is read by `function(state, row)`, which emits as in `each`. It is
        called on the shard that has the key or, with no key given, on every shard.
        """
        with blaming("state_query"):
            checks.check_keys(keys, self.schema, self.label)
            return persisting.state_query(self, state, keys, function, emits)

    # For building further operations

    @property
    def scope_keys(self) -> tuple[str, ...]:
        """The hidden key that keeps concurrent DRPC calls apart."""
        return (CALL,) if self.node.function else ()

    def then(
        self,
        name: str,
        step: Step,
        schema: Schema,
        *,
        others: Sequence["Stream"] = (),
        keeps_keys: bool = False,
        rename: bool | None = None,
        **placement: Any,
    ) -> "Stream":
        """Add a step that reads this stream, and perhaps others.

        `rename` is given only with a name of the user's. Others go in brackets, out of the way.
        """
        name = f"({name})" if rename is None else name
        full = Schema(self.node.schema.select(self.scope_keys).fields | schema.fields)
        inputs = tuple(stream.label for stream in (self, *others))
        node = Node(name, step, inputs, full, self.node.function, **placement)
        label = self.topology.nodes.add(node, rename=rename is not False)
        return Stream(self.topology, label, self.keys if keeps_keys else ())

    def repartition(self, grouping: groupings.Grouping, label: str, **placement: Any) -> "Stream":
        name = label.split()[0]
        return self.then(name, Repartition(grouping, label), self.node.schema, **placement)

    def keyed_by(self, keys: tuple[str, ...]) -> "Stream":
        """Partitioned by these keys or, with none, in one task. Rows move only if they must."""
        if not keys:
            return self.global_()
        return self if self.keys == keys else self.partition_by(*keys)

    def check_fields(self, operation: str, fields: Sequence[str]) -> None:
        with blaming(operation):
            checks.check_fields(fields, self.schema, "names", self.label)

    def _apply(
        self,
        mode: Mode,
        function: Any,
        emits: SchemaLike,
        name: str | None,
        keywords: Mapping[str, Any],
    ) -> "Stream":
        label = name or default_name(function)
        with blaming(f"{mode}({label})"):
            code = as_bolt(function)
            options = options_of(code, keywords)
            check_bolt(code, options)
            streams = streams_of(code, emits)
            made = schemas.made_by(mode, code, options, streams, self.schema)
            if code.expects is not None:
                checks.check_expected(Schema.of(code.expects), self.schema, self.label)
            schema = self.node.schema if made is None else made
            if mode == "each" and made is not None:
                schema = schemas.extended(self.node.schema, made)
            keeps_letters = options.on_error == "dead_letter" and not self.node.function
            given = self.with_reentry(label) if keeps_letters else self
            return given.then(
                label,
                Apply(
                    mode,
                    code,
                    options if keeps_letters else replace(options, on_error="stop"),
                    made,
                ),
                schema,
                keeps_keys=mode not in ("map", "flat_map"),
                rename=name is None and not keeps_letters,
                hint=keywords.get("parallelism", getattr(code, "parallelism", None)),
            )

    def with_reentry(self, step: str, *, is_lazy: bool = False) -> "Stream":
        """These rows, and those dead letters of a step that are released."""
        topology = self.topology
        source = Reentry(
            dead_letters.stream_name(topology.name, step), self.schema, is_lazy=is_lazy
        )
        read = Node(
            dead_letters.reentry_name(step),
            Read(source, self.schema, Options(), None),
            (),
            self.schema,
        )
        letters = windowing.readmitted(Stream(topology, topology.nodes.add(read)), self, step)
        if self.keys:
            letters = letters.partition_by(*self.keys)
        return self.then("merge", Pass(), self.schema, others=[letters], keeps_keys=True)

    def _alike(self, other: "Stream") -> "Stream":
        self._check_same_scope(other)
        ours, theirs = self.schema.names, other.schema.names
        if len(ours) != len(theirs):
            raise DefinitionError(
                f"the streams have different fields: {self.schema}, {other.schema}"
            )
        if set(ours) == set(theirs):
            return other if ours == theirs else other.project(*ours)
        return other.project(**dict(zip(ours, theirs, strict=True)))

    def _check_same_scope(self, other: "Stream") -> None:
        if other.topology is not self.topology or other.node.function != self.node.function:
            raise DefinitionError(
                f"{self.label!r} and {other.label!r} must both be transactional streams of one "
                "topology, or parts of one DRPC function; to combine the two kinds, use state_query"
            )


class TimedStream(Stream):
    @cached_property
    def late(self) -> Stream:
        """The rows that are too late, or dated too far ahead. Unread, they are dead letters."""
        return Stream(self.topology, self.node.inputs[0]).then("late", Pick(True), self.schema)
