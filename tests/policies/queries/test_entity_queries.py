import msgspec

from policies.contract.parse import parse_event
from policies.queries import entity_queries
from policies.queries.read_models.jobs import NodeFilterCounts
from tests.policies.pool_driver import PoolDriver, build_event, build_job, build_node


def build_full_pool():
    nodes = [build_node("full", region="DE"), build_node("abroad", region="FR"), build_node("drained", region="DE")]
    pool = PoolDriver(
        *nodes, build_event("node.drain", "drained"), build_job("holder", 4, home="DE", runtime="1h", payload="secret")
    )
    pool.send_events(build_job("waiter", home="DE", payload="secret"))
    return pool


def test_explain_counts_the_nodes_that_each_rule_removes():
    pool = build_full_pool()
    explanation = entity_queries.explain_job(pool.scheduler, 0, pool.scheduler.state.jobs["waiter"])
    assert explanation.nodes == NodeFilterCounts(total=3, removed={"not up": 1, "regions": 1, "cpu": 1}, left=0)
    assert (explanation.until, bool(explanation.unblocked_by)) == ("1970-01-01T01:00:00Z", True)


def test_results_encode_as_json_and_contain_no_payload():
    scheduler = build_full_pool().scheduler
    results = [entity_queries.explain_job(scheduler, 0, job) for job in scheduler.state.jobs.values()]
    results += [entity_queries.build_node_detail(scheduler, "full"), entity_queries.build_queue_report(scheduler)]
    assert b"secret" not in msgspec.json.encode(results)
    assert [attempt.job for attempt in results[2].running] == ["holder"]


def test_a_preview_returns_the_decision_without_changing_state():
    scheduler = build_full_pool().scheduler
    initial_state = msgspec.msgpack.encode(scheduler.state.build_snapshot()), scheduler.node_arrays.nodes.tolist()
    submits = [
        build_job("p"),
        build_job("p", home="DE"),
        build_job("p", after=["p"]),
        build_job("holder"),
        build_job("p", queue="new"),
    ]
    previews = [entity_queries.preview_job(scheduler, 0, parse_event(event, 0)) for event in submits]
    assert [preview.would for preview in previews] == ["place", "defer", "reject", "reject", "place"]
    assert previews[0].slots[0].node == "abroad"
    assert (
        msgspec.msgpack.encode(scheduler.state.build_snapshot()),
        scheduler.node_arrays.nodes.tolist(),
    ) == initial_state
    assert list(scheduler.queues.by_path) == ["default"]


def test_fields_that_do_not_apply_are_omitted_from_the_json():
    scheduler = PoolDriver(build_event("node.drain", "never-up"), build_job("existing")).scheduler
    node = msgspec.to_builtins(entity_queries.build_node_detail(scheduler, "never-up"))
    assert node == {"node": "never-up", "pool": "default", "status": "down", "running": [], "maintenance": []}
    preview = msgspec.to_builtins(entity_queries.preview_job(scheduler, 0, parse_event(build_job("existing"), 0)))
    assert (preview["code"], preview["plan"], "nodes" in preview) == ("duplicate", {}, False)
