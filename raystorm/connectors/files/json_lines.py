"""Files with one JSON object on each line, as a source."""

import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from raystorm.connectors.files.file_bytes import InputFile
from raystorm.connectors.files.file_source import PathLike
from raystorm.connectors.files.records import Decoder, RecordFiles
from raystorm.connectors.files.segments import segments_of
from raystorm.connectors.files.storage import S3
from raystorm.data.decoding import JsonLines
from raystorm.data.schema import Schema, SchemaLike

_LONE_CR = re.compile(rb"\r(?!\n)")


class JsonLinesFiles(RecordFiles):
    """A row of the fields in `emits` for each line that is not blank. Paths are as in `TextFiles`.

    A missing optional key is null, and an extra key is ignored.
    """

    def __init__(
        self,
        *paths: PathLike,
        emits: SchemaLike,
        encoding: str = "utf-8",
        follow: bool = False,
        max_line_bytes: int = 16 << 20,
        s3: S3 | None = None,
    ) -> None:
        super().__init__(paths, emits, encoding, max_line_bytes, follow=follow, s3=s3)

    def _pieces_of(self, file: InputFile, size: int) -> Sequence[int]:
        return segments_of(file, size, follow=self._follows(file))

    def _decoder_for(self, schema: Schema, layout: Any) -> Decoder:
        return _AnyLineEnd(schema)


class _AnyLineEnd(JsonLines):
    def decode(self, data: bytes, *, first_line: int = 1) -> pa.RecordBatch:
        data = _LONE_CR.sub(b"\n", data) if b"\r" in data else data
        return super().decode(data, first_line=first_line)
