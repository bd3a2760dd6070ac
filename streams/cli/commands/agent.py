from pathlib import Path
from typing import Any

import click

from streams.cli.key_value_options import KEY_VALUE
from streams.cli.options import EXISTING_FILE, broker_option, config_option, pool_option

DIRECTORY = click.Path(file_okay=False, path_type=Path)
MIN_LOG_BYTES = 1024


def parse_log_limit(text: str) -> int:
    from policies.contract.values import parse_bytes

    if (size := parse_bytes(text)) < MIN_LOG_BYTES:
        raise ValueError(f"{size} bytes is below the minimum of 1Ki")
    return size


def parse_address(text: str) -> str:
    import ipaddress

    return str(ipaddress.ip_address(text))


@click.command()
@click.option("--node", help="This machine's name in the pool. [default: its host name]")
@click.option("--region", default="default", show_default=True, help="The grid region that powers it, such as DE.")
@click.option("--label", "labels", type=KEY_VALUE, multiple=True, help="A label for jobs' selectors. Repeatable.")
@click.option("--cpu", metavar="CORES", help="Cores to offer. [default: all]")
@click.option("--memory", metavar="SIZE", help="Memory to offer, such as 64Gi. [default: all]")
@click.option("--gpu", type=click.IntRange(0, 63), help="GPUs to offer. [default: all that the NVIDIA driver lists]")
@click.option("--gpu-model", help="Their model, as jobs name it. [default: the driver's name]")
@click.option("--watts-idle", type=float, help="Idle power of the machine, in watts.")
@click.option("--watts-max", type=float, help="Power at full load, in watts.")
@click.option("--price-per-hour", type=float, help="Hourly price of the machine.")
@click.option("--spot", is_flag=True, help="A spot instance, which accepts only pausable jobs.")
@click.option("--run-as", metavar="USER", help="Run jobs as this user; the agent must be root. [default: its own]")
@click.option(
    "--authorized-keys",
    type=EXISTING_FILE,
    help="Public keys whose commands it runs, beside its own user's. [default: ~/.config/lowtide/authorized_keys]",
)
@click.option(
    "--operator-keys",
    type=EXISTING_FILE,
    help="Public keys that can read every job's logs. [default: ~/.config/lowtide/operator_keys]",
)
@click.option(
    "--address",
    type=parse_address,
    metavar="IP",
    help="Its address for a gang's other nodes. [default: that of its route to Kafka]",
)
@click.option(
    "--process-limit",
    type=click.IntRange(1),
    default=4096,
    show_default=True,
    help="Processes and threads that a job may have for each of its cores.",
)
@click.option(
    "--gpu-power-control",
    is_flag=True,
    help="Let the scheduler lower the power limits of slowable jobs' GPUs. Needs root.",
)
@click.option(
    "--workdir",
    type=click.Path(exists=True, file_okay=False),
    default=".",
    help="Where jobs start if the submitter's directory is absent. [default: here]",
)
@click.option(
    "--data-dir", type=DIRECTORY, help="Where it keeps logs and state. [default: under ~/.local/state/lowtide]"
)
@click.option(
    "--log-limit",
    type=parse_log_limit,
    metavar="SIZE",
    default="64Mi",
    show_default=True,
    help="Output kept for each attempt.",
)
@click.option(
    "--total-log-limit",
    type=parse_log_limit,
    metavar="SIZE",
    default="1Gi",
    show_default=True,
    help="Output kept for all attempts together.",
)
@click.option(
    "--interval", type=click.FloatRange(0.1, 60), default=10, show_default=True, help="Seconds between heartbeats."
)
@pool_option
@broker_option
@config_option
def command(
    run_as: str | None,
    authorized_keys: Path | None,
    operator_keys: Path | None,
    address: str | None,
    process_limit: int,
    gpu_power_control: bool,
    log_limit: int,
    total_log_limit: int,
    workdir: str,
    data_dir: Path | None,
    interval: float,
    broker: str | None,
    config: Path | None,
    **fields: Any,
) -> None:
    """Join this machine to a pool and run the commands placed on it.

    It runs only commands signed by its own user's key or an authorized key. On a broker with a login and with no
    authorized-keys file, the broker's ACLs decide instead.
    """
    import os
    import resource
    import socket
    from contextlib import suppress
    from urllib.parse import quote

    from policies.contract.convert import convert_value
    from policies.contract.events import NodeUp
    from policies.contract.values import format_bytes
    from policies.errors import LowtideError
    from streams.client.signing import get_config_directory, get_key_path
    from streams.executors.executor_client import run_executor_process, run_with_reconnect
    from streams.executors.host.agent import HostAgent
    from streams.executors.host.authorization import CommandAuthorizer, TrustedKeys
    from streams.executors.host.cgroups import discover_hierarchies
    from streams.executors.host.command import ProcessSpecBuilder
    from streams.executors.host.limits import ResourceLimiter, discover_topology
    from streams.executors.host.machine import HostResources
    from streams.executors.host.rendezvous import Rendezvous, discover_address
    from streams.settings.loading import load_settings

    kafka = load_settings(config, {"kafka.broker": broker}).kafka
    machine = HostResources()
    overrides = {name: value for name, value in fields.items() if value is not None} | {
        "labels": dict(fields["labels"])
    }
    try:
        spec = convert_value({"time": 0, "node": socket.gethostname()} | machine.get_capacity() | overrides, NodeUp)
    except ValueError as error:
        raise LowtideError(f"Bad flag: {error}") from None
    state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    data_directory = data_dir or state_home / "lowtide" / quote(f"{spec.pool}@{spec.node}", safe="@")
    launcher = ProcessSpecBuilder(
        Path(workdir), machine.select_devices(spec.gpu), run_as, min(log_limit, total_log_limit)
    )
    keys_path = (authorized_keys or get_config_directory() / "authorized_keys").absolute()
    has_login = bool(kafka.sasl or (kafka.tls and kafka.tls.cert_file))
    trusted_keys = TrustedKeys(get_key_path(), keys_path, run_as) if keys_path.exists() or not has_login else None
    operator_keys = (operator_keys or get_config_directory() / "operator_keys").absolute()
    authorizer = CommandAuthorizer(trusted_keys, get_key_path(), operator_keys)
    limiter = ResourceLimiter(discover_hierarchies(), discover_topology(spec.cpu, machine.gpus), process_limit)
    rendezvous = Rendezvous(address or discover_address(kafka.servers[0]))
    agent = HostAgent(
        spec,
        machine,
        launcher,
        data_directory,
        interval,
        authorizer,
        total_log_limit,
        limiter,
        rendezvous,
        gpu_power_control,
    )
    # Each running attempt needs a socket. Jobs keep the original limit, since their fork server has already started.
    with suppress(ValueError):  # macOS refuses its unlimited hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gpu_count = agent.refresh_gpus()
    click.echo(
        f"Offering {spec.cpu:g} cores, {format_bytes(spec.memory)} and {gpu_count} GPUs. Logs go in {data_directory}."
    )
    click.echo(limiter.describe_enforcement())
    if gpu_power_control and not has_login:
        click.echo("Whoever can write to Kafka can slow the GPU jobs here, within the range.")
    if trusted_keys is None:
        click.echo(f"Whoever Kafka lets submit jobs can run commands here. To require signatures, create {keys_path}.")
    if os.geteuid() == 0 and run_as is None:
        jobs = "Jobs signed by root's own key" if trusted_keys else "Jobs"
        click.echo(f"{jobs} will run as root: give --run-as USER to change that.", err=True)
    run_executor_process(
        lambda stopping: run_with_reconnect(kafka, spec.pool, lambda link: agent.run_session(link, stopping))
    )
