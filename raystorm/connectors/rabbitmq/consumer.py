"""One connection to RabbitMQ, on a thread of its own, so that heartbeats go on while a spout waits.

Each time a connection ends, every message that it held counts as returned, so a job that keeps
crashing would take a whole prefetch to the queue's delivery limit. A consumer therefore starts with
one message. Returned messages go to the head of the queue, so that one shows whether they are at
risk. If so, the prefetch grows only as messages are acked.
"""

import threading
from collections import deque
from contextlib import suppress
from typing import Any, Literal

from raystorm.errors import DefinitionError, InputError, TransientError
from raystorm.extras import extra

with extra("rabbitmq"):
    import pika
    import pika.exceptions
    from pika.adapters.utils.connection_workflow import AMQPConnectorException

BATCH_BYTES = 4 << 20
#: A message's tag, body and routing key. Plain, since a named tuple is slow to make.
Delivery = tuple[int, bytes, str]

_ERRORS = pika.exceptions.AMQPError, AMQPConnectorException, OSError
# How long an ack may wait for the connection's thread.
_TURN_S, _IDLE_TURN_S = 0.005, 0.1
_IN_TRANSIT_S = 0.1
_RISKY_RETURNS = 3


def check_url(url: str, name: str) -> None:
    try:
        if not url.startswith(("amqp://", "amqps://")):
            raise ValueError
        pika.URLParameters(url)
    except (ValueError, TypeError):
        raise DefinitionError(f"{name}: expected amqp://USER:PASSWORD@HOST/") from None


class Consumer:
    """The spout takes `deliveries`, adds tags to `acks`, and sets `demand`."""

    def __init__(self, url: str, queue: str, prefetch: int, name: str) -> None:
        self.deliveries: deque[Delivery] = deque()
        self.acks: deque[int] = deque()
        #: "paused" keeps a subscription for one message, or an auto-delete queue would be deleted.
        self.demand: Literal["none", "paused", "full"] = "none"
        #: Why the connection ended.
        self.error: Exception | None = None
        self._queue, self._max_prefetch, self._name = queue, prefetch, name
        self._subscription: str | None = None
        self._subscribed_prefetch = 0
        self._prefetch, self._acked_count, self._is_at_risk = 1, 0, True
        #: Tags from the oldest that is not acked, and those among them that are.
        self._tags: deque[int] = deque()
        self._acked_early: set[int] = set()
        self._is_closing = False
        parameters = pika.URLParameters(url)
        if "socket_timeout" not in url:
            parameters.socket_timeout, parameters.stack_timeout = 5, 8
        try:
            self._connection = pika.BlockingConnection(parameters)
            try:
                self._channel = self._connection.channel()
                self._channel.queue_declare(queue, passive=True)
            except _ERRORS:
                self._disconnect()
                raise
        except _ERRORS as error:
            raise TransientError(f"{name}: {error!r}") from None
        self._thread = threading.Thread(target=self._serve, name="rabbitmq", daemon=True)
        self._thread.start()

    @property
    def is_subscribed(self) -> bool:
        return self._subscription is not None

    def take(self) -> list[Delivery]:
        taken, size_bytes = [], 0
        while self.deliveries and size_bytes < BATCH_BYTES:
            taken.append(delivery := self.deliveries.popleft())
            size_bytes += len(delivery[1])
        return taken

    def close(self) -> None:
        self._is_closing = True
        self._thread.join()

    def _on_message(self, _: Any, method: Any, properties: Any, body: bytes) -> None:
        if self._prefetch < self._max_prefetch:
            returns = method.redelivered and (properties.headers or {}).get("x-delivery-count")
            self._is_at_risk = isinstance(returns, int) and returns >= _RISKY_RETURNS
        key = method.routing_key
        key = key if isinstance(key, str) else key.decode(errors="replace")
        self._tags.append(method.delivery_tag)
        self.deliveries.append((method.delivery_tag, body, key))

    def _serve(self) -> None:
        try:
            while not self._is_closing:
                is_idle = self.is_subscribed and not self._tags
                self._connection.process_data_events(_IDLE_TURN_S if is_idle else _TURN_S)
                if self.is_subscribed and not self._channel.consumer_tags:
                    raise ConnectionError("the broker cancelled the subscription")
                self._update_subscription()
                self._send_acks()
            self._subscribe(0)
            self._send_acks()
            # A channel passes a burst of acks to a quorum queue in steps, and stops when it closes.
            self._connection.sleep(_IN_TRANSIT_S)
        except Exception as error:
            is_refusal = getattr(error, "reply_code", None) == pika.spec.ACCESS_REFUSED
            self.error = (InputError if is_refusal else TransientError)(f"{self._name}: {error!r}")
        finally:
            self._disconnect()

    def _update_subscription(self) -> None:
        if self._prefetch < self._max_prefetch:
            if not self._is_at_risk:
                self._prefetch = self._max_prefetch
            elif self._acked_count + len(self.acks) >= 2 * self._prefetch - 1:
                self._prefetch = min(2 * self._prefetch, self._max_prefetch)
        self._subscribe({"none": 0, "paused": 1, "full": self._prefetch}[self.demand])

    def _subscribe(self, prefetch: int) -> None:
        """A subscription's prefetch is fixed, so a new one replaces the old. 0 is none."""
        if prefetch == self._subscribed_prefetch:
            return
        old, new = self._subscription, None
        if prefetch < self._subscribed_prefetch:
            # pika rejects what arrives after a cancel, so first let in what is on its way.
            self._connection.sleep(_IN_TRANSIT_S)
        if prefetch:
            self._channel.basic_qos(prefetch_count=prefetch)
            new = self._channel.basic_consume(self._queue, self._on_message)
        # Only now, since a queue can be set to delete itself when it has no subscription.
        if old is not None:
            self._channel.basic_cancel(old)
        self._subscription, self._subscribed_prefetch = new, prefetch

    def _send_acks(self) -> None:
        acked = {self.acks.popleft() for _ in range(len(self.acks))}
        self._acked_count += len(acked)
        self._acked_early |= acked
        while self._tags and self._tags[0] in self._acked_early:
            self._acked_early.remove(self._tags.popleft())
        # One frame acks an unbroken run. Those past a gap go singly, to make room for more.
        if run := acked - self._acked_early:
            self._channel.basic_ack(max(run), multiple=True)
        for tag in acked - run:
            self._channel.basic_ack(tag)

    def _disconnect(self) -> None:
        with suppress(*_ERRORS):
            self._connection.close()
