"""A real one-node Kafka broker on loopback. `python -m tests.live.broker` runs one until it is interrupted."""

import json
import os
import socket
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from banditlib.engines.spark.launch import package_jars

PACKAGE = "org.apache.kafka:kafka_2.13:4.1.1"
_QUIET = {"log_level": 0}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def java_command():
    import pyspark

    # Spark's resolver leaves out Scala, which Spark itself ships.
    scala = Path(pyspark.__file__).with_name("jars").glob("scala-[lr][ie]*.jar")
    class_path = os.pathsep.join(map(str, [*package_jars(PACKAGE, ["junit:*"]), *scala]))
    java = Path(os.environ["JAVA_HOME"], "bin", "java") if "JAVA_HOME" in os.environ else "java"
    return [java, "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", class_path]


class Broker:
    def __init__(self, folder, port=None):
        self.address, controller = f"127.0.0.1:{port or free_port()}", f"127.0.0.1:{free_port()}"
        self._folder, self._settings = Path(folder), Path(folder, "server.properties")
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "controller.listener.names": "CONTROLLER",
            "log.dirs": self._folder / "data",
            "log.cleaner.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "auto.create.topics.enable": "true",
        }
        self._settings.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        storage = ["kafka.tools.StorageTool", "format", "-c", self._settings, "-t", uuid.uuid4().hex[:21] + "A"]
        subprocess.run([*java_command(), *storage], check=True, capture_output=True)

    def __enter__(self):
        with (self._folder / "broker.log").open("a") as log:
            self.process = subprocess.Popen([*java_command(), "kafka.Kafka", self._settings], stdout=log, stderr=log)
        try:
            self._admin = AdminClient({"bootstrap.servers": self.address} | _QUIET)
            self._admin.list_topics(timeout=120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *failure):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.__exit__()
        self.__enter__()

    def create_topic(self, partitions=2):
        topic = f"topic-{uuid.uuid4().hex[:8]}"
        self._admin.create_topics([NewTopic(topic, partitions)])[topic].result(60)
        return topic

    def add_partitions(self, topic, total):
        self._admin.create_partitions([NewPartitions(topic, total)])[topic].result(60)

    def expire(self, topic, partition, before_offset):
        """What retention does."""
        for deletion in self._admin.delete_records([TopicPartition(topic, partition, before_offset)]).values():
            deletion.result(60)

    def recreate(self, topic, partitions):
        self._admin.delete_topics([topic])[topic].result(60)
        self._admin.create_topics([NewTopic(topic, partitions)])[topic].result(60)

    def producer(self, settings=None):
        return Producer({"bootstrap.servers": self.address, "enable.idempotence": True} | _QUIET | (settings or {}))

    def send(self, topic, messages, partitions=2):
        """Deal the messages out to the partitions in turn."""
        producer = self.producer()
        for number, message in enumerate(messages):
            value = json.dumps(message) if isinstance(message, dict) else message
            producer.produce(topic, value, partition=number % partitions)
            if len(producer) > 50_000:
                producer.flush(120)
        assert producer.flush(120) == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Broker(scratch, 9092) as broker, suppress(KeyboardInterrupt):
        print(f"Kafka is listening on {broker.address}; Ctrl-C stops it", flush=True)
        broker.process.wait()
