import shutil
from collections.abc import Iterator

import pytest

from tests.streams.security.secured_broker import SecuredKafka


@pytest.fixture(scope="package")
def secured_kafka(tmp_path_factory: pytest.TempPathFactory) -> Iterator[SecuredKafka]:
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the test certificates")
    secured_kafka = SecuredKafka(tmp_path_factory.mktemp("secured"))
    with secured_kafka.kafka:
        yield secured_kafka
        secured_kafka.kafka.brokers[0].kill()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Mark each test that uses `secured_kafka` as slow, since that broker takes about 20 s to start."""
    for item in items:
        if "secured_kafka" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)
