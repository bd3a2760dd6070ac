"""Starts the demo from its command-line options."""

import os
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from msgspec import structs

from policies.contract.events import JobSubmitted
from policies.errors import LowtideError
from streams.cli.demo.display import DemoDisplay
from streams.cli.demo.fleet import SyntheticFleet
from streams.cli.demo.fleet_simulator import FleetSimulator
from streams.client.sending import translate_kafka_errors
from streams.formats.event_files import read_events
from streams.kafka.local import find_free_port, require_free_port
from streams.runtime.clock import AcceleratedClock, Clock
from streams.runtime.log_formatting import configure_logging
from streams.runtime.signals import stop_on_signal
from streams.settings.connectors import ConnectorSettings
from streams.settings.kafka import KafkaSettings
from streams.settings.loading import Settings, load_settings
from streams.worker.serve import ensure_broker, run_event_loop, validate_http_settings

DEFAULT_SPEED = 600.0


class DemoOptions(NamedTuple):
    seconds: float | None
    events: Path | None
    speed: float | None
    out: Path | None
    port: int | None
    kafka_port: int | None
    broker: str | None
    fleet_only: bool
    pool: str | None
    config: Path | None
    as_json: bool


def launch_demo(options: DemoOptions) -> None:
    configure_logging("error", "text")
    settings = load_settings(options.config, {"kafka.broker": options.broker})
    simulator, clock = _build_simulator(options)
    report: dict[str, Any] = {}
    with stop_on_signal(), translate_kafka_errors(), ExitStack() as stack:
        display = DemoDisplay(quiet=options.as_json)
        output_file = stack.enter_context(open(options.out or os.devnull, "wb", buffering=0))

        def handle_decision(decision: dict[str, Any]) -> None:
            display.show_decision(decision)
            output_file.write(orjson.dumps(decision, option=orjson.OPT_APPEND_NEWLINE))

        if isinstance(clock, AcceleratedClock):
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="lowtide-"))
            settings = _build_sandbox_settings(settings, options, directory)
            validate_http_settings(settings)
            display.print_line("Starting a worker ..." if options.broker else "Starting Kafka and a worker ...")
            settings = stack.enter_context(ensure_broker(settings, fsync=False))  # its data is deleted at exit
        from streams.cli.demo.run import DemoRunner, run_fleet_only

        stack.enter_context(display)
        if isinstance(clock, AcceleratedClock):
            demo = DemoRunner(settings, clock, simulator, display, handle_decision)
            run_event_loop(lambda: demo.run_demo(options.seconds))
            report |= demo.savings
        else:
            run_event_loop(lambda: run_fleet_only(settings.kafka, simulator, handle_decision, options.seconds))
        if options.as_json:
            print(orjson.dumps(report | {"decisions": display.decision_counts}).decode())


def _build_simulator(options: DemoOptions) -> tuple[FleetSimulator, Clock]:
    if options.events:
        events, actuals, problems = read_events(options.events)
        for problem in problems:
            print(problem, file=sys.stderr)
        start = next((event.time for event in events if isinstance(event, JobSubmitted)), None)
        if start is None:
            raise LowtideError(f"{options.events} submits no job, so there is nothing to simulate.")
        clock: Clock = AcceleratedClock(start, options.speed or DEFAULT_SPEED)
        return FleetSimulator(events, actuals, clock), clock
    # Beside real nodes and jobs, the synthetic ones use a separate pool.
    start, pool = float(int(time.time())), options.pool or ("demo" if options.fleet_only else "default")
    clock = Clock() if options.fleet_only else AcceleratedClock(start, options.speed or DEFAULT_SPEED)
    fleet = SyntheticFleet(start, pool)
    return FleetSimulator(fleet.generate_events(), fleet.actuals, clock), clock


def _build_sandbox_settings(settings: Settings, options: DemoOptions, directory: str) -> Settings:
    """Return `settings` with temporary topics, ports and data `directory`, and no connectors.

    An accelerated clock must never reach the configured topics, feeds or sinks.
    """
    prefix = f"{settings.kafka.prefix}demo-{uuid.uuid4().hex[:8]}."
    sandbox_kafka = structs.replace(settings.kafka, prefix=prefix, partitions=1)
    worker = structs.replace(
        settings.worker,
        port=options.port or _choose_port(settings.worker.port),
        kafka_port=options.kafka_port or _choose_port(settings.worker.kafka_port),
        data_dir=directory,
        url=None,
    )
    kafka = sandbox_kafka if options.broker else KafkaSettings(partitions=1)
    return structs.replace(settings, kafka=kafka, worker=worker, connectors=ConnectorSettings())


def _choose_port(port: int) -> int:
    try:
        require_free_port(port, "")
    except LowtideError:
        return find_free_port()
    return port
