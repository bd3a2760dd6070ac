"""Validates the deployment files with the programs that read them. Runs no container."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import pytest
import yaml

from streams.cli.main import main
from streams.settings.loading import load_settings
from tests.live import ROOT
from tests.streams.executors.kubernetes.control_plane import require_programs

pytestmark = pytest.mark.slow
COMPOSE_DIRECTORY = ROOT / "compose"


def run_program(*arguments: object) -> subprocess.CompletedProcess[str]:
    require_programs(str(arguments[0]))
    return subprocess.run(list(map(str, arguments)), env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)


def check_flags(arguments: list[str]) -> None:
    command = main.get_command(main.make_context("lowtide", [], resilient_parsing=True), arguments[0])
    assert command is not None
    command.make_context(arguments[0], arguments[1:])


@pytest.fixture
def compose_copy(tmp_path: Path) -> Path:
    return Path(shutil.copytree(COMPOSE_DIRECTORY, tmp_path / "compose", ignore=shutil.ignore_patterns(".env")))


@pytest.fixture
def services(compose_copy: Path) -> dict[str, Any]:
    run_program(compose_copy / "make-secrets.sh").check_returncode()
    result = run_program("docker-compose", "--file", compose_copy / "compose.yaml", "config", "--format", "json")
    assert result.returncode == 0, result.stderr
    return dict(json.loads(result.stdout)["services"])


def test_nothing_starts_with_a_default_password(compose_copy: Path) -> None:
    assert (
        "run make-secrets.sh first"
        in run_program("docker-compose", "--file", compose_copy / "compose.yaml", "config").stderr
    )
    run_program(compose_copy / "make-secrets.sh")
    secrets = (compose_copy / ".env").read_text()
    assert len({line.partition("=")[2] for line in secrets.split()}) == 4
    assert (compose_copy / ".env").stat().st_mode & 0o077 == 0
    run_program(compose_copy / "make-secrets.sh")
    assert (compose_copy / ".env").read_text() == secrets


def test_ports_are_on_loopback_and_mounts_and_health_checks_exist(services: dict[str, Any]) -> None:
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", []) if mount["type"] == "bind"]
    assert all(Path(mount["source"]).exists() and mount["read_only"] for mount in mounts)
    assert {name for name, service in services.items() if "healthcheck" not in service} == {"topics", "fleet"}


def test_lowtide_accepts_the_flags_and_settings_that_compose_gives_it(
    services: dict[str, Any], monkeypatch: pytest.MonkeyPatch
) -> None:
    check_flags(services["fleet"]["command"])
    check_flags(services["worker-2"]["command"])
    for name, value in services["worker-2"]["environment"].items():
        monkeypatch.setenv(name, value)
    settings = load_settings(COMPOSE_DIRECTORY / "lowtide" / "lowtide.toml")
    [telegraf] = tomllib.loads((COMPOSE_DIRECTORY / "telegraf.conf").read_text())["outputs"]["kafka"]
    assert (settings.kafka.servers, settings.connectors.metric_topics) == (telegraf["brokers"], (telegraf["topic"],))
    assert settings.connectors.influxdb.token == services["influxdb"]["environment"]["DOCKER_INFLUXDB_INIT_ADMIN_TOKEN"]
    assert settings.worker.url == "http://worker-2:6066"


@pytest.mark.parametrize("manifest", ["workers.yaml", "executor.yaml"])
def test_lowtide_accepts_the_flags_and_settings_in_the_manifests(manifest: str, tmp_path: Path) -> None:
    settings = tmp_path / "lowtide.toml"
    settings.write_text(
        yaml.safe_load((COMPOSE_DIRECTORY / "kubernetes" / "settings.yaml").read_text())["data"]["lowtide.toml"]
    )
    assert load_settings(settings).kafka.broker
    deployment = next(yaml.safe_load_all((COMPOSE_DIRECTORY / "kubernetes" / manifest).read_text()))
    arguments = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    check_flags([argument.replace("/etc/lowtide", str(tmp_path)) for argument in arguments])


def test_prometheus_accepts_its_settings_and_each_alert_fires_only_on_its_fault() -> None:
    for arguments in (
        ("check", "config", "--syntax-only", COMPOSE_DIRECTORY / "prometheus" / "prometheus.yml"),
        ("test", "rules", Path(__file__).with_name("alerts.test.yml")),
    ):
        result = run_program("promtool", *arguments)
        assert result.returncode == 0, result.stdout + result.stderr
