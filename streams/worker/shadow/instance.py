"""Derives the settings of a shadow worker."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import structs

from streams.kafka.topics import SHADOW_INSTANCE, Topics
from streams.runtime.supervision import log
from streams.settings.connectors import ConnectorSettings
from streams.settings.kafka import DEFAULT_BROKER
from streams.settings.loading import Settings, load_settings


def build_shadow_flags(config: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return flag overrides that set the instance to `shadow`, or to `shadow-NAME` if the settings name one."""
    kafka = load_settings(config, flags).kafka
    instance = kafka.instance if Topics(kafka).is_shadow else "-".join(filter(None, (SHADOW_INSTANCE, kafka.instance)))
    # The live inputs are on a running Kafka, unless the flags configure a local one.
    uses_local_kafka = flags.get("worker.kafka_port") or flags.get("worker.data_dir")
    return {"kafka.instance": instance, "kafka.broker": kafka.broker or (None if uses_local_kafka else DEFAULT_BROKER)}


def build_shadow_settings(settings: Settings, poll_feeds: bool) -> Settings:
    """Return `settings` without InfluxDB export and, unless `poll_feeds`, without pollers that write to live inputs."""
    connectors, defaults = settings.connectors, ConnectorSettings()
    connectors = structs.replace(connectors, influxdb=structs.replace(connectors.influxdb, write=()))
    log.info(
        "This worker is a shadow. Its decisions go to %s, and nothing acts on them.", Topics(settings.kafka).decisions
    )
    if not poll_feeds:
        if connectors.grid or connectors.prometheus.url or connectors.influxdb.url:
            log.warning("A shadow leaves the connectors to the live workers. If there are none, pass --poll-feeds.")
        connectors = structs.replace(connectors, grid={}, prometheus=defaults.prometheus, influxdb=defaults.influxdb)
    return structs.replace(settings, connectors=connectors)
