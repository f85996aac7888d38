"""Runs a user's SELECT. The caller gives it a transaction that can only read."""

import itertools
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psycopg

from raystorm.data.batches import Indices
from raystorm.space.backend import Column, Query, folded
from raystorm.space.errors import QueryError
from raystorm.space.postgres.connection import Connection, is_outage
from raystorm.space.postgres.values import POSTGRES
from raystorm.space.sql import ONLY_SELECT

# A placeholder, or whatever may hide a question mark: strings, quoted names and comments.
_TOKEN = re.compile(
    r"""\?|\b[eE]'(?:\\.|''|[^'\\])*'|'[^']*'|"[^"]*"|(\$\w*\$).*?\1|--[^\n]*|/\*.*?\*/""", re.S
)
_RUNS_AT_ONCE = 256


def select(db: Connection, query: Query) -> tuple[Indices, dict[str, Column]]:
    statement, bound = _statement(query.sql, len(query.parameters)), POSTGRES.bound(query)
    cursor = psycopg.RawCursor(db)
    try:
        if not query.runs:
            statement, bound = f"{statement} LIMIT 0", [(None,) * len(query.parameters)]
        results = list(_results(cursor, statement, bound, time.monotonic() + query.timeout_s))
    except (psycopg.errors.QueryCanceled, TimeoutError):
        raise query.too_slow() from None
    except psycopg.errors.ReadOnlySqlTransaction:
        raise QueryError(ONLY_SELECT) from None
    except psycopg.Error as error:
        if is_outage(error):
            raise
        raise QueryError(f"cannot run the SELECT: {error.diag.message_primary or error}") from None
    # PostgreSQL gives a name that had no quotes in lower case.
    cased = {folded(name): name for name in query.types}
    names = [cased.get(column.name, column.name) for column in cursor.description or ()]
    return POSTGRES.answered(query, names, results)


def _statement(sql: str, parameters: int) -> str:
    numbers = itertools.count(1)
    numbered = _TOKEN.sub(lambda token: f"${next(numbers)}" if token[0] == "?" else token[0], sql)
    if (wanted := next(numbers) - 1) != parameters:
        raise QueryError(f"the query has {wanted} ?, but was given {parameters} parameter(s)")
    # Only a SELECT can stand here.
    return f"SELECT * FROM ({numbered.rstrip().removesuffix(';')}\n) AS result"


def _results(
    cursor: psycopg.RawCursor[Any], statement: str, bound: Sequence[Any], deadline: float
) -> Iterator[list[Any]]:
    for start in range(0, len(bound), _RUNS_AT_ONCE):
        left_ms = int(1000 * (deadline - time.monotonic()))
        if left_ms <= 0:
            raise TimeoutError
        cursor.connection.execute(f"SET LOCAL statement_timeout = {min(left_ms, 2**31 - 1)}")
        # Unlike `execute`, this never uses the protocol that allows several statements in one.
        cursor.executemany(statement, bound[start : start + _RUNS_AT_ONCE], returning=True)
        yield cursor.fetchall()
        while cursor.nextset():
            yield cursor.fetchall()
