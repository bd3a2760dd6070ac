"""Combines the grid files given to `lowtide import` into one region's signals."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from policies.contract.values import format_time
from policies.errors import LowtideError
from streams.connectors.grid.feed import GridSlot
from streams.connectors.grid.regions import is_zone_code, match_region

if TYPE_CHECKING:
    from streams.connectors.grid.files import GridFile


class GridInputs(NamedTuple):
    region: str
    signals: dict[str, list[GridSlot]]
    kind: str
    notes: list[str]


def read_grid_files(paths: Sequence[Path], region: str | None, parse_options: Mapping[str, Any]) -> GridInputs:
    """Read and merge the signals of `region` from `paths`. `parse_options` contains the fields of `ParseOptions`."""
    if not paths:
        return GridInputs(region or "default", {}, "average", [])
    from streams.connectors.grid.files import read_grid_file  # imports pandas
    from streams.formats.tables import ParseOptions

    files = {path: read_grid_file(path, region, ParseOptions(**parse_options)) for path in paths}
    regions = list(dict.fromkeys(file.region for file in files.values() if file.region))
    if region is None:
        if not all(match_region([name], other) for name in regions for other in regions):
            raise LowtideError(f"The grid files are for {' and '.join(regions)}: name the region with --region.")
        region = next(iter(regions), "default")
    files, notes = _select_files(files, region)
    if not files:
        raise LowtideError(f"The grid files are for {' and '.join(regions)}, but --region is {region}.")
    if len(kinds := {file.kind for file in files.values() if "carbon" in file.signals}) > 1:
        raise LowtideError("The grid files mix average and marginal intensity: use one kind.")
    names = sorted({signal for file in files.values() for signal in file.signals})
    signals = {signal: _merge_slots(files, signal) for signal in names}
    notes += [note for file in files.values() for note in file.notes]
    return GridInputs(region, signals, next(iter(kinds), "average"), notes)


def _select_files(files: Mapping[Path, "GridFile"], region: str) -> tuple[dict[Path, "GridFile"], list[str]]:
    """Return the `files` that apply to `region`, and a note for each file that names another region."""
    selected = {
        path: file for path, file in files.items() if not file.region or match_region(file.region_names, region)
    }
    matched_signals, notes = {signal for file in selected.values() for signal in file.signals}, []
    for path, file in files.items():
        if path in selected:
            continue
        # A pricing node such as TH_NP15 may lie in the region, whereas another country's zone cannot.
        if matched_signals & file.signals.keys() or (is_zone_code(region) and is_zone_code(file.region or "")):
            notes.append(f"Left out {path}, which is for {file.region} and not {region}.")
        else:
            notes.append(f"Assumed: {path}, which is for {file.region}, applies to {region}.")
            selected[path] = file
    return selected, notes


def _merge_slots(files: Mapping[Path, "GridFile"], signal: str) -> list[GridSlot]:
    """Return the sorted slots of `signal` in `files`. Raises LowtideError for conflicting values or currencies."""
    sources = {slot: path for path, file in files.items() for slot in file.signals.get(signal, [])}
    if len(currencies := sorted({slot.currency for slot in sources if slot.currency})) > 1:
        raise LowtideError(f"The grid files have prices in {' and '.join(currencies)}: convert them to one currency.")
    slots = sorted(sources, key=lambda slot: slot[:2])
    for previous, slot in pairwise(slots):
        if slot.start < previous.start + previous.duration and slot.value != previous.value:
            raise LowtideError(
                f"{sources[previous]} and {sources[slot]} have different {signal} values for "
                f"{format_time(slot.start)}: {previous.value:g} and {slot.value:g}. Remove that period from one."
            )
    return list({slot.start: slot for slot in slots}.values())
