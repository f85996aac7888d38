"""Follows an access log through rotation and restarts, with `rs.TextFiles`.

The source's positions are stored in the same write as the views, so no line is counted twice.
"""

import glob
import hashlib
import json
import logging
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import raystorm as rs

from . import log_format
from .store import Store

log = logging.getLogger("raystorm.analytics")

_TABLE = "analytics_logs"
_COUNTS = ("views", "skipped", "unreadable")
#: How 0.1.0 stored a position: a hash of the file's first bytes, and an offset.
_OLD_PLACE = {"head": bytes, "offset": int}
_OLD_HEAD_BYTES = 512
_PROGRESS = {
    "path": str,
    "secret": bytes,
    "places": list[_OLD_PLACE],  # type: ignore[valid-type]
    **dict.fromkeys(_COUNTS, int),
}
_POSITIONS = {"path": str, "positions": str}
#: No report looks back far, so only this much of a log that is new here is read.
_RECENT_BYTES = 4 << 20
_BATCH_LINES = 20_000
_POLL_S = 0.1


class AccessLog:
    """One process at a time may follow a path into a space."""

    def __init__(self, store: Store, path: Path, sites: Sequence[str] = ()) -> None:
        self._store, self._path, self._sites = store, path.absolute(), sites
        self._lock = store.space.lock(f"access log {self._path}")
        self._table = store.space.table(_TABLE, _PROGRESS, key="path")
        self._position_table = store.space.table("analytics_log_positions", _POSITIONS, key="path")
        self._readers: dict[str, rs.Reader] = {}
        self._has_warned = False
        self._resume()

    def follow(self, stopped: threading.Event) -> None:
        while not stopped.is_set():
            try:
                is_behind = self.poll()
            except rs.TransientError:
                stopped.wait(1)
                # The write may have landed all the same.
                with suppress(rs.TransientError):
                    self._close_source()
                    self._resume()
            else:
                stopped.wait(0 if is_behind else _POLL_S)

    def poll(self) -> bool:
        """Store the views in a batch of new lines from each file. True if more may be waiting."""
        for name in self._source.changed_partitions():
            if name not in self._readers:
                self._readers[name] = self._source.open(name, self._positions.get(name))
        return any([self._take(name) for name in list(self._readers)])  # noqa: C419 - take from all

    def close(self) -> None:
        self._close_source()
        self._lock.release()

    def _close_source(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()
        self._source.close()

    def _resume(self) -> None:
        saved, stored = (
            table.get(str(self._path)) for table in (self._table, self._position_table)
        )
        self._secret = saved.secret if saved else secrets.token_bytes(32)
        self._counts = {name: saved[name] if saved else 0 for name in _COUNTS}
        starts = {} if stored else dict(self._first_offsets(saved))
        # As a glob, since the log need not exist yet.
        pattern = f"{glob.escape(str(self._path)[:-1])}[{str(self._path)[-1]}]"
        self._source = source = rs.TextFiles(
            pattern,
            *starts.keys() - {self._path},
            follow=True,
            errors="replace",
            if_replaced="new",
            max_line_bytes=256 << 20,
        )
        source.use_placement(rs.Placement("analytics-logs", quote(bytes(self._path), safe="")))
        source.use_space(self._store.space)
        for path, offset in starts.items():
            source.settle(path, from_line=_lines_up_to(path, offset) + 1)
        positions = json.loads(stored.positions) if stored else {}
        self._positions = {name: positions.get(name) for name in source.partitions()}
        self._save()

    def _first_offsets(self, saved: rs.Row | None) -> Iterator[tuple[Path, int]]:
        """Where to start in each file, if the source has no positions yet."""
        if saved is None and self._path.exists():
            yield self._path, max(self._path.stat().st_size - _RECENT_BYTES, 0)
        for place in saved.places if saved else ():
            rotated = self._path.parent.glob(f"{glob.escape(self._path.stem)}*")
            if path := next((p for p in (self._path, *rotated) if _has_place(p, **place)), None):
                yield path, place["offset"]

    def _take(self, name: str) -> bool:
        reader = self._readers[name]
        batch = reader.read(_BATCH_LINES)
        self._positions[name] = reader.position
        if reader.ended:
            self._readers.pop(name).close()
        if batch is None:
            return False
        views, skipped, unreadable = log_format.parse(
            batch["line"], now=time.time(), secret=self._secret, sites=self._sites
        )
        if unreadable and not self._has_warned:
            self._has_warned = True
            log.warning("%s has lines that are not in the combined log format", self._path)
        for kind, count in zip(_COUNTS, (len(views), skipped, unreadable), strict=True):
            self._counts[kind] += count
        self._save(self._store.views.changes(views))
        return len(batch) > _BATCH_LINES / 10

    def _save(self, views: Sequence[Any] = ()) -> None:
        path = str(self._path)
        progress: dict[str, Any] = {
            "path": path,
            "secret": self._secret,
            "places": [],
            **self._counts,
        }
        positions = {"path": path, "positions": json.dumps(self._positions)}
        self._store.space.records.write(
            [*views, *self._table.changes(progress), *self._position_table.changes(positions)]
        )


def _has_place(path: Path, head: bytes, offset: int) -> bool:
    with suppress(OSError), path.open("rb") as file:
        is_alike = hashlib.sha256(file.read(min(offset, _OLD_HEAD_BYTES))).digest() == head
        return is_alike and 0 < offset <= path.stat().st_size
    return False


def _lines_up_to(path: Path, offset: int) -> int:
    count = 0
    with path.open("rb") as file:
        while block := file.read(min(offset - file.tell(), _RECENT_BYTES)):
            count += block.count(b"\n") + block.count(b"\r") - block.count(b"\r\n")
    return count


def line_counts(space: rs.Space) -> list[dict[str, Any]]:
    """What has become of the lines of each log that was ever followed into this space."""
    if _TABLE not in space.tables():
        return []
    return space.table(_TABLE).scan(["path", *_COUNTS]).to_pylist()
