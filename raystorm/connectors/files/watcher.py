"""Hears from Linux which files have changed, so that a quiet folder need not be listed often."""

import os
import sys
from collections.abc import Set
from contextlib import suppress

from inotify_simple import INotify, flags

_EVENTS = flags.MODIFY | flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
_EVENTS |= flags.ATTRIB | flags.MOVE_SELF


class Watcher:
    """Only a hint: it hears nothing on other systems, past the user's limits, or over NFS."""

    def __init__(self) -> None:
        self._inotify: INotify | None = None
        self._folders: dict[int, str] = {}
        if sys.platform == "linux":
            with suppress(OSError):
                self._inotify = INotify(nonblocking=True)

    def watch(self, folders: Set[str]) -> bool:
        """True if any is newly watched. What happened there until now was not heard."""
        if self._inotify is None:
            return False
        before = dict(self._folders)
        for folder in folders - set(before.values()):
            with suppress(OSError):
                self._folders[self._inotify.add_watch(folder, _EVENTS)] = folder
        return self._folders != before

    def changed_paths(self) -> set[str] | None:
        """Since the last call. None if everything must be listed again."""
        paths, is_complete = set(), True
        for event in self._inotify.read(timeout=0) if self._inotify else ():
            if event.mask & (flags.IGNORED | flags.MOVE_SELF):
                self._folders.pop(event.wd, None)
            if event.name and event.wd in self._folders and not event.mask & flags.ISDIR:
                paths.add(os.path.join(self._folders[event.wd], event.name))
            elif not event.mask & flags.ATTRIB:
                is_complete = False
        return paths if is_complete else None

    def close(self) -> None:
        if self._inotify is not None:
            self._inotify.close()
            self._inotify = None
