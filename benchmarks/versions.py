"""Runs a measurement on this checkout and on a released one in turn, and prints the medians and their ratios."""

import argparse
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.tables import print_table

Figures = Mapping[str, float]
"""The results of one run, by title."""


class Version(NamedTuple):
    name: str
    directory: Path
    python: Path

    @property
    def command(self) -> list[str]:
        """The arguments that start this version's `lowtide` command, in any working directory."""
        return [str(self.python), "-P", "-m", "streams.cli"]

    @property
    def environment(self) -> dict[str, str]:
        """The variables that make `command` import this version."""
        return {"PYTHONPATH": str(self.directory)}


CURRENT = Version("This checkout", Path(__file__).parents[1], Path(sys.executable))


def parse_released_version(text: str) -> Version:
    directory = Path(text).absolute()
    if not (python := directory / ".venv" / "bin" / "python").exists():
        raise argparse.ArgumentTypeError(f"{python} does not exist: run `make install` in that checkout")
    return Version("Released", directory, python)


def add_version_options(parser: argparse.ArgumentParser, run_count: int = 3) -> None:
    parser.add_argument(
        "--released", type=parse_released_version, metavar="DIRECTORY", help="an installed checkout to compare with"
    )
    parser.add_argument("--runs", type=int, default=run_count, help="of each version; the median is printed")


def compare_versions(title: str, options: argparse.Namespace, measure: Callable[[Version], Figures]) -> Figures:
    """Call `measure` `options.runs` times for each version, print a table, and return this checkout's medians.

    The versions alternate, so that a change in the machine's load affects both.
    """
    runs: dict[Version, list[Figures]] = {version: [] for version in (CURRENT, options.released) if version}
    for _ in range(options.runs):
        for version, version_runs in runs.items():
            version_runs.append(measure(version))
    medians = list(map(compute_medians, runs.values()))
    rows = [[name, *(figures[name] for figures in medians)] for name in medians[0]]
    headings = [f"{title}, median of {options.runs}", *(version.name for version in runs)]
    if options.released:
        headings.append("Ratio")
        rows = [[name, current, released, current / released if released else "-"] for name, current, released in rows]
    print_table(headings, rows)
    return medians[0]


def compute_medians(runs: Sequence[Figures]) -> Figures:
    return {name: statistics.median(figures[name] for figures in runs) for name in runs[0]}
