"""Builds a scenario from the public traces, runs `lowtide simulate` on it, and runs the independent audit."""

import json
import subprocess
import sys
import time
from pathlib import Path


class ScenarioRunner:
    def __init__(self, shared_directory: Path, directory: Path) -> None:
        self.shared_directory = shared_directory
        self.events_path, self.decisions_path = directory / "events.jsonl", directory / "decisions.jsonl"

    def run_scenario(self, scenario: str, *options: object, policy: str = "lowtide") -> dict:
        self.build_scenario(scenario, *options)
        self.run_simulation(policy)
        return self.audit_decisions()

    def build_scenario(self, scenario: str, *options: object) -> None:
        _run_python(
            self.shared_directory / "scenarios/build.py", scenario, self.events_path, *options
        ).check_returncode()

    def run_simulation(self, policy: str = "lowtide") -> float:
        """Run `lowtide simulate` with `policy`, and return its wall time in seconds."""
        start_time = time.perf_counter()
        _run_python(
            "-m", "streams.cli", "simulate", self.events_path, "--out", self.decisions_path, "--policy", policy
        ).check_returncode()
        return time.perf_counter() - start_time

    def audit_decisions(self) -> dict:
        return json.loads(
            _run_python(self.shared_directory / "scenarios/audit.py", self.events_path, self.decisions_path).stdout
        )


def _run_python(*arguments: object) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, check=False)
