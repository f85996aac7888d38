"""Finds the files that paths, folders and globs stand for."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from raystorm.connectors.files.lines import reading
from raystorm.connectors.files.storage import S3
from raystorm.errors import InputError

STANDARD_INPUT = "-"


def is_pipe(path: str) -> bool:
    """Whether it can be read only once, as standard input and a shell's `<(command)` can."""
    return path == STANDARD_INPUT or Path(path).is_fifo() or Path(path).is_char_device()


class FilePattern:
    """A file, a folder or a glob. It keeps its meaning in a process with another working folder."""

    def __init__(self, path: str) -> None:
        self._given = path
        self._path = os.path.join(os.getcwd(), os.path.expanduser(path))
        self._glob = os.path.join(glob.escape(os.getcwd()), os.path.expanduser(path))

    def check(self, *, may_match_later: bool) -> None:
        """Raise `InputError` if it stands for nothing."""
        with reading(self._given):
            if glob.escape(self._given) == self._given:
                os.stat(self._path if self._given else "")
            elif not (may_match_later or self._matches()):
                raise InputError("no file matches")

    def files(self) -> Iterator[tuple[str, int]]:
        """The real path and size of each file. In folders and globs, hidden ones are left out."""
        folders: set[str] = set()
        for match in self._matches():
            yield from _files_at(os.path.realpath(match), folders)

    def _matches(self) -> list[str]:
        # A file may well be called `notes [1].txt`.
        if os.path.exists(self._path):
            return [self._path]
        return sorted(glob.glob(self._glob, recursive=True))


class S3Pattern:
    """An object, a folder or a glob in S3."""

    def __init__(self, path: str, s3: S3) -> None:
        self._given = path
        self._s3 = s3
        parts = path.rstrip("/").split("/")
        fixed = next((i for i, part in enumerate(parts) if re.search(r"[*?[]", part)), len(parts))
        self._root, self._globs = "/".join(parts[:fixed]), parts[fixed:]

    def check(self, *, may_match_later: bool) -> None:
        if not (self.files() or may_match_later):
            raise InputError(f"cannot read {self._given!r}: no object matches")

    def files(self) -> list[tuple[str, int]]:
        with reading(self._given):
            sizes = self._s3.sizes_at(self._root)
        return sorted((path, size) for path, size in sizes.items() if self._is_wanted(path))

    def _is_wanted(self, path: str) -> bool:
        below = path.removeprefix(self._root).split("/")[1:]
        is_hidden = any(name.startswith(".") for name in below)
        return path == self._given or (not is_hidden and _matches(self._globs, below))


def _matches(globs: list[str], names: list[str]) -> bool:
    """Whether the globs match this path, or a folder that it is in."""
    if not globs or not names:
        return not globs
    if globs[0] == "**":
        return _matches(globs[1:], names) or _matches(globs, names[1:])
    return fnmatchcase(names[0], globs[0]) and _matches(globs[1:], names[1:])


def _files_at(path: str, seen_folders: set[str]) -> Iterator[tuple[str, int]]:
    if os.path.isfile(path):
        with suppress(FileNotFoundError):  # removed since its folder was listed
            yield path, os.path.getsize(path)
    elif os.path.isdir(path) and path not in seen_folders:
        seen_folders.add(path)
        with reading(path):
            names = sorted(name for name in os.listdir(path) if not name.startswith("."))
        for name in names:
            yield from _files_at(os.path.realpath(os.path.join(path, name)), seen_folders)
