"""Moves persistent aggregates into the block store.

Format 1 kept them in `state_bucket` as *segments*, named `GROUP/LAST/FIRST/WIDTH`: the partial
results of one key group for the txids from `FIRST` to `LAST`, in the fold's first `WIDTH` columns.
"""

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from raystorm.data import batches, overflow
from raystorm.data.folds import Fold
from raystorm.data.keys import HashRange
from raystorm.space import schemas
from raystorm.space import state_layout as layout
from raystorm.space.records import Change, Clear, Records
from raystorm.space.state_layout import StateDescription
from raystorm.state.aggregates import Aggregates
from raystorm.state.blocks import DEFAULT_CACHE_BYTES, BlockWriter
from raystorm.state.store import Store


def migrate(records: Records, write: Callable[[Sequence[Change]], None]) -> None:
    for topology in records.sizes(layout.TOPOLOGIES):
        main = layout.main_bucket(topology)
        committed = int(records.get(main, [layout.COMMITTED])[0] or 0)
        for key, record in records.scan(main, *layout.prefix_range(layout.STATES)):
            described = StateDescription.decode(record)
            old = layout.state_bucket(topology, key.removeprefix(layout.STATES))
            if described.fold is None or not records.sizes(old):
                continue
            new = layout.blocks_bucket(topology, described.id)
            write([Clear(new)])
            store = Store(BlockWriter(records, new, DEFAULT_CACHE_BYTES, write), HashRange())
            store.writer.prefix = layout.blocks_of_txid(committed)
            state = Aggregates(store.writer, described.fold, {})
            for partials in _key_groups(records, old, described.fold, committed):
                state.add(state.count_distinct(partials))
                for _ in state.compact():
                    pass
            write([*store.save(state.parts), Clear(old)])


def _key_groups(records: Records, bucket: str, fold: Fold, txid: int) -> Iterator[pa.RecordBatch]:
    whole = fold.partial.arrow
    for group in sorted({key.partition("/")[0] for key in records.sizes(bucket)}):
        segments = []
        for key, payload in records.scan(bucket, *layout.prefix_range(f"{group}/")):
            _, last, _, width = map(int, key.split("/"))
            if last <= txid:
                segment = batches.decode(payload, pa.schema(list(whole)[:width]))
                segments.append(schemas.project(segment, whole))
        if segments:
            rows = batches.concat(segments)
            yield overflow.condense(fold, rows, fold.groups_of(rows))
