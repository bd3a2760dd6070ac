from pathlib import Path

import click

from streams.cli.options import broker_option, config_option, pool_option

EFFECTS = {
    ("deferring", "off"): "every held job is released, and none is held for carbon or price",
    ("deferring", "on"): "flexible jobs may be held for carbon and price",
    ("placing", "off"): "no job starts; running jobs go on, and new ones queue",
    ("placing", "on"): "jobs start",
}


@click.command()
@click.argument("switch", type=click.Choice(["deferring", "placing"], case_sensitive=False))
@click.argument("position", type=click.Choice(["on", "off"], case_sensitive=False))
@pool_option
@broker_option
@config_option
def command(switch: str, position: str, pool: str, broker: str | None, config: Path | None) -> None:
    """Turn deferral or placement off or on.

    `deferring off` releases every deferred job. `placing off` starts no more jobs. Both persist until switched on.
    """
    import time

    from policies.contract.parse import parse_event
    from streams.cli.checked_events import send_to_known_pool
    from streams.settings.loading import load_settings

    kafka = load_settings(config, {"kafka.broker": broker}).kafka
    event = {"type": "pool.switch", "time": time.time(), "pool": pool, switch: position == "on"}
    parse_event(event)
    warning = send_to_known_pool(kafka, event)
    click.echo(f"Sent. Once a worker reads it, in pool {pool} {EFFECTS[switch, position]}.")
    if warning:
        click.echo(warning, err=True)
