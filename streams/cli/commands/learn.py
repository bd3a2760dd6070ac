import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import orjson

from streams.cli.extras import require_extra
from streams.cli.key_value_options import KEY_VALUE
from streams.cli.options import EXISTING_FILE, NEW_FILE, config_option, json_option

if TYPE_CHECKING:
    from streams.learning.evaluation import PolicyScore
    from streams.learning.learner import LearningResult
    from streams.learning.reward import RewardWeights
    from streams.learning.training import Algorithm

EXIT_NOT_WRITTEN = 3  # exit status when no policy is written


@click.command()
@click.argument("events", type=EXISTING_FILE)
@click.option("--out", type=NEW_FILE, default="policy.safetensors", show_default=True, help="Written on success.")
@click.option("--keep", is_flag=True, help="Write it even if it does not beat the heuristic policy.")
@click.option("--from", "start", type=EXISTING_FILE, help="The policy to fine-tune. [default: the shipped one]")
@click.option("--from-nothing", is_flag=True, help="Start by imitating the exact solver. DQN and TD3 do by default.")
@click.option("--algorithm", type=click.Choice(["ppo", "dqn", "td3"]), default="ppo", show_default=True)
@click.option("--steps", type=click.IntRange(0, 10**9), help="Of two simulated hours. [default: ten passes]")
@click.option(
    "--price", "prices", type=KEY_VALUE, multiple=True, help="Of wait, slowdown, fairness or late, as wait=0.5."
)
@click.option("--pool", help="[default: the one with the most jobs]")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@config_option
@json_option
def command(
    events: Path,
    out: Path,
    keep: bool,
    start: Path | None,
    from_nothing: bool,
    algorithm: "Algorithm",
    steps: int | None,
    prices: tuple[tuple[str, str], ...],
    pool: str | None,
    seed: int,
    config: Path | None,
    as_json: bool,
) -> None:
    """Train the learned policy on an event file.

    It is written if it beats the heuristic policy on the last quarter of the jobs.
    """
    require_extra("learn", "gymnasium", "stable_baselines3")
    if start and from_nothing:
        raise click.UsageError("Give --from or --from-nothing, not both.")
    if not out.parent.is_dir():
        raise click.UsageError(f"--out: there is no directory {out.parent}.")
    if out.exists() and out.samefile(events):
        raise click.UsageError("--out would overwrite the event file: choose another name.")
    from streams.cli.progress import open_progress_bar
    from streams.formats.event_files import read_events
    from streams.learning.episodes import WorkloadHistory
    from streams.settings.loading import load_settings
    from streams.settings.policy_weights import read_network, write_network

    reward_weights, settings = _parse_reward_weights(prices), load_settings(config, {"policy": "lowtide"})
    network = read_network(start) if start or (algorithm == "ppo" and not from_nothing) else None
    file = read_events(events)
    with open_progress_bar() as bar:
        from streams.learning.learner import learn_policy

        if file.problems:
            bar.print_message(f"Left out {len(file.problems):,} unusable records, the first at {file.problems[0]}")
        result = learn_policy(
            WorkloadHistory(file, settings, pool), network, algorithm, steps, reward_weights, seed, bar.update_progress
        )
    if written := keep or not result.objections:
        provenance = f"{result.trained_on:,} jobs, seed {seed}, {result.steps:,} steps of {algorithm.upper()}"
        write_network(result.network, out, provenance + (f", from {network.version}" if network else ""))
    _print_result(result, out if written else None, as_json)
    if not written:
        raise SystemExit(EXIT_NOT_WRITTEN)


def _parse_reward_weights(pairs: tuple[tuple[str, str], ...]) -> "RewardWeights":
    from streams.learning.reward import RewardWeights

    values = {}
    for name, text in pairs:
        if name not in RewardWeights._fields:
            raise click.UsageError(
                f"--price takes {', '.join(RewardWeights._fields)}. [objective] weighs carbon and cost."
            )
        try:
            values[name] = float(text)
        except ValueError:
            values[name] = math.nan
        if not 0 <= values[name] <= 1e6:
            raise click.UsageError(f"--price {name} takes a number from 0 to 1000000.")
    return RewardWeights(**values)


def _summarize_score(score: "PolicyScore") -> dict[str, float]:
    totals = score.totals
    return {
        "points": score.points,
        "standard_error": score.standard_error,
        "carbon_kg": totals.carbon,
        "cost": totals.cost,
        "flexible_wait_h": totals.deferred_hours,
        "bounded_slowdown": score.slowdown,
        "longest_wait_h": score.max_wait_hours,
        "late_jobs": int(totals.late),
        "unfinished": int(totals.unfinished),
    }


def _print_result(result: "LearningResult", written: Path | None, as_json: bool) -> None:
    from streams.offline.simulation.table import format_report_table

    reports = {name: _summarize_score(score) for name, score in result.scores.items()}
    if as_json:
        document: dict[str, Any] = {name: getattr(result, name) for name in ("trained_on", "judged_on", "steps")}
        document |= {"scores": reports, "objections": result.objections, "written": written and str(written)}
        click.echo(orjson.dumps(document, option=orjson.OPT_INDENT_2))
        return
    click.echo(
        f"After {result.steps:,} steps on {result.trained_on:,} jobs, evaluated on the {result.judged_on:,} later ones:"
        f"\n\n{format_report_table(reports)}\n"
    )
    click.echo(f"It is rejected: {'; '.join(result.objections)}." if result.objections else "It is accepted.")
    if written:
        file = orjson.dumps(str(written.resolve())).decode()
        click.echo(f'To use it, put this at the top of lowtide.toml:\n\npolicy = "learned"\npolicy_file = {file}')
    else:
        click.echo("Nothing was written. Try a longer history or more --steps, or add --keep.")
