"""Dashboard tests in Chromium beyond the demo data: a token, several pools and months, failures and 1,000 nodes."""

import re
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlencode

import orjson
import pytest
from playwright.sync_api import expect

from policies.contract.values import HOUR, parse_time
from tests.kafka import create_isolated_settings
from tests.live import ContractClient, WorkerProcess, wait_until

pytestmark = pytest.mark.slow
TOKEN = "a-token-for-the-test"


class DashboardDeployment:
    """A worker with a token, whose clock the test sets."""

    def __init__(self, broker: str, directory: Path, start_time: float) -> None:
        self._offset_path = directory / "clock-offset"
        self.set_time(start_time)
        environment = {"LOWTIDE_WORKER_TOKEN": TOKEN}
        self.worker = WorkerProcess(
            create_isolated_settings(broker), directory, "", environment, "tests.streams.http.offset_clock"
        )

    def set_time(self, now: float) -> None:
        self._offset = now - time.time()
        temporary_path = self._offset_path.with_suffix(".new")
        temporary_path.write_text(str(self._offset))
        temporary_path.replace(self._offset_path)

    def get_time(self) -> float:
        return time.time() + self._offset

    def connect_client(self, pool: str) -> ContractClient:
        return ContractClient(self.worker.kafka, pool)

    def send_events(self, client: ContractClient, *events: dict) -> None:
        """Send `events`, which share a topic, in one record, to preserve their order."""
        stamped = [{"pool": client.pool, "time": self.get_time()} | event for event in events]
        client.send_raw_records(client.topics.get_input_topic(events[0]["type"]), orjson.dumps(stamped))

    def wait_for_response(self, path: str, predicate=bool):
        def get_body():
            status, body = self.worker.get(path, Authorization=f"Bearer {TOKEN}")
            return status == 200 and predicate(body) and body

        return wait_until(get_body)

    def send_carbon(self, client: ContractClient, region: str, values: list[float]) -> None:
        """Send `values` as the hourly carbon intensity of `region`, starting at the current hour."""
        hour = self.get_time() // HOUR * HOUR
        events = [
            {"type": "grid", "region": region, "start": hour + index * HOUR, "carbon": value}
            for index, value in enumerate(values)
        ]
        self.send_events(client, *events)
        self.wait_for_response(f"/grid/{region}", lambda grid: grid["carbon"] and grid["carbon"]["now"] == values[0])

    def open_page(self, page, name: str = "", **query: str) -> None:
        is_first_visit = page.url == "about:blank"
        page.goto(f"{self.worker.url}/#/{name}?{urlencode(query)}")
        if is_first_visit:
            page.get_by_label("Token").fill(TOKEN)
            page.keyboard.press("Enter")


def build_node(name: str, region: str, **fields) -> dict:
    return {"type": "node.up", "node": name, "region": region, "cpu": 16, "memory": "64Gi"} | fields


def build_job(name: str, **fields) -> dict:
    return {"type": "job.submitted", "job": name, "cpu": 1} | fields


def get_past_months() -> list[datetime]:
    """Return the 15th day of each of the two previous months."""
    middle = datetime.now(UTC).replace(day=15, hour=12, minute=0, second=0, microsecond=0)
    return [(middle - timedelta(days=days)).replace(day=15) for days in (61, 30)]


@pytest.fixture(scope="module")
def deployment(broker, tmp_path_factory):
    """In the pool `teams`, each of three 100 kWh jobs saved 40 kg by running at 100 g/kWh instead of 500."""
    months = get_past_months()
    deployment = DashboardDeployment(broker, tmp_path_factory.mktemp("dashboard"), months[0].timestamp())
    try:
        deployment.worker.wait_until_ready()
        with deployment.connect_client("teams") as client:
            deployment.send_events(client, build_node("dirty-1", "dirty"), build_node("clean-1", "clean"))
            deployment.wait_for_response("/overview?pool=teams", lambda overview: overview["nodes"] == {"up": 2})
            for month, queues in zip(months, (["ml/vision"], ["ml/speech", "mlops"]), strict=True):
                deployment.set_time(month.timestamp())
                run_moved_jobs(deployment, client, queues)
            deployment.set_time(time.time())
            deployment.send_carbon(client, "clean", [100] * 48)
        yield deployment
    finally:
        deployment.worker.kill()


def run_moved_jobs(deployment: DashboardDeployment, client: ContractClient, queues: list[str]) -> None:
    deployment.send_carbon(client, "dirty", [500] * 4)
    deployment.send_carbon(client, "clean", [100] * 4)
    fields = {"home": "dirty", "regions": ["dirty", "clean"], "runtime": "1h", "watts": 100_000}
    deployment.send_events(client, *(build_job(queue, queue=queue, **fields) for queue in queues))
    end_times = {
        queue: parse_time(client.wait_for_decision("place", queue, region="clean")["time"]) + HOUR for queue in queues
    }
    deployment.set_time(max(end_times.values()))
    deployment.send_events(
        client, *({"type": "job.finished", "job": job, "time": end} for job, end in end_times.items())
    )
    for queue in queues:
        client.wait_for_decision("end", queue)


def get_stat(page, label: str):
    return page.locator(".stat", has=page.get_by_text(label, exact=True))


def get_state_button(page, label: str):
    return page.get_by_role("group", name="State").get_by_role("button", name=label)


def test_the_overview_reports_each_kind_of_problem_and_links_to_it(page, deployment):
    with deployment.connect_client("failures") as client:
        deployment.send_events(client, *(build_node(f"n{index}", "east") for index in range(12)))
        deployment.wait_for_response("/overview?pool=failures")
        deployment.open_page(page, pool="failures")
        health = page.get_by_role("region", name="Health")
        expect(health).to_contain_text("No problems")

        deployment.send_events(client, *({"type": "node.down", "node": f"n{index}"} for index in range(3)))
        deployment.wait_for_response("/overview?pool=failures", lambda overview: overview["nodes"].get("down") == 3)
        deadline = deployment.get_time() + 1
        deployment.send_events(
            client, build_job("crash"), build_job("slow", deadline=deadline), build_job("typo", gpus=1)
        )
        client.wait_for_decision("place", "crash")
        deployment.send_events(client, {"type": "job.failed", "job": "crash"})
        deployment.send_events(client, {"type": "grid", "region": "east", "start": deadline - 30 * HOUR, "carbon": 50})
        client.send_raw_records(client.topics.nodes, b'{"payload": "private text"')
    deployment.worker.config_file.write_text("not TOML")
    try:
        for text in ("3 of 12 nodes down", "1 failed job", "1 late job", "1 rejected job", "1 stale feed"):
            expect(health).to_contain_text(text)
        expect(health).to_contain_text("Degraded (settings)")
    finally:
        deployment.worker.config_file.write_text("")
    expect(health).to_contain_text("2 refused events")
    expect(health).to_contain_text("not valid JSON")
    assert "private text" not in page.content()
    for link, expected in (("failed job", ["crash"]), ("late job", ["slow"]), ("nodes down", ["n0", "n1", "n2"])):
        health.get_by_role("link", name=link).click()
        expect(page.locator("tbody .name")).to_have_text(expected)
        page.go_back()


@pytest.mark.parametrize("path", ["savings/history", "rejections"])
def test_a_failed_request_is_not_shown_as_an_empty_result(page, deployment, path):
    page.route(f"**/{path}?*", lambda route: route.fulfill(status=500, json={"error": "Injected failure."}))
    deployment.open_page(page, pool="teams")
    expect(page.locator("main")).to_contain_text("Injected failure.")
    assert not re.search("Nothing to compare|No problems", page.inner_text("main"))


def test_the_savings_headline_names_its_period_and_equals_the_end_of_the_chart(page, deployment):
    deployment.open_page(page, "savings", pool="teams")
    first, second = (f"{month:%B %Y}" for month in get_past_months())
    expect(get_stat(page, "Carbon saved")).to_contain_text(re.compile(f"120 kg.*from {first} to {second}", re.DOTALL))
    page.locator(".chart").press("End")
    expect(page.locator(".readout b").first).to_have_text("120 kg")


def test_a_queue_page_shows_its_savings_by_month_with_its_descendants(page, deployment):
    deployment.open_page(page, "queue", pool="teams", id="ml")
    rows = page.get_by_role("region", name="Savings by month").locator("tbody tr")
    expect(rows).to_contain_text([f"{month:%B %Y}40 kg" for month in get_past_months()])
    expect(get_stat(page, "Carbon saved")).to_contain_text("80 kg")
    deployment.open_page(page, "savings", pool="teams")
    page.get_by_role("link", name="ml/speech").click()
    expect(rows).to_have_text([re.compile(f"{get_past_months()[1]:%B %Y}40 kg")])


def test_a_second_pool_has_its_own_queues_with_current_and_average_shares(page, deployment):
    with deployment.connect_client("second") as client:
        deployment.send_events(client, build_node("g1", "west", gpu=8))
        deployment.send_events(client, build_job("train", gpu=4, queue="research/vision/video"))
        client.wait_for_decision("place", "train")
    deployment.open_page(page, "queues", pool="teams")
    page.get_by_label("Pool").select_option("second")
    expect(page.locator("tbody .name")).to_have_text(["research", "research/vision", "research/vision/video"])
    expect(page.locator("th").nth(2)).to_have_text("Average share")
    expect(page.locator("tbody tr").first).to_contain_text(re.compile(r"50% of GPUs\s*25"))


def test_back_restores_the_page_filters_and_search_text_among_1000_nodes(page, deployment):
    with deployment.connect_client("large") as client:
        deployment.send_events(
            client, *(build_node(f"n{index:03}", ("even", "odd")[index % 2]) for index in range(1000))
        )
    deployment.wait_for_response("/overview?pool=large", lambda overview: overview["nodes"] == {"up": 1000})
    deployment.open_page(page, "nodes", pool="large")
    search, first_row = page.get_by_role("searchbox"), page.locator("tbody .name").first
    search.fill("odd")
    expect(page.get_by_role("button", name=re.compile("^All"))).to_have_text("All 500")
    page.get_by_role("button", name="Next").click()
    expect(first_row).to_have_text("n051")
    for go_back in (page.go_back, page.get_by_role("link", name="← Nodes").click):
        first_row.click()
        expect(page.locator("h1")).to_have_text("n051 up")
        go_back()
        expect(first_row).to_have_text("n051")
        expect(search).to_have_value("odd")
    deployment.open_page(page, "nodes", pool="large", q="n99")
    expect(search).to_have_value("n99")
    search.focus()
    page.go_back()
    expect(search).to_have_value("odd")
    page.locator("canvas").first.press("ArrowRight")
    expect(page.locator(".readout")).to_contain_text("n002")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("n002 up")


def test_counts_follow_the_filter_and_a_paused_page_shows_no_future_submission(page, deployment):
    with deployment.connect_client("paused") as client:
        deployment.send_events(client, build_job("other"))
        client.wait_for_decision("defer", "other")
        deployment.open_page(page, "jobs", pool="paused")
        page.get_by_role("button", name="Live").click()
        deployment.set_time(deployment.get_time() + 20)
        deployment.send_events(client, build_job("sweep-1"), build_job("sweep-2"))
        client.wait_for_decision("defer", "sweep-2")
    page.get_by_role("searchbox").fill("sweep")
    expect(page.locator("tbody tr td:last-child")).to_have_text([re.compile(r"ago$|^now$")] * 2)
    expect(get_state_button(page, "Waiting")).to_have_text("Waiting 2")
    expect(page.locator(".heading")).to_contain_text("2 matching jobs")


@pytest.fixture(scope="module")
def crowded_pool(deployment):
    """Twelve 2-hour jobs of 4 GPUs contend for the 4 low-carbon hours of two 8-GPU nodes."""
    with deployment.connect_client("crowded") as client:
        for region, clean_hour in (("north", 4), ("south", 9)):
            values = [100 if 0 <= hour - clean_hour < 4 else 400 + hour for hour in range(60)]
            deployment.send_carbon(client, region, values)
            deployment.send_events(client, build_node(region, region, gpu=8))
        deployment.wait_for_response("/overview?pool=crowded", lambda overview: overview["nodes"] == {"up": 2})
        fields = {"gpu": 4, "runtime": "2h", "deadline": deployment.get_time() + 20 * HOUR, "watts": 2000}
        deployment.send_events(client, *(build_job(f"job-{index}", **fields) for index in range(12)))
        deployment.wait_for_response(
            "/overview?pool=crowded", lambda overview: overview["waiting_for"].get("carbon", 0) >= 6
        )
        yield client


def test_a_job_page_the_grid_page_and_the_defer_decision_agree(page, deployment, crowded_pool):
    deployment.open_page(page, "grid", pool="crowded")
    jobs = deployment.wait_for_response("/jobs?pool=crowded&state=waiting&code=carbon")["jobs"]
    assert len(jobs) >= 6
    for name in (job["job"] for job in jobs):
        decision = crowded_pool.decisions.wait_for_values(type="defer", pool="crowded", job=name)[-1]
        start = datetime.fromisoformat(decision["until"])
        expected = re.compile(rf"(?<!\d){start.day} {start:%b}t?, {start:%H:%M}")
        table = page.get_by_role("region", name=f"Planned jobs in {decision['region']}")
        link = page.get_by_role("link", name=name, exact=True)
        expect(table.locator("tr", has=link).locator("time")).to_have_text(expected)
        link.click()
        expect(get_stat(page, "Expected start")).to_contain_text(expected)
        run = page.locator(".card", has=page.get_by_role("heading", name=f"Its run in {decision['region']}"))
        expect(run).to_contain_text(re.compile(f"Shaded: {expected.pattern}"))
        page.go_back()


def test_chart_readouts_stay_on_a_390_pixel_screen(page, deployment, crowded_pool):
    page.set_viewport_size({"width": 390, "height": 800})
    deployment.open_page(page, "grid", pool="crowded")
    chart = page.locator(".chart").first
    chart.press("Home")
    for _ in range(30):
        box = page.locator(".readout").bounding_box()
        assert 0 <= box["x"] <= 390 - box["width"]
        chart.press("Shift+ArrowRight")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_node_with_bronze_jobs_has_one_forecast_peak_in_the_list_and_on_its_page(page, deployment):
    with deployment.connect_client("bronze") as client:
        deployment.send_events(client, build_node("shared", "west"))
        now = deployment.get_time()
        samples = [{"type": "metric", "node": "shared", "time": now - 60 * age, "cpu": 0.2} for age in range(30, 0, -1)]
        deployment.send_events(client, *samples)
        deployment.wait_for_response("/nodes/shared?pool=bronze", lambda node: node["load"])
        deployment.send_events(client, build_job("filler", cpu=8, tier="bronze"))
        client.wait_for_decision("place", "filler")
        deployment.wait_for_response("/accuracy/shared", lambda report: "cpu_base" in report["metrics"])
        deployment.set_time(deployment.get_time() + 70)
        deployment.send_events(client, {"type": "metric", "node": "shared", "cpu": 0.7})
    forecast = deployment.wait_for_response(
        "/forecasts/shared", lambda body: "cpu_base" in body and body["cpu"]["peak"] > body["cpu_base"]["peak"] + 0.1
    )
    deployment.open_page(page, "nodes", pool="bronze")
    cell = page.locator("tbody td").nth(7)
    expect(cell).to_have_text(f"{forecast['cpu_base']['peak']:.0%}")
    listed_peak = cell.inner_text()
    page.locator("tbody .name").click()
    expect(page.locator("main")).to_contain_text(f"Forecast peak in the next 15 minutes: {listed_peak}")
    assert not re.search(r"\b(hybrid|ses|served|cpu_base|p10|99 times)\b", page.inner_text("main"))
