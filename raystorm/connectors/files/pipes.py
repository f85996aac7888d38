"""Brings standard input, or any other pipe of the driver's, to a task through the space.

The driver cuts lines and appends them to a stream, so they can be replayed like a file's. The
stream's size limit holds back whoever writes to the pipe. Beside the stream is one note: the task
writes its run's id there to ask for input, and the driver adds how the input ended. Lines that one
run leaves in a durable space are the first that the next one reads.
"""

import json
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

import pyarrow as pa

from raystorm.connectors.files.encodings import Transcoder, mark_length
from raystorm.connectors.files.lines import LineCutter, LineFormat, reading
from raystorm.connectors.files.paths import STANDARD_INPUT
from raystorm.connectors.files.pipe_reader import PipeReader, StoppedError, keep_trying
from raystorm.errors import InputError
from raystorm.space.errors import SpaceUnavailableError, StreamFullError
from raystorm.space.records import Put
from raystorm.space.space import Space
from raystorm.space.stream import Cursor, Stream
from raystorm.topology.context import Context
from raystorm.topology.sources import Position, Reader

_NOTES = "pipes"
_SPOOL_BYTES = 128 << 20
_ROWS_PER_WRITE = 1 << 18
_POLL_S = 0.02


class Pipe:
    """One pipe in one run. The driver calls `spool`, and a task the rest."""

    def __init__(self, path: str, partition: str, line_format: LineFormat, space: Space) -> None:
        self._path = path
        self._partition = partition
        self._format = line_format
        self._space = space
        self._run = uuid.uuid4().hex

    def prepare(self, context: Context) -> None:
        self._reader = context.topology, context.component

    def open(self, position: Position) -> Reader:
        stream = self._stream
        if self._note(stream.name).get("run") != self._run:
            self._write_note(stream.name)
        cursor = stream.resume(*self._reader, 0, position)
        return _SpoolReader(cursor, partial(self._note, stream.name))

    def commit(self, position: Position) -> None:
        self._stream.commit(*self._reader, {0: position})

    def spool(self, stopped: threading.Event) -> None:
        with suppress(StoppedError):
            name, error = self._await_request(stopped), ""
            try:
                with reading("standard input" if self._path == STANDARD_INPUT else self._path):
                    self._copy(self._space.stream(name), stopped)
            except StoppedError:
                raise
            except Exception as problem:  # the task would otherwise wait for ever
                error = str(problem) or repr(problem)
            while not stopped.wait(_POLL_S):
                with suppress(SpaceUnavailableError):
                    self._write_note(name, end=error)
                    return

    @cached_property
    def _stream(self) -> Stream:
        name = "/".join([*self._reader, self._partition])
        return self._space.stream(name, {"line": str}, max_bytes=self._spool_bytes)

    @property
    def _spool_bytes(self) -> int:
        # `errors` can make a line four times as long, and the longest must still fit.
        return max(_SPOOL_BYTES, 8 * self._format.max_line_bytes)

    def _note(self, name: str) -> dict[str, str]:
        [note] = self._space.records.get(_NOTES, [name])
        return json.loads(note or "{}")

    def _write_note(self, name: str, **members: str) -> None:
        note = json.dumps({"run": self._run, **members}).encode()
        self._space.records.write([Put(_NOTES, name, note)])

    def _await_request(self, stopped: threading.Event) -> str:
        while not stopped.wait(_POLL_S):
            with suppress(SpaceUnavailableError):
                for name, note in self._space.records.scan(_NOTES):
                    if json.loads(note)["run"] == self._run:
                        return name
        raise StoppedError

    def _copy(self, stream: Stream, stopped: threading.Event) -> None:
        pipe_reader = PipeReader(self._path, stopped)
        encoding = self._format.encoding.for_input(head := pipe_reader.head())
        transcoder = None if encoding.is_utf8 else Transcoder(encoding)
        pipe_reader.skip(start := mark_length(head))

        def read(size: int) -> bytes:
            while transcoder:
                chunk = pipe_reader.read(size)
                if (text := transcoder.to_utf8(chunk, final=not chunk)) or not chunk:
                    return text
            return pipe_reader.read(size)

        cutter = LineCutter(read, encoding, start, self._format.max_line_bytes)
        while lines := cutter.next(_ROWS_PER_WRITE, follow=False):
            batch = pa.record_batch([lines.text], names=["line"])
            keep_trying(partial(stream.write, batch, timeout_s=0.2), StreamFullError, stopped)


class _SpoolReader(Reader):
    def __init__(self, cursor: Cursor, note: Callable[[], dict[str, str]]) -> None:
        self._cursor = cursor
        self._note = note

    def read(self, max_rows: int, until: Position = None) -> pa.RecordBatch | None:
        cursor = self._cursor
        # Asked first, because the last lines are written before the end is noted.
        end = self._note().get("end") if until is None else None
        batch = cursor.read(max_rows if until is None else min(max_rows, until - cursor.offset))
        if batch is not None:
            self.position = cursor.offset
        elif end:
            raise InputError(end)
        else:
            self.ended = end is not None or until is not None
        return batch
