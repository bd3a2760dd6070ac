import gzip

import numpy as np
import pandas as pd
import pytest

from policies.errors import LowtideError
from streams.formats.tables import ParseOptions, read_table

NOON = 1_801_396_800.0  # 2027-01-31T12:00:00Z
CANONICAL_CSV = "node,ds,watts\nzürich,2027-01-31T12:00:00Z,1234.5\nb,2027-01-31T12:05:00Z,\n"


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="table.csv", **parse_options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, ["ds"], ParseOptions(**parse_options))

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_CSV,
        CANONICAL_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CANONICAL_CSV.replace(",", "\t").encode("utf-16"),
        CANONICAL_CSV.encode("cp1252"),
        "Load by ds\n\n Node ; DS ; Watts\nzürich;31.01.2027 12:00;1.234,5\n;;\n\nb;31.01.2027 12:05;n/a\nTotal;;1\n",
        ',node,ds,watts\n0,zürich,1/31/27 12:00 PM,"1,234.5",\n# note\n,node,ds,watts\n1,b,1/31/27 12:05 PM,,\n',
        "node|ds|watts\nzürich|1801396800000|1 234.5\nb|1801397100000|NULL",
        'node,ds,watts\nzürich,"31 Jan 2027 13:00 CET",1.2345e3\nb,2027-01-31 07:05:00-05:00,-\n',
        "node,ds,watts\nzürich,46418.5,1234.5\nb,46418.50347222,\n",
    ],
)
def test_format_variants_parse_identically(read_content, content):
    table = read_content(content)
    assert table.read_text(table.require_column("node")).tolist() == ["zürich", "b"]
    assert table.read_times(table.require_column("ds")).tolist() == [NOON, NOON + 300]
    np.testing.assert_array_equal(table.read_numbers(table.require_column("watts")), [1234.5, np.nan])


def test_compressed_csv_and_indexed_parquet_are_parsed(read_content):
    assert len(read_content(gzip.compress(CANONICAL_CSV.encode()), "table.csv.gz")) == 2
    frame = pd.DataFrame({"cpu": [0.5]}, pd.DatetimeIndex(["2027-01-31 13:00"], tz="Europe/Berlin", name="ds"))
    assert read_content(frame.to_parquet(), "any-name").read_times("ds").tolist() == [NOON]


def test_percent_and_minus_signs_are_parsed(read_content):
    assert read_content("ds,x\n1,42%\n2,\u22123\n3,(4.5)\n").read_numbers("x").tolist() == [0.42, -3, -4.5]


def test_ambiguous_date_order_requires_option(read_content):
    content = "ds,x\n01/02/2027 12:00,1\n"
    with pytest.raises(LowtideError, match=r"line 2: '01/02/2027 12:00'.*--day-first"):
        read_content(content).read_times("ds")
    assert read_content(content, day_first=True).read_times("ds").tolist() == [NOON + 86400]


def test_ambiguous_decimal_mark_requires_option_or_another_column(read_content):
    with pytest.raises(LowtideError, match=r"line 2: '1\.234'.*--decimal"):
        read_content("ds;x\n1;1.234\n").read_numbers("x")
    assert read_content("ds;x\n1;1.234\n", decimal=".").read_numbers("x").tolist() == [1.234]
    assert read_content("ds;x;y\n1;1.234;0,5\n").read_numbers("x").tolist() == [1234]


def test_time_without_an_offset_does_not_inherit_that_of_the_row_before(read_content):
    assert read_content("ds,x\n2027-01-31T13:00:00+01:00,1\n2027-01-31T12:00:00,1\n").read_times("ds").tolist() == [
        NOON,
        NOON,
    ]


def test_ambiguous_local_times_are_resolved_by_row_order(read_content):
    content = "ds,x\n" + "".join(f"2026-10-25 {clock},1\n" for clock in ("01:30", "02:30", "02:30", "03:30"))
    assert np.diff(read_content(content, timezone="Europe/Berlin").read_times("ds")).tolist() == [3600] * 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", "no header line with a column called ds"),
        ("ds,x,X\n1,2,3\n", "two columns called"),
        ("ds,x\n1,0,5\n", "line 2: more values"),
        ("ds,x\n1,2\n1,0,5,6\n", "line 3: more values"),
        ('ds,x\n1,"2\n', "never closed"),
        ("ds,x\n1,2\n\n2,#DIV/0!\n", "line 4: '#DIV/0!' in column x is not a number"),
        ("ds,x\n12:00,2\n", "is not a time"),
        ("ds,x\n2027-01-31 12:00 IST,2\n", "may mean several"),
        (b"PAR1 cut short", "damaged"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_invalid_file_is_rejected_with_cause(read_content, content, message):
    def read_columns():
        table = read_content(content)
        table.read_times("ds"), table.read_numbers("x")

    with pytest.raises(LowtideError, match=message):
        read_columns()
