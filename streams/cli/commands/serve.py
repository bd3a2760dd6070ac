from pathlib import Path

import click

from streams.cli.options import config_option

PORT = click.IntRange(1, 65535)


@click.command()
@click.option("--broker", metavar="HOST:PORT", help="Kafka to join. [default: run a local one]")
@click.option("--port", type=PORT, help="The HTTP port. [default: 6066]")
@click.option("--bind", metavar="ADDRESS", help="For HTTP. Off loopback it needs a token. [default: 127.0.0.1]")
@click.option("--kafka-port", type=PORT, help="The local Kafka's port. [default: 9092]")
@click.option("--data-dir", type=click.Path(file_okay=False), help="For the local Kafka. [default: lowtide-data]")
@click.option("--log-level", type=click.Choice(["debug", "info", "warning"]), default="info", show_default=True)
@click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text on a terminal, else json]")
@click.option("--shadow", is_flag=True, help="Follow the live inputs, and publish decisions that nothing acts on.")
@click.option("--poll-feeds", is_flag=True, help="With --shadow: run the connectors, since no live worker does.")
@click.option("--restored", is_flag=True, help="Give it to the first worker after restoring Kafka from a backup.")
@config_option
def command(
    broker: str | None,
    config: Path | None,
    log_level: str,
    log_format: str | None,
    shadow: bool,
    poll_feeds: bool,
    restored: bool,
    **worker: str | int | None,
) -> None:
    """Run one worker. More workers on the same Kafka share the nodes and pools."""
    from streams.runtime.log_formatting import configure_logging
    from streams.worker.reload import SettingsWatcher
    from streams.worker.serve import run_worker
    from streams.worker.shadow.instance import build_shadow_flags

    if poll_feeds and not shadow:
        raise click.UsageError("--poll-feeds goes with --shadow: a live worker always polls its feeds.")
    configure_logging(log_level, log_format)
    flags = {"kafka.broker": broker} | {f"worker.{key}": value for key, value in worker.items()}
    watch = SettingsWatcher(config, flags | (build_shadow_flags(config, flags) if shadow else {}))
    run_worker(watch, poll_feeds=poll_feeds, restored=restored)
