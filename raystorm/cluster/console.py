"""Carries what a task prints and logs to the terminal of whoever runs the topology.

Ray's own forwarding would bring Ray's noise with it, lose the last lines of a short run, and merge
repeated ones.
"""

import io
import logging
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TextIO

from raystorm.engine.user_code.current_step import CURRENT_STEP
from raystorm.topology.graph import TaskId

_MAX_BUFFERED_CHARS = 1 << 20


@dataclass(slots=True)
class Printed:
    task: TaskId
    to_stderr: bool
    text: str


class Console:
    def __init__(self, task: TaskId, ship: Callable[[list[Printed], bool], None]) -> None:
        """`ship` is told whether to wait for delivery, which slows a task that prints too much."""
        self._task = task
        self._ship = ship
        self._lock = threading.RLock()
        self._texts: dict[tuple[TaskId, bool], list[str]] = defaultdict(list)
        self._chars = 0

    def install(self, log_level: int) -> None:
        sys.stdout = _Stream(self, sys.stdout, to_stderr=False)
        sys.stderr = _Stream(self, sys.stderr, to_stderr=True)
        handler = logging.StreamHandler(sys.stderr)
        handler.addFilter(self._add_speaker)
        line = "%(levelname)s %(speaker)s %(name)s: %(message)s"
        logging.basicConfig(level=log_level, format=line, handlers=[handler], force=True)

    @property
    def speaker(self) -> TaskId:
        """The task, under the name of the step that the calling code belongs to."""
        return TaskId(CURRENT_STEP.get() or self._task.component, self._task.number)

    def _add_speaker(self, record: logging.LogRecord) -> bool:
        record.speaker = self.speaker
        return True

    def write(self, text: str, *, to_stderr: bool) -> None:
        with self._lock:
            self._texts[self.speaker, to_stderr].append(text)
            self._chars += len(text)
            if self._chars > _MAX_BUFFERED_CHARS:
                self.flush(wait=True)

    def flush(self, *, wait: bool = False, partial_lines: bool = False) -> None:
        """Whole lines only, as a rule, so that tasks do not print into each other's."""
        if not self._chars:
            return
        with self._lock:
            printed = []
            for (speaker, to_stderr), texts in self._texts.items():
                text = "".join(texts)
                end = text.rfind("\n") + 1
                if partial_lines or len(text) - end > _MAX_BUFFERED_CHARS // 4:
                    end = len(text)
                texts[:] = [text[end:]]
                if end:
                    printed.append(Printed(speaker, to_stderr, text[:end]))
            self._chars -= sum(len(part.text) for part in printed)
            if printed:
                self._ship(printed, wait)


class _Stream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, console: Console, original: TextIO, *, to_stderr: bool) -> None:
        self._console = console
        self._original = original
        self._to_stderr = to_stderr
        self.buffer = original.buffer

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._console.write(text, to_stderr=self._to_stderr)
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._original.fileno()
