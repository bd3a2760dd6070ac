"""`lowtide tune`"""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streams.cli.extras import require_extra
from streams.cli.history_options import check_output_directory
from streams.cli.key_value_options import KEY_VALUE
from streams.cli.options import EXISTING_FILE, NEW_FILE, config_option, json_option
from streams.cli.time_options import TIME

if TYPE_CHECKING:
    from streams.offline.tuning.tuner import TuningRequest, TuningResult

GOALS = ("carbon", "cost", "wait", "slowdown", "fairness")
MAX_WEIGHT = 1e6


def _parse_goals(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, float]:
    goals = {}
    for text in texts:
        name, equals, weight = (part.strip() for part in text.partition("="))
        if name not in GOALS or name in goals:
            raise click.BadParameter(f"name each goal once, from {', '.join(GOALS)}")
        goals[name] = click.FLOAT.convert(weight, param, ctx) if equals else 1.0
        if not 0 < goals[name] <= MAX_WEIGHT:
            raise click.BadParameter(
                f"a weight is above 0 and at most {MAX_WEIGHT:,.0f}; leave a goal out to ignore it"
            )
    return {name: goals[name] for name in GOALS if name in goals}


@click.command()
@click.argument("events", type=EXISTING_FILE)
@click.option(
    "--method",
    type=click.Choice(["nsga2", "bayes"]),
    default="nsga2",
    show_default=True,
    help="NSGA-II maps the trade-off between the goals; Bayesian search seeks their best weighted sum.",
)
@click.option(
    "--goal",
    "goals",
    metavar="NAME[=WEIGHT]",
    multiple=True,
    callback=_parse_goals,
    help=f"One of {', '.join(GOALS)}. May be repeated. [default: carbon, cost, wait=0.1, fairness=0.1]",
)
@click.option("--vary", type=KEY_VALUE, metavar="KEY=LOW..HIGH", multiple=True, help="Search only these settings.")
@click.option("--trials", type=click.IntRange(1, 10_000), default=60, show_default=True, help="Resumed ones count.")
@click.option("--workers", type=click.IntRange(1, 512), help="Simulations at a time. [default: one for each core]")
@click.option("--since", type=TIME, help="Leave out jobs submitted before this.")
@click.option("--validate-from", type=TIME, help="Keep later jobs from the search. [default: the last third]")
@click.option("--until", type=TIME, help="Leave out jobs submitted from this time on.")
@click.option("--pick", type=click.IntRange(0), metavar="TRIAL", help="Choose it, and not the highest weighted gain.")
@click.option("--out", type=NEW_FILE, help="File for the validated settings. [default: lowtide.toml, or --config]")
@click.option("--overwrite", is_flag=True, help="Replace that file if it exists.")
@click.option(
    "--folder",
    "study_directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="lowtide-tuning",
    show_default=True,
    help="Directory for the trials and the plot.",
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@config_option
@json_option
def command(
    vary: tuple[tuple[str, str], ...],
    workers: int | None,
    out: Path | None,
    overwrite: bool,
    config: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Search for better settings on your history.

    The search runs on the earlier jobs of EVENTS. The selected settings are written only if they also beat the current
    settings on the later jobs. Run the same command again to resume.
    """
    require_extra("tune", "optuna", "tomlkit", "matplotlib", "threadpoolctl")
    check_output_directory(out)
    if out and out.exists() and out.samefile(options["events"]):
        raise click.UsageError("--out would overwrite the event file: choose another name.")
    if out and out.exists() and not overwrite:
        raise click.UsageError(f"{out} exists. Add --overwrite to replace it, or choose another --out.")
    import orjson

    from streams.offline.tuning import report
    from streams.offline.tuning.plot import plot_front
    from streams.offline.tuning.runner import count_available_cores
    from streams.offline.tuning.space import parse_range
    from streams.offline.tuning.tuner import TuningRequest
    from streams.settings.loading import DEFAULT_FILE, find_settings_file, load_settings

    settings, source = load_settings(config), find_settings_file(config)
    ranges = {key.strip(): parse_range(key.strip(), text, settings) for key, text in vary}
    request = TuningRequest(settings=settings, ranges=ranges, workers=workers or count_available_cores(), **options)
    tuning = _run_tuning(request)
    plot = request.study_directory / f"{tuning.name}-front.png"
    plot_front(tuning, plot)
    written, recommendation = _write_recommendation(
        tuning, source, out or source or DEFAULT_FILE, overwrite, request.study_directory
    )
    if as_json:
        files = {"plot": str(plot), "out": written and str(written)}
        click.echo(orjson.dumps(report.serialize_result(tuning) | files, option=orjson.OPT_INDENT_2))
    else:
        click.echo("\n".join((*report.format_report(tuning), recommendation, f"The plot is {plot}.")))


def _run_tuning(request: "TuningRequest") -> "TuningResult":
    from streams.cli.progress import open_progress_bar
    from streams.offline.tuning.tuner import tune_settings

    try:
        with open_progress_bar() as bar:
            return tune_settings(request, bar.update_progress, bar.print_message)
    except KeyboardInterrupt:
        click.echo("Interrupted. Finished trials are kept: run the same command to resume.", err=True)
        raise SystemExit(130) from None


def _write_recommendation(
    tuning: "TuningResult", source: Path | None, out: Path, overwrite: bool, study_directory: Path
) -> tuple[Path | None, str]:
    from streams.offline.tuning.settings_writer import write_settings

    if not (tuning.chosen and tuning.verdict and tuning.verdict.wins):
        return None, "Keep the current settings. None were written."
    try:
        write_settings(source, tuning.chosen.changes, out, overwrite)
    except FileExistsError:
        copy_path = next(
            path for number in count(1) if not (path := study_directory / f"lowtide-{number}.toml").exists()
        )
        write_settings(source, tuning.chosen.changes, copy_path, overwrite=False)
        return (
            copy_path,
            f"Recommended. {out} exists, so the settings are in {copy_path}: copy that over it, or add --overwrite.",
        )
    return out, f"Recommended, and written to {out}."
