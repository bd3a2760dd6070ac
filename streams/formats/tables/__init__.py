"""Reads CSV and Parquet files, detecting their encoding, separator, and number and date formats."""

from streams.formats.tables.reading import build_table, read_table
from streams.formats.tables.table import InputTable, ParseOptions

__all__ = ["InputTable", "ParseOptions", "build_table", "read_table"]
