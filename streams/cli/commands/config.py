from pathlib import Path

import click

from streams.cli.options import EXISTING_FILE, config_option


@click.group()
def command() -> None:
    """Validate a settings file, or list every setting."""


@command.command()
@click.argument("file", type=EXISTING_FILE, required=False)
@config_option
def check(file: Path | None, config: Path | None) -> None:
    """Validate a settings file and any LOWTIDE_* variables. A running worker reloads a changed file automatically."""
    from streams.settings.loading import find_settings_file, load_settings

    if (file := find_settings_file(file or config)) is None:
        raise click.UsageError("There is no lowtide.toml here: name the file to check.")
    settings = load_settings(file)
    click.echo(
        f"{file} is valid: policy {settings.policy}, {len(settings.queues)} queues, {len(settings.regions)} regions."
    )


@command.command()
def reference() -> None:
    """Print every setting with its default, as Markdown."""
    from streams.cli.settings_reference import render_settings_reference

    click.echo(render_settings_reference(), nl=False)
