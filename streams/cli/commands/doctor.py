"""`lowtide doctor`"""

import json
from pathlib import Path

import click

from streams.cli.options import broker_option, config_option, json_option
from streams.cli.roles import ROLE, team_option

COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@click.option("--role", type=ROLE, help="Whose needs to check. [default: worker, or submitter with a team]")
@team_option
@broker_option
@config_option
@json_option
def command(role: str | None, team: str | None, broker: str | None, config: Path | None, as_json: bool) -> None:
    """Check the broker, topics, retention, permissions, clock and any Slurm. Exits with 1 if there is a problem."""
    import asyncio
    import logging

    from streams.cli.doctor.checks import run_checks
    from streams.cli.doctor.findings import DoctorFinding
    from streams.cli.doctor.slurm import check_slurm, is_slurm_configured
    from streams.runtime.text import escape_control_characters
    from streams.settings.loading import load_settings

    logging.getLogger().addHandler(logging.NullHandler())  # else the libraries would report each failure again
    settings = load_settings(config, {"kafka.broker": broker, "kafka.team": team})
    findings = []

    def report_finding(check: str, finding: DoctorFinding) -> None:
        findings.append({"check": check} | finding._asdict())
        if not as_json:
            level = click.style(f"{finding.level:<8}", fg=COLOURS.get(finding.level))
            click.echo(f"{level} {check:<12} {escape_control_characters(finding.what)}")
            if finding.fix:
                click.echo(f"{'':<21} {escape_control_characters(finding.fix)}")

    async def run() -> None:
        for finding in await check_slurm(settings) if role is None and is_slurm_configured() else ():
            report_finding("slurm", finding)
        async for check, finding in run_checks(settings, role or ("submitter" if settings.kafka.team else "worker")):
            report_finding(check, finding)

    asyncio.run(run())
    healthy = not any(finding["level"] == "problem" for finding in findings)
    if as_json:
        click.echo(json.dumps({"healthy": healthy, "findings": findings}))
    raise click.exceptions.Exit(0 if healthy else 1)
