"""Arrays, failures, schedules, maintenance and energy on the dashboard, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.streams.http.sample_pool import HTML_INJECTION

pytestmark = pytest.mark.slow


@pytest.fixture
def open_page(page, shared_worker, shared_client):
    """Return a function that opens a page of a new pool with one GPU node, and returns its `main` element."""
    node = {"node": "n", "cpu": 8, "memory": "64Gi", "gpu": 2, "gpu_power_limit_range": [100, 250]}
    shared_client.send_events({"type": "node.up"} | node)
    shared_worker.wait_for_response(f"/nodes/n?pool={shared_client.pool}")

    def open_route(name, query=""):
        page.goto(f"{shared_worker.url}/#/{name}?pool={shared_client.pool}&{query}")
        return page.locator("main")

    return open_route


def end_attempt(client, event_type, job, **fields):
    client.wait_for_decision("place", job)
    client.send_events({"type": event_type, "job": job} | fields)
    client.wait_for_decision("end", job)


def test_an_array_links_to_its_failed_tasks_and_their_cause(page, open_page, shared_client):
    shared_client.send_events({"type": "job.submitted", "job": "sweep", "cpu": 1, "array": {"count": 3}})
    end_attempt(shared_client, "job.finished", "sweep_0")
    end_attempt(shared_client, "job.failed", "sweep_1", exit_code=137, cause="out_of_memory")
    main = open_page("jobs")
    expect(main.locator("tbody tr")).to_have_count(1)
    expect(main).to_contain_text("1 of 3 finished")
    page.get_by_role("link", name="sweep").click()
    expect(main).to_contain_text("lowtide resubmit sweep --failed")
    page.get_by_role("link", name="Failed", exact=True).click()
    expect(main.locator("tbody tr")).to_contain_text(["out of memory, exit status 137"])
    page.get_by_role("link", name="sweep_1").click()
    expect(page.get_by_label("Why")).to_contain_text("out of memory, exit status 137")


def test_schedules_and_maintenance_windows_are_listed(open_page, shared_client):
    schedule = {"schedule": HTML_INJECTION, "cron": "0 22 29 2 *", "window": "9h", "template": {"cpu": 1}}
    window = {"start": "2999-03-06T08:00:00Z", "end": "2999-03-06T12:00:00Z"}
    shared_client.send_events({"type": "schedule.updated"} | schedule, {"type": "node.drain", "node": "n"} | window)
    expect(open_page("schedules").locator("tbody td")).to_contain_text([HTML_INJECTION, "0 22 29 2 *", "9 h"])
    for name, query in (("nodes", ""), ("node", "id=n")):
        expect(open_page(name, query)).to_contain_text("6 Mar, 08:00 to 6 Mar, 12:00")


def test_usage_is_grouped_by_several_fields_and_shows_the_measured_share(page, open_page, shared_client):
    shared_client.send_events({"type": "job.submitted", "job": "a", "cpu": 1, "gpu": 1, "user": "ada", "queue": "ml"})
    end_attempt(shared_client, "job.finished", "a", energy_kwh=1e-6)
    main = open_page("savings")
    page.get_by_role("group", name="Group by").get_by_role("button", name="User").click()
    table = page.get_by_role("region", name="Savings by queue and user")
    expect(table.locator("tbody td")).to_contain_text(["ml", "ada"])
    expect(table.locator("th")).to_contain_text(["Measured", "Core-hours"])
    page.get_by_label("From", exact=True).fill("2999-01-01")
    expect(main).to_contain_text("No job has run in this period")
