"""Tells which files on disk are ones seen before, though they were renamed or rotated.

A known file is looked for under these rules in turn. It must always start with the bytes that it
started with, and at another path it must also hold the bytes that it ended with.

1. It is at its path, with its inode or with its size and time.
2. Its inode is at another path: it was renamed.
3. Another inode is at its path: it was restored or saved, or this is another machine's view of it.
4. It was emptied, replaced or deleted, and a file named after it is its copy or its gzipped form.
   The copy may be shorter, if the file was last seen between the copying and the emptying.
5. A file in another folder has its name, size and time: it was moved to another disk.

Only a file that has left its place is looked for elsewhere, so copies and hard links of one that
stays are files of their own.

An edit that leaves a backup looks just like a rotation, but for the names. So if another file is at
its path, rule 2 takes no backup's name, and rule 4 takes only a numbered or dated one.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

from raystorm.connectors.files.identity import Identity, Look, digest_of, steps_of
from raystorm.connectors.files.log_names import (
    USUAL_ENDINGS,
    beside,
    form_of,
    group_by_stem,
    is_backup_name,
    is_other_name,
    is_rotation_name,
)

#: A copy that is older than a file's last write by more than this is no rotation of that write.
_LONGEST_ROTATION_NS = 60 * 10**9


class Matching:
    """Finds the `known` files among those `listed`. Both mappings are by path.

    Files that were first seen at a listed path, or are named in `wanted`, are also looked for
    beside their last place, since rotation may give them a name that is not listed.
    """

    def __init__(
        self, known: Mapping[str, Identity], listed: Mapping[str, Look], wanted: Collection[str]
    ) -> None:
        self.known, self.listed, self._wanted = known, listed, wanted
        self.looks = dict(listed)
        #: Every file that was found, by its path.
        self.placed: dict[str, Identity] = {}
        #: Those that were looked for in vain, by their last paths.
        self.lost: dict[str, Identity] = {}
        self._backed_up: set[str] = set()
        new = [p for p, look in listed.items() if p not in known or not known[p].is_in_place(look)]
        self._find_in_place(new)
        self._find_moved([*new, *self._neighbours()])

    def concerns(self, file: Identity) -> bool:
        return file.path in self.listed or file.origin in self.listed or file.name in self._wanted

    def was_edited(self, file: Identity) -> bool:
        """Whether a lost file is known to have been edited, now or before."""
        return file.was_edited or file.path in self._backed_up

    def look(self, path: str) -> Look | None:
        # A file that is not listed may be anybody's, and unreadable.
        is_unseen = path not in self.looks and os.path.isfile(path) and os.access(path, os.R_OK)
        if is_unseen and (look := Look.at(path)):
            self.looks[path] = look
        return self.looks.get(path)

    def _find_in_place(self, new: list[str]) -> None:
        inodes = {self.looks[path].stat.st_ino for path in new}
        stems = group_by_stem(new, {file.stem for file in self.known.values()})
        for path, file in self.known.items():
            if self.concerns(file) or file.inode in inodes or file.stem in stems:
                if (look := self.look(path)) and file.is_in_place(look):
                    self.placed[path] = file.seen(path, look)
                else:
                    self.lost[path] = file

    def _neighbours(self) -> list[str]:
        lost = list(filter(self.concerns, self.lost.values()))
        named = group_by_stem(beside(lost), {file.stem for file in lost}).values()
        return sorted({path for alike in named for path in alike if self.look(path)})

    def _find_moved(self, paths: list[str]) -> None:
        by_inode = defaultdict(list)
        for path in paths:
            by_inode[self.looks[path].stat.st_ino].append(path)

        def renamed(file: Identity) -> Iterator[str]:
            return (path for path in by_inode[file.inode] if self._is_renamed(file, path))

        def grown(file: Identity) -> Iterator[str]:
            return (path for path in by_inode[file.inode] if self._has_grown(file, path))

        self._find(lambda file: (p for p in self._own(file) if self._is_unwritten(file, p)))
        # Those that have not grown go first, since they are surer and free their paths.
        self._find(renamed)
        # An empty file fits any other, so it gets only what is left.
        empty = {path: file for path, file in self.lost.items() if not file.head_bytes}
        self.lost = {path: file for path, file in self.lost.items() if path not in empty}
        self._find(grown)
        self._find(self._own)
        self._find_rotated(sorted(set(paths)))
        self._find_short_copies(paths)
        self._find_carried(paths)
        self.lost |= empty
        # Again, for those that seemed edited until another known file proved to be at their path.
        self._find(renamed)
        self._find(grown)
        self._find(self._own)

    def _find(self, candidates: Callable[[Identity], Iterable[str]]) -> None:
        for file in list(self.lost.values()):
            for path in candidates(file):
                if path not in self.placed and file.starts(self.looks[path]):
                    self.placed[path] = self.lost.pop(file.path).seen(path, self.looks[path])
                    break

    def _own(self, file: Identity) -> list[str]:
        return [file.path] if file.path in self.looks else []

    def _is_at(self, file: Identity, path: str) -> bool:
        is_free = path in self.looks and path not in self.placed
        return is_free and file.is_in(path, self.looks[path])

    def _is_unwritten(self, file: Identity, path: str) -> bool:
        return file.is_unwritten(self.looks[path]) and self._is_at(file, path)

    def _is_renamed(self, file: Identity, path: str) -> bool:
        # A deleted file's inode goes to the next one made, which was written at another time.
        return self._may_have_moved(file, path) and self._is_unwritten(file, path)

    def _has_grown(self, file: Identity, path: str) -> bool:
        # A restore deals the same inodes out again, so the file that was there may still be.
        resident = self.lost.get(path)
        if resident and resident.size >= file.size and self._is_at(resident, path):
            return False
        is_longer = self.looks[path].stat.st_size > file.size
        return is_longer and self._may_have_moved(file, path) and self._is_at(file, path)

    def _may_have_moved(self, file: Identity, path: str) -> bool:
        generation = self.looks[path].generation
        if generation and file.generation and generation != file.generation:
            return False
        if (resident := self.lost.get(path)) and _is_put_back(file, resident):
            return False
        return not (self._may_be_edited(file) and is_backup_name(file, path))

    def _may_be_edited(self, file: Identity) -> bool:
        return file.path in self.looks and file.path not in self.placed

    def _find_rotated(self, paths: list[str]) -> None:
        by_stem = group_by_stem(paths, {file.stem for file in self.lost.values()})

        @cache
        def by_head(stem: str, head_bytes: int, is_replaced: bool) -> dict[str, list[str]]:
            found = defaultdict(list)
            for path in by_stem[stem] if is_replaced else gzipped[stem]:
                found[digest_of(self.looks[path].head[:head_bytes])].append(path)
            return found

        def alike(file: Identity) -> list[str]:
            found = by_head(file.stem, file.head_bytes, file.path in self.looks)[file.head_digest]
            folder = os.path.dirname(file.path)
            return sorted(found, key=lambda path: os.path.dirname(path) != folder)

        def gzipped_in_place(file: Identity) -> list[str]:
            return [path] if (path := f"{file.path}.gz") in self.looks else []

        gzipped = group_by_stem((path for path in paths if self.looks[path].is_gzip), by_stem)
        # The last round is for files that have had to give way.
        for candidates in gzipped_in_place, alike, alike:
            for file in [file for file in self.lost.values() if file.head_bytes]:
                if path := next((p for p in candidates(file) if self._is_rotated(file, p)), None):
                    del self.lost[file.path]
                    if path in self.placed:
                        self.lost[path] = self.known[path]
                    self.placed[path] = replace(file, is_copy=True).seen(path, self.looks[path])
        # Those whose old form is there, though not as rotation would have left it.
        for file in [f for f in self.lost.values() if f.head_bytes and self._may_be_edited(f)]:
            backups = (path for path in alike(file) if path not in self.placed)
            if any(file.is_in(path, self.looks[path]) for path in backups):
                self._backed_up.add(file.path)

    def _is_rotated(self, file: Identity, path: str) -> bool:
        if path in self.placed and not self._gives_way(path, file):
            return False
        look, is_replaced = self.looks[path], file.path in self.looks
        if not (is_other_name(file, path) and (is_replaced or look.is_gzip > file.is_gzip)):
            return False
        if self._may_be_edited(file) and not is_rotation_name(file, path):
            return False
        was_emptied = is_replaced and not is_other_name(file, file.path)
        return file.is_in(path, look, may_be_short=was_emptied)

    def _gives_way(self, path: str, to: Identity) -> bool:
        """An older form of a log that was empty, or only a heading, fits whatever replaces it."""
        resident = self.known.get(path)
        if resident is None or resident.name != self.placed[path].name:
            return False
        return resident.head_bytes < to.head_bytes

    def _find_short_copies(self, paths: list[str]) -> None:
        emptied = [
            file
            for path, file in self.lost.items()
            if path in self.looks and self.looks[path].stat.st_ino == file.inode
            if not is_other_name(file, path)
        ]
        free = {path for path in paths if path not in self.placed and path not in self.lost}
        by_place = defaultdict(list)
        for stem, alike in group_by_stem(free, {file.stem for file in emptied}).items():
            for path in sorted(alike, key=lambda path: -len(self.looks[path].head)):
                by_place[os.path.dirname(path), stem, steps_of(self.looks[path].head)].append(path)
        for file in emptied:
            folder, since = os.path.dirname(file.path), file.mtime_ns - _LONGEST_ROTATION_NS
            for path in (
                p for steps in file.shorter_steps() for p in by_place[folder, file.stem, steps]
            ):
                look = self.looks[path]
                # Too little of it can be compared to tell it from a sample, so its name must.
                is_numbered = form_of(path, os.path.basename(file.path))[2] in USUAL_ENDINGS
                is_short = is_numbered and len(look.head) < file.head_bytes
                if is_short and look.stat.st_mtime_ns > since and path not in self.placed:
                    del self.lost[file.path]
                    self.placed[path] = replace(file, is_copy=True).seen(path, look)
                    break

    def _find_carried(self, paths: list[str]) -> None:
        by_mark = defaultdict(list)
        for path in paths if self.lost else ():
            by_mark[os.path.basename(path), self.looks[path].tail_digest].append(path)

        def candidates(file: Identity) -> Iterator[str]:
            alike = by_mark[os.path.basename(file.path), file.tail_digest]
            return (path for path in alike if self._is_unwritten(file, path))

        self._find(candidates)


def _is_put_back(file: Identity, over: Identity) -> bool:
    """A backup that is moved over its original must go on under the name of that."""
    is_named_after = os.path.basename(file.path).startswith(over.stem)
    is_undoing = over.was_edited and is_named_after and not is_other_name(over, over.path)
    return is_undoing or is_backup_name(over, file.path)
