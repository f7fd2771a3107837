"""Records as Kafka messages, in one topic for each stream."""

import errno
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from banditlib.core.errors import BanditError, redact
from banditlib.serving.http.sinks import STREAMS, Sink

_START_SECONDS = 10
_CLOSING_SECONDS = 20  # Within the 30 that Kubernetes leaves between SIGTERM and SIGKILL.
# The producer's defaults, and what it adds to a record.
_QUEUED_RECORDS, _MESSAGE_BYTES, _FRAMING_BYTES = 100_000, 1_000_000, 256
_NOT_YET = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.LEADER_NOT_AVAILABLE)

logger = logging.getLogger(__name__)


class KafkaSink(Sink):
    def __init__(self, settings: Mapping[str, str], topic_prefix: str, on_loss: Callable[[], None]) -> None:
        self._topics = {stream: f"{topic_prefix}-{stream}" for stream in STREAMS}
        self._on_loss = on_loss
        self._unreported = 0
        self._cause = ""  # Of the last fault of a connection, which a failed call does not give.
        self._full_at = int(settings.get("queue.buffering.max.messages", _QUEUED_RECORDS))
        self._is_broken = False
        try:
            self._producer = Producer(
                {"enable.idempotence": "true", "log_level": "0", **settings, "error_cb": self._failed}
            )
            for topic in self._topics.values():
                self._wait_for(topic)
        except KafkaException as error:
            cause = redact(self._cause or error.args[0].str())
            raise BanditError(f"cannot write to Kafka's topics {topic_prefix}-*: {cause}") from None
        most_bytes = int(settings.get("message.max.bytes", _MESSAGE_BYTES)) - _FRAMING_BYTES
        self.max_record_bytes = min(self.max_record_bytes, most_bytes)

    def _wait_for(self, topic: str) -> None:
        """A broker that creates topics by itself says at first that it has none of this name."""
        deadline = time.monotonic() + _START_SECONDS
        try:
            while error := self._producer.list_topics(topic, _START_SECONDS).topics[topic].error:
                if error.code() not in _NOT_YET or time.monotonic() > deadline:
                    self._cause = ""
                    raise KafkaException(error)
                time.sleep(0.1)
        except KafkaException as error:
            if error.args[0].code() == KafkaError._TRANSPORT:
                self._producer.poll(0)
            raise

    def write(self, stream: str, records: Sequence[bytes]) -> None:
        """A page's records share a key, and so a partition and a micro-batch."""
        key = os.urandom(8) if len(records) > 1 else None
        try:
            if len(self._producer) + len(records) > self._full_at:
                raise BufferError
            for record in records:
                self._producer.produce(self._topics[stream], record, key, on_delivery=self._delivered)
        except BufferError:
            raise OSError(errno.ENOBUFS, "too many records are waiting for Kafka") from None
        except KafkaException as error:
            raise OSError(errno.EIO, error.args[0].str()) from None

    def is_working(self) -> bool:
        return len(self._producer) < self._full_at and not self._is_broken

    def _failed(self, error: KafkaError) -> None:
        self._is_broken |= error.fatal()
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._cause = error.str()

    def hand_over(self) -> None:
        self._producer.poll(0)
        if self._unreported:
            logger.warning(
                "Kafka never confirmed %d record(s), which may be lost: %s", self._unreported, redact(self._cause)
            )
            self._unreported = 0

    def close(self) -> None:
        self._producer.flush(_CLOSING_SECONDS)
        self._producer.purge()  # What is left then fails, and is counted.
        self.hand_over()

    def _delivered(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            self._unreported += 1
            self._cause = self._cause or error.str()
            self._on_loss()
