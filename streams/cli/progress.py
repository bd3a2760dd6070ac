"""A progress bar for multi-stage work. Without a terminal, it prints up to `LINES_PER_STAGE` updates per stage."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from streams.runtime.text import escape_control_characters

LINES_PER_STAGE = 10


class ProgressBar:
    def __init__(self, progress: Progress) -> None:
        self._progress, self._task = progress, progress.add_task("", total=None)
        self._stage, self._printed = "", -1

    def update_progress(self, stage: str, completed: int, total: int) -> None:
        if stage != self._stage:
            self._stage, self._printed = stage, -1
            self._progress.reset(self._task, description=stage, completed=completed, total=total)
        self._progress.update(self._task, completed=completed, total=total)
        if self._progress.disable and (line_index := LINES_PER_STAGE * completed // total) > self._printed:
            self._printed = line_index
            self.print_message(f"{stage}: {completed} of {total}")

    def print_message(self, text: str) -> None:
        self._progress.console.print(
            escape_control_characters(text), markup=False, highlight=False, emoji=False, soft_wrap=True
        )


@contextmanager
def open_progress_bar() -> Iterator[ProgressBar]:
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        yield ProgressBar(progress)
