"""Routes for jobs, nodes, queues, savings and the grid. The worker that owns the pool in `?pool=` serves them."""

import math
from collections.abc import Awaitable, Callable, Mapping
from datetime import date
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, get_args

import msgspec
import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from policies.contract.events import JobSubmitted
from policies.contract.parse import parse_event
from policies.contract.values import format_time, parse_time
from policies.errors import InvalidEventError
from policies.planner.interface import Planner
from policies.queries import aggregate_queries, entity_queries, ledger_queries
from policies.queries.aggregate_queries import PageKeys, count_by_key, select_page_by_name
from policies.queries.archive_segments import ArchiveUnavailableError, load_job
from policies.queries.canary_report import build_canary_report
from policies.queries.carbon_queries import build_grid_forecast
from policies.queries.incremental import IncrementalQuery
from policies.queries.job_search import JobSearch, JobSelection
from policies.queries.read_models.canary import CanaryReport
from policies.queries.read_models.carbon import (
    REPORT_GROUPS,
    RegionGridDetail,
    SavingsHistory,
    SavingsReport,
    UsageReport,
)
from policies.queries.read_models.common import OMITTED
from policies.queries.read_models.jobs import Explanation, JobDetail, JobPage, Preview, QueuePage
from policies.queries.read_models.nodes import FleetUtilization, NodeDetail, NodePage, NodeStatus
from policies.queries.read_models.schedules import SchedulePage
from policies.queries.schedule_queries import build_schedule_summary
from policies.scheduler.cycle import Scheduler
from policies.settings.queue_validation import is_within_queue
from policies.state.lifecycle import JobState
from policies.state.pool import PoolState
from policies.state.records import Job
from streams.http.backend import JobArchive, QueryBackend, QueryContext
from streams.http.peers import PeerClient
from streams.http.responses import (
    build_bad_request_error,
    build_json_response,
    build_not_found_error,
    build_recovering_error,
    get_page_size,
    select_page,
)
from streams.http.shapes.common import MAX_SEARCH_LENGTH, PoolList, PoolOverview, PoolSummary, WorkerSummary
from streams.http.time_slicing import QueryRunner

T = TypeVar("T")


class PoolRequest(NamedTuple):
    """A request with its pool's scheduler. The methods raise 400 for an invalid parameter."""

    http_request: web.Request
    scheduler: Scheduler
    now: float
    runner: QueryRunner
    context: QueryContext
    archive: JobArchive

    def get_parameter(self, name: str) -> str:
        return self.http_request.query.get(name, "")

    def get_search_text(self, name: str = "q") -> str:
        if len(text := self.get_parameter(name)) > MAX_SEARCH_LENGTH:
            raise build_bad_request_error(f"`{name}` may have at most {MAX_SEARCH_LENGTH} characters.")
        return text

    def get_choices(self, name: str, allowed: tuple[str, ...], allow_multiple: bool = False) -> frozenset[str]:
        text = self.get_parameter(name)
        values = frozenset(text.split(",") if allow_multiple else [text]) - {""}
        if not values.issubset(allowed):
            raise build_bad_request_error(f"`{name}` must be one of: {', '.join(allowed)}.")
        return values

    def get_flag(self, name: str) -> bool:
        return "true" in self.get_choices(name, ("true", "false"))

    def get_time(self, name: str) -> float | None:
        try:
            return parse_time(text) if (text := self.get_parameter(name)) else None
        except ValueError:
            raise build_bad_request_error(f"`{name}` must be an RFC 3339 time with an offset.") from None

    def get_date(self, name: str) -> str | None:
        try:
            return date.fromisoformat(text).isoformat() if (text := self.get_parameter(name)) else None
        except ValueError:
            raise build_bad_request_error(f"`{name}` must be a date in UTC, such as 2027-03-01.") from None

    async def load_job(self) -> Job:
        """Return the record of the job that the path names, from memory or the archive. Raises 404."""
        job_id, state = self.http_request.match_info["job"], self.scheduler.state
        if job_id not in state.jobs and state.digest.find_retained_row(job_id):
            await self.archive.wait_until_loaded()
        if (job := entity_queries.find_job_record(self.scheduler, self.archive, job_id)) is None:
            raise build_not_found_error("job")
        return job

    def get_record(self, name: str, records: Mapping[str, T]) -> T:
        """Return the record whose key is the path parameter `name`. Raises 404 if `records` lacks it."""
        if (record := records.get(self.http_request.match_info[name])) is None:
            raise build_not_found_error(name)
        return record


class PoolRoutes:
    def __init__(self, backend: QueryBackend, peers: PeerClient, runner: QueryRunner) -> None:
        self._backend, self._context, self._peers, self._runner = backend, backend.context, peers, runner

    def get_routes(self) -> list[web.RouteDef]:
        queries = {
            "/overview": _get_overview,
            "/jobs": _list_jobs,
            "/jobs/{job:[^/]+}/explain": _explain_job,
            "/jobs/{job:.+}": _get_job,
            "/nodes": _list_nodes,
            "/nodes/{node:.+}": _get_node,
            "/fleet": _get_fleet,
            "/queues": _list_queues,
            "/schedules": _list_schedules,
            "/savings": _get_savings,
            "/savings/history": _get_savings_history,
            "/report": _get_usage_report,
            "/grid/{region:.+}": _get_grid,
            "/canary": _get_canary,
            "/preview": _preview_job,
        }
        pool_routes = [web.get(path, self._build_pool_handler(query)) for path, query in queries.items()]
        return [web.get("/pools", self.list_pools), *pool_routes]

    async def list_pools(self, request: web.Request) -> web.Response:
        if not self._backend.is_ready():
            raise build_recovering_error()
        url, pools = self._backend.url, []
        for name, scheduler in self._backend.get_schedulers().items():
            node_count = sum(node.spec is not None for node in scheduler.state.nodes.values())
            pools.append(PoolSummary(name, url, node_count, scheduler.modes))
        workers = [WorkerSummary(url, self._context.modes.causes)]
        for response in await self._peers.gather_responses(request, "/pools", PoolList):
            pools += response.pools
            workers += response.workers
        return build_json_response(PoolList(sorted(pools, key=attrgetter("pool")), workers))

    def _build_pool_handler(self, query: Callable[[PoolRequest], Awaitable[msgspec.Struct]]) -> Handler:
        async def handle_request(request: web.Request) -> web.Response:
            pool, context = request.query.get("pool", "default"), self._context
            if (shard := context.get_shard(pool)) not in context.shards:
                return await self._peers.forward_request(request, shard)
            if (schedulers := self._backend.get_shard_schedulers(shard)) is None:
                raise build_recovering_error()
            if pool not in schedulers and pool != "default":
                raise build_not_found_error("pool")
            scheduler = schedulers.get(pool) or self._build_empty_pool(pool, query in (_get_grid, _preview_job))
            archive = self._backend.get_job_archive(shard)
            pool_request = PoolRequest(request, scheduler, context.clock.now(), self._runner, context, archive)
            try:
                return build_json_response(await query(pool_request))
            except ArchiveUnavailableError:
                raise build_recovering_error() from None

        return handle_request

    def _build_empty_pool(self, pool: str, with_grid: bool) -> Scheduler:
        """Return a scheduler for `pool` before its first event. `with_grid` loads the grid history, which is slow."""
        if with_grid:
            return self._backend.build_preview_scheduler(pool)
        return Scheduler(PoolState(pool), self._context.settings, Planner(), self._context.clock.now())


async def _get_overview(request: PoolRequest) -> PoolOverview:
    scheduler, state = request.scheduler, request.scheduler.state
    counts = await request.runner.run_cached_query(scheduler, aggregate_queries.get_pool_counts)
    return PoolOverview(
        **msgspec.structs.asdict(counts),
        pool=state.name,
        now=format_time(request.now),
        policy=scheduler.settings.policy,
        deferring=state.switches.deferring,
        placing=state.switches.placing,
        shadow=request.context.topics.is_shadow,
        canary=(trial := state.canary_trial) is not None and (trial.end_time is None or bool(trial.rollback_reason)),
        degraded=request.context.modes.causes | scheduler.modes,
    )


async def _get_canary(request: PoolRequest) -> CanaryReport:
    if (report := build_canary_report(request.scheduler, request.now)) is None:
        raise build_not_found_error("canary")
    return report


async def _list_jobs(request: PoolRequest) -> JobPage:
    state, after = request.scheduler.state, request.get_parameter("after")
    selection = JobSelection(
        words=request.get_search_text().casefold().split(),
        pattern=request.get_search_text("pattern"),
        late_only=request.get_flag("late"),
        since=request.get_time("since"),
        **{name: request.get_parameter(name) for name in ("queue", "user", "name", "code", "array")},
    )
    is_newest_first, before_index = "newest" in request.get_choices("order", ("id", "newest")), math.inf
    if state.digest.has_retained_jobs:
        await request.archive.wait_until_loaded()
    if is_newest_first and after:
        if (last_job := load_job(state, request.archive, after)) is None:
            raise build_bad_request_error("`after` names no retained job: request the first page again.")
        before_index = last_job.arrival_index
    search = JobSearch(
        selection=selection,
        states=request.get_choices("state", get_args(JobState), allow_multiple=True),
        limit=get_page_size(request.http_request),
        is_newest_first=is_newest_first,
        after_id=after,
        before_index=before_index,
        with_counts=request.get_flag("counts"),
    )

    def find_page() -> IncrementalQuery[JobPage]:
        matches = yield from search.find_jobs(state, request.archive, request.now)
        jobs = {job.id: job for job in matches.jobs}
        rows, cursor = yield from _encode_page(
            (list(jobs), matches.has_more and bool(jobs)),
            jobs,
            lambda job: entity_queries.build_job_summary(job, request.now),
        )
        # The clock is read after the scan, so that no listed job has a later submit time.
        now = format_time(request.context.clock.now())
        return JobPage(rows, cursor, now, matches.counts if search.with_counts else OMITTED)

    return await request.runner.run_query(find_page())


async def _list_nodes(request: PoolRequest) -> NodePage:
    scheduler, nodes, run_query = request.scheduler, request.scheduler.state.nodes, request.runner.run_query
    status = "".join(request.get_choices("status", get_args(NodeStatus)))
    text, region, after = request.get_search_text(), request.get_parameter("region"), request.get_parameter("after")
    predicate = aggregate_queries.build_node_filter(scheduler, text, region, status)
    page = await run_query(select_page_by_name(nodes, predicate, after, get_page_size(request.http_request)))
    rows, cursor = await run_query(
        _encode_page(page, nodes, lambda node: entity_queries.build_node_detail(scheduler, node.name))
    )
    counts = OMITTED
    if request.get_flag("counts"):
        predicate = aggregate_queries.build_node_filter(scheduler, text, region, "")
        counts = await run_query(count_by_key(nodes, predicate, scheduler.nodes.get_status))
    return NodePage(rows, cursor, counts)


def _encode_page(
    page: PageKeys, records: Mapping[str, T], build_row: Callable[[T], msgspec.Struct]
) -> IncrementalQuery[tuple[list[Any], str | None]]:
    """Return the rows of `page` as raw JSON, so that encoding is time-sliced too, and the next page's cursor."""
    (keys, has_more), rows = page, []
    for key in keys:
        if key in records:
            rows.append(msgspec.Raw(msgspec.json.encode(build_row(records[key]))))
        yield
    return rows, keys[-1] if has_more else None


async def _get_job(request: PoolRequest) -> JobDetail:
    job = await request.load_job()
    return entity_queries.build_job_detail(request.scheduler, request.now, job)


async def _explain_job(request: PoolRequest) -> Explanation:
    job = await request.load_job()
    return entity_queries.explain_job(request.scheduler, request.now, job)


async def _get_node(request: PoolRequest) -> NodeDetail:
    node = request.get_record("node", request.scheduler.state.nodes)
    return entity_queries.build_node_detail(request.scheduler, node.name)


async def _get_fleet(request: PoolRequest) -> FleetUtilization:
    return await request.runner.run_cached_query(request.scheduler, aggregate_queries.get_fleet_utilization)


async def _list_queues(request: PoolRequest) -> QueuePage:
    report, ancestor = entity_queries.build_queue_report(request.scheduler), request.get_parameter("queue")
    matches = {row.queue: row for row in report.queues if not ancestor or is_within_queue(row.queue, ancestor)}
    report.queues, report.next = select_page(request.http_request, matches)
    return report


async def _list_schedules(request: PoolRequest) -> SchedulePage:
    schedules = {name: schedule for name, schedule in request.scheduler.state.schedules.items() if schedule.spec}
    page, cursor = select_page(request.http_request, schedules)
    return SchedulePage(list(map(build_schedule_summary, page)), cursor, format_time(request.now))


async def _get_savings(request: PoolRequest) -> SavingsReport:
    if queue := request.get_parameter("queue"):
        snapshot = await request.runner.run_cached_query(request.scheduler, ledger_queries.snapshot_ledger)
        return ledger_queries.get_queue_savings(request.scheduler, request.now, snapshot, queue)
    return await request.runner.run_cached_query(request.scheduler, ledger_queries.get_pool_savings)


async def _get_savings_history(request: PoolRequest) -> SavingsHistory:
    return await request.runner.run_cached_query(request.scheduler, ledger_queries.get_savings_history)


async def _get_usage_report(request: PoolRequest) -> UsageReport:
    request.get_choices("by", REPORT_GROUPS, allow_multiple=True)
    groups = list(dict.fromkeys(filter(None, request.get_parameter("by").split(",")))) or ["queue"]
    since, until = request.get_date("since"), request.get_date("until")
    if since and until and since >= until:
        raise build_bad_request_error("`until` must be after `since`: the period ends at the start of `until`.")
    query = ledger_queries.get_usage_report(request.scheduler, request.now, groups, since, until)
    return await request.runner.run_query(query)


async def _get_grid(request: PoolRequest) -> RegionGridDetail:
    if (
        forecast := build_grid_forecast(request.scheduler, request.now, request.http_request.match_info["region"])
    ) is None:
        raise build_not_found_error("region")
    schedule = await request.runner.run_cached_query(request.scheduler, aggregate_queries.build_schedule_lookup)
    return schedule.build_grid(forecast, get_page_size(request.http_request))


async def _preview_job(request: PoolRequest) -> Preview:
    """Return the decision that the `job.submitted` event in `?job=` would get."""
    pool = request.scheduler.state.name
    try:
        data = orjson.loads(request.get_parameter("job"))
        event = parse_event({"pool": pool} | data if type(data) is dict else data, request.now, "job.submitted")
    except orjson.JSONDecodeError:
        raise build_bad_request_error("`job` must be a `job.submitted` event, as JSON.") from None
    except InvalidEventError as error:
        raise build_bad_request_error(str(error)) from None
    if not isinstance(event, JobSubmitted):
        raise build_bad_request_error("`job` must be a `job.submitted` event.")
    if event.pool != pool:
        raise build_bad_request_error("The `pool` field of `job` differs from the `pool` parameter.")

    def prepare_and_preview(spec: JobSubmitted) -> IncrementalQuery[Preview]:
        if spec.deadline is not None or spec.max_delay is not None:
            yield from request.scheduler.planner.prepare_explanations(request.now)
        return entity_queries.preview_job(request.scheduler, request.now, spec)

    return await request.runner.run_query(prepare_and_preview(event))
