"""The dict that a `StatefulBolt` has as its `state`."""

import itertools
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from functools import partial
from typing import Any, TypeVar

from raystorm.data.keys import hash_keys, owned_hashes
from raystorm.engine.host import NEVER
from raystorm.engine.operator import TaskContext
from raystorm.engine.user_code.failures import BrokenTaskError
from raystorm.engine.user_code.retry import retry
from raystorm.errors import EmitError, RaystormError
from raystorm.migration import bolts as format_1
from raystorm.space.records import Change, GuardError
from raystorm.state.bolts import BoltStore, with_one_nan
from raystorm.topology.checks import state_key

# Changes that no ack is waiting for, such as a tick's, are saved within this time.
_UNSAVED_S = 1.0

Result = TypeVar("Result")


class SavedState(MutableMapping[Any, Any]):
    """A value may be changed in place, so a key that was only read is saved too."""

    def __init__(self, task: TaskContext) -> None:
        self._task, context = task, task.context
        self._key = state_key(task.graph.inputs_of(context.component).values())
        hashes = owned_hashes(context.task_index, context.task_count)
        records, bolt = context.space.records, context.component
        owner, resumes = task.graph.stored_positions.owner, task.graph.resumes
        self._store = store = BoltStore(records, owner, bolt, hashes, is_listed=resumes)
        described = "no key" if self._key is None else f"a key of {len(self._key.names)} field(s)"
        take_over = partial(store.take_over, described, context.space.location)
        saved = self._retry("restoring", take_over)
        self._values = {key: value for items in saved.values() for key, value in items}
        #: The saved keys by hash, and the hash of each. Keys that share one are saved together.
        self._keys = {hash_: [key for key, _ in items] for hash_, items in saved.items()}
        self._hashes = {key: hash_ for hash_, keys in self._keys.items() for key in keys}
        # With no grouping to say what a key is, any number can stand for its hash.
        self._serials = itertools.count(max(saved, default=0) + 1)
        self._touched: set[Hashable] = set()
        self._due = NEVER
        old = partial(format_1.read, records, store.bucket, bolt, hashes)
        values, deletions = self._retry("restoring", old)
        self.update(values)
        self._save(deletions)

    def __getitem__(self, key: Any) -> Any:
        value = self._values[key := with_one_nan(key)]
        self._touched.add(key)
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        self._values[key := with_one_nan(key)] = value
        self._touched.add(key)

    def __delitem__(self, key: Any) -> None:
        del self._values[key := with_one_nan(key)]
        self._touched.add(key)

    def __contains__(self, key: Any) -> bool:
        return with_one_nan(key) in self._values

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def poll(self) -> float:
        now = self._task.host.now()
        if now >= self._due:
            self.save()
        elif self._touched:
            self._due = min(self._due, now + _UNSAVED_S)
        return self._due

    def save(self) -> None:
        """In one durable write. No ack may leave the task before it."""
        self._save(())

    def _save(self, also: Sequence[Change]) -> None:
        touched, self._touched, self._due = self._touched, set(), NEVER
        values, keys, hashes = self._values, self._keys, self._hashes
        replaced = len(changed := {hashes[key] for key in touched if key in hashes})
        new = [key for key in touched if key not in hashes and key in values]
        for key, hash_ in zip(new, self._hashes_of(new), strict=True):
            hashes[key] = hash_
            keys.setdefault(hash_, []).append(key)
            changed.add(hash_)
        for key in [key for key in touched if key in hashes and key not in values]:
            keys[hash_ := hashes.pop(key)].remove(key)
            if not keys[hash_]:
                del keys[hash_]
        if changed or also:
            items = {h: [(key, values[key]) for key in keys.get(h, ())] for h in changed}
            self._store.stage(items, replaced, also)
            self._retry("saving", self._store.write)

    def _retry(self, doing: str, call: Callable[[], Result]) -> Result:
        def attempt() -> Result:
            try:
                return call()
            except GuardError:
                # A task that this one replaced may have been slow to start.
                raise BrokenTaskError("another task has taken over its state") from None

        return retry(self._task, f"{doing} its state", attempt)

    def _hashes_of(self, keys: list[Hashable]) -> list[int]:
        rule = "a key of `state` is the value of the field that the bolt is grouped by, or a tuple"
        if self._key is None or not keys:
            hashes = [next(self._serials) for _ in keys]
        else:
            try:
                hashes = hash_keys(self._key.rows_to_batch(keys).columns).tolist()
            except EmitError as error:
                raise RaystormError(f"{rule} of several, but {error}") from None
        low, high = self._store.hashes
        for key, hash_ in zip(keys, hashes, strict=True):
            if not low <= hash_ <= high:
                raise RaystormError(f"{rule} of several, but {key!r:.200} goes to another task")
        return hashes
