import shutil
from collections.abc import Iterator

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.live import TIMEOUT_SECONDS, ContractClient, WorkerProcess
from tests.streams.http.sample_pool import populate_pool

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def site(shared_worker: WorkerProcess) -> Iterator[ContractClient]:
    """Yield the client of the sample pool on the shared worker. Tests must not modify the pool."""
    with ContractClient(shared_worker.kafka, "site") as client:
        populate_pool(client, shared_worker.wait_for_response)
        yield client


@pytest.fixture(scope="module")
def browser():
    if (executable := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("chromium is not on PATH: .ci/servers-browser.sh installs it")
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser


@pytest.fixture
def page(browser):
    """Provide a `browser` page. A script error, a CSP violation or a non-loopback request fails the test."""
    errors = []
    with browser.new_page() as page:
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page.on("pageerror", errors.append)
        page.on(
            "console",
            lambda message: (
                message.type == "error" and "Failed to load" not in message.text and errors.append(message.text)
            ),
        )
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or errors.append(request.url))
        yield page
    assert not errors
