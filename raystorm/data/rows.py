"""What row code receives: tuples whose fields also go by name."""

from collections import namedtuple
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa

from raystorm.errors import unknown_name

_item = tuple.__getitem__


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an input came from. `task` is the sender's index within its component."""

    component: str
    stream: str
    task: int

    def as_metadata(self) -> dict[str, str]:
        return {"component": self.component, "stream": self.stream, "task": str(self.task)}


class Row(tuple[Any, ...]):
    """One tuple. Read a field as `row.word`, `row["word"]` or `row[0]`, or unpack it."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]] = ()
    _places: ClassVar[dict[str, int]] = {}
    _origin: ClassVar[Origin | None] = None

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return _item(self, key)
        try:
            return _item(self, self._places[key])
        except KeyError:
            known = unknown_name(key, self._fields)
            raise KeyError(f"no field {key!r}; the row has: {known}") from None

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **changes: Any) -> "Row":
        """A copy with other values for these fields."""
        for name in changes.keys() - self._places.keys():
            raise ValueError(f"no field {name!r}; the row has: {unknown_name(name, self._fields)}")
        return row_class(self._fields)(map(changes.get, self._fields, self))

    __replace__ = _replace

    def __repr__(self) -> str:
        return f"Row({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._fields, self._origin, tuple(self))

    # Defining __getattr__ for real would slow every field access.
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@lru_cache(maxsize=4096)
def row_class(names: tuple[str, ...], source: Origin | None = None) -> type[Row]:
    # A namedtuple's accessors are written in C, and work on any tuple.
    accessors = namedtuple("accessors", [f"f{i}" for i in range(len(names))])  # type: ignore[misc]
    members = {
        name: getattr(accessors, f"f{index}")
        for index, name in enumerate(names)
        if not name.startswith("_")
    }
    places = {name: index for index, name in enumerate(names)}
    own = {"__slots__": (), "_fields": names, "_places": places, "_origin": source}
    return type("Row", (Row,), members | own)


def make_rows(kind: type[Row], columns: Sequence[Sequence[Any]], count: int) -> Iterator[Row]:
    return map(kind, zip(*columns, strict=False) if columns else repeat((), count))


def origin(row_or_batch: Row | pa.RecordBatch) -> Origin:
    """The component, stream and task that sent a bolt's input."""
    if isinstance(row_or_batch, Row):
        if row_or_batch._origin is not None:
            return row_or_batch._origin
    elif (notes := row_or_batch.schema.metadata) and b"task" in notes:
        return Origin(notes[b"component"].decode(), notes[b"stream"].decode(), int(notes[b"task"]))
    raise ValueError("only a row or batch that a bolt was given has an origin")


def _rebuild(names: tuple[str, ...], source: Origin | None, values: tuple[Any, ...]) -> Row:
    return row_class(names, source)(values)
