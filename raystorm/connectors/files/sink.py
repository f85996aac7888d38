"""The batching sink: gathers rows, and writes a file for each interval or size."""

import math
import os

import pyarrow as pa

from raystorm.connectors.files.file_source import PathLike
from raystorm.connectors.files.storage import S3
from raystorm.connectors.files.writing import FileFormat, FileWriter, new_stem
from raystorm.topology.components import BatchBolt
from raystorm.topology.context import Context
from raystorm.topology.settings import require_positive

# A hold is renewed this often, which any sensible `timeout_s` is longer than.
_RENEWAL_S = 5.0


class FileSink(BatchBolt):
    """Writes its input to new files in a folder, on disk or in S3, and only then acks it.

    Each task writes when its oldest row is `interval_s` old, or when its rows take `file_bytes` of
    memory. As a bolt it is at least once. For exactly once, give it to `Stream.write_to`.
    """

    auto_ack = False

    def __init__(
        self,
        folder: PathLike,
        *,
        format: FileFormat = "parquet",
        interval_s: float = 60.0,
        file_bytes: int = 64 << 20,
        partition_by: str | None = None,
        s3: S3 | None = None,
    ) -> None:
        self.interval_s, self.file_bytes = interval_s, file_bytes
        require_positive(self, whole=("file_bytes",), real=("interval_s",))
        self.writer = FileWriter(os.fsdecode(folder), format, partition_by, s3)
        self.on_driver_node, self.file_output = self.writer.is_local, self.writer.output
        self.tick_s = min(interval_s / 10, 0.5)
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._stem = ""
        self._due = self._next_renewal = math.inf

    def prepare(self, context: Context) -> None:
        self.writer.check_folder()

    def execute(self, batch: pa.RecordBatch, /) -> None:
        # Before the batch is kept, because a call that raises is made again.
        if self._held_bytes >= self.file_bytes or self._differs_from_held(batch):
            self.flush()
        if not self._held:
            self.writer.check_fields(batch.schema)
            now = self.context.now()
            self._stem = new_stem(now)
            self._due, self._next_renewal = now + self.interval_s, now + _RENEWAL_S
        self.writer.check_rows(batch)
        self._held.append(batch)
        self._held_bytes += batch.nbytes

    def tick(self) -> None:
        now = self.context.now()
        if now >= self._due or self._held_bytes >= self.file_bytes:
            self.flush()
        elif now >= self._next_renewal:
            self._next_renewal = now + _RENEWAL_S
            for batch in self._held:
                self.reset_timeout(batch)

    def flush(self) -> None:
        if not self._held:
            return
        files = self.writer.write(pa.Table.from_batches(self._held), self._stem)
        self.context.count("files", files)
        for batch in self._held:
            self.ack(batch)
        self._held, self._held_bytes = [], 0
        self._due = self._next_renewal = math.inf

    def _differs_from_held(self, batch: pa.RecordBatch) -> bool:
        """Each of several inputs may have its own fields."""
        return bool(self._held) and batch.schema != self._held[0].schema
