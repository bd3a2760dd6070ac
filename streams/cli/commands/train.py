"""`lowtide train`"""

from pathlib import Path

import click

from streams.cli.history_options import HistoryLoader, check_output_path, history_options, model_option
from streams.cli.options import NEW_FILE, json_option


@click.command()
@click.argument("histories", metavar="HISTORY...", nargs=-1, required=True)
@click.option("--out", type=NEW_FILE, default="model.safetensors", show_default=True, help="The output weights file.")
@click.option("--from-scratch", is_flag=True, help="Train a new network. Otherwise the model is fine-tuned.")
@click.option("--steps", type=click.IntRange(1), help="Batches to train on. [default: 600; 5000 from scratch]")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@json_option
@model_option
@history_options
def command(
    histories: tuple[str, ...],
    out: Path,
    from_scratch: bool,
    steps: int | None,
    seed: int,
    as_json: bool,
    model: Path | None,
    reader: HistoryLoader,
) -> None:
    """Fine-tune the load model, or train one from scratch.

    Each HISTORY is a CSV or Parquet file, prometheus or influxdb. Its last fifth is the holdout on which the result is
    compared with the initial model. A GPU is used if available.
    """
    check_output_path(out, *histories)
    load_histories = [reader.load_history(history) for history in histories]
    import orjson
    from rich.console import Console
    from rich.progress import Progress

    from streams.history import Model, train

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=1) as bar:
        task = bar.add_task("Training", total=None)
        trained = train(
            *load_histories,
            base=Model.load(model),
            from_scratch=from_scratch,
            steps=steps,
            seed=seed,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    trained.model.save(out)
    if as_json:
        click.echo(orjson.dumps({"out": str(out), "version": trained.model.version, "verdict": trained.verdict}))
        return
    outcome = (
        f"Serve it with `lowtide model promote {out}`."
        if trained.verdict.wins
        else "It does not qualify for promotion."
    )
    click.echo(f"Wrote model {trained.model.version} to {out}. {trained.verdict.reason} {outcome}")
