"""Decodes the records of a CSV file whose layout is known."""

import codecs
import reprlib
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raystorm.connectors.files.csv_cells import CellError
from raystorm.connectors.files.csv_layout import Layout, folded, records_of
from raystorm.connectors.files.csv_quotes import is_well_quoted
from raystorm.data.decoding import DecodeError, is_in_calendar
from raystorm.data.schema import Schema


class CsvDecoder:
    """Arrow parses a block that is regular. Python's reader takes the rest, and names the line."""

    def __init__(self, schema: Schema, layout: Layout) -> None:
        self._schema = schema
        self._layout = layout
        self._names = [str(index) for index in range(layout.width)]
        present = {
            str(column): codec.arrow
            for column, codec in zip(layout.columns, schema.fields.values(), strict=True)
            if column is not None
        }
        texts = dict.fromkeys(present, pa.string())
        typed = {name: kind for name, kind in present.items() if layout.spelling.is_arrows(kind)}
        #: Tried in turn. One that fails is dropped, since a file's spelling seldom changes.
        self._column_types = [texts | typed, texts]

    def decode(self, data: bytes) -> pa.RecordBatch:
        # Arrow then parses it as one block, and need not look for line ends in quotes.
        data = data if data.endswith(b"\n") else data + b"\n"
        # Arrow would drop a byte-order mark here, and nowhere else.
        is_plain = not (self._layout.is_padded or data.startswith(codecs.BOM_UTF8))
        if is_plain and is_well_quoted(data, self._layout.separator):
            for kinds in self._column_types:
                if (batch := self._by_block(data, kinds)) is not None:
                    self._column_types = self._column_types[self._column_types.index(kinds) :]
                    return batch
        return self._by_record(data)

    def _by_block(self, data: bytes, kinds: dict[str, pa.DataType]) -> pa.RecordBatch | None:
        try:
            [cells] = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=self._names
                ),
                pyarrow.csv.ParseOptions(delimiter=self._layout.separator),
                pyarrow.csv.ConvertOptions(
                    column_types=kinds,
                    include_columns=list(kinds),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ).to_batches()
            if self._may_hold_filler(cells) or not all(map(is_in_calendar, cells.columns)):
                return None
            found = [None if at is None else cells[str(at)] for at in self._layout.columns]
            return self._typed(found, len(cells))
        except (ValueError, DecodeError):
            return None

    def _may_hold_filler(self, cells: pa.RecordBatch) -> bool:
        """Whether a row may be blank, or the header again. Neither would parse as a number."""
        all_have_nulls = all(column.null_count for column in cells.columns)
        if all_have_nulls and reduce(pc.and_, map(pc.is_null, cells.columns)).true_count:
            return True
        if not all(map(pa.types.is_string, cells.schema.types)):
            return False
        name = self._schema.names[self._layout.columns.index(int(cells.schema.names[0]))]
        letters = r"[^\pL\pN]*".join(["", *folded(name), ""])
        filler = pc.match_substring_regex(cells[0], rf"^(\s*|{letters})$", ignore_case=True)
        return bool(filler.true_count)

    def _by_record(self, data: bytes) -> pa.RecordBatch:
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            line = len((data[: error.start] + b".").splitlines())
            raise DecodeError(line, "the text is not UTF-8; name its encoding") from None
        layout, starts, rows, before = self._layout, [], [], 0
        for lines, cells in records_of(
            text, layout.separator, strict=True, is_padded=layout.is_padded
        ):
            if "".join(cells).strip() and not self._is_header(cells):
                starts.append(before + 1)
                rows.append(cells if len(cells) == layout.width else self._fit(cells, before + 1))
            before = lines
        found = [
            None if at is None else pa.array([row[at] or None for row in rows], pa.string())
            for at in layout.columns
        ]
        try:
            return self._typed(found, len(rows))
        except DecodeError as error:
            raise DecodeError(starts[error.line], error.problem, error.field) from None

    def _is_header(self, cells: list[str]) -> bool:
        """Files that were joined end to end repeat it. In a single column it may well be data."""
        return len(cells) == self._layout.width > 1 and all(
            column is None or folded(cells[column]) == folded(name)
            for name, column in zip(self._schema.names, self._layout.columns, strict=True)
        )

    def _fit(self, cells: list[str], line: int) -> list[str]:
        width = self._layout.width
        columns = zip(self._layout.columns, self._schema.fields.values(), strict=True)
        needed = max((at for at, codec in columns if at and codec.is_required), default=0)
        if len(cells) <= needed or any(map(str.strip, cells[width:])):
            shown = reprlib.repr(cells)
            raise DecodeError(line, f"it has {len(cells)} cells, and the header {width}: {shown}")
        return (cells + [""] * width)[:width]

    def _typed(self, found: list[pa.Array | None], rows: int) -> pa.RecordBatch:
        """A `DecodeError` from here has the index of the row for its line."""
        arrays = []
        for cells, (name, codec) in zip(found, self._schema.fields.items(), strict=True):
            try:
                if cells is None:
                    arrays.append(codec.absent(rows))
                elif pa.types.is_string(cells.type):
                    arrays.append(self._layout.spelling.column(cells, codec))
                elif cells.null_count and not codec.nullable:
                    raise CellError(int(np.argmax(cells.is_null())), "is empty")
                else:
                    arrays.append(cells)
            except CellError as error:
                raise DecodeError(error.row, error.problem, name) from None
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema.arrow)
