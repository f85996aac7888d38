"""Calls a bolt's code on an input: the one adapter between Arrow batches and row code."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import GeneratorType
from typing import Any, Protocol

from raystorm.data.rows import Row
from raystorm.engine.host import NEVER
from raystorm.engine.operator import Input, TaskContext
from raystorm.engine.user_code.collector import NO_PARENT, WHOLE_INPUT, Collector, Emission
from raystorm.engine.user_code.retry import Attempts
from raystorm.errors import EmitError, Fail
from raystorm.topology.components import DEFAULT_STREAM, BatchBolt, Bolt, Emit
from raystorm.topology.settings import Options

_ROWS_BETWEEN_CLOCK_CHECKS = 64
_MAX_BUFFERED_ROWS = 1 << 18
_MIN_STRIDE_ROWS = 1024


class ErrorPolicy(Protocol):
    """Where a call's output goes, and what happens to an input on which it raises."""

    def deliver(self, given: Input, emission: Emission) -> None: ...

    def tries(self, given: Input) -> int:
        """How many times to call the code here and now."""

    def hand_back(self, given: Input, error: Exception) -> bool:
        """Leave the failure to a replay, if one will come."""

    def give_up(self, given: Input, error: Exception) -> None:
        """These rows will never succeed. May raise, to stop the topology."""


class Invoker:
    def __init__(
        self,
        task: TaskContext,
        code: Bolt,
        options: Options,
        out: Collector,
        error_policy: ErrorPolicy,
    ) -> None:
        self.task = task
        self.code = code
        self.options = options
        self.out = out
        self.error_policy = error_policy
        self.takes_batches = isinstance(code, BatchBolt)
        #: The row or batch in the user's hands, and the input that it is part of.
        self.current: Any = None
        self.given: Input | None = None
        #: Sees each row or batch, with its row index or `WHOLE_INPUT`, before the user does.
        self.before_call: Callable[[Any, int], None] | None = None
        #: Counts second and later tries, each of which has its own timeout.
        self.retries = 0
        #: How many rows to convert to Python at a time. Those that a deadline cuts off are wasted.
        self._stride = NEVER
        code._collector = out

    def run(self, given: Input, deadline: float = NEVER) -> int:
        """Process rows from the start of the input, and say how many. Never fewer than one."""
        try:
            if not self.takes_batches:
                return self._run_stride(given, deadline)
            part = given.take(slice(self.options.batch_rows)) if self.options.batch_rows else given
            self._run_batch(part)
            return len(part)
        finally:
            self.current = self.given = None
            self.out.parent = NO_PARENT

    def collect(self, result: Any, out: Collector) -> None:
        """Add what a call returned or yields."""
        for item in out.outlets.items_of(result):
            out.add(item, is_batch=self.takes_batches)

    def deliver(self, given: Input) -> None:
        try:
            emissions = self.out.drain()
        except EmitError:
            errors = self.out.remove_bad_rows()
            emissions = self.out.drain()
            for index, error in errors.items():
                self.attempts(tries=1).delay_after(error)
                self.out.parent = index
                self.settle(given.row(index), error)
        for emission in emissions:
            self.error_policy.deliver(given, emission)

    def attempts(self, tries: int) -> Attempts:
        return Attempts(self.task, self.options, tries)

    def settle(self, given: Input, error: Exception) -> None:
        if not self.error_policy.hand_back(given, error):
            self.error_policy.give_up(given, error)

    def argument(self, given: Input) -> Any:
        """The batch as batch code gets it."""
        origin = given.origin
        return given.batch.replace_schema_metadata(origin.as_metadata()) if origin else given.batch

    def _run_stride(self, given: Input, deadline: float) -> int:
        part = given if len(given) <= self._stride else given.take(slice(int(self._stride)))
        done = self._run_rows(part, deadline)
        if done < len(part):
            self._stride = max(done, _MIN_STRIDE_ROWS)
        elif done == self._stride:
            self._stride += done // 4
        return done

    def _run_rows(self, given: Input, deadline: float) -> int:
        self.given = given
        rows: Iterator[tuple[int, Row]] = enumerate(given.schema.rows(given.batch, given.origin))
        if self.before_call:
            rows = self._announced(rows, self.before_call)
        now, buffered, total = self.task.host.now, self.out.default.rows, len(given)
        done, chunk = 0, 1
        while not done or (
            done < total and now() < deadline and len(buffered) < _MAX_BUFFERED_ROWS
        ):
            if (error := _error_of(self._call_rows, islice(rows, chunk))) is not None:
                self._recover_row(given, error)
            done = self.out.parent + 1
            chunk = min(2 * chunk, _ROWS_BETWEEN_CLOCK_CHECKS)
        self.current = None
        self.deliver(given)
        return done

    def _call_rows(self, rows: Iterable[tuple[int, Row]]) -> None:
        # The hottest loop in the engine, hence the local names.
        out, execute = self.out, self.code.execute
        outlets, spreads = out.outlets, not out.outlets.one_for_one
        packed_type, packers = outlets.packed_type, outlets.packers
        packed_types = {packed_type} if packed_type and spreads else set()
        add_row, add_parent = out.default.rows.append, out.default.parents.append
        for index, row in rows:
            out.parent = index
            self.current = row
            result = execute(row)
            kind = type(result)
            if kind is packed_type:
                add_row(result)
                add_parent(index)
                continue
            if result is None and spreads:
                continue
            if kind is list and packed_types and packed_types.issuperset(map(type, result)):
                out.default.rows += result
                out.default.parents += [index] * len(result)
                continue
            if kind is not GeneratorType:
                result = (result,) if kind in packers or kind is Emit else outlets.items_of(result)
            for item in result:
                if type(item) is packed_type:
                    add_row(item)
                elif pack := packers.get(type(item)):
                    try:
                        add_row(pack(item))
                    except EmitError as error:
                        raise outlets.blamed(DEFAULT_STREAM, error) from None
                elif type(item) is Emit:
                    out.add_row(item)
                    continue
                else:
                    out.add_row(Emit(item))
                    outlets.learn(item)
                    continue
                add_parent(index)

    @staticmethod
    def _announced(
        rows: Iterator[tuple[int, Row]], announce: Callable[[Any, int], None]
    ) -> Iterator[tuple[int, Row]]:
        for index, row in rows:
            announce(row, index)
            yield index, row

    def _recover_row(self, given: Input, error: Exception) -> None:
        index, row = self.out.parent, self.current
        if row is None:
            raise error
        failed = given.row(index)
        tries = self.error_policy.tries(failed)
        last = self._retry(error, lambda: self._call_rows([(index, row)]), tries)
        if last is not None:
            self.settle(failed, last)

    def _run_batch(self, given: Input, *, searching: bool = False) -> None:
        argument = self.argument(given)
        self.given, self.out.parent, self.out.input_rows = given, WHOLE_INPUT, len(given)
        if self.before_call:
            self.before_call(argument, WHOLE_INPUT)

        def call() -> None:
            self.current = argument
            self.collect(self.code.execute(argument), self.out)

        if (error := _error_of(call)) is not None:
            tries = 1 if searching and len(given) > 1 else self.error_policy.tries(given)
            error = self._retry(error, call, tries)
        self.current = None
        self.deliver(given)
        if error is None or self.error_policy.hand_back(given, error):
            return
        if len(given) == 1 or not self.code.stateless or isinstance(error, Fail):
            self.error_policy.give_up(given, error)
            return
        middle = len(given) // 2
        self._run_batch(given.take(slice(middle)), searching=True)
        self._run_batch(given.take(slice(middle, None)), searching=True)

    def _retry(self, error: Exception, call: Callable[[], None], tries: int) -> Exception | None:
        """Call again for as long as the rule allows. Gives the last error, or None on success."""
        attempts = self.attempts(tries)
        while True:
            self.current = None
            self.out.discard_current()
            delay = attempts.delay_after(error)
            if delay is None:
                return error
            self.task.host.pause(delay)
            self.retries += 1
            if (again := _error_of(call)) is None:
                return None
            error = again


def _error_of(call: Callable[..., None], *arguments: Any) -> Exception | None:
    """Retries happen outside this handler, or each traceback would carry the one before."""
    try:
        call(*arguments)
    except Exception as error:
        return error
    return None
