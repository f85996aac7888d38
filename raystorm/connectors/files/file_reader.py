"""Reads one piece of a file wherever the file now lies, and passes over one that has not changed.

A position is that of the format's own reader. Once that has nothing more, it becomes
`[stamp, position]`, so that no later read opens the file while its stamp stays the same. The stamp
ends with `+` if the piece was followed and may still gain lines.
"""

from collections.abc import Callable

import pyarrow as pa

from raystorm.connectors.files.catalog import FileRecord
from raystorm.connectors.files.file_bytes import ChangedError, InputFile
from raystorm.connectors.files.fingerprint import MovedError
from raystorm.connectors.files.segments import SegmentReader
from raystorm.connectors.files.tracker import Tracker
from raystorm.errors import InputError
from raystorm.topology.sources import Position, Reader

_MOST_SEARCHES = 5


def split(position: Position) -> tuple[str, Position]:
    """The stamp, if there is one, and the position of the format's reader."""
    has_stamp = position and isinstance(position[0], str)
    return (position[0], position[1]) if has_stamp else ("", position)


class FileReader(Reader):
    def __init__(
        self,
        tracker: Tracker,
        place: tuple[str, int],
        position: Position,
        *,
        follow: bool,
        on_complete: Callable[[], None],
    ) -> None:
        self._tracker, self._format, self._follow = tracker, tracker.format, follow
        self._name, self._piece = place
        self._on_complete = on_complete
        self.position = position
        self._reader: Reader | None = None
        self._file: InputFile | None = None

    def read(self, max_rows: int, until: Position = None) -> pa.RecordBatch | None:
        if until is not None and split(until)[1] in ([], split(self.position)[1]):
            self.position = until
            return None
        catalog = self._tracker.catalog
        if self._name not in catalog.by_name:
            catalog.catch_up()
            if not catalog.version:  # it was opened with no listing before
                self._tracker.refresh()
        for searches in range(_MOST_SEARCHES):
            if searches:
                self._tracker.refresh()
            record = catalog.by_name.get(self._name)
            try:
                if record and record.gone_since is None:
                    return self._read(record, max_rows, until)
            except MovedError:
                self.close()
            except ChangedError:
                assert record is not None
                problem = "it was truncated or changed in a part that was already read"
                raise self._format.refusal(record.path, problem) from None
            # A follower is read again when a listing finds the file. An empty file had no lines.
            if until is None and (self._follow or record is None):
                self.ended = record is None
                return None
        path = record.path if record and record.path else self._name
        raise InputError(f"cannot read {path!r}: it went away before it was read")

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = self._file = None

    def _read(self, record: FileRecord, max_rows: int, until: Position) -> pa.RecordBatch | None:
        stamp, position = split(self.position)
        grows = self._format.grows(record)
        if until is None and stamp in (record.stamp, record.stamp + "+" * grows):
            is_last = self._piece in record.pieces[-1:]
            self._end(not grows or (stamp == record.stamp and not is_last), grows)
            return None
        if self._file and self._reader and _only_grew(self._file.record, record):
            self._file.record, reader = record, self._reader
        else:
            self.close()
            self._file = self._format.file_of(record)
            reader = self._reader = self._format.open(self._file, self._piece, position)
        batch = reader.read(max_rows, split(until)[1])
        self.position = reader.position
        if until is not None:
            self.position = until if reader.position == split(until)[1] else reader.position
        elif reader.ended or (isinstance(reader, SegmentReader) and reader.is_caught_up):
            self.position = [record.stamp + "+" * (not reader.ended), reader.position or []]
            self._end(reader.ended, grows)
        return batch

    def _end(self, has_ended: bool, grows: bool) -> None:
        self.ended = has_ended
        if has_ended and grows:
            self._on_complete()


def _only_grew(before: FileRecord, now: FileRecord) -> bool:
    """Whether an open reader can go on without checking again what it has read."""
    if before is now:
        return True
    is_unwritten = (before.size, before.mtime_ns) == (now.size, now.mtime_ns)
    if not (now.inode and now.inode == before.inode and (is_unwritten or now.size > before.size)):
        return False
    old, new = before.fingerprint, now.fingerprint
    return old.compression == new.compression and new.steps.startswith(old.steps)
