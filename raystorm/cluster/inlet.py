"""A collected stream's rows in the driver, from their arrival until their consumer is done."""

from bisect import insort
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

import pyarrow as pa

_MAX_UNREAD_BYTES = 64 << 20


@dataclass(eq=False, slots=True)
class Delivery:
    #: How many of the stream's rows come before these.
    offset: int
    batch: pa.RecordBatch
    #: How many of these a loop has got past.
    rows_done: int = 0


class Inlet:
    """Not thread-safe: the caller holds the lock."""

    def __init__(self) -> None:
        self.readers = 0
        #: The offset after the last row that arrived.
        self.end = 0
        #: The offset after the last row that `table` gave, and after the last that counts as taken.
        self.shown = self.accepted = 0
        self._waiting: deque[Delivery] = deque()
        self._in_hand: set[Delivery] = set()
        self._size_bytes = 0

    @property
    def has_rows(self) -> bool:
        return bool(self._waiting)

    @property
    def is_full(self) -> bool:
        """With no reader it is being gathered for `table`, however large."""
        return self.readers > 0 and self._size_bytes > _MAX_UNREAD_BYTES

    @property
    def done(self) -> int:
        """The offset before which every row is finished with."""
        first_waiting = self._waiting[0].offset if self._waiting else self.end
        in_hand = (each.offset + each.rows_done for each in self._in_hand)
        return min([max(first_waiting, self.accepted), *in_hand])

    def add(self, batch: pa.RecordBatch) -> None:
        self._waiting.append(Delivery(self.end, batch))
        self.end += len(batch)
        self._size_bytes += batch.get_total_buffer_size()

    def show(self) -> list[pa.RecordBatch]:
        self.shown = self.end
        return [each.batch for each in self._waiting]

    def take(self) -> Delivery | None:
        if not self._waiting:
            return None
        self._in_hand.add(taken := self._waiting.popleft())
        self._size_bytes -= taken.batch.get_total_buffer_size()
        return taken

    def put_back(self, taken: Delivery) -> None:
        """The rows that its loop did not get past wait for the next loop."""
        self._in_hand.remove(taken)
        if taken.rows_done < len(taken.batch):
            rest = Delivery(taken.offset + taken.rows_done, taken.batch.slice(taken.rows_done))
            insort(self._waiting, rest, key=attrgetter("offset"))
            self._size_bytes += rest.batch.get_total_buffer_size()
