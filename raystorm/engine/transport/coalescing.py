"""Joins small batches, or each stage of a graph would multiply the messages and the calls."""

from collections.abc import Sequence

import pyarrow as pa

from raystorm.data import batches
from raystorm.engine.acking.lineage import Lineage
from raystorm.engine.messages import Tag

#: Below this size, the cost of a call outweighs that of copying batches into one.
WORTH_JOINING_BYTES = 256 << 10


def can_join(one: Tag, other: Tag) -> bool:
    """Batch code fails as a whole, so rows share a batch only if a replay would bring all back."""
    if isinstance(one, Lineage) and isinstance(other, Lineage):
        is_last_try = one.has_last_try or other.has_last_try
        return one is other or (bool(one.roots) == bool(other.roots) and not is_last_try)
    return one == other


def join(parts: Sequence[tuple[pa.RecordBatch, Tag]]) -> tuple[pa.RecordBatch, Tag]:
    first = parts[0][1]
    lineages = [(tag, batch.num_rows) for batch, tag in parts if isinstance(tag, Lineage)]
    is_shared = all(tag is first and type(tag.codes) is int for tag, _ in lineages)
    joined = batches.concat([batch for batch, _ in parts])
    return joined, first if is_shared else Lineage.concat(lineages)
