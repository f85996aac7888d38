"""Where data lives when no space is named."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import platformdirs

from raystorm.space.backend import Lock
from raystorm.space.errors import SpaceError
from raystorm.space.space import Space
from raystorm.space.sqlite.locks import FileLock

_PREFIX = "raystorm-space-"
# Names both the lock that a temporary space's owner holds, and a file that says it was taken.
_OWNED = "owned"


def durable_space() -> Space:
    """The one in the user's data folder."""
    return Space(platformdirs.user_data_path("raystorm") / "space")


def temporary_space() -> Space:
    """A new space that is removed once nothing refers to it or, after a crash, by the next run."""
    remove_abandoned_spaces()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    lock = FileLock(folder, _OWNED)
    (folder / _OWNED).touch()
    space = Space(folder)
    weakref.finalize(space.records, _remove, folder, lock, os.getpid())
    return space


def is_temporary(space: Space) -> bool:
    return space.is_folder and Path(space.location).name.startswith(_PREFIX)


def remove_abandoned_spaces() -> None:
    """Remove this user's temporary spaces whose owners have died."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_OWNED}"):
        folder = marker.parent
        with suppress(SpaceError, OSError):
            if os.name != "posix" or folder.lstat().st_uid == os.getuid():
                _remove(folder, FileLock(folder, _OWNED), os.getpid())


def _remove(folder: Path, lock: Lock, owner_pid: int) -> None:
    # A forked child runs its parent's finalizers.
    if os.getpid() == owner_pid:
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)
