"""Decides which file is which, from content and inodes.

1. A known file is the file that goes on from its fingerprint. If several do, it is the one with its
   inode, or else the one at its path. Only a file that has left its place is looked for elsewhere.
2. Any other file in the source's paths is new.
3. A new file at the path of a known one is in doubt if the known one is nowhere, or if the two
   resemble each other. The exception is one that is nowhere, when all that was read of it is still
   at its path: that is the same file.

Names decide nothing here. `rotation` uses them only to say where else to look, and when to wait.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

from raystorm.connectors.files import hive, rotation
from raystorm.connectors.files.catalog import Catalog, FileRecord, quoted
from raystorm.connectors.files.fingerprint import MovedError, Sample
from raystorm.connectors.files.paths import Paths, stat_at
from raystorm.connectors.files.storage import Stat

#: A copy that is older than a file's last write by more than this is no rotation of that write.
_LONGEST_ROTATION_NS = 60 * 10**9
_OLD_IS_NOWHERE = "it was truncated or changed after it was read, and its old form is nowhere"


@dataclass(frozen=True)
class Policy:
    #: Whether a file that would be in doubt is taken for a new one.
    replaced_is_new: bool
    #: Whether a file holds all that was read under this record's name.
    is_intact: Callable[[FileRecord], bool]
    #: Whether a new file at this path must be left for a later listing.
    is_too_young: Callable[[str], bool]
    waits_for_copies: bool
    #: The paths at which the user has said that the file is new.
    settled: Collection[str]


class Matching:
    """One listing's changes to a catalog. Raises `MovedError` if files move meanwhile."""

    def __init__(self, catalog: Catalog, paths: Paths, policy: Policy, now: float) -> None:
        self._catalog, self._paths, self._policy, self._now = catalog, paths, policy, now
        self.changes: dict[str, FileRecord | None] = {}
        #: Why each of these paths is in doubt. If any is, the changes must not be stored.
        self.doubts: dict[str, str] = {}
        #: New files that were left for a later listing.
        self.waiting: set[str] = set()
        #: For each settled path, the file that was there before, if it now lies elsewhere.
        self.backups: dict[str, FileRecord] = {}
        #: Files that no record has claimed yet, and records that have no file yet.
        self._free: dict[str, Sample] = {}
        self._lost: dict[str, FileRecord] = {}
        #: Free files outside the paths that are read all the same, with the path they came from.
        self._homes: dict[str, str] = {}
        #: Logs that may have been rotated since they were last seen, as they were then.
        self._maybe_rotated: list[FileRecord] = []
        self._examined: set[str] = set()
        self._others_in = cache(paths.others_in)
        self._originals_of = partial(rotation.originals_of, named=paths.named)

    def match_objects(self, listed: Mapping[str, Stat | None]) -> None:
        """An object in S3 is known only by its path. None stands for one that is gone."""
        gone = {record.path: record for record in self._catalog.gone.values()} if listed else {}
        for path, stat in listed.items():
            old = self._catalog.by_path.get(path) or gone.get(path)
            if stat is None:
                self._lose(self._catalog.by_path[path])
            elif old is None:
                self._admit(Sample(path, stat))
            elif path not in self._policy.settled and (
                old.size < 0 or (old.size, old.mtime_ns) == (stat.size, stat.mtime_ns)
            ):
                self._put(old.seen_as(Sample(path, stat)))
            elif self._replaces(old, Sample(path, stat), "it was overwritten after it was read"):
                self._admit(Sample(path, stat))

    def match_files(self, listed: Mapping[str, Stat | None]) -> None:
        """Takes the paths that differ from the catalog. None stands for no file."""
        for path, stat in listed.items():
            self._examine(path, stat)
        if self._free:
            self._examine_originals()
            self._lost |= {n: r for n, r in self._catalog.gone.items() if r.path in self._free}
        self._look_beside_lost()
        self._find_lost()
        self._find_empty()
        self._find_unseen_logs()
        self._admit_new()

    def _examine(self, path: str, stat: Stat | None) -> None:
        self._examined.add(path)
        record, sample = self._catalog.by_path.get(path), stat and Sample.at(path, stat)
        # A header alone fits any log, so the records of longer files must choose first.
        is_in_place = record and sample and sample.stat.inode == record.inode
        is_sure = record and sample and is_in_place and not _had_one_line(record, sample)
        if record and sample and is_sure and self._is_in(record, sample):
            self._claim(record, sample)
            return
        if sample:
            self._free[path] = sample
        if record:
            self._lost[record.name] = record
            self._maybe_rotated.append(record)

    def _examine_originals(self) -> None:
        """A file that seems new may be a known one that moved after its old path was looked at."""
        known, inodes = self._catalog.by_path, {each.stat.inode for each in self._free.values()}
        paths = [path for path, record in known.items() if record.inode in inodes]
        for path in chain(paths, *map(self._originals_of, self._free if known else ())):
            is_unexamined = path in known and path not in self._examined
            if is_unexamined and not ((stat := stat_at(path)) and known[path].has(stat)):
                self._examine(path, stat)

    def _look_beside_lost(self) -> None:
        oldest_ns: dict[str, int] = {}
        for record in self._lost.values():
            folder = os.path.dirname(record.path)
            oldest_ns[folder] = min(record.mtime_ns, oldest_ns.get(folder, record.mtime_ns))
        for folder, since_ns in oldest_ns.items():
            self._sample_others(folder, since_ns - _LONGEST_ROTATION_NS)

    def _sample_others(self, folder: str, since_ns: int) -> None:
        for path in self._others_in(folder):
            if path not in self._examined and (stat := stat_at(path)):
                known = self._catalog.by_path.get(path)
                is_candidate = not known.has(stat) if known else stat.mtime_ns >= since_ns
                # A file outside the paths may be anybody's.
                if is_candidate and os.access(path, os.R_OK):
                    self._examine(path, stat)

    def _find_lost(self) -> None:
        records = (self._catalog.gone | self._lost).values() if self._free else ()
        by_inode = {sample.stat.inode: path for path, sample in self._free.items()}

        @cache
        def by_steps(length: int) -> dict[str, list[str]]:
            found = defaultdict(list)
            for sample in sorted(self._free.values(), key=_preference):
                found[sample.fingerprint.steps[:length]].append(sample.path)
            return found

        # Longest first, since a short file also fits the files that a longer one does.
        for record in sorted(records, key=lambda record: -record.size):
            steps = record.fingerprint.steps
            if record.content and (alike := by_steps(len(steps)).get(steps)):
                paths = chain([by_inode.get(record.inode, ""), record.path], alike)
                samples = (self._free[path] for path in paths if path in self._free)
                if found := next((s for s in samples if self._has_moved_to(record, s)), None):
                    self._claim(record, found)
        by_all_steps = defaultdict(list)
        for sample in self._free.values() if self._lost else ():
            by_all_steps[sample.fingerprint.steps].append(sample)
        for record in list(self._lost.values()):
            if found := next(self._short_copies_of(record, by_all_steps), None):
                self._claim(record, found)

    def _has_moved_to(self, record: FileRecord, sample: Sample) -> bool:
        if not self._is_in(record, sample) or hive.disagree(record.path, sample.path):
            return False
        if record.path == sample.path:
            return True
        if not self._paths.wants(sample.path):
            # A header alone also fits a neighbour that has nothing to do with this source.
            is_related = rotation.is_named_after(sample.path, record.home or record.path)
            if record.name not in self._lost or (_had_one_line(record, sample) and not is_related):
                return False
        # One that has only dropped out of the source's paths has not moved.
        is_unexamined = record.name not in self._lost and record.path not in self._free
        if is_unexamined and (there := stat_at(record.path)):
            return not self._is_in(record, Sample.at(record.path, there))
        return True

    def _short_copies_of(
        self, record: FileRecord, by_steps: Mapping[str, list[Sample]]
    ) -> Iterator[Sample]:
        """`copytruncate` leaves one if the log was last seen between its two steps."""
        emptied = self._free.get(record.path)
        if emptied is None or emptied.stat.inode != record.inode:
            return
        for steps in record.fingerprint.starts():
            # So short a start may be only a header, since the emptied file has it too.
            if emptied.fingerprint.steps.startswith(steps):
                return
            for sample in by_steps.get(steps, ()):
                is_free = sample.path in self._free and sample.path not in self._policy.settled
                is_recent = sample.stat.mtime_ns >= record.mtime_ns - _LONGEST_ROTATION_NS
                if is_free and is_recent and sample.is_shorter_than(record.size):
                    yield sample

    def _find_empty(self) -> None:
        """The record of an empty file only marks its place. What it has become is a new file."""
        by_inode = {sample.stat.inode: path for path, sample in self._free.items()}
        for record in [record for record in self._lost.values() if not record.content]:
            self.changes[self._lost.pop(record.name).name] = None
            path, home = by_inode.get(record.inode), record.home or record.path
            if path and not self._paths.wants(path) and rotation.is_named_after(path, home):
                self._homes[path] = home

    def _find_unseen_logs(self) -> None:
        """Logs that were written and rotated out of the paths between two listings."""
        for log in self._maybe_rotated:
            home, now = log.home or log.path, self.changes.get(log.name)
            others = self._others_in(folder := os.path.dirname(home))
            forms = rotation.forms_of(home, others, like=now.path if now else home)
            since_ns = max(log.mtime_ns, log.older_logs_ns + 1)
            if forms:
                self._sample_others(folder, since_ns)
            unseen = [self._free[path] for path in forms if path in self._free]
            kin = [path for path in [home, *forms] if path == home or path not in self._free]
            for sample in sorted(unseen, key=lambda sample: sample.fingerprint.compression):
                if sample.path in self._homes or (
                    sample.stat.mtime_ns >= since_ns and not self._is_copy(sample, kin)
                ):
                    self._homes[sample.path] = home
                    kin.append(sample.path)

    def _admit_new(self) -> None:
        new = [s for p, s in self._free.items() if p in self._homes or self._paths.wants(p)]
        for record in self._lost.values():
            self._lose(record)
        known = {**self._catalog.by_name, **self.changes} if new else {}
        moved = [r for r in known.values() if r and r.left and r.gone_since is None]
        came_from = {r.left: r for r in sorted(moved, key=lambda record: record.ctime_ns)}
        last_at = {record.path: record for record in self._lost.values()}
        for sample in new:
            path, is_listed = sample.path, sample.path not in self._homes
            replaced = last_at.get(path) if sample.head and is_listed else None
            moved_away = came_from.get(path) if sample.head and not replaced else None
            if moved_away and not self._succeeds(moved_away, sample):
                continue
            if is_listed and self._must_wait(sample):
                self.waiting.add(path)
            elif not replaced or self._replaces(replaced, sample, _OLD_IS_NOWHERE):
                self._admit(sample)
        # Rotation has overwritten these, so a new file at such a path is no edit of them.
        taken = {r.path: r for r in self.changes.values() if r and r.content and not r.gone_since}
        for path, old in last_at.items():
            if path in taken and taken[path].name != old.name:
                self._put(old._replace(path="", gone_since=self._now))

    def _must_wait(self, sample: Sample) -> bool:
        if self._policy.is_too_young(sample.path):
            return True
        is_fresh = self._policy.waits_for_copies and rotation.is_fresh(sample.stat)
        originals = self._originals_of(sample.path) if is_fresh and sample.stat.size else ()
        known = (p for p in originals if p in self._catalog.by_path or p in self._examined)
        return self._is_copy(sample, known)

    def _is_copy(self, sample: Sample, originals: Iterable[str]) -> bool:
        for path in originals:
            if (stat := stat_at(path)) is None:
                if path in self._free:
                    raise MovedError(path)
            elif stat.inode != sample.stat.inode and sample.is_start_of(Sample.at(path, stat)):
                return True
        return False

    def _replaces(self, old: FileRecord, sample: Sample, problem: str) -> bool:
        """Whether a file is new, though the one that was at its path is nowhere."""
        if self._policy.replaced_is_new or sample.path in self._policy.settled:
            self._put(old._replace(path="", gone_since=self._now))
            return True
        if self._policy.is_intact(same := old.seen_as(sample)._replace(is_copy=False)):
            self._put(same)
        else:
            self.doubts[sample.path] = problem
        return False

    def _succeeds(self, old: FileRecord, sample: Sample) -> bool:
        """Whether a file is new, given that the one that was at its path lies elsewhere."""
        stat = stat_at(old.path)
        if stat is None or stat.inode != old.inode:
            raise MovedError(old.path)
        if sample.resembles(Sample.at(old.path, stat)):
            if sample.path in self._policy.settled:
                self.backups[sample.path] = old
            elif not self._policy.replaced_is_new:
                problem = f"it has much in common with its old form, now {old.path!r}"
                self.doubts[sample.path] = f"{problem}, so it may have been edited and not rotated"
        return sample.path not in self.doubts

    def _admit(self, sample: Sample) -> None:
        path, home = sample.path, self._homes.get(sample.path, "")
        others = self._others_in(os.path.dirname(path)) if sample.stat.inode and not home else []
        older = filter(None, map(stat_at, rotation.named_after(path, others)))
        record = FileRecord(
            f"{quoted(path)}@{self._catalog.version + 1}",
            path,
            home=home,
            older_logs_ns=max((stat.mtime_ns for stat in older), default=0),
        )
        self._put(record.seen_as(sample))

    def _is_in(self, record: FileRecord, sample: Sample) -> bool:
        if not record.content or sample.path in self._policy.settled:
            return False
        return sample.goes_on_from(record.fingerprint, record.size)

    def _claim(self, record: FileRecord, sample: Sample) -> None:
        self._free.pop(sample.path, None)
        self._lost.pop(record.name, None)
        home = "" if self._paths.wants(sample.path) else record.home or record.path
        is_copy = sample.stat.inode != record.inode and sample.path != record.path
        self._put(record.seen_as(sample)._replace(home=home, is_copy=record.is_copy or is_copy))

    def _lose(self, record: FileRecord) -> None:
        if record.gone_since is None:
            self._put(record._replace(gone_since=self._now))

    def _put(self, record: FileRecord) -> None:
        self.changes[record.name] = record


def _preference(sample: Sample) -> tuple[bool, int, bool]:
    """Among copies the latest has the most lines, but a compressed one may be unfinished."""
    is_compressed = bool(sample.fingerprint.compression)
    return is_compressed and rotation.is_fresh(sample.stat), -sample.stat.mtime_ns, is_compressed


def _had_one_line(record: FileRecord, sample: Sample) -> bool:
    head_bytes = record.fingerprint.head_bytes
    return head_bytes == record.size and sample.head[:head_bytes].count(b"\n") <= 1
