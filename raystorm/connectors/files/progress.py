"""What the space holds on how far one source has read its files, and the upkeep of that."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from raystorm.connectors.files.catalog import Catalog, FileRecord, place_of, unquoted
from raystorm.connectors.files.fingerprint import Fingerprint
from raystorm.connectors.files.paths import real_path
from raystorm.connectors.files.storage import S3_SCHEME
from raystorm.space import state_layout as layout
from raystorm.space.positions import StoredPositions
from raystorm.space.records import Delete, Records
from raystorm.space.space import Space
from raystorm.space.transaction_log import TopologyRecords
from raystorm.topology.sources import Placement, Position

#: A file may be put back. So it is kept this long, and until this many have gone after it.
REMEMBERED_S = 30 * 86_400.0
REMEMBERED_FILES = 10_000
#: Where 0.1.0 kept the files of all sources.
_OLD_BUCKET = ":files"
#: For the members that its records may lack.
_OLD_DEFAULTS = {
    **dict.fromkeys(["head_steps", "tail_digest", "mount", "space_folder"], ""),
    "is_copy": False,
    "neighbours_ns": 0,
}


class Progress:
    def __init__(self, records: Records, placement: Placement) -> None:
        self._records, self._source = records, placement.name
        self._stored = StoredPositions(records, placement.topology, resumes=placement.resumes)
        self._topology = TopologyRecords(records, self._stored.owner)
        self.files_bucket = layout.files_bucket(self._stored.owner)

    def committed(self) -> dict[str, Position]:
        return self._topology.positions.of(self._source)

    def reached_in(self, record: FileRecord) -> list[tuple[int, Position]]:
        """The positions in one file, by piece, both committed and about to be."""
        prefix = f"{record.name}#"
        found = [self._topology.positions.of(self._source, prefix), *self._logged()]
        return [
            (place_of(p)[1], at) for each in found for p, at in each.items() if p.startswith(prefix)
        ]

    def import_old_records(self, catalog: Catalog) -> None:
        """Start a catalog with the files that the source began to read under 0.1.0."""
        last_piece: dict[str, int] = defaultdict(int)
        for positions in self.committed(), *self._logged():
            for name, piece in map(place_of, positions):
                last_piece[name] = max(last_piece[name], piece)
        if not last_piece:
            return
        stored = dict(self._records.scan(_OLD_BUCKET))
        serial, by_origin = int(stored.pop("serial", 0)), {}
        for old in (_OLD_DEFAULTS | json.loads(record) for record in stored.values()):
            by_origin[old["origin"], str(old["serial"])] = old
        records = {}
        for name, piece in last_piece.items():
            origin, _, number = name.partition("@")
            record = FileRecord(name, unquoted(origin), pieces=list(range(piece + 1)))
            if record.path.startswith(S3_SCHEME):
                records[name] = record
            elif old := by_origin.get((record.path, number)):
                records[name] = _imported(record, old)
                catalog.space_folder = old["space_folder"]
        catalog.write(records, version=serial)

    def forget_gone(self, catalog: Catalog, now: float) -> None:
        """Drop the records of files that are long gone, with what is stored under their names."""
        # Read first, so that the catalog has every file that one of them names.
        positions, times = self.committed(), self._topology.times.of(self._source)
        catalog.catch_up()
        on_disk = [r for r in catalog.gone.values() if not r.path.startswith(S3_SCHEME)]
        gone = [record for record in on_disk if record.path and _is_absent(record)]
        latest = [math.inf, *sorted((r.gone_since or 0 for r in gone), reverse=True)]
        before = min([*latest[REMEMBERED_FILES:], -math.inf][0], now - REMEMBERED_S)
        names = {r.name for r in gone if (r.gone_since or 0) < before}
        names |= {record.name for record in on_disk if not record.path}
        kept, owner = catalog.by_name.keys() - names, self._stored.owner
        stored = {
            layout.positions_bucket(owner): positions,
            layout.times_bucket(owner): _spare(times),
        }
        deletes = [
            Delete(bucket, f"{self._source}/{partition}")
            for bucket, partitions in stored.items()
            for partition in partitions
            if "#" in partition and place_of(partition)[0] not in kept
        ]
        if names or deletes:
            catalog.write(dict.fromkeys(names), deletes)

    def drop_other_runs(self, prefix: str) -> None:
        """A run that does not resume has a catalog of its own, of no use to the next."""
        keys = self._records.sizes(self.files_bucket)
        ours = (key for key in keys if key.startswith(f"{self._source}/"))
        if stale := [Delete(self.files_bucket, key) for key in ours if not key.startswith(prefix)]:
            self._records.write(stale, durable=False)

    def _logged(self) -> list[dict[str, Position]]:
        ranges = (each.get(self._source, {}) for each in self._topology.logged())
        return [{partition: end for partition, (end, _) in each.items()} for each in ranges]


def settle_file(space: Space, placement: Placement, path: str, line: int | None) -> None:
    """Have the next listing take the file at this path for a new one, read from this line."""
    catalog = Catalog(space.records, layout.files_bucket(placement.topology), f"{placement.name}/")
    catalog.catch_up()
    path = real_path(path)
    # An unfinished transaction cannot be replayed from content that is no longer there.
    old = (record for record in catalog.by_name.values() if record.path == path)
    partitions = {partition for record in old for partition in record.partitions}
    TopologyRecords(space.records, placement.topology).drop_logged(placement.name, partitions)
    catalog.add_ruling(path, line)


def mount_of(folder: str) -> str:
    while not os.path.ismount(folder) and (parent := os.path.dirname(folder)) != folder:
        folder = parent
    return folder


def _is_absent(record: FileRecord) -> bool:
    """Not so if its folder is merely out of reach, or its disk is not mounted."""
    try:
        os.lstat(record.path)
    except (FileNotFoundError, NotADirectoryError):
        return mount_of(os.path.dirname(record.path)) == record.mount
    except OSError:
        pass
    return False


def _imported(record: FileRecord, old: Mapping[str, Any]) -> FileRecord:
    digests = old["head_digest"], old["head_steps"], old["tail_digest"]
    return record._replace(
        **{key: old[key] for key in ("path", "inode", "size", "mtime_ns", "is_copy", "mount")},
        content=str(Fingerprint(old["head_bytes"], *digests, "gzip" * old["is_gzip"])),
        has_all_pieces=old["is_gzip"],
        home="" if old["path"] == old["origin"] else old["origin"],
        older_logs_ns=old["neighbours_ns"],
    )


def _spare(times: Mapping[str, Any]) -> dict[str, Any]:
    """The end of an input needs the newest time, and the periods of rows that are ahead of it."""
    newest = max(times, key=lambda partition: times[partition][0], default="")
    return {
        partition: time
        for partition, time in times.items()
        if partition != newest and all(end <= times[newest][0] for _, end in time[2:])
    }
