"""Many rows to one SQLite statement, which halves the cost of a row."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

# The most that SQLite allows before 3.32. A longer statement gains nothing.
_STATEMENT_CELLS = 999
# Few enough that their cells are still in the processor's cache when they are bound.
_PAGE_STATEMENTS = 16


def values_clauses(
    columns: Sequence[pa.Array], to_sql: Callable[[pa.Array], list[Any]]
) -> Iterator[tuple[str, list[Any]]]:
    """`VALUES` clauses for all the rows in order, each with its parameters."""
    rows = _PAGE_STATEMENTS * _statement_rows(len(columns))
    for start in range(0, len(columns[0]), rows):
        yield from _clauses([to_sql(column.slice(start, rows)) for column in columns])


def _clauses(page: Sequence[list[Any]]) -> Iterator[tuple[str, list[Any]]]:
    width = len(page)
    row, step = f"({', '.join('?' * width)})", width * _statement_rows(width)
    cells: list[Any] = [None] * (width * len(page[0]))
    for index, column in enumerate(page):
        cells[index::width] = column
    for first in range(0, len(cells), step):
        part = cells[first : first + step]
        yield f"VALUES {', '.join([row] * (len(part) // width))}", part


def _statement_rows(width: int) -> int:
    return max(_STATEMENT_CELLS // width, 1)
