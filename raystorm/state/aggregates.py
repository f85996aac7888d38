"""A persistent aggregate in the block store: partial results, with the fold as merge operator.

A commit appends its partial results and need read nothing. A key's value is the fold of its rows
in all runs.

A distinct count's values could outgrow memory, so they are not kept in its key's row. Each is a row
of another part, and the key's row counts those that were new.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raystorm.data import batches, overflow
from raystorm.data.codecs import ListOf
from raystorm.data.folds import Fold, Measure, Part
from raystorm.data.groups import Groups, group_rows
from raystorm.data.keys import OWNER_MASK, Hashes, hash_keys, key_hashes
from raystorm.data.overflow import Merged
from raystorm.data.schema import Schema
from raystorm.data.sorting import changes, distinct
from raystorm.space.state_layout import as_stored
from raystorm.state.blocks import HASH, HASHES, BlockWriter
from raystorm.state.runs import Parts, Run, RunReader, Runs

#: The part that has each key's partial results.
VALUES = "values"
_ITEM = "__item"
_SAFE_PEAK = 0.99


def counting(fold: Fold) -> Fold:
    """The fold of the stored rows, in which each set of distinct values is a count."""

    def counted(measure: Measure) -> Measure:
        if measure.finish != "length":
            return measure
        return replace(measure, parts=(Part("count", measure.codec),), finish="value")

    return Fold(fold.keys, {name: counted(measure) for name, measure in fold.measures.items()})


def stored_schema(fold: Fold) -> Schema:
    return Schema(fold.partial.fields | HASHES.fields)


def look_up(reader: RunReader, fold: Fold, keys: Sequence[pa.Array], rows: int) -> Merged:
    """The stored partial result for each of `rows` keys."""
    found = reader.get(distinct(key_hashes(keys, rows)))
    return overflow.merge_for(fold, keys, rows, found.select(fold.partial.names))


def by_key(rows: pa.RecordBatch, keys: Sequence[str]) -> Groups:
    """Group rows that are in order of hash. Keys are only compared with their neighbours."""
    is_first = changes(rows[HASH].to_numpy())
    ids, firsts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
    columns = [rows[name] for name in keys]
    if len(firsts) == len(rows):
        return Groups(ids, len(rows), columns)
    samples = [column.take(firsts) for column in columns]
    if all(each.take(ids).equals(column) for each, column in zip(samples, columns, strict=True)):
        return Groups(ids, len(firsts), samples)
    # Two keys share a hash, or one is NaN.
    return group_rows(columns, len(rows))


class Aggregates:
    """One task's share."""

    def __init__(self, writer: BlockWriter, declared: Fold, parts: Parts) -> None:
        #: The fold of what `count_distinct` and `lookup` give, and `add` takes.
        self.fold = counting(declared)
        stored = as_stored(self.fold)
        self._values = Runs(
            writer,
            stored_schema(stored),
            VALUES,
            parts,
            lambda rows: overflow.condense(stored, rows, by_key(rows, stored.keys.names)),
            partial(overflow.peak, stored),
        )
        self._sets: dict[str, Runs] = {}
        for name, measure in declared.measures.items():
            if measure.finish == "length":
                codec, part = measure.parts[0].codec, f"{name}.0"
                assert isinstance(codec, ListOf)
                schema = Schema(declared.keys.fields | {_ITEM: codec._item} | HASHES.fields)
                self._sets[part] = Runs(writer, schema, f"distinct-{name.encode().hex()}", parts)

    @property
    def parts(self) -> dict[str, list[Run]]:
        return {each.name: each.runs for each in (self._values, *self._sets.values())}

    def lookup(self, keys: Sequence[pa.Array], rows: int) -> Merged:
        return look_up(self._values.reader, as_stored(self.fold), keys, rows)

    def count_distinct(self, partials: pa.RecordBatch) -> pa.RecordBatch:
        """Store the values in each set, and put in its place the number of those that are new."""
        for name, stored in self._sets.items():
            owners = pc.list_parent_indices(partials[name]).to_numpy()
            columns = [partials[key].take(owners) for key in self.fold.keys.names]
            columns.append(partials[name].flatten())
            # Its top bits are the key's, so that it stays with the key when tasks change.
            hashes = self._hashes(partials)[owners] & OWNER_MASK | hash_keys(columns) & ~OWNER_MASK
            items = pa.RecordBatch.from_arrays([*columns, hashes], schema=stored.schema.arrow)
            new = _new_rows(items, stored.reader)
            stored.add(items.take(new))
            counts = pa.array(np.bincount(owners[new], minlength=len(partials)))
            partials = partials.set_column(partials.schema.get_field_index(name), name, counts)
        return pa.RecordBatch.from_arrays(partials.columns, schema=self.fold.partial.arrow)

    def may_overflow(self, partials: pa.RecordBatch) -> bool:
        """False if no key's sum can overflow when these are added."""
        added = overflow.peak(self.fold, partials)
        return added > 0 and added + sum(run.peak for run in self._values.runs) >= _SAFE_PEAK

    def add(self, partials: pa.RecordBatch) -> None:
        columns = [*partials.columns, self._hashes(partials)]
        self._values.add(pa.RecordBatch.from_arrays(columns, schema=self._values.schema.arrow))

    def compact(self) -> Iterator[None]:
        for runs in (self._values, *self._sets.values()):
            yield from runs.compact()

    def _hashes(self, partials: pa.RecordBatch) -> Hashes:
        return key_hashes([partials[key] for key in self.fold.keys.names], len(partials))


def _new_rows(items: pa.RecordBatch, stored: RunReader) -> batches.Indices:
    """The first row of each item that is not stored."""
    hashes = distinct(items[HASH].to_numpy())
    known = stored.get(hashes)
    if not len(known) and len(hashes) == len(items):
        return np.arange(len(items))
    both = batches.concat([known, items]).drop_columns([HASH])
    groups = group_rows(both.columns, len(both))
    firsts = np.full(groups.count, len(both))
    np.minimum.at(firsts, groups.ids, np.arange(len(both)))
    return firsts[firsts >= len(known)] - len(known)
