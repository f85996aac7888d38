"""Making clients, and asking a cluster about one topic."""

import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
    admin,
)

from raystorm.connectors.kafka.address import Address
from raystorm.errors import InputError, RaystormError, TransientError

Client = TypeVar("Client")

_SPECS: Any = admin.OffsetSpec  # type: ignore[attr-defined]
EARLIEST, LATEST = _SPECS.earliest(), _SPECS.latest()
ANSWER_S = 10.0
# A name may stand for several addresses, and the client reports all down after the first.
_NEXT_ADDRESS_S = 2.0
_POLL_S, _INTRODUCTION_S = 0.05, 0.5
_LOGIN_ERRORS = (KafkaError._AUTHENTICATION, KafkaError._SSL)
_REFUSALS = (
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
)


class KafkaUnavailableError(RaystormError, TransientError):
    """No broker can be reached, or none lets us in. A running topology waits, and tries again."""


class Troubles:
    """What a client has said of its connections. It reconnects by itself."""

    def __init__(self, address: Address) -> None:
        self._address = address
        # The client gives no cause when a broker hangs up, as it does on the wrong protocol.
        self._cause = "no answer; does it need TLS or a password?"
        self.all_down = self.login_failed = False

    def note(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self.all_down = True
        else:
            self._cause = error.str()
            self.login_failed |= error.code() in _LOGIN_ERRORS

    def clear(self) -> None:
        self.all_down = self.login_failed = False

    def outage(self, cause: str | None = None) -> KafkaUnavailableError:
        verb = "log in to" if self.login_failed else "reach"
        self.clear()
        return KafkaUnavailableError(
            f"cannot {verb} Kafka at {self._address.servers}: {cause or self._cause}"
        )


def connect(
    kind: Callable[[dict[str, Any]], Client],
    address: Address,
    troubles: Troubles,
    defaults: Mapping[str, Any],
    needed: Mapping[str, Any],
) -> Client:
    """The user's settings win over `defaults`, but not over those that are `needed`."""
    common = {"client.id": "raystorm", "log_level": 0, "reconnect.backoff.max.ms": 1000}
    try:
        return kind({**common, **defaults, **address.settings, **needed, "error_cb": troubles.note})
    except KafkaException as error:
        raise InputError(f"bad settings for {address}: {error.args[0].str()}") from None


def introduce_topic(client: Any, address: Address) -> None:
    """Otherwise a client that has already connected looks for the topic up to a second late."""
    with suppress(KafkaException):
        client.list_topics(address.topic, timeout=_INTRODUCTION_S)


class Topic(NamedTuple):
    #: A topic that is deleted and made again gets another.
    id: str
    partitions: int


class Cluster:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._troubles = Troubles(address)
        self._admin = connect(admin.AdminClient, address, self._troubles, {}, {})

    def topic(self) -> Topic:
        name = self._address.topic
        asked = self._admin.describe_topics(TopicCollection([name]), request_timeout=ANSWER_S)
        # Of a topic that exists, the same error only means that a broker is behind.
        found = self._answer(asked[name], KafkaError.UNKNOWN_TOPIC_OR_PART)
        return Topic(str(found.topic_id), len(found.partitions))

    def max_batch_bytes(self) -> int | None:
        """The topic's limit, unless it is yet to be created or we may not see its settings."""
        topic = admin.ConfigResource("topic", self._address.topic)  # type: ignore[attr-defined]
        [asked] = self._admin.describe_configs([topic], request_timeout=ANSWER_S).values()
        try:
            settings = self._answer(asked, KafkaError.UNKNOWN_TOPIC_OR_PART)
        except InputError:
            return None
        return int(settings["max.message.bytes"].value)

    def offsets(self, partitions: Iterable[int], at: Any) -> dict[int, int]:
        """At `EARLIEST`, `LATEST`, or a time in ms. A time leaves out those with nothing since."""
        spec = _SPECS.for_timestamp(at) if isinstance(at, int) else at
        isolation = str(self._address.settings.get("isolation.level", "read_committed"))
        asked = self._admin.list_offsets(
            {TopicPartition(self._address.topic, index): spec for index in partitions},
            isolation_level=IsolationLevel[isolation.upper()],
            request_timeout=ANSWER_S,
        )
        found = {place.partition: self._answer(answer).offset for place, answer in asked.items()}
        return {index: offset for index, offset in found.items() if offset >= 0}

    def committed(self, group: str, partitions: Iterable[int]) -> dict[int, int]:
        places = [TopicPartition(self._address.topic, index) for index in partitions]
        asked = self._admin.list_consumer_group_offsets(
            [ConsumerGroupTopicPartitions(group, places)], request_timeout=ANSWER_S
        )
        found = self.outcome(asked[group])
        return {place.partition: place.offset for place in found if place.offset >= 0}

    def commit(self, group: str, offsets: Mapping[int, int]) -> Future[Any]:
        places = [TopicPartition(self._address.topic, *place) for place in offsets.items()]
        return self._admin.alter_consumer_group_offsets(
            [ConsumerGroupTopicPartitions(group, places)], request_timeout=ANSWER_S
        )[group]

    def outcome(self, about_group: Future[Any]) -> list[TopicPartition]:
        places = self._answer(about_group).topic_partitions
        for place in places:
            if place.error is not None:
                raise self._explained(place.error)
        return places

    def _answer(self, question: Future[Any], *refusals: int) -> Any:
        troubles = self._troubles
        deadline = time.monotonic() + ANSWER_S
        while not wait([question], _POLL_S).done:
            self._admin.poll(0)
            if troubles.all_down:
                deadline = min(deadline, time.monotonic() + _NEXT_ADDRESS_S)
            if troubles.login_failed or time.monotonic() > deadline:
                raise troubles.outage()
        if (error := question.exception()) is not None:
            raise self._explained(error.args[0], *refusals)
        self._admin.poll(0)
        troubles.clear()
        return question.result()

    def _explained(self, error: KafkaError, *refusals: int) -> RaystormError:
        if error.code() in (*_REFUSALS, *refusals):
            return InputError(f"cannot use {self._address}: {error.str()}")
        return self._troubles.outage(error.str())
