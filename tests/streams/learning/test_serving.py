import subprocess
import sys
import time

import numpy as np
import orjson
import pytest
from msgspec import structs
from safetensors.numpy import load_file, save_file

from policies.contract.parse import parse_event
from policies.errors import SettingsError
from policies.scheduler.cycle import Scheduler
from policies.settings.policy import PolicySettings
from policies.state.pool import PoolState
from streams.settings.policy_weights import BUNDLED_POLICY_FILE, FORMAT_METADATA, read_network, write_network
from streams.worker.planner_factory import create_planner
from tests.policies.planner.learned.test_planner import build_network
from tests.policies.pool_driver import build_job, build_node
from tests.streams.offline.simulation.event_files import (
    HOUR,
    START,
    build_carbon_drop_events,
    build_flexible_workload,
    invoke_cli,
    invoke_cli_json,
    read_json_lines,
    write_event_file,
)
from tests.streams.worker.test_pools import ShardHarness


def test_simulate_with_the_shipped_policy_is_deterministic(tmp_path):
    events, output_paths = (
        write_event_file(tmp_path / "e.jsonl", build_flexible_workload(3)),
        [tmp_path / "a", tmp_path / "b"],
    )
    reports = [invoke_cli_json("simulate", events, "--policy", "learned", "--out", out) for out in output_paths]
    assert (reports[0]["carbon_kg"], reports[0]["late_jobs"]) == (pytest.approx(0.3), 0)
    assert output_paths[0].read_bytes() == output_paths[1].read_bytes()
    assert read_json_lines(output_paths[0])[0]["audit"]["policy"] == "learned"


def test_policy_file_overrides_the_shipped_policy(tmp_path):
    events, file = write_event_file(tmp_path / "e.jsonl", build_flexible_workload(1)), tmp_path / "own.safetensors"
    write_network(build_network({"planner.min_saving": 1}), file, "by hand")
    invoke_cli_json(
        "simulate", events, "--policy", "learned", "--set", f"policy_file={file}", "--out", tmp_path / "out"
    )
    assert (
        f"Learned policy {read_network(file).version} set planner.min_saving"
        in read_json_lines(tmp_path / "out")[0]["reason"]
    )


@pytest.mark.parametrize(
    ("tensors", "about", "cause"),
    [
        ({}, {"format": "lowtide-policy/2"}, "not a policy of this version"),
        ({}, {"levers": "other"}, "not a policy of this version"),
        ({"1.bias": np.zeros(3, np.float32)}, {}, "layers do not match"),
        ({"usual": np.zeros(3, np.float32)}, {}, "wrong number of inputs"),
        ({"0.bias": np.full(32, np.nan, np.float32)}, {}, "not finite"),
        ({"stray": np.zeros(1, np.float32)}, {}, "lacks the tensor"),
        ({"stray": np.zeros(10**5, np.float32)}, {}, "larger than"),
    ],
)
def test_invalid_policy_file_raises_settings_error(tmp_path, tensors, about, cause):
    save_file(
        load_file(BUNDLED_POLICY_FILE) | tensors, file := tmp_path / "bad", FORMAT_METADATA | {"head": "clip"} | about
    )
    with pytest.raises(SettingsError, match=cause):
        read_network(file)


@pytest.mark.parametrize("content", [None, b"", b"not a model", BUNDLED_POLICY_FILE.read_bytes()[:-9]], ids=range(4))
def test_simulate_fails_on_an_unreadable_policy_file(tmp_path, content):
    events, file = write_event_file(tmp_path / "e.jsonl", build_flexible_workload(1)), tmp_path / "p"
    content is None or file.write_bytes(content)
    result = invoke_cli("simulate", events, "--policy", "easy", "--policy", "learned", "--set", f"policy_file={file}")
    assert result.exit_code == 1
    assert f"{file} cannot be used" in result.output


def test_missing_policy_file_puts_the_planner_in_degraded_mode(tmp_path):
    state, settings = PoolState("default"), PolicySettings(policy="learned", policy_file=str(tmp_path / "gone"))
    scheduler = Scheduler(state, settings, create_planner(state, settings), 0)
    scheduler.run_until_idle(0)
    assert "gone cannot be used" in scheduler.modes["planner"]


@pytest.mark.slow
def test_serving_imports_neither_torch_nor_the_extra(tmp_path):
    events = write_event_file(tmp_path / "e.jsonl", build_flexible_workload(1))
    code = (
        "import sys; from streams.cli.main import main; main(sys.argv[1:], standalone_mode=False); "
        "sys.exit(any(name in sys.modules for name in ('torch', 'gymnasium', 'stable_baselines3')))"
    )
    subprocess.run([sys.executable, "-c", code, "simulate", events, "--policy", "learned"], check=True)


def test_simulate_reports_the_captured_share_of_the_possible_saving(tmp_path):
    """Only region A's low-carbon hours are published before the scheduling decision."""
    known, unknown = (
        build_carbon_drop_events("A"),
        [entry | {"time": entry["start"]} for entry in build_carbon_drop_events("B")],
    )
    jobs = [build_job(home, runtime="1h", watts=1000, home=home, deadline=START + 12 * HOUR) for home in "AB"]
    events = write_event_file(
        tmp_path / "e.jsonl", [build_node("a", region="A"), build_node("b", region="B"), *known, *unknown, *jobs]
    )
    reports = invoke_cli_json("simulate", events, "--limit")
    assert reports["lowtide"]["least_carbon_kg"] == pytest.approx(0.2)
    assert [entry["carbon_captured_pct"] for entry in reports.values()] == pytest.approx([50, 0])
    assert "lowtide captured 50% of the carbon" in invoke_cli("simulate", events, "--limit").output


def test_a_file_without_a_grid_has_no_limit(tmp_path):
    events = write_event_file(tmp_path / "e.jsonl", [build_node("a"), build_job("j", runtime="1h")])
    assert "There is no limit to give" in invoke_cli("simulate", events, "--limit").output


def test_worker_reloads_a_new_policy_file_without_a_restart(tmp_path):
    shard, now = ShardHarness(), time.time() // HOUR * HOUR
    shard.pools.signals.grid |= {
        index: parse_event(entry, now) for index, entry in enumerate(build_carbon_drop_events(start=now))
    }
    shard.run_round(build_node("n", region="DE"))
    for name, position in (("a", 0.5), ("b", -0.5)):
        write_network(build_network({"planner.caution": position}), file := tmp_path / name, "by hand")
        shard.context.settings = structs.replace(shard.context.settings, policy="learned", policy_file=str(file))
        shard.run_round(build_job(name, runtime="1h", watts=1000, deadline=now + 20 * HOUR))
        reasons = [orjson.loads(value)["reason"] for key, value in shard.entry.decisions if key == name.encode()]
        assert f"Learned policy {read_network(file).version}" in reasons[0]
