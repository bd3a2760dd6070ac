"""`lowtide export`"""

from pathlib import Path

import click

from streams.cli.history_options import model_option
from streams.cli.options import NEW_FILE


@click.command()
@click.option("--out", type=NEW_FILE, default="model.onnx", show_default=True, help="The output file.")
@model_option
def command(out: Path, model: Path | None) -> None:
    """Export the load model as ONNX."""
    from streams.history import Model, export

    loaded = Model.load(model)
    export(out, loaded)
    click.echo(f"Wrote model {loaded.version} to {out}.")
