"""Calls a bolt's code on an input: the one adapter between Arrow batches and row code."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from types import GeneratorType
from typing import Any

from raystorm.data.rows import Row
from raystorm.engine.host import NEVER
from raystorm.engine.operator import Input
from raystorm.engine.user_code.collector import (
    MAX_BUFFERED_ROWS,
    NO_PARENT,
    WHOLE_INPUT,
    Collector,
    Emission,
)
from raystorm.engine.user_code.crashes import Tracer
from raystorm.engine.user_code.runner import Runner
from raystorm.engine.user_code.watchdog import Watched
from raystorm.errors import EmitError, Fail
from raystorm.topology.components import DEFAULT_STREAM, BatchBolt, Bolt, Emit

_ROWS_BETWEEN_CLOCK_CHECKS = 64
_MIN_STRIDE_ROWS = 1024

_RowLoop = Callable[[Iterable[tuple[int, Row]]], None]


class Invoker:
    def __init__(
        self, runner: Runner, code: Bolt, out: Collector, send: Callable[[Input, Emission], None]
    ) -> None:
        self.runner = runner
        self.code = code
        self.out = out
        self._send = send
        self.takes_batches = isinstance(code, BatchBolt)
        #: The row or batch that the user's code has been given, and the input that it is part of.
        self.current: Any = None
        self.given: Input | None = None
        #: Sees each row or batch, with its row index or `WHOLE_INPUT`, before the user does.
        self.before_call: Callable[[Any, int], None] | None = None
        #: How many rows to convert to Python at a time. Those that a deadline cuts off are wasted.
        self._stride = NEVER
        code._collector = out

    def run(self, given: Input, deadline: float = NEVER) -> int:
        """Process rows from the start of the input, and say how many. Never fewer than one."""
        try:
            if not self.takes_batches:
                return self._run_stride(given, deadline)
            size = self.runner.options.batch_rows
            part = given.take(slice(size)) if size else given
            # A bolt that holds its input holds it as one batch.
            tracer = self.runner.tracer_for(part) if self.code.auto_ack else None
            for piece in tracer.pieces() if tracer else [part]:
                self._run_batch(piece)
            return len(part)
        finally:
            self.current = self.given = None
            self.out.parent = NO_PARENT

    def collect(self, result: Any, out: Collector) -> None:
        """Add what a call returned or yields."""
        if result is None and not out.outlets.one_for_one:
            out.add_returned_none()
        for item in out.outlets.items_of(result):
            out.add(item, is_batch=self.takes_batches)

    def deliver(self, given: Input) -> None:
        try:
            emissions = self.out.drain()
        except EmitError:
            errors = self.out.remove_bad_rows()
            emissions = self.out.drain()
            for index, error in errors.items():
                self.runner.attempts(tries=1).delay_after(error)
                self.out.parent = index
                self.runner.settle(given.row(index), error)
        for emission in emissions:
            self._send(given, emission)

    def tries(self, given: Input, *, searching: bool) -> int:
        """In the search for a bad row, only single rows are tried again."""
        return 1 if searching and len(given) > 1 else self.runner.policy.tries(given)

    def can_search(self, given: Input, error: Exception) -> bool:
        """Whether the bad row of a batch can be found by calling on its halves."""
        return len(given) > 1 and self.code.stateless and not isinstance(error, Fail)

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
        now, buffered, total = self.runner.task.host.now, self.out.default.rows, len(given)
        watched, tracer = Watched(given.row, lambda: self.out.parent), self.runner.tracer_for(given)
        call_rows = self._call_rows if tracer is None else partial(self._trace_rows, tracer)
        done, chunk = 0, 1
        while not done or (done < total and now() < deadline and len(buffered) < MAX_BUFFERED_ROWS):
            self.out.parent, self.current = done, None
            if (error := self.runner.attempt(watched, call_rows, islice(rows, chunk))) is not None:
                self._recover_row(watched, call_rows, error)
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
                if outlets.none_is_row:
                    out.add_returned_none()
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

    def _trace_rows(self, tracer: Tracer, rows: Iterable[tuple[int, Row]]) -> None:
        for index, row in rows:
            self.out.parent, self.current = index, row
            tracer.call(tracer.note(index), partial(self._call_rows, [(index, row)]))

    @staticmethod
    def _announced(
        rows: Iterator[tuple[int, Row]], announce: Callable[[Any, int], None]
    ) -> Iterator[tuple[int, Row]]:
        for index, row in rows:
            announce(row, index)
            yield index, row

    def _recover_row(self, watched: Watched, call_rows: _RowLoop, error: Exception) -> None:
        index, row = self.out.parent, self.current
        if row is None or self.given is None:
            raise error
        failed, again = self.given.row(index), partial(call_rows, [(index, row)])
        last = self._retry(error, watched, again, self.tries(failed, searching=False))
        if last is not None:
            self.runner.settle(failed, last)

    def _run_batch(self, given: Input, *, searching: bool = False) -> None:
        argument = self.argument(given)
        self.given, self.out.parent, self.out.input_rows = given, WHOLE_INPUT, len(given)
        if self.before_call:
            self.before_call(argument, WHOLE_INPUT)

        def call() -> None:
            self.current = argument
            self.collect(self.code.execute(argument), self.out)

        tracer, watched = self.runner.tracer_for(given), Watched(given)
        attempt = call if tracer is None else lambda: tracer.call(tracer.note(), call)
        if (error := self.runner.attempt(watched, attempt)) is not None:
            error = self._retry(error, watched, attempt, self.tries(given, searching=searching))
        self.current = None
        self.deliver(given)
        if error is None:
            return
        if not self.can_search(given, error):
            self.runner.settle(given, error)
        elif not self.runner.policy.hand_back(given, error):
            for half in given.halves():
                self._run_batch(half, searching=True)

    def _retry(
        self, error: Exception, watched: Watched, call: Callable[[], None], tries: int
    ) -> Exception | None:
        """Call again for as long as the rule allows. Gives the last error, or None on success."""

        def again() -> Exception | None:
            if (error := self.runner.attempt(watched, call)) is not None:
                self.out.discard_current()
            return error

        self.out.discard_current()
        return self.runner.attempts(tries).repeat(error, again)
