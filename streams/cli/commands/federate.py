"""`lowtide federate`"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streams.cli.extras import require_extra
from streams.cli.history_options import HistoryLoader, check_output_directory, history_options, model_option
from streams.cli.options import EXISTING_FILE, NEW_FILE, json_option
from streams.cli.time_options import DURATION
from streams.offline.federation.protocol import MAX_ROUNDS, MAX_SITES, MAX_STEPS, MIN_SITES, read_shared_token

if TYPE_CHECKING:
    from forecasting.load.model import Model

DEFAULT_PORT = 6070
Command = Callable[..., None]


def _combine_options(*flags: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply_options(function: Command) -> Command:
        for flag in reversed(flags):
            function = flag(function)
        return function

    return apply_options


_config_options = _combine_options(
    click.option("--rounds", type=click.IntRange(1, MAX_ROUNDS), default=12, show_default=True),
    click.option(
        "--steps", type=click.IntRange(1, MAX_STEPS), default=48, show_default=True, help="Batches in a site's round."
    ),
    click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True),
    click.option("--timeout", type=DURATION, default="10m", show_default=True, help="Drop sites that take longer."),
    model_option,
)
_output_options = _combine_options(
    click.option(
        "--out", type=NEW_FILE, default="federated.safetensors", show_default=True, help="The output weights file."
    ),
    click.option("--overwrite", is_flag=True, help="Replace that file if it exists."),
    json_option,
)


@click.group()
def command() -> None:
    """Train one load model across sites that share no metrics.

    One party runs `coordinate`, and each of three or more sites runs `join`, all with the same secret in
    LOWTIDE_FEDERATION_TOKEN. `local` tries it on one machine.
    """


@command.command()
@click.option("--sites", type=click.IntRange(MIN_SITES, MAX_SITES), required=True, help="The number of sites.")
@click.option("--bind", default="127.0.0.1", show_default=True, help="Any but loopback needs TLS.")
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True)
@click.option("--cert-file", type=EXISTING_FILE, help="PEM file of this server's certificate.")
@click.option("--key-file", type=EXISTING_FILE, help="PEM file of its key, if that is not in --cert-file.")
@_config_options
@_output_options
def coordinate(
    bind: str,
    port: int,
    cert_file: Path | None,
    key_file: Path | None,
    model: Path | None,
    out: Path,
    overwrite: bool,
    as_json: bool,
    **config_options: Any,
) -> None:
    """Wait for the sites, and average their masked updates."""
    _check_preconditions(out, overwrite)
    from streams.offline.federation.server import ListenAddress

    address, token = ListenAddress(bind, port, cert_file, key_file), read_shared_token()
    address.build_tls_context()  # validates the TLS options before the slow imports
    from forecasting.load.model import Model
    from streams.cli.progress import open_progress_bar
    from streams.offline.federation.coordinator import FederationConfig, start_coordinator

    with (
        start_coordinator(FederationConfig(Model.load(model), **config_options), address, token) as coordinator,
        open_progress_bar() as bar,
    ):
        bar.print_message(f"Listening on {coordinator.server.url}")
        trained = coordinator.run_rounds(bar.update_progress)
    _save_and_report(trained, out, as_json, {}, "Each site evaluates it on its own history.")


@command.command()
@click.argument("histories", metavar="HISTORY...", nargs=-1, required=True)
@click.option(
    "--coordinator", metavar="URL", default=f"ws://127.0.0.1:{DEFAULT_PORT}", show_default=True, help="Or wss://."
)
@click.option("--ca-file", type=EXISTING_FILE, help="PEM file of authorities to trust, if not the system's.")
@_output_options
@history_options
def join(
    histories: tuple[str, ...],
    coordinator: str,
    ca_file: Path | None,
    out: Path,
    overwrite: bool,
    as_json: bool,
    reader: HistoryLoader,
) -> None:
    """Join a federation as one site.

    Each HISTORY is a CSV or Parquet file, prometheus or influxdb. Its last fifth is the holdout for evaluation.
    """
    _check_preconditions(out, overwrite)
    token = read_shared_token()
    from streams.cli.progress import open_progress_bar
    from streams.offline.federation import site

    address = site.CoordinatorAddress(coordinator, token, ca_file)
    address.build_tls_context()  # validates the TLS options before the history is read
    series = [load_series for history in histories for load_series in reader.load_series(history)]
    with open_progress_bar() as bar:
        trained = site.join_federation(series, address, bar.update_progress)
    outcome = (
        f"Serve it with `lowtide model promote {out}`."
        if trained.verdict.wins
        else "It does not qualify for promotion."
    )
    _save_and_report(trained.model, out, as_json, {"verdict": trained.verdict}, f"{trained.verdict.reason} {outcome}")


@command.command()
@click.argument("histories", metavar="HISTORY...", nargs=-1, required=True)
@_config_options
@_output_options
@history_options
def local(
    histories: tuple[str, ...],
    model: Path | None,
    out: Path,
    overwrite: bool,
    as_json: bool,
    reader: HistoryLoader,
    **config_options: Any,
) -> None:
    """Run a federation on this machine, with a process for each HISTORY."""
    if not MIN_SITES <= len(set(histories)) == len(histories) <= MAX_SITES:
        raise click.UsageError(f"Give {MIN_SITES} to {MAX_SITES} different histories, one for each site.")
    _check_preconditions(out, overwrite)
    from forecasting.load.model import Model
    from streams.cli.progress import open_progress_bar
    from streams.offline.federation.coordinator import FederationConfig
    from streams.offline.federation.local import run_local_federation
    from streams.runtime.text import escape_control_characters

    with open_progress_bar() as bar:
        trained, results = run_local_federation(
            histories,
            reader.load_series,
            FederationConfig(Model.load(model), len(histories), **config_options),
            bar.update_progress,
        )
    verdicts = dict(zip(histories, results, strict=True))
    lines = (
        f"{escape_control_characters(name)}: {'qualifies' if result.wins else 'does not qualify'}. {result.reason}"
        for name, result in verdicts.items()
    )
    _save_and_report(trained, out, as_json, {"verdicts": verdicts}, "\n".join(lines))


def _check_preconditions(out: Path, overwrite: bool) -> None:
    require_extra("federate", "flwr", "websockets", "threadpoolctl")
    check_output_directory(out)
    if out.exists() and not overwrite:
        raise click.UsageError(f"{out} exists. Add --overwrite to replace it, or choose another --out.")


def _save_and_report(model: "Model", out: Path, as_json: bool, details: dict[str, Any], message: str) -> None:
    import orjson

    model.save(out)
    if as_json:
        click.echo(orjson.dumps({"out": str(out), "version": model.version, **details}))
    else:
        click.echo(f"Wrote model {model.version} to {out}.\n{message}")
