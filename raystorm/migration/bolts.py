"""Moves stateful bolts' keys into the block store.

They are pickles, which may need the topology's code. So each task migrates its own when it first
starts, and deletes the old records in the write that saves them anew.

Format 1 had a series of records `BOLT/GROUP/NUMBER` for each key group. Each is a pickle of the
keys that were set, with their values, and of those that were removed.
"""

import pickle
from collections.abc import Hashable
from typing import Any

from raystorm.data.keys import GROUP_SHIFT, KEY_GROUPS, HashRange
from raystorm.space import state_layout as layout
from raystorm.space.errors import SpaceError
from raystorm.space.records import Change, Clear, Records
from raystorm.state.bolts import with_one_nan


def read(
    records: Records, bucket: str, bolt: str, hashes: HashRange
) -> tuple[dict[Hashable, Any], list[Change]]:
    """The task's share of the old keys, and what deletes them."""
    shift = int(GROUP_SHIFT)
    first, stop = hashes.low >> shift, (hashes.high >> shift) + 1
    span = f"{bolt}/{first:03}/", f"{bolt}/{stop:03}/"
    if not (series := records.scan(bucket, *span)):
        return {}, []
    if hashes != HashRange(first << shift, (stop << shift) - 1):
        raise SpaceError(
            f"{bolt!r} has state from raystorm 0.1.0, which cannot be dealt to so many tasks; run "
            f"it once with at most {KEY_GROUPS}"
        )
    values: dict[Hashable, Any] = {}
    for _, record in series:
        present, removed = pickle.loads(record)
        values.update(zip(map(with_one_nan, present), present.values(), strict=True))
        for key in removed:
            values.pop(with_one_nan(key), None)
    return values, [Clear(bucket, *span), Clear(bucket, *layout.prefix_range(f"{bolt}/fence/"))]
