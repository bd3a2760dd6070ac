import click

from streams.cli.options import json_option, pool_option, url_option


@click.command()
@pool_option
@url_option
@json_option
def command(pool: str, url: str, as_json: bool) -> None:
    """Compare canary jobs with the control group. Configure the canary in the [canary] table."""
    import json

    from streams.http.client import NotFoundError, get_json
    from streams.offline.comparison_tables import format_canary_report

    try:
        view = get_json(url, "/canary", pool=pool)
    except NotFoundError:
        raise NotFoundError(f"Pool {pool} has had no canary. Check --pool, or add [canary] to the settings.") from None
    click.echo(json.dumps(view) if as_json else "\n".join(format_canary_report(view)))
