"""What a file's name says about the log that it may be a form of."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import PurePath

from raystorm.connectors.files.identity import Identity

_NUMBER = re.compile(r"\d+")
#: What logrotate and Python's handlers add to a log's name, with 0 for any number.
USUAL_ENDINGS = (".0", "-0", "-0-0-0", ".0-0-0", ".0-0-0_0", ".0-0-0_0-0", ".0-0-0_0-0-0")
#: A number or a date. People, and no tools, write `sales2.csv` and `sales_2.csv`.
_STAMP = re.compile(r"([.-]\d|_?\d{4})[\d._:TZ-]*")
_BACKUP = re.compile(r"~|\(\d+\)|[ ._-](bak|backup|orig|original|copy)(?![a-z])", re.IGNORECASE)


def beside(files: Iterable[Identity]) -> list[str]:
    paths: list[str] = []
    for folder in {os.path.dirname(file.path) for file in files}:
        with suppress(OSError), os.scandir(folder) as entries:
            paths += [each.path for each in entries if each.is_file(follow_symlinks=False)]
    return paths


def form_of(path: str, start: str) -> tuple[str, str, str]:
    """The same for all the names that one scheme of rotation gives."""
    folder, name = os.path.split(path)
    return folder, start, _NUMBER.sub("0", name.removeprefix(start).removesuffix(".gz"))


def group_by_stem(paths: Iterable[str], stems: Collection[str]) -> dict[str, list[str]]:
    """The paths whose file names start with each stem."""
    found = defaultdict(list)
    for path in paths if stems else ():
        name = os.path.basename(path)
        for length in range(1, len(name) + 1):
            if name[:length] in stems:
                found[name[:length]].append(path)
    return found


def is_other_name(file: Identity, path: str) -> bool:
    return os.path.basename(path) not in (os.path.basename(file.origin), file.stem)


def is_rotation_name(file: Identity, path: str) -> bool:
    """Whether it is the file's name with a number or a date, before or after its extension."""
    name = os.path.basename(path).removesuffix(".gz")
    for known in file.origin, file.path:
        log = PurePath(known.removesuffix(".gz"))
        added = name.removeprefix(log.name), name.removeprefix(log.stem).removesuffix(log.suffix)
        if name.startswith(log.stem) and any(map(_STAMP.fullmatch, added)):
            return True
    return False


def is_backup_name(file: Identity, path: str) -> bool:
    """Whether editors or people would give it to the file's old form."""
    name, stem = os.path.basename(path), PurePath(file.path).stem
    return name.startswith(stem) and bool(_BACKUP.search(name, len(stem)))
