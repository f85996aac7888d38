"""Where a topology's sources stand. Plain topologies and Trident store this in the same way."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raystorm.space import state_layout as layout
from raystorm.space.records import Clear, Put, Records


@dataclass(frozen=True)
class PartitionRecords:
    """A bucket with a JSON value, such as a position, for each partition of each source.

    Changes are returned, not written, so that they can be part of a larger write.
    """

    records: Records
    bucket: str

    def all(self) -> dict[str, dict[str, Any]]:
        """By source, then by partition."""
        return self._scan()

    def of(self, source: str, prefix: str = "") -> dict[str, Any]:
        """By partition, for those whose names start with `prefix`."""
        return self._scan(*layout.prefix_range(f"{source}/{prefix}")).get(source, {})

    def at(self, source: str, partitions: Sequence[str]) -> dict[str, Any]:
        """For those of these partitions that have a value."""
        found = self.records.get(self.bucket, [f"{source}/{name}" for name in partitions])
        return {name: json.loads(at) for name, at in zip(partitions, found, strict=True) if at}

    def sources_besides(self, known: Collection[str]) -> set[str]:
        """It reads only the keys between theirs, since a source may have very many partitions."""
        ranges = sorted(layout.prefix_range(f"{source}/") for source in known)
        starts, stops = ["", *(end for _, end in ranges)], [*(first for first, _ in ranges), None]
        return {source for gap in zip(starts, stops, strict=True) for source in self._scan(*gap)}

    def puts(self, by_source: Mapping[str, Mapping[str, Any]]) -> list[Put]:
        return [
            Put(self.bucket, f"{source}/{partition}", json.dumps(value).encode())
            for source, partitions in by_source.items()
            for partition, value in partitions.items()
        ]

    def _scan(self, start: str = "", stop: str | None = None) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        records = self.records.scan(self.bucket, start, stop)
        # Parsed as one document, which is several times as fast as a call for each.
        values = json.loads(b"[%b]" % b",".join([record for _, record in records]))
        for (key, _), value in zip(records, values, strict=True):
            source, _, partition = key.partition("/")
            found.setdefault(source, {})[partition] = value
        return found


class StoredPositions:
    """The positions of a plain topology, which its spouts' tasks write with no fence."""

    def __init__(self, records: Records, topology: str, *, resumes: bool) -> None:
        """A run that does not resume has positions apart, so that it spoils nobody else's."""
        self._records = records
        #: The name that the run's positions, and its bolts' state, are stored under.
        self.owner = topology if resumes else f"{topology}:run"
        self._positions = PartitionRecords(records, layout.positions_bucket(self.owner))
        self._listing = [Put(layout.TOPOLOGIES, topology, b"")] if resumes else []

    def load(self, source: str) -> dict[str, Any]:
        return self._positions.of(source)

    def store(self, source: str, positions: Mapping[str, Any]) -> None:
        """Not synced: to lose a position only means that some rows are read again."""
        moves = self._positions.puts({source: positions})
        self._records.write([*moves, *self._listing], durable=False)

    def clear(self) -> None:
        self._records.write([Clear(self._positions.bucket), Clear(layout.bolts_bucket(self.owner))])
