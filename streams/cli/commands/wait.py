from pathlib import Path

import click

from streams.cli.completion import build_completer
from streams.cli.options import broker_option, config_option, json_option, pool_option
from streams.cli.time_options import DURATION


@click.command()
@click.argument(
    "jobs", nargs=-1, required=True, shell_complete=build_completer("job", state="waiting,running", order="newest")
)
@click.option("--timeout", type=DURATION, help="Exit with status 124 after this duration. The jobs are not cancelled.")
@pool_option
@broker_option
@config_option
@json_option
def command(
    jobs: tuple[str, ...], timeout: float | None, pool: str, broker: str | None, config: Path | None, as_json: bool
) -> None:
    """Wait until jobs have ended, and exit with their status.

    The status is 0 if all finished. Otherwise it is the exit status of the first that did not, or 1 if it has none.
    """
    from streams.cli.waiting import wait_and_exit
    from streams.settings.loading import load_settings

    wait_and_exit(load_settings(config, {"kafka.broker": broker}).kafka, pool, jobs, as_json, timeout)
