from pathlib import Path

import click

from streams.cli.completion import build_completer
from streams.cli.options import broker_option, config_option, pool_option, url_option


@click.command()
@click.argument("nodes", nargs=-1, required=True, shell_complete=build_completer("node"))
@pool_option
@broker_option
@url_option
@config_option
def command(nodes: tuple[str, ...], pool: str, broker: str | None, url: str, config: Path | None) -> None:
    """Return drained nodes to service.

    For a node that is not drained, cancel its future maintenance windows.
    """
    from streams.cli.checked_events import send_to_known_names
    from streams.cli.submissions import validate_event
    from streams.runtime.text import escape_control_characters
    from streams.settings.loading import load_settings

    events = [validate_event({"type": "node.resume", "node": node, "pool": pool}, "the arguments") for node in nodes]
    warning = send_to_known_names(load_settings(config, {"kafka.broker": broker}).kafka, url, "node", events)
    click.echo(escape_control_characters(f"Sent the resume of {', '.join(nodes)}."))
    if warning:
        click.echo(warning, err=True)
