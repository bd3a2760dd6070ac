"""Splits `sacct --parsable2` output into rows. sacct escapes neither separators nor line breaks in text fields."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from policies.errors import LowtideError

EXPORT_COMMAND = (
    "TZ=UTC sacct -a -X -D --parsable2 --noconvert -S 2026-01-01 -E now -o JobID,JobIDRaw,User,Partition,State,"
    "Submit,Eligible,Start,End,ElapsedRaw,TimelimitRaw,NNodes,ReqTRES,AllocTRES,JobName"
)
REQUIRED_COLUMNS = (
    ("JobID", "JobIDRaw"),
    ("Submit", "Eligible"),
    ("Start",),
    ("ElapsedRaw", "Elapsed", "End"),
    ("AllocTRES", "ReqTRES", "AllocCPUS", "NCPUS", "ReqCPUS"),
)
MISSING_VALUES = frozenset({"", "unknown", "none", "unlimited", "partition_limit", "invalid", "n/a"})
TIME_COLUMNS = ("submit", "eligible", "start", "end")
FREE_TEXT_COLUMNS = ("jobname", "comment", "submitline", "workdir", "constraints", "admincomment", "systemcomment")
MAX_RECORD_LINES = 1_000

_JOB_ID = re.compile(r"\d+(?:[_+](?:\d+|\[[^\]]*\]?))?(?:\.[\w+.-]+)?")
_STATES = (
    "boot_fail|cancelled|completed|completing|configuring|deadline|failed|node_fail|out_of_memory|pending|preempted|"
    "requeue|resizing|revoked|running|special_exit|stopped|suspended|timeout"
)
_OPTIONAL_PATTERNS = {
    ("state",): rf"(?:{_STATES}).*",
    TIME_COLUMNS: r"\d{9,}|\d+[./-]\d+[./-]\d+.*|\d.*\d:\d\d.*",
    (
        "elapsedraw",
        "timelimitraw",
        "nnodes",
        "allocnodes",
        "alloccpus",
        "ncpus",
        "reqcpus",
    ): r"[\d.,]+(?:[kmg]|e\+?\d+)?",
    ("elapsed", "timelimit", "totalcpu", "exitcode"): r"[\d-]+:[\d:.,]+",
    ("reqmem",): r"[\d.]+[kmgtp]?[cn?]?",
    ("alloctres", "reqtres"): r"[\w/:.-]+=\S*",
}
_COLUMN_PATTERNS = {"jobid": _JOB_ID, "jobidraw": _JOB_ID} | {
    name: re.compile("|".join([pattern, *MISSING_VALUES]), re.IGNORECASE)
    for names, pattern in _OPTIONAL_PATTERNS.items()
    for name in names
}
_SEPARATOR = re.compile(r'[^\w" ]+')
_NOT_A_HEADER = re.compile(r"\s*(?:\d|[;#] )|.*\bsacct -")  # a job, a comment, or the command above its output
_DIAGNOSTIC = re.compile(r"sacct: ")
_ANNOTATION = re.compile(r"```|#(?:\s|$)|(?:grand )?totals?\W*(?:$|\d)", re.IGNORECASE)

Row = dict[str, str]
Cells = list[str]


def is_header(line: str) -> bool:
    if _NOT_A_HEADER.match(line):
        return False
    names = [_normalize_name(name) for name in _SEPARATOR.split(line[:10_000])]
    return len(names) > 2 and bool({"jobid", "jobidraw"} & set(names))


def _normalize_name(name: str) -> str:
    return re.sub(r'[\s_"]', "", name).lower()


def read_rows(lines: Iterable[tuple[int, str]], on_error: Callable[[int, str], None]) -> Iterator[tuple[int, Row]]:
    """Yield (line number, row) for `lines`, which start with the header. Call `on_error` for each malformed row."""
    iterator = iter(lines)
    for line_number, cells, layout in _join_records(_ColumnLayout(next(iterator)[1]), iterator):
        if (aligned := layout.align_cells(cells)) is None:
            problem = f"has {len(cells)} fields, which do not match the header's {len(layout.names)}"
            on_error(line_number, f'"{cells[0][:40]}" {problem}')
        else:
            yield line_number, {name: cell.strip() for name, cell in zip(layout.names, aligned, strict=True)}


class _ColumnLayout:
    """The columns of one sacct export. Columns with a known pattern delimit the free-text columns between them."""

    def __init__(self, header: str) -> None:
        self.separator = Counter(_SEPARATOR.findall(header)).most_common(1)[0][0]
        # sacct itself quotes nothing, but a spreadsheet does.
        self._is_quoted = len(self.separator) == 1 and (self.separator in ",;\t" or '"' in header)
        self.names = list(map(_normalize_name, self.split_line(header)))
        for alternatives in REQUIRED_COLUMNS:
            if not any(name.lower() in self.names for name in alternatives):
                raise LowtideError(
                    f"there is no column {' or '.join(alternatives)}. Export the log with: {EXPORT_COMMAND}"
                )
        self._trailing_count = next(index for index, name in enumerate(reversed(self.names)) if name)  # --parsable
        self._label_indexes = [index for index, name in enumerate(self.names) if name in ("user", "partition")]
        self._runs = [list(run) for _, run in groupby(self.names, _COLUMN_PATTERNS.__contains__)]
        self._known_labels: set[tuple[str, str]] = set()  # the users and partitions of unambiguous rows
        self._ends_with_text = self.names[-1] not in ("", *_COLUMN_PATTERNS)

    def split_line(self, line: str) -> Cells:
        if self._is_quoted and '"' in line:
            return next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))
        return line.split(self.separator)

    def is_continuation(self, record: Cells, cells: Cells) -> bool:
        """Return whether the line `cells` continues a text field of `record` after a line break."""
        min_count = len(self.names) - self._trailing_count
        has_row_prefix = (
            len(cells) > 1 and self.names[0] in _COLUMN_PATTERNS and self._match_run(self.names[:1], cells, 0)
        )
        if len(cells) >= min_count and (has_row_prefix or self._is_valid_record(cells)):
            return False
        if len(record) < min_count:
            return True
        if has_row_prefix:
            return False
        if not self._is_valid_record(record):
            return True
        return self._ends_with_text and 2 * len(cells) <= len(self.names)  # a longer line is a damaged row

    def _is_valid_record(self, cells: Cells) -> bool:
        aligned = self.align_cells(cells)
        return aligned is not None and self._match_run(self.names, aligned, 0)

    def align_cells(self, cells: Cells) -> Cells | None:
        """Return one cell per column, joining surplus `cells` into text columns, or None if they cannot be aligned."""
        surplus = len(cells) - len(self.names)
        if -self._trailing_count <= surplus <= 0:
            self._known_labels.update((self.names[index], cells[index]) for index in self._label_indexes)
            return cells + [""] * -surplus
        if surplus < 0:
            return None
        # TRES lists hold commas, so surplus cells cannot be attributed to text columns in a comma-separated file.
        merged = None if self.separator == "," else self._merge_surplus(cells, surplus)
        if (merged is None or self._is_quoted) and not any(cells[len(self.names) :]):  # padded by a spreadsheet
            return cells[: len(self.names)]
        return merged

    def _merge_surplus(self, cells: Cells, surplus: int) -> Cells | None:
        """Return `cells` with `surplus` cells joined into text columns, or None if no alignment matches.

        Each run of text columns is assigned the fewest cells after which the next run matches its patterns.
        """
        aligned: Cells = []
        position = 0
        for index, run in enumerate(self._runs):
            end, count = position + len(run), 0
            if run[0] in _COLUMN_PATTERNS:
                if not self._match_run(run, cells, position):
                    return None
            elif any(name for later_run in self._runs[index + 2 :: 2] for name in later_run):
                anchor = self._runs[index + 1]
                starts = [start for start in range(end, end + surplus + 1) if self._match_run(anchor, cells, start)]
                # Empty cells match any optional column, so the match with the fewest of them wins.
                count = min(starts, key=lambda start: cells[start : start + len(anchor)].count(""), default=end) - end
            else:
                count = surplus
            aligned += self._merge_run(run, cells[position : end + count])
            position, surplus = end + count, surplus - count
        return None if surplus else aligned

    def _merge_run(self, names: list[str], cells: Cells) -> Cells:
        """Return `cells` with the surplus joined into the text column of `names` that aligns the most known labels."""
        width = len(cells) - len(names) + 1
        indexes = [index for index, name in enumerate(names) if name in FREE_TEXT_COLUMNS] or [0]
        candidates = [
            [*cells[:index], self.separator.join(cells[index : index + width]), *cells[index + width :]]
            for index in indexes
        ]
        return max(candidates, key=lambda merged: len(self._known_labels.intersection(zip(names, merged, strict=True))))

    @staticmethod
    def _match_run(names: list[str], cells: Cells, position: int) -> bool:
        pairs = zip(names, cells[position : position + len(names)], strict=True)
        return all(_COLUMN_PATTERNS[name].fullmatch(cell.strip()) for name, cell in pairs if name in _COLUMN_PATTERNS)


def _join_records(
    layout: _ColumnLayout, lines: Iterator[tuple[int, str]]
) -> Iterator[tuple[int, Cells, _ColumnLayout]]:
    """Yield (line number, cells, layout) per record, joining multi-line records. A header starts a new layout."""
    first_line, record = 0, Cells()
    for line_number, line in lines:
        is_new_export = "jobid" in line.lower() and is_header(line) and "start" in line.lower()
        cells = layout.split_line(line)
        is_blank = not any(map(str.strip, cells))
        if record and not is_new_export and not _DIAGNOSTIC.match(line) and line_number - first_line < MAX_RECORD_LINES:
            if (is_blank or _ANNOTATION.match(line)) and len(record) >= len(layout.names):
                continue
            if layout.is_continuation(record, cells):
                record[-1:] = [f"{record[-1]}\n{cells[0]}", *cells[1:]]
                continue
        if record:
            yield first_line, record, layout
        first_line, record = line_number, [] if is_new_export or is_blank or _ANNOTATION.match(line) else cells
        if is_new_export:
            layout = _ColumnLayout(line)
    if record:
        yield first_line, record, layout
