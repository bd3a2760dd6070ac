from pathlib import Path

import click

from streams.cli.options import broker_option, config_option, json_option

MAX_FINDINGS_SHOWN = 20


@click.group()
def command() -> None:
    """Verify the hash chain of the decisions."""


@command.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--head", "heads", metavar="HASH", multiple=True, help="A recorded hash that the chain must contain.")
@click.option("--partial", is_flag=True, help="The file may begin after a pool's first decision.")
@broker_option
@config_option
@json_option
def verify(
    file: str | None, heads: tuple[str, ...], partial: bool, broker: str | None, config: Path | None, as_json: bool
) -> None:
    """Detect modified, missing or reordered decisions in FILE, or in the topic. Exits with 1 if there are any."""
    import asyncio
    import json

    from policies.errors import LowtideError
    from streams.formats.audit.sources import read_file, read_topic
    from streams.formats.audit.verify import HashChainVerifier
    from streams.runtime.text import escape_control_characters, format_table
    from streams.settings.loading import load_settings

    if file and broker:
        raise click.UsageError("Give a FILE or --broker, not both.")
    settings = load_settings(config, {"kafka.broker": broker})
    verifier = HashChainVerifier(settings.audit, (head.strip().lower() for head in heads))
    if file:
        with click.open_file(file, encoding="utf-8-sig", errors="replace") as lines:
            read_file(lines, verifier)
    else:
        partial |= asyncio.run(read_topic(settings.kafka, verifier))
    report = verifier.build_report(partial)
    if not report["records"] and not heads:
        raise LowtideError(f"{file or 'The topic'} holds no decision to verify.")
    if as_json:
        click.echo(json.dumps(report))
    else:
        findings = report["findings"][:MAX_FINDINGS_SHOWN]
        output_lines = [
            escape_control_characters("{kind}: {where}: {what}".format_map(finding)) for finding in findings
        ]
        for rows in filter(None, (report["pools"], report["made_by"])):
            output_lines += [
                *[""] * bool(output_lines),
                *format_table(list(rows[0]), ([*map(str, row.values())] for row in rows)),
            ]
        summary = "the chain is whole" if report["ok"] else f"{report['problems']:,} problems"
        click.echo("\n".join([*output_lines, "", f"Read {report['records']:,} records: {summary}."]))
    if not report["ok"]:
        raise SystemExit(1)


@command.command()
@config_option
def settings(config: Path | None) -> None:
    """Print the settings digest that decisions reference, and the values that it covers, as JSON."""
    import json

    from policies.settings.policy import build_canary_settings, compute_digest, get_policy_values
    from streams.settings.loading import load_settings

    loaded = load_settings(config)
    canary = {"canary": compute_digest(get_policy_values(build_canary_settings(loaded)))} if loaded.canary else {}
    values = get_policy_values(loaded)
    click.echo(json.dumps({"settings": compute_digest(values), **canary, "values": values}, indent=2))
