"""The options that describe or select jobs, shared by several commands."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from streams.cli.completion import build_completer

F = TypeVar("F", bound=Callable[..., Any])
COMMAND_META_KEY = "lowtide.command"

_JOB_OPTIONS: dict[str, dict[str, Any]] = {
    "--job": {"metavar": "ID", "help": "The job's id. [default: a new one]"},
    "--cpu": {"metavar": "CORES", "help": "Such as 2 or 500m. A new job has 1."},
    "--memory": {"metavar": "BYTES", "help": "Such as 32Gi."},
    "--gpu": {"type": float, "help": "Whole GPUs, or a share of one."},
    "--gpu-model gpu_models": {"multiple": True, "metavar": "MODEL", "help": "A GPU model that it can run on."},
    "--replicas": {"type": int, "help": "The size of a gang."},
    "--array": {"type": int, "metavar": "COUNT", "help": "Run COUNT tasks, each with its LOWTIDE_ARRAY_INDEX."},
    "--max-running": {"type": int, "metavar": "N", "help": "The most tasks of the array that run at once."},
    "--runtime": {"metavar": "DURATION", "help": "How long it runs, such as 2h. A deadline needs it to save carbon."},
    "--time-limit": {"metavar": "DURATION", "help": "Stop and fail an attempt that runs longer."},
    "--grace": {"metavar": "DURATION", "help": "The time between SIGTERM and SIGKILL. [default: the pool's]"},
    "--start-after": {"metavar": "WHEN", "help": "Start no earlier than this time, or this duration from now."},
    "--deadline": {"metavar": "WHEN", "help": "Finish by this time, or within this duration."},
    "--max-delay": {"metavar": "DURATION", "help": "Start within this duration."},
    "--give-up-after": {"metavar": "DURATION", "help": "Reject it if it has not started by then."},
    "--pausable/--no-pausable": {"default": None, "help": "It checkpoints, so it may be paused or moved."},
    "--slowable/--no-slowable": {
        "default": None,
        "help": "It may run under a GPU power limit. [default: if it has a deadline]",
    },
    "--retries": {"type": int, "help": "How often it may run again after a failure."},
    "--region regions": {"multiple": True, "metavar": "REGION", "help": "A region in which it may run."},
    "--home": {"metavar": "REGION", "help": "Where its data is."},
    "--selector": {"multiple": True, "metavar": "LABEL=VALUE", "help": "A label that its nodes must have."},
    "--after": {"multiple": True, "metavar": "ID", "help": "A job that must finish first."},
    "--after-any": {"multiple": True, "metavar": "ID", "help": "A job that must end first, with any outcome."},
    "--after-failure": {"multiple": True, "metavar": "ID", "help": "A job that must fail first."},
    "--watts": {"type": float, "help": "Its power per replica, in watts. [default: modelled]"},
    "--queue": {"help": "Its queue, such as ml/vision."},
    "--tier": {"type": click.Choice(["gold", "silver", "bronze"])},
    "--priority": {"type": int},
    "--traceparent": {"metavar": "W3C", "help": "A trace context, carried on to its decisions."},
    "--name": {"help": "Shared by similar jobs, whose runtimes predict each other's. [default: by command]"},
    "--user": {"help": "The job's owner. [default: for a command, your login name]"},
    "--env": {"multiple": True, "metavar": "NAME[=VALUE]", "help": "A variable for the command; NAME copies yours."},
    "--cwd": {"metavar": "DIR", "help": "The working directory on the node. [default: yours, if the node has it]"},
    "--shell": {"is_flag": True, "default": None, "help": "Run the command through a shell."},
}
_MATCH_OPTIONS: dict[str, dict[str, Any]] = {
    "--queue": {"shell_complete": build_completer("queue"), "help": "Jobs in this queue and those below it."},
    "--user": {"help": "Jobs of this user."},
    "--name": {"help": "Jobs with this name."},
    "--pattern": {"metavar": "GLOB", "help": "Jobs whose id matches this pattern, such as 'sweep-*'."},
}

wait_option = click.option("--wait", is_flag=True, help="Stream the job's output, and exit with its status.")


class JobCommand(click.Command):
    """A command whose arguments after `--` are a job's command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta[COMMAND_META_KEY] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def get_command_args() -> list[str]:
    """Return the arguments after `--` of the current JobCommand."""
    command_args: list[str] = click.get_current_context().meta[COMMAND_META_KEY]
    return command_args


def job_options(*excluded_names: str) -> Callable[[F], F]:
    """Return a decorator that adds the options for a job's fields, except `excluded_names`."""
    return lambda command: _add_options(
        command, {names: settings for names, settings in _JOB_OPTIONS.items() if names not in excluded_names}
    )


def match_options(command: F) -> F:
    return _add_options(command, _MATCH_OPTIONS)


def get_match(jobs: tuple[str, ...], filters: dict[str, str | None]) -> dict[str, str]:
    """Return the given `match_options`. Raises UsageError unless exactly one of them and `jobs` is non-empty."""
    if bool(match := select_given_flags(filters)) == bool(jobs):
        raise click.UsageError("Give either job ids, or filters: --queue, --user, --name or --pattern.")
    return match


def select_given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and value != ()}


def _add_options(command: F, options: dict[str, dict[str, Any]]) -> F:
    for names, settings in reversed(options.items()):
        command = click.option(*names.split(), **settings)(command)
    return command
