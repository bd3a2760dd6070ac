"""Compares the ledger's saving with the difference to `run-at-once`: `python -m benchmarks.ledger EVENTS...`."""

import argparse
from pathlib import Path

from policies.settings.policy import PolicySettings
from streams.formats.event_files import read_events
from streams.offline.simulation.run import reduce_gc_frequency, run_simulation
from streams.offline.simulation.savings import AT_ONCE, PERCENT_KEYS, compute_savings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("event_files", nargs="+", type=Path)
    for path in parser.parse_args().event_files:
        file = read_events(path)
        with reduce_gc_frequency():
            report = run_simulation(file, PolicySettings()).report
            reference = run_simulation(file, PolicySettings(policy=AT_ONCE)).report
        baseline = report | {
            "carbon_kg": report["carbon_kg"] + report["carbon_saved_kg"],
            "energy_cost": report["energy_cost"] + report["cost_saved"],
        }
        by_ledger, by_simulation = compute_savings(report, baseline), compute_savings(report, reference)
        for goal, key in PERCENT_KEYS.items():
            if key in by_simulation:
                print(
                    f"{path.name} {goal}: ledger {by_ledger[key]:.1f}%, simulate {by_simulation[key]:.1f}%", flush=True
                )


if __name__ == "__main__":
    main()
