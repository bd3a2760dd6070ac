"""The entry point. A command's module is imported only when it is needed."""

import importlib
import keyword
from typing import Any

import click

from policies.errors import LowtideError
from streams.runtime.installation import describe_missing_dependency

COMMAND_GROUPS = {
    "Get started": ("demo", "doctor", "config", "completion"),
    "Submit and manage jobs": (
        "submit",
        "wait",
        "logs",
        "explain",
        "resubmit",
        "update",
        "cancel",
        "schedule",
        "watch",
    ),
    "Inspect a pool": ("jobs", "nodes", "queues", "report", "sources"),
    "Run services": ("serve", "agent", "kubernetes", "slurm", "kafka"),
    "Administer": ("drain", "resume", "switch", "acls", "audit", "schema"),
    "Evaluate and tune policies": ("import", "record", "simulate", "shadow", "canary", "tune", "learn"),
    "Forecast load": ("forecast", "backtest", "train", "federate", "model", "export"),
}
"""Command names by their section in `--help`."""


class LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(name for names in COMMAND_GROUPS.values() for name in names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _import_command(cmd_name) if cmd_name in self.list_commands(ctx) else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, self.list_commands(ctx)))
        help_width = formatter.width - name_width - 4  # the indent and the column gap
        for title, names in COMMAND_GROUPS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(name_width), _import_command(name).get_short_help_str(help_width)) for name in names]
                )

    def invoke(self, ctx: click.Context) -> Any:
        from forecasting.errors import ForecastError

        try:
            return super().invoke(ctx)
        except (LowtideError, ForecastError) as error:
            raise click.ClickException(str(error)) from None
        except ModuleNotFoundError as error:
            if message := describe_missing_dependency(f"`lowtide {ctx.invoked_subcommand}`", error):
                raise click.ClickException(message) from None
            raise
        except OSError as error:
            if error.filename is None:
                raise
            raise click.ClickException(f"{error.filename}: {error.strerror}.") from None


def _import_command(name: str) -> click.Command:
    module_name = f"{name}_" if keyword.iskeyword(name) else name
    command: click.Command = importlib.import_module(f"streams.cli.commands.{module_name}").command
    command.name = name
    return command


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="lowtide")
def main() -> None:
    """A carbon- and price-aware scheduler for batch and GPU work. Start with `lowtide demo`."""
