"""Compares the ledger with the independent audit on one `power` window: `python -m benchmarks.energy`.

It also compares the ledger's estimate of the saving by slowing with the true one, which the profiles determine.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.scenarios import ScenarioRunner
from policies.contract.convert import convert_value
from policies.contract.events import JobSubmitted
from policies.settings.policy import PolicySettings
from policies.state.energy_records import WATT_SECONDS_PER_KWH
from streams.formats.event_files import EventFile, read_events
from streams.offline.simulation.run import reduce_gc_frequency, run_simulation


def compute_unlimited_kwh(file: EventFile) -> float:
    """Return the energy of all jobs in `file` with no GPU power limit and no restart."""
    watt_seconds = 0.0
    for spec in (event for event in file.events if type(event) is JobSubmitted):
        actual = file.actuals[spec.pool, spec.job]
        watt_seconds += actual.power_profile[-1][1] * spec.replicas * (actual.runtime or spec.runtime)
    return watt_seconds / WATT_SECONDS_PER_KWH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--start", default="2023-04-03")
    options = parser.parse_args()
    settings = convert_value({"objective": {"carbon": 1, "cost": 0}}, PolicySettings)
    with tempfile.TemporaryDirectory() as directory:
        runner = ScenarioRunner(options.shared, Path(directory))
        runner.build_scenario("power", "--start", options.start)
        file = read_events(runner.events_path)
        with reduce_gc_frequency(), runner.decisions_path.open("wb") as out:
            report = run_simulation(file, settings, out).report
        audit = runner.audit_decisions()
    for name in ("energy_kwh", "carbon_kg", "energy_cost"):
        print(f"{name}: ledger {report[name]:,.3f}, audit {audit[name]:,.3f}, {report[name] / audit[name] - 1:+.5%}")
    print(f"broken rules: {audit['broken_rules']}; measured: {report['measured_kwh'] / report['energy_kwh']:.2%}")
    true_kwh = compute_unlimited_kwh(file) - audit["energy_kwh"]
    print(f"saved by slowing: estimated {report.get('slowing_saved_kwh', 0):,.0f} kWh, ", end="")
    print(f"true {true_kwh:,.0f} kWh (net of {audit['stops']:,} restarts)")


if __name__ == "__main__":
    main()
