"""Keeps a source's catalog in step with its files.

The driver lists everything once. While the source follows, only its first task lists, and the
others read the catalog. That task looks at a path as soon as it hears of a change there, and lists
everything now and then, for the changes of which it cannot hear.
"""

import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Literal, Protocol, Self, get_args

from raystorm.connectors.files.catalog import Catalog, FileRecord
from raystorm.connectors.files.file_bytes import InputFile
from raystorm.connectors.files.fingerprint import MovedError
from raystorm.connectors.files.matching import Matching, Policy
from raystorm.connectors.files.paths import Paths, stat_at
from raystorm.connectors.files.progress import mount_of
from raystorm.connectors.files.storage import S3_SCHEME, Stat, wait_before_reading_s
from raystorm.connectors.files.watcher import Watcher
from raystorm.errors import DefinitionError, InputError
from raystorm.space.records import Delete, GuardError
from raystorm.topology.sources import Position, Reader

IfReplaced = Literal["stop", "new"]

#: How long a source that does not follow waits for a rotation. A copy then counts as a new file.
_PATIENCE_S = 60.0
_RETRY_S = 0.1
#: A followed file is new only after this long, which passes over most temporary files.
_YOUNG_S = 0.25
#: A doubt must last this long to stop a follower, since a file may be seen half written.
_DOUBT_S = 1.0
#: Listing at this pace takes about a hundredth of a core.
_LISTED_FILES_PER_S = 1000
_SHORTEST_DISK_INTERVAL_S = 0.5
_S3_INTERVAL_S = 2.0, 30.0


class Format(Protocol):
    """What the tracker and the readers must ask of the kind of file."""

    def file_of(self, record: FileRecord) -> InputFile: ...
    def open(self, file: InputFile, piece: int, position: Position) -> Reader: ...
    def grows(self, record: FileRecord) -> bool: ...
    def with_pieces(self, record: FileRecord) -> FileRecord: ...
    def from_line(self, record: FileRecord, line: int | None) -> FileRecord: ...
    def is_intact(self, record: FileRecord) -> bool: ...
    def refusal(self, path: str, problem: str) -> InputError: ...


@dataclass(frozen=True)
class Tracking:
    follow: bool
    replaced_is_new: bool
    poll_s: float | None

    @classmethod
    def of(cls, follow: bool, if_replaced: IfReplaced, poll_s: float | None) -> Self:
        if if_replaced not in get_args(IfReplaced):
            raise DefinitionError(f"if_replaced is 'stop' or 'new', not {if_replaced!r}")
        if poll_s is not None and not poll_s > 0:
            raise DefinitionError(f"poll_s is a positive number of seconds, not {poll_s!r}")
        return cls(follow, if_replaced == "new", poll_s)


class Tracker:
    def __init__(
        self,
        catalog: Catalog,
        paths: Paths,
        file_format: Format,
        tracking: Tracking,
        now: Callable[[], float],
    ) -> None:
        self.catalog, self._paths, self.format = catalog, paths, file_format
        self._tracking, self._now = tracking, now
        self._watcher: Watcher | None = None
        #: When each new file that is not yet admitted was first seen.
        self._waiting: dict[str, float] = {}
        self._listed: Collection[str] = ()
        self._rulings: dict[str, int | None] = {}
        self._doubted_since = self._moving_since = math.inf
        self._next_disk = self._next_s3 = -math.inf
        self._s3_changed_at: float | None = None

    def start(self, space_folder: str) -> None:
        """List everything, as the driver does before a run."""
        listed = self._paths.on_disk() | self._paths.in_s3()
        self._paths.check(listed, may_match_later=self._tracking.follow)
        with suppress(GuardError):
            self._move_with_space(space_folder, listed)
        self.refresh(listed)

    def refresh(self, first_listing: dict[str, Stat] | None = None) -> None:
        """List everything until the catalog is right, or raise what is in doubt."""
        deadline, listed, doubts = time.monotonic() + _PATIENCE_S, first_listing, None
        while True:
            self.catalog.catch_up()
            listed = listed or self._paths.on_disk() | self._paths.in_s3()
            is_patient = self._tracking.follow or time.monotonic() < deadline
            with self._unless_files_move(time.monotonic()):
                if first_listing is not None:
                    self._lose_sight_of_others(listed)
                matching = self._match(self._differing(listed, ("/", S3_SCHEME)), is_patient)
                # Seen twice, since a listing is no snapshot.
                if matching.doubts and matching.doubts == doubts:
                    raise self.format.refusal(*min(doubts.items()))
                doubts = matching.doubts
                if not (doubts or (matching.waiting and not self._tracking.follow)):
                    self._listed = listed
                    return self._store(matching)
            time.sleep(_RETRY_S)
            listed = None

    def order(self) -> list[str]:
        """The paths of the known files: rotated logs first, and then as they were last listed."""
        known = self.catalog.by_path
        others = sorted(known.keys() - self._listed, key=lambda path: known[path].mtime_ns)
        return [*others, *filter(known.__contains__, self._listed)]

    def poll(self) -> None:
        """Take in what has changed. It waits only for objects in S3 to be a second old."""
        now = self._now()
        if self._paths.has_disk:
            # If this fails, what was heard is lost, so the next call must list everything.
            due, self._next_disk = self._next_disk, -math.inf
            with self._unless_files_move(now):
                self._next_disk = self._poll_disk(now, due)
        if self._paths.has_s3 and now >= self._next_s3:
            with suppress(MovedError, GuardError):
                self._poll_s3(now)

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    @contextmanager
    def _unless_files_move(self, now: float) -> Iterator[None]:
        """A listing that is overtaken by a change is dropped, but not time after time."""
        try:
            with suppress(GuardError):
                yield
            self._moving_since = math.inf
        except MovedError as error:
            self._moving_since = min(self._moving_since, now)
            if now > self._moving_since + _PATIENCE_S:
                raise InputError(
                    f"for a minute, files have moved before they could be read, last {error}"
                ) from None

    def _poll_disk(self, now: float, due: float) -> float:
        """Gives the time of the next whole listing."""
        self._watcher = self._watcher or Watcher()
        heard, known = self._watcher.changed_paths(), self.catalog.by_path
        if heard is None or now >= due or any(map(os.path.islink, heard)):
            differing = self._differing(self._paths.on_disk(), ("/",))
            folders = {*self._paths.folders, *map(os.path.dirname, self._paths.named)}
            size = len(known) + 10 * len(folders)
            interval_s = max(size / _LISTED_FILES_PER_S, _SHORTEST_DISK_INTERVAL_S)
            due = (
                now if self._watcher.watch(folders) else now + (self._tracking.poll_s or interval_s)
            )
        else:
            paths = (
                p for p in sorted({*heard, *self._waiting}) if p in known or self._paths.wants(p)
            )
            differing = self._differing_at({path: stat_at(path) for path in paths})
        if not differing:
            self._waiting, self._doubted_since = {}, math.inf
            return due
        matching = self._match(differing, is_patient=True, delays_new=True)
        waiting = matching.waiting | matching.doubts.keys()
        self._waiting = {path: self._waiting.get(path, now) for path in waiting}
        if matching.doubts:
            self._doubted_since = min(self._doubted_since, now)
            if now >= self._doubted_since + _DOUBT_S:
                raise self.format.refusal(*min(matching.doubts.items()))
            return now
        self._doubted_since = math.inf
        self._store(matching)
        return due

    def _poll_s3(self, now: float) -> None:
        if differing := self._differing(self._paths.in_s3(), (S3_SCHEME,)):
            # While there is other work, the next listing is better than a wait.
            ready = {p: stat for p, stat in differing.items() if not wait_before_reading_s(stat)}
            matching = self._match(ready or differing, is_patient=True)
            if matching.doubts:
                raise self.format.refusal(*min(matching.doubts.items()))
            self._store(matching)
            self._s3_changed_at = now
        self._s3_changed_at = self._s3_changed_at or now
        shortest, longest = _S3_INTERVAL_S
        interval_s = min(max((now - self._s3_changed_at) / 4, shortest), longest)
        self._next_s3 = now + (self._tracking.poll_s or interval_s)

    def _differing(
        self, listed: Mapping[str, Stat], roots: tuple[str, ...]
    ) -> dict[str, Stat | None]:
        """Takes a whole listing. Known files outside the paths are looked at too."""
        unlisted = (p for p in self.catalog.by_path.keys() - listed.keys() if p.startswith(roots))
        others = {p: None if p.startswith(S3_SCHEME) else stat_at(p) for p in sorted(unlisted)}
        return self._differing_at(listed) | self._differing_at(others)

    def _differing_at(self, stats: Mapping[str, Stat | None]) -> dict[str, Stat | None]:
        known = self.catalog.by_path
        return {
            path: stat
            for path, stat in stats.items()
            if (not (stat and known[path].has(stat)) if path in known else stat)
        }

    def _match(
        self, differing: dict[str, Stat | None], is_patient: bool, *, delays_new: bool = False
    ) -> Matching:
        now, known = self._now(), self.catalog.by_path
        self._rulings = self.catalog.rulings()
        for path in self._rulings.keys() & known.keys() - differing.keys():
            differing[path] = Stat(*known[path][2:6])

        def is_too_young(path: str) -> bool:
            return delays_new and now < self._waiting.get(path, now) + _YOUNG_S

        tracking, is_intact = self._tracking, self.format.is_intact
        policy = Policy(
            tracking.replaced_is_new, is_intact, is_too_young, is_patient, self._rulings
        )
        matching = Matching(self.catalog, self._paths, policy, time.time())
        objects = {path: stat for path, stat in differing.items() if path.startswith(S3_SCHEME)}
        if wait_s := max(map(wait_before_reading_s, objects.values()), default=0):
            time.sleep(wait_s)
        matching.match_objects(objects)
        matching.match_files({p: stat for p, stat in differing.items() if p not in objects})
        return matching

    def _lose_sight_of_others(self, listed: Mapping[str, Stat]) -> None:
        """Files that an earlier run read under other paths are no longer followed."""
        known, wants = self.catalog.by_path, self._paths.wants
        unlisted = (known[path] for path in known.keys() - listed.keys())
        if others := [r for r in unlisted if r.inode and not (wants(r.path) or wants(r.home))]:
            self.catalog.write({r.name: r._replace(gone_since=time.time()) for r in others})

    def _store(self, matching: Matching) -> None:
        mount = cache(mount_of)

        def completed(record: FileRecord | None) -> FileRecord | None:
            if record is None or record.gone_since is not None:
                return record
            record = self.format.with_pieces(record)
            if record.path in self._rulings:
                record = self.format.from_line(record, self._rulings[record.path])
            return record._replace(
                mount=mount(os.path.dirname(record.path)) if record.inode else ""
            )

        changes = {name: completed(record) for name, record in matching.changes.items()}
        for path, backup in matching.backups.items():
            if self._rulings[path] != 1:
                # What is unread in the backup is in the edited file too.
                changes[backup.name] = backup._replace(pieces=(), has_all_pieces=True)
        placed = {record.path for record in changes.values() if record and not record.gone_since}
        done = [
            Delete(self.catalog.bucket, self.catalog.ruling_key(p))
            for p in placed & self._rulings.keys()
        ]
        if changes:
            self.catalog.write(changes, done)

    def _move_with_space(self, folder: str, listed: Collection[str]) -> None:
        """A project that is copied whole has its files in the same places beside its space."""
        catalog = self.catalog
        before, catalog.space_folder = catalog.space_folder, folder
        if before in ("", folder) or not folder:
            return

        def moved(path: str) -> str:
            return path and os.path.normpath(os.path.join(folder, os.path.relpath(path, before)))

        records = (r for r in catalog.by_path.values() if r.inode and r.path not in listed)
        catalog.write(
            {
                record.name: record._replace(path=moved(record.path), home=moved(record.home))
                for record in records
                if moved(record.path) not in catalog.by_path and stat_at(moved(record.path))
            }
        )
