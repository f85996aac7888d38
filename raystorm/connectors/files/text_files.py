"""The lines of text files, as a source."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from raystorm.connectors.files.encodings import Encoding
from raystorm.connectors.files.file_reader import split
from raystorm.connectors.files.file_source import PathLike
from raystorm.connectors.files.lines import LineFormat, Lines, line_ends
from raystorm.connectors.files.pipes import Pipe
from raystorm.connectors.files.records import Decoder, RecordFiles, RecordReader
from raystorm.connectors.files.segments import unread_bytes
from raystorm.connectors.files.storage import S3
from raystorm.connectors.files.tracker import IfReplaced, Tracking
from raystorm.data.decoding import DecodeError
from raystorm.data.schema import Schema
from raystorm.data.spelling import RepeatedHour, Spelling
from raystorm.errors import DefinitionError, InputError
from raystorm.space.space import Space
from raystorm.topology.context import Context
from raystorm.topology.sources import Position, Reader


class _LineReader(RecordReader):
    def _to_batch(self, lines: Lines) -> pa.RecordBatch:
        return self._undecoded(lines) if self._source._is_raw else _batch_of(lines)


class _LineDecoder(NamedTuple):
    encoding: Encoding

    def decode(self, data: bytes) -> pa.RecordBatch:
        try:
            return _batch_of(Lines(memoryview(data), line_ends(data), 0, Encoding()))
        except InputError:
            raise DecodeError(1, self.encoding.problem("the text")) from None


def _batch_of(lines: Lines) -> pa.RecordBatch:
    return pa.record_batch([lines.text], names=["line"])


class TextFiles(RecordFiles):
    """Each line of some files, folders and globs, plain or compressed. "-" is standard input.

    With `follow` it never ends: it waits for more lines and new files, and holds back a last line
    until it is finished. `encoding` and `errors` are Python's, and a byte-order mark overrides
    `encoding`. `if_replaced="new"` reads a rewritten file from its start, and does not stop.
    `poll_s` is the time between listings. A line longer than `max_line_bytes` is an error.
    """

    lag_unit = "bytes"
    _reader = _LineReader
    _reads_pipes = True
    _spelling = Spelling()

    def __init__(
        self,
        *paths: PathLike,
        encoding: str = "utf-8",
        errors: str = "strict",
        follow: bool = False,
        if_replaced: IfReplaced = "stop",
        poll_s: float | None = None,
        max_line_bytes: int = 16 << 20,
        s3: S3 | None = None,
    ) -> None:
        line_format = LineFormat(Encoding.of(encoding, errors), max_line_bytes)
        super().__init__(
            paths, {"line": str}, line_format, Tracking.of(follow, if_replaced, poll_s), s3
        )
        self._pipes: dict[str, Pipe] = {}

    def use_space(self, space: Space) -> None:
        super().use_space(space)
        paths = {f"pipe-{index}": path for index, path in enumerate(self._pipe_paths)}
        self._pipes = {name: Pipe(path, name, self._format, space) for name, path in paths.items()}

    @property
    def needs_driver(self) -> bool:
        return bool(self._pipe_paths)

    def keeps_position(self, partition: str) -> bool:
        return partition in self._pipes

    def lag(self, positions: Mapping[str, Position]) -> int | None:
        if self._pipes:
            return None
        (catalog := self._tracker.catalog).catch_up()
        unread = 0
        for record in catalog.by_path.values():
            for partition in record.partitions:
                stamp, position = split(positions.get(partition))
                if stamp.removesuffix("+") != record.stamp:
                    if (
                        more := unread_bytes(record, self.place_of(partition)[1], position)
                    ) is None:
                        return None
                    unread += more
        return unread

    def in_driver(self, stopped: threading.Event) -> None:
        # Side by side, since one pipe may stay open while another has lines.
        spoolers = [
            threading.Thread(target=pipe.spool, args=(stopped,), name=name, daemon=True)
            for name, pipe in self._pipes.items()
        ]
        for spooler in spoolers:
            spooler.start()
        for spooler in spoolers:
            spooler.join()

    def partitions(self) -> list[str]:
        if self._pipe_paths and not self._pipes:
            raise DefinitionError("a pipe is read through a space, and this run has none")
        return [*self._pipes, *super().partitions()]

    def changed_partitions(self) -> list[str]:
        return [*self._pipes, *super().changed_partitions()]

    def prepare(self, context: Context) -> None:
        super().prepare(context)
        for pipe in self._pipes.values():
            pipe.prepare(context)

    def open(self, partition: str, position: Position) -> Reader:
        if partition in self._pipes:
            return self._pipes[partition].open(position)
        return super().open(partition, position)

    def commit(self, positions: Mapping[str, Position]) -> None:
        for name in positions.keys() & self._pipes.keys():
            self._pipes[name].commit(positions[name])

    def _decoder_for(self, schema: Schema, layout: Any, hour: RepeatedHour | None) -> Decoder:
        return _LineDecoder(self._format.encoding)
