"""What a task's process leaves on its node, so that its death can be explained.

Ray says only that a process has gone. A process that ends by its own doing writes why into one
file. One that is killed from outside leaves that file empty. A second file holds the note of the
call in hand; see `engine/user_code/crashes.py`. Both are in Ray's folder for the session.
"""

import faulthandler
import json
import os
from pathlib import Path

import ray
from ray.exceptions import RayError

from raystorm.cluster import placement
from raystorm.engine.messages import CallNote, Death
from raystorm.engine.sources import reader_thread

_SHOWN_FRAMES = 4
_READ_TIMEOUT_S = 10.0
_FATAL = "Fatal Python error: "
# Keyed by faulthandler's words for them.
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Illegal instruction": "SIGILL",
}


class CrashFiles:
    """The task's side, which writes them."""

    def __init__(self) -> None:
        #: What `explained` needs to find them.
        self.address = placement.this_node(), ray.get_runtime_context().get_actor_id() or ""
        paths = _paths(*self.address)
        paths[0].parent.mkdir(exist_ok=True)
        self._cause, self._note = (os.open(p, os.O_WRONLY | os.O_CREAT, 0o600) for p in paths)
        faulthandler.enable(self._cause, all_threads=False)

    def note_call(self, note: CallNote | None) -> None:
        fields = note and (note.step, [each.hex() for each in note.fingerprints], note.rows)
        # Only the first line counts, so what is left of a longer note does no harm.
        os.pwrite(self._note, f"{json.dumps(fields)}\n".encode(), 0)

    def explain(self, cause: str) -> None:
        os.write(self._cause, cause.encode(errors="replace"))


def explained(reason: str, node: str, actor_id: str) -> Death:
    """Read and remove a dead task's files. `reason` stands if they say nothing. It may block."""
    try:
        paths = _paths(node, actor_id)

        def take() -> list[str]:  # nested, so that a worker need not import this package for it
            texts = [path.read_text(errors="replace") for path in paths]
            for path in paths:
                path.unlink()
            return texts

        if node == placement.this_node():
            cause, line = take()
        else:
            there = ray.remote(take).options(num_cpus=0, **placement.on_node(node))
            cause, line = ray.get(there.remote(), timeout=_READ_TIMEOUT_S)
    except (OSError, RayError):
        return Death(reason)
    if not cause:
        return Death(reason, note=_parsed(line))
    # Sources are read on other threads, so a crash there is not the noted call's fault.
    note = None if reader_thread.__file__ in cause else _parsed(line)
    return Death(_worded(cause), is_crash=True, note=note)


def _paths(node: str, actor_id: str) -> list[Path]:
    for each in ray.nodes():
        if each["NodeID"] == node and each["Alive"]:
            folder = Path(each["RayletSocketName"]).parent.parent / "raystorm"
            return [folder / f"{actor_id}.cause", folder / f"{actor_id}.note"]
    raise FileNotFoundError(f"node {node} is gone")


def _parsed(text: str) -> CallNote | None:
    try:
        step, fingerprints, rows = json.loads(text.partition("\n")[0])
    except (ValueError, TypeError):  # no call was in hand, or the note was cut short
        return None
    return CallNote(step, list(map(bytes.fromhex, fingerprints)), rows)


def _worded(cause: str) -> str:
    if not cause.startswith(_FATAL):
        return cause.rstrip()
    signal, *lines = cause.removeprefix(_FATAL).splitlines()
    frames = [line for line in lines if line.startswith("  File ")][:_SHOWN_FRAMES]
    where = "".join(f"\n{frame}" for frame in reversed(frames))
    return f"its process crashed with {_SIGNALS.get(signal, signal)}{where and ', in'}{where}"
