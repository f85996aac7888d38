"""Turns each list, dict, record or object in a column into one cell of bytes, and back.

An object's cell is its pickle. Any other starts with a tag byte and a 32-bit count of items,
little-endian like the numbers after it:

- tag 0: a list of numbers follows, as Arrow lays them out;
- tag 1 or 4: a list of text or bytes follows, as each item's length in that many bytes, then the
  items end to end;
- tag 255, which is how an Arrow IPC message starts: the cell is a batch of that one value.

Lists take the first two forms unless an item is null, so no Python code runs for an item.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from raystorm.data import batches
from raystorm.data.codecs import ObjectType
from raystorm.space.backend import CELLS, Column
from raystorm.space.errors import SpaceError
from raystorm.space.messages import decode_all

_HEADER = struct.Struct("<BI")
_HEADERS = np.dtype([("tag", "u1"), ("count", "<u4")])
_NUMBERS, _MESSAGE = 0, 255
_LENGTHS: dict[int, np.dtype[Any]] = {1: np.dtype("u1"), 4: np.dtype("<u4")}
_NO_ITEMS = _HEADER.pack(1, 0)
_NOTHING = pa.scalar(b"", CELLS)
_MISFITS = (pa.ArrowException, OSError, EOFError, ValueError, LookupError, struct.error)


def stored_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([(field.name, stored_type(field.type)) for field in schema])


def stored_type(kind: pa.DataType) -> pa.DataType:
    return CELLS if _is_packed(kind) else kind


def pack(batch: pa.RecordBatch) -> pa.RecordBatch:
    if not batch.num_columns:
        return batch
    columns = [_pack(c) if _is_packed(c.type) else c for c in batch.columns]
    return pa.record_batch(columns, schema=stored_schema(batch.schema))


def unpack(column: Column, kind: pa.DataType) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    if not _is_packed(kind):
        return pa.array(column, kind)
    if isinstance(kind, ObjectType):
        return pa.array(column, CELLS).view(kind)
    try:
        array = _unpack([None if cell is None else memoryview(cell) for cell in column], kind)
        # Arrow trusts its buffers, and a query or another program can put any bytes in a cell.
        array.validate(full=True)
    except _MISFITS as error:
        raise SpaceError(f"a stored value cannot be read as {kind}: {error}") from None
    return array


def _is_packed(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) or isinstance(kind, ObjectType)


def _pack(column: pa.Array) -> pa.Array:
    kind = column.type
    if isinstance(kind, ObjectType):
        return column.storage
    if column.null_count:
        present = column.is_valid()
        return pc.replace_with_mask(
            pa.nulls(len(column), CELLS), present, _pack(column.drop_null())
        )
    if pa.types.is_list(kind) and not (items := column.flatten()).null_count and len(column):
        ends = column.offsets.to_numpy().astype(np.int64)
        ends -= ends[0]
        if _is_number(items.type):
            return _cells(_NUMBERS, ends, _runs(items.to_numpy(), ends))
        if items.type in (pa.string(), pa.binary()):
            return _pack_bytes(items, ends)
    batch = pa.record_batch([column], names=["value"])
    messages = (batches.encode(batch.slice(row, 1)).to_pybytes() for row in range(len(batch)))
    return pa.array(messages, CELLS)


def _pack_bytes(items: pa.Array, ends: npt.NDArray[np.int64]) -> pa.Array:
    if not len(items):
        return _cells(1, ends)
    offsets = np.frombuffer(items.buffers()[1], np.int32, len(items) + 1, 4 * items.offset)
    lengths = np.diff(offsets)
    tag = 1 if lengths.max() < 256 else 4
    data = np.frombuffer(items.buffers()[2] or b"", np.uint8)
    return _cells(tag, ends, _runs(lengths.astype(_LENGTHS[tag]), ends), _runs(data, offsets[ends]))


def _runs(values: npt.NDArray[Any], ends: npt.NDArray[Any]) -> pa.Array:
    """The bytes of `values[ends[i] : ends[i + 1]]` for each i, without a copy."""
    offsets = pa.py_buffer(ends.astype(np.int64) * values.itemsize)
    return pa.Array.from_buffers(CELLS, len(ends) - 1, [None, offsets, pa.py_buffer(values.data)])


def _cells(tag: int, ends: npt.NDArray[np.int64], *parts: pa.Array) -> pa.Array:
    headers = np.empty(len(ends) - 1, _HEADERS)
    headers["tag"], headers["count"] = tag, np.diff(ends)
    starts = np.arange(len(ends)) * _HEADER.size
    return pc.binary_join_element_wise(_runs(headers.view(np.uint8), starts), *parts, _NOTHING)


def _unpack(cells: Sequence[memoryview | None], kind: pa.DataType) -> pa.Array:
    tags = {cell[0] for cell in cells if cell is not None}
    if not tags:
        return pa.nulls(len(cells), kind)
    if _MESSAGE not in tags:
        if not pa.types.is_list(kind):
            raise ValueError("it is a list, or no packed value")
        return _unpack_lists(cells, kind)
    if len(tags) > 1:
        return pa.concat_arrays([_unpack([cell], kind) for cell in cells])
    null = pa.record_batch([pa.nulls(1, kind)], names=["value"])
    absent = batches.encode(null)
    messages = [absent if cell is None else pa.py_buffer(cell) for cell in cells]
    return decode_all(messages, null.schema).column(0)


def _unpack_lists(cells: Sequence[memoryview | None], kind: pa.DataType) -> pa.Array:
    item = kind.value_type
    counts, lengths, bodies = [0], [np.zeros(1, np.uint8)], []
    for cell in cells:
        tag, count = _HEADER.unpack_from(cell or _NO_ITEMS)
        counts.append(count)
        if cell and count:
            if tag != _NUMBERS:
                lengths.append(np.frombuffer(cell, _LENGTHS[tag], count, _HEADER.size))
            bodies.append(cell[_HEADER.size + tag * count :])
    size, total = sum(map(len, bodies)), sum(counts)
    if max(size, total) >= 1 << 31:
        raise SpaceError("these rows hold more than 2 GiB of lists; read fewer at a time")
    # Arrow's allocator reuses its pages, where fresh ones would cost more than the copy.
    buffers = [pa.allocate_buffer(size)]
    pa.FixedSizeBufferWriter(buffers[0]).writelines(bodies)
    if not _is_number(item):
        buffers.insert(0, pa.allocate_buffer(4 * (total + 1)))
        offsets = np.concatenate(lengths, out=np.frombuffer(buffers[0], np.int32), casting="unsafe")
        np.cumsum(offsets, out=offsets)
    items = pa.Array.from_buffers(item, total, [None, *buffers])
    missing = pa.array([cell is None for cell in cells])
    return pa.ListArray.from_arrays(np.cumsum(counts, dtype=np.int32), items, kind, mask=missing)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)
