"""The latest of what a topology's tasks printed and its coordinator noticed."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

Channel = Literal["stdout", "stderr", "notice"]

_MAX_CHARS = 1 << 20
_MAX_ENTRIES = 10_000


class LogEntry(NamedTuple):
    #: Seconds since the epoch. No two entries of a topology have the same.
    time: float
    task: str
    channel: Channel
    #: Any number of lines.
    text: str


class RecentLogs:
    def __init__(self, entries: Iterable[LogEntry] = ()) -> None:
        self._lock = threading.RLock()
        self._entries = deque(entries)
        self._chars = sum(len(entry.text) for entry in self._entries)

    def write(self, task: object, channel: Channel, text: str) -> LogEntry:
        with self._lock:
            earliest = self._entries[-1].time + 1e-6 if self._entries else 0.0
            entry = LogEntry(max(time.time(), earliest), str(task), channel, text)
            self.keep(entry)
            return entry

    def keep(self, entry: LogEntry) -> None:
        with self._lock:
            entries = self._entries
            entries.append(entry._replace(text=entry.text[-_MAX_CHARS:]))
            self._chars += len(entries[-1].text)
            while self._chars > _MAX_CHARS or len(entries) > _MAX_ENTRIES:
                self._chars -= len(entries.popleft().text)

    def after(self, moment: float = 0.0) -> list[LogEntry]:
        with self._lock:
            return [entry for entry in self._entries if entry.time > moment]
