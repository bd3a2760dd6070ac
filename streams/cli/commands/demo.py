from pathlib import Path

import click

from streams.cli.options import EXISTING_FILE, NEW_FILE, config_option, json_option

PORT = click.IntRange(1, 65535)
POSITIVE = click.FloatRange(0, 10**9, min_open=True)


@click.command()
@click.option("--seconds", type=POSITIVE, help="End after playing for this many real seconds.")
@click.option("--events", type=EXISTING_FILE, help="Play this event file instead of the made-up fleet.")
@click.option("--speed", type=POSITIVE, help="Seconds of the clock in each real second. [default: 600]")
@click.option("--out", type=NEW_FILE, help="Also write the decisions here, one per line.")
@click.option("--port", type=PORT, help="The HTTP port. [default: 6066, or a free one]")
@click.option("--kafka-port", type=PORT, help="The local Kafka's port. [default: 9092, or a free one]")
@click.option("--broker", metavar="HOST:PORT", help="Use this Kafka, under a prefix of the demo's own.")
@click.option("--fleet-only", is_flag=True, help="Play the made-up fleet against running workers, in real time.")
@click.option("--pool", help="The made-up fleet's pool. [default: default, or demo with --fleet-only]")
@config_option
@json_option
def command(
    seconds: float | None,
    events: Path | None,
    speed: float | None,
    out: Path | None,
    port: int | None,
    kafka_port: int | None,
    broker: str | None,
    fleet_only: bool,
    pool: str | None,
    config: Path | None,
    as_json: bool,
) -> None:
    """Run Kafka, a worker and a made-up fleet on a fast clock, and show each decision."""
    from streams.cli.demo.launch import DemoOptions, launch_demo

    if fleet_only and (events or speed or port or kafka_port):
        raise click.UsageError("--fleet-only takes no --events, --speed, --port or --kafka-port.")
    if events and pool:
        raise click.UsageError("An event file names its own pools, so --events takes no --pool.")
    if events and out and out.exists() and out.samefile(events):
        raise click.UsageError("--out would overwrite the event file.")
    launch_demo(DemoOptions(seconds, events, speed, out, port, kafka_port, broker, fleet_only, pool, config, as_json))
