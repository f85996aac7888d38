"""What a sender knows of one subscription: its receivers, their credit, and the rows that wait.

Rows wait in *lanes*. A keyed grouping has a lane for each task. A shuffle has one lane for all of
them, from which each task is served as it gains room, so no row waits for a slow task while a fast
one is idle.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raystorm.data.batches import Indices
from raystorm.engine.messages import Credit, EndMarker
from raystorm.engine.transport import credit
from raystorm.engine.transport.partitioners import partitioner_for
from raystorm.topology.graph import Edge, Graph, TaskId
from raystorm.topology.groupings import Shuffle


@dataclass(slots=True)
class Outgoing:
    """Rows that have been emitted and not yet sent."""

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
class Link:
    task: TaskId
    #: None until the receiver has said.
    window_rows: int | None = None
    fitting_rows: int | None = None
    #: The receiver has a backlog of its own, and wants no rows that the sender could keep.
    is_behind: bool = False
    #: Sent, and not yet credited.
    rows: int = 0
    size_bytes: int = 0


@dataclass(slots=True)
class Lane:
    #: Every link gets each end marker. Those in `turns` share the rows.
    links: list[Link]
    turns: deque[Link]
    waiting: deque[Outgoing | EndMarker] = field(default_factory=deque)
    #: All that have been put in it.
    rows: int = 0


class Route:
    def __init__(self, graph: Graph, sender: TaskId, channel: int, edge: Edge) -> None:
        self.channel = channel
        self.edge = edge
        #: The other channels whose rows keep their order with this one's.
        self.ordered_with = [other for other in graph.ordered_with(edge) if other != channel]
        tasks = graph.tasks_of(edge.target)
        self.task_count = len(tasks)
        self.links = {task: Link(task) for task in tasks if task != sender}
        self.window_bytes = credit.window_bytes(edge, graph.sender_count(edge))
        self._first_rows = credit.first_window_rows(edge)
        #: What to assume of a task that has not said: the last that any task did.
        self._likely_rows = self._likely_fitting_rows = self._first_rows
        #: By the index that the partitioner gives. The sender's own index has none.
        self.lanes = {task.number: Lane([link], deque([link])) for task, link in self.links.items()}
        if isinstance(edge.grouping, Shuffle):
            links = list(self.links.values())
            self.lanes = {0: Lane(links, deque(links))}
            self.lanes[0].turns.rotate(-sender.number)
        self.partition = partitioner_for(edge, self.task_count)
        self.emitted_rows = self.partitioned_rows = 0

    def window_rows(self, link: Link) -> int:
        return link.window_rows or max(self._likely_rows, self._first_rows)

    def has_room(self, link: Link) -> bool:
        return link.rows < self.window_rows(link) and link.size_bytes < self.window_bytes

    def next_with_room(self, lane: Lane) -> Link | None:
        for _ in range(len(lane.turns)):
            link = lane.turns[0]
            lane.turns.rotate(-1)
            if self.has_room(link) and not link.is_behind:
                return link
        return None

    def add_credit(self, receiver: TaskId, repaid: Credit) -> None:
        link = self.links[receiver]
        link.rows -= repaid.rows
        link.size_bytes -= repaid.size_bytes
        link.is_behind = repaid.is_behind
        link.window_rows = self._likely_rows = repaid.window_rows
        link.fitting_rows = self._likely_fitting_rows = repaid.fitting_rows

    def work_s(self, rows: float) -> float:
        """How long the slowest lane needs for its share, to judge by its tasks' windows."""
        slowest = 0.0
        for lane in self.lanes.values():
            share = lane.rows / self.partitioned_rows if self.partitioned_rows else 1.0
            told = [link.fitting_rows or self._likely_fitting_rows for link in lane.turns]
            # The tasks run the same code, and a low figure is most often one that is out of date.
            fitting = min(max(told) * len(told), 2 * sum(told))
            slowest = max(slowest, share / fitting)
        return rows * slowest * credit.QUEUED_WORK_S
