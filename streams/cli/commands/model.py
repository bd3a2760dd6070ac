"""`lowtide model`"""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from policies.errors import LowtideError
from streams.cli.options import EXISTING_FILE, broker_option, config_option, json_option, url_option

if TYPE_CHECKING:
    from streams.worker.forecast.models.registry import ModelRegistry

EVALUATION_TIMEOUT_SECONDS = 600


@click.group()
def command() -> None:
    """Inspect, promote or roll back the load model."""


def _run_with_registry(
    broker: str | None, config: Path | None, action: Callable[["ModelRegistry", Any], Awaitable[None]]
) -> None:
    import asyncio

    from streams.settings.loading import load_settings
    from streams.worker.forecast.models.registry import open_registry

    async def run_action() -> None:
        async with open_registry(load_settings(config, {"kafka.broker": broker}).kafka) as (registry, consumer):
            await action(registry, consumer)

    asyncio.run(run_action())


def _print_result(body: Any, as_json: bool, headings: tuple[str, ...], rows: list[tuple[Any, ...]]) -> None:
    import orjson
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from streams.runtime.text import escape_control_characters

    if as_json:
        click.echo(orjson.dumps(body))
        return
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    Console().print(table)


@command.command("list")
@broker_option
@config_option
@json_option
def list_models(broker: str | None, config: Path | None, as_json: bool) -> None:
    """List the serving model, and recent candidates with their evaluation results."""
    from streams.worker.forecast.models.registry import list_models

    async def print_models(registry: "ModelRegistry", _: Any) -> None:
        models = list_models(registry)
        rows = [
            (model["version"], model["state"], model["time"] or "", model["source"], model["reason"])
            for model in models
        ]
        _print_result({"models": models}, as_json, ("version", "state", "since", "source", "reason"), rows)

    _run_with_registry(broker, config, print_models)


@command.command()
@click.argument("weights", type=EXISTING_FILE)
@click.option("--force", is_flag=True, help="Serve it without evaluation.")
@broker_option
@config_option
def promote(weights: Path, force: bool, broker: str | None, config: Path | None) -> None:
    """Submit WEIGHTS from `lowtide train` as a candidate. Workers serve it if its holdout loss is lower."""
    import asyncio

    from forecasting.load.model import Model
    from streams.worker.forecast.models.registry import ModelEntry

    model = Model.load(weights)

    async def submit_candidate(registry: "ModelRegistry", consumer: Any) -> None:
        if registry.serving_version == model.version:
            click.echo(f"Model {model.version} already serves.")
            return
        reason = "Forced, without evaluation." if force else "Waiting for evaluation by a worker."
        entry = ModelEntry(model.version, "accepted" if force else "candidate", time.time(), "operator", reason)
        await registry.write_entries(entry, weights=model.weights)
        deadline = time.monotonic() + EVALUATION_TIMEOUT_SECONDS
        if not force:
            click.echo("Waiting for a worker to evaluate it. Ctrl-C leaves it a candidate.", err=True)
        while entry.state == "candidate":
            if time.monotonic() > deadline:
                raise LowtideError("No worker has evaluated it yet. `lowtide model list` will show the result.")
            await asyncio.sleep(0.5)
            await registry.read_to_end(consumer)
            entry = registry.entries[model.version]
        if entry.state != "accepted":
            raise LowtideError(f"Model {model.version} is refused. {entry.reason}")
        click.echo(f"Model {model.version} now serves. {entry.reason}")

    _run_with_registry(broker, config, submit_candidate)


@command.command()
@click.option("--to", "target", metavar="VERSION", help="An accepted version, or `shipped`. [default: the one before]")
@broker_option
@config_option
def rollback(target: str | None, broker: str | None, config: Path | None) -> None:
    """Roll all workers back to an earlier model."""
    from msgspec.structs import replace

    from streams.worker.forecast.models.registry import BUNDLED_VERSION

    async def roll_back_registry(registry: "ModelRegistry", _: Any) -> None:
        versions = [BUNDLED_VERSION, *(entry.version for entry in registry.accepted_entries)]
        if len(versions) == 1:
            raise LowtideError("The shipped model serves, so there is nothing to roll back.")
        if (target_version := target or versions[-2]) not in versions[:-1]:
            raise LowtideError(f"--to must be one of: {', '.join(versions[:-1])}.")
        reverted_entries = registry.accepted_entries[versions.index(target_version) :]
        await registry.write_entries(
            *(replace(entry, state="rolled-back", time=time.time()) for entry in reverted_entries)
        )
        click.echo(f"Rolled back from {versions[-1]} to {target_version}.")

    _run_with_registry(broker, config, roll_back_registry)


@command.command()
@click.argument("node", required=False)
@url_option
@json_option
def accuracy(node: str | None, url: str, as_json: bool) -> None:
    """Show the errors of the network and the baselines over about a day, for the fleet or one NODE."""
    from urllib.parse import quote

    from streams.http.client import get_json

    def format_value(value: float | None, format_spec: str) -> str:
        return "-" if value is None else format(value, format_spec)

    body = get_json(url, f"/accuracy/{quote(node, safe='')}" if node else "/accuracy")
    rows = [
        (
            metric,
            report["series"],
            *(format_value(report["mae"][model], ".3g") for model in ("hybrid", "ses", "last-value")),
            *(format_value(report[share], ".1%") for share in ("in_band", "above_peak")),
            report["drifting"] + report["anomalous"],
        )
        for metric, report in body["metrics"].items()
    ]
    headings = ("metric", "series", "MAE hybrid", "ses", "last-value", "in band", "over peak", "flags")
    _print_result(body, as_json, headings, rows)


@command.command()
@click.argument("node")
@click.option("--metric", default="", help="[default: cpu, or else the node's first]")
@url_option
@json_option
def explain(node: str, metric: str, url: str, as_json: bool) -> None:
    """Show which parts of NODE's history contribute to its forecast."""
    from urllib.parse import quote

    from streams.http.client import get_json

    body = get_json(url, f"/accuracy/{quote(node, safe='')}", metric=metric)
    if not body["leaned_on"] and not as_json:
        click.echo("A fallback serves this series for now, from its newest samples alone.")
        return
    rows = [
        (f"{source['share']:.0%}", source["name"], len(source["spans"]), source["spans"][0][0])
        for source in body["leaned_on"]
    ]
    _print_result(body, as_json, ("share", "source", "stretches", "back to"), rows)
