"""Collected rows that their consumer has not finished with, kept for the next run.

They are appended to a stream before their input counts as done: with Trident's commit, or before a
plain topology's ack. The consumer is that stream's one reader.
"""

import shlex
from collections.abc import Collection, Sequence

import pyarrow as pa

from raystorm.data.schema import Schema
from raystorm.space.errors import SpaceError
from raystorm.space.space import Space

_SUFFIX = ".collected"
_READER = "collect"


def stream_name(topology: str, label: str) -> str:
    return f"{topology}.{label}{_SUFFIX}"


def check_none_is_stranded(space: Space, topology: str, labels: Collection[str]) -> None:
    """`labels` are all the streams that the code has, collected or not."""
    known = {stream_name(topology, label) for label in labels}
    for name in space.streams():
        is_own = name.startswith(f"{topology}.") and name.endswith(_SUFFIX)
        if is_own and name not in known and space.stream(name).count():
            raise _refusal(space, name, "the code no longer has their stream")


class Backlog:
    """Whoever makes one holds the topology's lock."""

    def __init__(self, space: Space, topology: str, label: str, schema: Schema) -> None:
        name, self._reader = stream_name(topology, label), (topology, _READER)
        if name in space.streams():
            if not (earlier := space.stream(name)).count():
                earlier.drop()  # the fields may have changed
            else:
                try:
                    earlier.check_readable(schema)
                except SpaceError as error:
                    raise _refusal(space, name, str(error)) from None
        self._stream = space.stream(name, schema)
        self._stream.register(*self._reader)

    def load(self) -> tuple[int, list[pa.RecordBatch]]:
        """The offset of the first row that earlier runs left, and the rows."""
        return self._stream.spans()[0].start, list(self._stream.batches())

    def append(self, arrived: Sequence[pa.RecordBatch], offset: int) -> None:
        """Does nothing if rows are at that offset already, as when a failed write has landed."""
        if self._stream.spans()[0].end == offset:
            self._stream.write(pa.Table.from_batches(arrived))

    def commit(self, offset: int) -> None:
        self._stream.commit(*self._reader, {0: offset})


def _refusal(space: Space, stream: str, problem: str) -> SpaceError:
    read, drop = (
        shlex.join(["raystorm", "space", action, space.location, stream])
        for action in ("read", "drop")
    )
    return SpaceError(
        f"an earlier run collected rows that nothing took, and {problem}.\n"
        f"To print them: {read}\nTo discard them: {drop}"
    )
