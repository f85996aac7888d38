"""The names that rotation gives a log. They say where to look, and never which file is which."""

import os
import re
import time
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

from raystorm.connectors.files.storage import Stat

#: Rotation empties or deletes a log within this long of the last write to its copy.
COPY_S = 5.0

_COMPRESSED = re.compile(r"\.(gz|xz|bz2|zst)$")
_NUMBER_OR_DATE = re.compile(r"[.-]\d[\d._:TZ-]*")
_DIGITS = re.compile(r"\d+")
_SEPARATOR = re.compile(r"[._-]")
_MOST_NAMED_LOGS = 100


def is_fresh(stat: Stat) -> bool:
    return stat.ctime_ns / 1e9 > time.time() - COPY_S


def is_named_after(path: str, log: str) -> bool:
    return os.path.basename(path).startswith(os.path.splitext(os.path.basename(log))[0])


def named_after(log: str, paths: Sequence[str]) -> Iterator[str]:
    """Of the sorted paths, those that start as the log's does."""
    stem = os.path.splitext(log)[0]
    after = (paths[index] for index in range(bisect_left(paths, stem), len(paths)))
    return takewhile(lambda path: path.startswith(stem), after)


def forms_of(log: str, paths: Sequence[str], *, like: str) -> list[str]:
    """Of the sorted paths, those that add a number or a date to the log's, as `like` may do."""
    stem = os.path.splitext(log)[0]

    def scheme(path: str) -> str:
        return _DIGITS.sub("0", _COMPRESSED.sub("", path.removeprefix(stem)))

    def is_form(path: str) -> bool:
        ending = _COMPRESSED.sub("", path.removeprefix(log))
        return bool(_NUMBER_OR_DATE.fullmatch(ending)) or (
            like != log and scheme(path) == scheme(like)
        )

    return list(filter(is_form, named_after(log, paths)))


def originals_of(path: str, named: Collection[str]) -> Iterator[str]:
    """The paths of which this could be a rotated or a compressed copy."""
    folder, name = os.path.split(path)
    extension = os.path.splitext(_COMPRESSED.sub("", name))[1]
    starts = [name[: cut.start()] for cut in _SEPARATOR.finditer(name, 1)]
    names = {*starts, *(start + extension for start in starts)} - {name}
    # logrotate's `olddir` puts copies in another folder.
    folders = {folder, os.path.dirname(folder)}
    folders.update(map(os.path.dirname, named if len(named) <= _MOST_NAMED_LOGS else ()))
    return (f"{each}/{name}" for each in folders for name in names)
