"""The dashboard in real Chromium, against real workers."""

import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.live import ContractClient
from tests.streams.http.sample_pool import HTML_INJECTION

pytestmark = pytest.mark.slow
TOKEN = "a-token-for-the-test"
PAGES = [
    ("", "", "What jobs wait for"),
    ("jobs", "", "5 jobs"),
    ("job", "held", "Its run in site-region"),
    ("job", "done", "against a baseline"),
    ("job", "misspelt", "did you mean"),
    ("job", HTML_INJECTION, "Too little free CPU"),
    ("job", "absent", "No such job"),
    ("nodes", "", "2 nodes in 2 regions"),
    ("node", "site-node", "Forecast peak in the next 15 minutes"),
    ("node", HTML_INJECTION, f"{HTML_INJECTION}={HTML_INJECTION}"),
    ("node", "never-up", "No samples yet"),
    ("queues", "", "ml/vision"),
    ("queue", "ml", "Savings by month"),
    ("queue", "absent", "No such queue"),
    ("schedules", "", "No schedules"),
    ("grid", "", "lowest 100"),
    ("savings", "", "Where it comes from"),
    ("constructor", "", "No such page"),
]


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_every_page_renders_within_the_viewport_and_escapes_html(page, shared_worker, site, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    for name, subject, text in PAGES:
        page.goto(f"{shared_worker.url}/#/{name}?{urlencode({'pool': 'site', 'id': subject})}")
        expect(page.locator("main")).to_contain_text(text)
        expect(page.locator(".skeleton")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        assert page.locator("main img").count() == 0
        assert not re.search(
            r"undefined|NaN|\[object|could not be drawn|Could not load|\bJOB\b", page.inner_text("main")
        ), name
    expect(page.locator("html")).to_have_attribute("data-theme", scheme)


def test_the_content_security_policy_forbids_inline_and_cross_origin_content(page, shared_worker):
    policy = page.goto(shared_worker.url).headers["content-security-policy"]
    assert set(re.findall(r"'[^']*'|\S+:\S*|\*", policy)) == {"'none'", "'self'", "'script'"}


def test_a_job_is_found_opened_and_read_by_keyboard(page, shared_worker, site):
    page.goto(f"{shared_worker.url}/#/?pool=site")
    expect(page.get_by_text("Latest jobs")).to_be_visible()
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.keyboard.type("HELD")
    expect(page.locator("tbody tr")).to_have_count(1)
    for _ in range(9):  # past the seven states and the table
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("held waiting")
    page.locator(".chart").press("End")
    expect(page.locator(".readout")).to_contain_text("100 g CO₂e/kWh")


def test_the_page_prompts_for_a_token_and_polls_until_the_worker_stops(page, start_worker):
    worker = start_worker("[canary]\nshare = 0.5\nsettings.objective.cost = 0", LOWTIDE_WORKER_TOKEN=TOKEN)
    page.goto(worker.url)
    for token, text in (("wrong", "refused that token"), (TOKEN, "This pool is empty")):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text(text)
    with ContractClient(worker.kafka) as client:
        client.send_events({"type": "job.submitted", "job": "first", "cpu": 1})
    expect(page.get_by_role("link", name="first")).to_be_visible()
    expect(page.get_by_role("region", name="Canary against control")).to_contain_text("95% interval")
    assert TOKEN not in page.url + page.content()
    worker.kill()
    expect(page.locator(".warnings")).to_contain_text("The worker does not answer")
    expect(page.get_by_role("link", name="first")).to_be_visible()
