"""What all sources of files share: finding the files, and opening their partitions."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from raystorm.connectors.files.file_bytes import InputFile, quoted, unquoted
from raystorm.connectors.files.file_history import FileHistory
from raystorm.connectors.files.known_files import KnownFile, KnownFiles
from raystorm.connectors.files.lines import reading
from raystorm.connectors.files.partition_names import KnownName, partition_of, place_of
from raystorm.connectors.files.paths import FilePattern, S3Pattern
from raystorm.connectors.files.storage import S3, at_start, storage_of
from raystorm.errors import DefinitionError
from raystorm.space.space import Space
from raystorm.topology.context import Context
from raystorm.topology.sources import Position, Reader, Replay, Source

PathLike = str | os.PathLike[str]

_TIDYING_S = 3600.0


class FileSource(Source):
    replay: Replay = "transactional"
    reads_in_parallel = True
    unlisted_are_gone = True

    def __init__(self, names: Sequence[str], *, follow: bool, s3: S3 | None) -> None:
        self._s3 = s3
        self._patterns: list[FilePattern | S3Pattern] = []
        for name in names:
            if isinstance(storage := storage_of(name, self._s3), S3):
                self._s3 = storage
                self._patterns.append(S3Pattern(name, storage))
            else:
                self._patterns.append(FilePattern(name))
        # Another node of a cluster may lack the files, or have others at the same paths.
        self.on_driver_node = bool(self._disk_patterns)
        self._follow = follow
        self.bounded = not (follow and names)
        self._space_folder: str | None = None
        self._context: Context | None = None
        self._known: KnownFiles | None = None
        self._history: FileHistory | None = None
        self._next_tidying = 0.0
        #: Files that had been rotated out of the patterns when this run first saw them.
        self._strays: set[str] = set()
        self._matched: set[str] = set()
        #: By name and size, so that a file that has not changed is not opened at each listing.
        self._pieces: dict[tuple[str, int], Sequence[int]] = {}

    @classmethod
    def _names_of(cls, paths: Sequence[PathLike]) -> list[str]:
        if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
            kind = cls.__name__
            raise DefinitionError(f"{kind} takes one or more paths, as in {kind}(*paths)")
        return list(dict.fromkeys(os.fsdecode(path) for path in paths))

    def use_space(self, space: Space) -> None:
        self._space_folder = os.path.join(os.path.realpath(space.location), "")
        self._known = KnownFiles(space, self._follow) if self._disk_patterns else None
        self._strays, self._matched = set(), set()

    def prepare(self, context: Context) -> None:
        self._context = context
        self._tidy()

    def partitions(self) -> list[str]:
        self._history = None
        self._tidy()
        # A followed file may vanish for a while. One that is missing at the start is a mistake.
        with self._listing():
            for pattern in () if self._context else self._patterns:
                pattern.check(may_match_later=self._follow)
        files = dict.fromkeys(self._files())
        with self._listing():
            pieces = {file: self._pieces.get(file) or self._look_into(*file) for file in files}
        if self._context:
            self._pieces = pieces
        names = (partition_of(name, i) for (name, _), indices in pieces.items() for i in indices)
        return list(dict.fromkeys(names))

    def open(self, partition: str, position: Position) -> Reader:
        name, index = self.place_of(partition)
        # Another topology, or this one before a reset, may be why the space knows it.
        if position is None and name in self._strays and not self._has_reached(name):
            return _Nothing()
        return self._open(self._file(name), index, position)

    def place_of(self, partition: str) -> tuple[str, int]:
        return place_of(partition)

    @abstractmethod
    def _pieces_of(self, file: InputFile, size: int) -> Sequence[int]: ...

    @abstractmethod
    def _open(self, file: InputFile, index: int, position: Position) -> Reader: ...

    @property
    def _disk_patterns(self) -> list[FilePattern]:
        return [pattern for pattern in self._patterns if isinstance(pattern, FilePattern)]

    def _has_reached(self, name: str) -> bool:
        if self._context is None:
            return False
        self._history = self._history or FileHistory(self._context)
        return self._history.has_reached(name)

    def _tidy(self) -> None:
        context, known = self._context, self._known
        if context and known and context.now() >= self._next_tidying:
            if context.task_index == 0:
                FileHistory(context).forget_gone(known, context.now())
            self._matched = set(filter(known.get, self._matched))
            self._strays = set(filter(known.get, self._strays))
            self._next_tidying = context.now() + _TIDYING_S

    def _listing(self) -> AbstractContextManager[None]:
        return nullcontext() if self._context else at_start()

    def _files(self) -> Iterator[tuple[str, int]]:
        """The name and size of each."""
        for file, size, matches in self._known.listing(self._disk_paths) if self._known else ():
            if matches:
                self._matched.add(file.name)
                self._strays.discard(file.name)
            elif file.name not in self._matched:
                self._strays.add(file.name)
            yield file.name, size
        others = [p for p in self._patterns if isinstance(p, S3Pattern) or not self._known]
        with self._listing():
            yield from [(quoted(path), size) for path, size in self._matches(others)]

    def _disk_paths(self) -> list[str]:
        return [path for path, _ in self._matches(self._disk_patterns)]

    def _matches(self, patterns: Iterable[FilePattern | S3Pattern]) -> Iterator[tuple[str, int]]:
        for pattern in patterns:
            for path, size in pattern.files():
                if not (self._space_folder and path.startswith(self._space_folder)):
                    yield path, size

    def _look_into(self, name: str, size: int) -> Sequence[int]:
        file = self._file(name)
        file.can_wait = self._follow
        with reading(file.path), suppress(FileNotFoundError):  # removed since it was listed
            return self._pieces_of(file, size)
        return ()

    def _file(self, name: str) -> InputFile:
        if self._known and (known := KnownName.of(name)):
            return KnownFile(known, self._known, self._disk_paths)
        return InputFile(name, storage_of(unquoted(name), self._s3))

    def _follows(self, file: InputFile) -> bool:
        return self._follow and file.storage.files_grow


class _Nothing(Reader):
    def read(self, max_rows: int, until: Position = None) -> None:
        self.ended = True
