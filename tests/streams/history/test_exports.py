"""Load histories in the formats that nvidia-smi, Grafana and metric stores export."""

import numpy as np
import pytest

from policies.errors import LowtideError
from streams.history.reading import read_history


@pytest.fixture
def read_last_values(tmp_path):
    """Return a function that repeats `rows` for 10 minutes and returns each series' last value."""

    def read_last_values(header: str, *rows: str, **options) -> dict[tuple[str, str], float]:
        lines = [row.format(time=f"2026-03-02 00:0{minute}:00", step=minute) for minute in range(10) for row in rows]
        (tmp_path / "load.csv").write_text("\n".join([header, *lines]))
        history = read_history(tmp_path / "load.csv", **options)
        return {(series.name, series.metric): pytest.approx(series.values[-1]) for series in history.series}

    return read_last_values


@pytest.mark.parametrize("column", ["gpu", "GPU Index", "gpu_id", "cpu", "core", "device", "rank"])
def test_index_column_separates_series_and_is_not_forecast(read_last_values, column):
    assert read_last_values(f"time,host,{column},util", "{time},a,0,0.95", "{time},a,1,0") == {
        (f"a/{column}=0", "util"): 0.95,
        (f"a/{column}=1", "util"): 0,
    }


def test_gpu_index_beside_a_uuid_is_not_forecast(read_last_values):
    values = read_last_values("time,Hostname,gpu,UUID,util", "{time},a,0,GPU-ab,0.95", "{time},a,1,GPU-cd,0")
    assert values == {("a/gpu=0", "util"): 0.95, ("a/gpu=1", "util"): 0}


def test_integer_percentages_and_row_numbers_do_not_separate_series(read_last_values):
    assert read_last_values("index,time,host,gpu,cpu", "{step},{time},a,{step},4") == {("a", "gpu"): 9, ("a", "cpu"): 4}


def test_text_label_separates_series_only_where_times_repeat(read_last_values):
    assert set(read_last_values("time,host,mount,used", "{time},a,root,1", "{time},a,data,2")) == {
        ("a/mount=root", "used"),
        ("a/mount=data", "used"),
    }
    assert set(read_last_values("time,host,job,used", "{time},a,job{step},1")) == {("a", "used")}


@pytest.mark.parametrize(("percent", "mebibytes"), [(" %", " MiB"), ("", "")])
def test_nvidia_smi_gives_a_series_for_each_gpu_and_metric(read_last_values, percent, mebibytes):
    values = read_last_values(
        "timestamp, index, name, driver_version, pstate, utilization.gpu [%], memory.used [MiB], fan.speed [%]",
        f"{{time}}.120, 0, NVIDIA A40, 550.54, P{{step}}, 95{percent}, 15000{mebibytes}, [N/A]",
        f"{{time}}.123, 1, NVIDIA A40, 550.54, P8, 0{percent}, 3{mebibytes}, [Not Supported]",
    )
    assert values == {
        ("index=0", "utilization.gpu [%]"): 95,
        ("index=0", "memory.used [MiB]"): 15000,
        ("index=1", "utilization.gpu [%]"): 0,
        ("index=1", "memory.used [MiB]"): 3,
    }


def test_cells_in_different_units_become_one_series_in_one_unit(read_last_values):
    values = read_last_values("sep=,\nTime,host,used,rate", "{time},a,900 MiB,8 Mb/s", "{time},b,1.5 GiB,2 kB/s")
    assert values == {("a", "used"): 900 * 2**20, ("a", "rate"): 1e6, ("b", "used"): 1.5 * 2**30, ("b", "rate"): 2e3}


def test_long_format_has_a_metric_and_a_unit_in_each_row(read_last_values):
    table = ("time,host,metric,value,unit", "{time},a,cpu,40,%", "{time},a,power,0.3,kW")
    assert read_last_values(*table) == {("a", "cpu"): 0.4, ("a", "power"): 300}
    assert read_last_values(*table, metric_names=["power"]) == {("a", "power"): 300}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (("time,host,cpu", "{time},a,0.1", "{time},a,0.9"), "line 3 has a second cpu value"),
        (("time,host,gpu,util", "{time},a,1{step},0.1", "{time},a,2{step},0.9"), "second gpu value"),
        (("time,name,util", "{time}.120,A40,95", "{time}.123,A40,0"), "several series"),
        (("time,host,used", "{time},a,5 blocks"), "line 2, column used: 'blocks' is not a known unit"),
        (("time,host,used", "{time},a,5 MiB", "{time},b,5 W"), "line 3: used mixes units of bytes and watts"),
        (("unique_id,ds,cpu", "a,{step},0.1"), "column ds holds step numbers"),
    ],
)
def test_ambiguous_history_is_rejected_with_cause(read_last_values, table, message):
    with pytest.raises(LowtideError, match=message):
        read_last_values(*table)


def test_elapsed_time_with_a_unit_sets_the_step(tmp_path):
    (path := tmp_path / "load.csv").write_text("unique_id,ds (h),cpu\na,1,0.1\na,2,0.2\n")
    assert read_history(path).series[0].step_seconds == 3600


def test_interleaved_series_resolve_ambiguous_local_times(tmp_path):
    clocks = ["01:30", "02:00", "02:30", "02:00", "02:30", "03:00"]
    rows = [f"2026-10-25 {clock},a,{gpu},{index}.5" for index, clock in enumerate(clocks) for gpu in (0, 1)]
    (path := tmp_path / "load.csv").write_text("\n".join(["Time (Europe/Berlin),host,gpu,util", *rows]))
    np.testing.assert_array_equal([series.values for series in read_history(path).series], [np.arange(6) + 0.5] * 2)
