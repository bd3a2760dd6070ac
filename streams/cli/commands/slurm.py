"""`lowtide slurm`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from streams.cli.commands.serve import PORT
from streams.cli.options import config_option, json_option

if TYPE_CHECKING:
    from streams.settings.loading import Settings

state_option = click.option(
    "--state-dir",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    envvar="LOWTIDE_SLURM_STATE_DIR",
    help="Where the bridge records the begin times that it set. [default: under ~/.local/state/lowtide]",
)


@click.group(invoke_without_command=True)
@click.option("--region", envvar="LOWTIDE_REGION", help="The cluster's grid region, such as DE. Required.")
@click.option(
    "--mode",
    type=click.Choice(["live", "observe"]),
    default="live",
    show_default=True,
    help="observe: change nothing in Slurm, and account for what would have been saved.",
)
@click.option("--pool", help="The pool that mirrors the cluster. [default: default, or observe in that mode]")
@click.option("--broker", metavar="HOST:PORT", help="The Kafka of your workers. [default: run Kafka and a worker]")
@click.option("--port", type=PORT, help="Without --broker: the HTTP port. [default: 6066]")
@click.option("--kafka-port", type=PORT, help="Without --broker: the local Kafka's port. [default: 9092]")
@click.option("--data-dir", type=click.Path(file_okay=False), help="For the local Kafka. [default: lowtide-data]")
@state_option
@config_option
def command(
    region: str | None,
    mode: str,
    pool: str | None,
    broker: str | None,
    state_dir: Path | None,
    config: Path | None,
    **worker: str | int | None,
) -> None:
    """Defer a Slurm cluster's flexible jobs, by setting only their begin times."""
    context = click.get_current_context()
    if context.invoked_subcommand:
        if any(context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE for name in context.params):
            raise click.UsageError(f"Write the flags after `{context.invoked_subcommand}`.")
        return
    if not region or not region.isprintable():
        raise click.UsageError("Give the cluster's grid region with --region, such as DE.")

    import asyncio

    from streams.executors.executor_client import run_executor_process
    from streams.executors.slurm.bridge import BridgeOptions, SlurmBridge, log
    from streams.executors.slurm.commands import SlurmClient
    from streams.executors.slurm.state import get_state_directory, get_state_path, lock_state
    from streams.runtime.tasks import run_until_first_completes
    from streams.settings.loading import load_settings

    flags = {"kafka.broker": broker} | {f"worker.{key}": value for key, value in worker.items()}
    settings, client = load_settings(config, flags), SlurmClient()
    if settings.kafka.broker and any(worker.values()):
        raise click.UsageError("With a broker, no worker runs here: leave out --port, --kafka-port and --data-dir.")
    slurm_config = asyncio.run(client.fetch_config())
    level, is_observing = asyncio.run(client.fetch_admin_level(slurm_config)), mode == "observe"
    state_path = get_state_path(get_state_directory(state_dir, slurm_config["ClusterName"]), mode)
    pool = pool or ("observe" if is_observing else "default")
    options = BridgeOptions(region, pool, is_observing, level == "Administrator", state_path, slurm_config)

    async def run_bridge(bridge_settings: "Settings") -> None:
        log.info("Slurm cluster %s is pool %s, in %s mode.", slurm_config["ClusterName"], pool, mode)
        if is_observing:
            log.info("Nothing is changed in Slurm. `lowtide report --pool %s` shows what would have been saved.", pool)
        elif level == "None":
            log.warning("This user is not a Slurm operator, so it may be unable to move jobs: see `lowtide doctor`.")
        if not (settings.kafka.broker or region in settings.connectors.grid or settings.get_region(region).tariff):
            log.warning("[connectors.grid] has no feed for %s. No job is deferred until grid values arrive.", region)
        await SlurmBridge(bridge_settings, options).run_forever()

    with lock_state(state_path):
        if settings.kafka.broker:
            run_executor_process(lambda stopping: run_until_first_completes(run_bridge(settings), stopping.wait()))
            return
        from streams.runtime.log_formatting import configure_logging
        from streams.worker.reload import SettingsWatcher
        from streams.worker.serve import run_worker

        configure_logging("info", None)
        run_worker(SettingsWatcher(config, flags), run_executor=run_bridge)


@command.command()
@state_option
@click.option("--dry-run", is_flag=True, help="List the jobs, and change nothing.")
@json_option
def release(state_dir: Path | None, dry_run: bool, as_json: bool) -> None:
    """Restore every begin time that Lowtide set, without Kafka or a worker. Exits with 1 if any remains."""
    import asyncio

    import orjson

    from streams.cli.doctor.findings import format_names
    from streams.executors.slurm.release import release_jobs

    result = asyncio.run(release_jobs(state_dir, dry_run))
    if as_json:
        click.echo(orjson.dumps(result._asdict()))
    else:
        names = f": {format_names(result.released)}" if result.released else ""
        click.echo(f"Jobs {'that would be ' if dry_run else ''}released: {len(result.released)}{names}.")
        if result.still_deferred:
            click.echo(f"Still deferred: {format_names(result.still_deferred)}. {result.error}", err=True)
    if result.still_deferred:
        raise SystemExit(1)
