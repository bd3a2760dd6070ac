"""Options shared by several commands."""

from pathlib import Path

import click

from streams.cli.completion import build_completer

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)

config_option = click.option(
    "--config", type=EXISTING_FILE, envvar="LOWTIDE_CONFIG", help="Settings file. [default: lowtide.toml, if present]"
)
broker_option = click.option("--broker", metavar="HOST:PORT", help="Kafka to use. [default: 127.0.0.1:9092]")
url_option = click.option(
    "--url", default="http://127.0.0.1:6066", envvar="LOWTIDE_URL", show_default=True, help="Any worker's address."
)
pool_option = click.option(
    "--pool", default="default", show_default=True, shell_complete=build_completer("pool"), help="The pool of nodes."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
