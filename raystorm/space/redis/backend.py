"""The Redis back end. Each write is one run of `space.lua`, which also lists the keys.

Redis can confirm a write and then lose it in a restart. What is left is consistent, but a process
that went on from what it remembers would build on a gap. So each write shows the receipt of the
one before, and is refused if that one, or any other, may be gone.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.resources import files
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import redis

from raystorm.data.batches import Indices
from raystorm.space.backend import FORMAT, Column, Lock, Query, Segment, Span, check_format
from raystorm.space.errors import QueryError, SpaceError
from raystorm.space.records import Change, Guard
from raystorm.space.redis import cells, locks, steps
from raystorm.space.redis.connection import Server
from raystorm.space.session_lock import SessionLock

_MAY_LOSE_WRITES, _IS_DURABLE = "durable=no", "durable=yes"
_DURABLE = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
_DURABLE_IN_WORDS = ", ".join(f"{name} {value}" for name, value in _DURABLE.items())
_SCRIPT = (files(__package__) / "space.lua").read_text()


class RedisBackend:
    def __init__(self, location: str) -> None:
        address, _, query = location.rpartition("?")
        options = query.split("&")
        self._may_lose_writes = _MAY_LOSE_WRITES in options
        self._is_declared_durable = _IS_DURABLE in options
        if self._may_lose_writes or self._is_declared_durable:
            options = [each for each in options if each not in (_MAY_LOSE_WRITES, _IS_DURABLE)]
            location = f"{address}?{'&'.join(options)}".removesuffix("?")
        self._server = Server(location)
        self._script = self._server.client.register_script(_SCRIPT)
        self._has_greeted = False
        self._receipt: tuple[bytes, int] = (b"", 0)

    def exists(self) -> bool:
        with self._server.explaining() as client:
            self._refuse_cluster()
            return bool(client.exists("raystorm:format"))

    def stored_format(self) -> int:
        with self._client() as client:
            return int(client.get("raystorm:format") or FORMAT)

    def get(self, bucket: str, keys: Sequence[str]) -> list[bytes | None]:
        with self._client() as client:
            return client.hmget(f"raystorm:records:{bucket}", keys) if keys else []

    def scan(
        self, bucket: str, start: str = "", stop: str | None = None
    ) -> list[tuple[str, bytes]]:
        found = self._run("scan", bucket, f"[{start}", "+" if stop is None else f"({stop}")
        return [(key.decode(), value) for key, value in found]

    def sizes(self, bucket: str) -> dict[str, int]:
        return {key.decode(): size for key, size in self._run("sizes", bucket)}

    def spans(self, log: str) -> dict[int, Span]:
        with self._client() as client:
            found = client.hgetall(f"raystorm:spans:{log}")
        return {int(partition): Span(*map(int, span.split())) for partition, span in found.items()}

    def segments(
        self, log: str, partition: int, offset: int, max_rows: int, max_bytes: int
    ) -> tuple[Span, int, list[Segment]]:
        span, found = self._run("segments", log, partition, offset, max_rows, max_bytes)
        first = found[0][0] - found[0][1] if found else offset
        return Span(*span), first, [Segment(*segment) for _, *segment in found]

    def lookup(
        self, table: str, keys: pa.RecordBatch, columns: pa.Schema
    ) -> tuple[npt.NDArray[np.bool_], list[Column]]:
        scores: list[float | None] = []
        found: list[list[bytes | None]] = [[] for _ in columns]
        if wanted := cells.encode_keys(keys.columns):
            with self._client() as client, client.pipeline() as together:
                together.zmscore(f"raystorm:rows:{table}", wanted)
                for name in columns.names:
                    together.hmget(f"raystorm:cells:{table}:{name}", wanted)
                scores, *found = together.execute()
        return np.array(scores, np.float64) == 0, list(map(cells.decode, found, columns.types))

    def table_rows(
        self, table: str, columns: pa.Schema, key: Sequence[str], limit: int | None
    ) -> list[list[Column]]:
        if limit == 0:
            return []
        chunks = self._run("rows", table, -1 if limit is None else limit - 1, *columns.names)
        return [list(map(cells.decode, chunk, columns.types)) for chunk in chunks]

    def table_count(self, table: str) -> int:
        with self._client() as client:
            return client.zcard(f"raystorm:rows:{table}")

    def query(self, query: Query) -> tuple[Indices, dict[str, Column]]:
        raise QueryError(
            "a space on Redis cannot run SQL. Look rows up by key, or use a space in a folder or "
            "on PostgreSQL"
        )

    def write(
        self, changes: Sequence[Change], *, guard: Guard | None = None, durable: bool = True
    ) -> None:
        checks = list(steps.checks(changes, guard))
        todo = chain((step for step, _ in checks), chain.from_iterable(map(steps.of, changes)))
        arguments = chain.from_iterable((name, len(rest), *rest) for name, *rest in todo)
        outcome, which, number = self._run("write", *self._receipt, *arguments)
        if outcome == b"lost":
            raise SpaceError(
                f"{self._server.location} was restarted or emptied, and may have lost writes. "
                "Start again, to go on from what it kept. For it to keep every write, set "
                f"{_DURABLE_IN_WORDS}"
            )
        if outcome == b"refused":
            checks[which][1](number)
        self._receipt = which, number

    def lock(self, name: str) -> Lock:
        return SessionLock(name, self._server.location, partial(locks.take, self._server, name))

    def close(self) -> None:
        self._server.close()

    def _run(self, *arguments: Any) -> Any:
        with self._client():
            return self._script(args=arguments)

    @contextmanager
    def _client(self) -> Iterator[Any]:
        with self._server.explaining() as client:
            if not self._has_greeted:
                self._greet()
            yield client

    def _greet(self) -> None:
        self._refuse_cluster()
        stored, max_memory, policy, has_log = self._script(args=["greet", FORMAT])
        where = self._server.location
        check_format(int(stored), where)
        if int(max_memory) and policy.startswith(b"allkeys"):
            raise SpaceError(
                f"{where} deletes keys when it is full, which would damage a space; set "
                "maxmemory-policy noeviction"
            )
        if not (self._may_lose_writes or (int(has_log) and self._syncs_each_write())):
            raise SpaceError(
                f"{where} can lose writes that it has confirmed; set {_DURABLE_IN_WORDS} or, to "
                f"accept that, add ?{_MAY_LOSE_WRITES} to the URL"
            )
        self._has_greeted = True

    def _refuse_cluster(self) -> None:
        if self._server.client.info("cluster").get("cluster_enabled"):
            raise SpaceError(
                f"{self._server.location} is a node of a Redis Cluster, which cannot change keys "
                "of several slots in one write; use a Redis with cluster-enabled no"
            )

    def _syncs_each_write(self) -> bool:
        try:
            return self._server.client.config_get(*_DURABLE) == _DURABLE
        except redis.ResponseError:
            # Hosted servers often forbid the question.
            if self._is_declared_durable:
                return True
            raise SpaceError(
                f"{self._server.location} forbids CONFIG GET, so it is unknown whether it can lose "
                f"writes. If it has {_DURABLE_IN_WORDS}, add ?{_IS_DURABLE} to the URL. To accept "
                f"losses, add ?{_MAY_LOSE_WRITES}"
            ) from None
