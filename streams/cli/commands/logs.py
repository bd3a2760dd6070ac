import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streams.cli.completion import build_completer
from streams.cli.options import broker_option, config_option, pool_option

if TYPE_CHECKING:
    from streams.client.logs import LogChunk
    from streams.settings.kafka import KafkaSettings


@click.command()
@click.argument("job", shell_complete=build_completer("job", order="newest"))
@click.option("--follow", "-f", is_flag=True, help="Print new output until the job ends.")
@click.option("--attempt", type=click.IntRange(1), help="Only this attempt. [default: all]")
@click.option("--replica", type=click.IntRange(0), help="Only this replica of a gang. [default: all]")
@pool_option
@broker_option
@config_option
def command(job: str, pool: str, broker: str | None, config: Path | None, **options: Any) -> None:
    """Print the output of a job, an array or a task.

    The job's stdout goes to stdout, and its stderr to stderr. Only its owner's and operators' keys can read them.
    """
    from streams.runtime.signals import run_interruptible, stop_on_signal
    from streams.settings.loading import load_settings

    kafka = load_settings(config, {"kafka.broker": broker}).kafka
    with stop_on_signal():
        if not run_interruptible(print_logs(kafka, pool, job, **options)):
            click.echo("There is no output so far. Only commands that agents run have logs.", err=True)


async def print_logs(kafka: "KafkaSettings", pool: str, job: str, **options: Any) -> bool:
    """Print the chunks of `read_logs` with these `options`, and return whether there were any."""
    from contextlib import aclosing

    from streams.client.logs import read_logs

    printer = LogPrinter(job, has_replica_labels=options.get("replica") is None)
    async with aclosing(read_logs(kafka, pool, job, **options)) as chunks:
        async for chunk in chunks:
            printer.print_chunk(chunk)
    return printer.has_printed


class LogPrinter:
    """Writes chunks unchanged, except that the lines of an array's tasks or a gang's replicas get a label."""

    def __init__(self, job: str, has_replica_labels: bool = True) -> None:
        self._job, self._has_replica_labels = job, has_replica_labels
        self._attempts: dict[str, int] = {}  # the latest that was printed, by job id
        self._unterminated_labels: dict[str, bytes] = {}  # of the last line, by stream, if it has no newline yet

    @property
    def has_printed(self) -> bool:
        return bool(self._attempts)

    def print_chunk(self, chunk: "LogChunk") -> None:
        from streams.runtime.text import escape_control_characters

        if chunk.attempt > self._attempts.setdefault(chunk.job, 1):
            self._attempts[chunk.job] = chunk.attempt
            click.echo(f"lowtide: attempt {chunk.attempt} of {escape_control_characters(chunk.job)}:", err=True)
        names = [escape_control_characters(chunk.job)] * (chunk.job != self._job)
        names += [f"replica {chunk.replica}"] * (self._has_replica_labels and chunk.replicas > 1)
        data = self._add_labels(chunk, f"[{' '.join(names)}] ".encode()) if names else chunk.data
        output = sys.stdout if chunk.stream == "stdout" else sys.stderr
        output.flush()
        output.buffer.write(data)
        output.buffer.flush()

    def _add_labels(self, chunk: "LogChunk", label: bytes) -> bytes:
        previous_label = self._unterminated_labels.pop(chunk.stream, None)
        prefix = b"" if previous_label == label else b"\n" + label if previous_label else label
        if not chunk.data.endswith(b"\n"):
            self._unterminated_labels[chunk.stream] = label
        return prefix + chunk.data[:-1].replace(b"\n", b"\n" + label) + chunk.data[-1:]
