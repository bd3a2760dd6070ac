import pytest

from streams.runtime.text import format_table


def test_table_aligns_wide_characters_and_prints_markup_and_control_characters_literally() -> None:
    rows = [["日本", 1], ["[b]\x1b", None], [":smile:", "1,000"]]
    assert format_table(["NAME", "KG"], rows, right_aligned=["KG"]) == [
        "NAME        KG",
        "日本         1",
        "[b]\\x1b      -",
        ":smile:  1,000",
    ]


def test_table_rows_are_not_wrapped_to_the_terminal_width(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("COLUMNS", "20")
    long_cell = "word " * 100 + "end"
    assert format_table(["A", "B"], [["a", long_cell]]) == ["A  B", f"a  {long_cell}"]
