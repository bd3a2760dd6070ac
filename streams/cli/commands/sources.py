"""`lowtide sources`"""

import json
from collections.abc import Iterator
from typing import Any

import click

from streams.cli.options import json_option, url_option


@click.command()
@url_option
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True, help="Hosts in each list.")
@json_option
def command(url: str, limit: int, as_json: bool) -> None:
    """Show connector status, host problems and dropped samples."""
    from streams.http.client import get_json
    from streams.runtime.text import escape_control_characters

    report = get_json(url, "/sources", limit=str(limit))
    lines = [*_format_connectors(report), *_format_hosts(report), *_format_dropped_samples(report)]
    click.echo(json.dumps(report) if as_json else "\n".join(map(escape_control_characters, lines)))


def _format_connectors(report: dict[str, Any]) -> Iterator[str]:
    for connector in report["connectors"]:
        state = f"{connector['sent']:,} sent" if connector["succeeded"] else "nothing yet"
        until = f", values until {connector['until']}" if connector["until"] else ""
        yield f"{connector['name']} ({connector['source']}): {'FAILING' if connector['problem'] else state}{until}"
        yield from (f"  {text}" for text in (connector["problem"], connector["notice"]) if text)
    for topic in report["missing_topics"]:
        yield f"The topic {topic} does not exist, or Lowtide may not read it."
    for entry in report.get("unrecognized_topics", ()):
        yield f"Topic {entry['topic']}: {entry['notice']}"


def _format_hosts(report: dict[str, Any]) -> Iterator[str]:
    counts = report["counts"]
    yield f"Hosts with metrics: {counts['hosts']:,}. Registered nodes: {counts['nodes']:,}."
    unmatched = [
        host_entry["host"] + (f" (is it {host_entry['similar_node']}?)" if host_entry["similar_node"] else "")
        for host_entry in report["unmatched"]
    ]
    stale = [f"{host_entry['host']} (last at {host_entry['seen']})" for host_entry in report["stale"]]
    for key, title, rows in (
        ("unmatched", "Hosts that match no node; see `connectors.host_pattern` and `connectors.hosts`", unmatched),
        ("stale", "Stale hosts", stale),
        ("without_metrics", "Nodes without metrics", report["without_metrics"]),
    ):
        if rows:
            yield f"{title} ({counts[key]:,}):"
            yield from (f"  {row}" for row in rows)


def _format_dropped_samples(report: dict[str, Any]) -> Iterator[str]:
    for drop in report["dropped"]:
        yield f"Dropped {drop['samples']:,}: {drop['meaning']}."
        yield "  " + ", ".join(f"{host} ({count:,})" for host, count in drop["hosts"].items())
