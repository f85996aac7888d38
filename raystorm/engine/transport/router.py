"""The sending end of channels: groups rows, and sends them as credit allows.

Rows wait in *lanes*. A keyed grouping has a lane for each task. A shuffle has one lane for all of
them, from which each task is served as it gains room, so no row waits for a slow task while a fast
one is idle. A task takes no input while any of its lanes is waiting, which bounds them.

Where one bolt subscribes to several of a task's streams, their rows are sent in the order emitted.
Each switch between those streams then starts a new batch.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from raystorm.data import batches
from raystorm.data.batches import Indices
from raystorm.engine.acking.ack_buffer import AckBuffer
from raystorm.engine.messages import Credit, Data, EndMarker
from raystorm.engine.transport import credit
from raystorm.engine.transport.coalescing import WORTH_JOINING_BYTES, can_join, join
from raystorm.engine.transport.links import Transport
from raystorm.engine.transport.partitioners import partitioner_for
from raystorm.engine.user_code.failures import fatal_error
from raystorm.errors import TopologyError
from raystorm.topology.graph import Edge, Graph, TaskId
from raystorm.topology.groupings import Direct, Shuffle

#: A row cannot be cut to fit a window, and is copied several times on its way.
MAX_ROW_BYTES = 256 << 20


@dataclass(slots=True)
class _Parcel:
    batch: pa.RecordBatch
    tag: Any
    tasks: Indices | None = None
    #: Keeps the trees open while the rows wait here.
    edge_id: int = 0
    #: Counts the switches between streams that keep their order.
    run: int = 0
    #: Some of its rows have been sent.
    is_cut: bool = False


@dataclass(slots=True)
class _Link:
    task: TaskId
    #: None until the receiver has said.
    window_rows: int | None = None
    fitting_rows: int | None = None
    rows: int = 0
    size_bytes: int = 0


@dataclass(slots=True, eq=False)
class _Lane:
    #: Every link gets each mark. Those in `turns` share the rows.
    links: list[_Link]
    turns: deque[_Link]
    route: "_Route"
    waiting: deque[_Parcel | EndMarker] = field(default_factory=deque)
    #: All that have been put in it.
    rows: int = 0

    def work_s(self, rows: float) -> float:
        """How long its tasks need for these rows, to judge by the windows that they ask for."""
        fitting = sum(link.fitting_rows or self.route.likely_fitting_rows for link in self.turns)
        return rows * credit.QUEUED_WORK_S / fitting


#: A number of rows for each lane.
Tally = Mapping[_Lane, float]


class _Route:
    """One subscription, as its sender sees it."""

    def __init__(self, graph: Graph, sender: TaskId, channel: int, edge: Edge) -> None:
        self.channel = channel
        self.siblings = [other for other in graph.siblings_of(edge) if other != channel]
        self.edge = edge
        self.links = {task: _Link(task) for task in graph.tasks_of(edge.target)}
        self.window_bytes = credit.window_bytes(len(graph.tasks_of(edge.source)))
        #: What to assume of a task that has not said: the last that any task did.
        self.likely_rows = self.likely_fitting_rows = credit.first_window_rows(edge)
        links = list(self.links.values())
        shared = isinstance(edge.grouping, Shuffle)
        groups = [links] if shared else [[link] for link in links]
        self.lanes = [_Lane(group, deque(group), self) for group in groups]
        self.lanes[0].turns.rotate(-sender.number)
        self.partition = partitioner_for(edge, len(self.lanes))

    def window_rows(self, link: _Link) -> int:
        return link.window_rows or max(self.likely_rows, credit.first_window_rows(self.edge))

    def next_with_room(self, lane: _Lane) -> _Link | None:
        for _ in range(len(lane.turns)):
            link = lane.turns[0]
            lane.turns.rotate(-1)
            if link.rows < self.window_rows(link) and link.size_bytes < self.window_bytes:
                return link
        return None


class Router:
    def __init__(
        self, graph: Graph, task: TaskId, transport: Transport, ack_buffer: AckBuffer
    ) -> None:
        self._task = task
        self._transport = transport
        self._ack_buffer = ack_buffer
        self._routes: dict[int, _Route] = {}
        self.resize(graph)
        #: The streams that keep their order among each other.
        self.ordered_streams = {
            route.edge.stream for route in self._routes.values() if route.siblings
        }
        self._run, self._run_stream = 0, ""
        self._fresh: dict[str, list[_Parcel]] = {}
        #: Bytes emitted since the last `flush`.
        self.fresh_bytes = 0

    def resize(self, graph: Graph) -> None:
        """Make a new route to each subscriber whose number of tasks has changed."""
        self._by_stream: dict[str, list[_Route]] = {}
        for channel, edge in graph.outputs_of(self._task.component).items():
            route = self._routes.get(channel)
            if route is None or len(route.links) != len(graph.tasks_of(edge.target)):
                route = self._routes[channel] = _Route(graph, self._task, channel, edge)
            self._by_stream.setdefault(edge.stream, []).append(route)

    def direct_task_count(self, stream: str) -> int | None:
        """How many tasks a direct stream can name, or None if it is not direct."""
        routes = self._by_stream.get(stream, [])
        counts = [len(route.links) for route in routes if isinstance(route.edge.grouping, Direct)]
        return min(counts, default=None)

    def emit(
        self, stream: str, batch: pa.RecordBatch, tag: Any, tasks: Indices | None = None
    ) -> None:
        if batch.num_rows and stream in self._by_stream:
            if stream in self.ordered_streams and stream != self._run_stream:
                self._group(self._run_stream)
                self._run, self._run_stream = self._run + 1, stream
            self._fresh.setdefault(stream, []).append(_Parcel(batch, tag, tasks))
            self.fresh_bytes += batch.nbytes

    def mark(self, stream: str, scope: Hashable) -> None:
        """Tell every subscriber, behind the rows emitted so far, that the scope is complete."""
        self._group(stream)
        for route in self._by_stream.get(stream, []):
            for lane in route.lanes:
                lane.waiting.append(EndMarker(route.channel, scope))

    def flush(self) -> None:
        for stream in list(self._fresh):
            self._group(stream)
        self.fresh_bytes = 0
        lanes = [(route, lane) for route in self._routes.values() for lane in route.lanes]
        # Sending one stream's run may let a sibling's go.
        while sum(self._send(*each) for each in lanes if each[1].waiting) and self.ordered_streams:
            pass

    def is_blocked(self, streams: Any = None) -> bool:
        """Whether rows are waiting for credit, on any stream or on one of `streams`."""
        return any(
            lane.waiting
            for route in self._routes.values()
            if streams is None or route.edge.stream in streams
            for lane in route.lanes
        )

    @property
    def waiting_bytes(self) -> int:
        lanes = (lane for route in self._routes.values() for lane in route.lanes)
        return sum(p.batch.nbytes for lane in lanes for p in lane.waiting if type(p) is _Parcel)

    @property
    def wanted_rows(self) -> int:
        """How many rows would make one full message for each lane of the slowest route."""
        halves = (
            sum(route.window_rows(lane.turns[0]) for lane in route.lanes) // 2
            for route in self._routes.values()
        )
        return min(halves, default=credit.MAX_WINDOW_ROWS)

    def tally(self) -> Tally:
        return {lane: lane.rows for route in self._routes.values() for lane in route.lanes}

    def add_credit(self, receiver: TaskId, repaid: Credit) -> None:
        route = self._routes[repaid.channel]
        link = route.links[receiver]
        link.rows -= repaid.rows
        link.size_bytes -= repaid.size_bytes
        link.window_rows = route.likely_rows = repaid.window_rows
        link.fitting_rows = route.likely_fitting_rows = repaid.fitting_rows

    def forget(self, receiver: TaskId) -> None:
        """The receiver was replaced, by a task with empty queues."""
        for route in self._routes.values():
            if link := route.links.get(receiver):
                link.window_rows, link.rows, link.size_bytes = None, 0, 0

    def locate(self, locations: Mapping[TaskId, str]) -> None:
        for route in self._routes.values():
            if getattr(route.edge.grouping, "prefer_local", False):
                (lane,) = route.lanes
                near = [k for k in lane.links if locations[k.task] == locations[self._task]]
                lane.turns = deque(near or lane.links)

    def _group(self, stream: str) -> None:
        for parcel in _joined(self._fresh.pop(stream, [])):
            for route in self._by_stream[stream]:
                names = route.edge.schema.names
                same = tuple(parcel.batch.schema.names) == names
                batch = parcel.batch if same else parcel.batch.select(names)
                try:
                    shares = route.partition(batch, parcel.tasks)
                except Exception as error:
                    what = f"the grouping of {route.edge.target!r} raised"
                    raise fatal_error(what, route.edge.target, error) from error
                for index, rows in shares:
                    share = _Parcel(batch, parcel.tag)
                    if rows is not None:
                        share = _Parcel(batches.take(batch, rows), parcel.tag.take(rows))
                    share.edge_id = self._ack_buffer.open_edge(share.tag)
                    share.run = self._run
                    route.lanes[index].waiting.append(share)
                    route.lanes[index].rows += share.batch.num_rows

    def _send(self, route: _Route, lane: _Lane) -> int:
        """Send what there is credit for, and say how many messages that was."""
        sent, last_run = 0, self._first_waiting_run(route.siblings)
        while lane.waiting:
            head = lane.waiting[0]
            if isinstance(head, EndMarker):
                for marked in lane.links:
                    self._transport.add(marked.task, head)
                lane.waiting.popleft()
                continue
            link = route.next_with_room(lane) if head.run <= last_run else None
            if link is None:
                break
            batch, tag, edge_id = head.batch, head.tag, head.edge_id
            rows = _rows_that_fit(batch, route.window_rows(link) // 2, route.window_bytes // 2)
            if rows < batch.num_rows:
                head.batch, head.tag = batch.slice(rows), tag.take(slice(rows, None))
                batch, tag = batch.slice(0, rows), tag.take(slice(rows))
                edge_id, head.is_cut = self._ack_buffer.open_edge(tag), True
            else:
                lane.waiting.popleft()
                if head.is_cut:
                    # Were the receiver to close the parcel's own edge, its report could overtake
                    # ours of the other pieces, and complete trees that those are still in.
                    edge_id = self._ack_buffer.open_edge(tag)
                    self._ack_buffer.close_edge(tag, head.edge_id)
            if rows == 1 and batch.nbytes > MAX_ROW_BYTES:
                raise _too_large(self._task.component, batch)
            payload = batches.encode(batch)
            link.rows += rows
            link.size_bytes += payload.size + credit.MESSAGE_OVERHEAD_BYTES
            self._transport.add(link.task, Data(route.channel, payload, rows, tag, edge_id))
            sent += 1
        return sent

    def _first_waiting_run(self, channels: list[int]) -> int:
        lanes = (lane for channel in channels for lane in self._routes[channel].lanes)
        firsts = (next((p for p in lane.waiting if type(p) is _Parcel), None) for lane in lanes)
        return min((parcel.run for parcel in firsts if parcel), default=self._run)


def _too_large(component: str, row: pa.RecordBatch) -> TopologyError:
    largest = max(row.schema.names, key=lambda name: row[name].nbytes)
    return TopologyError(
        f"{component!r} emitted a row of {row.nbytes:,} bytes, and the limit is {MAX_ROW_BYTES:,}; "
        f"its largest field is {largest!r}",
        component=component,
    )


def _rows_that_fit(batch: pa.RecordBatch, max_rows: int, max_bytes: int) -> int:
    """Cut into equal messages, so that no small one is left over."""
    # A little over the limit is better than two calls.
    pieces = max(-(-batch.num_rows // max_rows), round(batch.nbytes / max_bytes + 0.25), 1)
    rows: int = -(-batch.num_rows // pieces)
    while 1 < rows < batch.num_rows and batch.slice(0, rows).nbytes > 2 * max_bytes:
        rows //= 2
    return rows


def _joined(parcels: list[_Parcel]) -> Iterator[_Parcel]:
    """Join runs of small neighbours."""
    run: list[_Parcel] = []
    for parcel in parcels:
        small = len(parcels) > 1 and parcel.batch.nbytes < WORTH_JOINING_BYTES
        if run and not (small and can_join(run[0].tag, parcel.tag)):
            yield _join(run)
            run = []
        if small:
            run.append(parcel)
        else:
            yield parcel
    if run:
        yield _join(run)


def _join(run: list[_Parcel]) -> _Parcel:
    if len(run) == 1:
        return run[0]
    batch, tag = join([(parcel.batch, parcel.tag) for parcel in run])
    directed = [parcel.tasks for parcel in run if parcel.tasks is not None]
    return _Parcel(batch, tag, np.concatenate(directed) if directed else None)
