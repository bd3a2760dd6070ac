"""Reads a table from a file, detecting its format, separator and header."""

import csv
import io
import re
import zlib
from collections.abc import Collection
from itertools import islice, pairwise
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.parquet
from bs4 import UnicodeDammit

from policies.errors import LowtideError
from streams.formats.tables.cells import BRACKETED
from streams.formats.tables.table import InputTable, ParseOptions
from streams.formats.tables.zones import get_base_name
from streams.formats.units import find_unit

MAX_BYTES = 2**30  # of decompressed text
MAX_CELLS = 500_000_000
MAX_COLUMNS = 5000
MAX_HEADER_SEARCH_LINES = 100  # lines
TOTAL_ROW_LABELS = ("total", "totals", "grand total", "sum")
SEPARATORS = (",", ";", "\t", "|", " ")
DATE = re.compile(r"\d{1,4}[./-]\d\d?[./-]\d{2,4}\b")


def read_table(path: Path, expected_names: Collection[str], parse_options: ParseOptions | None = None) -> InputTable:
    """Read the CSV (optionally compressed) or Parquet file at `path`.

    The header must contain one of `expected_names`.
    """
    parse_options = parse_options or ParseOptions()
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return build_table(_read_parquet(path), str(path), parse_options)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise LowtideError(f"{path} is a workbook or an archive. Save the table as CSV or Parquet.")
    text = _read_text(path)
    line, separator, names = _find_header(path, text, expected_names)
    title = "\n".join(text[: 2**22].split("\n", line - 1)[: line - 1])
    frame = _merge_unit_row(_parse_rows(path, text, line, separator, names))
    return InputTable(str(path), frame, parse_options, separator, title)


def build_table(frame: pd.DataFrame, source: str, parse_options: ParseOptions | None = None) -> InputTable:
    """Return `frame` as a table named `source`. Named index levels become columns."""
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index_names) if index_names else frame
    frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1)).rename(columns=lambda name: str(name).strip())
    return InputTable(source, frame, parse_options or ParseOptions())


def _check_cell_count(path: Path, cell_count: int) -> None:
    if cell_count > MAX_CELLS:
        raise LowtideError(f"{path} has more than {MAX_CELLS:,} values. Split it.")


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        file = pyarrow.parquet.ParquetFile(path)
        _check_cell_count(path, file.metadata.num_rows * file.metadata.num_columns)
        flat_columns = [field.name for field in file.schema_arrow if not pyarrow.types.is_nested(field.type)]
        frame: pd.DataFrame = file.read(flat_columns).to_pandas()
    except (pyarrow.ArrowException, OSError) as error:
        raise LowtideError(f"{path} is a damaged or unfinished Parquet file. Write it again.") from error
    return frame


def _read_text(path: Path) -> str:
    try:
        with pyarrow.input_stream(str(path)) as stream:  # decompresses according to the file extension
            raw = bytearray()
            while len(raw) <= MAX_BYTES and (block := stream.read(2**22)):
                raw += block
    except (pyarrow.ArrowException, OSError, zlib.error) as error:
        raise LowtideError(f"{path} cannot be decompressed. Check that its extension is correct.") from error
    if len(raw) > MAX_BYTES:
        raise LowtideError(f"{path} holds more than 1 GiB of text. Save it as Parquet, or split it.")
    text = UnicodeDammit(bytes(raw), user_encodings=["utf-8", "windows-1252"]).unicode_markup if raw else ""
    if text is None or "\0" in text:
        raise LowtideError(f"{path} is neither text nor Parquet. Save it as CSV in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _find_header(path: Path, text: str, expected_names: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the line number, separator and column names of the header in `text`.

    A title may also contain one of `expected_names`, so the line with the most matches and cells is selected.
    """
    expected, best = set(map(get_base_name, expected_names)), None
    lines = islice(io.StringIO(text[: 2**22]), MAX_HEADER_SEARCH_LINES)
    for line_number, (line, next_line) in enumerate(pairwise([*lines, ""]), 1):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:130_000].rstrip("\n")], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            filled_count = sum(map(bool, names))
            # The first cell of an unnamed date column is empty, and the line below it starts with a date.
            has_unnamed_dates = names[:1] == [""] and filled_count > 0 and DATE.match(next_line.lstrip('"')) is not None
            base_names = {get_base_name(name[:200]) for name in names[:MAX_COLUMNS]}
            match_count = len(expected & base_names) + has_unnamed_dates
            is_delimited = separator != " " and filled_count + has_unnamed_dates > 1
            rank = (is_delimited, not any(map(DATE.match, names)), match_count, filled_count)
            if match_count and (best is None or rank > best[0]):
                best = rank, line_number, separator, names
    if best is None:
        problem = (
            f"has no header line with a column called {next(iter(expected_names))}" if text.strip() else "is empty"
        )
        raise LowtideError(f"{path} {problem}.")
    if len(best[3]) > MAX_COLUMNS:
        raise LowtideError(f"{path} has more than {MAX_COLUMNS} columns.")
    return best[1:]


def _parse_rows(path: Path, text: str, header_line: int, separator: str, names: list[str]) -> pd.DataFrame:
    """Return the cells after `header_line` as text, without empty rows, comments and repeated headers."""
    body = (text.split("\n", header_line)[header_line:] or [""])[0]
    width = len(names) + 1  # allows a trailing separator on each line
    _check_cell_count(path, body.count("\n") * width)
    try:
        frame = pd.read_csv(
            io.StringIO(separator.join(["x"] * width) + "\n" + body),  # fixes the width
            sep=separator,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )[1:]
    except pd.errors.ParserError as error:
        if match := re.search(r"in line (\d+), saw", str(error)):
            raise _build_width_error(path, int(match[1]) + header_line - 1, separator) from None
        raise LowtideError(f"{path} has a quotation mark that is never closed.") from None
    frame.index += header_line
    first_cells = frame[0].astype("string[pyarrow]").str.strip()
    is_skipped = first_cells.str.match(r"#(?:\s|$)|```").to_numpy(bool, copy=True)
    may_be_skipped = first_cells.isin(["", names[0]]).to_numpy(bool)
    cells = frame[may_be_skipped].apply(lambda column: column.str.strip())
    is_skipped[may_be_skipped] |= ((cells == "").all(axis=1) | (cells == [*names, ""]).all(axis=1)).to_numpy(bool)
    if len(data_rows := (~is_skipped).nonzero()[0]) > 1:  # a spreadsheet's final row of totals
        name = first_cells.iloc[data_rows[-1]]
        is_skipped[data_rows[-1]] = name.lower().rstrip(":") in TOTAL_ROW_LABELS and (first_cells == name).sum() == 1
    frame = frame[~is_skipped]
    if (has_extra_cell := frame[width - 1] != "").any():
        raise _build_width_error(path, int(has_extra_cell.idxmax()), separator)
    if not names[0] and len(frame) and DATE.match(frame[0].iloc[-1]) and "date" not in map(get_base_name, names):
        names = ["date", *names[1:]]
    named_indexes = [index for index, name in enumerate(names) if name]  # other unnamed columns are row numbers
    return frame[named_indexes].set_axis([names[index] for index in named_indexes], axis=1)


def _merge_unit_row(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with a first row of units, such as `,EUR/MWh`, merged into the column names."""
    cells = [cell.strip() for cell in frame.iloc[0]] if len(frame) > 1 else []
    units = [match[1].partition(",")[0] if (match := BRACKETED.search(cell)) else cell for cell in cells]
    if not any(map(find_unit, units)) or any(re.search(r"(?<![Oo])\d", cell) for cell in cells):
        return frame
    names = [
        f"{name} ({unit})" if unit and unit != "-" else name for name, unit in zip(frame.columns, units, strict=True)
    ]
    return frame[1:].set_axis(names, axis=1)


def _build_width_error(path: Path, line: int, separator: str) -> LowtideError:
    return LowtideError(
        f"{path}, line {line}: more values than the header has names. Quote values that hold {separator!r}."
    )
