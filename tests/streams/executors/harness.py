"""Runs `lowtide` subprocesses, and a plain Kafka client that reads their topics or acts as the scheduler."""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import orjson
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from policies.contract.parse import parse_event
from policies.contract.values import format_time
from streams.client.signing import KEY_VARIABLE, sign_job
from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings
from tests.live import WorkerProcess, build_kafka_environment, wait_until

Json = dict[str, Any]
StartWorker = Callable[..., WorkerProcess]


class TopicClient:
    def __init__(self, kafka: KafkaSettings, topics: Topics) -> None:
        client = {"bootstrap.servers": kafka.broker, "log_level": 0}
        self._topics, self._ids = topics, itertools.count(1)
        self._producer = Producer(client)
        self._consumer = Consumer(client | {"group.id": "test", "enable.auto.commit": False, "fetch.wait.max.ms": 50})
        names = (topics.jobs, topics.nodes, topics.metrics, topics.decisions)
        partitions = [
            TopicPartition(name, partition, OFFSET_BEGINNING) for name in names for partition in range(kafka.partitions)
        ]
        self._consumer.assign([*partitions, TopicPartition(topics.rejected, 0, OFFSET_BEGINNING)])
        self._records: list[Json] = []
        self.rejected: list[Json] = []

    def close(self) -> None:
        self._consumer.close()

    def send_decision(self, record_type: str, job: str, **fields: Any) -> Json:
        header = {"id": f"default-{next(self._ids)}", "time": format_time(time.time()), "pool": "default"}
        decision = {"type": record_type, "job": job, "reason": "Because the test says so."} | header | fields
        self.publish_decision(decision)
        return decision

    def send_place(self, job: str, *nodes: str, gpus: tuple[int, ...] = (), **fields: Any) -> Json:
        defaults = {"attempt": 1, "region": "DE", "cpu": 1, "memory": 0, "gpu": len(gpus)}
        submit = {
            "type": "job.submitted",
            "job": job,
            "cpu": 1,
            "replicas": len(nodes),
            "payload": fields.get("payload"),
        }
        if signature := sign_job(submit).get("signature"):
            defaults["signature"] = signature
        return self.send_decision(
            "place", job, **defaults | {"slots": [{"node": node, "gpus": gpus} for node in nodes]} | fields
        )

    def send_stop(self, job: str, *nodes: str, **fields: Any) -> Json:
        defaults = {"attempt": 1, "grace": 30, "cause": "preempted"}
        return self.send_decision(
            "stop", job, **defaults | {"slots": [{"node": node, "gpus": []} for node in nodes]} | fields
        )

    def publish_decision(self, decision: Json) -> None:
        self._produce_record(self._topics.decisions, decision)

    def send_event(self, event: Json) -> None:
        self._produce_record(self._topics.get_input_topic(event["type"]), sign_job(event))

    def find_records(self, record_type: str, predicate: Callable[[Json], object] = bool, **fields: Any) -> list[Json]:
        for message in self._consumer.consume(10_000, 0.05):
            if message.error():
                continue
            body = orjson.loads(message.value() or b"")
            if message.topic() == self._topics.rejected:
                self.rejected.append(body)
                continue
            if message.topic() != self._topics.decisions:
                parse_event(body, time.time())  # whatever an executor sends must be valid
            self._records.append({"attempt": 1} | body)
        return [
            record
            for record in self._records
            if record["type"] == record_type and fields.items() <= record.items() and predicate(record)
        ]

    def wait_for_record(self, record_type: str, predicate: Callable[[Json], object] = bool, **fields: Any) -> Json:
        return wait_until(lambda: self.find_records(record_type, predicate, **fields))[-1]

    def wait_for_heartbeat(self, node: str) -> Json:
        """Return a heartbeat of `node` that was created after this call."""
        start_time = time.time()
        return self.wait_for_record(
            "node.up", lambda event: "running" in event and event["time"] > start_time, node=node
        )

    def _produce_record(self, topic: str, body: Json) -> None:
        self._producer.produce(topic, orjson.dumps(body), body.get("job"))
        assert self._producer.flush(60) == 0


class CliLauncher:
    """Runs `lowtide` with HOME set to `directory`, and without the caller's Kubernetes and Lowtide variables."""

    def __init__(self, kafka: KafkaSettings, directory: Path) -> None:
        self.directory, self._children = directory, list[subprocess.Popen[bytes]]()
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(("KUBE", "XDG", "LOWTIDE"))
        }
        self.env |= build_kafka_environment(kafka) | {"HOME": str(directory), KEY_VARIABLE: os.environ[KEY_VARIABLE]}

    def start_command(self, *arguments: object) -> subprocess.Popen[bytes]:
        self._children.append(subprocess.Popen(self._build_argv(arguments), env=self.env, cwd=self.directory))
        return self._children[-1]

    def run_command(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            self._build_argv(arguments), env=self.env, cwd=self.directory, capture_output=True, text=True, timeout=120
        )

    def close(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()

    @staticmethod
    def _build_argv(arguments: tuple[object, ...]) -> list[str]:
        return [sys.executable, "-m", "streams.cli", *map(str, arguments)]
