"""Tells which new files may be copies that rotation is still making, and so must wait."""

import os
import re
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from raystorm.connectors.files.identity import Identity, Look
from raystorm.connectors.files.log_names import group_by_stem, is_other_name

_SUFFIX = re.compile(r"[._-]")
#: Rotation empties or deletes a file within this long of the last write to its copy.
SETTLE_S = 5.0


def fresh_copies(
    new: list[str], files: Collection[Identity], looks: Mapping[str, Look]
) -> set[str]:
    since = time.time() - SETTLE_S
    fresh = [path for path in new if looks[path].stat.st_mtime > since]
    by_stem = group_by_stem(fresh, {file.stem for file in files})
    # Thousands of files can share a stem, so one stands for all with its head and name.
    originals: dict[str, dict[bytes, dict[str, Identity]]] = defaultdict(dict)
    for file in files:
        if file.stem in by_stem:
            named = originals[file.stem].setdefault(looks[file.path].head, {})
            named[os.path.basename(file.origin)] = file
    copies = set()
    for stem, by_head in originals.items():
        heads = sorted(by_head)
        for path in by_stem[stem]:
            look = looks[path]
            alike = (f for head in _alike(look.head, heads) for f in by_head[head].values())
            if any(is_other_name(f, path) and _may_be_copy(look, f.path, looks) for f in alike):
                copies.add(path)
    # Of two that are both new, only a name such as `app.log.1` tells which may be the copy.
    pairs = [(path, path[: cut.start()]) for path in fresh for cut in _SUFFIX.finditer(path)]
    return copies | {copy for copy, of in pairs if _may_be_copy(looks[copy], of, looks)}


def _may_be_copy(copy: Look, path: str, looks: Mapping[str, Look]) -> bool:
    original = looks.get(path)
    if original is None or os.path.samestat(copy.stat, original.stat):
        return False
    if not original.head:
        # It may have been filled and copied since it was looked at.
        return Look.at(path, original) is not original
    return original.head.startswith(copy.head) or copy.head.startswith(original.head)


def _alike(head: bytes, heads: list[bytes]) -> Iterator[bytes]:
    """Those of the sorted `heads` that start with this one, or that it starts with."""
    for index in range(bisect_left(heads, head), len(heads)):
        if not heads[index].startswith(head):
            break
        yield heads[index]
    end = bisect_left(heads, head)
    while end:
        before = heads[end - 1]
        if head.startswith(before):
            yield before
        shared = os.path.commonprefix([before, head])  # noqa: RUF071 - these are not paths
        end = bisect_right(heads, shared, hi=end - 1)
