"""Implicit format conventions of ENTSO-E, SMARD, NESO, CAISO and NYISO exports."""

import re
from dataclasses import replace

import pandas as pd

from streams.connectors.grid.regions import strip_area_type
from streams.formats.tables import InputTable
from streams.formats.tables.zones import get_base_name

_SMARD_HEADER = re.compile(r"(original|calculated) resolution|auflösungen|/luxembo?urg ?\[€/mwh\]", re.IGNORECASE)


def normalize_export(table: InputTable) -> None:
    """Modify `table` in place to make its publisher's implicit time zone, date order and column meanings explicit."""
    base_names = {get_base_name(column): column for column in table.columns}
    if "mtu" in base_names:
        _normalize_entsoe(table)
    if sequence := table.find_column("sequence"):  # sequence 1 is the coupled day-ahead auction, and 2 a separate one
        is_other_auction = pd.Series(table.read_text(sequence)).str.contains("[2-9]$").to_numpy(bool)
        if not is_other_auction.all():
            table.frame = table.frame[~is_other_auction]
    if _SMARD_HEADER.search(" ".join(table.columns)) and not table.parse_options.timezone:
        table.parse_options = replace(table.parse_options, timezone="Europe/Berlin")
    component, value = table.find_column("lmp_type"), table.find_column("mw", "value", "prc", "lmp_prc")
    if component and value:  # CAISO OASIS
        is_total = pd.Series(table.read_text(component)).str.upper().eq("LMP").to_numpy()
        table.frame = table.frame[is_total].rename(columns={value: "LMP (USD/MWh)"}).drop(columns=component)
    if {"name", "ptid"} <= base_names.keys():  # NYISO
        table.frame = table.frame.rename(columns={base_names["name"]: "zone"})
        table.parse_options = replace(table.parse_options, timezone=table.parse_options.timezone or "America/New_York")
    if {"forecast", "actual", "index"} <= base_names.keys():  # NESO's national series
        table.frame = table.frame.rename(
            columns={base_names[name]: f"{name} carbon" for name in ("forecast", "actual")}
        )


def _normalize_entsoe(table: InputTable) -> None:
    if table.parse_options.day_first is None:
        table.parse_options = replace(table.parse_options, day_first=True)
    areas = [column for column in table.columns if strip_area_type(column) != column]
    if len(areas) == 1 and table.get_distinct_text(areas[0]).empty:  # the zone is the name of an empty column
        table.frame = table.frame.drop(columns=areas).assign(bidding_zone=areas[0])
