"""Remembers files on disk in a space, so that each keeps one name for all tasks and runs.

A record is written before its name is used in a position, and is lost in a power cut only with
that position. Each listing reads the records before it looks at the disk, and writes only if no
other listing has since, so an old view of the disk never replaces a newer one.

A name is never given twice, so one whose record is gone will never stand for a file again.
"""

import errno
import json
import math
import os
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import cache
from typing import Any, BinaryIO

import pyarrow as pa

from raystorm.connectors.files.discovery import Discovery
from raystorm.connectors.files.file_bytes import ChangedError, GzippedError, InputFile, quoted
from raystorm.connectors.files.identity import Identity, Look, MovedError
from raystorm.connectors.files.matching import Matching
from raystorm.connectors.files.partition_names import KnownName
from raystorm.connectors.files.storage import DISK
from raystorm.space.records import Change, Delete, Guard, GuardError, Put
from raystorm.space.space import Space

_BUCKET = ":files"
_SERIAL = "serial"
#: How long a source that lists only once waits for a rotation. A copy then counts as a new file.
_PATIENCE_S = 60.0
_POLL_S = 0.1
_MOST_SEARCHES = 3
#: A file may be put back. So it is kept this long, and until this many have gone after it.
REMEMBERED_S = 30 * 86_400.0
REMEMBERED_FILES = 10_000

Lister = Callable[[], Iterable[str]]


class KnownFiles:
    """One task's view of the records. A pickled one starts afresh."""

    def __init__(self, space: Space, follow: bool) -> None:
        self._space, self._follow = space, follow
        self._folder = os.path.realpath(space.location) if space.is_folder else ""
        self._by_name: dict[str, Identity] | None = None
        #: What the last listing found, and how those files and any others that it listed looked.
        self._found: list[Identity] = []
        self._looks: dict[str, Look] = {}
        self._listed: set[str] | None = None
        self._is_unsettled = False
        #: Most records are as they were at the last listing, and decoding is slow.
        self._decoded: dict[bytes, Identity] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownFiles, (self._space, self._follow)

    def listing(self, paths: Lister) -> Iterable[tuple[Identity, int, bool]]:
        """Each file with its size, and whether it is at one of the paths or has left one."""
        if not self._is_unchanged(set(paths())):
            self.search(paths)
        for file in self._found:
            size = file.plain_bytes or self._looks[file.path].stat.st_size
            yield file, size, file.path in (self._listed or ())

    def search(self, paths: Lister, also: Collection[str] = ()) -> None:
        wanted = {*also, *(file.name for file in self._found)}
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            serial, known = self._load()
            first_new, listed = int(serial or 0), self._look_at(paths())
            is_patient = self._follow or time.monotonic() < deadline
            try:
                matching = Matching(self._moved_with_space(known, listed), listed, wanted)
                is_settled = Discovery(matching).admit(
                    first_new, follow=self._follow, is_patient=is_patient
                )
            except MovedError:
                continue
            if not (is_settled or self._follow):
                time.sleep(_POLL_S)
            elif self._store(serial, known, matching.placed):
                break
        files = [
            f for f in matching.placed.values() if matching.concerns(f) or f.serial > first_new
        ]
        order = {path: index for index, path in enumerate(listed)}
        self._found = sorted(files, key=lambda file: order.get(file.path, -1))
        self._looks = listed | {file.path: matching.looks[file.path] for file in files}
        self._listed, self._is_unsettled = set(listed), not is_settled

    def forget_gone(self, begun: Collection[str], now: float) -> set[str]:
        """Forget those long gone of these files and of any beside them. Gives the names left."""
        serial, known = self._load()
        # Other records may be of another machine's files.
        folders = {os.path.dirname(path) for path, file in known.items() if file.name in begun}
        mount_of = cache(_mount_of)
        changed, gone = [], {}
        for path, file in known.items():
            if (folder := os.path.dirname(path)) in folders:
                # While its disk is not mounted, nothing can be said of it.
                is_gone = _is_absent(path) and mount_of(folder) == file.mount
                if is_gone and file.gone_since is not None:
                    gone[path] = file.gone_since
                elif is_gone or file.gone_since is not None:
                    changed.append(replace(file, gone_since=now if is_gone else None))
        latest = [math.inf, *sorted(gone.values(), reverse=True)][REMEMBERED_FILES:]
        before = min(latest[0], now - REMEMBERED_S) if latest else -math.inf
        self._write(serial, changed, [path for path, since in gone.items() if since < before])
        return {file.name for file in self._load()[1].values()}

    def get(self, name: str) -> Identity | None:
        if self._by_name is None or (self._listed is None and name not in self._by_name):
            self._load()
        assert self._by_name is not None
        return self._by_name.get(name)

    def confirm(self, file: Identity, look: Look) -> bool:
        """Whether that is the file. The record comes to cover all of the head that was read."""
        if not file.is_in_place(look):
            return False
        if len(look.head) > file.head_bytes:
            grown = file.seen(file.path, look)
            guard = Guard(_BUCKET, quoted(file.path), _encoded(file))
            try:
                self._space.records.write([_put(grown)], guard=guard, durable=False)
            except GuardError:
                self._load()
                return (now := self.get(file.name)) is not None and self.confirm(now, look)
            self._remember([grown])
        return True

    def _is_unchanged(self, paths: set[str]) -> bool:
        if paths != self._listed or self._is_unsettled:
            return False
        before, now = self._looks, self._look_at(self._looks)
        if _marks(before) != _marks(now):
            return False
        self._looks = now
        return True

    def _moved_with_space(
        self, known: dict[str, Identity], listed: Collection[str]
    ) -> dict[str, Identity]:
        """A project that is copied whole has its files in the same places beside its space."""
        files = dict(known)
        for path, file in known.items():
            if self._folder and file.space_folder not in ("", self._folder) and path not in listed:
                beside = os.path.relpath(path, file.space_folder)
                there = os.path.normpath(os.path.join(self._folder, beside))
                if there not in files and os.path.isfile(there):
                    files[there] = replace(files.pop(path), path=there)
        return files

    def _look_at(self, paths: Iterable[str]) -> dict[str, Look]:
        return {path: look for path in paths if (look := Look.at(path, self._looks.get(path)))}

    def _load(self) -> tuple[bytes | None, dict[str, Identity]]:
        records = dict(self._space.records.scan(_BUCKET))
        serial = records.pop(_SERIAL, None)
        before = self._decoded
        self._decoded = {r: before.get(r) or Identity(**json.loads(r)) for r in records.values()}
        files = self._decoded.values()
        self._by_name = {file.name: file for file in files}
        return serial, {file.path: file for file in files}

    def _store(
        self, serial: bytes | None, known: dict[str, Identity], placed: dict[str, Identity]
    ) -> bool:
        mount_of = cache(_mount_of)
        files = (
            replace(file, space_folder=self._folder, mount=mount_of(os.path.dirname(path)))
            for path, file in placed.items()
        )
        changed = [file for file in files if file != known.get(file.path)]
        names = {file.name for file in changed}
        left = [path for path, file in known.items() if file.name in names and path not in placed]
        return self._write(serial, changed, left)

    def _write(self, serial: bytes | None, changed: list[Identity], left: list[str]) -> bool:
        """False if another listing has written since `serial` was read."""
        next_serial = max([int(serial or 0), *(file.serial for file in changed)]) + 1
        changes: list[Change] = [Delete(_BUCKET, quoted(path)) for path in left]
        changes += [*map(_put, changed), Put(_BUCKET, _SERIAL, b"%d" % next_serial)]
        with suppress(GuardError):
            if changed or left:
                guard = Guard(_BUCKET, _SERIAL, serial)
                self._space.records.write(changes, guard=guard, durable=False)
            self._remember(changed)
            return True
        return False

    def _remember(self, files: Iterable[Identity]) -> None:
        assert self._by_name is not None
        self._by_name.update((file.name, file) for file in files)


class KnownFile(InputFile):
    """Is read wherever it now lies. Nothing is returned from another file that took its place."""

    def __init__(self, name: KnownName, files: KnownFiles, paths: Lister) -> None:
        super().__init__(str(name), DISK)
        self._origin, self._files, self._paths = name.origin, files, paths
        self._confirmed: Look | None = None

    @property
    def path(self) -> str:
        file = self._files.get(self.name)
        return file.path if file else self._origin

    @property
    def plain_bytes(self) -> int | None:
        file = self._files.get(self.name)
        return file.plain_bytes if file else None

    @property
    def is_copy(self) -> bool:
        file = self._files.get(self.name)
        return bool(file and file.is_copy)

    @property
    def is_forgotten(self) -> bool:
        return self._files.get(self.name) is None

    def open(self) -> BinaryIO:
        return self._opened(DISK.open, lambda _: b"")[0]

    def open_for_arrow(self) -> pa.NativeFile:
        return self._opened(DISK.open_for_arrow, lambda _: b"")[0]

    def size(self) -> int:
        with self.open() as stream:
            return os.fstat(stream.fileno()).st_size

    def read_at(self, offset: int, size: int) -> bytes:
        stream, data = self._opened(DISK.open, lambda opened: os.pread(opened, size, offset))
        stream.close()
        if self.plain_bytes is not None:
            raise GzippedError
        return data

    def _opened(
        self, open_path: Callable[[str], Any], read: Callable[[int], bytes]
    ) -> tuple[Any, bytes]:
        for searches in range(1 if self.can_wait else 1 + _MOST_SEARCHES):
            if searches:
                self._files.search(self._paths, [self.name])
            with suppress(FileNotFoundError), ExitStack() as undo:
                if file := self._files.get(self.name):
                    stream = undo.enter_context(open_path(file.path))
                    # Checked afterwards, since it can be truncated at any moment.
                    data = read(stream.fileno())
                    if self._is_it(file, stream.fileno()):
                        undo.pop_all()
                        return stream, data
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))

    def _is_it(self, file: Identity, descriptor: int) -> bool:
        if not (self._confirmed and self._confirmed.is_current(os.fstat(descriptor))):
            look = Look.of(descriptor)
            if len(look.head) > file.head_bytes and file.was_blank(look):
                # It may have been rotated unseen, which only the record as it is can show.
                self._files.search(self._paths, [self.name])
                file = self._files.get(self.name) or file
            if not self._files.confirm(file, look):
                return False
            # An open reader checks only its last bytes, and would miss an edit that keeps the size.
            before = (self._confirmed or look).head
            if file.was_edited and not look.head.startswith(before[: len(look.head)]):
                raise ChangedError
            self._confirmed = look
        return True


def _marks(looks: dict[str, Look]) -> dict[str, tuple[int, bytes, int]]:
    return {path: look.mark for path, look in looks.items()}


def _is_absent(path: str) -> bool:
    """Not so if its folder is merely out of reach."""
    try:
        os.lstat(path)
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ENOTDIR)
    return False


def _mount_of(folder: str) -> str:
    while not os.path.ismount(folder) and (parent := os.path.dirname(folder)) != folder:
        folder = parent
    return folder


def _encoded(file: Identity) -> bytes:
    return json.dumps(asdict(file)).encode()


def _put(file: Identity) -> Put:
    return Put(_BUCKET, quoted(file.path), _encoded(file))
