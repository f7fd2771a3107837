"""Records as Kafka messages, in one topic for each stream."""

import errno
import logging
from collections.abc import Callable, Mapping

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from banditlib.core.errors import BanditError
from banditlib.serving.http.sinks import STREAMS, Sink

_START_SECONDS = 10
_CLOSING_SECONDS = 20  # Within the 30 that Kubernetes leaves between SIGTERM and SIGKILL.

logger = logging.getLogger(__name__)


class KafkaSink(Sink):
    def __init__(self, settings: Mapping[str, str], topic_prefix: str, on_loss: Callable[[], None]) -> None:
        self._topics = {stream: f"{topic_prefix}-{stream}" for stream in STREAMS}
        self._on_loss = on_loss
        self._unreported = 0
        try:
            self._producer = Producer({"enable.idempotence": "true", "log_level": "0", **settings})
            for topic in self._topics.values():
                if error := self._producer.list_topics(topic, _START_SECONDS).topics[topic].error:
                    raise KafkaException(error)
        except KafkaException as error:
            raise BanditError(f"cannot write to Kafka's topics {topic_prefix}-*: {error.args[0].str()}") from None

    def write(self, stream: str, record: bytes) -> None:
        try:
            self._producer.produce(self._topics[stream], record, on_delivery=self._delivered)
        except BufferError:
            raise OSError(errno.ENOBUFS, "too many records are waiting for Kafka") from None
        except KafkaException as error:
            raise OSError(errno.EIO, error.args[0].str()) from None

    def hand_over(self) -> None:
        self._producer.poll(0)
        if self._unreported:
            logger.warning("Kafka never confirmed %d record(s), which may be lost", self._unreported)
            self._unreported = 0

    def close(self) -> None:
        self._producer.flush(_CLOSING_SECONDS)
        self._producer.purge()  # What is left then fails, and is counted.
        self.hand_over()

    def _delivered(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            self._unreported += 1
            self._on_loss()
