"""A bolt that is a child process.

Rows go to the child in *rounds*, each ended by a heartbeat, whose sync shows that the child has
been through them. One round stays under way while the next is gathered, and rounds are sized to
take a twentieth of a second, so a row is never held for long behind others. What the child says
between rounds is picked up on a quick tick.

When a child is lost, one row is blamed and failed, and the others that it held go to its successor.
If that row comes again it is sent alone, so that no other is blamed for it twice. Each failure
carries the child's error, because a sync is no proof of life: pystorm sends one as it dies.
"""

import itertools
import math
import reprlib
import time
from collections.abc import Iterable
from typing import Any, Unpack

from raystorm.connectors.multilang.child import END, ChildError, framed, log
from raystorm.connectors.multilang.shell import MAX_DEATHS, Command, Message, Shell, ShellKeywords
from raystorm.data.json_text import dumps
from raystorm.data.rows import Origin, Row, origin
from raystorm.topology.builder import Stream
from raystorm.topology.components import Bolt
from raystorm.topology.context import Context
from raystorm.topology.settings import require_positive

_ROUND_S = 0.05
_MAX_ROUND_ROWS = 2048
_HEARTBEAT_S = 1.0
_MAX_SUSPECTS = 10_000
_HEARTBEAT = framed({"id": "0", "comp": None, "stream": "__heartbeat", "task": -1, "tuple": []})


class ShellBolt(Shell, Bolt):
    """Runs `command`, a Storm multilang bolt, in each task.

    With `tick_tuple_s` it is sent tick tuples. `inputs` are the streams that it reads, for a child
    that wants the names of their fields.
    """

    auto_ack = False
    tick_s = 0.01

    def __init__(
        self,
        command: Command,
        *,
        tick_tuple_s: float | None = None,
        inputs: Iterable[Stream] = (),
        **settings: Unpack[ShellKeywords],
    ) -> None:
        super().__init__(command, **settings)
        self.tick_tuple_s = tick_tuple_s
        require_positive(self, whole=(), real=("tick_tuple_s",))
        self._inputs: dict[str, dict[str, tuple[str, ...]]] = {}
        for stream in inputs:
            self._inputs.setdefault(stream.component, {})[stream.name] = stream.schema.names

    def prepare(self, context: Context) -> None:
        self._ids = map(str, itertools.count(1))
        #: By id, oldest first: what the child has not yet acked or failed.
        self._held: dict[str, Row] = {}
        self._round: list[bytes] = []
        self._round_rows = 1
        self._headers: dict[Origin, str] = {}
        #: Rows that were blamed for a loss, as JSON.
        self._suspects: dict[str, None] = {}
        #: The row that the child failed, unless it has got past that since.
        self._last_failed: Row | None = None
        #: The id of a suspect that was sent alone.
        self._on_trial: str | None = None
        self._next_heartbeat = context.now() + _HEARTBEAT_S
        self._next_tick_tuple = context.now() + (self.tick_tuple_s or math.inf)
        self._fatal: ChildError | None = None
        self._spawn()

    def execute(self, row: Row, /) -> None:
        if self._fatal:
            return
        if self._suspects and dumps(row) in self._suspects:
            self._try_alone(row)
            return
        self._add(row)
        if len(self._round) >= self._round_rows:
            started = time.monotonic()
            self._exchange(owing=1)
            is_quick = time.monotonic() - started < _ROUND_S
            rows = self._round_rows * 2 if is_quick else self._round_rows // 2
            self._round_rows = min(max(rows, 1), _MAX_ROUND_ROWS)

    def tick(self) -> None:
        now = self.context.now()
        if self.tick_tuple_s and now >= self._next_tick_tuple:
            self._next_tick_tuple = now + self.tick_tuple_s
            tick = {"comp": "__system", "stream": "__tick", "task": -1}
            self._round.append(
                framed({"id": f"-{next(self._ids)}", **tick, "tuple": [self.tick_tuple_s]})
            )
        if now >= self._next_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_S
            self._round = self._round or [b""]
        self.flush()

    def flush(self) -> None:
        self._exchange(owing=0)
        # Raised from here, since an error in `execute` would only fail a row.
        if self._fatal:
            raise self._fatal

    def close(self) -> None:
        self._child.close()

    def _spawn(self) -> None:
        #: The last error that the child reported, unless it has acked a row since.
        self._reported: ChildProcessError | None = None
        self._start({"topology.tick.tuple.freq.secs": self.tick_tuple_s}, self._inputs)

    def _add(self, row: Row) -> str:
        source = origin(row)
        if source not in self._headers:
            task = self._task_ids.get((source.component, source.task), -1)
            header = {"comp": source.component, "stream": source.stream, "task": task}
            self._headers[source] = dumps(header)[:-1]
        id = next(self._ids)
        text = f'{self._headers[source]},"id":"{id}","tuple":{dumps(row)}}}'
        self._round.append(text.encode() + END)
        self._held[id] = row
        return id

    def _exchange(self, *, owing: int) -> None:
        while not self._fatal:
            try:
                self._send_round()
                self._listen(owing=owing)
                return
            except ChildError as error:
                if error is self._fatal:
                    return
                self._deaths += 1
                self._blame(error)
                self._replace(error)

    def _send_round(self) -> None:
        if self._round:
            self._owed_syncs += 1
            self._child.send(b"".join([*self._round, _HEARTBEAT]))
            self._round.clear()

    def _try_alone(self, row: Row) -> None:
        self._exchange(owing=0)
        self._suspects.pop(dumps(row), None)
        self._on_trial, self._last_failed = self._add(row), None
        self._exchange(owing=0)
        self._on_trial = None

    def _blame(self, error: ChildError) -> None:
        row, self._last_failed = self._last_failed, None
        if row is None and self._held:
            id = self._on_trial if self._on_trial in self._held else next(iter(self._held))
            self.fail(row := self._held.pop(id), error=ChildProcessError(str(error)))
        if row is not None:
            self._suspects[dumps(row)] = None
        if len(self._suspects) > _MAX_SUSPECTS:
            del self._suspects[next(iter(self._suspects))]

    def _replace(self, error: ChildError) -> None:
        if self._deaths >= MAX_DEATHS:
            self._fatal = ChildError(f"{MAX_DEATHS} times in a row, {error}")
            return
        log.warning("%s\nStarting it again.", error)
        self.context.count("child_restarts")
        try:
            self._spawn()
        except ChildError as fatal:
            self._fatal = fatal
        rows, self._held, self._round = self._held.values(), {}, []
        for row in rows:
            self.reset_timeout(row)
            self._add(row)

    def _anchors(self, message: Message) -> list[Row]:
        given: Any = message.get("anchors") or ()
        ids = map(str, [given] if isinstance(given, str | int) else given)
        anchors = []
        for id in ids:
            if id in self._held:
                anchors.append(self._held[id])
            elif not id.startswith("-"):  # a tick's id is negative
                # No new child can mend this: the row is settled, so nothing would replay the emit.
                self._fatal = self._child.fault(
                    f"anchored a tuple to {reprlib.repr(id)}, which it had acked or failed, or "
                    "was never sent. The tuple could be lost, so emit before the ack"
                )
                raise self._fatal
        return anchors

    def _obey(self, message: Message) -> None:
        # An ack or a fail of an id that is not held is a tick's, or a repeat.
        match message["command"]:
            case "emit":
                row, stream, task = self._emitted(message)
                self.emit(*row, stream=stream, anchors=self._anchors(message), task=task)
            case "ack" if (acked := self._held.pop(str(message["id"]), None)) is not None:
                self._deaths, self._last_failed, self._reported = 0, None, None
                self.ack(acked)
            case "fail" if (failed := self._held.pop(str(message["id"]), None)) is not None:
                self._last_failed = failed
                self.fail(failed, error=self._reported)
            case "error":
                self._reported = ChildProcessError(self._child.report(str(message["msg"])))
            case _:
                super()._obey(message)
