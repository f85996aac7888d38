"""A write as the steps of `space.lua`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, NoReturn

from raystorm.space.backend import (
    Append,
    ClearTable,
    DefineTable,
    DeleteRows,
    DropTable,
    PutRows,
    SetFormat,
    Trim,
    folded,
)
from raystorm.space.errors import SpaceError
from raystorm.space.records import Change, Clear, Delete, Guard, Put
from raystorm.space.redis import cells

#: A step's name, then its arguments.
Step = tuple[Any, ...]
#: Raises the error for a step that refused. It is given the number that the step returned.
Refusal = Callable[[int], None]

# Lua can pass on only a few thousand arguments at a time.
_STEP_KEYS = 1000


def checks(changes: Sequence[Change], guard: Guard | None) -> Iterator[tuple[Step, Refusal]]:
    if guard is not None:
        expected = () if guard.value is None else (guard.value,)
        yield ("guard", guard.bucket, guard.key, *expected), partial(_raise, guard.refusal())
    appended: Counter[str] = Counter()
    for change in changes:
        if isinstance(change, Append):
            refusal = partial(_raise_full, change, appended[change.log])
            appended[change.log] += change.size_bytes
            if change.max_bytes is not None:
                yield ("room", change.log, change.max_bytes - appended[change.log]), refusal
        elif isinstance(change, DefineTable):
            change.check_names()
            taken = SpaceError(f"table {change.table!r} already exists, in another case")
            yield ("name", folded(change.table), change.table), partial(_raise, taken)


def of(change: Change) -> Iterator[Step]:
    match change:
        case Put(bucket, key, value):
            yield "call", "HSET", f"records:{bucket}", key, bytes(value)
            yield "call", "ZADD", f"keys:{bucket}", 0, key
        case Delete(bucket, key):
            yield "call", "HDEL", f"records:{bucket}", key
            yield "call", "ZREM", f"keys:{bucket}", key
        case Clear(bucket, "", None):
            yield "call", "UNLINK", f"records:{bucket}"
            yield "call", "UNLINK", f"keys:{bucket}"
        case Clear(bucket, start, stop):
            yield "clear", bucket, f"[{start}", "+" if stop is None else f"({stop}"
        case SetFormat(number):
            yield "call", "SET", "format", number
        case Append(log, segments):
            for partition, (rows, width, payload) in segments:
                yield "append", log, partition, rows, width, bytes(payload)
        case Trim(log, partition, before):
            yield "trim", log, partition, *(() if before is None else (before,))
        case _:
            yield from _of_table(change)


def _of_table(change: Change) -> Iterator[Step]:
    match change:
        case DefineTable(table, columns):
            yield "call", "HSET", "tables", folded(table), table
            yield "call", "SADD", f"columns:{table}", *columns.names
        case PutRows(table, rows, key):
            for start in range(0, len(rows), _STEP_KEYS):
                part = rows.slice(start, _STEP_KEYS)
                keys = cells.encode_keys([part[name] for name in key])
                yield "call", "ZADD", f"rows:{table}", *chain.from_iterable(zip(repeat(0), keys))
                for name in part.schema.names:
                    pairs = zip(keys, cells.encode(part[name]), strict=True)
                    yield "call", "HSET", f"cells:{table}:{name}", *chain.from_iterable(pairs)
        case DeleteRows(table, doomed):
            for start in range(0, len(doomed), _STEP_KEYS):
                keys = cells.encode_keys(doomed.slice(start, _STEP_KEYS).columns)
                yield "call", "ZREM", f"rows:{table}", *keys
                yield "each_column", "HDEL", table, *keys
        case ClearTable(table):
            yield "call", "UNLINK", f"rows:{table}"
            yield "each_column", "UNLINK", table
        case DropTable(table):
            yield from _of_table(ClearTable(table))
            yield "call", "UNLINK", f"columns:{table}"
            yield "call", "HDEL", "tables", folded(table)
        case _:
            raise TypeError(f"{change!r} is not a change")


def _raise(error: Exception, _: int) -> NoReturn:
    raise error


def _raise_full(change: Append, earlier_bytes: int, held_bytes: int) -> None:
    change.check_room(held_bytes + earlier_bytes)
