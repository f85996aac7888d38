"""A spout for a RabbitMQ queue.

A quorum queue deletes a message that has been returned to it too often: 20 times, by default, since
RabbitMQ 4. So this spout never rejects a message. It replays failed rows itself, and finishes the
good messages that it holds before it stops at a bad one.
"""

import heapq
from itertools import count, islice

import pyarrow as pa

from raystorm.connectors.decoders import Decode, decode_or_blame
from raystorm.connectors.rabbitmq.consumer import BATCH_BYTES, Consumer, Delivery, check_url
from raystorm.data.schema import Schema, SchemaLike
from raystorm.errors import DefinitionError, InputError, TransientError
from raystorm.passwords import without_password
from raystorm.topology.components import Spout
from raystorm.topology.context import Context

_RAW = Schema.of({"body": bytes, "routing_key": str})
_MAX_PREFETCH = (1 << 16) - 1
# A batch costs as much as dozens of messages, so a fast queue is taken in fewer and larger ones.
_LINGER_PER_MESSAGE_S, _LONGEST_LINGER_S = 0.0002, 0.03
_FIRST_REPLAY_S, _LONGEST_REPLAY_S = 0.05, 5.0


class RabbitSpout(Spout):
    """Emits `body` and `routing_key` or, with `emits`, those fields of each JSON body.

    A message is acked when its row is fully processed, and is emitted again if that fails.
    Each task holds at most `prefetch` messages. The queue must exist.
    """

    single_threaded = True
    consumes_input = True

    def __init__(
        self, url: str, queue: str, *, emits: SchemaLike = None, prefetch: int = 4096
    ) -> None:
        self._name = f"queue {queue!r} at {without_password(url)}"
        check_url(url, self._name)
        if not 0 < prefetch <= _MAX_PREFETCH:
            raise DefinitionError(f"prefetch is from 1 to {_MAX_PREFETCH:,}")
        self._url, self._queue, self._prefetch = url, queue, prefetch
        # The engine then hurries acks once half are out. Otherwise the broker would wait for them.
        self.max_pending = prefetch
        self.emits = _RAW if emits is None else Schema.of(emits)
        self._decode = None if emits is None else Decode(emits, field="body")

    def open(self, context: Context) -> None:
        self._ids = count()
        self._now, self._next_take = context.now, 0.0
        #: By id: the messages that were emitted and are not yet acked.
        self._pending: dict[int, Delivery] = {}
        #: A heap of when each failed id is due again, and how long each will wait next.
        self._replays: list[tuple[float, int]] = []
        self._back_off_s: dict[int, float] = {}
        #: Raised once the good messages are acked.
        self._bad_body: InputError | None = None
        self._consumer: Consumer | None = None
        try:
            self._connect()
        except TransientError as error:
            # What has never answered is likelier a wrong address than an outage.
            raise (error if context.restarts else InputError(str(error))) from None

    def deactivate(self) -> None:
        if self._consumer and self._consumer.demand == "full":
            self._consumer.demand = "paused"

    def next_tuple(self) -> None:
        consumer = self._consumer or self._connect()
        if consumer.error:
            # The broker requeues all that was not acked, and its tags mean nothing any more.
            self._consumer, self._pending, self._replays, self._back_off_s = None, {}, [], {}
            raise consumer.error
        if self._bad_body is None:
            # After a pause, what is left comes first, so that no more than `prefetch` pile up.
            if not consumer.deliveries:
                consumer.demand = "full"
        elif not (consumer.is_subscribed or consumer.deliveries or self._pending):
            self.close()
            raise self._bad_body
        self._emit_replays()
        self._emit_new(consumer)

    def ack(self, id: int) -> None:
        if self._consumer and (delivery := self._pending.pop(id, None)):
            self._consumer.acks.append(delivery[0])
            if self._back_off_s:
                self._back_off_s.pop(id, None)

    def fail(self, id: int) -> None:
        if id in self._pending:
            wait_s = self._back_off_s.get(id, _FIRST_REPLAY_S)
            self._back_off_s[id] = min(2 * wait_s, _LONGEST_REPLAY_S)
            heapq.heappush(self._replays, (self._now() + wait_s, id))

    def close(self) -> None:
        if self._consumer:
            self._consumer.close()

    def _connect(self) -> Consumer:
        self._consumer = Consumer(self._url, self._queue, self._prefetch, self._name)
        return self._consumer

    def _emit_replays(self) -> None:
        ids, size_bytes, now = [], 0, self._now()
        while self._replays and self._replays[0][0] <= now and size_bytes < BATCH_BYTES:
            ids.append(id := heapq.heappop(self._replays)[1])
            size_bytes += len(self._pending[id][1])
        if ids:
            self.emit_batch(self._to_batch([self._pending[id] for id in ids]), ids=ids)

    def _emit_new(self, consumer: Consumer) -> None:
        now = self._now()
        if now < self._next_take and len(consumer.deliveries) < self._prefetch / 4:
            return
        if not (deliveries := consumer.take()):
            return
        self._next_take = now + min(len(deliveries) * _LINGER_PER_MESSAGE_S, _LONGEST_LINGER_S)
        try:
            batch = self._to_batch(deliveries)
        except InputError as error:
            self._bad_body, consumer.demand = self._bad_body or error, "none"
            if not (deliveries := list(filter(self._can_decode, deliveries))):
                return
            batch = self._to_batch(deliveries)
        ids = list(islice(self._ids, len(deliveries)))
        self._pending.update(zip(ids, deliveries, strict=True))
        self.emit_batch(batch, ids=ids)

    def _can_decode(self, delivery: Delivery) -> bool:
        try:
            self._to_batch([delivery])
        except InputError:
            return False
        return True

    def _to_batch(self, deliveries: list[Delivery]) -> pa.RecordBatch:
        _, bodies, routing_keys = zip(*deliveries, strict=True)
        raw = pa.record_batch([bodies, routing_keys], schema=_RAW.arrow)
        if self._decode is None:
            return raw
        return decode_or_blame(
            self._decode.execute, raw, lambda row: f"{bodies[row][:200]!r} from {self._name}"
        )
