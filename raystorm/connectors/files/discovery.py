"""Gives identities to the files on disk that are none of those seen before.

A log may have forms that were never seen, since it was rotated twice, or was blank when it was last
seen. Those are known by their names, and by having been written since. They are named after the log
even if they are listed, so that a source which lists only the log finds them too.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count

from raystorm.connectors.files.identity import Identity, Look, MovedError
from raystorm.connectors.files.log_names import (
    USUAL_ENDINGS,
    beside,
    form_of,
    group_by_stem,
    is_other_name,
)
from raystorm.connectors.files.matching import Matching
from raystorm.connectors.files.settling import fresh_copies


class Discovery:
    """Adds them to what `matching` has placed."""

    def __init__(self, matching: Matching) -> None:
        self._matching, self._known, self._listed = matching, matching.known, matching.listed
        self._looks, self._placed, self._lost = matching.looks, matching.placed, matching.lost

    def admit(self, serial: int, *, follow: bool, is_patient: bool) -> bool:
        """False if a file was left out, because it may be a copy that rotation is still making."""
        new = [path for path in self._listed if path not in self._placed]
        copies = fresh_copies(new, self._placed.values(), self._looks) if is_patient else set()
        taken = {self._inode_and_head(path) for path in self._placed}
        neighbours_ns = self._last_writes_beside([path for path in new if path not in self._known])
        for path in new:
            look, mark = self._looks[path], self._inode_and_head(path)
            # A file that is renamed during a listing can be in it twice.
            if path in copies or (look.stat.st_nlink == 1 and mark in taken):
                continue
            taken.add(mark)
            file = Identity(path, serial, path, neighbours_ns=neighbours_ns.get(path, 0))
            # Only a followed file can be a new one. An edited one's reader refuses its position.
            if (lost := self._lost.get(path)) and (self._matching.was_edited(lost) or not follow):
                file = Identity(lost.origin, lost.serial, path, was_edited=True)
            self._placed[path] = file.seen(path, look)
        serials = count(serial + 1)
        for log, paths in list(self._missed(serial)):
            self._place_missed(log, paths, serial, serials)
        return not copies

    def _place_missed(
        self, log: Identity, paths: list[str], first_new: int, serials: Iterator[int]
    ) -> None:
        """Newer forms get higher serials, so a source that begins later reads no older one."""
        now, oldest = self._placed.get(log.path), self._looks[paths[0]]
        if now and now.name == log.name and log.starts(oldest):
            # It was blank, and so seemed to have stayed.
            self._placed[paths[0]] = replace(log, is_copy=True).seen(paths[0], oldest)
            paths = [*paths[1:], log.path]
        elif now and now.serial == first_new:
            paths = [*paths, log.path]
        for path in paths:
            file = Identity(log.path, next(serials), path)
            self._placed[path] = file.seen(path, self._looks[path])

    def _last_writes_beside(self, paths: list[str]) -> dict[str, int]:
        """A log's own time cannot tell what was there before it, since that may be newer."""
        files = [Identity(path, 0, path) for path in paths]
        others = [path for path in beside(files) if path not in self._listed]
        latest: dict[tuple[str, str], int] = defaultdict(int)
        for place, alike in _by_place(others, files).items():
            for path in alike:
                with suppress(OSError):
                    latest[place] = max(latest[place], os.stat(path).st_mtime_ns)
        return {file.path: latest[os.path.dirname(file.path), file.stem] for file in files}

    def _missed(self, first_new: int) -> Iterator[tuple[Identity, list[str]]]:
        """Each log with its forms that were never seen, oldest first."""
        now_at = {file.name: path for path, file in self._placed.items()}
        logs = [f for f in self._known.values() if self._may_have_turned(f, now_at.get(f.name))]
        admitted = {path for path, file in self._placed.items() if file.serial == first_new}
        admitted -= {log.path for log in logs}
        taken = {*self._placed, *self._listed} - admitted
        unseen = [path for path in beside(logs) if path not in taken]
        kin = _by_place(self._placed, logs)
        starts = {start for log in logs for start in (log.stem, os.path.basename(log.path))}
        by_form = defaultdict(list)
        for start, paths in group_by_stem(unseen, starts).items():
            for path in paths:
                by_form[form_of(path, start)].append(path)
        for log in logs:
            folder, name = os.path.split(log.path)
            forms = {(folder, name, ending) for ending in USUAL_ENDINGS}
            if (moved := now_at.get(log.name, log.path)) != log.path:
                is_extended = os.path.basename(moved).startswith(name)
                forms.add(form_of(moved, name if is_extended else log.stem))
            paths = [path for form in forms for path in by_form.pop(form, ())]
            if not paths:
                continue
            others = {moved, *kin[folder, log.stem]}.difference(paths) & self._placed.keys()
            if missed := self._written_since(log, paths, others):
                yield log, missed

    def _may_have_turned(self, file: Identity, now_at: str | None) -> bool:
        if is_other_name(file, file.path) or not self._matching.concerns(file):
            return False
        if now_at != file.path:
            return True
        look = self._looks[file.path]
        return not file.is_unwritten(look) and file.was_blank(look)

    def _written_since(self, log: Identity, paths: list[str], others: set[str]) -> list[str]:
        """Those that are newer than the log as it was last seen, and are no copy of another."""
        looks = {path: look for path in paths if (look := self._matching.look(path))}
        since = max(log.mtime_ns, log.neighbours_ns)
        newer = [path for path, look in looks.items() if look.stat.st_mtime_ns > since]
        # A copy of one that is lost is not told from another file until the log is made anew.
        lost = [file for file in self._lost.values() if file.head_bytes and file.stem == log.stem]
        newer = [path for path in newer if not any(file.starts(looks[path]) for file in lost)]
        if newer and (before := self._looks.get(log.path)):
            now = Look.at(log.path, before)
            if now is None or now.head != before.head:
                raise MovedError
        heads, found = [self._looks[path].head for path in others], []
        # The original goes first, since its gzipped form may be unfinished.
        for path in sorted(newer, key=lambda path: (looks[path].is_gzip, path)):
            if not any(head.startswith(looks[path].head) for head in heads):
                heads.append(looks[path].head)
                found.append(path)
        return sorted(found, key=lambda path: looks[path].stat.st_mtime_ns)

    def _inode_and_head(self, path: str) -> tuple[int, int, bytes]:
        look = self._looks[path]
        return look.stat.st_dev, look.stat.st_ino, look.head


def _by_place(paths: Iterable[str], files: list[Identity]) -> dict[tuple[str, str], list[str]]:
    """The paths that are named after any of the files, by folder and stem."""
    found = defaultdict(list)
    for stem, alike in group_by_stem(paths, {file.stem for file in files}).items():
        for path in alike:
            found[os.path.dirname(path), stem].append(path)
    return found
