"""The demo's terminal output: each decision, and a live summary line."""

import time
from collections import Counter
from typing import Any, Self

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from policies.contract.values import format_time
from streams.cli.decisions import format_decision

PIPED_SUMMARY_INTERVAL_SECONDS = 3.0


class DemoDisplay:
    def __init__(self, quiet: bool = False) -> None:
        self.decision_counts = Counter[str]()
        self._console = Console(highlight=False, soft_wrap=True, quiet=quiet)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._summary, self._last_print_time = "", 0.0

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        if self._summary:
            self.print_line(click.style(self._summary, bold=True))

    def print_line(self, line: str) -> None:
        self._console.print(Text.from_ansi(line))

    def show_decision(self, decision: dict[str, Any]) -> None:
        self.decision_counts[decision["type"]] += 1
        if not self._console.quiet:
            self.print_line(format_decision(decision))

    def update_summary(self, now: float, carbon_kg: float, cost: float, slowing_kg: float) -> None:
        self._summary = (
            f"By {format_time(now)[:16].replace('T', ' ')}: {self.decision_counts['place']:,} placed, "
            f"{self.decision_counts['defer']:,} deferred, {self.decision_counts['end']:,} ended. "
            f"Saved by deferring and moving jobs: {carbon_kg:,.2f} kg of CO2e and {cost:,.2f} in energy cost."
        )
        if slowing_kg:
            self._summary += f" By GPU power limits: an estimated {slowing_kg:,.2f} kg more."
        if self._console.is_terminal:
            self._live.update(Text(self._summary, style="bold reverse"), refresh=True)
        elif time.monotonic() - self._last_print_time > PIPED_SUMMARY_INTERVAL_SECONDS:
            self._last_print_time = time.monotonic()
            self.print_line(self._summary)
