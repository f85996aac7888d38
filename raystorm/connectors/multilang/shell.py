"""What shell spouts and bolts share: the handshake, and the commands that both may be sent."""

import json
import logging
import os
import reprlib
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from raystorm.connectors.multilang.child import Child, Launch, framed, log, printable
from raystorm.data.conversion import read_column
from raystorm.data.schema import Schema, SchemaLike
from raystorm.errors import DefinitionError, EmitError, unknown_name
from raystorm.topology.components import DEFAULT_STREAM, Emitter
from raystorm.topology.settings import require_positive

Command = str | Sequence[str | os.PathLike[str]]
Message = dict[str, Any]

#: A child that dies this often in a row, with no work done, stops the topology.
MAX_DEATHS = 10
_LEVELS = {0: logging.DEBUG, 1: logging.DEBUG, 3: logging.WARNING, 4: logging.ERROR}
# A row's tasks are chosen later, for its whole batch.
_NO_TASK_IDS = framed([])


class ShellKeywords(TypedDict, total=False):
    emits: SchemaLike
    streams: Mapping[str, SchemaLike]
    cwd: str | os.PathLike[str]
    env: Mapping[str, str]
    hang_s: float
    max_message_bytes: int


class Shell(Emitter):
    _child: Child

    def __init__(
        self,
        command: Command,
        *,
        emits: SchemaLike = None,
        streams: Mapping[str, SchemaLike] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        hang_s: float = 30.0,
        max_message_bytes: int = 16 << 20,
    ) -> None:
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
        if not words:
            raise DefinitionError("the command is empty")
        folder = None if cwd is None else os.path.abspath(cwd)
        self._launch = Launch(words, folder, dict(env or {}), hang_s, max_message_bytes)
        require_positive(self._launch, whole=("max_message_bytes",), real=("hang_s",))
        self.emits, self.streams = emits, dict(streams or {})
        declared = {DEFAULT_STREAM: emits, **self.streams}
        self._schemas = {name: Schema.of(f) for name, f in declared.items() if f is not None}
        #: Heartbeats and commands that the child has yet to answer with `sync`.
        self._owed_syncs = 0
        self._deaths = 0
        self._early: list[Message] = []

    def _start(self, conf: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        context = self.context
        tasks = [(name, i) for name, n in sorted(context.task_counts.items()) for i in range(n)]
        #: Storm numbers all of a topology's tasks from 1.
        self._task_ids = {task: number for number, task in enumerate(tasks, 1)}
        self._task_indices = {number: index for (_, index), number in self._task_ids.items()}
        self._quick_tests = {name: schema.quick_test() for name, schema in self._schemas.items()}
        self._child, self._owed_syncs = Child(self._launch), 0
        handshake = {
            "conf": {"topology.name": context.topology, **conf, **_jsonable(context.config)},
            "pidDir": self._child.pid_folder.name,
            "context": {
                "taskid": self._task_ids[context.component, context.task_index],
                "componentid": context.component,
                "task->component": {number: name for (name, _), number in self._task_ids.items()},
                "streams": list(self._schemas),
                "stream->outputfields": {name: s.names for name, s in self._schemas.items()},
                "stream->target->grouping": {},
                "source->stream->grouping": {},
                "source->stream->fields": inputs,
            },
        }
        self._child.send(framed(handshake))
        answer, *self._early = self._child.receive(wait=True)
        if "pid" not in answer:
            raise self._child.fault(f"answered the handshake with {reprlib.repr(answer)}")

    def _listen(self, *, owing: int) -> None:
        """Act on what the child says, until it owes no more than so many syncs."""
        while True:
            waits = self._owed_syncs > owing
            messages, self._early = self._early or self._child.receive(wait=waits), []
            for message in messages:
                try:
                    self._obey(message)
                except EmitError as error:
                    raise self._child.fault(f"sent {reprlib.repr(message)}: {error}") from None
                except (KeyError, TypeError, RecursionError):
                    raise self._child.fault(f"sent a malformed {reprlib.repr(message)}") from None
            if self._owed_syncs <= owing:
                return

    def _obey(self, message: Message) -> None:
        match message["command"]:
            case "sync":
                # pystorm sends one more after it reports an error.
                self._owed_syncs = max(self._owed_syncs - 1, 0)
            case "log":
                level = _LEVELS.get(message.get("level", 2), logging.INFO)
                log.log(level, "%s", printable(str(message["msg"])))
            case "error":
                self._child.report(str(message["msg"]))
            case "metrics" if (
                type(amount := message.get("params")) is int and abs(amount) < 1 << 53
            ):
                self.context.count(printable(str(message["name"])), amount)

    def _emitted(self, message: Message) -> tuple[tuple[Any, ...], str, int | None]:
        """An emit's row, stream and direct task."""
        stream, task = message.get("stream") or DEFAULT_STREAM, message.get("task") or None
        if stream not in self._schemas:
            raise EmitError(f"its streams are: {unknown_name(stream, self._schemas)}")
        if type(message["tuple"]) is not list:
            raise EmitError("a tuple is a JSON array")
        row = tuple(message["tuple"])
        if not self._quick_tests[stream](row):
            row = _converted(row, self._schemas[stream])
        if task is None and message.get("need_task_ids") is not False:
            self._child.send(_NO_TASK_IDS)
        return row, stream, task and self._task_indices[task]


def _converted(row: tuple[Any, ...], schema: Schema) -> tuple[Any, ...]:
    if len(row) != len(schema.names):
        raise EmitError(f"the fields are {schema}")
    values = []
    for value, (name, codec) in zip(row, schema.fields.items(), strict=True):
        try:
            values += codec.to_list(read_column([value], codec))
        except EmitError as error:
            raise EmitError(f"field {name!r} {error}") from None
    return tuple(values)


def _jsonable(config: Mapping[str, Any]) -> dict[str, Any]:
    """A topology's config may hold anything. What JSON cannot is sent as its text."""
    return json.loads(json.dumps(dict(config), default=str, skipkeys=True))
