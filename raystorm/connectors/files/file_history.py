"""What the space holds on one source's reading of files on disk, in this run and earlier ones."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from raystorm.connectors.files.known_files import KnownFiles
from raystorm.connectors.files.partition_names import KnownName, place_of
from raystorm.space import state_layout as layout
from raystorm.space.positions import StoredPositions
from raystorm.space.records import Delete
from raystorm.space.transaction_log import TopologyRecords
from raystorm.topology.context import Context


class FileHistory:
    """As it stands when this is made."""

    def __init__(self, context: Context) -> None:
        records, self._source = context.space.records, context.component
        self._topology = TopologyRecords(records, context.topology)
        progress = self._topology.progress()
        this_run = StoredPositions(records, context.topology, resumes=False)
        #: By the name that they are stored under.
        self._positions = {
            context.topology: progress.positions.get(self._source, {}),
            this_run.owner: this_run.load(self._source),
        }
        logged = (each.get(self._source, {}) for each in progress.logged)
        partitions = chain(*self._positions.values(), *logged)
        self._begun = _known(place_of(partition)[0] for partition in partitions)
        #: For each path, the serial of the first file there that was begun.
        self._first = dict(sorted(self._begun, reverse=True))

    def has_reached(self, name: str) -> bool:
        """Whether it has begun this file, or one that was at the same path before."""
        file = KnownName.of(name)
        return bool(file and file.origin in self._first and self._first[file.origin] <= file.serial)

    def forget_gone(self, files: KnownFiles, now: float) -> None:
        """Drop the records of files that are long gone, and what is stored under their names."""
        # The positions were read first, so each one's record had been written by now.
        known = _known(files.forget_gone(set(map(str, self._begun)), now))
        # `has_reached` needs a log's first position for as long as the log has any form.
        firsts = {(file.origin, self._first.get(file.origin)) for file in known}
        gone = {str(file) for file in self._begun - known if file not in firsts}
        times = self._topology.time()[1].get(self._source, {})
        stored = {layout.positions_bucket(owner): each for owner, each in self._positions.items()}
        stored[layout.times_bucket(self._topology.topology)] = _spare(times)
        if deletes := [
            Delete(bucket, f"{self._source}/{partition}")
            for bucket, partitions in stored.items()
            for partition in partitions
            if place_of(partition)[0] in gone
        ]:
            # Durable, so that no power cut brings back a record without its position.
            self._topology.records.write(deletes)


def _spare(times: Mapping[str, Any]) -> dict[str, Any]:
    """The end of an input needs the newest time, and the periods of rows that are ahead of it."""
    newest = max(times, key=lambda partition: times[partition][0], default="")
    return {
        partition: time
        for partition, time in times.items()
        if partition != newest and all(end <= times[newest][0] for _, end in time[2:])
    }


def _known(names: Iterable[str]) -> set[KnownName]:
    return set(filter(None, map(KnownName.of, names)))
