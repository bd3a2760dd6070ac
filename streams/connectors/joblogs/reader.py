"""Opens a job log and detects its format."""

import csv
import gzip
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO

from policies.errors import LowtideError
from streams.connectors.joblogs import sacct, sacct_rows, swf
from streams.connectors.joblogs.jobs import JobLog, LogOptions

MAX_LINE_LENGTH = 2_000_000
MAX_PREAMBLE_LINES = 2_000


def read_log(path: Path, options: LogOptions) -> JobLog:
    """Parse the sacct or SWF log at `path`, decompressing it if its name ends in `.gz`."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            log = parse_log(_read_lines(file), options)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise LowtideError(f"{path} is not a complete gzip file.") from None
    except (LowtideError, csv.Error) as error:
        raise LowtideError(f"{path}: {error}") from None
    if not log.jobs:
        causes = "".join(f"; {count:,} {cause}" for cause, count in log.skipped.items())
        hint = next(iter(log.unreadable_rows), "Without `-S DATE`, sacct lists only today's jobs")
        raise LowtideError(f"{path} has no job that ran to its end{causes}. {hint[0].upper()}{hint[1:]}.")
    return log


def parse_log(text: Iterable[str], options: LogOptions) -> JobLog:
    lines = ((line_number, line) for line_number, line in enumerate(text, 1) if line.strip())
    comments, has_swf_header = [], False
    for numbered_line in islice(lines, MAX_PREAMBLE_LINES):
        line = numbered_line[1]
        if sacct_rows.is_header(line):
            return sacct.read_sacct(chain([numbered_line], lines), options)
        if swf.is_comment(line):
            comments.append(numbered_line)
            has_swf_header |= swf.is_header(line)
        elif swf.is_job_line(line) or (has_swf_header and line.lstrip()[0].isdigit()):
            return swf.read_swf(chain(comments, [numbered_line], lines))
    raise LowtideError(
        "this is neither an SWF log nor sacct output with a header row and `|` between fields, in UTF-8. "
        f"Export it with: {sacct_rows.EXPORT_COMMAND}"
    )


def _read_lines(file: IO[str]) -> Iterator[str]:
    for line_number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise LowtideError(f"line {line_number} is longer than {MAX_LINE_LENGTH:,} characters")
        yield line.rstrip("\n")
