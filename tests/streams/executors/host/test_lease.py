"""The node lease, on real Kafka."""

from unittest.mock import Mock

import pytest

from streams.executors.executor_client import ExecutorClient, run_with_reconnect
from streams.executors.host.lease import LeaseRecord, open_lease
from streams.settings.kafka import KafkaSettings


@pytest.mark.usefixtures("topics")
@pytest.mark.slow
async def test_takeover_that_fails_before_its_callback_completes_is_detected_again(kafka: KafkaSettings) -> None:
    on_takeover = Mock(side_effect=[PermissionError, None])

    async def run_session(client: ExecutorClient) -> None:
        async with open_lease(client, "h1", LeaseRecord("host-a", "a", "a", 30)) as lease:
            await lease.acquire(on_takeover)
            await lease.release()
        async with open_lease(client, "h1", LeaseRecord("host-b", "b", "b", 30)) as lease:
            with pytest.raises(PermissionError):
                await lease.acquire(on_takeover)
            await lease.acquire(on_takeover)
            await lease.acquire(on_takeover)

    await run_with_reconnect(kafka, "default", run_session)
    assert on_takeover.call_count == 2
