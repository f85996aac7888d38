"""Typed settings, grouped by what they belong to. An unknown key is an error."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, TypeVar

from raystorm.errors import DefinitionError, unknown_name

OnError = Literal["stop", "dead_letter"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Settings of a whole topology."""

    #: Track each row to the end and replay what fails. Off, a failure loses rows.
    acking: bool = True
    #: Most tracked rows that a spout task may have in flight. Bytes are limited regardless.
    max_pending: int | None = None
    #: Longest that a bolt may hold a row, or spend in one call. Time in queues does not count.
    timeout_s: float = 30.0
    #: How often a row is tried before it stops the topology or becomes a dead letter.
    max_tries: int = 5
    #: The user's own values, which every task finds at `context.config`.
    config: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_positive(self, whole=("max_pending", "max_tries"), real=("timeout_s",))


@dataclass(frozen=True, kw_only=True)
class Options:
    """Settings of one component."""

    #: The number of tasks.
    parallelism: int = 1
    #: What becomes of a row on which the code keeps raising.
    on_error: OnError = "stop"
    #: Exceptions that mean an outage. Such a call is tried again for as long as it takes.
    transient: tuple[type[BaseException], ...] = ()
    #: Seconds between calls of a bolt's `tick`.
    tick_s: float | None = None
    #: Overrides the topology's `timeout_s` for this bolt.
    timeout_s: float | None = None
    #: Overrides the topology's `max_pending` for this spout.
    max_pending: int | None = None
    #: Most rows in one batch that a source reads or that batch code is given.
    batch_rows: int | None = None
    #: Batch code is not called until it has this many rows, or the first has waited `batch_wait_s`.
    min_batch_rows: int | None = None
    batch_wait_s: float = 0.1
    #: Most calls of async code in flight, per task.
    max_in_flight: int = 64
    #: Whether async code's output keeps the order of its input. By default only in Trident.
    keep_order: bool | None = None
    #: Most calls of async code started per second, over all of the component's tasks.
    rate_per_s: float | None = None
    #: What Ray reserves for each task. By default nothing, so a topology fits on any machine.
    num_cpus: float | None = None
    num_gpus: float | None = None
    custom_resources: Mapping[str, float] = field(default_factory=dict)
    #: Keep the tasks on the node that started the topology, such as to read its files.
    on_driver_node: bool = False

    def __post_init__(self) -> None:
        require_positive(
            self,
            whole=("parallelism", "max_pending", "batch_rows", "min_batch_rows", "max_in_flight"),
            real=("tick_s", "timeout_s", "batch_wait_s", "rate_per_s", "num_cpus", "num_gpus"),
        )
        self._check_resources()
        if (self.min_batch_rows or 0) > (self.batch_rows or math.inf):
            raise DefinitionError("min_batch_rows is more than batch_rows, which is the most")
        if self.batch_wait_s is None or self.batch_wait_s == math.inf:
            raise DefinitionError("batch_wait_s is a number of seconds; rows cannot wait for ever")
        if self.on_error not in ("stop", "dead_letter"):
            raise DefinitionError(f"on_error is 'stop' or 'dead_letter', not {self.on_error!r}")
        if not isinstance(self.transient, tuple):
            object.__setattr__(self, "transient", (self.transient,))
        if not all(isinstance(k, type) and issubclass(k, BaseException) for k in self.transient):
            raise DefinitionError(f"transient is a tuple of exception types, not {self.transient}")

    @property
    def demand(self) -> dict[str, float]:
        """Everything that one task reserves, by Ray's names."""
        asked = {"CPU": self.num_cpus, "GPU": self.num_gpus, **self.custom_resources}
        return {name: amount for name, amount in asked.items() if amount}

    def _check_resources(self) -> None:
        custom = self.custom_resources
        if not isinstance(custom, Mapping) or not all(
            isinstance(name, str) and isinstance(amount, int | float) and amount > 0
            for name, amount in custom.items()
        ):
            raise DefinitionError(f"custom_resources maps names to amounts, unlike {custom!r}")
        if custom.keys() & {"CPU", "GPU", "memory", "object_store_memory"}:
            raise DefinitionError("custom_resources has none of Ray's own; use num_cpus, num_gpus")
        for name, amount in self.demand.items():
            if not 0.0001 <= amount < math.inf or (amount > 1 and amount % 1):
                raise DefinitionError(
                    f"Ray reserves a whole number of {name}, or from 0.0001 to 1, not {amount}"
                )


class OptionKeywords(TypedDict, total=False):
    """`Options`, as keyword arguments."""

    parallelism: int
    on_error: OnError
    transient: tuple[type[BaseException], ...]
    tick_s: float | None
    timeout_s: float | None
    max_pending: int | None
    batch_rows: int | None
    min_batch_rows: int | None
    batch_wait_s: float
    max_in_flight: int
    keep_order: bool | None
    rate_per_s: float | None
    num_cpus: float | None
    num_gpus: float | None
    custom_resources: Mapping[str, float]
    on_driver_node: bool


class SettingKeywords(TypedDict, total=False):
    """`Settings`, as keyword arguments."""

    acking: bool
    max_pending: int | None
    timeout_s: float
    max_tries: int
    config: Mapping[str, Any]


_Group = TypeVar("_Group", Settings, Options)


def from_keywords(group: type[_Group], keywords: Mapping[str, Any]) -> _Group:
    known = [member.name for member in dataclasses.fields(group)]
    for name in keywords:
        if name not in known:
            raise DefinitionError(f"no setting {name!r}; there are: {unknown_name(name, known)}")
    return group(**keywords)


def require_positive(owner: object, whole: tuple[str, ...], real: tuple[str, ...] = ()) -> None:
    for name in whole + real:
        value = getattr(owner, name)
        kinds = (int,) if name in whole else (int, float)
        if value is not None and not (isinstance(value, kinds) and value > 0):
            noun = "a whole number" if name in whole else "a number"
            raise DefinitionError(f"{name} must be {noun} above zero, not {value!r}")
