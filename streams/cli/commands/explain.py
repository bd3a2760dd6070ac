import click

from streams.cli.completion import build_completer
from streams.cli.options import json_option, pool_option, url_option


@click.command()
@click.argument("job", required=False, shell_complete=build_completer("job", order="newest"))
@click.option("--node", shell_complete=build_completer("node"), help="Explain this node's load forecast instead.")
@click.option("--metric", help="With --node: the metric. [default: cpu]")
@pool_option
@url_option
@json_option
def command(job: str | None, node: str | None, metric: str | None, pool: str, url: str, as_json: bool) -> None:
    """Explain a job's state, or a node's load forecast."""
    import json

    from streams.cli.explanations import format_explanation, format_forecast
    from streams.http.client import NotFoundError, get_json, quote_path_segment
    from streams.runtime.text import escape_control_characters

    if bool(job) == bool(node) or (metric and not node):
        raise click.UsageError("Give either a JOB, or --node with an optional --metric.")
    if node:
        accuracy = get_json(url, f"/accuracy/{quote_path_segment(node)}", metric=metric or "")
        forecast = get_json(url, f"/forecasts/{quote_path_segment(node)}")
        response, lines = accuracy | {"forecast": forecast}, format_forecast(forecast, accuracy)
    else:
        try:
            response = get_json(url, f"/jobs/{quote_path_segment(job or '')}/explain", pool=pool)
        except NotFoundError:
            if (alias := _resolve_slurm_id(url, pool, job or "")) is None:
                hint = "Check --pool, and `lowtide watch --rejected` for an unusable submit."
                raise NotFoundError(escape_control_characters(f"Pool {pool} knows no job {job}. {hint}")) from None
            response = get_json(url, f"/jobs/{quote_path_segment(alias)}/explain", pool=pool)
        lines = format_explanation(response)
    click.echo(json.dumps(response) if as_json else "\n".join(lines))


def _resolve_slurm_id(url: str, pool: str, job: str) -> str | None:
    """Return the job that Slurm's id `job` stands for: a task of the array `12`, or `12` for the component `12+0`."""
    from streams.http.client import get_json

    if not (number := job.removesuffix("+0")).isdecimal():
        return None
    jobs = get_json(url, "/jobs", pool=pool, pattern=f"{job}_*" if number == job else number, limit="1")["jobs"]
    return jobs[0]["job"] if jobs else None
