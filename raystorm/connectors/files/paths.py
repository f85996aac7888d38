"""Finds the files that a source's paths, folders and globs stand for."""

import glob
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from raystorm.connectors.files.lines import reading
from raystorm.connectors.files.storage import S3, S3_SCHEME, Stat, stat_of
from raystorm.errors import InputError

STANDARD_INPUT = "-"

#: For each pattern that leads through a folder, its parts that must still match below there.
Globs = frozenset[tuple[str, ...]]
_MATCHED: tuple[str, ...] = ()
_NONE: Globs = frozenset()
_ALL: Globs = frozenset([_MATCHED])


def is_pipe(path: str) -> bool:
    """Whether it can be read only once, as standard input and a shell's `<(command)` can."""
    return path == STANDARD_INPUT or Path(path).is_fifo() or Path(path).is_char_device()


def stat_at(path: str) -> Stat | None:
    """None unless there is a regular file."""
    with suppress(OSError):
        found = os.stat(path)
        return stat_of(found) if S_ISREG(found.st_mode) else None
    return None


def real_path(path: str) -> str:
    is_object = path.startswith(S3_SCHEME)
    return path.rstrip("/") if is_object else os.path.realpath(os.path.expanduser(path))


class Pattern:
    """A file, a folder or a glob. It keeps its meaning in a process with another working folder."""

    def __init__(self, given: str, s3: S3 | None) -> None:
        self.given, self.s3 = given, s3
        parts = (given.rstrip("/") if s3 else os.path.expanduser(given)).split("/")
        fixed = next((i for i, part in enumerate(parts) if glob.has_magic(part)), len(parts))
        base = "" if s3 else os.getcwd()
        self.whole = os.path.join(base, "/".join(parts))
        self._root = os.path.join(base, "/".join(parts[:fixed]) or "/" * given.startswith("/"))
        self._globs = tuple(part for part in parts[fixed:] if part)
        #: Known after the first listing in S3, which saves two requests in each later one.
        self._is_s3_folder = False

    def start(self) -> tuple[str, Globs]:
        """Where a search starts, and what must match below that."""
        # A file may well be called `notes [1].txt`.
        if not self.s3 and os.path.exists(self.whole):
            return real_path(self.whole), _ALL
        return real_path(self._root), _expanded([self._globs])

    def covers(self, path: str) -> bool:
        """Whether it would match a file there. It follows no links below its start."""
        root, globs = self.start()
        return path == root or (is_within(path, root) and _leads_to(path[len(root) :], globs))

    def objects(self) -> dict[str, Stat]:
        assert self.s3 is not None
        root, globs = self.start()
        with reading(self.given):
            found = self.s3.objects_at(root, is_folder=self._is_s3_folder)
        self._is_s3_folder = self._is_s3_folder or (bool(found) and root not in found)
        return {
            path: stat
            for path, stat in sorted(found.items())
            if path == self.whole or _leads_to(path[len(root) :], globs)
        }


class Paths:
    """All of one source's. A file is listed by its real path, and so only once."""

    def __init__(self, patterns: Sequence[Pattern], left_out: Iterable[str] = ()) -> None:
        self._patterns = patterns
        self._left_out = frozenset(left_out)
        #: As of the last listing on disk, the folders that were searched and the files named.
        self.folders: dict[str, Globs] = {}
        self.named: set[str] = set()

    @property
    def has_disk(self) -> bool:
        return not all(pattern.s3 for pattern in self._patterns)

    @property
    def has_s3(self) -> bool:
        return any(pattern.s3 for pattern in self._patterns)

    def check(self, files: Iterable[str], *, may_match_later: bool) -> None:
        """Raise `InputError` for any that stands for nothing."""
        for pattern in self._patterns:
            with reading(pattern.given):
                if not (pattern.s3 or glob.has_magic(pattern.given)):
                    os.stat(pattern.whole if pattern.given else "")
                elif may_match_later or pattern.whole in files or any(map(pattern.covers, files)):
                    continue
                elif pattern.s3:
                    raise InputError("no object matches")
                elif not Paths([pattern]).on_disk():
                    raise InputError("no file matches")

    def in_s3(self) -> dict[str, Stat]:
        found: dict[str, Stat] = {}
        for pattern in self._patterns:
            if pattern.s3:
                inner = [f for f in self._left_out if not is_within(pattern.start()[0], f)]
                objects = pattern.objects().items()
                found.update(o for o in objects if not any(is_within(o[0], f) for f in inner))
        return found

    def on_disk(self) -> dict[str, Stat]:
        self.folders, self.named = {}, set()
        found: dict[str, Stat] = {}
        for pattern in self._patterns:
            if not pattern.s3:
                self._visit(*pattern.start(), found)
        return found

    def wants(self, path: str) -> bool:
        """Whether a regular file at this real path would be listed."""
        folder, name = os.path.split(path)
        globs = self.folders.get(folder)
        return path in self.named or bool(globs and _MATCHED in _below(globs, name))

    def others_in(self, folder: str) -> list[str]:
        """The visible files in a folder that are not listed."""
        if _MATCHED not in self.folders.get(folder, _NONE):
            with suppress(OSError), os.scandir(folder) as entries:
                files = (each for each in entries if each.is_file(follow_symlinks=False))
                return sorted(f.path for f in files if f.name[0] != "." and not self.wants(f.path))
        return []

    def _visit(self, path: str, globs: Globs, found: dict[str, Stat]) -> None:
        if os.path.isdir(path):
            self._search(path, globs, found)
        elif _MATCHED in globs:
            self.named.add(path)
            if stat := stat_at(path):
                found[path] = stat

    def _search(self, folder: str, globs: Globs, found: dict[str, Stat]) -> None:
        # Links can lead to a folder twice, or round in a circle.
        if globs <= (before := self.folders.get(folder, _NONE)):
            return
        self.folders[folder] = before | globs
        names: list[str] = []
        with reading(folder), suppress(FileNotFoundError):
            names = sorted(os.listdir(folder))
        prefix, takes_all = os.path.join(folder, ""), globs == _ALL
        for name in names:
            if not (below := _ALL if takes_all and not _is_hidden(name) else _below(globs, name)):
                continue
            try:
                stat = os.lstat(path := prefix + name)
            except FileNotFoundError:
                continue
            if S_ISREG(stat.st_mode):
                if _MATCHED in below:
                    found[path] = stat_of(stat)
            else:
                path = path if S_ISDIR(stat.st_mode) else os.path.realpath(path)
                if path not in self._left_out:
                    self._visit(path, below, found)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def _is_hidden(name: str) -> bool:
    """As in Spark, where `_temporary` is hidden and the folder of a field `_id=1` is not."""
    return name[0] == "." or (name[0] == "_" and "=" not in name) or name.endswith("._COPYING_")


def _below(globs: Globs, name: str) -> Globs:
    """What must still match inside the entry with this name."""
    is_hidden, left = _is_hidden(name), []
    for parts in globs:
        if parts == _MATCHED or parts[0] == "**":
            left += [] if is_hidden else [parts]
        elif fnmatchcase(name, parts[0]) and (not is_hidden or parts[0][0] == name[0]):
            left.append(parts[1:])
    return _expanded(left)


def _expanded(globs: list[tuple[str, ...]]) -> Globs:
    """`**` also matches no folder at all."""
    for parts in globs:
        if parts[:1] == ("**",):
            globs.append(parts[1:])
    return frozenset(globs)


def _leads_to(relative_path: str, globs: Globs) -> bool:
    for name in filter(None, relative_path.split("/")):
        globs = _below(globs, name)
    return _MATCHED in globs
