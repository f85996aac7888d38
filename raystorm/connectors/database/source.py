"""A source that follows a table by a column of rising numbers.

Numbers are drawn in one order and committed in another, so the highest that can be seen is not safe
to pass. The reader notes it, and then the transactions that are writing to the table. Once those
have ended, no lower number can appear, and it reads up to there. A position is the last number.
"""

from collections.abc import Mapping
from contextlib import closing

import pyarrow as pa

from raystorm.connectors.database.table import Address, CellError, Database, Table, TableName
from raystorm.connectors.resetting import reset_command
from raystorm.data.schema import Schema, SchemaLike
from raystorm.errors import InputError
from raystorm.topology.context import Context
from raystorm.topology.settings import require_positive
from raystorm.topology.sources import Position, Reader, Replay, Source

_LOWEST = -(1 << 63)
_BATCH_BYTES = 4 << 20
_FIRST_BATCH_ROWS = 256
_WRITER_POLL_S = 0.01


class TableRows(Source):
    """The columns in `emits` of each row of a table, in the order of `cursor`.

    `cursor` is a unique column whose numbers rise as rows are added, such as an identity. With
    `follow` it never ends, and looks for new rows every `poll_s`. To follow, or to go on from an
    earlier run, the database must draw the numbers, unless you promise with `trust_cursor` that
    each row gets a higher one than all before it.
    """

    replay: Replay = "opaque"

    def __init__(
        self,
        database: Database,
        table: TableName,
        *,
        emits: SchemaLike,
        cursor: str = "id",
        follow: bool = False,
        poll_s: float = 0.2,
        trust_cursor: bool = False,
    ) -> None:
        self._address = Address.of(database, table)
        self.on_driver_node = self._address.is_file
        self.emits = Schema.of(emits)
        self.cursor, self.poll_s, self.bounded = cursor, poll_s, not follow
        require_positive(self, whole=(), real=("poll_s",))
        self.trust_cursor, self._is_running = trust_cursor, False

    def partitions(self) -> list[str]:
        if not self._is_running:
            with closing(self._address.open()) as table:
                table.check([self.cursor, *self.emits.names], [self.cursor], patient=False)
                if not (self.bounded or self.trust_cursor):
                    table.check_followable(self.cursor)
        return [self._partition]

    @property
    def _partition(self) -> str:
        # A position means nothing in another table, or for another cursor.
        return ".".join([*self._address.table, self.cursor])

    def check_resumable(self, positions: Mapping[str, Position]) -> None:
        """A rerun reads only above the last number, so it follows the table too."""
        if positions.get(self._partition) is not None and not self.trust_cursor:
            with closing(self._address.open()) as table:
                table.check_followable(self.cursor)
                if (highest := table.highest(self.cursor)) is not None:
                    _check_was_drawn(table, self.cursor, highest)

    def prepare(self, context: Context) -> None:
        self._is_running, self.context = True, context

    def open(self, partition: str, position: Position) -> Reader:
        return _TableReader(self, self._address.open(), position)


class _TableReader(Reader):
    def __init__(self, source: TableRows, table: Table, position: Position) -> None:
        self.position = position
        self._source, self._table = source, table
        self._after: int = _LOWEST if position is None else position
        #: Every row up to here is committed.
        self._safe = self._after
        #: The highest number seen, and the writers that must end before it is safe.
        self._candidate: tuple[int, set[str]] | None = None
        self._has_looked = False
        self._next_look = 0.0
        self._batch_rows = _FIRST_BATCH_ROWS

    def read(self, max_rows: int, until: Position = None) -> pa.RecordBatch | None:
        source, table = self._source, self._table
        if self._after >= self._safe and not self._find_more():
            self.ended = source.bounded and self._has_looked
            return None
        limit = min(max_rows, self._batch_rows)
        try:
            batch, last = table.rows_between(
                source.cursor, self._after, self._safe, limit, source.emits
            )
        except CellError as error:
            raise InputError(f"{table.address}, {source.cursor} {error.row}: {error}") from None
        self._after = self._safe if len(batch) < limit else last
        if len(batch):
            self.position = last
            self._batch_rows = _BATCH_BYTES * len(batch) // batch.nbytes + 1
        return batch

    def close(self) -> None:
        self._table.close()

    def _check_no_reuse(self) -> None:
        source, drawn = self._source, self._table.last_drawn(self._source.cursor)
        if drawn is not None and drawn < self.position:
            raise InputError(
                f"{self._table.address} was read up to {source.cursor} {self.position}, but its "
                f"numbers now go on from {drawn}, so new rows would be missed. "
                f"To read it afresh: {reset_command(source.context)}"
            )

    def _find_more(self) -> bool:
        source, table = self._source, self._table
        if (source.bounded and self._has_looked) or source.context.now() < self._next_look:
            return False
        if self._candidate is None:
            highest = table.highest(source.cursor)
            if highest is None or highest <= self._safe:
                if self.position not in (None, highest):
                    self._check_no_reuse()
                self._has_looked, self._next_look = True, source.context.now() + source.poll_s
                return False
            if not (source.bounded or source.trust_cursor):
                _check_was_drawn(table, source.cursor, highest)
            self._candidate = highest, table.writers(source.cursor)
        highest, writers = self._candidate
        if writers:
            writers &= table.writers(source.cursor)
        if writers:
            self._next_look = source.context.now() + _WRITER_POLL_S
            return False
        self._safe, self._candidate, self._has_looked = highest, None, True
        return True


def _check_was_drawn(table: Table, cursor: str, highest: int) -> None:
    if (drawn := table.last_drawn(cursor)) is not None and drawn < highest:
        raise InputError(
            f"{table.address} has {cursor} {highest}, but its sequence is at {drawn}, so rows are "
            f"added out of order, and would be missed. {table.how_to_add_cursor()}"
        )
