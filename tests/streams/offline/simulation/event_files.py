"""Helpers that build event files and invoke the CLI in-process."""

from pathlib import Path
from typing import Any

import orjson
from click.testing import CliRunner, Result

from streams.cli.main import main
from tests.policies.pool_driver import build_job, build_node

START = 1_700_006_400  # a midnight
HOUR = 3600


def write_event_file(path: Path, events: list[dict[str, Any]]) -> Path:
    path.write_bytes(b"".join(orjson.dumps({"time": START} | event) + b"\n" for event in events))
    return path


def read_json_lines(path: Path) -> list[Any]:
    return [orjson.loads(line) for line in path.read_bytes().splitlines()]


def invoke_cli(*arguments: object, **environment: str) -> Result:
    return CliRunner().invoke(main, list(map(str, arguments)), env=environment, catch_exceptions=False)


def invoke_cli_json(*arguments: object, **environment: str) -> Any:
    result = invoke_cli(*arguments, "--json", **environment)
    assert result.exit_code == 0, result.output
    return orjson.loads(result.stdout)


def build_carbon_drop_events(region: str = "DE", start: float = START) -> list[dict[str, Any]]:
    """Return hourly grid events for `region` from `start`: 400 g/kWh for six hours, then 100."""
    return [
        {"type": "grid", "region": region, "start": start + hour * HOUR, "carbon": 400 if hour < 6 else 100}
        for hour in range(48)
    ]


def build_flexible_workload(job_count: int, slack: float = 12 * HOUR, **fields: Any) -> list[dict[str, Any]]:
    """Return a node, grid events and `job_count` one-hour jobs of 1 kW, submitted 30 s apart."""
    times = [START + 30 * number for number in range(job_count)]
    submits = [
        build_job(f"j{submit_time}", time=submit_time, runtime="1h", deadline=submit_time + slack, watts=1000, **fields)
        for submit_time in times
    ]
    return [build_node("n1", 1000, region="DE"), *build_carbon_drop_events(), *submits]
