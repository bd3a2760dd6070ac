from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import click

from streams.cli.extras import require_extra
from streams.cli.key_value_options import KEY_VALUE
from streams.cli.options import broker_option, config_option, json_option, pool_option

Command = TypeVar("Command", bound=Callable[..., Any])
Pairs = tuple[tuple[str, str], ...]


def cluster_options(function: Command) -> Command:
    options = [
        click.option(
            "--kubeconfig", envvar="KUBECONFIG", help="[default: the pod's service account, else ~/.kube/config]"
        ),
        click.option("--context", help="The kubeconfig's context. [default: its current one]"),
        click.option("--region", envvar="LOWTIDE_REGION", help="The grid region of nodes that nothing else gives one."),
        click.option(
            "--region-map",
            "regions",
            type=KEY_VALUE,
            multiple=True,
            envvar="LOWTIDE_REGION_MAP",
            help="A cloud region's grid region, such as eu-central-1=DE. Repeatable.",
        ),
    ]
    for option in reversed(options):
        function = option(function)
    return function


@click.group(invoke_without_command=True)
@click.option(
    "--mode",
    type=click.Choice(["bind", "gate", "observe"]),
    default="bind",
    show_default=True,
    help="observe: only report annotated pods, for `serve --shadow`. gate: lift the gate `lowtide/hold`. "
    "bind: also bind and evict pods with `schedulerName: lowtide`.",
)
@click.option("--cluster", help="A name to put before its nodes' names, when several clusters share a pool.")
@cluster_options
@click.option(
    "--tier", "tiers", type=KEY_VALUE, multiple=True, help="A priority class's tier, such as urgent=gold. Repeatable."
)
@click.option("--namespace-queues", is_flag=True, help="Put each pod in the queue named after its namespace.")
@click.option(
    "--interval", type=click.FloatRange(0.1, 60), default=30, show_default=True, help="Seconds between heartbeats."
)
@pool_option
@broker_option
@config_option
def command(
    mode: str,
    cluster: str | None,
    kubeconfig: str | None,
    context: str | None,
    region: str | None,
    regions: Pairs,
    tiers: Pairs,
    namespace_queues: bool,
    interval: float,
    pool: str,
    broker: str | None,
    config: Path | None,
) -> None:
    """Schedule a Kubernetes cluster's pods."""
    import asyncio
    import re

    from policies.contract.events import TIERS, Tier

    require_extra("kubernetes", "kubernetes_asyncio", "cel")
    click_context = click.get_current_context()
    if click_context.invoked_subcommand:
        # The subcommand would ignore these flags, and `release` would act on the wrong cluster.
        for name in click_context.params:
            if click_context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
                raise click.UsageError(f"Write the flags after `{click_context.invoked_subcommand}`.")
        return
    if cluster is not None and not re.fullmatch("[a-z0-9-]{1,63}", cluster):
        raise click.BadParameter("use 1 to 63 lowercase letters, digits and dashes", param_hint="--cluster")
    if any(tier not in TIERS for _, tier in tiers):
        raise click.BadParameter(f"a tier is one of {', '.join(TIERS)}", param_hint="--tier")

    from streams.executors.executor_client import run_executor_process
    from streams.executors.kubernetes.api import open_kubernetes_client
    from streams.executors.kubernetes.naming import ClusterMapping
    from streams.executors.kubernetes.service import fetch_cluster_id, run_executor, run_observer
    from streams.settings.loading import load_settings

    settings = load_settings(config, {"kafka.broker": broker})

    async def run_service(stopping: asyncio.Event) -> None:
        async with open_kubernetes_client(kubeconfig, context) as api:
            naming = ClusterMapping(
                cluster=cluster or await fetch_cluster_id(api),
                prefix_nodes=cluster is not None,
                binds_pods=mode != "gate",
                region=region,
                regions=dict(regions),
                tiers=cast(dict[str, Tier], dict(tiers)),
                namespace_queues=namespace_queues,
            )
            arguments = api, naming, settings.kafka, pool, interval, stopping
            if mode == "observe":
                await run_observer(*arguments)
            else:
                await run_executor(*arguments, settings.connectors.prometheus)

    run_executor_process(run_service)


@command.command()
@cluster_options
@click.option("--namespace", help="Only this namespace. [default: all]")
@click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
@json_option
def release(
    kubeconfig: str | None,
    context: str | None,
    region: str | None,
    regions: Pairs,
    namespace: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Release every gated pod, without Kafka or a worker. Exits with 1 if any pod could not be released."""
    import asyncio

    import orjson

    from streams.executors.kubernetes import release as releasing
    from streams.executors.kubernetes.api import open_kubernetes_client
    from streams.executors.kubernetes.naming import ClusterMapping

    async def release_pods() -> list[releasing.ReleaseResult]:
        async with open_kubernetes_client(kubeconfig, context) as api:
            return await releasing.release_pods(
                api, ClusterMapping(cluster="", region=region, regions=dict(regions)), namespace, dry_run
            )

    outcomes = asyncio.run(release_pods())
    failed_count = sum(not outcome.released for outcome in outcomes)
    if as_json:
        click.echo(orjson.dumps([outcome._asdict() for outcome in outcomes]))
    else:
        for pod, released, detail in outcomes:
            click.echo(f"{pod}: {detail}" if released else f"{pod}: still held: {detail}")
        click.echo(
            f"{len(outcomes) - failed_count} pods {'would be ' if dry_run else ''}released, {failed_count} still held."
        )
    if failed_count:
        raise SystemExit(1)
