from collections.abc import Iterator
from pathlib import Path

import pytest

from streams.kafka.topics import Topics
from streams.settings.kafka import KafkaSettings
from tests.streams.executors.harness import CliLauncher, TopicClient


@pytest.fixture
def topic_client(kafka: KafkaSettings, topics: Topics) -> Iterator[TopicClient]:
    topic_client = TopicClient(kafka, topics)
    yield topic_client
    topic_client.close()


@pytest.fixture
def cli(kafka: KafkaSettings, tmp_path: Path) -> Iterator[CliLauncher]:
    cli = CliLauncher(kafka, tmp_path)
    yield cli
    cli.close()
