import signal
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

import click

from tests.drills.deployment import DrillDeployment
from tests.drills.drills import BROKER_COUNTS, DRILLS, run_drill


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(DRILLS)), metavar="[DRILL]...")
@click.option("--seed", default=0, help="Seed for jobs, target workers and malformed records.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="A directory for the logs.")
def main(names: tuple[str, ...], seed: int, keep: Path | None) -> None:
    """Run the named drills, or all of them, and stop at the first invariant violation."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped too
    for broker_count, group in groupby(names or DRILLS, lambda name: BROKER_COUNTS.get(name, 1)):
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            DrillDeployment(Path(tempfile.mkdtemp(dir=keep or temporary_directory)), seed, broker_count) as deployment,
        ):
            for name in group:
                start_time = time.monotonic()
                violations = run_drill(name, deployment)
                duplicate_count = len(deployment.load_generator.decisions.values) - len(
                    {decision["id"] for decision in deployment.load_generator.decisions.values}
                )
                totals = f"{len(deployment.load_generator.jobs):,} jobs and {duplicate_count} repeated ids so far"
                print(
                    f"{name:<28}{'BROKEN' if violations else 'ok':<8}{time.monotonic() - start_time:4.0f} s  {totals}",
                    flush=True,
                )
                if violations:
                    sys.exit("\n".join(violations[:20]))


main()
