"""The lines of text files, as a source."""

import threading
from collections.abc import Mapping, Sequence

from raystorm.connectors.files.encodings import Encoding
from raystorm.connectors.files.file_bytes import InputFile
from raystorm.connectors.files.file_source import FileSource, PathLike
from raystorm.connectors.files.lines import LineFormat
from raystorm.connectors.files.paths import is_pipe
from raystorm.connectors.files.pipes import Pipe
from raystorm.connectors.files.segments import SegmentReader, segments_of, unread_bytes
from raystorm.connectors.files.storage import S3
from raystorm.errors import DefinitionError
from raystorm.space.space import Space
from raystorm.topology.context import Context
from raystorm.topology.sources import Position, Reader


class TextFiles(FileSource):
    """Each line of some files, folders and globs, plain or gzipped. "-" is standard input.

    With `follow` it never ends: it waits for more lines and new files, and holds back a last line
    until it is finished. A byte-order mark overrides `encoding`. A line longer than
    `max_line_bytes` is an error.
    """

    emits = {"line": str}
    lag_unit = "bytes"

    def __init__(
        self,
        *paths: PathLike,
        encoding: str = "utf-8",
        follow: bool = False,
        max_line_bytes: int = 16 << 20,
        s3: S3 | None = None,
    ) -> None:
        names = self._names_of(paths)
        self._pipe_paths = [name for name in names if is_pipe(name)]
        files = [name for name in names if name not in self._pipe_paths]
        super().__init__(files, follow=follow, s3=s3)
        self._format = LineFormat(Encoding(encoding), max_line_bytes)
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
        places = {partition: self.place_of(partition) for partition in self.partitions()}
        unwanted = self._strays - {self.place_of(partition)[0] for partition in positions}
        unread = [
            unread_bytes(self._file(name), index, positions.get(partition))
            for partition, (name, index) in places.items()
            if name not in unwanted
        ]
        return None if None in unread else sum(filter(None, unread))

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

    def _pieces_of(self, file: InputFile, size: int) -> Sequence[int]:
        return segments_of(file, size, follow=self._follows(file))

    def _open(self, file: InputFile, index: int, position: Position) -> Reader:
        return SegmentReader(file, index, position, self._format, follow=self._follows(file))
