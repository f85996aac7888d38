"""The dict that a `StatefulBolt` has as its `state`."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, MutableMapping
from functools import partial
from typing import Any

from raystorm.data.keys import hash_keys, key_groups, owned_groups
from raystorm.engine.host import NEVER
from raystorm.engine.operator import TaskContext
from raystorm.engine.user_code.failures import BrokenTaskError
from raystorm.engine.user_code.retry import retry
from raystorm.errors import EmitError, RaystormError
from raystorm.space.bolt_state import BoltRecords, with_one_nan
from raystorm.space.records import Change, GuardError
from raystorm.topology.checks import state_key

# Changes that no ack is waiting for, such as a tick's, are saved within this time.
_UNSAVED_S = 1.0
_ABSENT = object()


class SavedState(MutableMapping[Any, Any]):
    """A value may be changed in place, so a key that was only read is saved too."""

    def __init__(self, task: TaskContext) -> None:
        self._task, context = task, task.context
        self._key = state_key(task.graph.inputs_of(context.component).values())
        self._owned = owned_groups(context.task_index, context.task_count)
        place = context.space.records, task.graph.stored_positions.owner, context.component
        self._records = BoltRecords(*place, self._owned, is_listed=task.graph.resumes)
        described = "no key" if self._key is None else f"a key of {len(self._key.names)} field(s)"
        self._saved = retry(
            task,
            "restoring its state",
            partial(self._records.take_over, described, context.space.location),
        )
        self._values = {key: value for part in self._saved.values() for key, value in part.items()}
        self._groups = {key: group for group, part in self._saved.items() for key in part}
        self._touched: set[Hashable] = set()
        self._due = NEVER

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
        touched, self._touched, self._due = self._touched, set(), NEVER
        self._place([key for key in touched if key not in self._groups and key in self._values])
        by_group = defaultdict(list)
        for key in touched & self._groups.keys():
            by_group[group := self._groups[key]].append(key)
            if (value := self._values.get(key, _ABSENT)) is _ABSENT:
                del self._saved[group][key], self._groups[key]
            else:
                self._saved[group][key] = value
        changes = [
            change
            for group, keys in by_group.items()
            for change in self._records.changes(group, self._saved[group], keys)
        ]
        if changes:
            retry(self._task, "saving its state", partial(self._write, changes))

    def _write(self, changes: list[Change]) -> None:
        try:
            self._records.write(changes)
        except GuardError:
            # A task that this one replaced may have been slow to start.
            raise BrokenTaskError("another task has taken over its state") from None

    def _place(self, keys: list[Hashable]) -> None:
        groups = [0] * len(keys)
        rule = "a key of `state` is the value of the field that the bolt is grouped by, or a tuple"
        if self._key is not None and keys:
            try:
                groups = key_groups(hash_keys(self._key.rows_to_batch(keys).columns)).tolist()
            except EmitError as error:
                raise RaystormError(f"{rule} of several, but {error}") from None
        for key, group in zip(keys, groups, strict=True):
            if group not in self._owned:
                raise RaystormError(f"{rule} of several, but {key!r:.200} goes to another task")
            self._groups[key] = group
