"""The rule for calling user code again after it raises."""

from collections.abc import Callable
from typing import TypeVar

from raystorm.engine.operator import TaskContext
from raystorm.engine.user_code.failures import BrokenTaskError, back_off_s, fatal_error, summary
from raystorm.errors import Fail, InputError, TopologyError, TransientError
from raystorm.topology.settings import Options

Result = TypeVar("Result")


class Attempts:
    """Counts the failures of one call. An outage is waited out; anything else gets `tries`."""

    def __init__(self, task: TaskContext, options: Options, tries: int) -> None:
        self._task = task
        self._options = options
        self._tries = tries
        self._errors = 0
        self._outages = 0

    def delay_after(self, error: Exception) -> float | None:
        """Seconds to wait before the next attempt, or None if there should be none."""
        task = self._task
        if isinstance(error, (TransientError, *self._options.transient)):
            self._outages += 1
            task.counts["outages"] += 1
            task.notify(f"{summary(error)}; trying again until it works")
            return back_off_s(self._outages)
        if isinstance(error, Fail | InputError | TopologyError):
            return None
        self._errors += 1
        task.counts["errors"] += 1
        is_expected = self._options.on_error == "dead_letter"
        task.host.saw_error(error, is_expected=is_expected)
        if is_expected:
            # Bad rows are expected here, and a pause for each would stall the good ones.
            return 0.0 if self._errors < self._tries else None
        return back_off_s(self._errors) if self._errors < self._tries else None


def retry(
    task: TaskContext,
    what: str,
    call: Callable[[], Result],
    *,
    tries: int = 1,
    options: Options | None = None,
) -> Result:
    """Make a call that no row can be blamed for. If it keeps raising, the topology stops."""
    attempts = None
    while True:
        try:
            return call()
        except BrokenTaskError:
            raise
        except Exception as error:
            attempts = attempts or Attempts(task, options or task.component.options, tries)
            delay = attempts.delay_after(error)
            if delay is None:
                name = task.task_id.component
                raise fatal_error(f"{name!r} failed in {what}:", name, error) from error
        task.host.pause(delay)
