import gc
import math
import re
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
import orjson

from policies.settings.policy import PolicyName, PolicySettings
from streams.cli.key_value_options import KEY_VALUE
from streams.cli.options import EXISTING_FILE, NEW_FILE, config_option, json_option
from streams.cli.time_options import DURATION, TIME

if TYPE_CHECKING:
    from streams.offline.simulation.run import SimulationResult
    from streams.offline.simulation.summary import SimulationSummary

MAX_PROBLEMS_SHOWN = 10
CARBON_BASELINES = ("run-at-once", "cleanest-region", "threshold", "best-window")
QUEUE_BASELINES = ("fifo", "easy", "best-fit")
UNCHANGED = "unchanged"


def _parse_node_additions(
    ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]
) -> list[tuple[str | None, int, bool]]:
    matches = [re.fullmatch(r"(?:(.+)=)?\+?([0-9]{1,9})(%?)", text.strip()) for text in texts]
    if not all(matches):
        raise click.BadParameter("write a count or a percentage, for all regions or for one: 8, 25% or DE=4")
    return [(match[1], int(match[2]), bool(match[3])) for match in matches if match]


def _parse_overrides(ctx: click.Context, param: click.Parameter, pairs: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    from streams.settings.loading import Settings, parse_toml_value

    for key, _ in pairs:
        table = key.strip().partition(".")[0]
        if table in Settings.__struct_fields__ and table not in PolicySettings.__struct_fields__:
            raise click.BadParameter(f"[{table}] does not affect a simulation")
    return {key.strip(): parse_toml_value(text.strip()) for key, text in pairs}


@click.command()
@click.argument("events", type=EXISTING_FILE)
@click.option("--out", type=NEW_FILE, help="Write the decisions here, one per line.")
@click.option("--report", "html_path", type=NEW_FILE, help="Write one self-contained HTML page, with plots.")
@click.option(
    "--policy", type=click.Choice(get_args(PolicyName)), multiple=True, help="Repeat it to compare. [default: lowtide]"
)
@click.option("--compare", is_flag=True, help="Also run the baselines that suit the file, and the run unchanged.")
@click.option("--limit", is_flag=True, help="Also compute the maximum saving with perfect foresight.")
@click.option("--slurm", is_flag=True, help="Set only begin times, and let a model of Slurm's backfill start the jobs.")
@click.option("--until", type=TIME, help="Stop at this time.")
@click.option(
    "--set",
    "changes",
    type=KEY_VALUE,
    multiple=True,
    callback=_parse_overrides,
    help="A setting, such as objective.cost=0.",
)
@click.option(
    "--add-nodes",
    metavar="[REGION=]N[%]",
    multiple=True,
    callback=_parse_node_additions,
    help="Copy the file's nodes to add more.",
)
@click.option("--fail-nodes", type=DURATION, help="Each node goes down this often, on average.")
@click.option("--repair", type=DURATION, help="How long such a node stays down. [default: 30m]")
@click.option(
    "--fail-jobs", type=click.FloatRange(0, 1), metavar="SHARE", help="The probability that an attempt fails."
)
@click.option("--seed", default=0, show_default=True, help="Random seed of the injected failures.")
@config_option
@json_option
def command(
    events: Path,
    out: Path | None,
    html_path: Path | None,
    policy: tuple[str, ...],
    compare: bool,
    limit: bool,
    slurm: bool,
    until: float | None,
    changes: dict[str, Any],
    add_nodes: list[tuple[str | None, int, bool]],
    fail_nodes: float | None,
    repair: float | None,
    fail_jobs: float | None,
    seed: int,
    config: Path | None,
    as_json: bool,
) -> None:
    """Run the scheduler over an event file, without a broker."""
    from msgspec import structs

    from policies.evaluation.oracle.realized_run import RealizedJobs
    from streams.formats.event_files import read_events
    from streams.offline.simulation.limits import compute_captured_shares, compute_lower_bounds
    from streams.offline.simulation.logged_run import has_logged_starts, measure_logged_run
    from streams.offline.simulation.run import AS_RECORDED, reduce_gc_frequency, run_simulation
    from streams.offline.simulation.savings import AT_ONCE, compute_savings, has_carbon_or_cost, has_grid_values
    from streams.offline.simulation.summary import summarize_results
    from streams.offline.simulation.trace import SimulationTrace
    from streams.offline.simulation.variations import NodeAddition, ScenarioVariation
    from streams.settings.loading import check_policy_file, load_settings

    _check_files(events, out, html_path)
    if repair and not fail_nodes:
        raise click.UsageError("--repair goes with --fail-nodes.")
    if fail_jobs and math.isnan(fail_jobs):
        raise click.UsageError("--fail-jobs takes a number from 0 to 1.")
    if policy and "policy" in changes:
        raise click.UsageError("Give --policy or --set policy=, not both.")
    node_additions = tuple(NodeAddition(*addition) for addition in add_nodes)
    requested_variation = ScenarioVariation(
        node_additions, fail_nodes, repair or AS_RECORDED.repair_seconds, fail_jobs or 0.0, seed, slurm
    )
    primary = load_settings(config, changes | ({"policy": policy[0]} if policy else {}))
    runs: dict[str, tuple[PolicySettings, ScenarioVariation]] = {primary.policy: (primary, requested_variation)}
    results: dict[str, SimulationResult] = {}
    unchanged_variation = AS_RECORDED._replace(uses_slurm=slurm)
    if "learned" in policy:
        check_policy_file(primary)
    with reduce_gc_frequency():
        file = read_events(events)
        if compare and (changes or requested_variation.has_changes):
            runs[UNCHANGED] = load_settings(config, {"policy": policy[0] if policy else None}), unchanged_variation
        baselines = (CARBON_BASELINES if has_grid_values(file, primary) else QUEUE_BASELINES) if compare else ()
        for name in (*policy, *baselines, *([AT_ONCE] if limit else ())):
            runs.setdefault(name, (structs.replace(primary, policy=name, canary=None), requested_variation))
        requested_runs, is_imported = list(runs), has_logged_starts(file)
        if has_carbon_or_cost(file, primary):
            runs.setdefault(AT_ONCE, (structs.replace(primary, policy=AT_ONCE, canary=None), requested_variation))
        outcomes, end_time = RealizedJobs(), math.inf if until is None else until
        for name, (settings, variation) in runs.items():
            with out.open("wb") if out and not results else nullcontext() as decisions:
                results[name] = run_simulation(
                    file,
                    settings,
                    decisions,
                    end_time,
                    variation=variation,
                    secret=primary.audit.secret,
                    trace=SimulationTrace() if html_path else None,
                    outcomes=outcomes if not results and (limit or is_imported) else None,
                )
        references = dict.fromkeys(results, results.get(AT_ONCE))
        if UNCHANGED in runs and has_carbon_or_cost(file, runs[UNCHANGED][0]):
            unchanged_settings = structs.replace(runs[UNCHANGED][0], policy=AT_ONCE, canary=None)
            references[UNCHANGED] = run_simulation(
                file, unchanged_settings, until=end_time, variation=unchanged_variation
            )
        gc.freeze()  # the process is about to exit, so collecting the last run's garbage would only cost time
    for name, reference in references.items():
        results[name].report.update(compute_savings(results[name].report, (reference or results[name]).report))
    if limit:
        limits = compute_lower_bounds(
            requested_variation.transform_events(file), primary, outcomes, results[primary.policy].report
        )
        for name in results.keys() - {UNCHANGED}:
            results[name].report.update(
                limits | compute_captured_shares(results[name].report, results[AT_ONCE].report, limits)
            )
    summary = summarize_results(results, measure_logged_run(file, primary, outcomes) if is_imported else None)
    if html_path:
        from streams.offline.simulation.html_report import render_html_report

        flags = [
            f"--set {key}={orjson.dumps(value).decode()}" for key, value in changes.items()
        ] + requested_variation.format_flags()
        html_path.write_text(render_html_report(events.name, flags, results, summary, file.events), "utf-8", "replace")
    _print_results({name: results[name] for name in requested_runs}, summary, limit, as_json)


def _check_files(events: Path, out: Path | None, html_path: Path | None) -> None:
    """Raise UsageError if `out` or `html_path` is invalid, before the potentially long simulation of `events`."""
    for flag, path in (("--out", out), ("--report", html_path)):
        if path and path.exists() and path.samefile(events):
            raise click.UsageError(f"{flag} would overwrite the event file: choose another name.")
        if path and not path.parent.is_dir():
            raise click.UsageError(f"{flag}: there is no directory {path.parent}.")
    if out and html_path and out.resolve() == html_path.resolve():
        raise click.UsageError("--out and --report need different files.")


def _print_results(
    results: "dict[str, SimulationResult]", summary: "SimulationSummary", limit: bool, as_json: bool
) -> None:
    from policies.queries.read_models.carbon import LIMITS_TITLE
    from streams.offline.comparison_tables import format_canary_report
    from streams.offline.simulation.limits import describe_captured_shares
    from streams.offline.simulation.logged_run import AS_LOGGED
    from streams.offline.simulation.table import format_report_table
    from streams.runtime.text import escape_control_characters

    first_name, primary = next(iter(results.items()))
    for problem in primary.problems[:MAX_PROBLEMS_SHOWN]:
        click.echo(f"Refused {escape_control_characters(problem)}", err=True)
    if len(primary.problems) > MAX_PROBLEMS_SHOWN:
        click.echo(f"Refused {len(primary.problems) - MAX_PROBLEMS_SHOWN} more.", err=True)
    for warning in primary.unit_warnings:
        click.echo(escape_control_characters(warning), err=True)
    if as_json:
        document: dict[str, dict[str, Any]] = {
            name: result.report | ({"canary": result.canaries} if result.canaries else {})
            for name, result in results.items()
        }
        details = {"saving_limits": summary.saving_limits, "logged": summary.columns.get(AS_LOGGED)}
        document[first_name] |= {key: value for key, value in details.items() if value}
        click.echo(orjson.dumps(document if len(document) > 1 else document[first_name], option=orjson.OPT_INDENT_2))
        return
    canaries = ("\n".join(format_canary_report(view)) for view in primary.canaries)
    saving_limits = "\n  ".join([LIMITS_TITLE, *summary.saving_limits]) if summary.saving_limits else ""
    sentences = (
        summary.saving,
        saving_limits,
        *summary.notes,
        describe_captured_shares(summary.columns) if limit else "",
    )
    click.echo("\n\n".join(filter(None, (format_report_table(summary.columns), *sentences, *canaries))))
