"""A pool whose ended jobs are archived behaves like one that keeps them in memory."""

import random
from fnmatch import fnmatchcase
from typing import Any

import msgspec
import pytest

from forecasting.grid import GridForecaster
from policies.contract.decisions import Place, Reject, Stop
from policies.contract.events import JobQuery
from policies.contract.parse import parse_event
from policies.contract.queries import hash_submit
from policies.contract.values import DAY, HOUR
from policies.planner.factory import build_planner
from policies.queries import aggregate_queries, entity_queries, job_search, ledger_queries
from policies.queries.archive_segments import ArchiveSegment, SegmentPart
from policies.queries.job_search import JobSearch, JobSelection
from policies.scheduler.cycle import Scheduler
from policies.state import job_digest
from policies.state.job_digest import SegmentDigest
from policies.state.pool import PoolState
from streams.kafka.serialization import pack_record, unpack_record
from streams.worker.policy import job_archive
from streams.worker.policy.queries import build_reply
from tests.policies.planner.planner_driver import GridPoolDriver, build_grid_events
from tests.policies.pool_driver import build_event, build_job, build_node
from tests.policies.queries.test_aggregate_queries import run_query

NODE = build_node("n", 64, region="A")


class ArchivingPool(GridPoolDriver):
    """It is its own `SegmentStore`. The journal and the segments are stored encoded."""

    def __init__(self, *events: dict[str, Any], **settings: Any) -> None:
        self.segments: dict[int, bytes] = {}
        self.digests: dict[int, bytes] = {}
        super().__init__(*events, **settings)

    def archive_jobs(self, evicts: bool = True) -> None:
        state = self.scheduler.state
        while jobs := job_archive.select_ended_jobs(state):
            for batch in job_archive.iter_archived_batches(state, jobs):
                job_archive.evict_jobs(self.scheduler, self.now, batch)
            for pending in job_archive.build_segments(state, jobs):
                self.segments[pending.digest.number] = pack_record(pending.segment)
                self.digests[pending.digest.number] = pack_record(pending.digest)
                if evicts:
                    job_archive.apply_segment(self.scheduler, self.now, pending)
            if not evicts:
                return
            state.archive_jobs(())
        self.send_events()

    def replay_journal(self) -> PoolState:
        state = super().replay_journal()
        segments = [unpack_record(packed, SegmentDigest) for packed in self.digests.values()]
        for number in job_archive.load_digests(state, segments, self.now):
            del self.digests[number]
        return state

    def restart_scheduler(self, now: float | None = None) -> None:
        self.now = self.now if now is None else now
        self.planner = build_planner(state := self.replay_journal(), self.settings, GridForecaster())
        self.scheduler = Scheduler(state, self.settings, self.planner, self.now)

    def read_segment_part(self, pool: str, number: int, part: SegmentPart) -> bytes:
        return getattr(unpack_record(self.segments[number], ArchiveSegment), part)

    def list_jobs(self, limit: int = 1_000, states: str = "", newest: bool = False, **fields: Any) -> tuple[Any, Any]:
        """Return the summaries on all pages, and the counts."""
        jobs, has_more, counts = [], True, {}
        while has_more:
            cursor = {"after_id": jobs[-1].id, "before_index": jobs[-1].arrival_index} if jobs else {}
            search = JobSearch(
                selection=JobSelection(**fields),
                states=frozenset(states.split()),
                limit=limit,
                is_newest_first=newest,
                with_counts=not jobs,
                **cursor,
            )
            page, has_more, page_counts = run_query(search.find_jobs(self.scheduler.state, self, self.now))
            counts = page_counts if not jobs else counts
            jobs += page
        return [entity_queries.build_job_summary(job, self.now) for job in jobs], counts

    def list_job_ids(self, **fields: Any) -> list[str]:
        return [summary.job for summary in self.list_jobs(**fields)[0]]

    def explain_job(self, job_id: str) -> Any:
        job = entity_queries.find_job_record(self.scheduler, self, job_id)
        return job and entity_queries.explain_job(self.scheduler, self.now, job)

    def get_report(self, by: str, since: str | None = None, until: str | None = None) -> Any:
        return run_query(ledger_queries.get_usage_report(self.scheduler, self.now, by.split(","), since, until))

    def get_totals(self) -> dict[str, Any]:
        self.scheduler.accounting.compute_totals(self.now)  # applies pending revisions
        return list_amounts(run_query(ledger_queries.get_pool_savings(self.scheduler, self.now)))


def list_amounts(totals: Any) -> dict[str, float]:
    return {name: value for name, value in msgspec.structs.asdict(totals).items() if isinstance(value, int | float)}


def generate_events(rng: random.Random, now: float) -> list[dict[str, Any]]:
    """Return submits and other events for ids that often repeat, including ids that have ended."""
    events = []
    for _ in range(12):
        number = rng.randrange(120)
        fixed = random.Random(number)  # most repeats of an id are the same submit
        fields = {
            "runtime": fixed.choice([60, 700, 5000]),
            "cpu": fixed.choice([1, 1, 2]),
            "queue": fixed.choice(["ml/vision", "mlops", "web"]),
            "user": fixed.choice(["Ada", "bob", None]),
            "name": fixed.choice(["train", "Straße", None]),
            "after": [f"j{fixed.randrange(120)}"] * (fixed.random() < 0.3),
            "payload": {"command": ["true"]},
            "watts": 500,
        }
        changes = rng.choice([{}] * 6 + [{"cpu": 3}, {"resources": {"licence": 9}}, {"deadline": now + 10}])
        kind = rng.choice(["job.submitted"] * 5 + ["job.cancelled", "job.failed", "job.finished"])
        events.append(
            build_job(f"j{number}", **fields | changes) if kind == "job.submitted" else build_event(kind, f"j{number}")
        )
    return events


def test_archiving_changes_no_decision_and_no_query(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(job_archive, "SEGMENT_JOB_COUNT", 7)
    monkeypatch.setattr(job_search, "JOBS_PER_BATCH", 5)
    rng, grid = random.Random(0), build_grid_events("A", "carbon", [100, 400, 250] * 4, price=50)
    pools = kept, archived = [
        ArchivingPool(NODE, *grid, licences={"licence": 1}, policy="run-at-once") for _ in range(2)
    ]
    for step in range(20):
        events = generate_events(rng, now := 600.0 * step)
        for pool in pools:
            pool.run_until(now)
            pool.send_events(*events)
        list(job_search.update_search_chunks(archived.scheduler.state))
        if step % 7 == 6:  # a crash between the commit of the segments and that of their jobs' removal
            archived.archive_jobs(evicts=False)
            for pool in pools:
                pool.restart_scheduler()
                pool.send_events(*grid)
        elif step < 18:
            archived.archive_jobs()
    assert len(archived.scheduler.state.jobs) < len(kept.scheduler.state.jobs) / 2
    assert archived.decisions == kept.decisions
    assert archived.refusals == kept.refusals
    selections: list[dict[str, Any]] = [
        *({}, {"newest": True}, {"states": "failed rejected"}, {"queue": "ml", "newest": True}, {"code": "quota"}),
        *({"words": ["strasse", "ada"]}, {"words": ["j1"], "user": "bob"}, {"name": "train", "since": 6000.0}),
        *({"late_only": True}, {"pattern": "j?5"}),
    ]
    for selection in selections:
        assert archived.list_jobs(limit=9, **selection) == kept.list_jobs(**selection)
    assert archived.list_job_ids(pattern="j?5") == [name for name in kept.list_job_ids() if fnmatchcase(name, "j?5")]
    for job_id in kept.list_job_ids()[::5]:
        assert archived.explain_job(job_id) == kept.explain_job(job_id)
    kept_counts, counts = (run_query(aggregate_queries.get_pool_counts(pool.scheduler, pool.now)) for pool in pools)
    assert counts == kept_counts
    assert archived.get_totals() == pytest.approx(kept.get_totals())
    kept_history, history = (run_query(ledger_queries.get_savings_history(pool.scheduler, pool.now)) for pool in pools)
    assert history.carbon_kg == pytest.approx(kept_history.carbon_kg, abs=1e-5)
    assert history.cumulative.carbon_kg[:-1] == pytest.approx(kept_history.cumulative.carbon_kg[:-1], abs=1e-5)


def test_a_client_learns_whether_an_archived_job_has_the_same_submit() -> None:
    submit = build_job("a", payload={"command": ["true"]}, queue="team", within_queue="team")
    pool = ArchivingPool(NODE, submit, build_event("job.cancelled", "a"))
    pool.run_until(HOUR)
    pool.archive_jobs()
    hashes = [hash_submit(parse_event(submit | fields, 0)) for fields in ({}, {"queue": "default"}, {"cpu": 2})]
    query = JobQuery(time=0, request_id="r" * 32, jobs=tuple(("a", digest) for digest in hashes), within_queue="team")
    statuses = build_reply(query, pool.scheduler.state).jobs
    assert [(status.state, status.is_same_submit) for status in statuses] == [
        *[("cancelled", True)] * 2,
        ("cancelled", False),
    ]
    foreign_query = msgspec.structs.replace(query, within_queue="other")
    assert "another team" in build_reply(foreign_query, pool.scheduler.state).jobs[0].state


def test_a_node_that_still_lists_an_archived_attempt_is_told_to_stop_it() -> None:
    pool = ArchivingPool(NODE | {"running": []}, build_job("a"), build_event("job.cancelled", "b"))
    pool.send_events(build_event("job.failed", "a"))
    pool.archive_jobs()
    for now in range(0, 400, 20):
        pool.send_events(NODE | {"running": [{"job": "a", "cpu": 1}]}, now=now)
    assert (pool.get_last_decision(Stop).job, len(pool.get_decisions(Place))) == ("a", 1)
    assert not pool.replay_journal().jobs


def test_an_id_is_free_after_7_days_and_the_newest_outcomes_remain(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(job_digest, "MAX_OUTCOMES", 2)
    pool = ArchivingPool(NODE)
    for name in ("oldest", "failed", "reused"):
        pool.send_events(build_job(name))
        pool.send_events(build_event("job.failed", name))
        pool.archive_jobs()
    pool.restart_scheduler(now=7 * DAY + 1)
    assert (pool.list_job_ids(), pool.explain_job("reused"), list(pool.digests)) == ([], None, [2, 3])
    pool.send_events(build_job("reused"), build_job("child", after=["failed"]), build_job("orphan", after=["oldest"]))
    assert (pool.get_running_jobs(), [decision.job for decision in pool.get_decisions(Reject)]) == (
        {"reused"},
        ["child"],
    )


def test_jobs_from_a_journal_of_format_1_keep_their_order_and_get_core_hours() -> None:
    pool = ArchivingPool(NODE, *(build_job(name, 2, runtime="1h") for name in "bca"), build_job("waiting", 99))
    pool.run_until(2 * HOUR)
    entries = [msgspec.msgpack.decode(packed) for packed in pool.journal]
    for entry in entries:
        entry.pop("arrival_count")
        for job in entry.get("jobs", ()):
            del job["arrival_index"]
        posted = [job.get("account", {}).get("posted", {}) for job in entry.get("jobs", ())]
        for line in (line for lines in (*posted, entry.get("accounts", {})) for line in lines.values()):
            del line["core_hours"]
    pool.journal = list(map(msgspec.msgpack.encode, entries))
    pool.restart_scheduler()
    pool.send_events(build_job("new", 99))
    pool.archive_jobs()
    pool.restart_scheduler()
    assert pool.list_job_ids(newest=True, limit=2) == ["new", "waiting", "a", "c", "b"]
    assert (pool.get_totals()["jobs"], pool.get_totals()["core_hours"]) == (3, 6)


def test_an_entry_that_archives_a_job_and_reuses_its_id_twice_is_replayed() -> None:
    pool = ArchivingPool(NODE, build_job("a", resources={"licence": 2}), licences={"licence": 1})
    state = pool.scheduler.state
    for pending in job_archive.build_segments(state, job_archive.select_ended_jobs(state)):
        job_archive.apply_segment(pool.scheduler, pool.now, pending)
    pool.send_events(build_job("a", resources={"licence": 3}), build_job("a"))
    assert pool.replay_journal().jobs["a"].state == "running"


def test_a_payload_is_journalled_once() -> None:
    payload = {"command": ["echo", "unmistakable"]}
    pool = ArchivingPool(build_job("a", payload=payload, retries=1))
    for event in (NODE, build_event("job.started", "a"), build_event("job.failed", "a")):
        pool.send_events(event)
        pool.restart_scheduler()
    pool.run_until(HOUR)
    assert (pool.get_last_decision(Place).attempt, pool.get_last_decision(Place).payload) == (2, payload)
    assert b"".join(pool.journal).count(b"unmistakable") == 1


def test_runtimes_are_predicted_from_archived_jobs_after_a_restart() -> None:
    pool = ArchivingPool(NODE, *(build_job(f"j{index}", name="train") for index in range(5)))
    pool.send_events(*(build_event("job.finished", f"j{index}") for index in range(5)), now=100)
    pool.archive_jobs()
    pool.restart_scheduler()
    pool.send_events(build_job("next", name="train"))
    assert pool.explain_job("next").runtime.expected == 100


def test_the_tasks_of_an_array_are_listed_and_counted_after_they_are_archived() -> None:
    pool = ArchivingPool(NODE, build_job("sweep", runtime=100, array={"count": 50, "max_running": 2}))
    pool.run_until(250)
    pool.archive_jobs()
    assert [(summary.job, summary.state) for summary in pool.list_jobs()[0]] == [("sweep", "running")]
    assert pool.list_job_ids(array="sweep", states="finished") == [f"sweep_{index}" for index in range(4)]
    counts = run_query(aggregate_queries.get_pool_counts(pool.scheduler, pool.now)).jobs
    assert (counts["finished"], counts["running"], counts["waiting"]) == (4, 2, 44)
    assert pool.explain_job("sweep_49").state == "waiting"
    pool.run_until(DAY)
    pool.archive_jobs()
    assert run_query(aggregate_queries.get_pool_counts(pool.scheduler, pool.now)).jobs["finished"] == 50


@pytest.mark.parametrize("job_count", [1, 40], ids=["exact runs", "interval sums"])
def test_a_late_grid_revision_changes_the_totals_of_archived_jobs(job_count: int) -> None:
    grid = build_grid_events("A", "carbon", [400, 400, 100, 200], price=50)
    jobs = [
        build_job(f"j{index}", 0.5, runtime=5000 + index, watts=1000, deadline=5 * HOUR) for index in range(job_count)
    ]
    pools = kept, archived = [ArchivingPool(NODE, *grid, *jobs) for _ in range(2)]
    for pool in pools:
        pool.run_until(5 * HOUR)
    archived.archive_jobs()
    posted_totals = archived.get_totals()
    archived.restart_scheduler(now=DAY)
    for event in grid:  # a partial replay of the feed must change nothing
        archived.send_events(event)
        assert archived.get_totals() == pytest.approx(posted_totals, rel=1e-5)
    for pool in pools:
        pool.send_events(*build_grid_events("A", "carbon", [700], start=2 * HOUR), now=2 * DAY)
    assert posted_totals["carbon_saved_kg"] > 0 > kept.get_totals()["carbon_saved_kg"]
    assert archived.get_totals() == pytest.approx(kept.get_totals(), rel=1e-5)
    assert list_amounts(archived.get_report("user").total) == pytest.approx(archived.get_totals())
    assert archived.explain_job("j0").plan.used == kept.explain_job("j0").plan.used


def test_a_long_job_keeps_its_carbon_if_it_is_archived_before_the_grid_is_read_again() -> None:
    pool = ArchivingPool(NODE, *build_grid_events("A", "carbon", [500], step=40 * DAY))
    pool.send_events(build_job("long", runtime=20 * DAY, watts=1000))
    pool.run_until(20 * DAY)
    pool.restart_scheduler()
    pool.archive_jobs()
    assert (pool.get_totals()["carbon_kg"], pool.get_report("queue", until="1970-01-02").total.carbon_kg) == (
        pytest.approx((240, 12))
    )


@pytest.mark.parametrize("is_archived", [False, True])
def test_usage_is_reported_by_any_groups_for_a_period(is_archived: bool) -> None:
    pool = ArchivingPool(build_node("n", 64, region="A", gpu=8), now=30 * DAY)
    pool.send_events(
        build_job("across-months", 2, runtime="36h", gpu=1, replicas=2, user="ada", queue="ml"),
        build_job("short", 4, runtime="1h", queue="ml"),
        build_job("running", 1, runtime="forever", user="ada", queue="web"),
    )
    pool.run_until(33 * DAY)
    if is_archived:
        pool.archive_jobs()
    rows = pool.get_report("user,month").rows
    assert [(row.user, row.month, row.jobs, row.core_hours, row.gpu_hours) for row in rows] == [
        (None, "1970-01", 1, 4, 0),
        ("ada", "1970-01", 2, 4 * 24 + 24, 48),
        ("ada", "1970-02", 0, 4 * 12 + 48, 24),
    ]
    rows = pool.get_report("region,queue", since="1970-02-01", until="1970-02-02").rows
    assert [(row.region, row.queue, row.core_hours) for row in rows] == [("A", "ml", 48), ("A", "web", 24)]


def test_a_report_names_old_usage_that_its_period_cannot_select() -> None:
    pool = ArchivingPool(NODE, build_job("expired", runtime="1h", watts=2000, user="ada"))
    pool.run_until(8 * DAY)
    pool.send_events(build_job("archived", runtime="1h", watts=1000, user="ada"))
    pool.run_until(9 * DAY)
    pool.archive_jobs()
    assert [(row.user, row.energy_kwh) for row in pool.get_report("user").rows] == [(None, 2), ("ada", 1)]
    report = pool.get_report("user", since="1970-01-05")
    assert (report.total.energy_kwh, report.notes[0].startswith("2 kWh of 1970-01")) == (1, True)
    pool.send_events(build_job("later", runtime="1h"), now=200 * DAY)
    pool.run_until(201 * DAY)
    pool.archive_jobs()
    pool.restart_scheduler()
    assert pool.get_report("user", since="1970-01-05").notes[0].startswith("3 kWh of 1970-01")
    assert [row.energy_kwh for row in pool.get_report("user", until="1970-02-01").rows] == [2, 1]
