"""Formats reports as a table with one column per run."""

from collections.abc import Mapping

from streams.runtime.text import format_table

Reports = Mapping[str, Mapping[str, float]]


def build_report_rows(reports: Reports) -> list[list[str]]:
    names = dict.fromkeys(name for report in reports.values() for name in report)
    return [
        ["", *reports],
        *([name, *(_format_cell(report.get(name)) for report in reports.values())] for name in names),
    ]


def format_report_table(reports: Reports) -> str:
    header, *rows = build_report_rows(reports)
    return "\n".join(format_table(header, rows, right_aligned=header[1:]))


def _format_cell(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:z,.2f}"
