"""Moves windows, joins and keyed functions into the block store.

Format 1 stored their rows without a schema, which only the topology's code has. So each is migrated
by its own tasks, as part of the first transaction that it runs: that writes the new blocks, and its
commit deletes the old records.

Those are in `state_bucket`, named `GROUPS/TXID/SERIAL`. Each task had a record `.../manifest`,
which lists the blocks of each part, oldest first. `panes`, `waiting` and `alarms` are timelines. In
`stored`, the newest block that has a hash has all of its rows, or one that is never due to say that
it has none.
"""

import json
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.groups import group_rows
from raystorm.data.keys import GROUP_SHIFT, HashRange, key_hashes
from raystorm.data.schema import Schema
from raystorm.data.sorting import distinct
from raystorm.space import state_layout as layout
from raystorm.space.records import Change, Clear, GuardError, Records
from raystorm.state.blocks import DUE, HASH, between, hash_ranges
from raystorm.state.runs import EFFECT, EFFECTS, Runs
from raystorm.state.store import Store
from raystorm.state.timeline import CHUNK_BYTES, NOTHING_DUE, Timeline

_LAST, _IS_RIGHT, _MATCHED = "__last", "__right", "__matched"

_Parts = Mapping[str, Timeline | Runs]


def migrate(
    records: Records, topology: str, name: str, keys: Schema, store: Store, parts: _Parts
) -> list[Change]:
    """Add the task's share of the old rows to its parts, and give what deletes them."""
    bucket = layout.state_bucket(topology, name)
    manifests = [key for key in sorted(records.sizes(bucket)) if key.endswith("/manifest")]
    if not manifests:
        return []
    old_rows = partial(_old_rows, records, bucket, manifests, store.hashes, keys, parts)
    for part in ("panes", "waiting", "alarms"):
        for rows in old_rows(part) if part in parts else ():
            parts[part].add(rows)
    if "panes" not in parts:
        # Runs of its own, which are never saved, sort out which rows are the newest.
        schema = Schema(_old_schema("stored", parts).fields | EFFECTS.fields)
        stored = Runs(store.writer, schema, "", {})
        for rows in old_rows("stored"):
            living = rows.filter(rows[DUE].to_numpy() != NOTHING_DUE)
            stored.add(living, distinct(rows[HASH].to_numpy()))
        for hashes in hash_ranges(stored.reader.blocks, CHUNK_BYTES):
            if len(rows := stored.reader.scan(hashes)):
                _add_stored(rows, keys, parts)
    return [Clear(bucket)]


def _old_schema(part: str, parts: _Parts) -> Schema:
    if part == "stored" and "lefts" in parts:
        *front, hashes, dues = parts["waiting"].schema.fields.items()
        return Schema(dict([*front, *Schema.of({_MATCHED: bool}).fields.items(), hashes, dues]))
    schema = parts["rows" if part == "stored" and "rows" in parts else part].schema
    lacked = (EFFECT, HASH) if part == "panes" else (EFFECT,)
    return schema.select(name for name in schema.names if name not in lacked)


def _old_rows(
    records: Records,
    bucket: str,
    manifests: list[str],
    hashes: HashRange,
    keys: Schema,
    parts: _Parts,
    part: str,
) -> Iterator[pa.RecordBatch]:
    def fetch(key: str) -> bytes:
        [record] = records.get(bucket, [key])
        if record is None:
            raise GuardError(f"record {key!r} of {bucket!r} was migrated by a later attempt")
        return record

    for manifest in manifests:
        start, stop = (int(n) << int(GROUP_SHIFT) for n in manifest.partition("/")[0].split("-"))
        listed = json.loads(fetch(manifest)) if hashes.overlaps(start, stop - 1) else {}
        for key, _rows, _size_bytes, _low, _high, _run, skip, _replaces in listed.get(part, ()):
            rows = batches.decode(fetch(key), _old_schema(part, parts).arrow).slice(skip)
            if part == "panes":
                columns = [rows[name] for name in keys.names]
                rows = rows.append_column(HASH, pa.array(key_hashes(columns, len(rows))))
            yield between(rows, HASH, *hashes)


def _add_stored(rows: pa.RecordBatch, keys: Schema, parts: _Parts) -> None:
    if "lefts" in parts:
        is_right = rows[_IS_RIGHT].to_numpy(zero_copy_only=False)
        parts["lefts"].add(rows.filter(~is_right))
        parts["rights"].add(rows.filter(is_right))
        parts["unmatched"].add(rows.filter(~rows[_MATCHED].to_numpy(zero_copy_only=False)))
    elif "rows" in parts:
        # A key's rows, in order of time, are one open session, which now has a row of its own.
        parts["rows"].add(rows)
        groups = group_rows([rows[name] for name in keys.names], len(rows))
        order, bounds = groups.members()
        sessions = rows.take(order[bounds[:-1]])
        lasts = np.maximum.reduceat(rows[_LAST].to_numpy()[order], bounds[:-1])
        at = sessions.schema.get_field_index(_LAST)
        parts["stored"].add(sessions.set_column(at, _LAST, pa.array(lasts)))
    else:
        parts["stored"].add(rows)
