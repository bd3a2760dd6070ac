"""Time and memory of each command that reads files, on synthetic input of a typical size and ten times that.

python -m benchmarks.commands [--jobs 2000] [--series 100]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import pandas as pd

from benchmarks.live.bench import print_table

START_TIME = pd.Timestamp("2026-03-02")
JOBS_PER_DAY = 500
SACCT_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S"
# A child's peak RSS starts at its parent's, so a small intermediate process launches each command.
LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
COMMANDS = (
    "lowtide --help",
    "lowtide config check",
    "lowtide schema events",
    "lowtide import jobs.txt --grid grid.csv --out events.jsonl",
    "lowtide simulate events.jsonl --out decisions.jsonl",
    "lowtide simulate events.jsonl --policy easy --report page.html",
    "lowtide audit verify decisions.jsonl",
    "lowtide forecast history.csv --out forecast.csv",
    "lowtide forecast history.parquet --out forecast.parquet",
    "lowtide backtest history.parquet --metric cpu",
    "lowtide export --out model.onnx",
    "python explain.py",
)


def write_jobs(directory: Path, job_count: int, rng: np.random.Generator) -> None:
    """Write a Slurm log of `job_count` jobs, and grid values for the same period, to `directory`."""
    days = job_count / JOBS_PER_DAY
    submit = START_TIME + pd.to_timedelta(np.sort(rng.uniform(0, days * 86400, job_count)).round(), "s")
    elapsed = rng.lognormal(7.5, 1.3, job_count).clip(5, 86400).astype(int)
    tres = [f"cpu={cores},mem={4 * cores}G,node=1" for cores in rng.choice([1, 2, 4, 8, 16, 32], job_count)]
    log = {
        "JobID": range(1, job_count + 1),
        "User": [f"user{index}" for index in rng.integers(40, size=job_count)],
        "State": "COMPLETED",
    }
    log |= dict.fromkeys(("Submit", "Start"), submit.strftime(SACCT_TIME_FORMAT))
    log |= {"End": (submit + pd.to_timedelta(elapsed, "s")).strftime(SACCT_TIME_FORMAT), "ElapsedRaw": elapsed}
    log |= {"TimelimitRaw": elapsed // 30 + 10, "NNodes": 1, "ReqTRES": tres, "AllocTRES": tres}
    pd.DataFrame(log).to_csv(directory / "jobs.txt", sep="|", index=False)
    hours = np.arange(-14 * 24, (days + 3) * 24)
    wave = np.sin(2 * np.pi * hours / 24) + rng.normal(0, 0.2, len(hours))
    grid = {"time": START_TIME + pd.to_timedelta(hours, "h"), "carbon": 350 + 120 * wave, "price": 80 + 30 * wave}
    pd.DataFrame(grid).to_csv(directory / "grid.csv", index=False)


def write_history(directory: Path, series_count: int, rng: np.random.Generator) -> None:
    """Write two days of per-minute CPU samples for `series_count` nodes to `directory`."""
    minutes = np.arange(2 * 1440)
    wave = np.sin(2 * np.pi * (minutes / 1440 + rng.random((series_count, 1))))
    cpu = (0.4 + 0.2 * wave + rng.normal(0, 0.05, wave.shape)).clip(0, 1).round(4).ravel()
    names = np.repeat([f"node{index}" for index in range(series_count)], len(minutes))
    times = START_TIME + pd.to_timedelta(minutes, "min")
    frame = pd.DataFrame({"unique_id": names, "ds": np.tile(times, series_count), "cpu": cpu})
    frame.to_csv(directory / "history.csv", index=False)
    frame.to_parquet(directory / "history.parquet")
    (directory / "explain.py").write_text("from streams.history import explain\nexplain('history.parquet')")


def measure_command(command: str, directory: Path) -> tuple[float, float]:
    """Run `command` in `directory`, and return its wall time in seconds and its peak RSS in MB."""
    program, *arguments = command.split()
    start_time = time.perf_counter()
    launch = [sys.executable, "-c", LAUNCHER, Path(sys.executable).with_name(program), *arguments]
    peak = subprocess.run(launch, cwd=directory, stdout=subprocess.PIPE, check=True).stdout
    return time.perf_counter() - start_time, int(peak) / 1000


@click.command(help=__doc__)
@click.option("--jobs", default=2_000)
@click.option("--series", default=100)
def main(jobs: int, series: int) -> None:
    rows: dict[str, list[float]] = {command: [] for command in COMMANDS}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            directory, rng = Path(name), np.random.default_rng(scale)
            (directory / "lowtide.toml").write_text(
                "".join(f"[regions.r{index}]\npue = 1.2\n" for index in range(20 * scale))
            )
            write_jobs(directory, jobs * scale, rng)
            write_history(directory, series * scale, rng)
            for command, row in rows.items():
                row += measure_command(command, directory)
    print_table(("command", "s", "MB", "10x: s", "10x: MB"), [(command, *row) for command, row in rows.items()])


if __name__ == "__main__":
    main()
