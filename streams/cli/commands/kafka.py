from pathlib import Path

import click

from streams.cli.options import config_option


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), help="Its port, on loopback. [default: 9092]")
@click.option("--data-dir", type=click.Path(file_okay=False), help="Where it keeps its data. [default: lowtide-data]")
@config_option
def command(port: int | None, data_dir: str | None, config: Path | None) -> None:
    """Run only the local Kafka, until Ctrl-C."""
    import asyncio
    import time

    from policies.errors import LowtideError
    from streams.kafka.local import FSYNC_PROPERTIES, LocalKafka
    from streams.kafka.topics import ensure_topics
    from streams.runtime.signals import stop_on_signal
    from streams.settings.kafka import KafkaSettings
    from streams.settings.loading import load_settings

    settings = load_settings(config, {"worker.kafka_port": port, "worker.data_dir": data_dir})
    directory = Path(settings.worker.data_dir) / "kafka"
    with stop_on_signal(), LocalKafka(directory, settings.worker.kafka_port, properties=FSYNC_PROPERTIES) as kafka:
        names = {name: getattr(settings.kafka, name) for name in ("prefix", "instance", "partitions")}
        asyncio.run(ensure_topics(KafkaSettings(broker=kafka.address, **names)))
        click.echo(f"Kafka is ready at {kafka.address}, with its data in {kafka.directory}.")
        while kafka.brokers[0].is_running:
            time.sleep(1)
        raise LowtideError(f"The local Kafka has stopped: see {kafka.brokers[0].log_file}.")
