"""Serves spaces that are folders from the node that has them to the tasks on other nodes."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError

from raystorm.cluster.placement import on_node, this_node
from raystorm.engine.host import Handle
from raystorm.errors import RaystormError
from raystorm.migration.upgrade import migrating
from raystorm.space import space
from raystorm.space.backend import Backend, Lock
from raystorm.space.errors import SpaceUnavailableError
from raystorm.space.sqlite.backend import SqliteBackend

# Writes that arrive together share one commit, and a long query should hold up nobody.
_CONCURRENT_CALLS = 32


class SpaceServer:
    def __init__(self) -> None:
        self._backend = cache(lambda folder: migrating(SqliteBackend(folder)))
        self._locks: list[Lock] = []

    def call(self, folder: str, request: bytes) -> bytes:
        method, arguments, keywords = pickle.loads(request)
        try:
            outcome = getattr(self._backend(folder), method)(*arguments, **keywords)
        except RaystormError as error:
            outcome = error
        if isinstance(outcome, Lock):
            self._locks.append(outcome)
            outcome = None
        return pickle.dumps(outcome, protocol=5)

    def release_locks(self) -> None:
        for lock in self._locks:
            lock.release()


_SERVER = ray.remote(num_cpus=0, enable_task_events=False)(SpaceServer)


def start_server() -> Handle:
    """On this node, for as long as this process lives."""
    return _SERVER.options(
        **on_node(this_node()), max_restarts=-1, max_concurrency=_CONCURRENT_CALLS
    ).remote()


def forward_folders(home: str, find_server: Callable[[], Handle]) -> None:
    """From now on, this process opens every folder space through a server on node `home`."""
    server = cache(find_server)
    space.open_folders_with(lambda folder: cast("Backend", _Forwarded(folder, home, server)))


class _Forwarded:
    def __init__(self, folder: str, home: str, server: Callable[[], Handle]) -> None:
        self._folder, self._home, self._server = folder, home, server

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, self._server, method)

    def lock(self, name: str) -> Lock:
        # A server of its own, which Ray ends when this process dies.
        holder = _SERVER.options(**on_node(self._home)).remote()
        self._call(lambda: holder, "lock", name)
        return _HeldLock(holder)

    def close(self) -> None:
        pass

    def _call(self, server: Callable[[], Handle], method: str, /, *given: Any, **named: Any) -> Any:
        request = pickle.dumps((method, given, named), protocol=5)
        try:
            outcome = pickle.loads(ray.get(server().call.remote(self._folder, request)))
        except RayError as error:
            # Ray's kill for want of memory, or a lost reply, is no `RayActorError`.
            if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
                raise
            raise SpaceUnavailableError(f"the server of {self._folder} is out of reach") from None
        if isinstance(outcome, RaystormError):
            raise outcome
        return outcome


class _HeldLock(Lock):
    #: A lock that nobody refers to is still held.
    _held: dict[Lock, Handle] = {}

    def __init__(self, holder: Handle) -> None:
        self._held[self] = holder

    def release(self) -> None:
        if holder := self._held.pop(self, None):
            with suppress(RayError):  # the lock has died with its holder
                ray.get(holder.release_locks.remote())
