"""Selects a grid file's rows and columns for one region, and reads their values in gCO2e/kWh or per MWh."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from policies.errors import LowtideError
from streams.connectors.grid.headers import ColumnHeader, find_signal, parse_header
from streams.connectors.grid.regions import get_region_key, is_zone_code, match_region, strip_area_type
from streams.formats.tables import InputTable
from streams.formats.tables.table import UNIT_NAMES
from streams.formats.units import Unit, UnitError, find_unit, parse_unit

REGION_COLUMNS = ["region", "zone id", "zone", "bidding zone", "price area", "delivery area", "map code", "area"]
REGION_COLUMNS += ["zone name", "region name", "shortname", "node", "pnode name", "settlement point", "location"]
REGION_COLUMNS += ["country"]
SIGNALS = ("carbon", "price")
_EXAMPLE_UNITS: dict[str | None, str] = {"carbon": "g/kWh", "price": "EUR/MWh"}
_CURRENCY_NAMES = ("currency", "price currency", "currency code", "ccy", "währung", "valuta", "devise")
_TITLE_UNIT = re.compile(r"\bunits?\s*[:=]\s*[^\n,;\t\"]*wh\b", re.IGNORECASE)
_EMISSIONS = {"direct": "direct", "lifecycle": r"life[\W_]?cycle|lca"}


def select_region_rows(table: InputTable, requested: str | None) -> list[str]:
    """Drop the rows of `table` outside the `requested` region, and return that region's names.

    A table with one region is not filtered.
    """
    columns = list(filter(None, map(table.find_column, REGION_COLUMNS)))
    columns = [column for column in columns if table.get_distinct_text(column).size]
    if not columns:
        return []
    is_multi_region = len(_list_regions(table, columns[0])) > 1
    if is_multi_region and (is_blank := table.read_text(columns[0]) == "").any():
        raise LowtideError(
            f"{table.format_location(int(is_blank.argmax()))}: the {columns[0]} is empty. Fill it in on every row."
        )
    for column in columns:
        if requested and (matches := match_region(table.get_distinct_text(column), requested)):
            table.frame = table.frame[pd.Series(table.read_text(column)).isin([*matches, ""]).to_numpy()]
            break
    if len(regions := _list_regions(table, columns[0])) > 1:
        raise _build_region_error(table, regions, requested)
    return [name for column in columns for name in _list_regions(table, column)[:1]]


def _list_regions(table: InputTable, column: str) -> list[str]:
    names = reversed(list(table.get_distinct_text(column)))
    return sorted({"".join(get_region_key(name)): strip_area_type(name) for name in names}.values())


def _build_region_error(table: InputTable, regions: Sequence[str], requested: str | None) -> LowtideError:
    problem = "name one with --region" if requested is None else f"{requested} is not exactly one of them"
    return LowtideError(f"{table.source} holds the regions {', '.join(regions[:30])}: {problem}.")


def list_value_columns(table: InputTable, excluded: Sequence[str], region: str | None) -> list[ColumnHeader]:
    """Return the headers of the value columns of `table` for `region`, omitting `excluded` and empty columns.

    A text column is included only if its name contains a signal.
    """
    headers = [parse_header(column) for column in table.columns if column not in excluded]
    headers = [header for header in headers if table.get_distinct_text(header.name).size]
    if region and match_region([header.label for header in headers], region):
        headers = [
            header
            for header in headers
            if not (header.signal and is_zone_code(header.label)) or match_region([header.label], region)
        ]
    numeric = [header for header in headers if table.is_numeric(header.name)]
    return (
        numeric
        if any(header.signal for header in numeric)
        else numeric + [header for header in headers if header.signal]
    )


def infer_signals(
    table: InputTable, headers: list[ColumnHeader], region: str | None, default_signal: str | None
) -> tuple[list[ColumnHeader], str | None]:
    """Infer the signal of `headers` that name none. Return the updated headers, and a note if the signal is assumed."""
    unit_column = table.find_column(*UNIT_NAMES)
    if unit_column and (value := table.find_column("value")):
        dimensions = {unit.dimension for unit in table.read_units(unit_column)[1] if unit}
        return [ColumnHeader(value, signal, "", "", "") for signal in SIGNALS if signal in dimensions], None
    labels = match_region([header.label for header in headers], region) if region else []
    matches = [header.name for header in headers if header.label in labels]
    if not matches:
        raise LowtideError(
            f"{table.source} needs a column called carbon or price, or a column for each region and --region with "
            f"one of their names. It has: {', '.join(table.columns[:20])}."
        )
    quantities = table.read_quantities(matches[0])
    units = [find_unit(parse_header(matches[0]).unit), *quantities.units]
    units += table.read_units(unit_column)[1] if unit_column else []
    stated = [{"money": "price"}.get(unit.dimension, unit.dimension) for unit in units if unit]
    stated += [parse_header(line).signal or "" for line in table.title.splitlines()]
    stated += ["price" if table.find_column(*_CURRENCY_NAMES) else "", default_signal or ""]
    signal, note = next((name for name in stated if name in SIGNALS), None), None
    if signal is None:
        has_bidding_zones = any(re.fullmatch(r"[A-Z]{2}(\d|-LU)|SYS", header.name) for header in headers)
        # Prices have cents and can be negative. NESO's intensities are integers, with -1 for a gap.
        may_be_price = has_bidding_zones or ((quantities.values < -1) | (quantities.values % 1 > 0)).any()
        signal = find_signal(Path(table.source).stem) or (None if may_be_price else "carbon")
        hint = f"state the unit in its name, as in '{matches[0]} (EUR/MWh)' or '{matches[0]} (g/kWh)'"
        if signal is None:
            raise LowtideError(f"{table.source}: column {matches[0]} may hold carbon or price: {hint}.")
        note = f"Assumed: column {matches[0]} of {table.source} holds {signal}. If not, {hint}."
    return [replace(header, signal=signal) for header in headers], note


def select_columns(
    table: InputTable, headers: list[ColumnHeader], region: str | None, emissions: str
) -> list[ColumnHeader]:
    """Return the header for `region` and the `emissions` scope, then any forecast header that fills its gaps."""
    labels = list(dict.fromkeys(header.label for header in headers))
    if region and (matches := match_region(labels, region)):
        headers = [header for header in headers if header.label in matches]
    elif "" in labels:
        headers = [header for header in headers if not header.label]
    if len(labels := sorted({header.label for header in headers})) > 1 and all(map(is_zone_code, labels)):
        raise _build_region_error(table, labels, region)
    forecasts = [header for header in headers if "forecast" in header.name.casefold()]
    for pattern in (r"^(carbon|price)$", _EMISSIONS[emissions], r"day[\W_]?ahead", "actual", "intensity|wh"):
        preferred = [header for header in headers if re.search(pattern, header.name, re.IGNORECASE)]
        if preferred and (len(labels) == 1 or (len(preferred) == 1 and not any(map(is_zone_code, labels)))):
            headers = preferred
    if len(headers) > 1:
        raise LowtideError(
            f"{table.source} has the columns {', '.join(repr(header.name) for header in headers[:20])}: "
            f"name a region with --region, or call the one to use {headers[0].signal}."
        )
    return headers + (forecasts[:1] if "actual" in headers[0].name.casefold() else [])


def read_values(
    table: InputTable, header: ColumnHeader, region: str | None, has_both_signals: bool
) -> tuple[NDArray[np.float64], str | None]:
    """Return the values of column `header` in its signal's base unit, and their currency.

    Units are read from the header, a unit column and the cells.
    """
    signal = header.signal or ""
    values, cell_codes, cell_units = table.read_quantities(header.name)
    sources = [(cell_codes, cell_units)]
    own_unit_column = table.find_own_unit_column(signal, header.name)
    if unit_column := own_unit_column or table.find_column(*UNIT_NAMES) or table.find_column_of_units(signal):
        codes, units = table.read_units(unit_column)
        if has_both_signals and not own_unit_column:
            is_other_signal = [bool(unit and unit.dimension in SIGNALS and unit.dimension != signal) for unit in units]
            units = [None if is_other else unit for unit, is_other in zip(units, is_other_signal, strict=True)]
            if header.name == table.find_column("value"):
                values = np.where(np.array(is_other_signal)[codes], np.nan, values)
        sources.append((codes, units))
    if signal == "price" and (currency_column := table.find_column(*_CURRENCY_NAMES)):
        sources.append(table.read_units(currency_column))
    if signal == "carbon":
        values = np.where(values == -1, np.nan, values)  # NESO's marker for a gap
    header_unit, currencies = _parse_header_unit(table, header, region), set()
    values, rows = values.copy(), np.flatnonzero(~np.isnan(values))
    for _, group in pd.Series(rows).groupby([codes[rows] for codes, _ in sources]):
        group_rows = group.to_numpy()
        stated = [units[codes[group_rows[0]]] for codes, units in sources] + [header_unit]
        unit = _combine_units(list(filter(None, stated)), stated[0], header, table, int(group_rows[0]))
        values[group_rows] *= unit.scale
        currencies.add(unit.currency)
    if len(named_currencies := sorted(filter(None, currencies))) > 1:
        raise LowtideError(
            f"{table.source} has prices in {' and '.join(named_currencies)}: convert them to one currency."
        )
    return values.round(6), next(iter(named_currencies), None)


def _parse_header_unit(table: InputTable, header: ColumnHeader, region: str | None) -> Unit | None:
    text = header.unit
    if text.startswith("/") and (header.signal == "price" or text.casefold() == "/kwh"):
        text = text[1:] if header.signal == "price" else f"g{text}"
    is_region = is_zone_code(header.annotation) or (region and match_region([header.annotation], region))
    if "/" not in header.unit and header.annotation and not is_region:
        text = header.annotation
    try:
        return parse_unit(text) if text else None
    except UnitError as error:
        hint = f"State a known one in the column's name, as in '{header.signal} ({_EXAMPLE_UNITS[header.signal]})'."
        raise UnitError(f"{table.source}, column {header.name}: {error} {hint}") from None


def _combine_units(
    units: list[Unit], cell_unit: Unit | None, header: ColumnHeader, table: InputTable, row: int
) -> Unit:
    """Return the unit that `units` jointly state for `row`, or raise UnitError if they conflict.

    The title's unit applies if none of `units` states a scale.
    """
    signal, context = header.signal or "", f"{table.format_location(row)}, column {header.name}"
    if signal == "price" and (energy := next((unit for unit in units if unit.dimension == "kilowatt-hours"), None)):
        money_scale = min((unit.scale for unit in units if unit.dimension == "money"), default=1)
        units = [
            Unit(signal, money_scale * 1000 / energy.scale, None, money_scale) if unit is energy else unit
            for unit in units
        ]
    complete_units = [unit for unit in units if unit.dimension == signal]
    if not complete_units:
        title_texts = [parse_header(cell).unit for cell in re.split(r"[\n,;\t\"]", table.title)[:1000]]
        complete_units = [unit for unit in map(find_unit, title_texts) if unit and unit.dimension == signal][:1]
        if (statement := _TITLE_UNIT.search(table.title)) and not any(
            unit and unit.dimension in SIGNALS for unit in map(find_unit, title_texts)
        ):
            raise UnitError(f"{table.source}: the title's {statement[0][:60]!r} is not a known unit of {signal}.")
    partial_dimension = "money" if signal == "price" else "grams"
    for unit in units:
        if unit.dimension != signal and (
            unit.dimension != partial_dimension or (unit.scale != 1 and not complete_units)
        ):
            example = _EXAMPLE_UNITS[signal]
            stated = repr(header.unit) if unit == find_unit(header.unit) else f"a unit of {unit.dimension}"
            raise UnitError(f"{context}: {stated} is not one of {signal} per energy, such as {example}.")
    # `EUR` in a column or the header only names the currency, but the cell `0.085 €` contradicts `ct/kWh`.
    numerators = [unit for unit in units if unit.dimension != signal and (unit is cell_unit or unit.scale != 1)]
    if any(
        not np.isclose(unit.scale, complete_units[0].scale)
        or any(part.scale != unit.numerator_scale for part in numerators)
        for unit in complete_units
    ):
        raise UnitError(f"{context}: the header, the unit column and the cell state different units. Keep one.")
    currencies = list(dict.fromkeys(unit.currency for unit in units + complete_units if unit.currency))
    if len(currencies) > 1 and "$" in header.name + table.read_text(header.name)[row] and "USD" in currencies:
        currencies.remove("USD")  # other dollars use the same sign
    if len(currencies) > 1:
        raise UnitError(f"{context}: the price is stated to be in {' and '.join(currencies)}. Keep one.")
    default = parse_unit("lbs/MWh") if "moer" in header.name.casefold() else Unit(signal)
    return replace(complete_units[0] if complete_units else default, currency=next(iter(currencies), None))
