"""Every file in the shared `inputs` directory, and real `sacct` output, parses to its documented values."""

from pathlib import Path

import orjson
import pytest

from policies.errors import LowtideError
from streams.connectors.joblogs.importer import ImportOptions, import_log
from streams.history.reading import read_history

FIRST_GRID_EVENTS = {
    "carbon_de.csv carbon_fr.csv": ("DE", {"carbon": 400}),
    "carbon_kg_per_mwh.csv": (None, {"carbon": 60}),
    "carbon_neso_national.csv": (None, {"carbon": 140}),
    "carbon_neso_regional.csv": ("London", {"carbon": 190}),
    "price_ore.csv": (None, {"price": 850}),
    "price_unit_column.csv": (None, {"price": 85, "currency": "EUR"}),
    "price_currency_column.csv": (None, {"price": 410, "currency": "PLN"}),
    "price_hour_ranges.csv": (None, {"price": 80, "start": "2026-03-02T00:00:00Z", "duration": 3600}),
    "price_entsoe.csv": (None, {"price": 80.5, "currency": "EUR", "start": "2026-03-01T23:00:00Z"}),
}
JOB_AND_GPU_COUNTS = {
    "inputs/jobs_gres.txt": (1, 4),
    "inputs/jobs_uneven_gpus.txt": (1, 5),
    "inputs/jobs_line_break.txt": (3, 0),
    "outside/samples/slurm/sacct_finished.txt": (9, 3),
    "outside/samples/slurm/sacct_finished_delimiter.txt": (9, 3),
}
LAST_LOAD_VALUES = {
    "load_gpu_index.csv": [0.95, 0],
    "load_nvidia_smi.csv": [95, 15000, 0, 3],
    "load_grafana_units.csv": [38.9 * 2**30],
}


@pytest.mark.slow
def test_shared_inputs_parse_to_documented_values(shared: Path, tmp_path: Path) -> None:
    def import_events(log: str, event_type: str, grid_names: str = "", region: str | None = None) -> list[dict]:
        grids = [shared / "inputs" / name for name in grid_names.split()]
        import_log(shared / log, tmp_path / "events.jsonl", ImportOptions(grids, region))
        events = map(orjson.loads, (tmp_path / "events.jsonl").read_bytes().splitlines())
        return [event for event in events if event["type"] == event_type]

    for names, (region, expected) in FIRST_GRID_EVENTS.items():
        assert import_events("inputs/jobs.txt", "grid", names, region)[0].items() >= expected.items(), names
    for log, expected_counts in JOB_AND_GPU_COUNTS.items():
        jobs = import_events(log, "job.submitted")
        assert (len(jobs), sum(job.get("gpu", 0) * job.get("replicas", 1) for job in jobs)) == expected_counts, log
    for name, expected_values in LAST_LOAD_VALUES.items():
        history = read_history(shared / "inputs" / name)
        assert [series.values[-1] for series in history.series] == pytest.approx(expected_values), name
    with pytest.raises(LowtideError, match="No carbon value covers any job"):
        import_events("inputs/jobs.txt", "grid", "carbon_gap.csv")
    with pytest.raises(LowtideError, match="5 were still running"):
        import_events("outside/samples/slurm/sacct_active.txt", "job.submitted")
    with pytest.raises(LowtideError, match="column ds"):
        read_history(shared / "inputs" / "load_integer_steps.csv")
