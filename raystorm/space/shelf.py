"""One task's share of a state from which rows are really deleted: a window's, a join's, a timer's.

It is made of immutable *blocks* of rows, and a *manifest* that lists those in use. Both are records
named `<key groups>/<txid>/<serial>`. A commit adds blocks and a manifest, and the records that it
no longer needs are deleted by the coordinator, in the very write that commits it. So after a crash,
deleting the records of later txids restores the state exactly.

When the number of tasks has changed, each copies its own rows from the blocks of the tasks before
it, once, as part of its first transaction.
"""

import json
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from raystorm.data import batches
from raystorm.data.batches import Indices
from raystorm.space import state_layout as layout
from raystorm.space.records import Change, Delete, Guard, GuardError, Put, Records

_MANIFEST = "manifest"
_UNWRITTEN_BYTES = 64 << 20
_WRITE_BYTES = 16 << 20


class Block(NamedTuple):
    """Rows in order of some column, whose values there lie from `low` to `high`."""

    key: str
    rows: int
    size_bytes: int
    low: int
    high: int
    #: Blocks that were cut from one sorted whole have the same.
    run: str
    #: How many of its first rows are used up.
    skip: int = 0
    #: How many rows of older runs its run takes the place of.
    replaces: int = 0


class Shelf:
    """Good for one attempt. Once a later one begins, every write raises `GuardError`."""

    def __init__(
        self,
        records: Records,
        topology: str,
        name: str,
        groups: range,
        fence: bytes,
        cache_bytes: int,
    ) -> None:
        self._records, self._groups, self._cache_bytes = records, groups, cache_bytes
        self._bucket = layout.state_bucket(topology, name)
        self._guard = Guard(layout.main_bucket(topology), layout.FENCE, fence)
        self._owner = f"{groups.start:03}-{groups.stop:03}"
        self._txid = self._serial = 0
        self._stored: set[str] = set()
        self._manifest: tuple[str, bytes] | None = None
        self._unwritten: dict[str, pa.Buffer] = {}
        self._cache: OrderedDict[str, pa.Buffer] = OrderedDict()
        self._unwritten_bytes = self._cached_bytes = 0

    def load(
        self, txid: int, parts: Mapping[str, tuple[pa.Schema, Callable[[pa.RecordBatch], Indices]]]
    ) -> dict[str, list[Block]]:
        """The blocks of each part before this txid, given its schema and its rows' key groups."""
        self.begin(txid)
        loaded: dict[str, list[Block]] = {name: [] for name in parts}
        self._stored = set(filter(self._is_inherited, self._records.sizes(self._bucket)))
        for key in sorted(key for key in self._stored if key.endswith(_MANIFEST)):
            is_own, record = key.startswith(self._owner), self._fetch(key)
            if is_own:
                self._manifest = key, record
            for name, listed in json.loads(record).items():
                blocks = [Block(*fields) for fields in listed]
                loaded[name] += blocks if is_own else self._adopted(blocks, *parts[name])
        return loaded

    def begin(self, txid: int) -> None:
        self._txid, self._serial = txid, 0

    def add(self, batch: pa.RecordBatch, low: int, high: int, run: str | None = None) -> Block:
        """It is written by `save`, or sooner if memory is short."""
        self._serial += 1
        key, payload = self._key(str(self._serial)), batches.encode(batch)
        self._unwritten[key] = payload
        self._unwritten_bytes += payload.size
        if self._unwritten_bytes > _UNWRITTEN_BYTES:
            self.write()
        return Block(key, len(batch), payload.size, low, high, run or key)

    def read(self, block: Block, schema: pa.Schema) -> pa.RecordBatch:
        payload = self._unwritten.get(block.key)
        if payload is None:
            payload = self._uncache(block.key) or pa.py_buffer(self._fetch(block.key))
            self._remember(block.key, payload)
        return batches.decode(payload, schema).slice(block.skip)

    def release(self, block: Block) -> None:
        """Free its memory. If it was never written, it never will be."""
        self._uncache(block.key)
        if (payload := self._unwritten.pop(block.key, None)) is not None:
            self._unwritten_bytes -= payload.size

    def write(self, *more: Put) -> None:
        """Nothing counts before the commit record, so this need not be one write."""
        changes, size_bytes = list(more), 0
        for key, payload in self._unwritten.items():
            changes.append(Put(self._bucket, key, payload))
            self._remember(key, payload)
            if (size_bytes := size_bytes + payload.size) > _WRITE_BYTES:
                self._records.write(changes, guard=self._guard, durable=False)
                changes, size_bytes = [], 0
        if changes:
            self._records.write(changes, guard=self._guard, durable=False)
        self._stored.update(self._unwritten)
        self._unwritten, self._unwritten_bytes = {}, 0

    def save(self, parts: Mapping[str, Sequence[Block]]) -> list[Change]:
        """Make these blocks the state, and give the records to delete with the commit."""
        kept = {block.key for blocks in parts.values() for block in blocks}
        self._unwritten = {key: value for key, value in self._unwritten.items() if key in kept}
        record, puts = json.dumps(parts).encode(), []
        if not kept:
            self._manifest = None
        elif self._manifest is None or self._manifest[1] != record:
            self._manifest = self._key(_MANIFEST), record
            puts.append(Put(self._bucket, *self._manifest))
        self.write(*puts)
        kept.update(self._manifest[:1] if self._manifest else ())
        unused, self._stored = sorted(self._stored - kept), kept
        return [Delete(self._bucket, key) for key in unused]

    def _key(self, serial: str) -> str:
        return f"{self._owner}/{self._txid:016}/{serial}"

    def _is_inherited(self, key: str) -> bool:
        start, stop = map(int, key.partition("/")[0].split("-"))
        overlaps = max(start, self._groups.start) < min(stop, self._groups.stop)
        return overlaps and layout.last_txid(key) < self._txid

    def _adopted(
        self, blocks: list[Block], schema: pa.Schema, groups_of: Callable[[pa.RecordBatch], Indices]
    ) -> list[Block]:
        adopted = []
        for block in blocks:
            groups = groups_of(batch := self.read(block, schema))
            own = batch.filter((groups >= self._groups.start) & (groups < self._groups.stop))
            self.release(block)
            if len(own):
                copy = self.add(own, block.low, block.high, block.run)
                adopted.append(copy._replace(replaces=block.replaces))
        return adopted

    def _fetch(self, key: str) -> bytes:
        [record] = self._records.get(self._bucket, [key])
        if record is None:
            raise GuardError(f"record {key!r} of {self._bucket!r} was removed by a later attempt")
        return record

    def _remember(self, key: str, payload: pa.Buffer) -> None:
        self._cache[key] = payload
        self._cached_bytes += payload.size
        while self._cached_bytes > self._cache_bytes:
            self._uncache(next(iter(self._cache)))

    def _uncache(self, key: str) -> pa.Buffer | None:
        payload = self._cache.pop(key, None)
        self._cached_bytes -= 0 if payload is None else payload.size
        return payload
