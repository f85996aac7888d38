"""The receiving end of channels: queues, credit, and counting end markers."""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from raystorm.engine.messages import Credit, Data, EndMarker
from raystorm.engine.transport import credit
from raystorm.engine.transport.coalescing import WORTH_JOINING_BYTES, can_join
from raystorm.engine.transport.links import Transport
from raystorm.engine.transport.throughput import Stopwatch, ThroughputEstimate
from raystorm.topology.graph import Edge, Graph, TaskId
from raystorm.topology.groupings import Shuffle

# A window this many times too small is worth a call of its own. Each task goes by the next one's
# windows, so along a chain the shortfalls multiply.
_WORTH_TELLING = 1.4
# Not if it is already this many times the sender's last message.
_AMPLE = 16
_LOOK_AHEAD = 64


@dataclass(slots=True)
class _Debt:
    """What has been taken from one sender and not yet credited."""

    window_rows: int
    fitting_rows: int
    rows: int = 0
    size_bytes: int = 0
    last_rows: int = 0
    #: What the sender was last told; see `Credit.is_behind`.
    is_behind: bool = False


@dataclass(slots=True)
class _Channel:
    edge: Edge
    senders: int
    throughput: ThroughputEstimate
    #: Each entry has the debt of the incarnation that sent it.
    queue: deque[tuple[TaskId, _Debt, Data | EndMarker]] = field(default_factory=deque)
    debts: dict[TaskId, _Debt] = field(default_factory=dict)
    end_markers: Counter[Hashable] = field(default_factory=Counter)

    @property
    def is_offloaded(self) -> bool:
        """Whether its rows are those that this task's siblings could not keep up with."""
        return self.edge.is_internal and isinstance(self.edge.grouping, Shuffle)

    def fitting_rows(self) -> int:
        fitting = self.throughput.rows_in(credit.QUEUED_WORK_S / self.senders, calls=2)
        return max(fitting, credit.MIN_WINDOW_ROWS)


class Inbox:
    def __init__(
        self,
        graph: Graph,
        component: str,
        transport: Transport,
        stopwatch: Stopwatch,
        batch_timeout_s: float = 0,
    ) -> None:
        self._transport = transport
        self._channels = {
            number: _Channel(
                edge,
                graph.sender_count(edge),
                ThroughputEstimate(stopwatch, credit.first_window_rows(edge), batch_timeout_s),
            )
            for number, edge in graph.inputs_of(component).items()
        }
        for channel in self._channels.values():
            # One queue keeps the order of rows that a task emitted on several streams.
            channel.queue = self._channels[graph.ordered_with(channel.edge)[0]].queue
        self._turns = deque(self._channels)
        self.queued_rows = 0
        self._is_behind = False

    @property
    def is_empty(self) -> bool:
        return not any(channel.queue for channel in self._channels.values())

    @property
    def has_backlog(self) -> bool:
        """Whether input is waiting that no other task could have kept."""
        return any(each.queue and not each.is_offloaded for each in self._channels.values())

    def add(self, sender: TaskId, message: Data | EndMarker) -> None:
        channel = self._channels[message.channel]
        debt = channel.debts.get(sender)
        if debt is None:
            first = channel.throughput.first_rows
            debt = channel.debts[sender] = _Debt(first, first)
        channel.queue.append((sender, debt, message))
        if isinstance(message, Data):
            self.queued_rows += message.rows

    def forget(self, sender: TaskId) -> None:
        """The sender was replaced. What it sent is still processed, but earns no credit."""
        for channel in self._channels.values():
            channel.debts.pop(sender, None)

    def resize(self, graph: Graph) -> None:
        for channel in self._channels.values():
            channel.senders = graph.sender_count(channel.edge)

    def forget_end_markers(self, is_stale: Callable[[Hashable], bool]) -> None:
        for channel in self._channels.values():
            for scope in list(filter(is_stale, channel.end_markers)):
                del channel.end_markers[scope]

    def take(self, is_open: Callable[[int], bool]) -> tuple[TaskId, Data | EndMarker] | None:
        """The next data from the open channels in turn, or the last end marker of a scope."""
        for _ in range(len(self._turns)):
            number = self._turns[0]
            self._turns.rotate(-1)
            queue = self._channels[number].queue
            while queue and is_open(number):
                sender, debt, message = queue.popleft()
                channel = self._channels[message.channel]
                if isinstance(message, Data):
                    self._credit(channel, sender, debt, message)
                    return sender, message
                channel.end_markers[message.scope] += 1
                if channel.end_markers[message.scope] == channel.senders:
                    del channel.end_markers[message.scope]
                    return sender, message
        return None

    def take_followers(self, sender: TaskId, first: Data) -> list[Data]:
        """The small messages that this sender has queued after that one, as far as they join it."""
        channel = self._channels[first.channel]
        queue, rows, size_bytes = channel.queue, first.rows, first.payload.size
        taken: list[Data] = []
        passed: list[tuple[TaskId, _Debt, Data | EndMarker]] = []
        while queue and len(passed) < _LOOK_AHEAD:
            origin, debt, message = queue[0]
            if origin != sender:
                passed.append(queue.popleft())
                continue
            if type(message) is not Data or message.channel != first.channel:
                break
            rows, size_bytes = rows + message.rows, size_bytes + message.payload.size
            is_small = rows <= debt.window_rows // 2 and size_bytes < WORTH_JOINING_BYTES
            if not (is_small and can_join(first.tag, message.tag)):
                break
            queue.popleft()
            self._credit(channel, sender, debt, message)
            taken.append(message)
        queue.extendleft(reversed(passed))
        return taken

    def start_timing(self, number: int, rows: int) -> None:
        self._channels[number].throughput.start(rows)

    def stop_timing(self, is_open: Callable[[int], bool]) -> None:
        """A channel's rows are timed until the task could take more of them."""
        for number, channel in self._channels.items():
            if channel.throughput.is_timing and is_open(number):
                channel.throughput.stop()

    def advertise(self, *, is_behind: bool) -> None:
        """Correct each sender that would otherwise send far too little, or what is not wanted."""
        self._is_behind = is_behind
        for number, channel in self._channels.items():
            fitting = min(channel.fitting_rows(), credit.MAX_WINDOW_ROWS)
            declines = is_behind and channel.is_offloaded
            for sender, debt in channel.debts.items():
                is_ample = debt.fitting_rows > _AMPLE * debt.last_rows
                is_narrow = fitting >= _WORTH_TELLING * debt.fitting_rows and not is_ample
                if (is_narrow and not declines) or debt.is_behind != declines:
                    self._repay(number, sender, debt)

    def _credit(self, channel: _Channel, sender: TaskId, debt: _Debt, data: Data) -> None:
        self.queued_rows -= data.rows
        if channel.debts.get(sender) is not debt:
            return
        debt.rows += data.rows
        debt.last_rows = data.rows
        debt.size_bytes += data.payload.size + credit.MESSAGE_OVERHEAD_BYTES
        # A sender stalls only at a full window, so less than half of one can wait with no timer.
        half_bytes = credit.window_bytes(channel.edge, channel.senders) // 2
        if debt.rows >= debt.window_rows // 2 or debt.size_bytes >= half_bytes:
            self._repay(data.channel, sender, debt)

    def _repay(self, number: int, sender: TaskId, debt: _Debt) -> None:
        channel = self._channels[number]
        debt.fitting_rows = channel.fitting_rows()
        debt.window_rows = min(debt.fitting_rows, channel.throughput.trusted_rows)
        debt.is_behind = self._is_behind and channel.is_offloaded
        repaid = Credit(
            number, debt.rows, debt.size_bytes, debt.window_rows, debt.fitting_rows, debt.is_behind
        )
        self._transport.add(sender, repaid)
        debt.rows = debt.size_bytes = 0
