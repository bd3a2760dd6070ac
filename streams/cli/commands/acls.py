"""`lowtide acls`"""

import json
from pathlib import Path

import click

from streams.cli.options import broker_option, config_option, json_option
from streams.cli.roles import ROLE, team_option


@click.command()
@click.argument("role", type=ROLE)
@click.option(
    "--principal", metavar="User:NAME", help="The Kafka principal. [default: User:lowtide-ROLE, or User:TEAM]"
)
@team_option
@broker_option
@config_option
@json_option
def command(
    role: str, principal: str | None, team: str | None, broker: str | None, config: Path | None, as_json: bool
) -> None:
    """Print the ACL commands for a role's minimum permissions. They use kafka-acls.sh, and are not run."""
    from streams.kafka.acls import build_acl_grants, format_acl_command
    from streams.settings.loading import load_settings

    settings = load_settings(config, {"kafka.broker": broker, "kafka.team": team})
    principal = principal or f"User:{settings.kafka.team or f'lowtide-{role}'}"
    if not all(principal.partition(":")):
        raise click.BadParameter("use Kafka's principal format, such as User:alice.", param_hint="--principal")
    required_grants = build_acl_grants(role, settings)
    if as_json:
        keys = ("kind", "names", "operations", "prefixed")
        grants = [dict(zip(keys, grant, strict=True)) for grant in required_grants]
        click.echo(json.dumps({"principal": principal, "grants": grants}))
    else:
        click.echo("\n".join(format_acl_command(grant, principal, settings.kafka.servers) for grant in required_grants))
