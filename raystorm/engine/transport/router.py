"""The sending end of channels: groups rows, and sends them as credit allows.

A task takes no input while rows wait for credit, which bounds them.

Where one bolt subscribes to several of a task's streams, their rows are sent in the order emitted.
Each switch between those streams then starts a new batch.

An *internal* channel joins the tasks of one Trident stage to each other. A task keeps its own share
of such a channel, and the router sees to the rest: see `exchange` and `offload`.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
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
from raystorm.engine.transport.routes import Lane, Link, Outgoing, Route
from raystorm.engine.transport.throughput import Tally
from raystorm.engine.user_code.failures import fatal_error
from raystorm.errors import TopologyError
from raystorm.topology.graph import Graph, TaskId
from raystorm.topology.groupings import Direct, Shuffle

#: A row cannot be cut to fit a window, and is copied several times on its way.
MAX_ROW_BYTES = 256 << 20


class Router:
    def __init__(
        self, graph: Graph, task: TaskId, transport: Transport, ack_buffer: AckBuffer
    ) -> None:
        self._task = task
        self._transport = transport
        self._ack_buffer = ack_buffer
        self._routes: dict[int, Route] = {}
        self.resize(graph)
        #: The streams that keep their order among each other.
        self.ordered_streams = {
            route.edge.stream for route in self._routes.values() if route.ordered_with
        }
        self._run, self._run_stream = 0, ""
        self._fresh: dict[str, list[Outgoing]] = {}
        #: Bytes emitted since the last `flush`.
        self.fresh_bytes = 0

    def resize(self, graph: Graph) -> None:
        """Make a new route to each subscriber whose number of tasks has changed."""
        self._by_stream: dict[str, list[Route]] = {}
        for channel, edge in graph.outputs_of(self._task.component).items():
            route = self._routes.get(channel)
            if route is None or route.task_count != len(graph.tasks_of(edge.target)):
                route = self._routes[channel] = Route(graph, self._task, channel, edge)
            self._by_stream.setdefault(edge.stream, []).append(route)

    def direct_task_count(self, stream: str) -> int | None:
        """How many tasks a direct stream can name, or None if it is not direct."""
        routes = self._by_stream.get(stream, [])
        counts = [route.task_count for route in routes if isinstance(route.edge.grouping, Direct)]
        return min(counts, default=None)

    def emit(
        self, stream: str, batch: pa.RecordBatch, tag: Any, tasks: Indices | None = None
    ) -> None:
        if batch.num_rows and stream in self._by_stream:
            if stream in self.ordered_streams and stream != self._run_stream:
                self._group(self._run_stream)
                self._run, self._run_stream = self._run + 1, stream
            self._fresh.setdefault(stream, []).append(Outgoing(batch, tag, tasks))
            self.fresh_bytes += batch.nbytes
            for route in self._by_stream[stream]:
                route.emitted_rows += batch.num_rows

    def exchange(
        self, stream: str, batch: pa.RecordBatch, tag: Any, tasks: Indices | None
    ) -> pa.RecordBatch | None:
        """Send the other tasks their shares of an internal channel, and give this task's."""
        (route,), own = self._by_stream[stream], None
        route.emitted_rows += batch.num_rows
        for index, share in self._shares(route, Outgoing(batch, tag, tasks)):
            if index == self._task.number:
                own = share.batch
            else:
                self._enqueue(route.lanes[index], share)
                self._send(route, route.lanes[index])
        return own

    def has_idle_sibling(self, stream: str) -> bool:
        (route,) = self._by_stream[stream]
        return not all(link.is_behind for link in route.links.values())

    def offload(self, stream: str, batch: pa.RecordBatch, tag: Any, *, keeps_share: bool) -> int:
        """Send the first rows to the siblings that have room for them now, and say how many.

        With `keeps_share`, this task is left with as many as any of them gets.
        """
        (route,), sent = self._by_stream[stream], 0
        # A message has no field names, and another branch may read more fields than this one.
        batch = batch.select(route.edge.schema.names)
        takers = sum(route.has_room(link) and not link.is_behind for link in route.links.values())
        share = -(-len(batch) // max(takers + keeps_share, 1))
        spare = len(batch) - share * keeps_share
        while sent < spare and (link := route.next_with_room(route.lanes[0])):
            rest = batch.slice(sent, min(share, spare - sent))
            rows = _rows_that_fit(rest, route.window_rows(link) // 2, route.window_bytes // 2)
            self._transmit(route, link, rest.slice(0, rows), tag, 0)
            sent += rows
        return sent

    def add_end_marker(self, stream: str, scope: Hashable) -> None:
        """Tell every subscriber, behind the rows emitted so far, that the scope is complete."""
        self._group(stream)
        for route in self._by_stream.get(stream, []):
            for lane in route.lanes.values():
                lane.waiting.append(EndMarker(route.channel, scope))

    def flush(self) -> None:
        for stream in list(self._fresh):
            self._group(stream)
        self.fresh_bytes = 0
        lanes = [(r, lane) for r in self._routes.values() for lane in r.lanes.values()]
        # Sending one stream's run may let another's go.
        while sum(self._send(*each) for each in lanes if each[1].waiting) and self.ordered_streams:
            pass

    def is_blocked(self, streams: Iterable[str] | None = None) -> bool:
        """Whether rows are waiting for credit, on any stream or on one of `streams`."""
        return any(
            lane.waiting
            for stream in (self._by_stream if streams is None else streams)
            for route in self._by_stream.get(stream, ())
            for lane in route.lanes.values()
        )

    @property
    def blocked_streams(self) -> set[str]:
        return {stream for stream in self._by_stream if self.is_blocked([stream])}

    @property
    def waiting_bytes(self) -> int:
        lanes = (lane for route in self._routes.values() for lane in route.lanes.values())
        waiting = (each for lane in lanes for each in lane.waiting)
        return sum(each.batch.nbytes for each in waiting if type(each) is Outgoing)

    @property
    def wanted_rows(self) -> int:
        """How many rows would make one full message for each lane of the slowest route."""
        halves = (
            sum(route.window_rows(lane.turns[0]) for lane in route.lanes.values()) // 2
            for route in self._routes.values()
        )
        return min(halves, default=credit.MAX_WINDOW_ROWS)

    def tally(self) -> Tally:
        return {route: route.emitted_rows for route in self._routes.values()}

    def add_credit(self, receiver: TaskId, repaid: Credit) -> None:
        self._routes[repaid.channel].add_credit(receiver, repaid)

    def forget(self, receiver: TaskId) -> None:
        """The receiver was replaced, by a task with empty queues."""
        for route in self._routes.values():
            if link := route.links.get(receiver):
                link.window_rows, link.is_behind, link.rows, link.size_bytes = None, False, 0, 0

    def locate(self, locations: Mapping[TaskId, str]) -> None:
        for route in self._routes.values():
            if isinstance(route.edge.grouping, Shuffle) and route.edge.grouping.prefer_local:
                lane = route.lanes[0]
                near = [k for k in lane.links if locations[k.task] == locations[self._task]]
                lane.turns = deque(near or lane.links)

    def _group(self, stream: str) -> None:
        for emitted in _joined(self._fresh.pop(stream, [])):
            for route in self._by_stream[stream]:
                for index, share in self._shares(route, emitted):
                    self._enqueue(route.lanes[index], share)

    def _shares(self, route: Route, emitted: Outgoing) -> Iterator[tuple[int, Outgoing]]:
        batch, names = emitted.batch, route.edge.schema.names
        if tuple(batch.schema.names) != names:
            batch = batch.select(names)
        try:
            shares = route.partition(batch, emitted.tasks)
        except Exception as error:
            what = f"the grouping of {route.edge.target!r} raised"
            raise fatal_error(what, route.edge.target, error) from error
        route.partitioned_rows += batch.num_rows
        for index, rows in shares:
            if rows is None:
                yield index, Outgoing(batch, emitted.tag)
            else:
                share = batches.take(batch, rows, check_bounds=False)
                yield index, Outgoing(share, emitted.tag.take(rows))

    def _enqueue(self, lane: Lane, share: Outgoing) -> None:
        share.edge_id, share.run = self._ack_buffer.open_edge(share.tag), self._run
        lane.waiting.append(share)
        lane.rows += share.batch.num_rows

    def _send(self, route: Route, lane: Lane) -> int:
        """Send what there is credit for, and say how many messages that was."""
        sent, last_run = 0, self._first_waiting_run(route.ordered_with)
        while lane.waiting:
            head = lane.waiting[0]
            if isinstance(head, EndMarker):
                for each in lane.links:
                    self._transport.add(each.task, head)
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
                    # Were the receiver to close the edge of the whole, its report could overtake
                    # ours of the other pieces, and complete trees that those are still in.
                    edge_id = self._ack_buffer.open_edge(tag)
                    self._ack_buffer.close_edge(tag, head.edge_id)
            self._transmit(route, link, batch, tag, edge_id)
            sent += 1
        return sent

    def _transmit(
        self, route: Route, link: Link, batch: pa.RecordBatch, tag: Any, edge_id: int
    ) -> None:
        if batch.num_rows == 1 and batch.nbytes > MAX_ROW_BYTES:
            raise _too_large(self._task.component, batch)
        payload = batches.encode(batch)
        link.rows += batch.num_rows
        link.size_bytes += payload.size + credit.MESSAGE_OVERHEAD_BYTES
        self._transport.add(link.task, Data(route.channel, payload, batch.num_rows, tag, edge_id))

    def _first_waiting_run(self, channels: list[int]) -> int:
        lanes = (lane for channel in channels for lane in self._routes[channel].lanes.values())
        firsts = (next((p for p in lane.waiting if type(p) is Outgoing), None) for lane in lanes)
        return min((each.run for each in firsts if each), default=self._run)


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


def _joined(emitted: list[Outgoing]) -> Iterator[Outgoing]:
    """Join runs of small neighbours."""
    run: list[Outgoing] = []
    for each in emitted:
        small = len(emitted) > 1 and each.batch.nbytes < WORTH_JOINING_BYTES
        if run and not (small and can_join(run[0].tag, each.tag)):
            yield _join(run)
            run = []
        if small:
            run.append(each)
        else:
            yield each
    if run:
        yield _join(run)


def _join(run: list[Outgoing]) -> Outgoing:
    if len(run) == 1:
        return run[0]
    batch, tag = join([(each.batch, each.tag) for each in run])
    directed = [each.tasks for each in run if each.tasks is not None]
    return Outgoing(batch, tag, np.concatenate(directed) if directed else None)
