"""A worker subprocess and a client that uses only the public contract, for tests, drills and benchmarks."""

import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.error import HTTPError

import orjson
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from streams.kafka.local import find_free_port
from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings

T = TypeVar("T")
ROOT = Path(__file__).parents[1]
LOWTIDE = (sys.executable, "-m", "streams.cli")
TIMEOUT_SECONDS = 180.0  # only a failing test waits this long


def wait_until(
    condition: Callable[[], T | None], timeout_seconds: float = TIMEOUT_SECONDS, interval_seconds: float = 0.1
) -> T:
    """Call `condition` until it returns a truthy value, and return that value. Fails after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_seconds:g} s"
        time.sleep(interval_seconds)
    return result


def build_kafka_environment(kafka: KafkaSettings) -> dict[str, str]:
    """Return the environment variables that configure a `lowtide` command for `kafka`."""
    names = ("broker", "prefix", "instance", "partitions")
    return {f"LOWTIDE_KAFKA_{name.upper()}": str(getattr(kafka, name) or "") for name in names}


def limit_record_size(broker: str | None, topic: str, size_bytes: int) -> None:
    """Set `max.message.bytes` of `topic` to `size_bytes`, and wait until the broker has applied it."""
    admin = AdminClient({"bootstrap.servers": broker, "log_level": 0})
    entry = ConfigEntry("max.message.bytes", str(size_bytes), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", topic, incremental_configs=[entry])
    admin.incremental_alter_configs([resource])[resource].result()
    wait_until(
        lambda: admin.describe_configs([resource])[resource].result()[entry.name].value == str(size_bytes),
        interval_seconds=0.02,
    )


class WorkerProcess:
    def __init__(
        self,
        kafka: KafkaSettings,
        directory: Path,
        config: str = "",
        environment: Mapping[str, str] | None = None,
        module: str = "streams.cli",
        flags: tuple[str, ...] = (),
        python: Path | str = sys.executable,
    ) -> None:
        self.kafka, self.directory, self.port = kafka, directory, find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.config_file, self.log_file = directory / "lowtide.toml", directory / "worker.log"
        directory.mkdir(parents=True, exist_ok=True)
        self.config_file.write_text(config)
        environment = os.environ | build_kafka_environment(kafka) | {"PYTHONPATH": str(ROOT)} | dict(environment or {})
        command = [str(python), "-m", module, "serve", "--port", str(self.port), *flags]
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)

    def get(self, path: str, **headers: str) -> tuple[int, Any]:
        """Return the status and body (JSON or text) of GET `path`. The status is 0 if the connection fails."""
        try:
            response = urllib.request.urlopen(urllib.request.Request(self.url + path, headers=headers), timeout=30)
        except HTTPError as error:
            response = error
        except OSError:
            return 0, None
        with response:
            body = response.read()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, orjson.loads(body) if is_json else body.decode()

    def wait_for_response(self, path: str) -> Any:
        """Poll `path` until the status is 200, and return the body."""
        return wait_until(lambda: self._get_success_body(path))

    def read_metric(self, prefix: str) -> float:
        """Return the sum of the series in `/metrics` that start with `prefix`."""
        lines = (self.get("/metrics")[1] or "").splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(prefix))

    def wait_until_ready(self) -> Self:
        self.wait_for_response("/readyz")
        return self

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(TIMEOUT_SECONDS)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _get_success_body(self, path: str) -> Any:
        assert self.process.poll() is None, f"the worker has exited:\n{self.log_file.read_text()}"
        status, body = self.get(path)
        return body if status == 200 else None


class TopicReader:
    """Collects the JSON values of a topic. By default it reads uncommitted records, as most clients do."""

    def __init__(self, broker: str | None, topic: str, isolation: str = "read_uncommitted") -> None:
        options = {"group.id": "unused", "enable.auto.commit": False, "isolation.level": isolation, "log_level": 0}
        self._consumer = Consumer({"bootstrap.servers": broker, "fetch.wait.max.ms": 100} | options)
        partitions = self._consumer.list_topics(topic, timeout=TIMEOUT_SECONDS).topics[topic].partitions
        self._consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in partitions])
        self.values: list[Any] = []

    def poll(self, timeout_seconds: float = 0.02) -> list[Any]:
        """Return the newly consumed values, and append them to `values`."""
        messages = self._consumer.consume(10_000, timeout_seconds)
        new_values = [orjson.loads(message.value()) for message in messages if not message.error() and message.value()]
        self.values += new_values
        return new_values

    def find_values(self, **fields: Any) -> list[Any]:
        self.poll()
        return [value for value in self.values if fields.items() <= value.items()]

    def wait_for_values(self, count: int = 1, **fields: Any) -> list[Any]:
        """Wait until at least `count` values contain `fields`, and return them."""
        return wait_until(
            lambda: matches if len(matches := self.find_values(**fields)) >= count else None, interval_seconds=0
        )

    def close(self) -> None:
        self._consumer.close()


class ContractClient:
    """A confluent-kafka client with default settings and no record keys."""

    def __init__(self, kafka: KafkaSettings, pool: str = "default") -> None:
        self.topics, self.pool = Topics(kafka), pool
        self.producer = Producer({"bootstrap.servers": kafka.broker, "log_level": 0})
        self.decisions = TopicReader(kafka.broker, self.topics.decisions)
        self.rejected = TopicReader(kafka.broker, self.topics.rejected)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.decisions.close()
        self.rejected.close()

    def send_events(self, *events: dict[str, Any]) -> None:
        for event in events:
            self.producer.produce(self.topics.get_input_topic(event["type"]), orjson.dumps({"pool": self.pool} | event))
        assert self.producer.flush(TIMEOUT_SECONDS) == 0

    def send_raw_records(self, topic: str, *values: bytes | None, **options: Any) -> None:
        for value in values:
            self.producer.produce(topic, value, **options)
        assert self.producer.flush(TIMEOUT_SECONDS) == 0

    def wait_for_decision(self, decision_type: str, job: str, **fields: Any) -> Any:
        """Wait for and return the first decision of `decision_type` for `job` that contains `fields`."""
        return self.decisions.wait_for_values(type=decision_type, job=job, pool=self.pool, **fields)[0]
